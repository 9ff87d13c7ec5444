"""Rules that judge a candidate's output against the reference's, in place of the own-error rule."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from onnxval.errors import InputError

# How many times the reference's error the candidate's may be: maximum relative, mean relative, RMS.
CROSS_CHECK_LEVELS = {"loose": (10.0, 2.0, 2.0), "medium": (5.0, 1.5, 1.5), "strict": (2.0, 1.2, 1.2)}
# Values under this share of the tensor's RMS count as that large, or one value near zero would decide everything.
NEAR_ZERO = 0.25


@dataclass(frozen=True)
class Mismatch:
    tensor: str
    count: int
    elements: int
    index: list[int]
    expected: float
    actual: float
    allowance: float
    rule: str
    sides: tuple[str, str] = ("reference", "candidate")

    def __str__(self) -> str:
        return (
            f"tensor {self.tensor}: {self.count} of {self.elements} elements are outside {self.rule}; "
            f"worst at {self.index}: {self.sides[0]} {_number(self.expected)}, {self.sides[1]} {_number(self.actual)}, "
            f"allowance {self.allowance:.3g}"
        )


@dataclass(frozen=True)
class Tolerance:
    """|candidate − reference| ≤ atol + rtol·|reference| for every element."""

    atol: float = 0.0
    rtol: float = 0.0

    def check(self, tensor: str, expected: np.ndarray, actual: np.ndarray) -> Mismatch | None:
        allowance = self.atol + self.rtol * np.abs(_finite_part(expected))
        return _outside(tensor, expected, actual, allowance, f"atol={self.atol:g}, rtol={self.rtol:g}")


@dataclass(frozen=True)
class Levels:
    """Integers at most `worst` apart, and at most `mean` apart on average, which catches a bias such as truncation."""

    worst: int
    mean: float

    def __post_init__(self) -> None:
        if not (self.worst >= 0 and self.mean >= 0):
            raise InputError(f"levels and mean_levels must be 0 or more, not {self.worst} and {self.mean}")

    def check(self, tensor: str, expected: np.ndarray, actual: np.ndarray) -> Mismatch | None:
        if mismatch := _outside(tensor, expected, actual, self.worst, f"levels={self.worst}"):
            return mismatch
        mean = _distance(expected, actual).sum() / max(expected.size, 1)
        if mean <= self.mean:
            return None
        rule = f"mean_levels={self.mean:g} (the mean difference is {mean:.3g})"
        return _outside(tensor, expected, actual, self.mean, rule)


@dataclass(frozen=True)
class CrossCheck:
    """The candidate's error against float64 may be only so many times the reference's."""

    limits: tuple[float, float, float]

    @classmethod
    def at(cls, level: str | tuple[float, float, float]) -> CrossCheck:
        limits = np.ravel(CROSS_CHECK_LEVELS.get(level, ()) if isinstance(level, str) else level).tolist()
        if len(limits) != 3 or not all(limit > 0 for limit in limits):
            raise InputError(f"cross_check is {level!r}: give {', '.join(CROSS_CHECK_LEVELS)} or three positive ratios")
        return cls((limits[0], limits[1], limits[2]))

    def check(self, tensor: str, truth: np.ndarray, expected: np.ndarray, actual: np.ndarray) -> Mismatch | None:
        sides = ("float64", "candidate")
        with np.errstate(over="ignore"):
            rounded = truth.astype(actual.dtype)
        finite = np.isfinite(rounded) & np.isfinite(actual)
        if mismatch := _outside(tensor, rounded, actual, np.where(finite, np.inf, 0), "the cross-check", sides):
            return mismatch
        if not finite.any():
            return None

        kind = ml_dtypes.finfo(actual.dtype)
        size = _rms(truth[finite])
        magnitude = np.maximum(np.abs(_finite_part(truth)), max(NEAR_ZERO * size, float(kind.smallest_normal)))
        usable = finite & np.isfinite(expected)
        # A reference that happens to be exact must not forbid one correct rounding.
        unit = float(kind.eps) / 2
        least = (unit, unit / 2, unit / 2 * max(size, float(kind.smallest_normal)))
        reference = np.maximum(_errors(_distance(truth, expected)[usable], magnitude[usable]), least)
        ratios = _errors(_distance(truth, actual)[finite], magnitude[finite]) / reference
        if (ratios <= self.limits).all():
            return None

        limits = "/".join(f"{limit:g}" for limit in self.limits)
        found = "/".join(f"{ratio:.3g}" for ratio in ratios)
        rule = f"the cross-check at {limits} (max relative/mean relative/RMS error: {found} times the reference's)"
        # Where a mean is past its bound, so is at least one element.
        broken = int(np.argmax(ratios > self.limits))
        allowance = self.limits[broken] * reference[broken] * (magnitude if broken < 2 else 1)
        return _outside(tensor, np.where(finite, truth, rounded), actual, allowance, rule, sides)


def _errors(distance: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    if not distance.size:
        return np.zeros(3)
    relative = distance / magnitude
    return np.array([relative.max(), relative.mean(), _rms(distance)])


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _finite_part(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values.astype(np.float64), nan=0, posinf=0, neginf=0)


def _distance(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Zero where both are the same NaN or infinity, and infinite where only one is."""
    if expected.dtype.kind in "iu":
        # Exact, where float64 would merge neighbouring 64-bit integers.
        larger, smaller = np.maximum(expected, actual), np.minimum(expected, actual)
        return np.subtract(larger, smaller, dtype=np.uint64, casting="unsafe").astype(np.float64)
    a, b = expected.astype(np.float64), actual.astype(np.float64)
    with np.errstate(invalid="ignore"):
        distance = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, distance)


def _outside(
    tensor: str,
    expected: np.ndarray,
    actual: np.ndarray,
    allowance: np.ndarray | float,
    rule: str,
    sides: tuple[str, str] = ("reference", "candidate"),
) -> Mismatch | None:
    distance = _distance(expected, actual)
    allowed = np.broadcast_to(allowance, distance.shape)
    outside = distance > allowed
    if not outside.any():
        return None
    index = np.unravel_index(np.argmax(np.where(outside, distance - allowed, -1)), distance.shape)
    values = expected[index].item(), actual[index].item()
    position = [int(i) for i in index]
    return Mismatch(tensor, int(outside.sum()), outside.size, position, *values, float(allowed[index]), rule, sides)


def _number(value: float) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)
