"""Resize, equal in every bit to ONNX Runtime's CPU kernel on float32 and uint8.

Taps and weights depend only on the geometry, so they are worked out on the host and kept on the device: a repeated call
copies nothing. float16 is computed in float32 and rounded once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from onnxval_ops import resize_kernels
from onnxval_ops.launch import (
    EXACT,
    INTERPRETED,
    cached_on_device,
    cdiv,
    check_choice,
    check_tensor,
    index_type,
    launching,
    output,
    tile,
)
from onnxval_ops.prefetch import pays_to_prefetch
from onnxval_ops.resize_geometry import ASPECT_POLICIES, COORDINATE_MODES, Axis, resolve_axes
from onnxval_ops.resize_taps import (
    NEAREST_MODES,
    Taps,
    antialias_taps,
    cubic_taps,
    linear_taps,
    nearest_taps,
    sliding_windows,
)

# Per kernel: planes × outputs of a program, and its warps.
TILES = {"nearest": ((4, 512), 4), "linear": ((4, 256), 4), "cubic": ((8, 64), 2), "antialias": ((4, 128), 4)}
# Where the inner axis allows 16-byte reads. With fewer outputs than threads, taps skip shared memory.
VECTOR_TILE = ((32, 128), 8)
# Output rows × lanes of a program that works in strips, and its warps. The interpreter would pay for every step.
STRIPS = {} if INTERPRETED else {"linear": ((8, 512), 4), "cubic": ((10, 512), 8)}
# The rows of one window are unrolled, so strips serve up to this scale.
LARGEST_STRIP_SCALE = 32

Numbers = Sequence[float] | torch.Tensor | np.ndarray | None


class _Method(NamedTuple):
    mode: str
    coordinates: str
    rounding: str
    cubic_a: float
    exclude_outside: bool
    antialias: bool
    integer: bool

    @property
    def kernel(self) -> str:
        return "antialias" if self.antialias and self.mode != "nearest" else self.mode


class _Pass(NamedTuple):
    """One launch, which resizes some neighbouring axes."""

    resized: tuple[int, ...]
    launch: Callable[[torch.Tensor, torch.Tensor], object]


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
    antialias = antialias or (mode == "cubic" and _enlarges_nhwc(geometry))  # ORT's only cubic kernel for NHWC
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
    rounds_each_pass = method.kernel == "nearest" or (integer and method.antialias)
    with launching(x):
        for step in earlier:
            source, x = x, x.new_empty(step.resized, dtype=x.dtype if rounds_each_pass else torch.float32)
            step.launch(source, x)
        last.launch(x, y)
    for axis, indices in extrapolated.items():
        y.index_fill_(axis, indices, torch.tensor(extrapolation_value, dtype=torch.float32).to(y.dtype).item())
    return y


_resolve_axes = functools.lru_cache(maxsize=256)(resolve_axes)


def _enlarges_nhwc(geometry: Sequence[Axis]) -> bool:
    scales = [axis.scale for axis in geometry]
    return len(scales) == 4 and scales[0] == scales[3] == 1 and scales[1] > 1 and scales[2] >= 1


def _numbers(values: Numbers) -> tuple:
    if values is None:
        return ()
    return tuple(values if isinstance(values, Sequence) else values.flatten().tolist())


@cached_on_device(256)
def _plan(
    geometry: tuple[Axis, ...], method: _Method, device: torch.device
) -> tuple[list[_Pass], dict[int, torch.Tensor]]:
    """The launches, and by axis the outputs that lie off the input."""
    shape, passes = tuple(axis.length for axis in geometry), list[_Pass]()
    groups = _groups(geometry, method)
    on_image = sorted(axis for group in groups for axis in group) == [len(shape) - 2, len(shape) - 1]
    if method.kernel in STRIPS and on_image and 1 <= geometry[-2].resized / geometry[-2].length <= LARGEST_STRIP_SCALE:
        groups, passes = [], [_pass_in_strips(geometry, method, device)]
    for group in groups:
        fixed_point = method.integer and (method.antialias or (len(geometry) == 4 and group == range(1, 3)))
        taps = [_taps(geometry[axis], method, fixed_point) for axis in group]
        options: dict[str, Any] = {}
        if method.kernel == "linear":
            options = {"ROW_TAPS": 2 ** (len(group) - 1)}
        elif method.kernel == "antialias":
            options = {"taps": len(taps[0].indices)}
        elif method.kernel == "cubic":
            # ORT divides the first axis's weights by their total, but the second axis's terms.
            options = {"DIVIDE": method.exclude_outside and bool(passes)}
            if not passes:
                taps = [Taps(indices, weights / weights[4]) for indices, weights in taps]
        passes.append(_pass(method.kernel, shape, group, taps, options, device))
        shape = passes[-1].resized
    outside = {i: axis.off_the_input(method.coordinates) for i, axis in enumerate(geometry)}
    return passes, {i: torch.from_numpy(indices).to(device) for i, indices in outside.items() if indices.size}


def _groups(geometry: Sequence[Axis], method: _Method) -> list[range]:
    """The axes of each launch, innermost first."""
    changed = [i for i, axis in enumerate(geometry) if axis.scale != 1 or axis.length != axis.resized]
    if method.kernel == "nearest":
        pairs = []
        while changed:
            last = changed.pop()
            pairs.append(range(changed.pop() if last - 1 in changed else last, last + 1))
        return pairs
    if method.kernel == "antialias":
        return [range(i, i + 1) for i in reversed(changed) if geometry[i].length != geometry[i].resized]
    spatial = _spatial_axes(len(geometry), changed, method.mode)
    if method.kernel == "cubic":
        return [range(i, i + 1) for i in reversed(spatial or changed)]
    if not spatial:
        raise NotImplementedError(f"linear resize does not cover axes {changed} of rank {len(geometry)}")
    return [spatial]


def _spatial_axes(rank: int, changed: list[int], mode: str) -> range | None:
    """The axes that ORT interpolates along. They matter even at scale 1, where a weight of 0 still meets infinity."""
    image, volume = range(max(rank - 2, 0), rank), range(max(rank - 3, 0), rank)
    usual = volume if mode == "linear" else image
    choices = [image, range(1, 3), volume] if rank == 4 else [usual]
    return next((axes for axes in choices if set(changed) <= set(axes)), None)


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


def _pass(
    kernel: str, shape: tuple[int, ...], group: range, taps: list[Taps], options: dict[str, Any], device: torch.device
) -> _Pass:
    before, within, after = shape[: group.start], shape[group.start : group.stop], shape[group.stop :]
    *leading, columns = taps
    if len(leading) == 2:
        rows = _merge(leading[0], leading[1], height=within[1])
    else:
        rows = leading[0] if leading else Taps(np.zeros((1, 1), np.int64), np.ones((1, 1), np.float32))
    input_plane = math.prod(within + after)
    index = np.int32 if input_plane < 2**31 else np.int64
    tables = (columns.indices.astype(index), columns.weights, (rows.indices * within[-1]).astype(index), rows.weights)

    planes, inner = math.prod(before), math.prod(after)
    output_plane = (rows.indices.shape[1], columns.indices.shape[1], inner)
    outputs = math.prod(output_plane)
    on_gpu, warps = VECTOR_TILE if inner % 16 == 0 else TILES[kernel]
    blocks = tile(planes, outputs, on_gpu)
    if kernel == "nearest":
        reads_all = input_plane <= outputs and planes * input_plane < 2**31
        options = {"PREFETCH": reads_all and pays_to_prefetch(cdiv(outputs, blocks[1]))}
    launch = getattr(resize_kernels, kernel)[(cdiv(planes, blocks[0]) * cdiv(outputs, blocks[1]),)]
    # A table has up to 8 rows.
    arguments = (
        (planes, input_plane, *output_plane),
        _on_device(tables, device),
        blocks,
        index_type(input_plane, 8 * outputs),
    )
    return _Pass(
        (*before, *(axis.indices.shape[1] for axis in taps), *after),
        lambda x, y: launch(x, y, *arguments, **options, num_warps=warps, **EXACT),
    )


def _pass_in_strips(geometry: Sequence[Axis], method: _Method, device: torch.device) -> _Pass:
    *before, height, width = geometry
    rows, columns = _taps(height, method, False), _taps(width, method, False)
    (strip_rows, lanes), warps = STRIPS[method.kernel]
    window_rows, taps = cdiv(height.resized, height.length), len(rows.indices)
    windows = max(strip_rows // max(window_rows, 2), 1)
    planes, input_plane = math.prod(axis.length for axis in before), height.length * width.length
    sequence, starts = sliding_windows(rows.indices, window_rows)
    strips = cdiv(int(starts[-1]) + 1, windows)
    weight_count = strips * windows * window_rows * taps
    extent = max(planes * input_plane, (planes + 8) * height.resized * width.resized, weight_count)
    index = np.int32 if index_type(extent).primitive_bitwidth == 32 else np.int64
    is_cubic = method.kernel == "cubic"
    first_rows = np.searchsorted(starts, np.arange(strips * windows + 1))
    weights = rows.weights.T.take(first_rows[:-1, None] + np.arange(window_rows), axis=0, mode="clip")
    tables = (
        columns.indices.astype(index),
        columns.weights / columns.weights[4] if is_cubic else columns.weights,
        np.pad(sequence * width.length, (0, windows), "edge").astype(index),
        first_rows.astype(index),
        weights[..., :taps],
        weights[..., -1],
    )
    launch = resize_kernels.strips[(strips * cdiv(planes * width.resized, lanes),)]
    arguments = (planes, input_plane, height.resized, width.resized, strips), _on_device(tables, device)
    constants = windows, window_rows, lanes, index_type(extent), taps, is_cubic and method.exclude_outside
    prefetches = pays_to_prefetch(strips * cdiv(width.resized, lanes))
    return _Pass(
        (*(axis.length for axis in before), height.resized, width.resized),
        lambda x, y: launch(x, y, *arguments, *constants, prefetches, num_warps=warps, **EXACT),
    )


def _on_device(tables: Sequence[np.ndarray], device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(np.ascontiguousarray(table)).to(device) for table in tables)


def _merge(depth: Taps, rows: Taps, height: int) -> Taps:
    """A volume's depth and rows as one axis of four taps. The weights stay apart, since ORT multiplies them in turn."""
    indices = depth.indices[:, None, :, None] * height + rows.indices[None, :, None, :]
    weights = np.stack(np.broadcast_arrays(rows.weights[None, :, None, :], depth.weights[:, None, :, None]))
    return Taps(indices.reshape(4, -1), weights.reshape(8, -1))
