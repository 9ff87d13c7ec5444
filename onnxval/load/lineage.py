"""What feeds a node, and what it feeds."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxval.load.model import reads


def producers(node: ir.Node) -> list[ir.Node]:
    return [producer for value in reads(node) if (producer := value.producer()) is not None]


def upstream(nodes: Iterable[ir.Node | None]) -> set[ir.Node]:
    """These nodes and all that feed them."""
    stack = [node for node in nodes if node is not None]
    seen = set(stack)
    while stack:
        new = set(producers(stack.pop())) - seen
        seen |= new
        stack += new
    return seen


def ancestors(nodes: Iterable[ir.Node | None]) -> set[str]:
    """The names of these nodes and of all that feed them."""
    return {node.name or "" for node in upstream(nodes)}


def descendants(graph: ir.Graph, names: set[str]) -> set[str]:
    """The names of the nodes that these feed."""
    found: set[str] = set()
    for node in graph:
        if any(source.name in names or source.name in found for source in producers(node)):
            found.add(node.name or "")
    return found
