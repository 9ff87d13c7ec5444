"""Whether the parts that a twin has rewritten still compute what the reference's graph does.

The twin's tensors are judged against the reference's graph, just as an optimizer's fused regions are.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

from onnxval.explain.trial import Trial
from onnxval.judge.findings import Fault, Findings
from onnxval.judge.gate import Results
from onnxval.judge.own_error import is_quantized, main_node
from onnxval.judge.pairing import Pairing, constant_values, pair_twins
from onnxval.judge.twins import COLLAPSE, REEXPORT, size_of
from onnxval.load.model import reads
from onnxval.ops.oracle import HALF_TYPES
from onnxval.providers import Session, Tap
from onnxval.providers.base import Arrays


class _Renamed(Session):
    """A twin's run, seen as a run of the reference's graph. `names` has the reference's name for each tensor shown."""

    def __init__(self, twin: Session, inputs: Arrays, names: Mapping[str, str]):
        self._twin, self._inputs, self._names = twin, inputs, names

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        tap, names = self._twin.tap(self._inputs, budget), self._names
        tensors = ((names[name], value) for name, value in tap.tensors if name in names)
        return Tap(frozenset(names[name] for name in tap.names if name in names), tensors)

    def placement(self) -> dict[str, str]:
        return {}


def wrong_rewrites(trial: Trial, findings: Findings, results: Results) -> list[Fault]:
    """In reduced precision, a wrong rewrite cannot be told from rounding, and the gate alone speaks."""
    reference, twin = trial.reference, trial.candidate
    graphs = reference.model.graph, twin.model.graph
    if all(size_of(each) <= REEXPORT for each in results.differences) or any(map(_is_narrow, graphs)):
        return []
    pairing = pair_twins(*graphs)
    rewritten = _rewritten(reference.model.graph, pairing)
    if not rewritten:
        return []
    trial.announce("judging what the twin has rewritten")
    lasting = lasting_errors(twin.model.graph, findings)
    shown = _same_tensors(pairing, findings, lasting)
    session = _Renamed(twin.session, twin.inputs, {value.name or "": name for name, value in shown.items()})
    audit = trial.audit(
        dataclasses.replace(twin, model=reference.model, session=session, inputs=reference.inputs), rewritten
    )
    known = constant_values(twin.model.graph) | set(shown.values())
    faults = []
    for fault in audit.faults:
        own = audit.nodes[fault.region[-1]].own
        last = next((shown[name].producer() for name in fault.tensors if name in shown), None)
        if own is None or last is None or min(size_of(own.difference), lasting[last.name or ""]) <= REEXPORT:
            continue
        region = _region(twin.model.graph, last, known)
        main, tensors = main_node(region), [value.name or "" for value in last.outputs]
        text = f"the twin does not compute what the reference's {', '.join(fault.region)} would: {fault.description}"
        names = [node.name or "" for node in region]
        faults.append(Fault(main.name or "", main.op_type, names, twin.role, text, "model", tensors))
    return faults


def lasting_errors(graph: ir.Graph, findings: Findings) -> dict[str, float]:
    """For each node, the error that holds all along some path from it to an output."""
    lasting: dict[str, float] = {}
    readers: dict[ir.Value, list[str]] = {}
    for node in reversed(graph):
        after = [lasting[name] for value in node.outputs for name in readers.get(value, ())]
        error = float("inf") if any(value.is_graph_output() for value in node.outputs) else max(after, default=0.0)
        report = findings.nodes.get(node.name or "")
        lasting[node.name or ""] = min(error, size_of(report.accumulated)) if report and report.accumulated else error
        for value in reads(node):
            readers.setdefault(value, []).append(node.name or "")
    return lasting


def _is_narrow(graph: ir.Graph) -> bool:
    return any(
        is_quantized(node)
        or (node.op_type == "Cast" and node.attributes.get_int("to") in HALF_TYPES)
        or any(value is not None and value.dtype in HALF_TYPES for value in node.inputs)
        for node in graph.all_nodes()
    )


def _rewritten(reference: ir.Graph, pairing: Pairing) -> set[str]:
    """The reference's nodes that no node of the twin mirrors."""
    mirrored, constants = set(pairing.partners.values()), constant_values(reference)
    nodes = {node for node in reference if node not in mirrored and node.outputs[0] not in constants}
    for ours, theirs in pairing.tensors.items():
        maker, their_maker = ours.producer(), theirs.producer()
        if maker and their_maker and ours.is_graph_output() and pairing.partners.get(maker) is not their_maker:
            nodes.add(their_maker)
    return {node.name or "" for node in nodes}


def _same_tensors(pairing: Pairing, findings: Findings, lasting: Mapping[str, float]) -> dict[str, ir.Value]:
    """The twin's tensors, by the reference's names. One whose error collapses later only shares a name."""
    same = {}
    for ours, theirs in sorted(pairing.tensors.items(), key=lambda pair: pair[0].is_graph_output()):
        maker = ours.producer()
        if maker is None or theirs.producer() is None:
            continue
        found = findings.nodes[maker.name or ""].accumulated
        if ours.is_graph_output() or (found and size_of(found) <= max(COLLAPSE * lasting[maker.name or ""], REEXPORT)):
            same[theirs.name or ""] = ours
    return same


def _region(graph: ir.Graph, last: ir.Node, known: set[ir.Value]) -> list[ir.Node]:
    members = {last}
    for node in reversed(graph):
        if node in members:
            members.update(maker for value in reads(node) if value not in known and (maker := value.producer()))
    return [node for node in graph if node in members]
