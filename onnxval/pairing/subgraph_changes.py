"""What a twin has changed at an If, Loop or Scan: a constant that it reads, or a rewritten part of a subgraph."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack

from onnxval.audit import bodies
from onnxval.audit.findings import Finding, Scope, Unknown, Wrong
from onnxval.audit.own_error import region_of, slot_value
from onnxval.audit.steps import Step, Steps, retapping
from onnxval.errors import ProviderError
from onnxval.numerics.difference import measure
from onnxval.numerics.slices import measure_by_slice
from onnxval.ops import Unsupported
from onnxval.pairing.changed_nodes import REEXPORT, describe_weight
from onnxval.pairing.conversion import is_narrow
from onnxval.pairing.graphs import Pairing, pair_graphs
from onnxval.pairing.lockstep import lockstep
from onnxval.pairing.rewrites import judge_rewrites
from onnxval.pairing.trace import MOST_INNER_NODES, Trace, lasting_gaps, trace_runs
from onnxval.runtimes import Arrays, Run


def judge_subgraphs(runs: tuple[Run, Run], pairing: Pairing, trace: Trace, scope: Scope) -> list[Finding]:
    """Looks at the nodes whose gap reaches an output. As for any rewrite, not in reduced precision."""
    lasting = lasting_gaps(trace, runs[1])
    names = (node.name or "" for node in runs[1].model.graph if bodies.has_bodies(node))
    parted = {name for name in names if name in trace.gaps and lasting[name] > REEXPORT}
    if not parted or any(is_narrow(run.model.graph) or not run.runtime.can_rerun for run in runs):
        return []

    def walk() -> list[Finding]:
        pairs = lockstep(Steps(runs[0], scope.budget), Steps(runs[1], scope.budget), pairing)
        return [
            finding
            for step, other in pairs
            if step.name in parted and other is not None and step.node.op_type == other.node.op_type
            for finding in _judge_node(runs, step, other, step.name in pairing.partners, scope)
        ]

    return retapping(walk, len(runs))


def _judge_node(runs: tuple[Run, Run], step: Step, other: Step, are_partners: bool, scope: Scope) -> list[Finding]:
    try:
        with ExitStack() as sessions:
            found = list(_changed_constants(runs[1], step, other, sessions)) if are_partners else []
            return found[:1] or _changed_body(runs, step, other, sessions, scope)
    except (ProviderError, Unsupported) as error:
        if getattr(error, "kind", None) == "retap":
            raise
        reason = f"its subgraph could not be compared with the reference's ({error})"
        return [Unknown(region_of([step.node]), reason, failed=True)]


def _changed_constants(twin: Run, step: Step, other: Step, sessions: ExitStack) -> Iterator[Finding]:
    """Such as a count of iterations or a first state. One counts if the reference's in its place closes the gap."""
    if len(step.inputs) != len(other.inputs):
        return
    slots, changes = dict(step.slots), []
    for value, ours, theirs in zip(step.node.inputs, step.inputs, other.inputs, strict=True):
        if value is not None and ours is not None and theirs is not None and ours.constant and theirs.constant:
            difference = measure(value.name or "", slot_value(theirs, other.device), slot_value(ours, step.device))
            if difference.size > REEXPORT:
                slots[value] = theirs
                changes.append(describe_weight(difference))
    if changes:
        restored = dataclasses.replace(step, slots=slots)
        outputs = bodies.unroll(restored, twin, sessions, lambda _, body: bodies.untouched(body).outputs or {})
        if all(measure_by_slice("", seen, outputs[at]).size <= REEXPORT for at, seen in other.observed.items()):
            yield Wrong(region_of([step.node]), "; ".join(changes), cause="model", confirmed=True)


def _changed_body(runs: tuple[Run, Run], step: Step, other: Step, sessions: ExitStack, scope: Scope) -> list[Finding]:
    """Judges the first iteration that both sides enter alike and leave apart."""
    theirs, ours = bodies.first_runs((other, step), runs, sessions, scope.budget, MOST_INNER_NODES)
    for (their_branch, reference), (branch, twin) in zip(theirs, ours, strict=False):
        pairing = pair_graphs(reference.model.graph, twin.model.graph, twins=True)
        if branch != their_branch or not _are_alike(reference.inputs, twin.inputs, pairing):
            break
        twin = bodies.untouched(
            dataclasses.replace(
                twin, inputs={name: reference.inputs[pairing.tensors.get(name, name)] for name in twin.inputs}
            )
        )
        if _are_alike(reference.outputs or {}, twin.outputs or {}, pairing):
            continue
        trace = trace_runs((reference, twin), pairing, scope.budget, follows=lambda name: False)
        found = judge_rewrites((reference, twin), pairing, trace, scope)
        found += judge_subgraphs((reference, twin), pairing, trace, scope)
        if trace.failure is not None:
            raise ProviderError(trace.failure.message)
        return [_inside(step.name, each) for each in found]
    return []


def _are_alike(theirs: Arrays, ours: Arrays, pairing: Pairing) -> bool:
    return all(
        (paired := pairing.tensors.get(name, name)) in theirs
        and measure_by_slice(name, theirs[paired], value).size <= REEXPORT
        for name, value in ours.items()
    )


def _inside(outer: str, finding: Finding) -> Finding:
    region = finding.region
    nodes = tuple(f"{outer}/{name}" for name in region.nodes)
    return dataclasses.replace(finding, region=dataclasses.replace(region, nodes=nodes, main=f"{outer}/{region.main}"))
