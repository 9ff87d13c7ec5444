"""How far a value is from the threshold that it crossed, or nearly did, and how to say so."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxval.load.model import Value
from onnxval.report import Flip, FlipKind

Array: TypeAlias = NDArray[Any]

MAX_FLIPS = 3
# Noise depends on the value (a sigmoid's tails have none), so it is measured on this many values around a threshold.
NOISE_NEIGHBOURS = 8
# A decision is a close call if the sides' values are within this share of their scale.
CLOSE_SHARE = 0.05
# For a rounding, they must be within this share of a step, or within this many ULPs.
_CLOSE_STEPS, _CLOSE_ULPS = 0.25, 4
# A threshold this small says nothing of the scale of the values that are tested against it.
_NEAR_ZERO = 1e-3
# Logits are often negative, and typically no larger than this. Values from the mask level down only hide elements.
_LOGIT_NEGATIVE_SHARE, _LOGIT_SIZE, _MASK_LEVEL = 0.1, 20.0, -1e4
_SAMPLE = 4096


@dataclass(frozen=True)
class Site:
    """Where a decision is taken, and the type in whose ULPs its margins are counted."""

    node: str
    op_type: str
    dtype: np.dtype[Any]
    # The tensor that the values come from.
    tensor: Array = field(default_factory=lambda: np.empty(0))
    # Whether the values are rounded to whole numbers, so that a step is their scale.
    rounds: bool = False

    @classmethod
    def of(cls, node: ir.Node, *operands: Array, rounds: bool = False) -> Site:
        return cls(node.name or "", node.op_type, coarsest(*operands), operands[0], rounds)

    def are_close(self, first: Any, second: Any, threshold: Any = None) -> Array:
        """Whether rounding can explain the gap between the two sides' values, element by element."""
        first, second = widen(np.asarray(first)), widen(np.asarray(second))
        with np.errstate(all="ignore"):
            gap, size = np.abs(first - second), np.maximum(np.abs(first), np.abs(second))
            if self.rounds:
                leeway = np.maximum(_CLOSE_STEPS, size * (_CLOSE_ULPS * float(ml_dtypes.finfo(self.dtype).eps)))
            else:
                leeway = self._leeway(size, size if threshold is None else threshold)
        return np.asarray(np.isfinite(leeway) & (gap <= leeway))

    def are_near(self, first: Any, second: Any, threshold: Any) -> Array:
        """Whether the values are close to each other, and the nearer one to the threshold."""
        leeway = self._leeway(np.maximum(np.abs(first), np.abs(second)), threshold)
        margin = np.minimum(np.abs(first - threshold), np.abs(second - threshold))
        return self.are_close(first, second, threshold) & (np.maximum(margin, np.abs(first - second)) <= leeway)

    def _leeway(self, size: Any, threshold: Any) -> Any:
        typical, is_logits = self._typical
        borrows = is_logits | (np.abs(threshold) <= _NEAR_ZERO)
        return CLOSE_SHARE * np.maximum(np.maximum(size, np.abs(threshold)), typical * borrows)

    @cached_property
    def _typical(self) -> tuple[float, bool]:
        """The median magnitude of the tensor, without its zeros and masks, and whether it looks like logits."""
        sample = widen(self.tensor.flat[:: max(self.tensor.size // _SAMPLE, 1) | 1])
        sample = sample[np.isfinite(sample) & (sample != 0) & (sample > _MASK_LEVEL)]
        if len(sample) < 2:
            return _NEAR_ZERO, False
        typical = float(np.median(np.abs(sample)))
        return typical, typical <= _LOGIT_SIZE and float((sample < 0).mean()) >= _LOGIT_NEGATIVE_SHARE

    def crossing(
        self,
        kind: FlipKind,
        element: Sequence[int],
        subject: str,
        values: tuple[float, float],
        threshold: float,
        *,
        noun: str = "cut",
        near: bool = False,
    ) -> Flip:
        """A value that lies on different sides of a threshold or, if `near`, within the noise of it."""
        reference, candidate = float(values[0]), float(values[1])
        margins = [ulps(value, threshold, self.dtype) for value in (reference, candidate)]
        shown = figures(reference, candidate, threshold)
        description = f"{subject} {shown[0]} on reference, {shown[1]} on candidate, {noun} {shown[2]}"
        return Flip(
            node=self.node,
            op_type=self.op_type,
            kind=kind,
            element=[int(index) for index in element],
            threshold=float(threshold),
            reference=reference,
            candidate=candidate,
            margin_ulps=_margin(margins, near),
            description=description,
            close=bool((self.are_near if near else self.are_close)(reference, candidate, threshold)),
        )

    def overtaking(
        self,
        element: Sequence[int],
        subject: str,
        values: tuple[float, float],
        rival_values: tuple[float, float],
        *,
        kind: FlipKind = "order",
        near: bool = False,
    ) -> Flip:
        """Two values that changed places. The threshold is where they draw level on the way from side to side."""
        own, rival = (float(values[0]), float(values[1])), (float(rival_values[0]), float(rival_values[1]))
        gaps = own[0] - rival[0], own[1] - rival[1]
        crossed = gaps[0] != gaps[1] and gaps[0] * gaps[1] <= 0
        level = rival[0] + (rival[1] - rival[0]) * gaps[0] / (gaps[0] - gaps[1]) if crossed else rival[0]
        tie = kind == "order" and 0 in gaps
        shown = figures(*own, *rival)
        description = (
            f"{subject} {shown[0]} against {shown[2]} on reference, {shown[1]} against {shown[3]} on candidate"
        )
        return Flip(
            node=self.node,
            op_type=self.op_type,
            kind=kind,
            element=[int(index) for index in element],
            threshold=level,
            reference=own[0],
            candidate=own[1],
            margin_ulps=_margin([ulps(a, b, self.dtype) for a, b in zip(own, rival, strict=True)], near),
            tie=tie,
            description=description + (" (a tie)" if tie else ""),
            close=bool(self.are_close(*own) & self.are_close(*rival)),
        )


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def is_number(value: Value) -> bool:
    return isinstance(value, np.ndarray) and (is_float(value) or "int" in value.dtype.name)


def coarsest(*arrays: Array) -> np.dtype[Any]:
    """The float type with the fewest digits among the arrays'; without one, the first array's type."""
    floats = [array.dtype for array in arrays if is_float(array)]
    return min(floats, key=lambda dtype: ml_dtypes.finfo(dtype).nmant) if floats else arrays[0].dtype


def widen(array: Array) -> Array:
    """The same numbers in a type that NumPy computes in quickly and without wrapping."""
    if array.dtype in (np.float32, np.float64):
        return array
    return array.astype(np.float32 if is_float(array) else np.float64)


def ulps(a: float, b: float, dtype: np.dtype[Any]) -> float:
    """The number of values of the type from a to b."""
    if "float" not in dtype.name or not math.isfinite(a - b):
        return abs(a - b)
    info = ml_dtypes.finfo(dtype)

    def ordinal(value: float) -> tuple[int, float]:
        exponent = max(math.frexp(value)[1] - 1, info.minexp) if value else info.minexp
        binades = (exponent - info.minexp) * (-1 if value < 0 else 1)
        return binades << info.nmant, math.ldexp(value, info.nmant - exponent)

    (whole_a, part_a), (whole_b, part_b) = ordinal(a), ordinal(b)
    return abs((whole_a - whole_b) + (part_a - part_b))


def figures(*values: float) -> list[str]:
    """The values with five digits, or as many more as it takes to tell them apart."""
    distinct = len({repr(float(value)) for value in values})
    for digits in range(5, 18):
        shown = [f"{value:.{digits}g}" for value in values]
        if len(set(shown)) == distinct:
            break
    return shown


def noise_near(reference: Array, candidate: Array, threshold: float) -> float:
    """The largest difference between the sides among the values that lie closest to a threshold."""
    distance = np.abs(reference - threshold).ravel()
    # A sample bounds the distance that matters, which saves partitioning millions of values.
    sample = np.sort(distance[:: max(distance.size // _SAMPLE, 1)])[:NOISE_NEIGHBOURS]
    close = np.flatnonzero(~(distance > sample.max(initial=0)))
    nearest = close[smallest(distance[close], NOISE_NEIGHBOURS)]
    differences = np.abs(reference.flat[nearest] - candidate.flat[nearest])
    return float(differences[np.isfinite(differences)].max(initial=0))


def smallest(values: Array, count: int) -> Array:
    """The positions of the smallest values of a vector, in order; NaN comes last."""
    chosen = np.argpartition(values, count)[:count] if len(values) > count else np.arange(len(values))
    return chosen[np.argsort(values[chosen], kind="stable")]


def element_at(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(position, shape))


def listed(close: Array) -> list[int]:
    """Which of a node's flips to list, given which are close calls: the first few, with a far one if there is any."""
    first = list(range(min(len(close), MAX_FLIPS)))
    return first if close.all() or not close[first].all() else [*first[:-1], int(close.argmin())]


def counted(flips: Sequence[Flip], total: int | None = None) -> list[Flip]:
    """The flips to list, each knowing how many the node has."""
    chosen = [flips[at] for at in listed(np.array([flip.close for flip in flips], bool))]
    for flip in chosen:
        flip.count = int(len(flips) if total is None else total)
    return chosen


def _margin(margins: list[float], near: bool) -> float | None:
    return (min if near else max)(margins) if all(map(math.isfinite, margins)) else None
