"""Each node's status, from what the walk measured at it and around it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxval.judge.findings import Findings
from onnxval.judge.own_error import Judgement
from onnxval.load.lineage import producers
from onnxval.report import NodeReport, Status


@dataclass
class NodeFacts:
    report: NodeReport
    constant: bool
    # The regions that end at this node, and whether each is the candidate's.
    judgements: list[tuple[Judgement, bool]] = field(default_factory=list)
    judged: bool = False
    unjudged: str | None = None
    flipped: bool = False
    # In a twin: it is quantized, or its weights were cast.
    narrowed: bool = False
    inner: set[Status] = field(default_factory=set)


def settle_statuses(graph: ir.Graph, facts: dict[str, NodeFacts], found: Findings, twins: bool) -> None:
    reduced = _spread_judgements(facts)
    nodes = [(node, facts[node.name]) for node in graph if node.name in facts]
    differs = _differing(nodes)
    wrong = {name for fault in found.faults for name in fault.region}
    tf32 = {*found.tf32[0], *found.tf32[1]}
    off: set[ir.Node] = set()
    errors: dict[ir.Node, float] = {}
    for node, fact in nodes:
        report = fact.report
        sources = producers(node)
        inherits = any(source in off for source in sources)
        if report.name in wrong:
            report.status = "fault"
        elif fact.flipped:
            report.status = "flip"
        elif differs[node] is False and report.name not in tf32:
            report.status = "identical"
        elif report.name in tf32 or node.name in reduced or fact.narrowed:
            report.status = "precision"
        elif fact.unjudged or not (fact.judged or fact.constant):
            report.status = "unjudged"
            report.note = fact.unjudged or "its output was not exposed, or nothing uses it"
        else:
            inherits = inherits or bool({"precision", "flip", "fault"} & fact.inner)
            report.status = "inherited" if inherits else "rounding"
        is_source = report.status in ("fault", "flip", "precision") or report.name in found.random
        if is_source or (inherits and report.status != "identical"):
            off.add(node)
        arriving = max((errors.get(source, 0.0) for source in sources), default=0.0)
        errors[node] = arriving if report.accumulated is None else report.accumulated.relative_l2
        report.added_error = _added_error(report, arriving, twins)
        if report.accumulated and report.accumulated.differing and not any(differs.get(source) for source in sources):
            found.origins.append(report.name)


def _spread_judgements(facts: dict[str, NodeFacts]) -> set[str]:
    """A region's judgement is that of all its nodes. Returns the nodes that needed low precision."""
    reduced: set[str] = set()
    for fact in facts.values():
        for judgement, is_candidates in fact.judgements:
            members = [node.name or "" for node in judgement.region]
            for member in (facts[name] for name in members if name in facts):
                if judgement.own is None:
                    member.unjudged = member.unjudged or judgement.note if is_candidates else member.unjudged
                elif is_candidates:
                    member.judged = True
                    member.report.region = member.report.region or fact.report.region
            if judgement.own is not None and judgement.own.precision == "low-precision":
                reduced.update(members)
    return reduced


def _differing(nodes: list[tuple[ir.Node, NodeFacts]]) -> dict[ir.Node, bool | None]:
    """Whether each node's output differs. One not compared goes by its consumers; None if they cannot tell."""
    differs: dict[ir.Node, bool | None] = {}
    for node, fact in reversed(nodes):
        if fact.report.accumulated is not None:
            differs[node] = fact.report.accumulated.differing > 0
        elif fact.constant:
            differs[node] = False
        else:
            after = [differs.get(use) for value in node.outputs for use in value.consumers()]
            differs[node] = None if not after or None in after else any(after)
    return differs


def _added_error(report: NodeReport, arriving: float, twins: bool) -> float:
    if twins and report.accumulated is not None:
        # Independent errors add in quadrature.
        return math.sqrt(max(report.accumulated.relative_l2**2 - arriving**2, 0.0))
    return max((own.difference.relative_l2 for own in (report.own, report.reference_own) if own), default=0.0)
