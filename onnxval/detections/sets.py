"""Comparing two sides' boxes as sets."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np

from onnxval.detections import wording
from onnxval.detections.changes import find_changes
from onnxval.detections.formats.base import Format
from onnxval.detections.matching import pair_up
from onnxval.detections.outcome import Outcome, Values
from onnxval.detections.postprocessing import PostprocessedImage, result_rows
from onnxval.detections.rows import Columns, FormatMismatch, Rows, are_shares, image_size
from onnxval.detections.uncut import align_uncut
from onnxval.load.model import Value
from onnxval.numerics.margins import counted
from onnxval.report import Change, ChangeKind, DetectionReport

# An image of unknown size is taken to be this wide.
_NOMINAL_SIZE = 1024
_LONGEST_LINE = 160


@dataclass
class SetReader:
    format: Format
    names: dict[int, str] = field(default_factory=dict)
    # Whether the user named the format.
    asked: bool = False
    # False until a detection has shown that the format reads the model rightly.
    proven: bool = True
    # Where the user gave one, the IoU below which a box has moved.
    box_iou: float | None = None

    @property
    def outputs(self) -> list[str]:
        return self.format.outputs

    @property
    def assumed(self) -> str:
        return self._line(str(self.format.postprocessing))

    def compare(self, inputs: Values, reference_outputs: Values, candidate_outputs: Values) -> Outcome:
        with np.errstate(all="ignore"):
            try:
                return self._compare(inputs, reference_outputs, candidate_outputs)
            except FormatMismatch as mismatch:
                line = self._line(f"{mismatch}, so the outputs were compared as tensors")
                tensors = self._tensors(reference_outputs, candidate_outputs)
                return Outcome(DetectionReport(self.format.name, line), aligned=tensors)

    def _line(self, ending: str) -> str:
        """Long names of outputs give way to the ending."""
        layout = textwrap.shorten(self.format.assumed, max(_LONGEST_LINE - len(ending), 20), placeholder=" …")
        return f"{layout}; {ending}" if ending else layout

    def _tensors(self, reference: Values, candidate: Values) -> dict[str, tuple[Value, Value]]:
        return {name: (reference.get(name), candidate.get(name)) for name in self.outputs}

    def _compare(self, inputs: Values, *outputs: Values) -> Outcome:
        outcome = Outcome(DetectionReport(self.format.name, self.assumed), pairs=[])
        report, images = outcome.report, self._read(inputs, *outputs)
        unchanged = [self._compare_image(outcome, image, rows, inputs) for image, rows in enumerate(images)]
        outcome.aligned = _joined(unchanged)
        if self.box_iou is not None:
            sides = [reference for reference, _ in images if len(reference)]
            outcome.aligned = {
                name: pair
                for name, pair in outcome.aligned.items()
                if not all(rows.holds_boxes(name) for rows in sides)
            }
        if reason := self._why_every_row(report):
            report.assumed = self._line(f"{reason}, so every row was compared as numbers")
            if self.format.positional:
                outcome.aligned |= self._tensors(*outputs)
            else:
                scaled = (_in_pixels(rows, image_size(inputs)) for rows in images)
                outcome.aligned |= _joined([align_uncut(*rows, pixel, self.outputs[0]) for rows, pixel, _ in scaled])
        report.changes.sort(key=_importance)
        flips = {(f.kind, *f.element): f for change in report.changes if (f := change.decision)}
        outcome.flips = counted(list(flips.values()))
        outcome.near_flips = counted(outcome.near_flips)
        return outcome

    def _why_every_row(self, report: DetectionReport) -> str | None:
        """A wrong reading shows by finding nothing or finding everything. Neither may leave the outputs unchecked."""
        cuts = self.format.postprocessing
        if not self.proven and not report.reference and not report.candidate:
            return f"nothing scores above {cuts.score:g}"
        most = np.bincount([detection.image for detection in report.reference], minlength=1).max()
        return (
            f"the limit of {cuts.limit} boxes was reached"
            if not self.asked and cuts.limit and most >= cuts.limit
            else None
        )

    def _read(self, inputs: Values, *outputs: Values) -> list[tuple[Rows, Rows]]:
        reference, candidate = (self.format.read(inputs, side) for side in outputs)
        if not self.format.positional and reference and candidate:
            # A format that lists rows of all images together does not mention the last images if they are empty.
            for side in (reference, candidate):
                side += [side[0].take(np.empty(0, np.int64))] * (max(len(reference), len(candidate)) - len(side))
        if len(reference) != len(candidate):
            raise FormatMismatch("the batch sizes differ")
        empty = (rows.take(np.empty(0, np.int64)).completed() for rows in reference + candidate)
        if len({tuple((name, a.shape) for name, a in rows.columns.items()) for rows in empty}) > 1:
            raise FormatMismatch("the rows differ in length")
        return list(zip(reference, candidate, strict=True))

    def _compare_image(
        self, outcome: Outcome, image: int, rows: tuple[Rows, Rows], inputs: Values
    ) -> tuple[Columns, Columns]:
        """Add one image to the outcome, and return the numbers of its unchanged detections, row for row."""
        selections = [self.format.postprocessing.select(side) for side in rows]
        kept = result_rows(rows[0], selections[0]), result_rows(rows[1], selections[1])
        chosen, pixel, scale = _in_pixels((rows[0].take(kept[0]), rows[1].take(kept[1])), image_size(inputs))
        reference, candidate = _completed(*chosen, image_size(inputs))
        processed = None
        if selections[0] and selections[1]:
            processed = PostprocessedImage(
                image, rows, (selections[0], selections[1]), self.format.positional, pixel / scale
            )
            outcome.near_flips += processed.near_flips()

        report = outcome.report
        before, after = ([side.detection(row, image, self.names) for row in range(len(side))] for side in chosen)
        pairs = pair_up(reference, candidate, pixel, self.box_iou)
        listed = (pairs.reference + len(report.reference)).tolist(), (pairs.candidate + len(report.candidate)).tolist()
        outcome.pairs = [*(outcome.pairs or ()), *zip(*listed, strict=True)]
        report.reference += before
        report.candidate += after
        changes, same = find_changes(reference, candidate, pairs, pixel, self.box_iou)
        for found in changes:
            first, second = found.reference, found.candidate
            sides = None if first is None else before[first], None if second is None else after[second]
            change = Change(found.kind, *sides, found.iou)
            if processed:
                places = (None if row is None else int(kept[k][row]) for k, row in enumerate((first, second)))
                change.decision = processed.decision(*places)
            change.description = wording.describe(change, found.detail)
            report.changes.append(change)
            setattr(report, found.kind, getattr(report, found.kind) + 1)
        report.matched += len(same.reference)
        report.reordered |= bool((np.diff(same.candidate) < 0).any())
        first_same, second_same = (replace(side, masks=None) for side in (reference, candidate))
        return first_same.take(same.reference).columns, second_same.take(same.candidate).columns


def _joined(images: list[tuple[Columns, Columns]]) -> dict[str, tuple[Value, Value]]:
    """Each side's columns for the whole batch."""
    return {
        name: (np.concatenate([first[name] for first, _ in images]), np.concatenate([last[name] for _, last in images]))
        for name in (images[0][0] if images else ())
    }


