"""Tables of operator functions, and calling one for a node.

A function takes the ONNX inputs by position (None if omitted) and the attributes as keywords, and returns a tensor, or
a tuple of them; a list is one sequence. It never writes to its inputs. It also gets these keywords if it names them:

    opset          the opset of the node's domain
    node_name      the node's name
    output_count   how many outputs the node has
    device         where results belong, for operators that have no input there
    native         true if float64 inputs are the model's own type, false if they may be widened float32
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx
import onnx_ir as ir
import torch

from onnxval.interpreter.element_types import Adapter, Unsupported, computed, tensors_only
from onnxval.interpreter.tensors import Device, stored_array, to_torch

__all__ = ["OPERATORS", "Entry", "Table", "Unsupported", "attributes", "evaluate", "operator"]

Function = TypeVar("Function", bound=Callable[..., Any])
NEWEST_OPSET = 29


@dataclass(frozen=True)
class Entry:
    """`host` lists the inputs that arrive as CPU tensors; `types` adapts element types round the call."""

    op_type: str
    domain: str
    since: int
    function: Callable[..., Any]
    host: tuple[int, ...]
    types: Adapter

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


class Table:
    """Operator functions by domain, type and first opset. `module`, if given, fills the table when it is first read.

    An operator that ONNX has redefined after the opset `newest` is refused, since it may mean something else.
    """

    def __init__(self, types: Adapter = tensors_only, module: str | None = None, newest: float = NEWEST_OPSET):
        self._newest = newest
        self._entries: dict[tuple[str, str], dict[int, Entry]] = {}
        self._types = types
        self._module = module

    def operator(
        self, op_type: str, since: int = 1, domain: str = "", host: Sequence[int] = (), types: Adapter | None = None
    ) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.add(Entry(op_type, domain, since, function, tuple(host), types or self._types))
            return function

        return register

    def add(self, entry: Entry) -> None:
        self._entries.setdefault((entry.domain, entry.op_type), {})[entry.since] = entry

    def find(self, node: ir.Node) -> Entry | None:
        """The newest entry that the node's opset permits."""
        self._fill()
        versions = self._entries.get((node.domain, node.op_type), {})
        permitted = [since for since in versions if node.version is None or since <= node.version]
        return versions[max(permitted)] if permitted and not self._is_redefined(node) else None

    def _is_redefined(self, node: ir.Node) -> bool:
        if node.domain or node.version is None or node.version <= self._newest or not onnx.defs.has(node.op_type):
            return False
        return onnx.defs.get_schema(node.op_type, node.version).since_version > self._newest

    def __iter__(self) -> Iterator[Entry]:
        self._fill()
        return (entry for versions in self._entries.values() for entry in versions.values())

    def _fill(self) -> None:
        if self._module is not None:
            importlib.import_module(self._module)
            self._module = None


OPERATORS = Table(types=computed, module="onnxval.interpreter.ops")
operator = OPERATORS.operator


def attributes(node: ir.Node) -> dict[str, Any]:
    """The attributes that the node states, as numbers, strings, lists and CPU tensors."""
    return {name: _attribute(attribute) for name, attribute in node.attributes.items()}


def _attribute(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return to_torch(stored_array(attribute.as_tensor()))
    return list(attribute.value) if isinstance(attribute.value, tuple | list) else attribute.value


def evaluate(
    node: ir.Node, inputs: Sequence[Any], table: Table = OPERATORS, device: Device | None = None, native: bool = False
) -> list[Any]:
    """One value for each output of the node. `device` defaults to that of the first tensor among the inputs."""
    entry = table.find(node)
    if entry is None:
        raise Unsupported(f"no entry for {node.op_type} at opset {node.version}")
    if device is None:
        device = next((value.device for value in inputs if isinstance(value, torch.Tensor)), "cpu")
    arguments = [to_torch(value, "cpu") if index in entry.host else value for index, value in enumerate(inputs)]
    while arguments and arguments[-1] is None and node.inputs[len(arguments) - 1] is None:
        arguments.pop()
    wanted = max((index + 1 for index, value in enumerate(node.outputs) if value.name), default=1)
    context = {
        "opset": node.version,
        "node_name": node.name,
        "output_count": len(node.outputs),
        "device": device,
        "native": native,
    }
    keywords = attributes(node) | {name: context[name] for name in context if name in entry.signature.parameters}
    try:
        entry.signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise Unsupported(f"{node.op_type} {error}") from error
    results = entry.types(entry.function, arguments, keywords)
    if len(results) < wanted:
        raise Unsupported(f"{node.op_type} with {wanted} outputs")
    return [*results, *[None] * len(node.outputs)][: len(node.outputs)]
