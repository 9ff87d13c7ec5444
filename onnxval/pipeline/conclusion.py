"""From a candidate's summary and its most telling samples to its comparison."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import get_args

from onnxval.audit.findings import Wrong
from onnxval.comparison import wording
from onnxval.comparison.summary import Summary
from onnxval.comparison.verdict import verdict_of, why_inconclusive
from onnxval.experiments.causes import Cause
from onnxval.experiments.cures import cure_change, cure_fault
from onnxval.experiments.faults import audit_and_narrow, guilty_passes, varies_between_runs, with_full_precision
from onnxval.experiments.trial import Trial
from onnxval.load.samples import Sample
from onnxval.numerics.difference import heat_map
from onnxval.pairing.trace import CANDIDATE, REFERENCE
from onnxval.pipeline.cases import Case
from onnxval.pipeline.examination import Examination, examine
from onnxval.report import Comparison, Divergence, HeatMap, Verdict

_MOST_CONTRIBUTORS = 10
_MOST_SOURCES = 3
# A twin's changes are the same in every sample, but their effect may show in only some.
_TWIN_SAMPLES = 5


def choose_shown(summary: Summary, cases: Sequence[Case], explain: bool) -> Examination:
    """Examine the cases that could change the verdict, add them to the summary, and return the worst."""
    examined: list[Examination] = []
    for case in sorted(cases, key=lambda case: case.rank, reverse=True):
        is_open = case.index in summary.changed - summary.flipped and not summary.drifted
        in_full = not examined or (case.trial.pairing.twins and len(examined) < _TWIN_SAMPLES)
        if not examined or (not summary.faults and (is_open or in_full)):
            examined.append(examine(case, explain, in_full))
            summary += examined[-1].summary

    def severity(each: Examination) -> tuple[int, bool]:
        verdict = verdict_of(each.summary)
        return get_args(Verdict).index("drift" if verdict == "flip" else verdict), verdict == "drift"

    return max(examined, key=severity)


def conclude(summary: Summary, shown: Examination, explain: bool) -> Comparison:
    """Run the experiments on the sample shown, and write the comparison."""
    is_tf32_right = False
    if explain and shown.case.audits is not None and shown.case.results is not None:
        shown, is_tf32_right = _without_tf32(shown)
    summary += shown.summary
    case, verdict = shown.case, verdict_of(summary)
    comparison = Comparison(
        case.trial.reference.side.label, case.trial.candidate.side.label, verdict, failure=summary.failure
    )
    if verdict == "fault":
        _explain_fault(comparison, shown, explain and case.results is not None)
    elif case.results is not None and verdict not in ("error", "inconclusive"):
        cause = _cause(verdict, shown, is_tf32_right, explain)
        comparison.first_divergent, comparison.origin = cause.divergence, cause.origin
        if explain and case.results.changed and case.audits is not None:
            comparison.cure = cure_change(case.trial, shown.table)
    if comparison.first_divergent is not None:
        comparison.first_divergent.sample = case.sample.name
    comparison.summary = _headline(comparison, summary, shown)
    _add_sample(comparison, shown)
    _add_summary(comparison, summary, shown)
    return comparison


def _without_tf32(shown: Examination) -> tuple[Examination, bool]:
    trial, audits, are_right = shown.case.trial, list(shown.table.audits), True
    for role in {role for kind, role in shown.table.reduced.values() if kind == "tf32"}:
        trial.announce(f"running {trial.runs[role].side.label} with TF32 off")
        audits[role], is_right = with_full_precision(trial.runs[role], audits[role], trial.scope)
        are_right &= is_right
    return dataclasses.replace(shown, case=dataclasses.replace(shown.case, audits=(audits[0], audits[1]))), are_right


def _wrongs(shown: Examination) -> list[tuple[int, Wrong]]:
    """Each with the role of its side, in the graph's order."""

    def position(found: tuple[int, Wrong]) -> int:
        nodes = shown.case.indexes[found[0]].nodes
        return nodes[found[1].region.main].position if found[1].region.main in nodes else len(nodes)

    return sorted(
        ((role, wrong) for role in (CANDIDATE, REFERENCE) for wrong in shown.table.audits[role].wrong), key=position
    )


def _explain_fault(comparison: Comparison, shown: Examination, explain: bool) -> None:
    trial, (role, first) = shown.case.trial, _wrongs(shown)[0]
    run, region = trial.runs[role], first.region
    found = Divergence(region.main, region.op_type, list(region.nodes), run.side.label, first.cause)
    found.confirmed, found.description, found.undefined = first.confirmed, first.description, first.undefined
    comparison.first_divergent = found
    comparison.notes += filter(None, [first.undefined, first.diagnosis])
    if not explain or not run.runtime.can_rerun:
        return
    if first.cause == "optimizer":
        trial.announce("finding the optimizer passes at fault")
        found.optimizers = guilty_passes(run, first, trial.scope)
    # A fault that only another configuration showed would seem to vary here.
    elif first.cause == "kernel" and first.own and first.own.provider == run.side.label and len(region.nodes) == 1:
        trial.announce(f"running {run.side.label} again")
        found.cause = "nondeterminism" if varies_between_runs(run, first, trial.scope) else first.cause
    comparison.cure = cure_fault(
        trial, shown.table, role, [each for side, each in _wrongs(shown) if side == role], found.optimizers
    )


