"""What a reader is, and what it finds in one sample."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np

from onnxval.detections import wording
from onnxval.detections.matching import SAME_OBJECT_IOU
from onnxval.load.model import Value
from onnxval.numerics.boxes import iou
from onnxval.report import Change, Detection, DetectionReport, Flip

Values: TypeAlias = Mapping[str, Value]


@dataclass
class Outcome:
    report: DetectionReport
    # The decisions taken outside the graph. Their `node` says which: "score cut", "NMS", "top-1" or "threshold".
    flips: list[Flip] = field(default_factory=list)
    near_flips: list[Flip] = field(default_factory=list)
    # The unchanged detections row for row, for the gate. The key is the output's name; where one output holds
    # several kinds of number, its scores and further columns follow as "NAME (scores)" and "NAME (other columns)".
    aligned: dict[str, tuple[Value, Value]] = field(default_factory=dict)

    # The boxes that are the same object, changed or not, as places in the report's `reference` and `candidate`.
    pairs: list[tuple[int, int]] | None = None

    @property
    def changed(self) -> bool:
        return bool(self.report.changes)

    def attach(self, change: Change, decision: Flip) -> None:
        """Give a change the flip inside the graph that made it, and put the flip's figures in its description."""
        change.decision = decision
        if self.report.unit == "detection" and change.kind in ("dropped", "added"):
            change.description = wording.describe(change)
        elif decision.description not in change.description:
            change.description += f"; {decision.description}"

    def persists(self, change: Change) -> bool:
        """Whether a change, found in another outcome with the same reference outputs, is also in this one."""
        if change.reference is None:
            assert change.candidate is not None
            added = [own.candidate for own in self.report.changes if own.reference is None and own.candidate]
            return any(self._same_object(change.candidate, other) for other in added)
        return any(
            own.kind in (change.kind, "dropped") and own.reference and self._same_row(change.reference, own.reference)
            for own in self.report.changes
        )

    def _same_row(self, a: Detection, b: Detection) -> bool:
        if self.report.unit == "pixel":
            return a.image == b.image
        if a.anchor is not None:
            return (a.image, a.label, a.anchor) == (b.image, b.label, b.anchor)
        # By their text, in which NaN equals NaN.
        return repr(a) == repr(b)

    def _same_object(self, a: Detection, b: Detection) -> bool:
        if self._same_row(a, b):
            return True
        if (a.image, a.label) != (b.image, b.label) or a.box is None or b.box is None:
            return False
        with np.errstate(all="ignore"):
            return repr(a.box) == repr(b.box) or bool(iou(np.array(a.box), np.array(b.box)) >= SAME_OBJECT_IOU)


class Reader(Protocol):
    """Turns a model's outputs into results. `outputs` are those that it accounts for; the others need the gate."""

    @property
    def outputs(self) -> list[str]: ...

    def compare(self, inputs: Values, reference_outputs: Values, candidate_outputs: Values) -> Outcome: ...
