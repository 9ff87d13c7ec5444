"""Finding the blamed nodes in a provider's tapped run, and keeping the tensors that they really read."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxval.errors import ProviderError
from onnxval.judge import bodies
from onnxval.judge.own_error import slot_value
from onnxval.judge.trace import Subject, Trace
from onnxval.judge.walk import WalkSettings, walk
from onnxval.load.model import Value
from onnxval.numerics.convert import to_numpy
from onnxval.ops import Unsupported
from onnxval.reduction.target import Target

# Where the oracle cannot say which iterations of a loop diverge, this many are tried.
_MOST_ITERATIONS = 20


@dataclass(frozen=True)
class Site:
    """`nodes` are, or hold in their subgraphs, the blamed region. In `subject`'s model the blamed node is `name`."""

    subject: Subject
    nodes: list[ir.Node]
    name: str


def sites(subject: Subject, target: Target, settings: WalkSettings, prefix: str = "") -> Iterator[Site]:
    """Innermost first: for a node inside If, Loop or Scan, the runs of that subgraph, and then the outer node."""
    name = target.divergence.node.removeprefix(prefix)
    region = {each.removeprefix(prefix) for each in target.divergence.region}
    graph = subject.model.graph
    if any(node.name == name for node in graph):
        yield Site(subject, [node for node in graph if node.name in region], name)
        return
    for outer in graph:
        if bodies.has_bodies(outer) and name.startswith(f"{outer.name}/"):
            if not subject.is_recording and target.cause != "model":
                yield from _inner_sites(subject, outer, target, settings, f"{prefix}{outer.name}/")
            yield Site(subject, [outer], name)


def _inner_sites(
    subject: Subject, outer: ir.Node, target: Target, settings: WalkSettings, prefix: str
) -> Iterator[Site]:
    with contextlib.ExitStack() as sessions:
        step = next(step for step in Trace(subject, settings.budget, settings.device) if step.node is outer)
        try:
            runs = [body for _, body in bodies.unroll(step, subject, sessions).runs]
        except (ProviderError, Unsupported):
            return
        if target.cause in ("kernel", "optimizer"):
            wrong = (body for body in runs if _blames(body, target, settings, prefix))
            runs = [body for body in [next(wrong, None)] if body is not None]
        for body in runs[:_MOST_ITERATIONS]:
            yield from sites(body, target, settings, prefix)


def _blames(body: Subject, target: Target, settings: WalkSettings, prefix: str) -> bool:
    return any(target.divergence.node in fault.region for fault in walk(None, body, settings, prefix).faults)


def capture(subject: Subject, nodes: Collection[ir.Node], settings: WalkSettings) -> dict[str, Value]:
    """What these nodes read and made, constants apart. Inside a fused region, that is the oracle's value."""
    values: dict[str, Value] = {}
    remaining = set(nodes)
    for step in Trace(subject, settings.budget, settings.device):
        if step.node not in remaining:
            continue
        for value, slot in step.slots.items():
            if not slot.constant:
                with contextlib.suppress(Unsupported):
                    read = _copy(slot_value(slot, step.device))
                    values[value.name or ""] = read.astype(np.float16) if slot.widened else read
        if not step.constant:
            values |= {step.node.outputs[i].name or "": _copy(to_numpy(made)) for i, made in step.observed.items()}
        remaining.remove(step.node)
        if not remaining:
            break
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray | list)}


def _copy(value: Value) -> Value:
    """A provider in this process may hand out a view of a larger tensor, or of a file."""
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return np.array(value, order="C") if isinstance(value, np.ndarray | np.generic) else value
