"""Finding a fused kernel's pattern in a model, with the matcher of onnxscript's rewriter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter.pattern import Pattern, PatternBase

from onnxval.errors import InputError
from onnxval.interpreter.fusions import BadRegion, Fusion, GraphView
from onnxval.interpreter.user_kernels import EveryMatch, FusedKernel
from onnxval.load.model import Model
from onnxval.ops import Trait, op_of
from onnxval.ops.core.evaluation import _attribute


def matches(kernel: FusedKernel, model: Model, views: Sequence[GraphView]) -> list[Fusion]:
    """Of matches that share a node the first is taken, as in the rewriter. Raises BadRegion if there is none."""
    found: list[Fusion] = []
    taken: set[ir.Node] = set()
    why_not = "its pattern matches nothing"
    for view, match, arguments in _candidates(kernel, model, views):
        try:
            fusion = view.fusion(kernel, match.nodes, arguments, match.outputs)
        except BadRegion as error:
            why_not = f"its pattern matches at {view.prefix}{match.nodes[0].name}, but {error}"
            continue
        if taken.isdisjoint(fusion.nodes):
            taken.update(fusion.nodes)
            found.append(fusion)
    if not found:
        raise BadRegion(why_not)
    return found


def _candidates(
    kernel: FusedKernel, model: Model, views: Sequence[GraphView]
) -> Iterator[tuple[GraphView, Any, list[Any]]]:
    for node in model.graph.all_nodes():
        if op_of(node).has(Trait.CONSTANT):
            # The matcher looks for a constant's value here.
            node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])
    try:
        assert isinstance(kernel.target, EveryMatch)
        pattern = _compiled(kernel.target.pattern)
        # onnxscript has no public way to a Pattern's parameters.
        parameters = [variable.name for variable in pattern._target_pattern.inputs]
        for view in views:
            for node in view.graph:
                # A match that cannot be replaced is sought too, for the sake of saying why.
                if loose := pattern.match(model.onnx, view.graph, node, check_nodes_are_removable=False):
                    match = pattern.match(model.onnx, view.graph, node) or loose
                    yield view, match, [_argument(match.bindings[name or ""]) for name in parameters]
    except Exception as error:
        raise InputError(f"the pattern of the fused kernel {kernel} raised {type(error).__name__}: {error}") from error


def _compiled(pattern: Any) -> Pattern:
    if isinstance(pattern, type) and issubclass(pattern, PatternBase):
        pattern = pattern()
    if isinstance(pattern, PatternBase):
        return Pattern(pattern.pattern, pattern.check)
    return pattern if isinstance(pattern, Pattern) else Pattern(pattern)


def _argument(bound: Any) -> Any:
    return _attribute(bound) if isinstance(bound, ir.Attr) else bound
