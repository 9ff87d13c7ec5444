"""From each changed result back to the decision that changed it, if a close call did."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxval.audit.graph_index import index_of
from onnxval.comparison.gate import GATE, Changes, Results
from onnxval.detections import locate
from onnxval.errors import ProviderError
from onnxval.experiments.forcing import Forcing
from onnxval.experiments.minimise import shortest_prefix
from onnxval.experiments.single_flip import OutOfRuns, SingleFlipSearch
from onnxval.experiments.trial import Trial
from onnxval.load.model import Value
from onnxval.ops.flips import choice_of, rounding_choice
from onnxval.pairing.trace import Extent, Trace
from onnxval.report import Change, Flip

# Without an experiment, a rounding or boundary flip is the cause only if the gap grows this much across it.
_JUMP = 2.0
# The runs spent on telling one node's flips apart: in a full trace, and in another, where it serves the worst change.
_MOST_RUNS_IN_FULL, _MOST_RUNS = 64, 12
# Large results, such as masks, make each run slow. All of a sample's searches together compare no more than this.
_MOST_RESULT_BYTES = 3 << 29
Persists = Callable[[Changes], bool]
# Traces a trial in the way that gave the first trace.
Retrace = Callable[[Trial, Extent], Trace]


@dataclass(frozen=True)
class Decider:
    flip: Flip
    confirmed: bool


class FlipSearch:
    """`trace` is realigned: past a flipped choice of rows, its gaps and flips are row for row.

    Without `experiment`, nothing is forced. Unless the trace is `in_full`, no run is spent on what cannot change the
    deciding node.
    """

    def __init__(self, trial: Trial, trace: Trace, retrace: Retrace, experiment: bool, in_full: bool):
        self._trial, self._retrace = trial, retrace
        self._index = index_of(trial.candidate.model)
        self._experiment = experiment and trial.candidate.runtime.can_rerun
        self.notes: list[str] = []
        decisions = trace.decisions
        flipped = {self._top(selection.name) for selection in decisions.selections}
        later = self._index.descendants(flipped)
        self._steps, self._decided = list(decisions.steps), decisions.rows | decisions.steps
        self._most_runs = _MOST_RUNS_IN_FULL if in_full else _MOST_RUNS
        self._bytes_left = _MOST_RESULT_BYTES
        self._searches: dict[str, list[tuple[str, SingleFlipSearch]]] = {}
        # The nodes whose choice of rows can be forced, in the graph's order.
        self._rows = [name for name in decisions.rows if name in flipped | later] if self._experiment else []
        self._forcing = Forcing(trial, self._decided, [*self._rows, *self._steps])
        needs_aligning = bool(later) if in_full else not later.isdisjoint(decisions.rows)
        aligned = self._forced_trace(self._rows, Extent(due=trace.postponed)) if self._rows and needs_aligning else None
        if aligned is None and trace.postponed:
            trace = retrace(trial, Extent())
        self._realigned = set(self._rows) if aligned else set()
        self.trace = _realigned(trace, aligned, {name for name in self._index.nodes if self._top(name) in later})

    def _top(self, name: str) -> str:
        return self._index.nodes[name].top if name in self._index.nodes else name

    def _position(self, name: str) -> int:
        nodes = self._index.nodes
        return nodes[self._top(name)].position if name in nodes else len(nodes)

    def _forced_trace(self, nodes: list[str], extent: Extent) -> Trace | None:
        self._trial.announce("realigning rows after a flip")
        try:
            runs = self._trial.reference, self._forcing.run(nodes)
        except ProviderError as error:
            self.notes.append(f"the reference's decisions could not be forced on the candidate: {error}")
            self._experiment, self._rows = False, []
            return None
        trace = self._retrace(dataclasses.replace(self._trial, runs=runs), extent)
        return None if trace.failure else trace

    def deciders(self, results: Results) -> list[Decider | None]:
        """One for each changed detection, which is told of it, and one for each output that is past its gate."""
        found, outcome = [], results.outcome
        for change in outcome.report.changes if outcome else ():
            assert outcome is not None
            decider = self._decider(functools.partial(_persists, change), list(results.detection_outputs), change)
            if decider is not None and (change.decision is None or (decider.confirmed and decider.flip.close)):
                outcome.attach(change, decider.flip)
            elif change.decision is not None:
                decider = Decider(change.decision, confirmed=True)
            change.confirmed = decider is not None and decider.confirmed
            found.append(decider)
        found += [
            self._decider(functools.partial(_fails, part), [results.output_of(part)], None) for part in results.failing
        ]
        for decider in filter(None, found):
            decider.flip.changed_results = True
        return found

    def _decider(self, persists: Persists, outputs: list[str], change: Change | None) -> Decider | None:
        upstream = self._index.feeding(self._trial.own_outputs(outputs))
        flips = [flip for flip in self.trace.decisions.flips if self._top(flip.node) in upstream]
        choosing = {selection.name for selection in self.trace.decisions.selections}
        try:
            chosen = self._among_selections([flip for flip in flips if flip.node in choosing], persists, change)
            if chosen is not None and chosen.flip.close:
                return chosen
            step = self._among_steps([flip for flip in flips if flip.node not in choosing], persists, change)
            is_doubtful = step is not None and not step.confirmed and self._drifts_beside(flips, upstream)
            return chosen if step is None or is_doubtful else step
        except ProviderError as error:
            if not self._experiment:
                raise
            self.notes.append(f"the reference's decisions could not be forced on the candidate: {error}")
            self._experiment, self._rows = False, []
            return self._decider(persists, outputs, change)

    def _among_selections(self, flips: list[Flip], persists: Persists, change: Change | None) -> Decider | None:
        if flips and self._rows and not persists(self._forcing.results(self._rows)):
            self._trial.announce("finding the deciding node")

            def brings_back(nodes: list[str]) -> bool:
                forced = [name for name in self._rows if self._position(name) <= self._position(nodes[-1])]
                return not persists(self._forcing.results(forced))

            deciding = shortest_prefix(
                sorted({self._top(flip.node) for flip in flips}, key=self._position), brings_back
            )
            here = [flip for flip in flips if self._top(flip.node) == deciding[-1]]
            own = self._locate(change, here) or self._by_undoing(here, persists)
            return Decider(own or _example(change, here), confirmed=True)
        # What forcing has cleared stays cleared. Without that experiment, the last choice is the likeliest.
        untested = [flip for flip in flips if self._top(flip.node) not in self._rows]
        if not untested:
            return None
        found = self._locate(change, untested)
        # Behind a swap of rows that was not undone, any flip looks far.
        near = [name for name in dict.fromkeys(flip.node for flip in untested) if _all_close(untested, name)]
        if found is None or (not found.close and near):
            found = _example(change, [flip for flip in untested if flip.node == (near or [untested[-1].node])[-1]])
        return Decider(found, confirmed=False)

    def _among_steps(self, flips: list[Flip], persists: Persists, change: Change | None) -> Decider | None:
        steps = [name for name in self._steps if any(flip.node == name for flip in flips)]
        if self._experiment and steps and not persists(self._forcing.results(self._rows + steps)):
            deciding = shortest_prefix(steps, lambda nodes: not persists(self._forcing.results(self._rows + nodes)))
            # Each node's flips are close or far only once those before it have been undone.
            forced = flips if len(deciding) == 1 else self._flips_with_steps_forced
            here = [flip for flip in forced if flip.node == deciding[-1]]
            is_close = all(flip.close for flip in forced if flip.node in deciding)
            if not (here and is_close):
                return None
            found = self._by_undoing(here, persists, deciding) if change else None
            return Decider(found or _example(change, here), confirmed=True)
        untested = (flip for flip in flips if not (self._experiment and flip.node in steps))
        jumps = (flip for flip in untested if _all_close(flips, flip.node) and self._jumps(flip.node))
        return next((Decider(flip, confirmed=False) for flip in jumps), None)

    @functools.cached_property
    def _flips_with_steps_forced(self) -> list[Flip]:
        trace = self._forced_trace(self._rows + self._steps, Extent(only=self._steps))
        flips = [flip for flip in trace.decisions.flips if flip.node in self._steps] if trace else []
        others = [flip for flip in self.trace.decisions.flips if flip.node not in self._steps]
        self.trace.decisions.flips = sorted(others + flips, key=lambda flip: self._position(flip.node))
        return flips

    def _locate(self, change: Change | None, flips: list[Flip]) -> Flip | None:
        """The flip that concerns this very detection."""
        names = {flip.node for flip in flips}
        for selection in reversed(self.trace.decisions.selections):
            if change and selection.name in names and (flip := locate(change, selection.node, *selection.sides)):
                return self._listed(flip, selection.name)
        return None

    def _by_undoing(self, flips: list[Flip], persists: Persists, steps: Sequence[str] = ()) -> Flip | None:
        """The flip that mattered, where later stages have so changed the detection that it cannot be recognised.

        If it is a rounding, `steps` are the roundings to force, its own last.
        """
        # A lone flip among the rows kept proves nothing: a swap of two rows, which is not listed, may be what mattered.
        if steps and len(flips) == flips[0].count == 1:
            return None
        top = self._top(flips[0].node)
        try:
            if top not in self._searches and self._bytes_left > 0:
                self._trial.announce("finding the deciding flip")
                self._searches[top] = list(self._searches_at(top, steps))
            with np.errstate(all="ignore"):
                found = ((name, search.flip(persists)) for name, search in self._searches.get(top, ()))
                return next((self._listed(flip, name) for name, flip in found if flip), None)
        except ProviderError:  # The rest of the graph may not take a list of another length. An example then says so.
            self._searches[top] = []
            return None

    def _searches_at(self, top: str, steps: Sequence[str]) -> Iterator[tuple[str, SingleFlipSearch]]:
        decisions, find = self.trace.decisions, rounding_choice if steps else choice_of
        if steps:
            # Behind another flipped rounding, the values that were seen are not those of the forced run.
            forced, seen = [*self._rows, *steps], [decisions.small_steps.get(top)] * (len(steps) == 1)
        else:
            forced = [name for name in self._rows if self._position(name) <= self._position(top)]
            seen = [each for each in decisions.selections if self._top(each.name) == top]
        own = self._forcing.own(forced)

        def results_with(tensor: str, value: Value) -> Changes:
            if self._bytes_left <= 0:
                raise OutOfRuns
            run = self._forcing.run(forced, {tensor: value})
            self._bytes_left -= sum(getattr(each, "nbytes", 0) for each in (run.outputs or {}).values())
            return self._forcing.results_of(run)

        for selection in filter(None, seen):
            choice = find(selection.node, *selection.sides)
            for tensor, theirs in self._decided.get(top, {}).items():
                if choice is not None and tensor in own:
                    run = functools.partial(results_with, tensor)
                    yield selection.name, SingleFlipSearch(choice, (theirs, own[tensor]), run, self._most_runs)

    def _listed(self, flip: Flip, node: str) -> Flip:
        """The trace's own record of this flip, which is added if need be."""
        flip.node, flips = node, self.trace.decisions.flips
        key = flip.node, flip.kind, flip.element
        if known := next((each for each in flips if (each.node, each.kind, each.element) == key), None):
            return known
        flips.append(flip)
        return flip

    def _drifts_beside(self, flips: list[Flip], upstream: set[str]) -> bool:
        """Whether a large gap reaches the result by a way on which no step has flipped."""
        flipped, gaps = {flip.node for flip in flips} - self._realigned, self.trace.gaps
        beside = upstream - self._realigned - self._index.ancestors(flipped) - self._index.descendants(flipped)
        return any(gaps[name].size > GATE for name in beside & gaps.keys())

    def _jumps(self, name: str) -> bool:
        """Whether the node's output is much further apart than anything before it. A forced choice reaches nothing."""
        gaps, before = self.trace.gaps, self._index.ancestors([name]) - {name} - self._realigned
        earlier = (gaps[other].size for other in before if other in gaps)
        return name in gaps and gaps[name].size > _JUMP * max(earlier, default=0.0)


