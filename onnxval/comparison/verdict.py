"""The verdict, as a function of what was found. A pass needs every other answer to be ruled out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxval.audit.findings import Audit, Unknown, Wrong
from onnxval.audit.side import are_alike
from onnxval.comparison.acceptance import unexcused
from onnxval.comparison.summary import Summary
from onnxval.report import GateResult, Verdict
from onnxval.runtimes.session import USER_KERNEL

DISPUTED = "both sides depart from the float64 result in the same way: they share a bug, or onnxval misreads this case"


def verdict(summary: Summary, gates: Sequence[GateResult] = ()) -> Verdict:
    """A change that the gates let pass keeps its name, but no longer outranks a failure or a doubt."""
    if summary.faults:
        return "fault"
    change: Verdict = "flip" if summary.flipped and not summary.drifted else "drift"
    is_broken = not summary.random and any(not gate.holds and gate.value is not None for gate in gates)
    has_changed = bool(summary.changed - summary.random)
    if not summary.voids and (is_broken or (has_changed and not _let_pass(summary, gates))):
        return change
    if summary.failures or summary.unreadable:
        return "error"
    if summary.voids or summary.doubts or not summary.compared or not all(gate.holds for gate in gates):
        return "inconclusive"
    if has_changed:
        return change
    return "precision" if summary.reduced else "rounding" if summary.differing else "identical"


def is_accepted(summary: Summary, gates: Sequence[GateResult]) -> bool:
    """Whether results changed, and yet the comparison passes."""
    return verdict(summary, gates) in ("flip", "drift") and _let_pass(summary, gates)


def _let_pass(summary: Summary, gates: Sequence[GateResult]) -> bool:
    return all(gate.holds for gate in gates) and not unexcused(summary, gates)


def why_inconclusive(summary: Summary, gates: Sequence[GateResult] = ()) -> str:
    if not summary.voids and not summary.doubts:
        return next(f"--{gate.name} cannot be checked: {gate.description}" for gate in gates if not gate.holds)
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
