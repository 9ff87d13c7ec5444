"""How far a value is from the threshold that it crossed, or nearly did, and how to say so."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Site:
    """Where a decision is taken, and the type in whose ULPs its margins are counted."""

    node: str
    op_type: str
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, node: ir.Node, *operands: Array) -> Site:
        return cls(node.name or "", node.op_type, coarsest(*operands))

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
    sample = np.sort(distance[:: max(distance.size // 4096, 1)])[:NOISE_NEIGHBOURS]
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


def counted(flips: Sequence[Flip], total: int) -> list[Flip]:
    """The first few flips, each knowing how many the node has."""
    for flip in flips[:MAX_FLIPS]:
        flip.count = int(total)
    return list(flips[:MAX_FLIPS])


def _margin(margins: list[float], near: bool) -> float | None:
    return (min if near else max)(margins) if all(map(math.isfinite, margins)) else None
