"""The sentences that a comparison carries."""

from __future__ import annotations

from collections.abc import Sequence

from onnxval.audit.findings import Wrong
from onnxval.comparison.gate import Results
from onnxval.report import Failure

_FAILURES = {
    "crash": "crashed",
    "timeout": "hung",
    "memory": "ran out of memory",
    "unavailable": "does not work here",
    "unsupported": "cannot run this model",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def of_failure(failure: Failure) -> str:
    where = f" at {failure.node}" if failure.node else ""
    return f"{failure.provider} {_FAILURES.get(failure.kind, 'failed')}{where}"


def of_faults(faults: list[Wrong]) -> str:
    """A fused region counts once: all that is known is that something in it is wrong."""
    regions = {fault.region.nodes for fault in faults}
    fused = sum(len(region) > 1 for region in regions)
    counts = {"wrong node": len(regions) - fused, "wrong fused region": fused}
    return " and ".join(count(number, noun) for noun, number in counts.items() if number)


def of_results(results: Results) -> str:
    return _of_change(results) if results.changed else _of_agreement(results)


def _of_change(results: Results) -> str:
    if results.outcome is not None and results.outcome.changed:
        report = results.outcome.report
        if report.unit != "detection":
            changed = report.dropped + report.added + report.relabelled + report.moved
            return (
                f"{changed:,} {report.unit}{'' if changed == 1 else 'es' if report.unit.endswith('s') else 's'} changed"
            )
        kinds = {
            "dropped": report.dropped,
            "added": report.added,
            "relabelled": report.relabelled,
            "moved": report.moved,
        }
        changes = ", ".join(f"{number:,} {kind}" for kind, number in kinds.items() if number)
        return f"of {count(len(report.reference), 'detection')}, {changes}"
    name, objection = next(iter(results.failing.items()))
    more = f", and {len(results.failing) - 1} more" if len(results.failing) > 1 else ""
    return f"{name} is past its gate: {objection}{more}"


def _of_agreement(results: Results) -> str:
    report = results.outcome.report if results.outcome else None
    if report is not None and report.unit == "detection":
        matched = {0: "no detections on either side", 1: "the detection matches", 2: "both detections match"}.get(
            report.matched
        )
        return (matched or f"all {report.matched:,} detections match") + (
            ", in another order" if report.reordered else ""
        )
    if results.identical:
        return "the results are identical"
    return f"the results hold, within {results.severity:.1e} (relative)"
