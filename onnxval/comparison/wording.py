"""The sentences that a comparison carries."""

from __future__ import annotations

from collections import Counter

from onnxval.explain.chains import largest_contributors
from onnxval.judge.findings import Fault, Findings
from onnxval.judge.gate import Results
from onnxval.providers.spec import ProviderSpec
from onnxval.report import Comparison, Difference, Failure

_FAILURES = {
    "crash": "crashed",
    "timeout": "hung",
    "memory": "ran out of memory",
    "unavailable": "does not work here",
    "unsupported": "cannot run this model",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def of_failure(failure: Failure) -> str:
    where = f" at {failure.node}" if failure.node else ""
    return f"{failure.provider} {_FAILURES.get(failure.kind, 'failed')}{where}"


def of_faults(faults: list[Fault]) -> str:
    """A fused region counts once: all that is known is that something in it is wrong."""
    regions = {tuple(fault.region) for fault in faults}
    fused = sum(len(region) > 1 for region in regions)
    counts = {"wrong node": len(regions) - fused, "wrong fused region": fused}
    return " and ".join(count(number, noun) for noun, number in counts.items() if number)


def of_saturation(spec: ProviderSpec, node: str) -> str:
    return (
        f"This CPU lacks VNNI, so ORT's uint8 by int8 products saturate: {node} is right on "
        f"{spec.without_saturation()} (checked). Quantizing with reduce_range=True also avoids it."
    )


def of_results(comparison: Comparison, faults: list[Fault], results: Results) -> str:
    if comparison.verdict == "identical":
        return "the same bits in the results and in every compared tensor"
    effect = _of_change(results) if results.changed else _of_agreement(results)
    return f"{of_faults(faults)}; {effect}" if faults else effect


def of_origin(findings: Findings, among: set[str] | None, twins: bool) -> str | None:
    """What kind of error the nodes `among` these supplied."""

    def counts(name: str) -> bool:
        return among is None or findings.outer.get(name, name) in among

    tf32 = {name for names in findings.tf32 for name in names}
    reduced = [node for node in findings.nodes.values() if node.status == "precision" and counts(node.name)]
    largest = ", ".join(largest_contributors(findings, among, 3))
    if in_tf32 := [node for node in reduced if node.name in tf32]:
        kinds = Counter(node.op_type for node in in_tf32)
        nodes = count(len(in_tf32), f"{next(iter(kinds))} node" if len(kinds) == 1 else "node")
        return f"TF32 in {nodes}, first {in_tf32[0].name}; no kernel is wrong"
    if reduced:
        most = f", most error from {largest}" if largest else ""
        return f"low precision in {count(len(reduced), 'node')}{most}; no kernel is wrong"
    if largest:
        return f"{'the twin differs' if twins else 'float32 rounding'}, most at {largest}; no kernel is wrong"
    return None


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
    name, difference = next(iter(results.failing.items()))
    more = f", and {len(results.failing) - 1} more" if len(results.failing) > 1 else ""
    return f"{name} is past its gate: {_of_difference(difference)}{more}"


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
    return f"the results hold, within {results.severity:.1e} (relative L2)"


def _of_difference(difference: Difference) -> str:
    if difference.mismatch:
        return difference.mismatch
    if non_finite := difference.nan_mismatches + difference.inf_mismatches:
        return f"{count(non_finite, 'element')} NaN or infinite on one side only"
    return (
        f"{difference.differing:,} of {difference.elements:,} elements differ, relative L2 {difference.relative_l2:.2g}"
    )
