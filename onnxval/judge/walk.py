"""Walking two providers' tapped runs side by side, measuring accumulated and own error at each node."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import onnx_ir as ir
import torch

from onnxval import decisions
from onnxval.errors import ProviderError
from onnxval.interpreter.tensors import to_numpy
from onnxval.judge import bodies, oracle
from onnxval.judge.difference import heat_map, is_float, measure
from onnxval.judge.findings import Decision, Fault, Findings, describe_wrong
from onnxval.judge.own_error import Judgement, estimates_of, is_quantized, judge, output_values, slot_value
from onnxval.judge.pairing import Pairing, pair_by_name, pair_twins
from onnxval.judge.statuses import NodeFacts, settle_statuses
from onnxval.judge.trace import REFERENCE, Step, Subject, Trace
from onnxval.judge.twins import TwinChanges, dequantized, size_of
from onnxval.report import Difference, NodeReport

# Two tensors that share only a name are taken for the same one if they point the same way.
_SAME_TENSOR_COSINE = 0.9
# Two providers that are this many times closer to each other than to the oracle have not diverged.
_ALIKE = 100


@dataclass(frozen=True)
class WalkSettings:
    """`only` limits the oracle to regions with one of these nodes. `budget` is for each side's window, in bytes."""

    budget: int
    twins: bool = False
    only: frozenset[str] | None = None
    find_non_finite: bool = False
    on_step: Callable[[int, int], None] = lambda done, total: None
    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")


def walk(reference: Subject | None, candidate: Subject, settings: WalkSettings, prefix: str = "") -> Findings:
    """Without a reference, only own error is measured. A provider's failure ends the walk, and is in the findings."""
    return _Walk(reference, candidate, settings, prefix).run()


