"""Finding the blamed nodes in a provider's tapped run, and keeping the tensors that they really read."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxval.audit import bodies
from onnxval.audit.findings import Scope
from onnxval.audit.own_error import slot_value
from onnxval.audit.steps import Steps
from onnxval.audit.walk import audit_tapped_run
from onnxval.errors import ProviderError
from onnxval.load.model import Value, output_names
from onnxval.numerics.convert import to_numpy
from onnxval.ops import Unsupported
from onnxval.reduction.target import Target
from onnxval.runtimes import Arrays, Run
from onnxval.runtimes.session import USER_KERNEL

# Where the oracle cannot say which iterations of a loop diverge, this many are tried.
_MOST_ITERATIONS = 20


@dataclass(frozen=True)
class Site:
    """`nodes` are, or hold in their subgraphs, the blamed region. In `run`'s model the blamed node is `name`."""

    run: Run
    nodes: list[ir.Node]
    name: str

    @functools.cached_property
    def is_fused_kernel(self) -> bool:
        """Whether the nodes are one call of a user's fused kernel."""
        session = self.run.session
        is_users = session.placement().get(self.name) == USER_KERNEL
        return is_users and any(self.name in names for names in session.tap(self.run.inputs, 0).fused)

    @functools.cached_property
    def exposed(self) -> list[str]:
        """The outputs of a fused kernel, some of which its own nodes may read too."""
        names = self.run.session.tap(self.run.inputs, 0).names if self.is_fused_kernel else frozenset()
        return [name for node in self.nodes for name in output_names(node) if name in names]


def sites(run: Run, target: Target, scope: Scope, prefix: str = "") -> Iterator[Site]:
    """Innermost first: for a node inside If, Loop or Scan, the runs of that subgraph, and then the outer node."""
    name = target.divergence.node.removeprefix(prefix)
    region = {each.removeprefix(prefix) for each in target.divergence.region}
    graph = run.model.graph
    if any(node.name == name for node in graph):
        yield Site(run, [node for node in graph if node.name in region], name)
        return
    for outer in graph:
        if bodies.has_bodies(outer) and name.startswith(f"{outer.name}/"):
            if run.runtime.can_rerun and target.cause != "model":
                yield from _inner_sites(run, outer, target, scope, f"{prefix}{outer.name}/")
            yield Site(run, [outer], name)


def _inner_sites(run: Run, outer: ir.Node, target: Target, scope: Scope, prefix: str) -> Iterator[Site]:
    is_audited = target.cause in ("kernel", "optimizer")
    chosen: list[Run] = []

    def choose(branch: str, body: Run) -> Arrays:
        body = bodies.untouched(body)
        if len(chosen) < (1 if is_audited else _MOST_ITERATIONS) and (
            not is_audited or _blames(body, target, scope, prefix)
        ):
            chosen.append(body)
        return body.outputs or {}

    with contextlib.ExitStack() as sessions:
        step = next(step for step in Steps(run, scope.budget) if step.node is outer)
        # A later iteration may fail on what the wrong one made.
        with contextlib.suppress(ProviderError, Unsupported):
            bodies.unroll(step, run, sessions, choose)
        for body in chosen:
            yield from sites(body, target, scope, prefix)


def _blames(body: Run, target: Target, scope: Scope, prefix: str) -> bool:
    return bool(audit_tapped_run(body, scope.limited_to([target.divergence.node]), prefix)[0].wrong)


def capture(run: Run, nodes: Collection[ir.Node], scope: Scope) -> dict[str, Value]:
    """What these nodes read and made, constants apart. Inside a fused region, that is the oracle's value."""
    values: dict[str, Value] = {}
    remaining = set(nodes)
    for step in Steps(run, scope.budget):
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
