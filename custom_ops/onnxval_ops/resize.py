"""Resize, equal in every bit to ONNX Runtime's CPU kernel on float32 and 8-bit integers without antialiasing.

Taps and weights depend only on the geometry, so they are worked out on the host and kept on the device: a repeated call
copies nothing. float16 is computed in float32 and rounded once.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton

from onnxval_ops import resize_kernels
from onnxval_ops.launch import EXACT, check_choice, check_tensor, index_type, launching, output, tile
from onnxval_ops.resize_geometry import ASPECT_POLICIES, COORDINATE_MODES, Axis, resolve_axes
from onnxval_ops.resize_taps import NEAREST_MODES, Taps, antialias_taps, cubic_taps, linear_taps, nearest_taps

# Per kernel: planes × outputs of a program, and its warps.
TILES = {"nearest": ((8, 512), 4), "linear": ((8, 128, 1), 4), "cubic": ((8, 128, 1), 4), "antialias": ((4, 128, 1), 4)}

Numbers = Sequence[float] | torch.Tensor | np.ndarray | None


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    rounding: str
    cubic_a: float
    exclude_outside: bool
    antialias: bool
    integer: bool


@dataclass(frozen=True)
class _Pass:
    """One launch, which resizes some neighbouring axes."""

    kernel: str
    resized: tuple[int, ...]
    shape: tuple[int, int, int, int, int]  # planes, inputs in a plane, then the output's rows, columns and inner
    tables: tuple[torch.Tensor, ...]
    options: dict[str, Any]

    def run(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        planes, outputs = self.shape[0], math.prod(self.shape[2:])
        on_gpu, warps = TILES[self.kernel]
        blocks = tile(planes, outputs, on_gpu)
        programs = triton.cdiv(planes, blocks[0]) * triton.cdiv(outputs, blocks[1])
        blocks += on_gpu[2:]
        index = index_type(self.shape[1], 8 * outputs)  # a table has up to 8 rows
        with launching(x):
            getattr(resize_kernels, self.kernel)[(programs,)](
                x, y, self.shape, self.tables, blocks, index, **self.options, num_warps=warps, **EXACT
            )
        return y


def resize(
    x: torch.Tensor,
    roi: Numbers = None,
    scales: Numbers = None,
    sizes: Numbers = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Resize `x` by `scales` or to `sizes`, as ONNX's operator does from opset 11.

    `roi`, `scales` and `sizes` are read on the host: as tensors on a GPU, they make this wait for the device.
    """
    check_tensor("x", x, (torch.float32, torch.float16, torch.uint8, torch.int8))
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, COORDINATE_MODES)
    check_choice("nearest_mode", nearest_mode, NEAREST_MODES)
    check_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ASPECT_POLICIES)
    crop = _numbers(roi) if coordinate_transformation_mode == "tf_crop_and_resize" else ()
    geometry = _resolve_axes(x.shape, crop, _numbers(scales), _numbers(sizes), _numbers(axes), keep_aspect_ratio_policy)
    y = output(out, [axis.resized for axis in geometry], x.dtype, x)
    if not y.numel():
        return y
    if y.shape == x.shape:  # ORT copies, whatever the scales and the crop
        return y.copy_(x)

    integer = not x.is_floating_point()
    method = _Method(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        integer,
    )
    (*earlier, last), extrapolated = _plan(geometry, method, x.device)
    x = x.contiguous()
    for step in earlier:
        x = step.run(x, x.new_empty(step.resized, dtype=x.dtype if integer else torch.float32))
    last.run(x, y)
    for axis, indices in extrapolated.items():
        y.index_fill_(axis, indices, torch.tensor(extrapolation_value, dtype=torch.float32).to(y.dtype).item())
    return y


_resolve_axes = functools.lru_cache(maxsize=256)(resolve_axes)


def _numbers(values: Numbers) -> tuple:
    if values is None:
        return ()
    return tuple(values.reshape(-1).tolist() if isinstance(values, torch.Tensor | np.ndarray) else values)


