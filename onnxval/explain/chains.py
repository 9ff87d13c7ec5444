"""From a changed result back to the decision that changed it, and to the nodes whose error tipped that decision."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

from onnxval.detections import locate
from onnxval.errors import ProviderError
from onnxval.explain.forcing import forced, forced_outputs
from onnxval.explain.trial import Trial
from onnxval.judge.findings import Findings
from onnxval.judge.gate import Results
from onnxval.judge.trace import CANDIDATE
from onnxval.judge.twins import size_of
from onnxval.load.lineage import ancestors, descendants
from onnxval.load.model import Value
from onnxval.ops.flips import selects_rows
from onnxval.report import Change, Flip

_MOST_SOURCES = 3
# A rounding or boundary flip is the cause only if the error grows at least this much across it.
_JUMP = 2.0


@dataclass
class Decider:
    flip: Flip
    confirmed: bool


def largest_contributors(findings: Findings, among: set[str] | None, count: int) -> list[str]:
    skipped = {*findings.outer.values()}
    nodes = [
        node
        for name, node in findings.nodes.items()
        if node.added_error
        and node.status != "flip"
        and name not in skipped
        and (among is None or findings.outer.get(name, name) in among)
    ]
    return [node.name for node in sorted(nodes, key=lambda node: -node.added_error)[:count]]


class Chains:
    """Creating this realigns the findings: past a flip, their flips and accumulated errors become row for row."""

    def __init__(self, trial: Trial, findings: Findings, experiment: bool):
        self._trial, self._findings = trial, findings
        self._experiment = experiment and not trial.candidate.is_recording
        self._graph = trial.candidate.model.graph
        self._nodes = {node.name or "": node for node in self._graph}
        self._position = {name: index for index, name in enumerate(self._nodes)}
        # The tensors to force, each with the position of its node.
        self._forcible: dict[str, int] = {}
        self._aligned: Results | None = None
        self._forced_runs: dict[frozenset[str], Results] = {}
        if self._experiment and findings.decisions:
            try:
                self._realign()
            except ProviderError as error:
                findings.notes.append(f"rows could not be realigned after the first flip: {error}")
        if findings.decisions and self._aligned is None:
            # Between rows that are out of step, the difference is no measure of noise.
            later = descendants(self._graph, {decision.outer for decision in findings.decisions})
            findings.near_flips = [flip for flip in findings.near_flips if self._outer(flip.node) not in later]

    def explain(self, results: Results) -> Decider | None:
        """Give each changed detection its chain. Returns the first decision that changed anything."""
        deciders = []
        outcome = results.outcome
        for change in outcome.report.changes if outcome else ():
            assert outcome is not None and self._trial.gate.reader is not None
            upstream = self._feeding(self._trial.gate.reader.outputs or list(self._trial.renames.values()))
            persists = functools.partial(_persists, change)
            decider = self._decider(persists, upstream, change)
            if decider is not None and (decider.confirmed or change.decision is None):
                outcome.attach(change, decider.flip)
            elif change.decision is not None:
                decider = Decider(change.decision, confirmed=True)
            if decider is not None:
                change.confirmed = decider.confirmed
                deciders.append(decider)
            change.sources = largest_contributors(self._findings, self.before(decider) or upstream, _MOST_SOURCES)
        for name in results.failing:
            upstream = self._feeding([name.partition(" (")[0]])
            deciders += filter(None, [self._decider(functools.partial(_fails, name), upstream, None)])
        for decider in deciders:
            decider.flip.changed_results = True
        return min(deciders, key=lambda decider: self._position_of(decider.flip.node), default=None)

    def before(self, decider: Decider | None) -> set[str]:
        return ancestors([self._nodes.get(self._outer(decider.flip.node))]) if decider else set()

    def _outer(self, name: str) -> str:
        return self._findings.outer.get(name, name)

    def _position_of(self, name: str) -> int:
        return self._position.get(self._outer(name), len(self._position))

    def _feeding(self, outputs: list[str]) -> set[str]:
        renames = self._trial.renames
        values = [value for value in self._graph.outputs if renames.get(value.name or "") in outputs]
        return ancestors(value.producer() for value in values or self._graph.outputs)

    def _realign(self) -> None:
        findings, trial = self._findings, self._trial
        flipped = {decision.outer for decision in findings.decisions}
        later = descendants(self._graph, flipped)
        self._forcible = {
            value.name or "": self._position[name]
            for name in flipped | later
            for value in self._nodes[name].outputs
            if value.name in findings.choices
        }
        if not self._forcible:
            return
        trial.announce("realigning rows after a flip")
        with forced(trial.candidate, {name: findings.choices[name] for name in self._forcible}) as subject:
            outputs = forced_outputs(subject, trial.candidate.model)
            aligned = trial.walk(subject, only=frozenset()) if later else None
        self._aligned = trial.results({CANDIDATE: outputs})
        if aligned is not None and aligned.failure is None:
            findings.adopt_alignment(aligned, later)

    def _forced_through(self, position: int) -> Results:
        """The results when every decision up to this node is the reference's, and later ones are free."""
        choices = {name: self._findings.choices[name] for name, at in self._forcible.items() if at <= position}
        return self._results_forcing(choices)

    def _results_forcing(self, choices: dict[str, Value]) -> Results:
        names, trial = frozenset(choices), self._trial
        if names not in self._forced_runs:
            trial.announce("finding the deciding node")
            with forced(trial.candidate, choices) as subject:
                self._forced_runs[names] = trial.results({CANDIDATE: forced_outputs(subject, trial.candidate.model)})
        return self._forced_runs[names]

    def _decider(
        self, persists: Callable[[Results], bool], upstream: set[str], change: Change | None
    ) -> Decider | None:
        flips = [flip for flip in self._findings.flips if self._outer(flip.node) in upstream]
        choosing = {decision.name for decision in self._findings.decisions}
        selections = [flip for flip in flips if flip.node in choosing]
        if self._aligned is not None and selections and not persists(self._aligned):
            positions = sorted({self._position_of(flip.node) for flip in selections})
            low, high = 0, len(positions) - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if persists(self._forced_through(positions[middle])) else (low, middle)
            here = [flip for flip in selections if self._position_of(flip.node) == positions[low]]
            return Decider(self._locate(change, here) or self._example(change, here), confirmed=True)
        # What forcing has cleared stays cleared. Without that experiment, the last choice is the likeliest.
        forcible = set(self._forcible.values()) if self._aligned is not None else set()
        if untested := [flip for flip in selections if self._position_of(flip.node) not in forcible]:
            last = [flip for flip in untested if flip.node == untested[-1].node]
            return Decider(self._locate(change, untested) or self._example(change, last), confirmed=False)
        jumps = [flip for flip in flips if flip.node not in choosing and self._jumps(flip.node)]
        if self._experiment and any(flip.node in self._findings.roundings for flip in jumps):
            with contextlib.suppress(ProviderError):
                for flip in (flip for flip in flips if flip.node in self._findings.roundings):
                    if not persists(self._rounded_through(flip.node)):
                        return Decider(flip, confirmed=True)
                jumps = [flip for flip in jumps if flip.node not in self._findings.roundings]
        return Decider(jumps[0], confirmed=False) if jumps else None

    def _rounded_through(self, last: str) -> Results:
        """The results when every choice of rows, and every rounding up to this node, is the reference's."""
        choices = {name: self._findings.choices[name] for name in self._forcible}
        for name, value in self._findings.roundings.items():
            if self._position[name] <= self._position[last]:
                choices[self._nodes[name].outputs[0].name or ""] = value
        return self._results_forcing(choices)

    def _locate(self, change: Change | None, flips: list[Flip]) -> Flip | None:
        names = {flip.node for flip in flips}
        for decision in reversed(self._findings.decisions):
            if change and decision.name in names and (flip := locate(change, decision.node, *decision.values)):
                flip.node = decision.name
                same = (
                    known
                    for known in flips
                    if (known.node, known.kind, known.element) == (flip.node, flip.kind, flip.element)
                )
                if (known := next(same, None)) is None:
                    self._findings.flips.append(flip)
                return known or flip
        return None

    def _example(self, change: Change | None, flips: list[Flip]) -> Flip:
        """A flip to stand for its node, where the one that concerns this detection cannot be told from the others."""
        flip = min(flips, key=lambda flip: (flip.tie, flip.kind == "order"))
        if change is None or flip.count == 1:
            return flip
        flip.changed_results = True
        return dataclasses.replace(flip, description=f"one of {flip.count:,} flips, such as: {flip.description}")

    def _jumps(self, name: str) -> bool:
        """Whether the node's output is much further apart than anything before it."""
        nodes, node = self._findings.nodes, self._nodes.get(name)
        after = nodes[name].accumulated
        if node is None or after is None:
            return True
        if self._trial.settings.twins and not selects_rows(node) and "Quantize" in node.op_type:
            return False
        earlier = (nodes[other].accumulated for other in ancestors([node]) - {name} if other in nodes)
        return size_of(after) > _JUMP * max((size_of(each) for each in earlier if each), default=0.0)


def _persists(change: Change, results: Results) -> bool:
    return results.outcome is not None and results.outcome.persists(change)


def _fails(name: str, results: Results) -> bool:
    return name in results.failing
