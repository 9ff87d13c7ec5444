"""The score cut and suppression that a model leaves to its caller, and their flips."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxval.detections.matching import pair_up
from onnxval.detections.rows import MAX_DETECTIONS, Rows
from onnxval.numerics.margins import Array, Site, coarsest, smallest
from onnxval.numerics.selection import Cause, RotatedSelection, Selection, SelectionPair
from onnxval.report import Flip

# Where rows may come in any order, a dropped one's counterpart is sought this far below the other side's cut.
_ROWS_BELOW_CUT = 300
# Pairing such rows is not worth its cost unless some score is within this share of the cut.
_NEAR_SHARE = 0.1


@dataclass(frozen=True)
class Postprocessing:
    """The score cut, the IoU threshold of suppression and the most detections kept; None skips a step."""

    score: float | None = None
    iou: float | None = None
    limit: int | None = None
    # Whether boxes of different classes suppress each other too.
    across_classes: bool = False

    def __str__(self) -> str:
        steps = [] if self.score is None else [f"score cut {self.score:g}"]
        steps += [] if self.iou is None else [f"NMS at IoU {self.iou:g}"]
        return f"{' and '.join(steps)} applied outside the graph" if steps else ""

    def select(self, rows: Rows) -> Selection | None:
        if rows.scores is None or rows.boxes is None or (self.score is None and self.iou is None):
            return None
        # A caller compares float32 scores with a float32 threshold.
        score, iou = (None if cut is None else float(rows.scores.dtype.type(cut)) for cut in (self.score, self.iou))
        kind = Selection if rows.rotated is None else RotatedSelection
        labels = None if self.across_classes else rows.labels
        return kind(rows.outlines, rows.scores, np.empty(0, np.int64), score, iou, self.limit, labels).run()


def result_rows(rows: Rows, selection: Selection | None) -> Array:
    """The rows that are results. A NaN score may stand for anything, so it counts."""
    if selection is None:
        return np.arange(len(rows))
    return np.concatenate([selection.kept, np.flatnonzero(np.isnan(selection.scores))[:MAX_DETECTIONS]])


@dataclass(frozen=True)
class PostprocessedImage:
    """One image's rows on both sides, with what was selected from them."""

    image: int
    rows: tuple[Rows, Rows]
    selections: tuple[Selection, Selection]
    positional: bool
    pixel: float

    @cached_property
    def _numbers(self) -> Array:
        """For each row of the candidate, its number in the pair: the reference's row, or a new one."""
        reference, candidate = self.rows
        if self.positional and len(reference) == len(candidate):
            return np.arange(len(candidate))
        first, second = (
            np.union1d(side.kept, smallest(-side.scores, len(side.kept) + _ROWS_BELOW_CUT)) for side in self.selections
        )
        pairs = pair_up(reference.take(first), candidate.take(second), self.pixel)
        numbers = np.full(len(candidate), -1)
        numbers[second[pairs.candidate]] = first[pairs.reference]
        numbers[numbers < 0] = len(reference) + np.arange(len(candidate) - len(pairs.candidate))
        return numbers

    @cached_property
    def _pair(self) -> SelectionPair:
        first, second = self.selections
        if not self.positional or len(first.scores) != len(second.scores):
            size = max(len(first.scores), self._numbers.max(initial=-1) + 1)
            first = _renumbered(first, np.arange(len(first.scores)), size)
            second = _renumbered(second, self._numbers, size)
        dtype = coarsest(*(np.empty(0, rows.score_type) for rows in self.rows))
        return SelectionPair(Site("", "", dtype, self.selections[0].scores), first, second, (self.image,))

    def decision(self, reference_row: int | None, candidate_row: int | None) -> Flip | None:
        """The flip that cost the one row its place or gave the other its own, or that changed its label."""
        pair = self._pair
        indices = [reference_row, None if candidate_row is None else int(self._numbers[candidate_row])]
        for index in indices:
            if index is not None and pair.reference.is_kept[index] != pair.candidate.is_kept[index]:
                cause = pair.root_cause(index)
                return self._flip(cause) if cause else None
        return self._relabelling(reference_row) if reference_row is not None and indices[0] == indices[1] else None

    def near_flips(self) -> list[Flip]:
        first = self.selections[0]
        if not self.positional and first.iou_threshold is None and first.score_threshold is not None:
            margins = np.abs(first.scores - first.score_threshold)
            if not (margins < _NEAR_SHARE * abs(first.score_threshold)).any():
                return []
        return [flip for cause in self._pair.near_causes() if (flip := self._flip(cause, near=True))]

    def _flip(self, cause: Cause, near: bool = False) -> Flip | None:
        involved = [index for index in (cause.index, cause.rival) if index is not None]
        sides = self._pair.reference, self._pair.candidate
        # A row that is absent or broken on one side was not lost by a decision.
        if not all(np.isfinite(s.scores[involved]).all() and np.isfinite(s.boxes[involved]).all() for s in sides):
            return None
        if cause.kind == "iou" and not near and sides[0].labels is not None:
            for flip in filter(None, map(self._relabelling, involved)):
                return flip
        flip = self._pair.flip(cause, near)
        flip.node, flip.changed_results = "score cut" if cause.kind == "score" else "NMS", not near
        return flip

    def _relabelling(self, row: int) -> Flip | None:
        first, second = self.rows
        if first.class_scores is None or second.class_scores is None or first.labels is None or second.labels is None:
            return None
        other = np.flatnonzero(self._numbers == row)[0]
        was, now = first.labels[row], second.labels[other]
        if was == now or first.class_scores.shape[1] != second.class_scores.shape[1]:
            return None
        own, rival = ((first.class_scores[row, label], second.class_scores[other, label]) for label in (was, now))
        subject = f"classes {was} and {now} compete for box {row}:"
        flip = self._pair.site.overtaking((self.image, row), subject, own, rival)
        flip.node, flip.changed_results = "top-1", True
        return flip


def _renumbered(selection: Selection, numbers: Array, size: int) -> Selection:
    def spread(values: Array) -> Array:
        table = np.full((size, *values.shape[1:]), np.nan, np.result_type(values, np.float32))
        table[numbers] = values
        return table

    labels = None if selection.labels is None else spread(selection.labels)
    boxes, scores = spread(selection.boxes), spread(selection.scores)
    return replace(selection, boxes=boxes, scores=scores, labels=labels, kept=numbers[selection.kept])
