"""Holding a provider's output against an estimate."""

from __future__ import annotations

import math
from typing import Any

import torch

from onnxval.numerics.difference import (
    Tally,
    as_numbers,
    chunks,
    difference_of,
    is_float,
    measure,
    same_bits,
    working_type,
)
from onnxval.numerics.screening import Screen, screen
from onnxval.ops.core.estimates import HALF_TYPES, Estimate, half_unit
from onnxval.report import Difference, OwnError

# GPUs flush subnormal terms to zero, so errors this small never count.
_NEGLIGIBLE = {torch.float32: 2.0**-100, torch.float64: 2.0**-1000}
# As relative L2: what float32 usually stays under, and what lies far above that yet far below one rounding to a half.
_USUAL_FLOAT32 = 2.0**-20
_BEYOND_FLOAT32 = 2.0**-17
# An element that is off by this share of its own size plus the usual size was not merely rounded.
_BEYOND_ROUNDING = 2.0**-14
_KEEPS_NAN = "it passes NaN on, which ONNX does not require here"
OTHER_SIDE = "on the other side of a rounding tie or a boundary"


def screen_output(estimate: Estimate, observed: Any) -> Screen | None:
    """The quick first look, where nothing but the size of the errors matters."""
    if not is_float(estimate.held) or estimate.ties is not None or estimate.other_reading:
        return None
    if not _can_subtract(estimate.held, observed):
        return None
    tiny, floor = torch.finfo(_unit_type(estimate, observed)).tiny, estimate.floor + _NEGLIGIBLE[torch.float32]
    return screen(estimate.held, observed, tiny, estimate.relative, floor, estimate.spread)


def _unit_type(estimate: Estimate, observed: torch.Tensor) -> torch.dtype:
    return HALF_TYPES.get(estimate.dtype, observed.dtype)


def check_output(
    name: str, estimate: Estimate, observed: Any, provider: str, screened: Screen | None = None
) -> OwnError:
    """An output that `screened` shows within its allowance needs no closer look."""
    held = estimate.held
    if screened and (figures := screened.figures) and figures.share <= 1:
        error = OwnError(provider, difference_of(name, figures, held.shape, _unit_type(estimate, observed)))
        if figures.share and figures.allowance > _NEGLIGIBLE[torch.float32]:
            error.allowance, error.allowance_used = figures.allowance, figures.share
        return _with_precision(error, estimate)
    if estimate.spread is None and same_bits(held, observed):
        # A sum is the quickest way to rule NaN out.
        keeps_nan = estimate.nan_is_open and is_float(held) and held.sum().isnan() and held.isnan().any()
        difference = Difference(name, math.prod(getattr(held, "shape", ())))
        return OwnError(provider, difference, reading=_KEEPS_NAN if keeps_nan else None)
    if estimate.is_exact and not is_float(held):
        return _check_equal(measure(name, held, observed), provider)
    if not _can_subtract(held, observed):
        return _check_equal(measure(name, held, observed), provider)
    return _with_precision(_check_within(name, estimate, observed, provider), estimate)


def _with_precision(error: OwnError, estimate: Estimate) -> OwnError:
    if not error.outside:
        if error.allowance_used * estimate.widening > 1 and error.difference.relative_l2 > _USUAL_FLOAT32:
            error.precision = estimate.precision
        if estimate.dtype in HALF_TYPES and error.difference.relative_l2 > _BEYOND_FLOAT32:
            error.precision = "low-precision"
    return error


def _can_subtract(held: Any, observed: Any) -> bool:
    same_kind = is_float(observed) if is_float(held) else held.dtype == getattr(observed, "dtype", None)
    return same_kind and tuple(held.shape) == tuple(observed.shape)


def _check_equal(difference: Difference, provider: str) -> OwnError:
    wrong = difference.mismatch or difference.max_abs or difference.nan_mismatches or difference.inf_mismatches
    if not wrong:
        return OwnError(provider, difference)
    return OwnError(provider, difference, allowance_used=math.inf, outside=difference.differing)


