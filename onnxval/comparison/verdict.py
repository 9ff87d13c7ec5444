"""One sample's verdict: walk the graph, run the experiments, and name the first divergent node."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnxval.comparison import wording
from onnxval.errors import ProviderError
from onnxval.explain.causes import Diagnosis, diagnose, varies, varying_nodes
from onnxval.explain.chains import Chains, largest_contributors
from onnxval.explain.cures import find_cure
from onnxval.explain.rewrites import lasting_errors, wrong_rewrites
from onnxval.explain.trial import Trial
from onnxval.judge.findings import Findings
from onnxval.judge.gate import GATE, Results, all_nan, has_non_finite
from onnxval.judge.trace import CANDIDATE, REFERENCE
from onnxval.judge.walk import walk
from onnxval.load.lineage import ancestors, descendants
from onnxval.numerics.difference import heat_map, same_bits
from onnxval.report import Comparison, Divergence, Failure, Flip

_MOST_CONTRIBUTORS = 10


def failed_comparison(reference: str, candidate: str, error: ProviderError) -> Comparison:
    failure = Failure(error.provider or candidate, error.kind, str(error), error.node)
    return Comparison(reference, candidate, "error", wording.of_failure(failure), failure=failure)


def inspect_sample(
    trial: Trial,
    results: Results | None,
    error: ProviderError | None,
    repeat: int,
    worth_explaining: Callable[[Findings], bool],
) -> Comparison:
    """`results` is None where a provider failed on this sample, with `error`."""
    trial.announce("comparing nodes")
    if results is None:
        assert error is not None
        return _after_failure(trial, error)
    findings = trial.walk(find_non_finite=any(map(has_non_finite, trial.outputs.values())))
    if trial.settings.twins and not findings.faults and findings.failure is None:
        findings.replace_faults(wrong_rewrites(trial, findings, results))
    explain = worth_explaining(findings)
    diagnosis = diagnose(trial, findings, repeat) if explain else Diagnosis(findings)
    findings = diagnosis.findings
    comparison = Comparison(trial.reference.label, trial.candidate.label, "rounding", outputs=results.differences)
    disturbed = _check_tapping(trial, findings)
    if not findings.faults and explain:
        _check_variation(trial, diagnosis, max(repeat - 1, int(disturbed)))
    chains = Chains(trial, findings, experiment=explain and (results.changed or not findings.faults))
    if findings.faults:
        chains.explain(results)
        _set_fault(comparison, trial, diagnosis)
    elif reason := _nothing_compared(trial, findings, results):
        comparison.verdict, comparison.summary = "inconclusive", reason
    elif results.changed:
        _set_change(comparison, trial, diagnosis, chains, results)
    else:
        _set_agreement(comparison, trial, diagnosis, results)
    if results.outcome is not None:
        comparison.detections = results.outcome.report
        findings.flips += results.outcome.flips
        findings.near_flips += results.outcome.near_flips
    if findings.failure is not None:
        _note_failure(comparison, findings.failure)
    comparison.summary = comparison.summary or wording.of_results(comparison, findings.faults, results)
    if explain and comparison.verdict in ("fault", "flip", "drift"):
        comparison.cure = find_cure(trial, diagnosis)
    _fill(comparison, trial, findings)
    return comparison


def _after_failure(trial: Trial, error: ProviderError) -> Comparison:
    """Run one node at a time: that finds where it fails, and any wrong node that led there."""
    comparison = failed_comparison(trial.reference.label, trial.candidate.label, error)
    assert comparison.failure is not None
    if error.kind in ("unsupported", "unavailable") or (error.kind != "error" and error.node is not None):
        return comparison
    findings = trial.walk(budget=0)
    if findings.failure is not None:
        comparison.failure.node = findings.failure.node or error.node
    comparison.summary = wording.of_failure(comparison.failure)
    if findings.faults:
        _set_fault(comparison, trial, Diagnosis(findings))
        comparison.summary = f"{wording.of_faults(findings.faults)}, and a later one failed"
    _fill(comparison, trial, findings)
    return comparison


def _note_failure(comparison: Comparison, error: ProviderError) -> None:
    """The untouched run worked but the tapped one did not, so a pass would be unfounded."""
    comparison.failure = Failure(error.provider or comparison.candidate, error.kind, str(error), error.node)
    comparison.not_inspected.append("the nodes after the failure of the tapped run")
    comparison.origin = None  # It would clear kernels that were never judged.
    if comparison.verdict in ("identical", "rounding", "precision", "inconclusive"):
        comparison.verdict, comparison.summary = "error", "the results hold, but the nodes could not all be inspected"


def _check_tapping(trial: Trial, findings: Findings) -> bool:
    disturbed = False
    for role, tapped in findings.outputs.items():
        if not findings.random and not all(
            same_bits(trial.outputs[role][name], value) for name, value in tapped.items()
        ):
            label = trial.subjects[role].label
            findings.notes.append(
                f"the tapped run on {label} did not give the untouched run's bits; the results are the untouched run's"
            )
            disturbed = True
    return disturbed


def _check_variation(trial: Trial, diagnosis: Diagnosis, runs: int) -> None:
    """Variation within the allowances is noted. If a rerun is wrong on its own inputs, that is a fault."""
    findings = diagnosis.findings
    for subject in trial.subjects:
        if findings.random or subject.is_recording or not varies(trial, subject.role, runs):
            continue
        for _ in range(runs):
            if faults := walk(None, subject, trial.settings).faults:
                findings.replace_faults([dataclasses.replace(fault, cause="nondeterminism") for fault in faults])
                diagnosis.confirmed = True
                return
        where = "".join(f", first at {name}" for name in varying_nodes(trial, subject)[:1])
        findings.notes.append(f"{subject.label} varies from run to run{where}, within the allowances")


def _nothing_compared(trial: Trial, findings: Findings, results: Results) -> str | None:
    for subject in reversed(trial.subjects):
        if reason := subject.session.idle_reason():
            return reason
    if all(map(all_nan, trial.outputs.values())):
        return "all outputs are NaN on both sides"
    graph = trial.candidate.model.graph
    random = {findings.outer.get(name, name) for name in findings.random}
    affected = random | descendants(graph, random)
    through = {
        trial.renames.get(value.name or "")
        for value in graph.outputs
        if (node := value.producer()) and node.name in affected
    }
    differing = {difference.tensor for difference in results.differences if difference.differing}
    if differing & through and all(name.partition(" (")[0] in through for name in results.failing):
        return f"the results differ through the random node {findings.random[0]}"
    return None


def _set_fault(comparison: Comparison, trial: Trial, diagnosis: Diagnosis) -> None:
    faults = diagnosis.findings.faults
    first = faults[0]
    comparison.verdict = "fault"
    comparison.faults = list(dict.fromkeys(name for fault in faults for name in fault.region))
    comparison.first_divergent = Divergence(
        first.node,
        first.op_type,
        first.region,
        trial.subjects[first.role].label,
        first.cause,
        diagnosis.optimizers,
        diagnosis.confirmed,
        first.description,
    )
    if first.undefined:
        comparison.first_divergent.undefined = first.undefined
        comparison.notes.append(first.undefined)
    if diagnosis.saturates:
        comparison.notes.append(wording.of_saturation(trial.subjects[first.role].spec, first.node))


def _set_change(comparison: Comparison, trial: Trial, diagnosis: Diagnosis, chains: Chains, results: Results) -> None:
    findings = diagnosis.findings
    decider = chains.explain(results)
    overflow = _first_overflow(trial, findings, results)
    if decider is not None and overflow is None:
        flip = decider.flip
        comparison.verdict = "flip"
        comparison.first_divergent = _divergence_at(flip, trial, decider.confirmed)
        comparison.origin = wording.of_origin(findings, chains.before(decider) or None, trial.settings.twins)
        return
    comparison.verdict = "drift"
    failing = {name.partition(" (")[0] for name in results.failing}
    outputs = [value for value in trial.candidate.model.graph.outputs if trial.renames.get(value.name or "") in failing]
    upstream = ancestors(value.producer() for value in outputs) or None
    comparison.origin = wording.of_origin(findings, upstream, trial.settings.twins)
    if overflow is not None:
        name, role = overflow
        description = f"the first node to make a NaN or infinity on {trial.subjects[role].label} alone"
        comparison.first_divergent = _divergence(
            findings, name, trial.subjects[role].label, "overflow", True, description
        )
        return
    for name in largest_contributors(findings, upstream, 1) or [name for name in [_first_difference(findings)] if name]:
        cause, role = _precision_cause(findings, name) or ("amplified", CANDIDATE)
        description = f"adds the most error, {findings.nodes[name].added_error:.2g} relative"
        confirmed = cause == "tf32" and diagnosis.tf32_confirmed
        comparison.first_divergent = _divergence(
            findings, name, trial.subjects[role].label, cause, confirmed, description
        )


def _set_agreement(comparison: Comparison, trial: Trial, diagnosis: Diagnosis, results: Results) -> None:
    findings = diagnosis.findings
    reduced = next((node.name for node in findings.nodes.values() if node.status == "precision"), None)
    if results.identical and _first_difference(findings) is None:
        comparison.verdict = "identical"
    elif reduced is not None:
        cause, role = _precision_cause(findings, reduced) or ("low-precision", CANDIDATE)
        confirmed = diagnosis.tf32_confirmed if cause == "tf32" else not trial.subjects[role].is_recording
        comparison.verdict = "precision"
        comparison.first_divergent = _divergence(findings, reduced, trial.subjects[role].label, cause, confirmed, "")
        comparison.origin = wording.of_origin(findings, None, trial.settings.twins)


def _precision_cause(findings: Findings, name: str) -> tuple[str, int] | None:
    node = findings.nodes[name]
    for role in (CANDIDATE, REFERENCE):
        if not {name, *node.region}.isdisjoint(findings.tf32[role]):
            return "tf32", role
    if node.status != "precision":
        return None
    only_reference = node.reference_own and node.reference_own.precision and not (node.own and node.own.precision)
    return "low-precision", REFERENCE if only_reference else CANDIDATE


def _first_overflow(trial: Trial, findings: Findings, results: Results) -> tuple[str, int] | None:
    """The first node whose output is NaN or infinite on one side only, unless that dies away, as a mask's does."""
    if not findings.overflows:
        return None
    lasting = lasting_errors(trial.candidate.model.graph, findings)
    harmless = min(results.severity or GATE, GATE) / 2
    for node in findings.nodes.values():
        found = node.accumulated
        if node.name in findings.overflows and found and (found.nan_mismatches or found.inf_mismatches):
            if lasting[findings.outer.get(node.name, node.name)] < harmless:
                continue
            if node.status == "flip" or any(
                flip.kind != "round" for flip in findings.flips[:1] if _is_before(findings, flip.node, node.name)
            ):
                return None
            return node.name, findings.overflows[node.name]
    return None


