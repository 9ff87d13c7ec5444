"""Whether the parts that a twin has rewritten still compute what the reference's graph does.

The twin's tensors are audited against the reference's graph, just as an optimizer's fused regions are.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

from onnxval.audit.findings import Finding, Region, Scope, Unknown, Wrong
from onnxval.audit.own_error import region_of
from onnxval.audit.side import audit
from onnxval.load.model import Value, reads
from onnxval.numerics.difference import measure
from onnxval.pairing.changed_nodes import REEXPORT
from onnxval.pairing.changes import COLLAPSE
from onnxval.pairing.conversion import is_narrow
from onnxval.pairing.graphs import Pairing, constant_values
from onnxval.pairing.trace import Trace, lasting_gaps
from onnxval.runtimes import Arrays, Run, Session, Side, Tap
from onnxval.runtimes.session import as_array


class _Renamed(Session):
    """A twin's run, seen as a run of the reference's graph. `names` has the reference's name for each tensor shown."""

    def __init__(self, twin: Run, names: Mapping[str, str]):
        self._twin, self._names = twin, names

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        tap, names = self._twin.session.tap_only(self._twin.inputs, budget, self._names), self._names
        return Tap(frozenset(names[name] for name in tap.names), ((names[name], value) for name, value in tap.tensors))


def lost_outputs(reference: Run, kept: set[str]) -> list[Finding]:
    """`kept` has the reference's names for the twin's outputs."""
    lost = (value for value in reference.model.graph.outputs if value.name not in kept)
    return [
        Wrong(_maker(each), f"the second model lacks the output {each.name}", cause="model", confirmed=True)
        for each in lost
    ]


def _maker(value: ir.Value) -> Region:
    """An output that is a weight or an input stands for itself."""
    name, node = value.name or "", value.producer()
    return Region((name,), name, "", (name,)) if node is None else region_of([node])


def judge_rewrites(runs: tuple[Run, Run], pairing: Pairing, trace: Trace, scope: Scope) -> list[Finding]:
    """In reduced precision, a wrong rewrite cannot be told from rounding, and the gate alone speaks."""
    reference, twin = runs
    rewritten = _rewritten(reference.model.graph, twin.model.graph, pairing)
    if not rewritten or any(is_narrow(run.model.graph) for run in runs):
        return []
    lasting = lasting_gaps(trace, twin)
    shown = _same_tensors(twin.model.graph, pairing, trace, lasting)
    stand_ins = _stand_ins_for_inputs(runs, pairing, scope.budget)
    seen_as_reference = Run(
        Side(reference.model, twin.runtime),
        twin.provider,
        _Renamed(twin, {value.name or "": name for name, value in shown.items()}),
        {**reference.inputs, **{pairing.tensors[value.name or ""]: array for value, array in stand_ins.items()}},
    )
    known = constant_values(twin.model.graph) | set(shown.values()) | set(stand_ins)
    agreeing = {name for name in pairing.partners if name in trace.gaps and trace.gaps[name].size <= REEXPORT}
    known |= {value for node in twin.model.graph if node.name in agreeing for value in node.outputs}
    findings: list[Finding] = []
    audited = audit(seen_as_reference, scope.limited_to(rewritten))
    for found in audited.findings:
        last = next((shown[name].producer() for name in found.region.tensors if name in shown), None)
        if last is None or lasting[last.name or ""] <= REEXPORT:
            continue
        region, theirs = region_of(_region(twin.model.graph, last, known)), ", ".join(found.region.nodes)
        # Where the tensor that a decision reads could not be paired, the region runs on past a close call.
        flips = [flip for flip in trace.decisions.flips if flip.node in region.nodes[1:]]
        if flips and all(flip.close for flip in flips):
            continue
        if isinstance(found, Unknown):
            reason = f"it stands for the reference's {theirs}, and could not be held against that: {found.reason}"
            findings.append(Unknown(region, reason, found.failed))
        elif isinstance(found, Wrong) and found.own is not None and not _is_rounding(found, trace, last):
            text = f"the second model does not compute what the first's {theirs} would: {found.description}"
            findings.append(dataclasses.replace(found, region=region, description=text, cause="model", confirmed=True))
    trace.failure = trace.failure or audited.failure
    return findings


def _is_rounding(found: Wrong, trace: Trace, last: ir.Node) -> bool:
    """Whether it is only as far off as another order of operations would be, in every slice too."""
    assert found.own is not None
    gap = trace.gaps.get(last.name or "")
    is_hidden = gap is not None and gap.slice_error > max(REEXPORT, COLLAPSE * gap.relative_l2)
    return found.own.difference.size <= REEXPORT and not is_hidden


def _rewritten(reference: ir.Graph, twin: ir.Graph, pairing: Pairing) -> set[str]:
    """The reference's nodes that no node of the twin mirrors, or whose result the twin first passes through others."""
    mirrored, constants = {pairing.counterparts[name] for name in pairing.partners}, constant_values(reference)
    nodes = {node.name or "" for node in reference if node.name not in mirrored and node.outputs[0] not in constants}
    added = {pairing.counterparts[name] for name in pairing.counterparts.keys() - pairing.partners}
    nodes |= {node.name or "" for node in reference if node.name in added and node.outputs[0] not in constants}
    makers = {value.name: maker.name or "" for value in reference.outputs if (maker := value.producer())}
    for value in twin.outputs:
        ours, theirs = getattr(value.producer(), "name", None), makers.get(pairing.tensors.get(value.name or ""))
        if ours and theirs and (ours not in pairing.partners or pairing.counterparts[ours] != theirs):
            nodes.add(theirs)
    return nodes


def _same_tensors(twin: ir.Graph, pairing: Pairing, trace: Trace, lasting: Mapping[str, float]) -> dict[str, ir.Value]:
    """The twin's tensors, by the reference's names. One whose gap collapses later only shares a name."""
    paired = [value for node in twin for value in node.outputs if value.name in pairing.tensors]
    same = {}
    for value in sorted(paired, key=ir.Value.is_graph_output):
        maker = getattr(value.producer(), "name", "")
        gap = trace.gaps.get(maker)
        if value.is_graph_output() or (gap and gap.size <= max(COLLAPSE * lasting[maker], REEXPORT)):
            same[pairing.tensors[value.name or ""]] = value
    return same


def _stand_ins_for_inputs(runs: tuple[Run, Run], pairing: Pairing, budget: int) -> dict[ir.Value, Value]:
    """What the twin computes and reads in place of one of the reference's inputs, where only rounding parts them."""
    reference, twin = runs
    made = {
        v.name or "": v
        for node in twin.model.graph
        for v in node.outputs
        if pairing.tensors.get(v.name or "") in reference.inputs
    }
    tensors = twin.session.tap_only(twin.inputs, budget, made).tensors if made else ()
    return {
        made[name]: as_array(value)
        for name, value in tensors
        if measure(name, reference.inputs[pairing.tensors[name]], value).size <= REEXPORT
    }


def _region(graph: ir.Graph, last: ir.Node, known: set[ir.Value]) -> list[ir.Node]:
    members = {last}
    for node in reversed(graph):
        if node in members:
            members.update(maker for value in reads(node) if value not in known and (maker := value.producer()))
    return [node for node in graph if node in members]
