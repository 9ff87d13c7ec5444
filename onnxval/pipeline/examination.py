"""A closer look at one sample: where its two runs part, what a twin has changed, and which decisions mattered."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from onnxval.audit.findings import Audit, Finding, Right, Wrong
from onnxval.comparison.gate import Results
from onnxval.comparison.nodes import NodeTable
from onnxval.comparison.sample_result import Explanation
from onnxval.comparison.summary import Summary
from onnxval.experiments.causes import CauseSearch
from onnxval.experiments.flips import Decider, FlipSearch
from onnxval.experiments.trial import Trial
from onnxval.ops import Trait, op_of
from onnxval.pairing.changed_nodes import REEXPORT
from onnxval.pairing.decisions import Decisions
from onnxval.pairing.rewrites import judge_rewrites, lost_outputs
from onnxval.pairing.subgraph_changes import judge_subgraphs
from onnxval.pairing.trace import Extent, Trace, trace_runs
from onnxval.pipeline.cases import Case


@dataclass(frozen=True)
class Examination:
    """The case's audits now hold what a twin has changed. `deciders` has an entry for each change of the results."""

    case: Case
    trace: Trace
    deciders: list[Decider | None]
    is_full: bool
    notes: tuple[str, ...] = ()

    @functools.cached_property
    def table(self) -> NodeTable:
        return NodeTable(self.case.indexes[-1], audits_of(self.case), self.trace, self.case.trial.pairing.twins)

    def cause_search(self, among: set[str], is_float32_right: bool = False, experiment: bool = False) -> CauseSearch:
        return CauseSearch(self.case.trial, self.table, among, is_float32_right, experiment)

    @functools.cached_property
    def is_flip(self) -> bool:
        """Whether close calls account for every change."""
        if self.case.results is None or not all(each is not None and each.flip.close for each in self.deciders):
            return False
        return bool(self.deciders) and self.cause_search(set()).overflow(self.case.results) is None

    @functools.cached_property
    def summary(self) -> Summary:
        index, found = self.case.index, self.case.summary + Summary()
        if self.case.results is not None and self.case.results.changed:
            (found.flipped if self.is_flip else found.drifted).add(index)
            decisions = [each.flip if each else None for each in self.deciders]
            found += Summary.of_explanation(index, Explanation.of(self.case.results, 1 + self.is_full, decisions))
        if any(gap.differing for gap in self.trace.gaps.values()):
            found.differing.add(index)
        if self.is_full and found.differing and self.table.reduced:
            found.reduced.add(index)
        return found + Summary.of_failure(index, self.trace.failure) if self.trace.failure else found


def examine(
    case: Case, explain: bool, in_full: bool = True, traces: bool = True, trace: Trace | None = None
) -> Examination:
    """Not `in_full`, only the choices of rows are looked at. Without `traces`, only the results are.

    `trace` is the first trace, if it has been made already.
    """
    if case.results is None:
        return Examination(case, Trace(Decisions(0)), [], in_full)
    trial, audits = case.trial, audits_of(case)
    case = dataclasses.replace(case, results=(results := trial.results()))
    # A wrong node takes no decision, and neither does a quantizer that low precision has moved.
    skipped = {
        name
        for audit in audits
        for each in audit.findings
        if _decides_nothing(each, case)
        for name in each.region.nodes
    }

    def trace_of(trial: Trial, extent: Extent) -> Trace:
        if not traces or any(audit.failure for audit in audits):
            return Trace(Decisions(0))
        return trace_runs(
            trial.runs,
            trial.pairing,
            trial.scope.budget,
            follows=lambda name: name not in skipped,
            selections_only=not in_full,
            extent=extent,
        )

    def experiments() -> bool:
        return explain and (results.changed or not any(audit.wrong for audit in audits_of(case)))

    trial.announce("comparing the sides")
    # What a twin has changed in a subgraph shows only in this first trace.
    trace = trace or trace_of(trial, Extent(postpones=in_full and experiments() and not trial.pairing.twins))
    # Judging a twin's nodes is for the inspected samples. A lost output shows without that.
    if trial.pairing.twins and in_full and (case.audits is not None or not traces):
        case = _with_twin_changes(case, trace, results)
    search = FlipSearch(trial, trace, trace_of, experiments(), in_full)
    deciders = search.deciders(results)
    return Examination(case, search.trace, deciders, in_full, tuple(search.notes))


def twin_changes_only(case: Case) -> Examination | None:
    """The examination of a case that has not been audited, if a changed weight or attribute settles it."""
    trial = case.trial
    trace = trace_runs(trial.runs, trial.pairing, trial.scope.budget, follows=lambda name: False)
    if not any(isinstance(each, Wrong) for each in trace.changes):
        return None
    reference, candidate = audits_of(case)
    return Examination(case.with_audits(reference, candidate.with_findings(trace.changes)), trace, [], True)


def audits_of(case: Case) -> tuple[Audit, Audit]:
    """Those of a case that was not audited know nothing."""
    if case.audits is not None:
        return case.audits
    reference, candidate = (
        Audit(
            {node.name or "": places.get(node.name or "", run.runtime.executed_by.name) for node in run.model.graph},
            unreached="not inspected",
        )
        for run in case.trial.runs
        for places in [run.session.placement() if run.outputs is not None else {}]
    )
    return reference, candidate


def _decides_nothing(finding: Finding, case: Case) -> bool:
    if not isinstance(finding, Right):
        return isinstance(finding, Wrong)
    last = case.indexes[-1].nodes.get(finding.region.last)
    is_coarse = finding.own is not None and finding.own.precision == "low-precision"
    return is_coarse and last is not None and op_of(last.node).has(Trait.QUANTIZES)


def _with_twin_changes(case: Case, trace: Trace, results: Results) -> Case:
    trial, (reference, candidate) = case.trial, audits_of(case)
    found = trace.changes + lost_outputs(trial.reference, set(trial.output_names.values()))
    is_settled = reference.wrong or candidate.wrong or any(isinstance(each, Wrong) for each in found)
    is_apart = max([results.severity, *(each.size for each in results.differences)]) > REEXPORT
    if is_apart and not is_settled and trace.gaps and trace.failure is None:
        trial.announce("judging what the second model has rewritten")
        found += judge_rewrites(trial.runs, trial.pairing, trace, trial.scope)
        found += judge_subgraphs(trial.runs, trial.pairing, trace, trial.scope)
    return dataclasses.replace(case, audits=(reference, candidate.with_findings(found))) if found else case
