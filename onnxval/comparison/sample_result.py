"""What is remembered of every sample. It is small, since there may be many thousands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxval.comparison import wording
from onnxval.comparison.gate import Results
from onnxval.detections.rows import image_size
from onnxval.load.images import Placement
from onnxval.load.samples import Sample
from onnxval.numerics.boxes import iou
from onnxval.numerics.margins import Array
from onnxval.report import Change, Detection, Flip

FATES = "matched", "dropped", "added", "relabelled", "moved"
# A detection, with its place in FATES, and how it differs from its partner. What it lacks is NaN.
ROW = np.dtype(
    [
        ("image", "i4"),
        ("label", "f8"),
        ("box", "f4", 4),
        ("score", "f4"),
        ("fate", "u1"),
        ("iou", "f4"),
        ("change", "f4"),
    ]
)
_MOST_CHANGES = 20


@dataclass(frozen=True)
class SampleResult:
    """`counts` go with FATES. `tables` hold each side's detections as ROWs."""

    badness: tuple[Any, ...]
    severity: float
    cosine: float | None
    # The outputs that are past their gate, and that no count of detections describes.
    other_outputs: tuple[str, ...]
    # The width and height of the model's input, and where an image file lies in it.
    size: tuple[int, int] | None
    placement: Placement | None
    unit: str | None = None
    counts: tuple[int, int, int, int, int] = (0, 0, 0, 0, 0)
    tables: tuple[bytes, bytes] = (b"", b"")

    @classmethod
    def of(cls, sample: Sample, results: Results) -> SampleResult:
        others = results.other_outputs
        common = results.badness, results.severity, results.cosine, others, image_size(sample.arrays), sample.placement
        if results.outcome is None:
            return cls(*common)
        report = results.outcome.report
        counts = report.matched, report.dropped, report.added, report.relabelled, report.moved
        return cls(*common, report.unit, counts, (b"", b"") if report.unit == "pixel" else _tables(results))

    @property
    def order(self) -> tuple[Any, ...]:
        return self.badness

    def rows(self, role: int) -> Array:
        return np.frombuffer(self.tables[role], ROW)


def distance(results: Results) -> float:
    """How far the results have moved, as one figure that grows smoothly: about 1 where all of them are lost."""
    parts = [min(results.severity, 1.0) if math.isfinite(results.severity) else 1.0]
    if results.outcome is not None:
        report = results.outcome.report
        gone = report.dropped + report.added + report.relabelled
        parts.append(min(gone / max(gone + report.matched + report.moved, 1), 1.0))
        if report.unit == "detection":
            rows = np.frombuffer(_tables(results)[0], ROW)
            parts += [float(np.nansum(each)) / max(len(rows), 1) for each in (1 - rows["iou"], rows["change"])]
    return math.hypot(*parts)


def _tables(results: Results) -> tuple[bytes, bytes]:
    assert results.outcome is not None
    report = results.outcome.report
    with np.errstate(all="ignore"):
        tables = _table(report.reference), _table(report.candidate)
        pairs = results.outcome.pairs
        if pairs is None:  # Classes go row by row.
            pairs = [(row, row) for row in range(min(map(len, tables)))]
        theirs, ours = np.array(pairs, np.int64).reshape(-1, 2).T
        before, after = tables[0][theirs], tables[1][ours]
        shared = np.where((before["box"] == after["box"]).all(axis=1), 1, iou(before["box"], after["box"]))
        tables[0]["iou"][theirs] = np.where(np.isfinite(before["box"]).all(axis=1), shared, np.nan)
        tables[0]["change"][theirs] = np.abs(after["score"] - before["score"])
    fates = {id(each): change.kind for change in report.changes for each in (change.reference, change.candidate)}
    for table, detections in zip(tables, (report.reference, report.candidate), strict=True):
        table["fate"] = [FATES.index(fates.get(id(each), "matched")) for each in detections]
    return tables[0].tobytes(), tables[1].tobytes()


def _table(detections: list[Detection]) -> Array:
    nan = math.nan
    return np.array([(each.image, each.label, each.box or nan, each.score, 0, nan, nan) for each in detections], ROW)


@dataclass(frozen=True)
class Explanation:
    """Why a sample changed, as far as is known. A greater `depth` has looked closer.

    `description` and `decision` are those of the worst change. `margins` have each flip's kind and its distance from
    its threshold.
    """

    depth: int
    badness: tuple[Any, ...]
    description: str
    decision: Flip | None
    margins: tuple[tuple[str, float], ...]
    changes: tuple[Change, ...]

    @classmethod
    def of(cls, results: Results, depth: int = 0, decisions: Sequence[Flip | None] = ()) -> Explanation:
        """`decisions` go with the changes, and then with the outputs that are past their gate."""
        changes = results.outcome.report.changes if results.outcome else []
        decisions = decisions or [change.decision for change in changes]
        margins = {
            (flip.node, flip.kind, *flip.element): (flip.kind, margin)
            for flip in filter(None, decisions)
            if (margin := _margin(flip)) is not None
        }
        description = changes[0].description if changes else wording.of_results(results)
        first = decisions[0] if decisions else None
        return cls(depth, results.badness, description, first, tuple(margins.values()), tuple(changes[:_MOST_CHANGES]))

    @property
    def order(self) -> tuple[Any, ...]:
        return self.badness, self.depth


def _margin(flip: Flip) -> float | None:
    """From the threshold to the further of the two values."""
    if flip.threshold is None or flip.reference is None or flip.candidate is None:
        return None
    margins = abs(flip.reference - flip.threshold), abs(flip.candidate - flip.threshold)
    return max(margins) if all(map(math.isfinite, margins)) else None