def _in_pixels(found: tuple[Rows, Rows], size: tuple[int, int] | None) -> tuple[tuple[Rows, Rows], float, float]:
    """The detections in pixels where that is possible, the length of a pixel in them, and the factor applied."""
    first, second = found
    if first.boxes is None or second.boxes is None or not are_shares(first.boxes if len(first) else second.boxes):
        return found, 1.0, 1.0
    if size is None:
        return found, 1 / _NOMINAL_SIZE, 1.0
    return (first.scaled(size), second.scaled(size)), 1.0, max(size)


def _completed(first: Rows, second: Rows, size: tuple[int, int] | None) -> list[Rows]:
    """With their masks and keypoints. Keypoints may be shares of the image where the boxes are not."""
    sides = [first.completed(), second.completed()]
    if size is None or sides[0].keypoints is None or not are_shares(sides[0].keypoints):
        return sides
    return [replace(side, keypoints=np.multiply(side.keypoints, size)) for side in sides]  # type: ignore[arg-type]


def _importance(change: Change) -> tuple[int, float]:
    """By kind, then by how much the score changed: a screen has room for the first few only."""
    before, after = (side.score or 0.0 if side else 0.0 for side in (change.reference, change.candidate))
    return get_args(ChangeKind).index(change.kind), -float(np.nan_to_num(abs(before - after)))
