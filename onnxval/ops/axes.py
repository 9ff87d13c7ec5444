"""Which axes of a node's tensors must be cut together, such as a Conv's input channels and its weight's."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from onnxval.ops.core.cutting import Cut, Shapes, TensorAxis
from onnxval.ops.table import op_named

__all__ = ["Cut", "TensorAxis", "labels", "refitted"]


def labels(node: onnx.NodeProto, shapes: Shapes) -> Iterator[tuple[TensorAxis, str | None]]:
    """A label for each axis of the node's tensors; None for one that cannot be cut."""
    axes = op_named(node.domain, node.op_type).axes
    data = axes.data_inputs or len(node.input)
    for name in node.input[data:]:
        yield from (((name, axis), None) for axis in range(len(shapes.get(name, ()))))
    if axes.reshapes:
        yield from _reshaped(node.input[0], node.output[0], shapes)
        return
    signature = axes.signature if isinstance(axes.signature, str) else axes.signature(node, shapes)
    given, _, made = signature.partition(">")
    patterns = [*given.split(","), *["*"] * data][:data] + [made] * len(node.output)
    for name, pattern in zip([*node.input[:data], *node.output], patterns, strict=True):
        rank = len(shapes.get(name, ()))
        head, star, tail = pattern.partition("*")
        # Numbered from the end, as in broadcasting.
        middle = [str(place) for place in range(rank - len(head) - len(tail), 0, -1)] if star else []
        letters = [*head, *middle, *tail]
        if len(letters) == rank:
            yield from (((name, axis), None if letter == "-" else letter) for axis, letter in enumerate(letters))


def refitted(node: onnx.NodeProto, cut: Cut) -> onnx.NodeProto:
    """The node as it fits the cut tensors. Inputs that speak of a cut axis, such as sizes, change in `cut.after`."""
    refit = op_named(node.domain, node.op_type).axes.refit
    if refit is not None:
        node = onnx.NodeProto.FromString(node.SerializeToString())
        refit(node, cut)
    return node


def _reshaped(source: str, result: str, shapes: Shapes) -> Iterator[tuple[TensorAxis, str | None]]:
    """An axis survives a reshape if as many elements lie before it on both sides."""
    for name in (source, result):
        before = 1
        for axis, size in enumerate(shapes.get(name, ())):
            yield (name, axis), f"after {before}"
            before *= size