def _realigned(trace: Trace, aligned: Trace | None, later: set[str]) -> Trace:
    """For the `later` nodes, the gaps and flips of a run whose rows were kept in step."""
    own = trace.decisions
    # Between rows that are out of step, the gap is no measure of noise.
    near_flips = [flip for flip in own.near_flips if flip.node not in later]
    if aligned is None:
        return dataclasses.replace(trace, decisions=dataclasses.replace(own, near_flips=near_flips))
    forced = aligned.decisions
    decisions = dataclasses.replace(
        own,
        flips=[flip for flip in own.flips if flip.node not in later] + [f for f in forced.flips if f.node in later],
        near_flips=near_flips + [flip for flip in forced.near_flips if flip.node in later],
        selections=[s for s in own.selections if s.name not in later]
        + [s for s in forced.selections if s.name in later],
        small_steps={name: each for name, each in own.small_steps.items() if name not in later},
    )
    # Where the forced run does not show a tensor, no gap is better than one between rows that are out of step.
    gaps = {name: gap for name, gap in trace.gaps.items() if name not in later or not gap.differing}
    gaps |= {name: gap for name, gap in aligned.gaps.items() if name in later}
    overflows = {name: role for name, role in trace.overflows.items() if name in gaps}
    return dataclasses.replace(trace, decisions=decisions, gaps=gaps, overflows=overflows)


def _all_close(flips: list[Flip], node: str) -> bool:
    return all(flip.close for flip in flips if flip.node == node)


def _example(change: Change | None, flips: list[Flip]) -> Flip:
    """A flip to stand for its node, where the one that concerns this result cannot be told from the others."""
    flip = min(flips, key=lambda flip: (flip.close, flip.tie, flip.kind == "order"))
    if change is None or flip.count == 1:
        return flip
    flip.changed_results = True
    return dataclasses.replace(flip, description=f"one of {flip.count:,} flips, such as: {flip.description}")


def _persists(change: Change, results: Changes) -> bool:
    return results.outcome is not None and results.outcome.persists(change)


def _fails(part: str, results: Changes) -> bool:
    return part in results.failing
