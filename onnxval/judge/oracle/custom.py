"""The operators of the `onnxval` domain. A kernel may order or fuse the steps that give a coordinate as it likes."""

from __future__ import annotations

import dataclasses
import itertools

import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.ops import custom
from onnxval.judge.oracle.estimates import UNIT, Estimate
from onnxval.judge.oracle.rounding import stepped
from onnxval.judge.oracle.rules import Call, distance, rule, sensitivity, total
from onnxval.load.model import CUSTOM_DOMAIN

_COORDINATE_ERROR = 4 * UNIT
_BLEND_ERROR = 16 * UNIT
# A weight near 0 is a difference of terms near 1, so every tap counts with at least this weight.
_LEAST_WEIGHT = 1 / 8
# Near the horizon a coordinate is less certain than this, in pixels, and nothing is known of the sample.
_LOST = 1 / 4


def _require_float32_definition(call: Call) -> None:
    require(call.node.domain == CUSTOM_DOMAIN, f"{call.node.op_type} of another domain")
    require(all(item.dtype != ir.DataType.DOUBLE for item in call.given), f"{call.node.op_type} of float64")


@rule("InstanceNormInfer")
def instance_norm_infer(call: Call) -> list[Estimate]:
    """x − mean comes first, so a large mean earns no allowance; only the last addition can cancel."""
    _require_float32_definition(call)
    values = call.values
    value = call.run(values)[0]
    beta = custom.present(values[4]) if len(values) > 4 else None
    cancelled = None if beta is None else beta.abs().reshape(-1, *[1] * (value.ndim - 2)) * _BLEND_ERROR
    y = call.result(value, total([cancelled, sensitivity(call, value)]), _BLEND_ERROR)
    return [y, dataclasses.replace(call[1]), dataclasses.replace(call[2])]


class _Warp:
    """One call's samples, as NHWC in float64, at any coordinates."""

    def __init__(self, call: Call):
        self.options, index = call.attributes, call.optional(2)
        self.images = self.interleaved(call[0].held) - self.options["zero_point"]
        self._sources = custom.warp_sources(self.images, call[1].held, index.held if index else None)

    def interleaved(self, images: Tensor) -> Tensor:
        return custom.permuted(images, self.options["layout"], "NHWC").double()

    def sample(self, x: Tensor, y: Tensor) -> Tensor:
        return custom.blend_taps(self.images, self._sources, *self._taps(x, y), self.options["border_value"])

    def weigh(self, sizes: Tensor, outside: float, x: Tensor, y: Tensor, least: float) -> Tensor:
        """The sum over the taps of `sizes`, with the weights' magnitudes."""
        down, across = (dataclasses.replace(taps, weights=taps.weights.abs() + least) for taps in self._taps(x, y))
        return custom.blend_taps(sizes, self._sources, down, across, outside)

    def _taps(self, x: Tensor, y: Tensor) -> tuple[custom.Taps, custom.Taps]:
        return custom.warp_taps(self.images, x, y, self.options["interpolation"], self.options["border"])


@rule("WarpPerspective")
def warp_perspective(call: Call) -> Estimate:
    _require_float32_definition(call)
    require(all(item.is_exact for item in call.given[1:]), "a warp whose matrices or index are not known exactly")
    images, warp, options = call[0], _Warp(call), call.attributes
    projected, terms = (custom.project(matrices, options["size"]) for matrices in (call[1].held, call[1].held.abs()))
    x, y = coordinates = projected[:2] / projected[2]
    slack = (terms[:2] + coordinates.abs() * terms[2]).double() * _COORDINATE_ERROR / projected[2].abs()

    value = warp.sample(x, y)
    corners = (warp.sample(x + a * slack[0], y + b * slack[1]) for a, b in itertools.product((-1, 1), repeat=2))
    spread = torch.stack([distance(corner, value) for corner in corners]).amax(0)
    spread.masked_fill_(~(slack.amax(0) < _LOST)[..., None], torch.inf)
    is_nearest = options["interpolation"] == "nearest"
    ties = custom.permuted(spread > 0, "NHWC", options["layout"]).contiguous() if is_nearest else None
    if not is_nearest:
        spread += warp.weigh(warp.images.abs(), abs(options["border_value"]), x, y, _LEAST_WEIGHT) * _BLEND_ERROR
    if not images.is_exact:
        carried = warp.interleaved(images.bound())
        if is_nearest:
            # The other side of a tie is a pixel with an allowance of its own.
            spread = spread.where(spread == 0, spread + carried.max())
        spread += warp.weigh(carried, 0, x, y, 0)

    value, spread = (custom.permuted(part, "NHWC", options["layout"]).contiguous() for part in (value, spread))
    if images.held.is_floating_point():
        # Spread and error are rounded apart, so a jump across a tie could exceed its own allowance by a rounding.
        return call.result(value, spread * (1 + _BLEND_ERROR), ties=ties)
    return stepped(call, lambda moved: custom.to_levels(moved, options["zero_point"], images.held.dtype), value, spread)


@rule("Preprocess")
def preprocess(call: Call) -> Estimate:
    _require_float32_definition(call)
    images, options = call[0], call.attributes
    geometry = options["size"], options["resize"], options["channels"]
    levels = custom.resized_levels(images.held, *geometry, options["pad"], torch.float64)
    value = custom.normalised(levels, options["divisor"], options["mean"], options["std"])

    # A coordinate's error moves a sample by at most that much of the range of the pixels round it.
    planes = custom.permuted(images.held, "NHWC", "NCHW").float()
    ranges = torch.max_pool2d(planes, 3, 1, 1) + torch.max_pool2d(-planes, 3, 1, 1)
    rows, columns = (torch.arange(2, side + 2, device=planes.device) for side in planes.shape[2:])
    moves = custom.permuted(ranges * ((rows[:, None] + columns) * _COORDINATE_ERROR), "NCHW", "NHWC") + images.bound()
    spread = custom.resized_levels(moves, *geometry, [0.0] * 3, torch.float64) + levels.abs() * _BLEND_ERROR
    rounded_means = [-abs(mean) * _BLEND_ERROR for mean in options["mean"]]
    spread = custom.normalised(spread, abs(options["divisor"]), rounded_means, [abs(std) for std in options["std"]])
    return call.result(value, spread, dtype=ir.DataType.FLOAT)
