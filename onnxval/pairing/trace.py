"""Where two runs part: the gap at each node, the decisions that flipped, and what a twin has changed.

This compares one side with the other. Whether a side is right is for its audit to say.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from onnxval.audit import bodies
from onnxval.audit.findings import Finding, Unknown
from onnxval.audit.graph_index import index_of
from onnxval.audit.own_error import region_of
from onnxval.audit.steps import Step, Steps, retapping
from onnxval.errors import ProviderError
from onnxval.load.model import output_names, reads
from onnxval.numerics.difference import is_float
from onnxval.ops import Trait, Unsupported, flips, op_of
from onnxval.pairing.changes import TwinChanges
from onnxval.pairing.decisions import Decisions
from onnxval.pairing.graphs import Pairing, pair_graphs
from onnxval.pairing.lockstep import gap_to_input, largest_gap, lockstep
from onnxval.report import Difference, Failure
from onnxval.runtimes import Run

REFERENCE, CANDIDATE = 0, 1
# Gaps and flips are traced through as many of a loop's iterations as make up this many nodes. Audits cover them all.
MOST_INNER_NODES = 1000


@dataclass
class Trace:
    """All by the candidate's names for its nodes. Of a node that runs many times, the largest gap is kept."""

    decisions: Decisions
    gaps: dict[str, Difference] = field(default_factory=dict)
    # The nodes whose outputs all have the same bits on both sides.
    same: set[str] = field(default_factory=set)
    counterparts: dict[str, str] = field(default_factory=dict)
    # For each node whose output is NaN or infinite on one side only, that side's role.
    overflows: dict[str, int] = field(default_factory=dict)
    # In a twin: what was changed, and the nodes that are quantized or whose weights were cast.
    changes: list[Finding] = field(default_factory=list)
    narrowed: set[str] = field(default_factory=set)
    failure: Failure | None = None
    # The nodes whose subgraphs were passed over, because their rows were out of step.
    postponed: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Extent:
    """How much a trace covers, where another one does the rest."""

    # Leaves the subgraphs behind a flipped choice of rows to the trace of a run whose rows are kept in step.
    postpones: bool = False
    # The nodes that an earlier trace has postponed. Their subgraphs are traced even if their outputs now agree.
    due: Collection[str] = ()
    # Looks just for the flips of these top-level nodes.
    only: Collection[str] | None = None


def trace_runs(
    runs: tuple[Run, Run],
    pairing: Pairing,
    budget: int,
    *,
    follows: Callable[[str], bool],
    selections_only: bool = False,
    extent: Extent = Extent(),
    steps: Iterable[Step] | None = None,
) -> Trace:
    """`follows` says at which nodes to look for flips. `selections_only` fetches just what the choices of rows need.

    `steps` are the candidate's, where another walk taps it. That walk must then make any fresh start.
    """
    only = extent.only

    def tensors() -> Iterable[set[str] | None]:
        if only is None:
            return [_tensors_of_selections(run) if selections_only else None for run in runs]
        sides = zip(runs, ([pairing.counterparts[name] for name in only], only), strict=True)
        return [_tensors_of(run, nodes, budget) for run, nodes in sides]

    def is_followed(name: str) -> bool:
        return follows(name) and (only is None or name in only)

    def walk() -> Trace:
        trace = Trace(Decisions(budget))

        def enters(name: str, is_same: bool) -> bool:
            if only is not None or (is_same and name not in extent.due):
                return False
            if extent.postpones and name in _out_of_step(trace.decisions, runs[CANDIDATE]):
                trace.postponed.add(name)
            return name not in trace.postponed

        try:
            _Tracer(trace, runs, pairing, budget, is_followed, enters, "").walk(*tensors(), given=steps)
        except ProviderError as error:
            if error.kind == "retap":
                raise
            trace.failure = Failure.of(error, runs[CANDIDATE].side.label)
        return trace

    return retapping(walk, len(runs) if steps is None else 0)


def lasting_gaps(trace: Trace, run: Run) -> dict[str, float]:
    """For each of the candidate's nodes, the gap that holds all along some path from it to an output."""
    nodes = index_of(run.model).nodes
    lasting = {
        name: float("inf") for value in run.model.graph.outputs if (name := getattr(value.producer(), "name", ""))
    }
    for name in reversed(nodes):
        lasting[name] = min(lasting.get(name, 0.0), trace.gaps[name].size if name in trace.gaps else float("inf"))
        for source in nodes[name].sources:
            lasting[source] = max(lasting.get(source, 0.0), lasting[name])
    return lasting


def _tensors_of_selections(run: Run) -> set[str]:
    nodes = (node for node in run.model.graph if flips.selects_rows(node) or bodies.has_bodies(node))
    return {value.name or "" for node in nodes for value in (*reads(node), *node.outputs)}


