"""Each channel, row and column on its own scale, so that a large one hides no change in a small one."""

from __future__ import annotations

import math

import numpy as np
import torch

from onnxval.load.values import Value
from onnxval.numerics.convert import to_numpy, to_torch
from onnxval.numerics.difference import is_float, measure
from onnxval.report import Difference

# A value this large that is the same on both sides is a mask, such as -1e9, and sets no scale.
_MASK = 1e4
# A slice with fewer values that are not zero may be small by chance, so it is held to the tensor's typical magnitude.
_SHORT = 8
# Chance does not explain an error that is this many times that of the large values, and beyond their float32 rounding.
_STANDS_OUT, _ROUNDING = 30, 1e-5
# The rounding of its neighbours may leak into a slice near zero, up to this share of the typical magnitude.
_LEAK = 1e-3
_MOST_SAMPLED = 1 << 16


def measure_by_slice(name: str, expected: Value, actual: Value) -> Difference:
    """As `measure`, with the `slice_error` and `worst_slice` filled in."""
    found = measure(name, expected, actual)
    if not found.max_abs or found.mismatch:
        return found
    if isinstance(expected, list):
        items = (measure_by_slice(name, *pair).slice_error for pair in zip(expected, actual, strict=True))
        found.slice_error = max(items)
        return found
    right = to_torch(actual, getattr(actual, "device", "cpu"))
    if is_float(right):
        found.slice_error, found.worst_slice = _worst_slice(to_torch(expected, right.device), right)
    return found


def _worst_slice(expected: torch.Tensor, actual: torch.Tensor) -> tuple[float, list[int] | None]:
    peak = float(torch.stack([end.double() for each in (expected, actual) for end in each.aminmax()]).abs().max())
    # Squares of ordinary values fit float32, which is several times quicker.
    is_ordinary = 1e-10 < peak < _MASK and torch.float64 not in (expected.dtype, actual.dtype)
    expected, actual = (each.to(torch.float32 if is_ordinary else torch.float64) for each in (expected, actual))
    errors = actual - expected
    if not is_ordinary:
        ignored = ~errors.isfinite() | ((errors == 0) & (expected.abs() >= _MASK))
        expected, errors = expected.masked_fill(ignored, 0), errors.masked_fill_(ignored, 0)
    typical, of_large = _sampled(expected, errors)
    unusual = _STANDS_OUT * of_large + _ROUNDING * typical
    error_totals = _totals(errors.square_())
    own_totals = _totals(torch.square(expected, out=errors))
    # Scores and probabilities lie below 1, so a tensor of larger numbers sets no higher a floor than that.
    floor = max(min(math.sqrt(float(own_totals[0].sum()) / expected.numel()), 1.0) / 2, _LEAK * typical)
    worst, where = 0.0, None
    for axis in (axis for axis, length in enumerate(expected.shape) if length > 1):
        count = expected.numel() // expected.shape[axis]
        error, own = ((each[axis] / count).sqrt() for each in (error_totals, own_totals))
        # The worst of many short slices is worse than the whole by chance alone.
        chance = 1 + 4 / math.sqrt(count)
        shares = (error / own.clamp_min(floor) / chance).nan_to_num(0)
        # Counting the values in every slice is slow, and changes nothing unless the worst slice has few.
        if expected.select(axis, int(shares.argmax())).count_nonzero() < _SHORT:
            by_chance = (_totals(expected != 0)[axis] < _SHORT) & (error <= unusual)
            shares = shares.where(~by_chance, (error / own.clamp_min(max(floor, 1.5 * typical)) / chance).nan_to_num(0))
        if (largest := float(shares.max())) > worst:
            worst, where = largest, [axis, int(shares.argmax())]
    return worst, where


def _sampled(expected: torch.Tensor, errors: torch.Tensor) -> tuple[float, float]:
    """The median magnitude without zeros, and the root mean square error of the values that are at least as large."""
    step = max(expected.numel() // _MOST_SAMPLED, 1) | 1
    sizes, gaps = (np.abs(to_numpy(each.reshape(-1)[::step])) for each in (expected, errors))
    # The zeros come first.
    middle = (2 * len(sizes) - np.count_nonzero(sizes) - 1) // 2
    typical = float(np.partition(sizes, middle)[middle])
    large = sizes >= typical
    with np.errstate(over="ignore"):
        return typical, math.sqrt(float(np.square(gaps * large).sum()) / np.count_nonzero(large))


def _totals(values: torch.Tensor) -> list[torch.Tensor]:
    """For each axis, the sum of each slice across it. Halving the axes takes two passes, whatever the rank."""
    if values.ndim < 2:
        return [values * 1]
    half = values.ndim // 2
    return _totals(values.sum(list(range(half, values.ndim)))) + _totals(values.sum(list(range(half))))
