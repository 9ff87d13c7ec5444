"""Whether the results hold: the detections as sets, and every other output against its gate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from onnxval.detections import Outcome, Reader
from onnxval.load.model import Value
from onnxval.numerics.difference import measure, same_bits
from onnxval.numerics.margins import figures
from onnxval.numerics.slices import measure_by_slice
from onnxval.report import Difference
from onnxval.runtimes import Arrays

GATE = 0.01


class Changes(NamedTuple):
    """The part of `Results` that says which of them changed."""

    outcome: Outcome | None
    failing: dict[str, str]


@dataclass(frozen=True)
class Results:
    """`failing` says why each thing is past its gate: an output, or a part of one, named "OUTPUT (PART)"."""

    differences: list[Difference]
    outcome: Outcome | None = None
    failing: dict[str, str] = field(default_factory=dict)
    # The largest error among what the gate looks at.
    severity: float = 0.0
    # The outputs that the detections are read from.
    detection_outputs: tuple[str, ...] = ()
    all_nan: bool = False
    # With `min_cosine`, that of the least similar row.
    cosine: float | None = None

    @property
    def identical(self) -> bool:
        return not any(difference.differing for difference in self.differences)

    @property
    def changed(self) -> bool:
        return bool(self.changed_outputs)

    @property
    def changed_outputs(self) -> list[str]:
        detections = self.detection_outputs if self.outcome is not None and self.outcome.changed else ()
        return [*detections, *map(self.output_of, self.failing)]

    @property
    def other_outputs(self) -> tuple[str, ...]:
        """The changed outputs that no count of detections describes. Classes of another shape were not counted."""
        misshapen = {each.tensor for each in self.differences if each.mismatch == self.failing.get(each.tensor, "")}
        changed = dict.fromkeys(self.changed_outputs)
        return tuple(name for name in changed if name in misshapen or name not in self.detection_outputs)

    def output_of(self, part: str) -> str:
        return part if any(each.tensor == part for each in self.differences) else part.rpartition(" (")[0]

    @property
    def badness(self) -> tuple[bool, int, int, int, float, bool]:
        """Orders samples. A lost detection is worse than any other change, and a moved one is the mildest."""
        report = self.outcome.report if self.outcome else None
        lost, other, moved = (report.dropped, report.added + report.relabelled, report.moved) if report else (0, 0, 0)
        return self.changed, lost, other, moved, self.severity, not self.identical


@dataclass(frozen=True)
class Gate:
    """Tolerances are by output name, with the default under ""."""

    reader: Reader | None = None
    atol: Mapping[str, float] = field(default_factory=dict)
    rtol: Mapping[str, float] = field(default_factory=dict)
    min_cosine: float | None = None

    def compare(self, inputs: Arrays, reference: Arrays, candidate: Arrays) -> Results:
        """Both sides' outputs go by the reference's names."""
        differences = [measure(name, value, candidate[name]) for name, value in reference.items() if name in candidate]
        found = self._apply(inputs, reference, candidate, differ=any(each.differing for each in differences))
        is_void = all_nan(reference) and all_nan(candidate)
        return replace(found, differences=differences + found.differences, all_nan=is_void)

    def changes(self, inputs: Arrays, reference: Arrays, candidate: Arrays) -> Changes:
        """For a search over many runs. Measuring outputs as large as masks would take most of its time."""
        differ = not all(same_bits(value, candidate[name]) for name, value in reference.items() if name in candidate)
        found = self._apply(inputs, reference, candidate, differ)
        return Changes(found.outcome, found.failing)

    def _apply(self, inputs: Arrays, reference: Arrays, candidate: Arrays, differ: bool) -> Results:
        """Its `differences` are only those of the outputs that the candidate lacks."""
        gated = {name: (reference[name], candidate[name]) for name in reference if name in candidate}
        lost = {
            name: Difference(name, 1, 1, mismatch="the second model lacks it")
            for name in reference
            if name not in candidate
        }
        cosines = {name: _lowest_cosine(*gated[name]) for name in self.embeddings(reference) if name in gated}
        outcome, read = None, tuple[str, ...]()
        if self.reader is not None:
            outcome = self.reader.compare(inputs, reference, candidate)
            # A classifier and a map read one output, which stays under the gate.
            read = tuple(self.reader.outputs or ([self.reader.output] if hasattr(self.reader, "output") else reference))
            gated = {name: pair for name, pair in gated.items() if name not in self.reader.outputs}
            gated |= outcome.aligned if differ else {}
        measured = {name: measure_by_slice(name, *pair) for name, pair in gated.items() if name not in lost}
        objections = {
            name: self._objection(name, each, *gated[name], cosines.get(name)) for name, each in measured.items()
        }
        failing = dict.fromkeys(lost, "the second model lacks it") | {
            name: text for name, text in objections.items() if text
        }
        severity = max((each.size for each in (measured | lost).values()), default=0.0)
        cosine = min(cosines.values(), default=None)
        return Results(list(lost.values()), outcome, failing, severity, read, cosine=cosine)

    def embeddings(self, outputs: Arrays) -> list[str]:
        """The outputs that `min_cosine` gates."""
        if self.min_cosine is None:
            return []
        read = self.reader.outputs if self.reader else []
        return [name for name, each in outputs.items() if name not in read and _is_float_array(each) and each.size > 1]

    def _objection(
        self, name: str, difference: Difference, expected: Value, actual: Value, cosine: float | None = None
    ) -> str | None:
        """Why this is past its gate, if it is."""
        if not difference.differing or difference.mismatch:
            return difference.mismatch
        if non_finite := difference.nan_mismatches + difference.inf_mismatches:
            return f"{non_finite:,} of {difference.elements:,} elements are NaN or infinite on one side only"
        if isinstance(expected, list):
            pairs = zip(expected, actual, strict=True)
            return next(
                filter(None, (self._objection(name, measure_by_slice(name, *pair), *pair) for pair in pairs)), None
            )
        output = name.partition(" (")[0]
        atol, rtol = (given.get(name, given.get(output, given.get(""))) for given in (self.atol, self.rtol))
        share = f"{difference.differing:,} of {difference.elements:,} elements"
        differ = f"{share} differ, relative L2 {difference.relative_l2:.2g}"
        if not _is_float_array(expected):
            return differ
        if cosine is not None and self.min_cosine is not None and cosine < self.min_cosine:
            return f"its least similar row has cosine {figures(cosine, self.min_cosine)[0]}"
        if atol is not None or rtol is not None:
            return _outside_tolerance(expected, actual, atol or 0.0, rtol or 0.0)
        if cosine is not None:
            return None
        if difference.relative_l2 <= GATE < difference.slice_error and difference.worst_slice:
            axis, index = difference.worst_slice
            return f"{differ}, but {difference.slice_error:.2g} at index {index} of axis {axis}"
        return differ if difference.size > GATE else None


def _outside_tolerance(expected: Value, actual: Value, atol: float, rtol: float) -> str | None:
    actual, expected = (np.asarray(value).astype(np.float64) for value in (actual, expected))
    outside = np.count_nonzero(~np.isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True))
    return f"{outside:,} of {actual.size:,} elements are outside atol={atol:g}, rtol={rtol:g}" if outside else None


def _lowest_cosine(expected: Value, actual: Value) -> float:
    """A row runs along the last axis that is longer than one. What cannot be compared has cosine 0."""
    if not _is_float_array(actual) or actual.shape != expected.shape:
        return 0.0
    length = np.squeeze(expected).shape[-1]
    first, second = (value.astype(np.float64).reshape(-1, length) for value in (expected, actual))
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    # A mask's infinity, on both sides, says nothing of the row's direction.
    first, second = (np.where(same & ~np.isfinite(rows), 0, rows) for rows in (first, second))
    with np.errstate(all="ignore"):
        cosines = (first * second).sum(axis=1) / (np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1))
    return float(np.nan_to_num(cosines[~same.all(axis=1)]).min(initial=1))


def _is_float_array(value: Value) -> bool:
    floats = ("float16", "bfloat16", "float32", "float64")
    return isinstance(value, np.ndarray | np.generic) and value.dtype.name in floats


def all_nan(outputs: Arrays) -> bool:
    real = [value for value in outputs.values() if _is_float_array(value) and value.size]
    return bool(real) and all(np.isnan(value).all() for value in real)
