"""Tables of records, and calling a record's semantics for a node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir
import torch

from onnxval.numerics.convert import Device, stored_array, to_torch
from onnxval.ops.core.element_types import Unsupported
from onnxval.ops.core.record import Op

NEWEST_OPSET = 29


class Table:
    """Records by domain, type and first opset.

    An operator that ONNX has redefined after the opset `newest` loses its semantics, since it may mean something else.
    """

    def __init__(self, ops: Iterable[Op], newest: float = NEWEST_OPSET):
        self._newest = newest
        self._versions: dict[tuple[str, str], list[Op]] = {}
        for op in sorted(ops, key=lambda op: op.since):
            self._versions.setdefault((op.domain, op.op_type), []).append(op)

    def __iter__(self) -> Iterator[Op]:
        return (op for versions in self._versions.values() for op in versions)

    def find(self, domain: str, op_type: str, opset: int | None = None) -> Op | None:
        """The newest record that the opset permits."""
        versions = self._versions.get((domain, op_type))
        if versions is None:
            return None
        permitted = [op for op in versions if opset is None or op.since <= opset]
        if permitted and not self._is_redefined(domain, op_type, opset):
            return permitted[-1]
        return replace((permitted or versions)[-1], semantics=None, triton=None)

    def evaluate(
        self, node: ir.Node, inputs: Sequence[Any], device: Device | None = None, native: bool = False
    ) -> list[Any]:
        """One value for each output of the node. `device` defaults to that of the first tensor among the inputs."""
        return run_semantics(self.find(node.domain, node.op_type, node.version), node, inputs, device, native)

    def _is_redefined(self, domain: str, op_type: str, opset: int | None) -> bool:
        if domain or opset is None or opset <= self._newest or not onnx.defs.has(op_type):
            return False
        return onnx.defs.get_schema(op_type, opset).since_version > self._newest


def attributes(node: ir.Node) -> dict[str, Any]:
    """The attributes that the node states, as numbers, strings, lists and CPU tensors."""
    return {name: _attribute(attribute) for name, attribute in node.attributes.items()}


def _attribute(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return to_torch(stored_array(attribute.as_tensor()))
    return list(attribute.value) if isinstance(attribute.value, tuple | list) else attribute.value


def _binding(op: Op, node: ir.Node, count: int) -> tuple[dict[str, Any], int]:
    """The keywords for a call with so many inputs, and how many outputs it must give.

    They are kept on the node, as an audit runs each node several times for every sample.
    """
    key, basis = f"onnxval.binding{count}", (op, node, node.version, len(node.outputs), *node.attributes.values())
    known: tuple[object, dict[str, Any], int] | None = node.meta.get(key)
    if known is not None and known[0] == basis:
        return known[1:]
    context = {"opset": node.version, "node": node, "output_count": len(node.outputs), "device": None, "native": None}
    keywords = attributes(node) | {name: context[name] for name in context if name in op.signature.parameters}
    try:
        op.signature.bind(*[None] * count, **keywords)
    except TypeError as error:
        raise Unsupported(f"{node.op_type} {error}") from error
    wanted = max((index + 1 for index, value in enumerate(node.outputs) if value.name), default=1)
    node.meta[key] = basis, keywords, wanted
    return keywords, wanted


def run_semantics(
    op: Op | None, node: ir.Node, inputs: Sequence[Any], device: Device | None = None, native: bool = False
) -> list[Any]:
    if op is None or op.semantics is None:
        raise Unsupported(f"no entry for {node.op_type} at opset {node.version}")
    if device is None:
        device = next((value.device for value in inputs if isinstance(value, torch.Tensor)), "cpu")
    arguments = [to_torch(value, "cpu") if index in op.host else value for index, value in enumerate(inputs)]
    while arguments and arguments[-1] is None and node.inputs[len(arguments) - 1] is None:
        arguments.pop()
    keywords, wanted = _binding(op, node, len(arguments))
    context = {name: fact for name, fact in (("device", device), ("native", native)) if name in keywords}
    results = op.types(op.semantics, arguments, keywords | context)
    if len(results) < wanted:
        raise Unsupported(f"{node.op_type} with {wanted} outputs")
    return [*results, *[None] * len(node.outputs)][: len(node.outputs)]
