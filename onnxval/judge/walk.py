"""Walking two providers' tapped runs side by side, measuring accumulated and own error at each node."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from onnxval.errors import ProviderError
from onnxval.judge import bodies, following
from onnxval.judge.findings import Fault, Findings, describe_wrong
from onnxval.judge.lockstep import accumulated_error, lockstep
from onnxval.judge.own_error import PRODUCTS, Judgement, estimates_of, is_quantized, judge, main_node
from onnxval.judge.pairing import Pairing, pair_by_name, pair_twins
from onnxval.judge.statuses import NodeFacts, settle_statuses
from onnxval.judge.trace import REFERENCE, Step, Subject, Trace
from onnxval.judge.twins import TwinChanges, size_of
from onnxval.numerics.difference import heat_map, is_float
from onnxval.ops import Unsupported, is_random
from onnxval.report import NodeReport

# Two providers that are this many times closer to each other than to the oracle have not diverged.
_ALIKE = 100


@functools.cache
def judging_device() -> str:
    """Where the oracle and the statistics run. The first call starts CUDA, which takes a while."""
    if not torch.cuda.is_available():
        return "cpu"
    probe = torch.ones(1, 1, 2, 2, device="cuda", dtype=torch.float64)
    torch.nn.functional.conv2d(probe @ probe, probe)
    return "cuda"


@dataclass(frozen=True)
class WalkSettings:
    """`only` limits the oracle to regions with one of these nodes. `budget` is for each side's window, in bytes.

    `first_only` spares the oracle the nodes after a twin's first change, as long as that change proves a fault.
    """

    budget: int
    twins: bool = False
    only: frozenset[str] | None = None
    first_only: bool = False
    find_non_finite: bool = False
    on_step: Callable[[int, int], None] = lambda done, total: None
    device: str = field(default_factory=judging_device)


def walk(reference: Subject | None, candidate: Subject, settings: WalkSettings, prefix: str = "") -> Findings:
    """Without a reference, only own error is measured. A provider's failure ends the walk, and is in the findings."""
    found = _Walk(reference, candidate, settings, prefix).run()
    for _ in (reference, candidate):
        if found.failure is not None and found.failure.kind == "retap":
            found = _Walk(reference, candidate, settings, prefix).run()
    return found


def _count_non_finite(step: Step) -> int:
    return sum(int((~tensor.isfinite()).sum()) for tensor in step.observed.values() if is_float(tensor))