def _cause(verdict: Verdict, shown: Examination, is_tf32_right: bool, explain: bool) -> Cause:
    results, index, trial = shown.case.results, shown.table.index, shown.case.trial
    assert results is not None
    if not results.changed:
        return shown.cause_search(set(index.nodes), is_tf32_right).of_agreement()
    upstream = index.feeding(trial.own_outputs(results.changed_outputs))
    if verdict == "drift":
        return shown.cause_search(upstream, is_tf32_right, explain).of_drift(results)
    nodes = index.nodes
    deciders = filter(None, shown.deciders)
    first = min(deciders, key=lambda each: nodes[each.flip.node].position if each.flip.node in nodes else len(nodes))
    flip = first.flip
    found = Divergence(
        flip.node, flip.op_type, [flip.node], trial.candidate.side.label, "flip", [], first.confirmed, flip.description
    )
    return Cause(found, shown.cause_search(index.ancestors([flip.node]) or upstream).origin_of_flip())


def _headline(comparison: Comparison, summary: Summary, shown: Examination) -> str:
    results, failure = shown.case.results, comparison.failure
    if comparison.verdict == "fault":
        effect = "a later one failed" if results is None else wording.of_results(results)
        return (
            f"{wording.of_faults([wrong for _, wrong in _wrongs(shown)])}{', and' if results is None else ';'} {effect}"
        )
    if comparison.verdict == "inconclusive":
        return why_inconclusive(summary)
    if results is None:
        assert failure is not None
        return wording.of_failure(failure)
    if comparison.verdict == "error":
        return "the results hold, but the nodes could not all be inspected"
    return (
        "the same bits in the results and in every compared tensor"
        if comparison.verdict == "identical"
        else wording.of_results(results)
    )


def _add_sample(comparison: Comparison, shown: Examination) -> None:
    table, results, decisions = shown.table, shown.case.results, shown.trace.decisions
    comparison.nodes, comparison.first_difference = list(table.rows.values()), table.first_difference()
    comparison.contributors = table.largest_contributors(None, _MOST_CONTRIBUTORS)
    comparison.flips, comparison.near_flips = list(decisions.flips), list(decisions.near_flips)
    comparison.notes += [*(note for audit in table.audits for note in audit.notes), *shown.notes]
    makers = {
        run.side.label: audit.first_non_finite for run, audit in zip(shown.case.trial.runs, table.audits, strict=True)
    }
    for name in filter(None, makers.values()):
        sides = " and ".join(label for label, maker in makers.items() if maker == name)
        comparison.notes.append(f"on {sides}, the first node to make a NaN or infinity is {name}")
    comparison.heat_map = _heat_map(shown)
    if results is None:
        return
    comparison.outputs = results.differences
    if results.outcome is not None:
        comparison.detections = results.outcome.report
        comparison.flips += results.outcome.flips
        comparison.near_flips += results.outcome.near_flips
        feeding = table.index.feeding(shown.case.trial.own_outputs(list(results.detection_outputs)))
        for change in results.outcome.report.changes:
            before = table.index.ancestors([change.decision.node] if change.decision else [])
            change.sources = table.largest_contributors(before or feeding, _MOST_SOURCES)


def _heat_map(shown: Examination) -> HeatMap | None:
    trial, results = shown.case.trial, shown.case.results
    if drawn := next((wrong.heat_map for _, wrong in _wrongs(shown) if wrong.heat_map), None):
        return drawn
    if results is None or trial.reference.outputs is None or trial.candidate.outputs is None:
        return None
    actual = trial.renamed(trial.candidate.outputs)
    name = max(
        (each for each in results.differences if each.tensor in actual), key=lambda each: each.relative_l2
    ).tensor
    return heat_map(name, trial.reference.outputs[name], actual[name])


def _add_summary(comparison: Comparison, summary: Summary, shown: Examination) -> None:
    comparison.faults, comparison.samples = summary.wrong_nodes, summary.samples(shown.case.index)
    comparison.coverage, comparison.not_inspected = summary.coverage(frozenset(shown.trace.same)), summary.not_judged()
    comparison.doubts = sorted(summary.voids | summary.doubts)
    if not summary.audited:
        comparison.coverage.nodes = sum(not each.uncounted for each in shown.table.index.nodes.values())
    comparison.near_flips += [
        dataclasses.replace(flip, description=f"{summary.names[sample]}: {flip.description}")
        for (sample, _), flip in summary.near_flips.items()
        if sample != shown.case.index
    ]
    if comparison.detections is not None and comparison.detections.unit == "detection" and not summary.detecting:
        comparison.notes.append("no sample had any detection, so matching boxes says nothing: use inputs with objects")
    if comparison.verdict == "flip" and (untraced := summary.changed - summary.flipped):
        comparison.notes.append(
            f"{wording.count(len(untraced), 'changed sample')} not traced to a decision: raise --inspect"
        )
    comparison.notes = list(dict.fromkeys(comparison.notes))


def compare_trial(trial: Trial, explain: bool) -> Comparison:
    """The whole comparison of a single sample that has been run on both sides."""
    audits = (audit_and_narrow(run, trial.scope, explain) for run in trial.runs)
    case = Case(0, Sample("sample", dict(trial.reference.inputs)), trial, trial.results()).with_audits(*audits)
    summary = case.summary + Summary()
    return conclude(summary, choose_shown(summary, [case], explain), explain)
