"""What a walk through the graph found. It sets no verdict."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxval.errors import ProviderError
from onnxval.load.model import Value
from onnxval.ops.flips import Observed
from onnxval.report import Flip, HeatMap, NodeReport, OwnError, worst_status


@dataclass
class Fault:
    """A wrong node or region. `tensors` are its outputs; `role` is the side to blame."""

    node: str
    op_type: str
    region: list[str]
    role: int
    description: str
    cause: str = "kernel"
    tensors: list[str] = field(default_factory=list)
    undefined: str | None = None


@dataclass
class Decision:
    """A node that chooses rows, with the inputs and outputs of the reference, then of the candidate."""

    name: str
    node: ir.Node
    # The top-level node that it is, or lies inside.
    outer: str
    values: tuple[Observed, Observed]


@dataclass
class Findings:
    nodes: dict[str, NodeReport] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    flips: list[Flip] = field(default_factory=list)
    near_flips: list[Flip] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    # The top-level node of each inner one.
    outer: dict[str, str] = field(default_factory=dict)
    # The reference's discrete outputs of nodes that choose rows, by the candidate's names for them.
    choices: dict[str, Value] = field(default_factory=dict)
    # For the first few nodes that rounded a number to another whole one, the reference's output.
    roundings: dict[str, Value] = field(default_factory=dict)
    # By role: the regions that are right only in TF32, the first node to make a NaN or infinity, the tapped outputs.
    tf32: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    non_finite: dict[int, str] = field(default_factory=dict)
    outputs: dict[int, dict[str, Value]] = field(default_factory=dict)
    # For each node whose output is NaN or infinite on one side only, that side's role.
    overflows: dict[str, int] = field(default_factory=dict)
    # For the last node of each of the reference's fused regions, all its nodes.
    reference_regions: dict[str, list[str]] = field(default_factory=dict)
    # Nodes whose outputs differ although all that they read is the same.
    origins: list[str] = field(default_factory=list)
    random: list[str] = field(default_factory=list)
    not_inspected: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    heat_map: HeatMap | None = None
    failure: ProviderError | None = None

    def absorb(self, inner: Findings, outer: str) -> None:
        """Add one run of a subgraph. Of a node that runs many times, the worst run is kept."""
        for name, node in inner.nodes.items():
            known = self.nodes.get(name)
            if known is None or (worst_status([known.status, node.status]) != known.status):
                self.nodes[name] = node
            self.outer[name] = outer
        for decision in inner.decisions:
            decision.outer = outer
        blamed = {(fault.node, fault.role) for fault in self.faults}
        self.faults += [fault for fault in inner.faults if (fault.node, fault.role) not in blamed]
        self.flips += inner.flips
        self.near_flips += inner.near_flips
        self.decisions += inner.decisions
        self.origins += inner.origins
        self.random += inner.random
        for own, more in zip(self.tf32, inner.tf32, strict=True):
            own += more
        self.non_finite = inner.non_finite | self.non_finite
        self.overflows = inner.overflows | self.overflows
        self.not_inspected += inner.not_inspected
        self.notes += inner.notes
        self.heat_map = self.heat_map or inner.heat_map

    def replace_faults(self, faults: list[Fault]) -> None:
        """Put in the faults as an experiment has narrowed or extended them."""
        position = {name: index for index, name in enumerate(self.nodes)}
        self.faults = sorted(faults, key=lambda fault: position.get(fault.node, len(position)))
        wrong = {name for fault in faults for name in fault.region}
        for name, node in self.nodes.items():
            if name in wrong or node.status == "fault":
                node.status = "fault" if name in wrong else "inherited"

    def adopt_alignment(self, aligned: Findings, later: set[str]) -> None:
        """For these top-level nodes, take flips and accumulated errors from a run whose rows were kept in step."""

        def is_later(name: str) -> bool:
            return self.outer.get(name, aligned.outer.get(name, name)) in later

        def merged(own: list[Flip], realigned: list[Flip]) -> list[Flip]:
            return [flip for flip in own if not is_later(flip.node)] + [
                flip for flip in realigned if is_later(flip.node)
            ]

        self.flips, self.near_flips = merged(self.flips, aligned.flips), merged(self.near_flips, aligned.near_flips)
        self.decisions = [each for each in self.decisions if each.outer not in later]
        self.decisions += [each for each in aligned.decisions if each.outer in later]
        self.outer = aligned.outer | self.outer
        flipped = {flip.node for flip in self.flips}
        for name, node in self.nodes.items():
            if is_later(name) and name in aligned.nodes:
                node.accumulated = aligned.nodes[name].accumulated
                node.added_error = aligned.nodes[name].added_error or (
                    0.0 if node.own is None else node.own.difference.relative_l2
                )
                if node.status != "fault" and (name in flipped or node.status == "flip"):
                    node.status = "flip" if name in flipped else "inherited"


def describe_wrong(own: OwnError) -> str:
    """The tensor, the count, the worst index, both values and the allowance."""
    difference = own.difference
    if difference.mismatch:
        return f"{difference.tensor}: the oracle and {own.provider} have {difference.mismatch}"
    count = f"{own.outside:,} of {difference.elements:,} elements of {difference.tensor}"
    if difference.worst_index is None or difference.actual is None or difference.expected is None:
        return f"{count} differ from the oracle's"
    allowed = f"±{own.allowance:.2g} allowed" if own.allowance > 0 else "no error allowed"
    return (
        f"{count} {'is' if own.outside == 1 else 'are'} wrong; at {difference.worst_index}, "
        f"{difference.actual:.9g} on {own.provider} should be {difference.expected:.9g} ({allowed})"
    )
