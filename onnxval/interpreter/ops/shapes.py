"""Operators that reshape, cut, join and pad. Results may be views of the inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnxval.interpreter.element_types import as_given, moved, require
from onnxval.interpreter.geometry import ints, pad_ends, positive_axes, positive_axis
from onnxval.interpreter.table import operator
from onnxval.interpreter.tensors import Device


@operator("Identity", types=as_given)
def identity(x: Any) -> Any:
    return x


@operator("Shape", types=as_given)
def shape_of(x: Any, *, start: int = 0, end: int | None = None, device: Device = "cpu") -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=device)


@operator("Size", types=as_given)
def size_of(x: Any, *, device: Device = "cpu") -> Tensor:
    return torch.tensor(math.prod(x.shape), device=device)


@operator("Reshape", since=5, host=(1,), types=moved)
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    copied = [] if allowzero else [axis for axis, size in enumerate(ints(shape)) if size == 0]
    wanted = [x.shape[axis] if axis in copied else size for axis, size in enumerate(ints(shape))]
    if -1 in wanted and copied:
        # Infer it from the axes that are not copied: torch gives up once a copied one is empty.
        rest = math.prod(size for axis, size in enumerate(x.shape) if axis not in copied)
        wanted[wanted.index(-1)] = rest // math.prod(size for size in ints(shape) if size > 0)
    return x.reshape(wanted)


@operator("Flatten", types=moved)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", host=(1,), types=moved)
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    require(axes is None or ints(axes), "Squeeze with an empty list of axes, on which implementations disagree")
    chosen = positive_axes(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in chosen):
        raise ValueError(f"cannot squeeze the axes {chosen} of the shape {list(x.shape)}")
    return x.squeeze(sorted(set(chosen))) if chosen else x.squeeze()


@operator("Unsqueeze", host=(1,), types=moved)
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    for axis in sorted(positive_axes(axes, x.ndim + len(ints(axes)))):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose", types=moved)
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


@operator("Expand", since=8, host=(1,), types=moved)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return torch.broadcast_tensors(x, x.new_empty(()).expand(ints(shape)))[0]


@operator("Tile", since=6, host=(1,), types=moved)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(ints(repeats))


@operator("Concat", since=4, types=moved)
def concat(*inputs: Tensor, axis: int) -> Tensor:
    # ONNX Runtime lets the other axes of an empty input be anything.
    return torch.cat([x for x in inputs if x.numel()] or inputs, axis)


@operator("Split", since=2, host=(1,), types=moved)
def split_tensor(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> tuple[Tensor, ...]:
    length, count = x.shape[axis], num_outputs or output_count
    part = math.ceil(length / count)
    return x.split(ints(split) or [min(part, max(length - index * part, 0)) for index in range(count)], axis)


def slice_range(length: int, start: int, end: int, step: int) -> range:
    """The indices that Slice takes from one axis. Unlike Python, a backward slice clamps its start to 0."""
    start, end = (bound + length if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), length), min(max(end, 0), length), step)
    return range(min(max(start, 0), length - 1), min(max(end, -1), length - 1), step)


@operator("Slice", host=(1, 2, 3, 4), types=moved)
def slice_tensor(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(ints(starts))
    chosen = positive_axes(axes, x.ndim) or range(count)
    for axis, start, end, step in zip(chosen, ints(starts), ints(ends), ints(steps) or [1] * count, strict=True):
        taken = slice_range(x.shape[axis], start, end, step)
        rising = taken if step > 0 else taken[::-1]
        cut = slice(rising[0], rising[-1] + 1, min(abs(step), x.shape[axis])) if rising else slice(0)
        x = x[(*[slice(None)] * axis, cut)]
        if step < 0:
            x = x.flip(axis)
    return x


def folded_indices(indices: Tensor, length: int, mode: str) -> Tensor:
    """Bring indices inside an axis by `edge`, `wrap`, `reflect` (about the last element) or `symmetric` (beyond it)."""
    if mode == "edge" or length == 1:
        return indices.clamp(0, length - 1)
    if mode == "wrap":
        return indices % length
    period = 2 * length - 2 * (mode == "reflect")
    indices = indices % period
    return torch.where(indices < length, indices, period - indices - (mode == "symmetric") * 1)


@operator("Pad", since=2, host=(1, 2, 3), types=moved)
def pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Tensor:
    """`pads` and `value` are attributes before opset 11. Negative amounts crop before anything is added."""
    require(mode in ("constant", "edge", "reflect", "wrap"), f"mode={mode}")
    chosen, amounts = list(range(x.ndim)) if axes is None else positive_axes(axes, x.ndim), ints(pads)
    begin, end = [0] * x.ndim, [0] * x.ndim
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        begin[axis], end[axis] = before, after
        require(max(-before, 0) + max(-after, 0) <= x.shape[axis], "Pad that crops more than there is")
    if mode == "constant":
        if isinstance(value, Tensor):
            value = value.item() if value.numel() else None
        return pad_ends(x, begin, end, 0 if value is None else value)
    x = pad_ends(x, [min(amount, 0) for amount in begin], [min(amount, 0) for amount in end])
    for axis, length in enumerate(x.shape):
        if begin[axis] > 0 or end[axis] > 0:
            require(length, f"{mode} padding of an empty axis")
            indices = torch.arange(-max(begin[axis], 0), length + max(end[axis], 0), device=x.device)
            x = x.index_select(axis, folded_indices(indices, length, mode))
    return x


@operator("CenterCropPad", since=18, host=(1,), types=moved)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    change = [0] * x.ndim
    for axis, size in zip(positive_axes(axes, x.ndim) or range(x.ndim), ints(shape), strict=True):
        change[axis] = size - x.shape[axis]
    return pad_ends(x, [int(amount / 2) for amount in change], [amount - int(amount / 2) for amount in change])


@operator("DepthToSpace", types=moved)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require(mode in ("DCR", "CRD"), f"mode={mode}")
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.unflatten(1, (blocksize, blocksize, depth)).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.unflatten(1, (depth, blocksize, blocksize)).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("SpaceToDepth", types=moved)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require(mode in ("DCR", "CRD"), f"mode={mode}")
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    return blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).flatten(1, 3)


@operator("Trilu", since=14, host=(1,), types=moved)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k))


@operator("ReverseSequence", since=10, types=moved)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    rows = x.transpose(0, 1) if positive_axis(time_axis, 2) == 0 else x
    if ((lengths < 0) | (lengths > rows.shape[1])).any():
        raise ValueError(f"a sequence length lies outside 0 to {rows.shape[1]}")
    time, ends = torch.arange(rows.shape[1], device=x.device), lengths[:, None]
    batch = torch.arange(len(rows), device=x.device)[:, None]
    return rows[batch, torch.where(time < ends, ends - 1 - time, time)].movedim(0, batch_axis)
