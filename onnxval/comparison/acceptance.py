"""The gates that a user sets on a whole data set, and whether they hold. Importing this loads no large library."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, TypeAlias

from onnxval.comparison.wording import count, percent
from onnxval.errors import InputError
from onnxval.report import GateResult, MeanAveragePrecision, Totals

if TYPE_CHECKING:
    from onnxval.comparison.summary import Summary

# A number from 0 to 1, or text such as "2%".
Share: TypeAlias = float | str | None
# These let any change pass, and these only a change in the detections. The others say what counts as a change.
_ON_SAMPLES, _ON_DETECTIONS = {"max-changed", "allow-flips"}, {"min-recall", "max-map-drop"}


@dataclass(frozen=True)
class Gates:
    max_changed: float | None = None
    box_iou: float | None = None
    min_recall: float | None = None
    min_cosine: float | None = None
    max_map_drop: float | None = None
    allow_flips: bool = False

    @classmethod
    def parse(cls, allow_flips: bool, **given: Share) -> Gates:
        shares = {name: _share(name, value) for name, value in given.items() if value is not None}
        if shares.get("box_iou") == 0:
            raise InputError("--box-iou 0 would take any two boxes for the same: try 0.9")
        return cls(**shares, allow_flips=allow_flips)

    def check(self, summary: Summary, totals: Totals | None, scored: MeanAveragePrecision | None) -> list[GateResult]:
        found = list(self._letting_changes_pass(summary, totals, scored))
        if self.box_iou is not None:
            found.append(_box_iou(self.box_iou, totals, is_alone=not found))
        if self.min_cosine is not None:
            found.append(_min_cosine(self.min_cosine, summary))
        return found

    def _letting_changes_pass(
        self, summary: Summary, totals: Totals | None, scored: MeanAveragePrecision | None
    ) -> Iterator[GateResult]:
        changed, total = len(summary.changed), len(summary.compared)
        if self.max_changed is not None:
            share = changed / max(total, 1)
            text = f"{changed:,} of {count(total, 'sample')} changed ({percent(share)})"
            yield GateResult("max-changed", self.max_changed, share, share <= self.max_changed, text)
        if self.allow_flips:
            others = len(summary.changed - (summary.flipped - summary.drifted))
            text = f"{changed - others:,} of {count(changed, 'changed sample')} traced to close calls"
            yield GateResult("allow-flips", 0, others, not others, text)
        if self.min_recall is not None:
            yield _min_recall(self.min_recall, totals, counts_moved=self.box_iou is None)
        if self.max_map_drop is not None:
            yield _max_map_drop(self.max_map_drop, scored)


def unexcused(summary: Summary, gates: Sequence[GateResult]) -> set[int]:
    """The changed samples that none of these gates speaks for."""
    names = {gate.name for gate in gates}
    if names & _ON_SAMPLES:
        return set()
    if names & _ON_DETECTIONS:
        return {sample for sample in summary.changed if summary.results[sample].other_outputs}
    return summary.changed


def _share(name: str, value: float | str) -> float:
    text = str(value).strip()
    try:
        share = Fraction(text.removesuffix("%").strip()) / (100 if text.endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        share = Fraction(-1)
    if not 0 <= share <= 1:
        raise InputError(f"--{name.replace('_', '-')} takes a number from 0 to 1 or a percentage, not {text!r}")
    return float(share)


def _min_recall(least: float, totals: Totals | None, counts_moved: bool) -> GateResult:
    if totals is None or not totals.reference:
        return GateResult("min-recall", least, None, False, "the reference detects nothing in any sample")
    survivors = totals.kept if counts_moved else totals.matched
    recall = survivors / totals.reference
    verb = "agree" if totals.unit == "top-1 class" else "survive"
    text = f"{survivors:,} of {count(totals.reference, totals.unit)} {verb} ({percent(recall)})"
    return GateResult("min-recall", least, recall, recall >= least, text)


def _max_map_drop(most: float, scored: MeanAveragePrecision | None) -> GateResult:
    if scored is None or not scored.reference:
        reason = "the reference detects nothing" if scored is None else "the reference's mAP is 0, so it cannot drop"
        return GateResult("max-map-drop", most, None, False, reason)
    drop = scored.reference - scored.candidate
    text = f"mAP {'drops' if drop >= 0 else 'rises'} by {abs(drop):.4f}"
    return GateResult("max-map-drop", most, drop, drop <= most, text)


def _box_iou(least: float, totals: Totals | None, is_alone: bool) -> GateResult:
    """A box that moved further is a change like any other, which another gate may let pass."""
    if totals is None or totals.lowest_iou is None:
        return GateResult("box-iou", least, None, True, "no box is on both sides")
    text = f"the lowest IoU of a box is {totals.lowest_iou:.4f}"
    if totals.moved:
        text = f"{count(totals.moved, 'detection')} moved{', which the other gates judge' * (not is_alone)}; {text}"
    return GateResult("box-iou", least, totals.lowest_iou, not (is_alone and totals.moved), text)


def _min_cosine(least: float, summary: Summary) -> GateResult:
    cosines = [(each.cosine, sample) for sample, each in summary.results.items() if each.cosine is not None]
    if not cosines:
        return GateResult("min-cosine", least, None, False, "no output has rows to compare")
    lowest, sample = min(cosines)
    where = f", in {summary.names[sample]}" * (len(summary.names) > 1)
    return GateResult(
        "min-cosine", least, lowest, lowest >= least, f"the lowest cosine of a row is {lowest:.6g}{where}"
    )