def _tensors_of(run: Run, names: Collection[str], budget: int) -> set[str]:
    """What these nodes read and make and, where the runtime does not show a tensor, what it is computed from."""
    tap, nodes = run.session.tap(run.inputs, budget), index_of(run.model).nodes
    shown, waiting = tap.names - tap.loose, [nodes[name].node for name in names]
    found = {name for node in waiting for name in output_names(node)}
    while waiting:
        for value in (each for each in reads(waiting.pop()) if each.name not in found):
            found.add(value.name or "")
            waiting += filter(None, [None if value.name in shown else value.producer()])
    return found


def _out_of_step(decisions: Decisions, run: Run) -> set[str]:
    """The nodes behind a flipped choice of rows that can be forced."""
    index = index_of(run.model)
    flipped = {index.nodes[each.name].top for each in decisions.selections if each.name in index.nodes}
    return index.descendants(flipped & decisions.rows.keys())


@dataclass
class _Tracer:
    trace: Trace
    runs: tuple[Run, Run]
    pairing: Pairing
    budget: int
    follows: Callable[[str], bool]
    # Says whether to trace a node's subgraphs, given whether its outputs are the same on both sides.
    enters: Callable[[str, bool], bool]
    prefix: str

    def walk(
        self,
        theirs: Collection[str] | None = None,
        ours: Collection[str] | None = None,
        *,
        given: Iterable[Step] | None = None,
    ) -> None:
        reference, candidate = self.runs
        graphs = reference.model.graph, candidate.model.graph
        changes = TwinChanges(self.prefix, *graphs) if self.pairing.twins and ours is None else None
        steps = Steps(reference, self.budget, wanted=theirs), given or Steps(candidate, self.budget, wanted=ours)
        for step, other in lockstep(*steps, self.pairing):
            candidate.provider.require_open()
            name = self.prefix + step.name
            gap = self._visit_reader_of_input(name, step) if other is None else self._visit_pair(name, step, other)
            if changes is not None and not step.constant:
                partner = other if step.name in self.pairing.partners else None
                if changes.visit(step, partner, gap) or op_of(step.node).has(Trait.QUANTIZED):
                    self.trace.narrowed.add(name)
            if not self.prefix:
                candidate.provider.on_step(step.index + 1, len(candidate.model.graph))
        known = {finding.region for finding in self.trace.changes}
        found = changes.findings(candidate.model.graph) if changes else []
        self.trace.changes += [finding for finding in found if finding.region not in known]

    def _visit_reader_of_input(self, name: str, step: Step) -> Difference | None:
        """A node that converts one of the graph's inputs has no counterpart, yet it can clip most of it."""
        gap = gap_to_input(step, self.runs[REFERENCE].inputs, self.pairing) if self.pairing.twins else None
        if gap is not None:
            self.trace.gaps[name] = gap
        return gap

    def _visit_pair(self, name: str, step: Step, other: Step) -> Difference | None:
        trace, gap = self.trace, largest_gap(step, other, self.pairing)
        trace.counterparts[name] = self.prefix + other.name
        is_same = gap is not None and not gap.differing and step.observed.keys() == other.observed.keys()
        if is_same and name not in trace.gaps:
            trace.same.add(name)
        elif not is_same:
            trace.same.discard(name)
        if gap is not None:
            trace.gaps[name] = max(trace.gaps.get(name, gap), gap, key=lambda each: (each.size, each.differing))
            if gap.nan_mismatches or gap.inf_mismatches:
                trace.overflows.setdefault(name, CANDIDATE if _non_finite(step) >= _non_finite(other) else REFERENCE)
        if step.node.op_type == other.node.op_type and not step.constant:
            can_enter = bodies.has_bodies(step.node) and all(run.runtime.can_rerun for run in self.runs)
            if can_enter and self.enters(name, is_same):
                self._visit_bodies(name, step, other)
            if not self.prefix:
                trace.decisions.keep_rows(step, other)
            if self.follows(name):
                trace.decisions.follow(name, step, other, is_same)
        return gap

    def _visit_bodies(self, name: str, step: Step, other: Step) -> None:
        """Runs of one subgraph in one iteration go together."""
        with ExitStack() as sessions:
            try:
                theirs, ours = bodies.first_runs((other, step), self.runs, sessions, self.budget, MOST_INNER_NODES)
            except (ProviderError, Unsupported) as error:
                # The audits report this too, but only here are a twin's subgraphs compared with the reference's.
                if self.pairing.twins:
                    reason = f"its subgraph could not be compared with the reference's ({error})"
                    self.trace.changes.append(Unknown(region_of([step.node], self.prefix), reason, failed=True))
                return
            for (their_branch, reference), (branch, candidate) in zip(theirs, ours, strict=False):
                if branch == their_branch:
                    pairing = pair_graphs(reference.model.graph, candidate.model.graph, self.pairing.twins)
                    replace(self, runs=(reference, candidate), pairing=pairing, prefix=f"{name}/").walk()


def _non_finite(step: Step) -> int:
    return sum(int((~tensor.isfinite()).sum()) for tensor in step.observed.values() if is_float(tensor))