class _Walk:
    def __init__(self, reference: Subject | None, candidate: Subject, settings: WalkSettings, prefix: str):
        self._reference, self._candidate, self._settings, self._prefix = reference, candidate, settings, prefix
        self._graph = candidate.model.graph
        pair = pair_twins if settings.twins else pair_by_name
        self._pairing = pair(reference.model.graph, self._graph) if reference else Pairing()
        self._changes = TwinChanges() if settings.twins and reference else None
        self._subjects = {subject.role: subject for subject in (reference, candidate) if subject}
        self._placement: dict[int, dict[str, str]] = {}
        self._judged: set[tuple[int, int]] = set()
        # A limited walk of one side stops when it has judged these.
        self._remaining = set(settings.only) if settings.only and reference is None else None
        # With `first_only`, the name and index of the node after which the oracle was spared.
        self._first_change: tuple[str, int] | None = None
        self._facts: dict[str, NodeFacts] = {}
        self._found = Findings()

    def run(self) -> Findings:
        try:
            self._visit_all()
        except ProviderError as error:
            self._found.failure = error
        for fault in self._changes.faults(self._graph) if self._changes else ():
            self._blame(fault)
        if self._first_change and all(fault.node != self._first_change[0] for fault in self._found.faults):
            settings = dataclasses.replace(self._settings, first_only=False)
            return _Walk(self._reference, self._candidate, settings, self._prefix).run()
        settle_statuses(self._graph, self._facts, self._found, self._settings.twins)
        self._found.replace_faults(self._found.faults)
        return self._found

    def _visit_all(self) -> None:
        traces = {}
        for role, subject in self._subjects.items():
            self._placement[role] = subject.session.placement()
            traces[role] = Trace(subject, self._settings.budget, self._settings.device)
            self._found.outputs[role] = traces[role].outputs
            self._found.notes += traces[role].notes
        others = traces[REFERENCE] if self._reference else ()
        for step, other in lockstep(others, traces[self._candidate.role], self._graph, self._pairing):
            if step is not None:
                self._visit(step, other)
                self._settings.on_step(step.index + 1, len(self._graph))
            elif other is not None and self._reference and (judgement := self._judge(other, self._reference)):
                self._note_judgement(other, self._reference, judgement)
            if self._remaining == set():
                return

    def _visit(self, step: Step, other: Step | None) -> None:
        name = self._prefix + step.name
        report = NodeReport(name, step.node.op_type, self._ran_on(step, self._candidate), "identical")
        facts = self._facts[step.name] = NodeFacts(report, step.constant)
        self._found.nodes[name] = report
        sides, same_outputs = [(step, self._candidate)], False
        if other is not None and self._reference is not None:
            sides.append((other, self._reference))
            report.reference_ran_on = self._ran_on(other, self._reference)
            report.accumulated = accumulated_error(step, other, self._pairing, self._settings.twins)
            if report.accumulated and (report.accumulated.nan_mismatches or report.accumulated.inf_mismatches):
                self._found.overflows[name] = max(sides, key=lambda side: _count_non_finite(side[0]))[1].role
            all_compared = report.accumulated is not None and step.observed.keys() == other.observed.keys()
            same_outputs = all_compared and report.accumulated is not None and not report.accumulated.differing
        partner = other if step.node in self._pairing.partners else None
        if self._changes is not None and not step.constant:
            facts.narrowed = self._changes.visit(step, partner, report.accumulated) or is_quantized(step.node)
            if other is not None and self._changes.is_suspected(step.node):
                self._draw_difference(step, other)
                if self._settings.first_only:
                    self._first_change = self._first_change or (name, step.index)
        if is_random(step.node):
            self._found.random.append(name)
        for each, subject in sides if self._settings.find_non_finite else ():
            self._note_non_finite(each, subject)
        if self._comes_after_first_change(step):
            return
        # The same bits on both sides are never a fault, so they need no oracle.
        if not same_outputs and bodies.has_bodies(step.node):
            self._visit_bodies(step, partner, facts)
        elif not same_outputs:
            self._judge_sides(sides, facts)
        if partner is not None and partner.node.op_type == step.node.op_type and not step.constant:
            following.keep_choices(step, partner, self._found)
            if not any(judgement.is_wrong or judgement.is_coarse for judgement, _ in facts.judgements):
                facts.flipped = following.follow(name, step, partner, same_outputs, self._found)

    def _comes_after_first_change(self, step: Step) -> bool:
        change = self._first_change
        return change is not None and all(each.constant or each.index > change[1] for each in step.region())

    def _ran_on(self, step: Step, subject: Subject) -> str:
        return self._placement[subject.role].get(step.name, subject.behaves_as.name)

    def _judge(self, step: Step, subject: Subject) -> Judgement | None:
        only, key = self._settings.only, (subject.role, step.index)
        if not step.observed or step.node.op_type == "Constant" or only == frozenset() or key in self._judged:
            return None
        self._judged.add(key)
        if only is not None:
            region = {self._prefix + member.name for member in step.region()}
            if only.isdisjoint(region):
                return None
            if self._remaining is not None:
                self._remaining -= region
        return judge(step, subject, self._ran_on(step, subject))

    def _judge_sides(self, sides: list[tuple[Step, Subject]], facts: NodeFacts) -> None:
        report = facts.report
        judged = []
        for step, subject in sides:
            if found := self._judge(step, subject):
                judged.append((step, subject, found))
                if found.own is not None and not found.is_wrong and self._is_echo_on_one_provider(sides):
                    break
        wrong = [found.own for _, _, found in judged if found.own is not None and found.is_wrong]
        apart = size_of(report.accumulated) if report.accumulated is not None else 1.0
        if len(wrong) == 2 and all(apart * _ALIKE < size_of(own.difference) for own in wrong):
            facts.unjudged = "both providers depart from the oracle in the same way"
            self._found.notes.append(f"{report.name} ({report.op_type}): {facts.unjudged}, so neither is blamed")
            return
        for step, subject, judgement in judged:
            region = self._note_judgement(step, subject, judgement)
            if subject is self._candidate:
                report.own, report.region = judgement.own, region if len(region) > 1 else []
            else:
                report.reference_own = judgement.own
                if len(region) > 1 and not self._settings.twins:
                    self._found.reference_regions[report.name] = region
            if subject is self._candidate or not self._settings.twins:
                facts.judgements.append((judgement, subject is self._candidate))

    def _is_echo_on_one_provider(self, sides: list[tuple[Step, Subject]]) -> bool:
        """Past a twin's changed weight, both sides run one kernel on nearly the same data: one audit serves both."""
        if self._changes is None or len(sides) < 2 or sides[0][1].is_recording or sides[0][1].spec != sides[1][1].spec:
            return False
        ours, theirs = (
            [(each.node.op_type, each.node.outputs[0].dtype) for each in step.region()] for step, _ in sides
        )
        return self._changes.is_suspected(sides[0][0].node) and ours == theirs

    def _note_judgement(self, step: Step, subject: Subject, judgement: Judgement) -> list[str]:
        """Returns the names of the region's nodes."""
        own, main = judgement.own, main_node(judgement.region)
        if own is not None and own.precision == "tf32":
            products = [node for node in judgement.region if node.op_type in PRODUCTS] or [main]
            self._found.tf32[subject.role].extend(f"{self._prefix}{node.name}" for node in products)
        names = [node.name or "" for node in judgement.region]
        if own is not None and judgement.is_wrong:
            tensors = [value.name or "" for value in step.node.outputs]
            fault = Fault(main.name or "", main.op_type, names, subject.role, describe_wrong(own), tensors=tensors)
            self._blame(dataclasses.replace(fault, undefined=judgement.undefined))
            if self._found.heat_map is None:
                position = tensors.index(own.difference.tensor)
                expected = estimates_of(step)[position].held
                self._found.heat_map = heat_map(tensors[position], expected, step.observed[position])
        return [self._prefix + name for name in names]

    def _blame(self, fault: Fault) -> None:
        region = [self._prefix + name for name in fault.region]
        self._found.faults.append(dataclasses.replace(fault, node=self._prefix + fault.node, region=region))

    def _draw_difference(self, step: Step, other: Step) -> None:
        if self._found.heat_map is None and 0 in step.observed and 0 in other.observed:
            self._found.heat_map = heat_map(step.node.outputs[0].name or "", other.observed[0], step.observed[0])

    def _note_non_finite(self, step: Step, subject: Subject) -> None:
        def all_finite(tensors: list[torch.Tensor]) -> bool:
            return all(tensor.isfinite().all() for tensor in tensors if is_float(tensor))

        if subject.role in self._found.non_finite or step.constant or all_finite(list(step.observed.values())):
            return
        region = step.region()
        if all_finite([slot.value for member in region for slot in member.slots.values()]):
            maker = main_node([member.node for member in region if not member.constant])
            self._found.non_finite[subject.role] = f"{self._prefix}{maker.name}"

    def _visit_bodies(self, step: Step, other: Step | None, facts: NodeFacts) -> None:
        name = facts.report.name
        only = self._settings.only
        if only and not any(node.startswith(f"{name}/") for node in only):
            return
        settings = dataclasses.replace(self._settings, on_step=lambda done, total: None)
        with ExitStack() as sessions:
            try:
                ours = bodies.unroll(step, self._candidate, sessions)
                theirs = bodies.unroll(other, self._reference, sessions) if other and self._reference else None
            except (ProviderError, Unsupported) as error:
                facts.unjudged = f"its subgraphs could not be run on their own: {error}"
                self._found.not_inspected.append(f"{name}: {facts.unjudged}")
                return
            for reference, candidate in bodies.paired_runs(theirs, ours):
                inner = walk(reference, candidate, settings, f"{name}/")
                self._found.absorb(inner, name)
                facts.inner.update(node.status for node in inner.nodes.values())
                if inner.failure is not None:
                    self._found.not_inspected.append(f"{name}: the rest of its subgraph, after {inner.failure}")
        if ours.abandoned or (theirs is not None and theirs.abandoned):
            facts.unjudged = f"iterations from {len(ours.runs)} on, since it carries too much data"
            self._found.not_inspected.append(f"{name}: {facts.unjudged}")
            return
        if len(ours.runs) < ours.total:
            self._found.not_inspected.append(f"{name}: iterations {len(ours.runs)} to {ours.total - 1}")
        facts.judged = ours.reproduced and (theirs is None or theirs.reproduced)
        if not facts.judged:
            facts.unjudged = "its subgraphs, run on their own, did not give the same bits"
            self._found.not_inspected.append(f"{name}: {facts.unjudged}")
