"""From a candidate's summary and its most telling samples to its comparison."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnxval.arithmetic import Arithmetic
from onnxval.audit.findings import Wrong
from onnxval.audit.own_error import describe_fitting
from onnxval.comparison import totals, wording
from onnxval.comparison.summary import Summary, divergence_of, place_in
from onnxval.comparison.verdict import verdict, why_inconclusive
from onnxval.experiments.causes import Cause
from onnxval.experiments.cures import Cured, cure_change, cure_fault, cure_format, describe_cure
from onnxval.experiments.faults import audit_and_narrow, guilty_passes, varies_between_runs, with_full_precision
from onnxval.experiments.narrowing import blame_narrowing, is_conversion
from onnxval.experiments.trial import Trial
from onnxval.load.samples import Sample
from onnxval.numerics.difference import heat_map
from onnxval.pairing.trace import CANDIDATE, REFERENCE
from onnxval.pipeline.cases import Case
from onnxval.pipeline.examination import Examination, examine
from onnxval.report import Comparison, Divergence, HeatMap, Verdict

_MOST_CONTRIBUTORS = 10
_MOST_SOURCES = 3


def conclude(
    summary: Summary,
    explained: Examination,
    explain: bool,
    shown: Examination | None = None,
    case_of: Callable[[int], Case | None] = lambda sample: None,
) -> Comparison:
    """Run the experiments on the sample `explained`, and write the comparison, as yet without the user's gates.

    `shown` is the worst sample, if that is another. `case_of` gives the other changed ones, to check a cure on.
    """
    is_float32_right, cured = False, None
    if explain and explained.case.audits is not None and explained.case.results is not None:
        explained, is_float32_right = _in_float32(explained)
    summary += explained.summary
    case, found = explained.case, verdict(summary)
    shown = explained if shown is None or found == "fault" else shown
    comparison = Comparison(case.trial.reference.side.label, case.trial.candidate.side.label, found)
    if found == "fault" and _wrongs(explained):
        cured = _explain_fault(comparison, explained, explain and case.results is not None)
        comparison.origin = _narrowing_beside_faults(explained) if explain and cured is None else None
    elif found == "fault":
        ((sample, _), first), *_ = summary.first_fault.items()
        comparison.first_divergent = dataclasses.replace(first, sample=summary.names[sample])
        comparison.notes.append("the fault did not show when its sample was run again here, so no experiment was made")
    elif found in ("flip", "drift") and not (case.results and case.results.changed):
        comparison.notes.append("the change did not show when its sample was run again here, so it is unexplained")
    elif case.results is not None and found not in ("error", "inconclusive") and (summary.audited or found == "flip"):
        cause = _cause(found, explained, is_float32_right, explain)
        comparison.first_divergent, comparison.origin = cause.divergence, cause.origin if summary.audited else None
        if explain and case.results.changed and case.audits is not None:
            cured = cure_change(case.trial, explained.table)
        elif found == "precision" and is_float32_right:
            comparison.cure = cure_format(case.trial, explained.table, _name_in_set(case, summary))
    if comparison.first_divergent is not None and comparison.first_divergent.sample is None:
        comparison.first_divergent.sample = case.sample.name
    origins = {} if cured is None else _check_cure(comparison, cured, summary, case, case_of)
    comparison.failure = summary.failure
    _add_sample(comparison, shown)
    _add_summary(comparison, summary, shown, origins)
    comparison.summary = _headline(comparison, summary, shown)
    return comparison


def _name_in_set(case: Case, summary: Summary) -> str | None:
    return case.sample.name if len(summary.names) > 1 else None


def _check_cure(
    comparison: Comparison, cured: Cured, summary: Summary, first: Case, case_of: Callable[[int], Case | None]
) -> dict[int, str]:
    """Run it on every changed sample. Returns, for those that it brings back, what that shows to have been at work."""
    holds = dict.fromkeys(summary.changed & {first.index}, True)
    for sample in sorted(summary.changed - {first.index}):
        first.trial.announce(
            f"trying {cured.remedy.runtime} on changed sample {len(holds) + 1:,} of {len(summary.changed):,}"
        )
        case = case_of(sample)
        if case is not None and case.results is not None and case.results.changed:
            results = cured.results_on(case.trial)
            holds[sample] = results is not None and not results.changed
    by_name = {summary.names[sample]: holds[sample] for sample in sorted(holds)}
    comparison.cure = describe_cure(cured, first.trial, by_name, len(summary.changed), _name_in_set(first, summary))
    return {sample: cured.remedy.cause for sample in holds if holds[sample] and cured.remedy.cause}


def _in_float32(shown: Examination) -> tuple[Examination, bool]:
    trial, audits, are_right = shown.case.trial, list(shown.table.audits), True
    # In a half type, every region may have been too coarse to judge.
    in_halves = {role for role, run in enumerate(trial.runs) if Arithmetic.of(run.runtime.precision or "").storage}
    for role in in_halves | {role for _, role in shown.table.formats.values()}:
        trial.announce(f"running {trial.runs[role].side.label} in float32")
        audits[role], is_right = with_full_precision(trial.runs[role], audits[role], trial.scope)
        are_right &= is_right
    return dataclasses.replace(shown, case=dataclasses.replace(shown.case, audits=(audits[0], audits[1]))), are_right


def _wrongs(shown: Examination) -> list[tuple[int, Wrong]]:
    """Each with the role of its side, in the graph's order."""
    found = ((role, wrong) for role in (CANDIDATE, REFERENCE) for wrong in shown.table.audits[role].wrong)
    return sorted(found, key=lambda each: place_in(shown.case.indexes[each[0]], each[1].region.main))


