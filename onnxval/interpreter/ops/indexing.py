"""Gathering and scattering. Indices are checked, since a bad one would end the process's use of a GPU."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from onnxval.interpreter.element_types import computed, moved, require, tensors_only
from onnxval.interpreter.geometry import along, positive_axis
from onnxval.interpreter.table import operator

_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


def checked_indices(indices: Tensor, length: int) -> Tensor:
    """As int64, with negative ones counted from the end."""
    indices = indices.long()
    outside = (indices < -length) | (indices >= length)
    if outside.any():
        raise IndexError(f"index {int(indices[outside][0])} is out of range for an axis of length {length}")
    return torch.where(indices < 0, indices + length, indices)


def element_offsets(shape: torch.Size, indices: Tensor, axis: int) -> Tensor:
    """Where each index of GatherElements or ScatterElements points in the flattened data."""
    axis = positive_axis(axis, len(shape))
    offsets = checked_indices(indices, shape[axis]) * math.prod(shape[axis + 1 :])
    for other, (count, length) in enumerate(zip(indices.shape, shape, strict=True)):
        if other != axis:
            positions = checked_indices(torch.arange(count), length).to(indices.device)
            offsets = offsets + along(positions, other, len(shape)) * math.prod(shape[other + 1 :])
    return offsets


def row_offsets(shape: torch.Size, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """Which slice each index tuple of GatherND or ScatterND names, once the indexed axes are flattened into one."""
    batch = indices.shape[:batch_dims]
    offsets = torch.arange(math.prod(batch), device=indices.device)
    offsets = offsets.reshape([*batch, *[1] * (indices.ndim - 1 - batch_dims)]).expand(indices.shape[:-1])
    for length, column in zip(shape[batch_dims:], indices.unbind(-1), strict=False):
        offsets = offsets * length + checked_indices(column, length)
    return offsets


def _rows(x: Tensor, depth: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])


@operator("Gather", types=moved)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = positive_axis(axis, x.ndim)
    y = x.index_select(axis, checked_indices(indices, x.shape[axis]).reshape(-1))
    return y.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


@operator("GatherElements", since=11, types=moved)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, checked_indices(indices, x.shape[axis]))


@operator("GatherND", since=11, types=moved)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(x.shape[:batch_dims] == indices.shape[:batch_dims], "GatherND with unequal batch axes")
    return gather(_rows(x, batch_dims + indices.shape[-1]), row_offsets(x.shape, indices, batch_dims))


def _scatter_rows(rows: Tensor, offsets: Tensor, updates: Tensor, reduction: str) -> Tensor:
    require(reduction in ("none", "add", *_REDUCTIONS), f"reduction={reduction}")
    offsets, updates = offsets.reshape(-1), updates.reshape(offsets.numel(), *rows.shape[1:])
    if reduction == "add":
        return rows.index_put((offsets,), updates, accumulate=True)
    if reduction != "none":
        return rows.scatter_reduce(0, along(offsets, 0, rows.ndim).expand_as(updates), updates, _REDUCTIONS[reduction])
    # Of repeated indices the last wins, as in the specification's loop; torch would let any win.
    order = torch.arange(len(offsets), device=rows.device)
    last = offsets.new_zeros(len(rows)).scatter_reduce_(0, offsets, order, "amax")
    return rows.index_put((offsets,), updates[last[offsets]])


def _scattered(x: Tensor, depth: int, offsets: Tensor, updates: Tensor, reduction: str) -> Tensor:
    def scatter(rows: Tensor, updates: Tensor) -> Tensor:
        return _scatter_rows(rows, offsets, updates, reduction)

    adapter = moved if reduction == "none" else computed
    return adapter(scatter, [_rows(x, depth), updates], {})[0].reshape(x.shape)


@operator("Scatter", since=9, types=tensors_only)
@operator("ScatterElements", since=11, types=tensors_only)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scattered(x, x.ndim, element_offsets(x.shape, indices, axis), updates, reduction)


@operator("ScatterND", since=11, types=tensors_only)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, indices.shape[-1], row_offsets(x.shape, indices), updates, reduction)


@operator("Compress", since=9, types=moved)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    source, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return gather(source, condition[: source.shape[axis]].nonzero()[:, 0], axis=axis)


@operator("OneHot", since=9, host=(1,), types=tensors_only)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count, axis = int(depth), positive_axis(axis, indices.ndim + 1)
    chosen = indices.long().unsqueeze(axis)
    classes = along(torch.arange(count, device=indices.device), axis, chosen.ndim)
    return moved(gather, [values, (torch.where(chosen < 0, chosen + count, chosen) == classes).long()], {})[0]