@functools.lru_cache(maxsize=256)
def _plan(
    geometry: tuple[Axis, ...], method: _Method, device: torch.device
) -> tuple[list[_Pass], dict[int, torch.Tensor]]:
    """The launches, and by axis the outputs that lie off the input."""
    shape, passes = [axis.length for axis in geometry], []
    for group in _groups(geometry, method):
        fixed_point = method.integer and (method.antialias or (len(geometry) == 4 and group == range(1, 3)))
        taps = [_taps(geometry[axis], method, fixed_point) for axis in group]
        passes.append(_pass(shape, group, taps, method, device))
        shape = list(passes[-1].resized)
    outside = {i: axis.off_the_input(method.coordinates) for i, axis in enumerate(geometry)}
    return passes, {i: torch.from_numpy(indices).to(device) for i, indices in outside.items() if indices.size}


def _groups(geometry: Sequence[Axis], method: _Method) -> list[range]:
    """The axes of each launch. An interpolation's are those that ORT takes, since an axis at scale 1 has taps too."""
    rank = len(geometry)
    changed = [i for i, axis in enumerate(geometry) if axis.scale != 1 or axis.length != axis.resized]
    if method.mode == "nearest":
        pairs = []
        while changed:
            last = changed.pop()
            pairs.append(range(changed.pop() if last - 1 in changed else last, last + 1))
        return pairs
    if method.antialias:
        return [range(i, i + 1) for i in reversed(changed) if geometry[i].length != geometry[i].resized]
    choices = [range(max(rank - 2, 0), rank)]
    if rank == 4:
        choices.append(range(1, 3))
    if method.mode == "linear" and rank >= 3:
        choices.insert(len(choices) if rank == 4 else 0, range(rank - 3, rank))
    for group in choices:
        if set(changed) <= set(group):
            return [group]
    raise NotImplementedError(f"{method.mode} resize does not cover axes {changed} of rank {rank}")


def _taps(axis: Axis, method: _Method, fixed_point: bool) -> Taps:
    coordinates = axis.coordinates(method.coordinates)
    if method.mode == "nearest":
        return nearest_taps(axis, coordinates, method.rounding)
    if method.antialias:
        a = method.cubic_a if method.mode == "cubic" else None
        return antialias_taps(axis, coordinates, a, method.exclude_outside, fixed_point)
    if method.mode == "linear":
        return linear_taps(axis, coordinates, fixed_point)
    return cubic_taps(axis, coordinates, method.cubic_a, method.exclude_outside)


def _pass(shape: list[int], group: range, taps: list[Taps], method: _Method, device: torch.device) -> _Pass:
    before, within, after = shape[: group.start], shape[group.start : group.stop], shape[group.stop :]
    resized = (*before, *(axis.indices.shape[1] for axis in taps), *after)
    *leading, columns = taps
    if len(leading) == 2:
        rows = _merge(*leading, height=within[1])
    else:
        rows = leading[0] if leading else _taps(Axis(1, 1), method, fixed_point=False)
    inner, input_plane = math.prod(after), math.prod(within + after)
    offset_type = np.int32 if input_plane < 2**31 else np.int64
    tables = (
        (rows.indices * within[-1] * inner).astype(offset_type),
        rows.weights,
        (columns.indices * inner).astype(offset_type),
        columns.weights,
    )
    kernel = "antialias" if method.antialias and method.mode != "nearest" else method.mode
    options: dict[str, dict[str, Any]] = {
        "linear": {"ROW_TAPS": len(rows.indices)},
        "cubic": {"RENORMALIZE": method.exclude_outside},
        "antialias": {"taps": len(columns.indices)},
    }
    return _Pass(
        kernel,
        resized,
        (math.prod(before), input_plane, rows.indices.shape[1], columns.indices.shape[1], inner),
        tuple(torch.from_numpy(np.ascontiguousarray(table)).to(device) for table in tables),
        options.get(kernel, {}),
    )


def _merge(depth: Taps, rows: Taps, height: int) -> Taps:
    """A volume's depth and rows as one axis of four taps. The weights stay apart, since ORT multiplies them in turn."""
    indices = depth.indices[:, None, :, None] * height + rows.indices[None, :, None, :]
    weights = np.stack(np.broadcast_arrays(rows.weights[None, :, None, :], depth.weights[:, None, :, None]))
    return Taps(indices.reshape(4, -1), weights.reshape(8, -1))
