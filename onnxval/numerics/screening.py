"""All the figures of a comparison in one pass, without waiting for the device.

This serves the usual case: float32 numbers that are all finite and of ordinary size. For any other, `figures` is None
and the caller takes its general route.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

# On a CPU, the few temporaries of one chunk stay in the cache.
_CHUNK = 1 << 15
_EXPONENT_BITS = 0x7F800000
# Sums of squares in this range have neither overflowed nor lost their terms to underflow in float32.
SAFE_SQUARES = (1e-28, 1e36)


class Figures(NamedTuple):
    """Sums, then maxima, then the element that uses the largest share of its allowance."""

    differing: float
    expected_squares: float
    actual_squares: float
    error_squares: float
    allowances: float
    max_abs: float
    # The largest error over the power of two below its expected value.
    max_binades: float
    share: float
    position: float
    expected: float
    actual: float
    allowance: float


_SUMS, _SHARE = slice(Figures._fields.index("max_abs")), Figures._fields.index("share")


@dataclass(eq=False)
class Screen:
    """`rows` has the figures of each part of the tensor. On a GPU they stay there until they are fetched."""

    rows: torch.Tensor | np.ndarray

    @functools.cached_property
    def figures(self) -> Figures | None:
        fetch([self])
        rows = np.asarray(self.rows)
        row = rows[0]
        if len(rows) > 1:
            row = np.concatenate(
                [rows[:, _SUMS].sum(0), rows[:, _SUMS.stop : _SHARE].max(0), rows[rows[:, _SHARE].argmax(), _SHARE:]]
            )
        found = Figures(*row.tolist())
        squares = found.expected_squares, found.actual_squares, *[found.error_squares] * bool(found.max_abs)
        is_usual = all(SAFE_SQUARES[0] < each < SAFE_SQUARES[1] for each in squares)
        return found if is_usual and all(map(math.isfinite, found)) else None


def screen(
    expected: torch.Tensor,
    actual: torch.Tensor,
    tiny: float,
    relative: float,
    floor: float,
    spread: torch.Tensor | None,
) -> Screen | None:
    """An element's allowance is `spread + relative * |expected| + floor`. `tiny` is its type's least normal number."""
    if not expected.numel() or torch.float64 in (expected.dtype, actual.dtype):
        return None
    flat = [
        each.reshape(-1).float()
        for each in (expected, actual, *([] if spread is None else [spread.to(expected.device)]))
    ]
    if expected.is_cpu:
        return Screen(_rows_on_host([each.numpy() for each in flat], tiny, relative, floor))
    kernel = fused_kernel()
    return None if kernel is None else Screen(kernel(flat, tiny, relative, floor))


def fetch(screens: Sequence[Screen]) -> None:
    """Bring these figures to the host, with one wait for the device."""
    waiting = [(each, each.rows) for each in screens if isinstance(each.rows, torch.Tensor)]
    if waiting:
        fetched = torch.cat([rows for _, rows in waiting]).cpu().split([len(rows) for _, rows in waiting])
        for (each, _), rows in zip(waiting, fetched, strict=True):
            each.rows = rows.numpy()


@functools.cache
def fused_kernel() -> Callable[..., torch.Tensor] | None:
    """None where Triton is missing or has no C compiler. The general route is slower, and no less exact."""
    try:
        from onnxval.numerics.screening_kernel import rows_on_device

        rows_on_device([torch.ones(2, device="cuda")] * 2, 1.0, 0.0, 1.0)
    except Exception:
        return None
    return rows_on_device


def _rows_on_host(flat: list[np.ndarray], tiny: float, relative: float, floor: float) -> np.ndarray:
    rows = []
    # NumPy's maximum is several times slower against a scalar, and its arithmetic into fresh memory.
    scratch = np.empty((5, min(len(flat[0]), _CHUNK)), np.float32)
    scratch[0], scratch[1] = tiny, floor
    with np.errstate(all="ignore"):
        for start in range(0, len(flat[0]), _CHUNK):
            expected, actual, *spread = (each[start : start + _CHUNK] for each in flat)
            least, floors, error, allowance, spare = scratch[:, : len(expected)]
            np.abs(np.subtract(actual, expected, out=error), out=error)
            differing = np.count_nonzero(expected.view(np.int32) != actual.view(np.int32))
            squares = expected.dot(expected), actual.dot(actual), error.dot(error)
            allowed = floors
            if relative:
                allowed = np.multiply(np.abs(expected, out=allowance), np.float32(relative), out=allowance)
                allowed += floors
            if spread:
                allowed = np.add(allowed, spread[0], out=allowance)
            at = (error if allowed is floors else np.divide(error, allowed, out=spare)).argmax()
            np.bitwise_and(expected.view(np.int32), _EXPONENT_BITS, out=spare.view(np.int32))
            binades = np.divide(error, np.maximum(spare, least, out=spare), out=spare).max()
            worst = error[at] / allowed[at], start + at, expected[at], actual[at], allowed[at]
            rows.append((differing, *squares, allowed.max(), error.max(), binades, *worst))
    return np.array(rows, np.float64)