def _is_before(findings: Findings, first: str, second: str) -> bool:
    return next(name for name in findings.nodes if name in (first, second)) == first


def _first_difference(findings: Findings) -> str | None:
    """Inside a fused region nothing is compared, so its first node that is not plainly the same stands for it."""
    for node in findings.nodes.values():
        if node.status == "fault" or (node.accumulated is not None and node.accumulated.differing):
            region = max(node.region, findings.reference_regions.get(node.name, []), key=len)
            return next((name for name in region if findings.nodes[name].status != "identical"), node.name)
    return None


def _divergence(
    findings: Findings, name: str, provider: str, cause: str, confirmed: bool, description: str
) -> Divergence:
    node = findings.nodes[name]
    return Divergence(name, node.op_type, node.region or [name], provider, cause, [], confirmed, description)


def _divergence_at(flip: Flip, trial: Trial, confirmed: bool) -> Divergence:
    return Divergence(
        flip.node, flip.op_type, [flip.node], trial.candidate.label, "flip", [], confirmed, flip.description
    )


def _fill(comparison: Comparison, trial: Trial, findings: Findings) -> None:
    comparison.nodes = list(findings.nodes.values())
    comparison.first_difference = _first_difference(findings)
    comparison.flips, comparison.near_flips = findings.flips, findings.near_flips
    comparison.contributors = largest_contributors(findings, None, _MOST_CONTRIBUTORS)
    comparison.not_inspected = list(dict.fromkeys(comparison.not_inspected + findings.not_inspected))
    for name in findings.non_finite.values():
        sides = " and ".join(
            trial.subjects[role].label for role in sorted(findings.non_finite) if findings.non_finite[role] == name
        )
        findings.notes.append(f"on {sides}, the first node to make a NaN or infinity is {name}")
    comparison.notes = list(dict.fromkeys(comparison.notes + findings.notes))
    comparison.heat_map = findings.heat_map
    if comparison.heat_map is None and comparison.outputs and comparison.verdict != "identical":
        own = {name: own for own, name in trial.renames.items()}
        name = max(comparison.outputs, key=lambda difference: difference.relative_l2).tensor
        comparison.heat_map = heat_map(name, trial.outputs[REFERENCE][name], trial.outputs[CANDIDATE][own[name]])
