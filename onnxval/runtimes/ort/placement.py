"""Which device ran each node of the original graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx

from onnxval.errors import ProviderError
from onnxval.runtimes.ort.runtime import moved_with
from onnxval.runtimes.ort.stored import StoredModel
from onnxval.runtimes.session import FOLDED, ORT_CPU
from onnxval.runtimes.windows import node_reads


def placement_of(outline: onnx.GraphProto, model: StoredModel, assigned: Sequence[tuple[str, str]]) -> dict[str, str]:
    """ORT lists the nodes that are left after its basic fusions; the rest were folded, merged or expanded."""
    names = set(_node_names(outline))
    listed = {name: label for name, label in assigned if name in names}
    # A fused node is named `<original>/<Pass>`; the nodes of an expanded function have no name at all.
    listed = {name.rstrip("/").rpartition("/")[0]: label for name, label in assigned if name not in names} | listed
    made_up = {label for name, label in assigned if name not in names}
    everywhere = {label for _, label in assigned}
    placement = dict.fromkeys(model.constant_nodes, FOLDED)
    makers, inputs = {output: node.name for node in outline.node for output in node.output}, set(model.inputs)
    for node in outline.node:
        name, tensors = node.name, node_reads(node)
        sources = [placement[makers[tensor]] for tensor in tensors if tensor in makers]
        feeding = [label for label in sources if label != FOLDED]
        constant = not feeding and inputs.isdisjoint(tensors)
        if name in listed:
            placement[name] = listed[name]
        elif constant or node.op_type in ("Shape", "Size"):
            placement[name] = FOLDED
        else:
            placement[name] = " or ".join(
                sorted(made_up | set(feeding[:1][0].split(" or ") if feeding else everywhere))
            )
    return placement


def check_moved(asked: Sequence[str], placement: Mapping[str, str]) -> None:
    """ORT takes each name for part of a name, and ignores one that matches nothing."""
    if left := [name for name in asked if placement.get(name) not in (ORT_CPU, FOLDED)]:
        why = f"kept it on {placement[left[0]]}" if left[0] in placement else "moves only nodes of the main graph"
        raise ProviderError(f"{left[0]!r} did not move to the CPU: ONNX Runtime {why}", "unsupported", left[0])
    if more := [name for name in moved_with(asked, placement) if name not in asked and placement[name] == ORT_CPU]:
        raise ProviderError(
            f"ONNX Runtime matches part of a name, and so also moved {', '.join(more[:5])}"
            f"{' and others' * (len(more) > 5)} to the CPU: name those too, or rename the node",
            "unsupported",
        )


def _node_names(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield node.name
        for attribute in node.attribute:
            yield from _node_names(attribute.g)
