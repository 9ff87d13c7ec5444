"""Pooling over windows, one spatial axis after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxval.numerics.difference import as_numbers
from onnxval.ops.core.allowances import nan_input
from onnxval.ops.core.call import Call, distance
from onnxval.ops.core.choices import adopted, fits, open_indices
from onnxval.ops.core.element_types import require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.geometry import Window, along, window
from onnxval.ops.core.readings import maximum_of_minus_infinity
from onnxval.ops.core.record import Op, Triton
from onnxval.ops.core.sums import weighted_sum


def _pool_window(x: Tensor, kernel_shape: Sequence[int], **placing: Any) -> Window:
    unknown = placing.keys() - {"auto_pad", "pads", "strides", "dilations", "ceil_mode"}
    require(not unknown, f"pooling with the attributes {sorted(unknown)}")
    return window(x.shape[2:], kernel_shape, **placing)


def _lowest(dtype: torch.dtype) -> float | int:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _pooled(x: Tensor, sliding: Window, neutral: float, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    y = sliding.pad(x, neutral)
    for axis, (size, count) in enumerate(zip(sliding.kernel, sliding.output, strict=True)):
        before = (slice(None),) * (2 + axis)
        y = functools.reduce(combine, [y[(*before, sliding.tap(axis, offset, count))] for offset in range(size)])
    return y


def max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, output_count: int = 1, **placing: Any
) -> Tensor | tuple[Tensor, Tensor]:
    sliding = _pool_window(x, kernel_shape, **placing)
    y = _pooled(x, sliding, _lowest(x.dtype), torch.maximum)
    if output_count == 1:
        return y
    positions = torch.arange(x.numel(), device=x.device)
    if storage_order:
        positions = positions.reshape(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *range(x.ndim - 1, 1, -1))
    values, positions = sliding.pad(x), sliding.pad(positions.reshape(x.shape), -1)
    indices = torch.full_like(y, -1, dtype=torch.int64)
    for tap in sliding.taps(sliding.output):
        indices = torch.where((indices < 0) & ((values[tap] == y) | values[tap].isnan()), positions[tap], indices)
    return y, indices


def _average_divisors(lengths: Sequence[int], sliding: Window, count_include_pad: int) -> Tensor:
    """How many elements each window averages. What ceil_mode adds beyond the padding never counts."""
    divisors = torch.tensor(1)
    for axis, length in enumerate(lengths):
        starts = torch.arange(sliding.output[axis]) * sliding.strides[axis] - sliding.begin[axis]
        positions = starts[:, None] + torch.arange(sliding.kernel[axis]) * sliding.dilations[axis]
        counted = (
            positions < length + sliding.end[axis] if count_include_pad else (positions >= 0) & (positions < length)
        )
        divisors = divisors * along(counted.sum(1), axis, len(lengths))
    return divisors


def average_pool(x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **placing: Any) -> Tensor:
    sliding = _pool_window(x, kernel_shape, **placing)
    return _pooled(x, sliding, 0, torch.add) / _average_divisors(x.shape[2:], sliding, count_include_pad).to(x)


def whole_window_average(
    x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 1, **placing: Any
) -> Tensor:
    """As `average_pool` with its padding counted, but also what ceil_mode adds beyond that."""
    return _pooled(x, _pool_window(x, kernel_shape, **placing), 0, torch.add) / math.prod(kernel_shape)


def lp_pool(x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **placing: Any) -> Tensor:
    return _pooled(x.abs() ** p, _pool_window(x, kernel_shape, **placing), 0, torch.add) ** (1 / p)


def _average_allowance(call: Call) -> Estimate:
    return weighted_sum(call, math.prod(call.attributes["kernel_shape"]))


def _max_allowance(call: Call) -> list[Estimate]:
    x = call[0]
    values, *indices = call.run(call.helds)
    spread = None if x.spread is None else call.run([x.spread])[0]
    pooled = call.unrounded(values, spread, relative=x.relative, floor=x.floor, nan_is_open=True)
    return [pooled, *(open_indices(item, torch.tensor(True, device=item.device)) for item in indices)]


def _chosen_maximum(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    if len(observed) < 2 or not fits(estimates[1], observed[1]):
        return list(estimates)
    x, pooled, indices = call[0].held, estimates[0], observed[1]
    placing = dict(call.attributes)
    column_major = placing.pop("storage_order", 0)
    sliding = _pool_window(x, **placing)
    inside = indices.clamp(0, x.numel() - 1)
    image, channel, *place = torch.unravel_index(inside, (*x.shape[:2], *x.shape[:1:-1]) if column_major else x.shape)
    place = place[::-1] if column_major else place
    own = torch.unravel_index(torch.arange(indices.numel(), device=x.device).reshape(indices.shape), indices.shape)
    valid = (inside == indices) & (image == own[0]) & (channel == own[1])
    for axis, coordinate in enumerate(place):
        offset = coordinate - (own[2 + axis] * sliding.strides[axis] - sliding.begin[axis])
        step = sliding.dilations[axis]
        valid &= (offset >= 0) & (offset % step == 0) & (offset < sliding.kernel[axis] * step)
    valid &= ~(distance(as_numbers(call[0].held)[image, channel, *place], as_numbers(pooled.held)) > 2 * pooled.bound())
    padded = sliding.pad(as_numbers(x), math.nan)
    maxima = torch.stack([padded[tap] == pooled.held for tap in sliding.taps(sliding.output)]).sum(0)
    return [pooled, adopted(estimates[1].held, indices, valid, bool((maxima > 1).any()))]


def _dilated_same(call: Call) -> str | None:
    given = call.attributes
    widened = (
        step > 1 and size > 1 for step, size in zip(given.get("dilations", ()), given["kernel_shape"], strict=False)
    )
    if not given.get("auto_pad", "").startswith("SAME") or not any(widened):
        return None
    return f"ONNX Runtime's {call.node.op_type} leaves the dilations out of SAME padding. Explicit pads work."


def _pool_in_triton(
    mode: str, x: Tensor, kernel_shape: Sequence[int], count_include_pad: int = 0, ceil_mode: int = 0, **placing: Any
) -> Tensor:
    from onnxval_ops.pool import pool

    sliding = _pool_window(x, kernel_shape, ceil_mode=ceil_mode, **placing)
    counted = bool(count_include_pad)
    return pool(mode, x, kernel_shape, ceil_mode=bool(ceil_mode), count_include_pad=counted, **sliding.explicit)


def _max_pool_in_triton(x: Tensor, *, storage_order: int = 0, output_count: int = 1, **attributes: Any) -> Tensor:
    require(output_count == 1, "MaxPool with indices")
    return _pool_in_triton("max", x, **attributes)


OPS = [
    Op(
        "MaxPool",
        max_pool,
        allowance=_max_allowance,
        choice=_chosen_maximum,
        undefined=nan_input,
        departure=lambda call: _dilated_same(call) or maximum_of_minus_infinity(call),
        triton=Triton(_max_pool_in_triton),
    ),
    Op(
        "AveragePool",
        average_pool,
        allowance=_average_allowance,
        departure=_dilated_same,
        triton=Triton(partial(_pool_in_triton, "average")),
    ),
    Op("LpPool", lp_pool, since=2, departure=_dilated_same),
]
