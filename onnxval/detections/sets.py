"""Comparing two sides' boxes as sets."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from onnxval.detections import wording
from onnxval.detections.matching import SAME_MASK_IOU, Pairs, allowed_shift, mask_overlap, pair_up, relabelled, shift
from onnxval.detections.outcome import Outcome, Values
from onnxval.detections.postprocessing import PostprocessedImage, Postprocessing, result_rows
from onnxval.detections.rows import Format, FormatMismatch, Rows
from onnxval.numerics.boxes import iou
from onnxval.numerics.margins import Array, counted
from onnxval.report import Change, ChangeKind, DetectionReport

# Coordinates no larger than this are shares of the image, which is taken to be this wide if its size is unknown.
_LARGEST_SHARE = 2.0
_NOMINAL_SIZE = 1024


@dataclass
class SetReader:
    format: Format
    postprocessing: Postprocessing
    # False until a detection has shown that a guessed format reads the model rightly.
    proven: bool = True

    @property
    def outputs(self) -> list[str]:
        return self.format.outputs

    @property
    def assumed(self) -> str:
        steps = [] if self.postprocessing.score is None else [f"score cut {self.postprocessing.score:g}"]
        steps += [] if self.postprocessing.iou is None else [f"NMS at IoU {self.postprocessing.iou:g}"]
        return self.format.assumed + (f"; {' and '.join(steps)} applied outside the graph" if steps else "")

    def compare(self, inputs: Values, reference_outputs: Values, candidate_outputs: Values) -> Outcome:
        outcome = Outcome(DetectionReport(self.format.name, self.assumed))
        report = outcome.report
        with np.errstate(all="ignore"):
            try:
                images = self._read(inputs, reference_outputs, candidate_outputs)
            except FormatMismatch as mismatch:
                return self._as_tensors(outcome, reference_outputs, candidate_outputs, str(mismatch))
            unchanged = [self._compare_image(outcome, image, rows, inputs) for image, rows in enumerate(images)]
        if not self.proven and not report.reference and not report.candidate:
            return self._as_tensors(outcome, reference_outputs, candidate_outputs, "nothing was detected")
        for name in unchanged[0][0].columns if unchanged else ():
            first, second = (np.concatenate([pair[k].columns[name] for pair in unchanged]) for k in (0, 1))
            outcome.aligned[name] = first, second
        report.changes.sort(key=_importance)
        flips = {(f.kind, *f.element): f for change in report.changes if (f := change.decision)}
        outcome.flips = counted(list(flips.values()))
        outcome.near_flips = counted(outcome.near_flips)
        return outcome

    def _read(self, inputs: Values, *outputs: Values) -> list[tuple[Rows, Rows]]:
        reference, candidate = (self.format.read(inputs, side) for side in outputs)
        if not self.format.positional and reference and candidate:
            # A format that lists rows of all images together does not mention the last images if they are empty.
            for side in (reference, candidate):
                side += [side[0].take(np.empty(0, np.int64))] * (max(len(reference), len(candidate)) - len(side))
        if len(reference) != len(candidate):
            raise FormatMismatch("the batch sizes differ")
        images = list(zip(reference, candidate, strict=True))
        if (
            len({tuple((name, a.shape[1:]) for name, a in rows.columns.items()) for pair in images for rows in pair})
            > 1
        ):
            raise FormatMismatch("the rows differ in length")
        return images

    def _as_tensors(self, outcome: Outcome, reference: Values, candidate: Values, reason: str) -> Outcome:
        outcome.report.assumed += f"; {reason}, so the outputs were compared as tensors"
        outcome.aligned = {name: (reference.get(name), candidate.get(name)) for name in self.outputs}
        return outcome

    def _compare_image(
        self, outcome: Outcome, image: int, rows: tuple[Rows, Rows], inputs: Values
    ) -> tuple[Rows, Rows]:
        """Add one image to the outcome, and return its unchanged detections, row for row."""
        selections = self.postprocessing.select(rows[0]), self.postprocessing.select(rows[1])
        kept = result_rows(rows[0], selections[0]), result_rows(rows[1], selections[1])
        found, pixel, scale = _in_pixels((rows[0].take(kept[0]), rows[1].take(kept[1])), image_size(inputs))
        processed = None
        if selections[0] and selections[1]:
            processed = PostprocessedImage(
                image, rows, (selections[0], selections[1]), self.format.positional, pixel / scale
            )
            outcome.near_flips += processed.near_flips()

        report = outcome.report
        detections = [[side.detection(row, image) for row in range(len(side))] for side in found]
        report.reference += detections[0]
        report.candidate += detections[1]
        pairs = pair_up(*found, pixel)
        differences, same = _differences(*found, pairs, pixel)
        for kind, first, second, detail in differences:
            before = None if first is None else detections[0][first]
            change = Change(kind, before, None if second is None else detections[1][second])
            if change.reference and change.candidate and change.reference.box and change.candidate.box:
                change.iou = float(iou(np.array(change.reference.box), np.array(change.candidate.box)))
            if processed:
                places = (None if row is None else int(kept[k][row]) for k, row in enumerate((first, second)))
                change.decision = processed.decision(*places)
            change.description = wording.describe(change, detail)
            report.changes.append(change)
            setattr(report, kind, getattr(report, kind) + 1)
        report.matched += len(same.reference)
        report.reordered |= bool((np.diff(same.candidate) < 0).any())
        return found[0].take(same.reference), found[1].take(same.candidate)


def image_size(inputs: Values) -> tuple[int, int] | None:
    """The width and height of the first input that is shaped like an image."""
    for value in inputs.values():
        shape = value.shape[-3:] if isinstance(value, np.ndarray) and value.ndim >= 3 else (0, 0, 0)
        if shape[0] in (1, 3) and min(shape[1:]) >= 16:
            return shape[2], shape[1]
        if shape[2] in (1, 3) and min(shape[:2]) >= 16:
            return shape[1], shape[0]
    return None


def _in_pixels(found: tuple[Rows, Rows], size: tuple[int, int] | None) -> tuple[tuple[Rows, Rows], float, float]:
    """The detections in pixels where that is possible, the length of a pixel in them, and the factor applied."""
    first, second = found
    if first.boxes is None or second.boxes is None:
        return found, 1.0, 1.0
    sample = first.boxes if len(first) else second.boxes
    if np.abs(sample[np.isfinite(sample)]).max(initial=0) > _LARGEST_SHARE:
        return found, 1.0, 1.0
    if size is None:
        return found, 1 / _NOMINAL_SIZE, 1.0
    factors = np.tile(size, 2)
    return (replace(first, boxes=first.boxes * factors), replace(second, boxes=second.boxes * factors)), 1.0, max(size)


def _differences(
    reference: Rows, candidate: Rows, pairs: Pairs, pixel: float
) -> tuple[list[tuple[ChangeKind, int | None, int | None, str]], Pairs]:
    """Each change with its rows and a few words on it, and the pairs that did not change."""
    found: list[tuple[ChangeKind, int | None, int | None, str]] = []
    found += [("dropped", row, None, "") for row in _unpaired(len(reference), pairs.reference)]
    found += [("added", None, row, "") for row in _unpaired(len(candidate), pairs.candidate)]
    first, second = reference.take(pairs.reference), candidate.take(pairs.candidate)
    changes: dict[int, tuple[ChangeKind, str]] = {}
    if first.masks is not None and second.masks is not None:
        for at, overlap in enumerate(map(mask_overlap, first.masks, second.masks)):
            if overlap < SAME_MASK_IOU:
                changes[at] = "moved", f"its masks have IoU {overlap:.3f}"
    if first.boxes is not None and second.boxes is not None:
        shifts = shift(first.boxes, second.boxes)
        for at in np.flatnonzero(shifts > allowed_shift(first, second, pixel)).tolist():
            distance = f"{shifts[at]:.3g}{' px' if pixel == 1 else ''}"
            changes[at] = "moved", f"{distance} to {wording.place(second.detection(at, 0))}"
    changes |= dict.fromkeys(np.flatnonzero(relabelled(first, second)).tolist(), ("relabelled", ""))
    for at, (kind, detail) in sorted(changes.items()):
        found.append((kind, int(pairs.reference[at]), int(pairs.candidate[at]), detail))
    return found, Pairs(np.delete(pairs.reference, list(changes)), np.delete(pairs.candidate, list(changes)))


def _importance(change: Change) -> tuple[int, float]:
    """By kind, then by how much the score changed: a screen has room for the first few only."""
    before, after = (side.score or 0.0 if side else 0.0 for side in (change.reference, change.candidate))
    return get_args(ChangeKind).index(change.kind), -float(np.nan_to_num(abs(before - after)))


def _unpaired(count: int, paired: Array) -> list[int]:
    return np.delete(np.arange(count), paired).tolist()
