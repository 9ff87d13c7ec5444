"""Gathering and scattering. Indices are checked, since a bad one would end the process's use of a GPU."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from onnxval.ops.core.allowances import exact_only, rearranged
from onnxval.ops.core.call import Call
from onnxval.ops.core.cutting import Axes
from onnxval.ops.core.element_types import computed, moved, require, tensors_only
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.geometry import along, positive_axis
from onnxval.ops.core.record import Op, Trait
from onnxval.ops.core.sums import weighted_sum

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


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = positive_axis(axis, x.ndim)
    y = x.index_select(axis, checked_indices(indices, x.shape[axis]).reshape(-1))
    return y.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, checked_indices(indices, x.shape[axis]))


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


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scattered(x, x.ndim, element_offsets(x.shape, indices, axis), updates, reduction)


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, indices.shape[-1], row_offsets(x.shape, indices), updates, reduction)


def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    require(mode in ("linear", "circular"), f"mode={mode}")
    places = along(torch.arange(update.shape[axis], device=cache.device), axis, cache.ndim)
    places = places if starts is None else places + along(starts, 0, cache.ndim)
    places = places % cache.shape[axis] if mode == "circular" else places
    return scatter_elements(cache, places.expand(update.shape), update, axis=axis)


def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    source, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return gather(source, condition[: source.shape[axis]].nonzero()[:, 0], axis=axis)


def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count, axis = int(depth), positive_axis(axis, indices.ndim + 1)
    chosen = indices.long().unsqueeze(axis)
    classes = along(torch.arange(count, device=indices.device), axis, chosen.ndim)
    return moved(gather, [values, (torch.where(chosen < 0, chosen + count, chosen) == classes).long()], {})[0]


def _gather_allowance(call: Call) -> list[Estimate]:
    require(call[1].is_exact, "indices that may go either way")
    return rearranged(call)


def _scatter_allowance(call: Call) -> Estimate | list[Estimate]:
    require(call[1].is_exact, "indices that may go either way")
    reduction = call.attributes.get("reduction", "none")
    if reduction == "none":
        return rearranged(call, (0, 2))
    if reduction == "add":
        ones = {position: torch.ones_like(call[position].held, dtype=torch.float32) for position in (0, 2)}
        terms = call.run(call.helds, ones)[0]
        return weighted_sum(call, int(terms.max()) if terms.numel() else 1, (0, 2))
    require(call.is_exact, f"an allowance through a scatter with {reduction}")
    value = call.run(call.values)[0]
    if reduction == "mul":
        factors = call[2].held.numel()
        return call.result(value, relative=call.units(2 * factors, factors))
    return call.unrounded(value, nan_is_open=True)


def _duplicate_indices(call: Call) -> str | None:
    data, indices = call[0].held, call[1].held.long()
    if call.attributes.get("reduction", "none") != "none" or indices.numel() == 0:
        return None
    if call.node.op_type == "ScatterND":
        targets = indices.reshape(-1, indices.shape[-1])
    else:
        targets = torch.ones_like(indices).nonzero()
        targets[:, call.attributes.get("axis", 0)] = indices.reshape(-1)
    targets = targets % torch.tensor(data.shape[: targets.shape[1]]).clamp_min(1)
    return "a scatter with duplicate indices" if len(targets.unique(dim=0)) < len(targets) else None


_gather = partial(Op, types=moved, allowance=_gather_allowance, traits=Trait.MOVES_DATA)
_scatter = partial(Op, types=tensors_only, allowance=_scatter_allowance, undefined=_duplicate_indices)

OPS = [
    _gather("Gather", gather),
    _gather("GatherElements", gather_elements, since=11),
    _gather("GatherND", gather_nd, since=11),
    _gather("Compress", compress, since=9),
    _scatter("Scatter", scatter_elements, since=9),
    _scatter("ScatterElements", scatter_elements, since=11),
    _scatter("ScatterND", scatter_nd, since=11, axes=Axes("-*,u-,u*>-*")),
    Op("TensorScatter", tensor_scatter, since=24, types=tensors_only, allowance=lambda call: rearranged(call, (0, 1))),
    Op(
        "OneHot",
        one_hot,
        since=9,
        host=(1,),
        types=tensors_only,
        allowance=lambda call: exact_only(call, call[2].dtype),
    ),
]
