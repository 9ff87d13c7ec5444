"""The fewest nodes that still diverge: the blamed region, or else the region with some of its neighbours."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx
import onnx_ir as ir

from onnxval.audit.findings import Scope
from onnxval.experiments.minimise import minimise
from onnxval.load.model import Model, Value, reads
from onnxval.pairing.graphs import constant_values, pair_graphs
from onnxval.reduction.capture import Site, capture
from onnxval.reduction.piece import NotCaptured, Specimen, cut, renamed
from onnxval.reduction.trials import Trials
from onnxval.runtimes import Arrays
from onnxval.runtimes.outline import outline
from onnxval.runtimes.tensor_types import tensor_types

MOST_NODES = 100
# How many steps to go back and forward from the region. A fusion may need its readers, but a flip never does.
_REACHES = ((1, 0), (0, 1), (1, 1), (2, 0), (2, 2), (4, 0), (4, 4), (8, 0), (8, 8), (16, 0), (32, 0))


def isolate(site: Site, trials: Trials, scope: Scope) -> Specimen | None:
    model = site.run.model

    def diverging(nodes: Iterable[ir.Node]) -> Specimen | None:
        try:
            specimen = Specimen(cut(model, list(nodes), values, site.exposed))
        except NotCaptured:
            return None
        return specimen if trials.symptom(specimen, site.name) else None

    values = capture(site.run, site.nodes, scope)
    if alone := diverging(site.nodes):
        return alone
    contexts = list(_contexts(model.graph, site.nodes, forwards=trials.target.cause != "flip"))
    if not contexts:
        return None
    values = capture(site.run, {node for context in contexts for node in context}, scope)
    for context in contexts:
        if specimen := diverging(context):
            needed = minimise(context[len(site.nodes) :], lambda nodes: diverging([*site.nodes, *nodes]) is not None)
            return (needed and diverging([*site.nodes, *needed])) or specimen
    return None


def isolate_change(site: Site, original: Model, inputs: Arrays, scope: Scope) -> Specimen | None:
    """A twin's changed node, and the node that it replaces in the original, both on the twin's tensors."""
    node = site.nodes[0]
    pairing = pair_graphs(original.graph, site.run.model.graph, twins=True)
    if node.name not in pairing.partners:
        return None
    partner = next(each for each in original.graph if each.name == pairing.counterparts[node.name or ""])
    values = capture(site.run, [node], scope)
    ours, theirs = _data(node, site.run.model), _data(partner, original)
    if any(name not in values for name in ours):
        return None
    types = tensor_types(outline(original), inputs)
    fed = {name: _as_type(values[own], types.get(name)) for name, own in zip(theirs, ours, strict=True)}
    names: Mapping[str, str] = {
        **dict(zip(theirs, ours, strict=True)),
        **{a.name or "": b.name or "" for a, b in zip(partner.outputs, node.outputs, strict=False)},
    }
    return Specimen(cut(site.run.model, [node], values), renamed(cut(original, [partner], fed), names))


def _data(node: ir.Node, model: Model) -> list[str]:
    constants = constant_values(model.graph)
    return [value.name or "" for value in reads(node) if value not in constants]


def _as_type(value: Value, kind: onnx.TypeProto.Tensor | None) -> Value:
    if kind is None or not kind.elem_type:
        return value
    return value.astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))


def _contexts(graph: ir.Graph, region: list[ir.Node], forwards: bool) -> Iterator[list[ir.Node]]:
    """Each begins with the region, and goes on with its nearest neighbours."""
    constants = constant_values(graph)

    def before(node: ir.Node) -> list[ir.Node]:
        return [producer for value in reads(node) if value not in constants and (producer := value.producer())]

    def after(node: ir.Node) -> list[ir.Node]:
        return [reader for reader in node.successors() if reader.graph is graph]

    seen = [region]
    for back, forward in _REACHES:
        context = list(dict.fromkeys([*_reach(region, before, back), *_reach(region, after, forward * forwards)]))
        context = context[: len(region) + MOST_NODES]
        if context not in seen:
            seen.append(context)
            yield context


def _reach(nodes: list[ir.Node], neighbours: Callable[[ir.Node], list[ir.Node]], steps: int) -> list[ir.Node]:
    for _ in range(steps):
        nodes = list(dict.fromkeys([*nodes, *(other for node in nodes for other in neighbours(node))]))
    return nodes
