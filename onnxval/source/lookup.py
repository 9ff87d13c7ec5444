"""Finding, among a module's tensors, those that equal one of the graph's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from onnxval.numerics.difference import is_float, measure
from onnxval.numerics.slices import measure_by_slice
from onnxval.report import Difference

if TYPE_CHECKING:
    from onnxval.source.capture import Point

_SAMPLED = 128
# A sample of the elements may lie this many times further apart than the whole.
_SAMPLING_SLACK = 30
_PLAIN, _PLAIN_PEAK = 2e-6, 2e-5


def difference(expected: torch.Tensor, actual: torch.Tensor) -> Difference:
    """The types need not be the same, since exporters widen integers and masks."""
    if expected.shape == actual.shape and not (is_float(expected) and is_float(actual)):
        found = measure("", expected.double(), actual.double())
        # One wrong index among large ones is no small error.
        found.slice_error = (found.differing / max(found.elements, 1)) ** 0.5 if found.max_abs else 0.0
        return found
    return _plain_rounding(expected, actual) or measure_by_slice("", expected, actual)


def _plain_rounding(expected: torch.Tensor, actual: torch.Tensor) -> Difference | None:
    """Most tensors are so close in every element that no slice needs a look."""
    if expected.shape != actual.shape or expected.dtype != torch.float32 or not expected.numel():
        return None
    error, norm = (actual - expected).abs_(), float(expected.norm())
    largest, total = float(error.max()), float(error.norm())
    scale = min(norm / expected.numel() ** 0.5, 1.0)
    if not (total <= _PLAIN * norm < math.inf and largest <= _PLAIN_PEAK * scale):
        return None
    return Difference("", expected.numel(), int(error.count_nonzero()), largest, total / norm if total else 0.0)


def is_comparable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_complex()


class Lookup:
    """A few elements of each tensor rule out nearly all of the same shape at once."""

    def __init__(self, points: Iterable[Point]):
        self._points: dict[tuple[int, ...], list[Point]] = defaultdict(list)
        for point in points:
            if is_comparable(point.value):
                self._points[tuple(point.value.shape)].append(point)
        self._places: dict[int, torch.Tensor] = {}
        self._sketches = {
            shape: torch.stack([self._sketch(point.value) for point in points])
            for shape, points in self._points.items()
        }

    def has_shape(self, shape: Iterable[int]) -> bool:
        return tuple(shape) in self._sketches

    def near(self, value: Any, tolerance: float) -> list[Point]:
        """Every point that may lie within this relative distance, the nearest first."""
        if not is_comparable(value) or not self.has_shape(value.shape):
            return []
        shape = tuple(value.shape)
        gaps = _gaps(self._sketches[shape], self._sketch(value)).tolist()
        found = [(gap, at) for at, gap in enumerate(gaps) if gap <= _SAMPLING_SLACK * tolerance]
        return [self._points[shape][at] for _, at in sorted(found)]

    def rough_gap(self, point: Point, value: torch.Tensor) -> float:
        return float(_gaps(self._sketch(point.value)[None], self._sketch(value)))

    def _sketch(self, value: torch.Tensor) -> torch.Tensor:
        size = value.numel()
        if size not in self._places:
            drawn = torch.randint(max(size, 1), (_SAMPLED,), generator=torch.Generator().manual_seed(0))
            self._places[size] = drawn if size > _SAMPLED else torch.arange(size)
        sampled = value.reshape(-1)[self._places[size].to(value.device)]
        return sampled.cpu().double().nan_to_num(0, 0, 0)


def _gaps(sketches: torch.Tensor, sketch: torch.Tensor) -> torch.Tensor:
    return ((sketches - sketch).norm(dim=1) / sketches.norm(dim=1)).nan_to_num(0, 1e9)
