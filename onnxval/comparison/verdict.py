"""The verdict, as a function of what was found. A pass needs every other answer to be ruled out."""

from __future__ import annotations

from collections.abc import Mapping

from onnxval.audit.findings import Audit, Unknown, Wrong
from onnxval.audit.side import are_alike
from onnxval.comparison.summary import Summary
from onnxval.report import Verdict
from onnxval.runtimes.session import USER_KERNEL

DISPUTED = "both sides depart from the oracle in the same way: they share a bug, or the oracle misreads this case"


def verdict_of(summary: Summary) -> Verdict:
    if summary.faults:
        return "fault"
    if summary.changed - summary.random and not summary.voids:
        return "flip" if summary.flipped and not summary.drifted else "drift"
    if summary.failures:
        return "error"
    if summary.voids or summary.doubts or not summary.compared:
        return "inconclusive"
    return "precision" if summary.reduced else "rounding" if summary.differing else "identical"


def why_inconclusive(summary: Summary) -> str:
    reasons = summary.voids or summary.doubts
    reason = min(reasons, key=lambda each: (reasons[each], each))
    return reason if summary.voids or len(summary.names) == 1 else f"{reason} ({summary.names[reasons[reason]]})"


def without_disputes(audits: tuple[Audit, Audit], counterparts: Mapping[str, str]) -> tuple[Audit, Audit]:
    """Where both sides are wrong alike, only the oracle speaks against them. That proves no fault, and no pass."""
    reference, candidate = audits
    disputed = [
        (theirs, ours)
        for ours in candidate.wrong
        if isinstance(theirs := reference.of(counterparts.get(ours.region.last, ours.region.last)), Wrong)
        if are_alike(ours, theirs) and not _has_witness(ours, candidate) and not _has_witness(theirs, reference)
    ]

    def doubting(audit: Audit, wrongs: list[Wrong]) -> Audit:
        return audit.with_findings((Unknown(each.region, DISPUTED, failed=True) for each in wrongs), instead_of=wrongs)

    if not disputed:
        return audits
    return doubting(reference, [pair[0] for pair in disputed]), doubting(candidate, [pair[1] for pair in disputed])


def _has_witness(wrong: Wrong, audit: Audit) -> bool:
    """Whether some run bore the oracle out. A user's kernel needs none: it is the thing under test."""
    return wrong.cause != "kernel" or wrong.diagnosis is not None or audit.ran_on.get(wrong.region.main) == USER_KERNEL
