"""Operators that reshape, cut, join and pad. Results may be views of the inputs."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import torch
from torch import Tensor

from onnxval.numerics.convert import Device
from onnxval.ops.core.allowances import from_shapes, rearranged
from onnxval.ops.core.call import Call
from onnxval.ops.core.cutting import WITH_SETTINGS, Axes, Cut, Shapes, attribute, input_ranks
from onnxval.ops.core.element_types import as_given, moved, require
from onnxval.ops.core.estimates import Estimate, half_unit
from onnxval.ops.core.geometry import folded_indices, ints, pad_ends, positive_axes, positive_axis
from onnxval.ops.core.record import Op, Trait

_LARGEST = 2**31 - 1, 2**63 - 1


def identity(x: Any) -> Any:
    return x


def shape_of(x: Any, *, start: int = 0, end: int | None = None, device: Device = "cpu") -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=device)


def size_of(x: Any, *, device: Device = "cpu") -> Tensor:
    return torch.tensor(math.prod(x.shape), device=device)


def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    copied = [] if allowzero else [axis for axis, size in enumerate(ints(shape)) if size == 0]
    wanted = [x.shape[axis] if axis in copied else size for axis, size in enumerate(ints(shape))]
    if -1 in wanted and copied:
        # Infer it from the axes that are not copied: torch gives up once a copied one is empty.
        rest = math.prod(size for axis, size in enumerate(x.shape) if axis not in copied)
        wanted[wanted.index(-1)] = rest // math.prod(size for size in ints(shape) if size > 0)
    return x.reshape(wanted)


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    require(axes is None or ints(axes), "Squeeze with an empty list of axes, on which implementations disagree")
    chosen = positive_axes(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in chosen):
        raise ValueError(f"cannot squeeze the axes {chosen} of the shape {list(x.shape)}")
    return x.squeeze(sorted(set(chosen))) if chosen else x.squeeze()


def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    for axis in sorted(positive_axes(axes, x.ndim + len(ints(axes)))):
        x = x.unsqueeze(axis)
    return x


def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


def expand(x: Tensor, shape: Tensor) -> Tensor:
    return torch.broadcast_tensors(x, x.new_empty(()).expand(ints(shape)))[0]


def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(ints(repeats))


def concat(*inputs: Tensor, axis: int) -> Tensor:
    # ONNX Runtime lets the other axes of an empty input be anything.
    return torch.cat([x for x in inputs if x.numel()] or inputs, axis)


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


def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    change = [0] * x.ndim
    for axis, size in zip(positive_axes(axes, x.ndim) or range(x.ndim), ints(shape), strict=True):
        change[axis] = size - x.shape[axis]
    return pad_ends(x, [int(amount / 2) for amount in change], [amount - int(amount / 2) for amount in change])


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require(mode in ("DCR", "CRD"), f"mode={mode}")
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.unflatten(1, (blocksize, blocksize, depth)).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.unflatten(1, (depth, blocksize, blocksize)).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require(mode in ("DCR", "CRD"), f"mode={mode}")
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    return blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).flatten(1, 3)


def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k))


def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    rows = x.transpose(0, 1) if positive_axis(time_axis, 2) == 0 else x
    if ((lengths < 0) | (lengths > rows.shape[1])).any():
        raise ValueError(f"a sequence length lies outside 0 to {rows.shape[1]}")
    time, ends = torch.arange(rows.shape[1], device=x.device), lengths[:, None]
    batch = torch.arange(len(rows), device=x.device)[:, None]
    return rows[batch, torch.where(time < ends, ends - 1 - time, time)].movedim(0, batch_axis)


def _concat_allowance(call: Call) -> list[Estimate]:
    return rearranged(call, range(len(call.inputs)))


def _backward_to_the_largest(call: Call) -> str | None:
    if not any(step < 0 and end in _LARGEST for end, step in zip(ints(call.held(2)), ints(call.held(4)), strict=False)):
        return None
    return "ONNX Runtime's Slice runs backward to the start where `ends` is the largest integer. Use the smallest."


def _wraps_twice(call: Call) -> str | None:
    if call.attributes.get("mode") != "wrap":
        return None
    x, amounts = call[0].held, ints(call.held(1))
    axes = positive_axes(call.held(3), x.ndim) or range(x.ndim)
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        if max(before, after) > x.shape[axis] + min(before, 0) + min(after, 0):
            return "ONNX Runtime's Pad gives arbitrary values where it wraps by more than the axis's length."
    return None


def _pad_allowance(call: Call) -> list[Estimate]:
    (result,) = rearranged(call, (0, 2))
    if "value" in call.attributes:
        # The attribute, a float32, has padded the spread too.
        result.spread = None if result.spread is None else result.spread.abs()
        result.relative += half_unit(call.dtype)
    return [result]


def _transpose_signature(node: onnx.NodeProto, shapes: Shapes) -> str:
    letters = string.ascii_lowercase[: input_ranks(node, shapes)[0]]
    order = attribute(node, "perm", range(len(letters))[::-1])
    return f"{letters}>" + "".join(letters[axis] for axis in order if letters)


def _refit_shape(node: onnx.NodeProto, cut: Cut, broadcasts: bool = False) -> None:
    if name := cut.stored_input(node, 1):
        count = len(cut.before[name])
        first = max(input_ranks(node, cut.shapes)[0] - count, 0) if broadcasts else 0
        cut.shrink_sizes(name, [(node.output[0], first + axis) for axis in range(count)])


_RESHAPED = Axes(data_inputs=1, reshapes=True)
_mover = partial(Op, types=moved, allowance=rearranged, traits=Trait.MOVES_DATA)

OPS = [
    Op("Shape", shape_of, types=as_given, allowance=from_shapes, traits=Trait.READS_SHAPE),
    Op("Size", size_of, types=as_given, allowance=from_shapes, traits=Trait.READS_SHAPE),
    _mover("Identity", identity, types=as_given, traits=Trait.MOVES_DATA | Trait.CONVERTS),
    _mover("Reshape", reshape, since=5, host=(1,), axes=replace(_RESHAPED, refit=_refit_shape)),
    _mover("Flatten", flatten, axes=_RESHAPED),
    _mover("Squeeze", squeeze, host=(1,), axes=_RESHAPED),
    _mover("Unsqueeze", unsqueeze, host=(1,), axes=_RESHAPED),
    _mover("Transpose", transpose, axes=Axes(_transpose_signature)),
    _mover(
        "Expand", expand, since=8, host=(1,), axes=Axes(data_inputs=1, refit=partial(_refit_shape, broadcasts=True))
    ),
    _mover("Tile", tile, since=6, host=(1,), axes=WITH_SETTINGS),
    _mover("Concat", concat, since=4, allowance=_concat_allowance),
    _mover("Split", split_tensor, since=2, host=(1,), axes=WITH_SETTINGS),
    _mover("Slice", slice_tensor, host=(1, 2, 3, 4), departure=_backward_to_the_largest, axes=WITH_SETTINGS),
    _mover("DepthToSpace", depth_to_space),
    _mover("SpaceToDepth", space_to_depth),
    _mover("ReverseSequence", reverse_sequence, since=10),
    Op(
        "Pad",
        pad,
        since=2,
        host=(1, 2, 3),
        types=moved,
        allowance=_pad_allowance,
        departure=_wraps_twice,
        axes=WITH_SETTINGS,
    ),
    Op("CenterCropPad", center_crop_pad, since=18, host=(1,), types=moved, allowance=rearranged),
    Op("Trilu", trilu, since=14, host=(1,), types=moved, allowance=rearranged),
]
