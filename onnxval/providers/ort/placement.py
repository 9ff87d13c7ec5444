"""Which device ran each node of the original graph."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxval.load.model import reads
from onnxval.providers.base import FOLDED


def placement_of(graph: ir.Graph, assigned: Sequence[tuple[str, str]]) -> dict[str, str]:
    """ORT lists the nodes that are left after its basic fusions; the rest were folded, merged or expanded."""
    names = {node.name for node in graph.all_nodes()}
    listed = {name: label for name, label in assigned if name in names}
    # A fused node is named `<original>/<Pass>`; the nodes of an expanded function have no name at all.
    listed = {name.rstrip("/").rpartition("/")[0]: label for name, label in assigned if name not in names} | listed
    made_up = {label for name, label in assigned if name not in names}
    everywhere = {label for _, label in assigned}
    placement: dict[str, str] = {}
    for node in graph:
        name = node.name or ""
        values = reads(node)
        sources = [placement[producer.name or ""] for value in values if (producer := value.producer())]
        feeding = [label for label in sources if label != FOLDED]
        constant = not feeding and all(value.producer() or value.is_initializer() for value in values)
        if name in listed:
            placement[name] = listed[name]
        elif constant or node.op_type in ("Shape", "Size"):
            placement[name] = FOLDED
        else:
            placement[name] = " or ".join(
                sorted(made_up | set(feeding[:1][0].split(" or ") if feeding else everywhere))
            )
    return placement