def _explain_fault(comparison: Comparison, shown: Examination, explain: bool) -> Cured | None:
    trial, (role, first) = shown.case.trial, _wrongs(shown)[0]
    run = trial.runs[role]
    comparison.first_divergent = found = divergence_of(first, run.side.label)
    comparison.wrong_modules = [each.module for _, each in _wrongs(shown) if each.module]
    comparison.notes += filter(None, [first.undefined, first.diagnosis, describe_fitting(first)])
    if not explain or not run.runtime.can_rerun:
        return None
    if first.cause == "optimizer":
        trial.announce("finding the optimizer passes at fault")
        found.optimizers = guilty_passes(run, first, trial.scope)
    # A fault that only another configuration showed would seem to vary here.
    elif (
        first.cause == "kernel" and first.own and first.own.provider == run.side.label and len(first.region.nodes) == 1
    ):
        trial.announce(f"running {run.side.label} again")
        found.cause = "nondeterminism" if varies_between_runs(run, first, trial.scope) else first.cause
    wrongs = [each for side, each in _wrongs(shown) if side == role]
    return cure_fault(trial, shown.table, role, wrongs, found.optimizers)


def _narrowing_beside_faults(shown: Examination) -> str | None:
    """A kernel that is one step off must not hide the rounding, at another node, that ruined a twin's results."""
    trial, results, wrongs = shown.case.trial, shown.case.results, [each for _, each in _wrongs(shown)]
    if not (results and results.changed and is_conversion(trial)) or any(each.cause == "model" for each in wrongs):
        return None
    blamed, origin = blame_narrowing(trial, results, experiment=True) or (None, None)
    if blamed is None or not blamed.confirmed or any(set(each.region.nodes) & set(blamed.region) for each in wrongs):
        return None
    return f"apart from that fault, {origin}; {blamed.description}"


def _cause(kind: Verdict, shown: Examination, is_float32_right: bool, explain: bool) -> Cause:
    results, index, trial = shown.case.results, shown.table.index, shown.case.trial
    assert results is not None
    if not results.changed:
        return shown.cause_search(set(index.nodes), is_float32_right).of_agreement()
    upstream = index.feeding(trial.own_outputs(results.changed_outputs))
    if kind == "drift":
        return shown.cause_search(upstream, is_float32_right, explain).of_drift(results)
    nodes = index.nodes
    deciders = filter(None, shown.deciders)
    first = min(deciders, key=lambda each: nodes[each.flip.node].position if each.flip.node in nodes else len(nodes))
    flip = first.flip
    found = Divergence(
        flip.node, flip.op_type, [flip.node], trial.candidate.side.label, "flip", [], first.confirmed, flip.description
    )
    return Cause(
        found, shown.cause_search(index.ancestors([flip.node]) or upstream, experiment=explain).origin_of_flip(results)
    )