def _check_within(name: str, estimate: Estimate, observed: Any, provider: str) -> OwnError:
    expected, actual = as_numbers(estimate.held), as_numbers(observed)
    dtype = working_type(expected, actual)
    unit_type = _unit_type(estimate, observed) if is_float(observed) else None
    tally = Tally(name, expected.numel(), unit_type)
    result = OwnError(provider, tally.difference)
    extras = [part.to(expected.device) for part in (estimate.spread, estimate.ties) if part is not None]
    worst, crossed = None, 0
    for start, (left, right, *extra) in chunks(expected, actual, *extras):
        left, right = left.to(dtype), right.to(dtype)
        allowance = left.abs().mul_(estimate.relative).add_(estimate.floor + _NEGLIGIBLE[dtype])
        spread = extra[0] if extra else None
        if spread is not None:
            allowance += spread
        errors = tally.add(start, left, right)
        shares = errors / allowance
        if tally.last_had_non_finite or not math.isfinite(float(allowance.max())):
            shares = _shares_with_non_finite(estimate, left, right, spread, allowance, shares)
            result.reading = result.reading or _non_finite_reading(estimate, left, right, spread)
        if estimate.other_reading and not result.reading and _beyond_rounding(estimate, left, errors).any():
            result.reading = estimate.other_reading
        if estimate.ties is not None and extra[1].any():
            far = (shares > 0.01) | ((shares > 0) & _beyond_rounding(estimate, left, errors))
            across = extra[1] & far & (shares <= 1)
            crossed += int(across.sum())
            shares.masked_fill_(across, 0)
        used = float(shares.max())
        if used > 1:
            result.outside += int((shares > 1).sum())
        if used > result.allowance_used:
            result.allowance_used, worst = used, (start, shares, allowance)
    position = tally.worst_position if worst is None else worst[0] + int(worst[1].argmax())
    if worst is not None and position is not None:
        result.allowance = float(worst[2][position - worst[0]])
        if result.allowance <= _NEGLIGIBLE[dtype]:
            result.allowance, result.allowance_used = 0.0, math.inf if result.outside else 0.0
    if crossed and not result.outside:
        result.note = f"{crossed} {'element lies' if crossed == 1 else 'elements lie'} {OTHER_SIDE}"
    tally.finish(expected, actual, position)
    return result


def _beyond_rounding(estimate: Estimate, expected: torch.Tensor, errors: torch.Tensor) -> torch.Tensor:
    if not is_float(estimate.held):
        return errors > 0
    sizes = expected.abs().nan_to_num_(0, 0)
    share = _BEYOND_ROUNDING * estimate.widening + 4 * half_unit(estimate.dtype)
    return errors > sizes.add_(sizes.mean()).mul_(share)


def _non_finite_reading(
    estimate: Estimate, expected: torch.Tensor, actual: torch.Tensor, spread: torch.Tensor | None
) -> str | None:
    """What a side that is right made of a NaN, of an element that may be anything, or of an overflow."""
    if estimate.nan_is_open and (nans := expected.isnan()).any():
        numbers = actual[nans & ~actual.isnan()]
        return f"it gives {float(numbers[0]):g} for NaN, which ONNX leaves open" if len(numbers) else _KEEPS_NAN
    if spread is not None:
        unknown = ~spread.isfinite() & (
            expected.isfinite() | ((expected != actual) & ~(expected.isnan() & actual.isnan()))
        )
        if unknown.any():
            return f"it gives {float(actual[unknown][0]):g} for an element of which any value is right"
    return "it overflows to infinity" if (expected.isfinite() & actual.isinf()).any() else None


def _shares_with_non_finite(
    estimate: Estimate,
    expected: torch.Tensor,
    actual: torch.Tensor,
    spread: torch.Tensor | None,
    allowance: torch.Tensor,
    shares: torch.Tensor,
) -> torch.Tensor:
    """NaN and infinity are right where the oracle has them too, or where overflow is the correct rounding."""
    finite = expected.isfinite()
    right = (expected == actual) | (expected.isnan() & (actual.isnan() | estimate.nan_is_open))
    if spread is not None:
        right |= ~spread.isfinite() & (finite | ~actual.isfinite())
    if is_float(estimate.held):
        limits = torch.finfo(HALF_TYPES.get(estimate.dtype, estimate.held.dtype))
        reach = expected.double() * actual.sign() + allowance
        right |= finite & actual.isinf() & (reach > limits.max)
    return shares.where(finite & actual.isfinite(), torch.inf).masked_fill_(right, 0)