class _Walk:
    def __init__(self, reference: Subject | None, candidate: Subject, settings: WalkSettings, prefix: str):
        self._reference, self._candidate, self._settings, self._prefix = reference, candidate, settings, prefix
        self._graph = candidate.model.graph
        pair = pair_twins if settings.twins else pair_by_name
        self._pairing = pair(reference.model.graph, self._graph) if reference else Pairing()
        self._changes = TwinChanges() if settings.twins and reference else None
        self._subjects = {subject.role: subject for subject in (reference, candidate) if subject}
        self._placement = {role: subject.session.placement() for role, subject in self._subjects.items()}
        self._facts: dict[str, NodeFacts] = {}
        self._found = Findings()

    def run(self) -> Findings:
        try:
            self._visit_all()
        except ProviderError as error:
            self._found.failure = error
        if self._changes is not None:
            for fault in self._changes.faults(self._graph):
                self._blame(fault)
        for role, subject in self._subjects.items():
            self._placement[role] = subject.session.placement() if not self._found.failure else self._placement[role]
        settle_statuses(self._graph, self._facts, self._found, self._prefix, self._settings.twins)
        position = {name: index for index, name in enumerate(self._found.nodes)}
        self._found.faults.sort(key=lambda fault: position.get(fault.node, len(position)))
        return self._found

    def _visit_all(self) -> None:
        traces = {
            role: Trace(subject, self._settings.budget, self._settings.device)
            for role, subject in self._subjects.items()
        }
        for role, trace in traces.items():
            self._found.outputs[role] = trace.outputs
            self._found.notes += trace.notes
        counterparts = {node: self._pairing.counterpart(node) for node in self._graph}
        wanted = Counter(counterparts.values())
        others = iter(traces[REFERENCE] if self._reference else ())
        # The reference's steps that the candidate has yet to reach, and those that have been judged.
        waiting: dict[ir.Node, Step] = {}
        judged: set[ir.Node] = set()
        last = self._last_wanted()
        for step in traces[self._candidate.role]:
            counterpart, other = counterparts[step.node], None
            while counterpart is not None and counterpart not in waiting:
                other = next(others)
                if wanted[other.node]:
                    waiting[other.node] = other
                else:
                    self._visit_unpaired(other)
            other = waiting[counterpart] if counterpart is not None else None
            self._visit(step, other, judge_other=counterpart not in judged)
            if counterpart is not None:
                judged.add(counterpart)
                wanted[counterpart] -= 1
                if not wanted[counterpart]:
                    del waiting[counterpart]
            self._settings.on_step(step.index + 1, len(self._graph))
            if step.observed and last is not None and last <= self._covered:
                return
        for other in others:
            self._visit_unpaired(other)

    def _last_wanted(self) -> set[str] | None:
        """The nodes after which a limited walk can stop; None if it must reach the end."""
        self._covered: set[str] = set()
        only = self._settings.only
        names = {self._prefix + (node.name or "") for node in self._graph}
        return set(only) if only and only <= names and self._reference is None else None

    def _visit_unpaired(self, step: Step) -> None:
        assert self._reference is not None
        judgement = self._judge(step, self._reference)
        if judgement is not None:
            self._note_judgement(step, self._reference, judgement)

    def _visit(self, step: Step, other: Step | None, judge_other: bool) -> None:
        name = self._prefix + step.name
        accumulated = self._accumulated(step, other)
        report = NodeReport(
            name, step.node.op_type, self._ran_on(step, self._candidate), "identical", accumulated=accumulated
        )
        facts = self._facts[step.name] = NodeFacts(report, step.constant)
        self._found.nodes[name] = report
        sides = [(step, self._candidate)]
        if other is not None and self._reference is not None:
            report.reference_ran_on = self._ran_on(other, self._reference)
            sides += [(other, self._reference)] * judge_other
        partner = other if step.node in self._pairing.partners else None
        if self._changes is not None and not step.constant:
            facts.narrowed = self._changes.visit(step, partner, accumulated) or is_quantized(step.node)
        if oracle.is_random(step.node):
            self._found.random.append(name)
        if self._settings.find_non_finite:
            for each, subject in sides:
                self._note_non_finite(each, subject)
        # The same bits on both sides are never a fault, so they need no oracle.
        settled = accumulated is not None and not accumulated.differing and self._all_compared(step, other)
        if not settled and bodies.has_bodies(step.node):
            self._visit_bodies(step, partner, facts)
        elif not settled:
            self._judge_sides(sides, facts)
        if partner is not None and partner.node.op_type == step.node.op_type and not step.constant:
            self._follow_decision(step, partner, facts, settled)
        if other is not None and (report.own or report.reference_own or accumulated) and self._found.faults:
            self._draw_fault(step, other)

    def _all_compared(self, step: Step, other: Step | None) -> bool:
        return other is not None and step.observed.keys() == other.observed.keys()

    def _ran_on(self, step: Step, subject: Subject) -> str:
        return self._placement[subject.role].get(step.name, subject.behaves_as.name)

    def _accumulated(self, step: Step, other: Step | None) -> Difference | None:
        differences = []
        for position, actual in step.observed.items():
            value = step.node.outputs[position]
            paired = self._pairing.tensors.get(value)
            if (
                other is None
                or paired is None
                or paired.producer() is not other.node
                or paired.index() not in other.observed
            ):
                continue
            expected = other.observed[paired.index() or 0]
            if self._settings.twins and is_float(expected) and not is_float(actual):
                actual = dequantized(step, actual) if position == 0 else None
            if actual is None and expected is not None:
                continue
            difference = measure(value.name or "", expected, actual)
            alike = not difference.mismatch and (difference.cosine > _SAME_TENSOR_COSINE or not is_float(expected))
            if step.node in self._pairing.partners or value.is_graph_output() or alike:
                differences.append(difference)
        return max(differences, key=lambda each: (size_of(each), each.differing), default=None)

    def _judge(self, step: Step, subject: Subject) -> Judgement | None:
        only = self._settings.only
        if not step.observed or step.node.op_type == "Constant" or (only is not None and not only):
            return None
        if only is not None:
            region = {self._prefix + member.name for member in step.region()}
            self._covered |= region
            if only.isdisjoint(region):
                return None
        return judge(step, subject, self._ran_on(step, subject))

    def _judge_sides(self, sides: list[tuple[Step, Subject]], facts: NodeFacts) -> None:
        report = facts.report
        judged = [(step, subject, found) for step, subject in sides if (found := self._judge(step, subject))]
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
            facts.judged = facts.judged or (subject is self._candidate and judgement.own is not None)
            if subject is self._candidate or not self._settings.twins:
                facts.regions.append(
                    ([node.name or "" for node in judgement.region], judgement, subject is self._candidate)
                )
        if self._found.heat_map is None and len(wrong) == 1:
            step = next(step for step, _, found in judged if found.is_wrong)
            position = next(iter(step.observed))
            self._found.heat_map = heat_map(
                wrong[0].difference.tensor, estimates_of(step)[position].held, step.observed[position]
            )

    def _note_judgement(self, step: Step, subject: Subject, judgement: Judgement) -> list[str]:
        region = [self._prefix + (node.name or "") for node in judgement.region]
        if judgement.own is not None and judgement.own.precision == "tf32":
            self._found.tf32[subject.role].extend(
                name for name, node in zip(region, judgement.region, strict=True) if _may_use_tf32(node, judgement)
            )
        if judgement.own is not None and judgement.is_wrong:
            main = _main_node(judgement.region)
            fault = Fault(
                main.name or "",
                main.op_type,
                [node.name or "" for node in judgement.region],
                subject.role,
                describe_wrong(judgement.own),
            )
            fault.tensors, fault.undefined = [value.name or "" for value in step.node.outputs], judgement.undefined
            self._blame(fault)
        return region

    def _blame(self, fault: Fault) -> None:
        fault.node, fault.region = self._prefix + fault.node, [self._prefix + name for name in fault.region]
        self._found.faults.append(fault)

    def _draw_fault(self, step: Step, other: Step) -> None:
        """Where no single side's own error could be drawn, the first difference after the fault stands in."""
        if self._found.heat_map is None and 0 in step.observed and 0 in other.observed:
            self._found.heat_map = heat_map(step.node.outputs[0].name or "", other.observed[0], step.observed[0])

    def _note_non_finite(self, step: Step, subject: Subject) -> None:
        if subject.role not in self._found.non_finite and not step.constant:
            tensors = [tensor for tensor in step.observed.values() if is_float(tensor)]
            read = [slot.value for member in step.region() for slot in member.slots.values() if is_float(slot.value)]
            if not all(map(_is_finite, tensors)) and all(map(_is_finite, read)):
                region = [member.node for member in step.region() if not member.constant]
                self._found.non_finite[subject.role] = self._prefix + (_main_node(region).name or "")

    def _follow_decision(self, step: Step, other: Step, facts: NodeFacts, settled: bool) -> None:
        selects = decisions.selects_rows(step.node)
        if selects or bodies.has_bodies(step.node):
            for position, value in other.observed.items():
                if isinstance(value, torch.Tensor) and not value.is_floating_point():
                    self._found.choices[step.node.outputs[position].name or ""] = to_numpy(value)
        if not decisions.is_decision(step.node) or not (step.observed or other.observed) or (settled and not selects):
            return
        if any(judgement.is_wrong for _, judgement, _ in facts.regions):
            return
        try:
            values = tuple(
                part
                for each in (other, step)
                for part in ([slot_value(slot, each.device) for slot in each.inputs], output_values(each))
            )
        except oracle.Unsupported:
            return
        name = facts.report.name
        flips = [] if settled else decisions.find_flips(step.node, *values)
        near = decisions.find_near_flips(step.node, *values) if selects else []
        self._found.flips += [dataclasses.replace(flip, node=name) for flip in flips]
        self._found.near_flips += [dataclasses.replace(flip, node=name) for flip in near]
        facts.flipped = bool(flips)
        if flips and selects:
            self._found.decisions.append(Decision(name, step.node, name, values))  # type: ignore[arg-type]

    def _visit_bodies(self, step: Step, other: Step | None, facts: NodeFacts) -> None:
        name = facts.report.name
        settings = dataclasses.replace(self._settings, on_step=lambda done, total: None)
        with ExitStack() as sessions:
            try:
                ours = bodies.unroll(step, self._candidate, sessions)
                theirs = bodies.unroll(other, self._reference, sessions) if other and self._reference else None
            except (ProviderError, oracle.Unsupported) as error:
                facts.unjudged = f"its subgraphs could not be run on their own: {error}"
                self._found.not_inspected.append(f"{name}: {facts.unjudged}")
                return
            unpaired = dict(enumerate(theirs.runs if theirs else []))
            pairs: list[tuple[Subject | None, Subject]] = []
            for index, (branch, body) in enumerate(ours.runs):
                same_branch = index in unpaired and unpaired[index][0] == branch
                pairs.append((unpaired.pop(index)[1] if same_branch else None, body))
            for reference, candidate in [*pairs, *((None, body) for _, body in unpaired.values())]:
                inner = walk(reference, candidate, settings, f"{name}/")
                self._found.absorb(inner, name)
                facts.inner += [node.status for node in inner.nodes.values()]
                if inner.failure is not None:
                    self._found.not_inspected.append(f"{name}: the rest of its subgraph, after {inner.failure}")
        if len(ours.runs) < ours.total:
            self._found.not_inspected.append(f"{name}: iterations {len(ours.runs)} to {ours.total - 1}")
        facts.judged = ours.reproduced and (theirs is None or theirs.reproduced)
        if not facts.judged:
            facts.unjudged = "its subgraphs, run on their own, did not give the same bits"
            self._found.not_inspected.append(f"{name}: {facts.unjudged}")


def _is_finite(tensor: torch.Tensor) -> bool:
    return bool(tensor.isfinite().all())


_ROUTINE = ("DequantizeLinear", "Cast", "Identity", "Shape", "Gather", "Unsqueeze", "Concat", "Reshape", "Transpose")
_TF32_OPERATORS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum")


def _main_node(region: list[ir.Node]) -> ir.Node:
    """The node by which a fused region is known: its first that does more than convert or move data."""
    return next((node for node in region if node.op_type not in _ROUTINE), region[-1])


def _may_use_tf32(node: ir.Node, judgement: Judgement) -> bool:
    return node.op_type in _TF32_OPERATORS or not any(each.op_type in _TF32_OPERATORS for each in judgement.region)