def _headline(comparison: Comparison, summary: Summary, shown: Examination) -> str:
    results, failure = shown.case.results, comparison.failure
    effect = "a later one failed" if results is None else wording.of_results(results)
    if results is not None and len(summary.compared) > 1:
        # A cosine ignores scale, so results may hold by it at any relative error.
        by_cosine = results.cosine is not None and not summary.changed
        severity = 0.0 if by_cosine else max(each.severity for each in summary.results.values())
        effect = wording.of_data_set(len(summary.changed), len(summary.compared), comparison.totals, severity)
    if comparison.verdict == "fault":
        wrongs = wording.of_faults([wrong for _, wrong in _wrongs(shown)]) or "a wrong node"
        return f"{wrongs}{', and' if results is None else ';'} {effect}"
    if comparison.verdict == "inconclusive":
        return why_inconclusive(summary)
    if results is None:
        assert failure is not None
        return wording.of_failure(failure)
    if comparison.verdict == "error":
        return "the results hold, but the nodes could not all be inspected"
    if comparison.verdict == "identical":
        where = f"of all {len(summary.compared):,} samples " * (len(summary.compared) > 1)
        return f"the same bits in the results {where}{'and in every compared tensor' * bool(summary.audited)}".strip()
    return effect


def _add_sample(comparison: Comparison, shown: Examination) -> None:
    table, results, decisions = shown.table, shown.case.results, shown.trace.decisions
    comparison.nodes, comparison.first_difference = list(table.rows.values()), table.first_difference()
    comparison.contributors = table.largest_contributors(None, _MOST_CONTRIBUTORS)
    if (blamed := comparison.first_divergent) and blamed.damage:
        first = [blamed.node] if blamed.node in table.rows else table.largest_contributors(blamed.region, 1)
        comparison.contributors = list(dict.fromkeys([*first, *comparison.contributors]))[:_MOST_CONTRIBUTORS]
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


def _add_summary(comparison: Comparison, summary: Summary, shown: Examination, origins: dict[int, str]) -> None:
    comparison.faults, comparison.samples = summary.wrong_nodes, totals.samples_of(summary, shown.case.index)
    comparison.totals, comparison.margins = totals.totals_of(summary), totals.margin_bins(summary)
    comparison.changed_samples = totals.changed_samples(summary, origins)
    comparison.causes = totals.cause_groups(comparison.changed_samples)
    comparison.coverage, comparison.not_inspected = summary.coverage(frozenset(shown.trace.same)), summary.not_judged()
    comparison.doubts = sorted(summary.voids | summary.doubts)
    if not summary.audited:
        comparison.coverage.nodes = sum(not each.uncounted for each in shown.table.index.nodes.values())
    elif not summary.failures and (idle := _never_ran(summary, shown)):
        comparison.notes.append(
            f"no judged sample ran {wording.count(len(idle), 'node')} in branches or loops ({wording.some(idle)}): "
            "to check those too, add inputs that reach them"
        )
    comparison.near_flips += [
        dataclasses.replace(flip, description=f"{summary.names[sample]}: {flip.description}")
        for (sample, _), flip in summary.near_flips.items()
        if sample != shown.case.index
    ]
    if comparison.detections is not None and comparison.detections.unit == "detection" and not summary.detecting:
        comparison.notes.append("no sample had any detection, so matching boxes says nothing: use inputs with objects")
    comparison.notes = list(dict.fromkeys(comparison.notes))


def _never_ran(summary: Summary, shown: Examination) -> list[str]:
    """The nodes of subgraphs that were not entered. An outer node that is not judged has its own reason."""
    unjudged = {name for _, name in summary.unjudged}
    inner = ((name, each) for name, each in shown.table.index.nodes.items() if each.top != name)
    return [name for name, each in inner if not (each.uncounted or name in summary.nodes or each.top in unjudged)]


def compare_trial(trial: Trial, explain: bool) -> Comparison:
    """The whole comparison of a single sample that has been run on both sides."""
    audits = (audit_and_narrow(run, trial.scope, explain) for run in trial.runs)
    case = Case(0, Sample("sample", dict(trial.reference.inputs)), trial, trial.results()).with_audits(*audits)
    return conclude(case.summary + Summary(), examine(case, explain), explain)
