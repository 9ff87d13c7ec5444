"""The operators of the `onnxval` domain, whose coordinates are float32 by definition and so have no allowance."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir
import torch

from onnxval.interpreter.element_types import require
from onnxval.interpreter.ops import custom
from onnxval.judge.difference import is_float
from onnxval.judge.oracle.estimates import UNIT, Estimate
from onnxval.judge.oracle.rounding import stepped
from onnxval.judge.oracle.rules import Call, rule, sensitivity, total
from onnxval.judge.oracle.samplers import CUBIC_WEIGHT_UNITS

_WEIGHT_UNITS = {"nearest": 0, "linear": 2, "cubic": CUBIC_WEIGHT_UNITS, "lanczos4": CUBIC_WEIGHT_UNITS}


@rule("InstanceNormInfer")
def normalise_with_statistics(call: Call) -> list[Estimate]:
    x, mean, variance, *affine = [*call.helds, None, None][:5]
    gamma, beta = (item if custom.present(item) is None else item.abs() for item in affine)
    value = call.run(call.values)[0]
    magnitude = call.run([x.abs(), -mean.abs(), variance, gamma, beta][: len(call.inputs)])[0]
    spread = total([magnitude * call.units(12, 4), sensitivity(call, value)])
    return [call.result(value, spread), dataclasses.replace(call[1]), dataclasses.replace(call[2])]


@rule("WarpPerspective")
def warp(call: Call) -> Estimate:
    require(all(item.is_exact for item in call.given[1:]), "an allowance through a warp's matrices")
    x, matrices, options = call[0], call[1].held, call.attributes
    layout, zero_point, outside = options["layout"], options["zero_point"], options["border_value"]
    samples = custom.permuted(x.held, layout, "NHWC").double() - zero_point
    sources = custom.warp_sources(x.held, matrices, [*call.helds, None][2])
    sampling = samples.shape[1:3], options["size"], options["interpolation"], options["border"]
    taps = custom.warp_taps(matrices, *sampling, torch.float64)
    value = custom.permuted(custom.blend_taps(samples, sources, *taps, outside), "NHWC", layout)
    # A weight may be off by a few units, however small it is.
    lift = _WEIGHT_UNITS[options["interpolation"]] / 16
    sizes = [dataclasses.replace(axis, weights=axis.weights.abs().add_(lift).float()) for axis in taps]
    errors = samples.abs().float() * 16 * UNIT + custom.permuted(x.bound(), layout, "NHWC")
    spread = custom.permuted(custom.blend_taps(errors, sources, *sizes, abs(outside) * 16 * UNIT), "NHWC", layout)
    if is_float(x.held):
        return call.result(value, spread, nan_is_open=True)
    return stepped(call, lambda blended: custom.to_levels(blended, zero_point, x.held.dtype), value, spread)


@rule("Preprocess")
def preprocess(call: Call) -> Estimate:
    require(call.is_exact, "an allowance through Preprocess")
    options, levels = call.attributes, call[0].held.double()
    value = call.run([levels])[0]
    brightest = max(float(levels.abs().max()), *map(abs, options["pad"])) / abs(options["divisor"])
    largest = (brightest + max(map(abs, options["mean"]))) / min(map(abs, options["std"]))
    return call.result(value, floor=16 * UNIT * largest, dtype=ir.DataType.FLOAT)
