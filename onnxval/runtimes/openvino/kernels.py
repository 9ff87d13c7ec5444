"""The kernels of a compiled OpenVINO model, and the tensors that lie between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_NOT_WORK = ("Const", "Reorder", "Input", "Output")
# OpenVINO moves factors across these, after which their outputs are no longer those of the graph.
_MOVES_DATA = ("Reshape", "Transpose")
_CONTROL_FLOW = ("If", "Loop", "TensorIterator")
_PRODUCTS = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData", "MatMul")


@dataclass(frozen=True)
class Kernel:
    """`members` are the operations, of the model as it was read, that it fuses. None stands for a rewritten one."""

    kind: str
    members: tuple[str | None, ...]
    precision: str
    output_precisions: tuple[str, ...]

    @property
    def identity(self) -> tuple[object, ...]:
        """A tap may rename a kernel's last operation without changing it."""
        first = next(filter(None, self.members), None)
        return self.kind, first, len(self.members), self.precision, self.output_precisions[0]


def kernels_of(compiled: Any, operations: Mapping[str, Any]) -> list[Kernel]:
    def kernel(facts: Any) -> Kernel:
        kind, names, precision, outputs = (
            facts[key].astype(str)
            for key in ("layerType", "originalLayersNames", "runtimePrecision", "outputPrecisions")
        )
        members = tuple(name if name in operations else None for name in names.split(",") if name)
        return Kernel(kind, members, precision, tuple(outputs.split(",")))

    found = (kernel(node.get_rt_info()) for node in compiled.get_runtime_model().get_ordered_ops())
    return [each for each in found if each.kind not in _NOT_WORK and each.members]


class KernelMap:
    """`ends` has the tensors that a kernel writes, each with the type in which it is written, or else read."""

    def __init__(self, kernels: list[Kernel], operations: Mapping[str, Any]):
        self.kernels, self._operations = kernels, operations
        self._owners = {name: kernel for kernel in kernels for name in kernel.members if name}
        self.ends: dict[str, str] = {}
        for kernel in kernels:
            for output in self._outputs(kernel):
                written = kernel.output_precisions[min(output.get_index(), len(kernel.output_precisions) - 1)]
                read = {self._precision_of(target.get_node()) for target in output.get_target_inputs()}
                self.ends |= dict.fromkeys(output.get_names(), read.pop() if read in ({"bf16"}, {"f16"}) else written)
        # A node with subgraphs is judged on its own, so nothing that it reads can be left to a fused region.
        for node in (each for each in operations.values() if each.get_type_name() in _CONTROL_FLOW):
            self.ends = {name: "f32" for each in node.input_values() for name in each.get_names()} | self.ends

    def _precision_of(self, node: Any) -> str | None:
        """An operation that was folded into the one after it goes by that."""
        while node.get_friendly_name() not in self._owners:
            if (node := next((each for each in _readers(node) if each.get_type_name() != "ShapeOf"), None)) is None:
                return None
        return self._owners[node.get_friendly_name()].precision

    def _outputs(self, kernel: Kernel) -> list[Any]:
        known = [name for name in kernel.members if name]
        if not known or kernel.kind in _MOVES_DATA:
            return []
        if kernel.members[-1] is not None:
            return list(_dequantized(self._operations[known[-1]]).outputs())
        # It ends in a rewrite, such as a HardSwish made of four operations. That reaches to the next kernel.
        reached, stack = dict[str, Any](), [self._operations[known[-1]]]
        while stack:
            node = stack.pop()
            if reached.setdefault(node.get_friendly_name(), node) is node:
                stack += (each for each in _readers(node) if self._is_free(each))
        last = [node for node in reached.values() if not any(map(self._is_free, _readers(node)))]
        return list(last[0].outputs()) if len(last) == 1 < len(reached) else []

    def _is_free(self, node: Any) -> bool:
        is_work = node.get_type_name() not in (*_PRODUCTS, "ShapeOf", "Result")
        return is_work and node.get_friendly_name() not in self._owners

    def sums_in_place(self, reader: Any, output: Any) -> bool:
        """Whether the reader is a residual Add, fused into a convolution that writes over this tensor."""
        kernel = self._owners.get(reader.get_friendly_name())
        is_outside = self._owners.get(output.get_node().get_friendly_name()) is not kernel
        return kernel is not None and kernel.kind == "Convolution" and reader.get_type_name() == "Add" and is_outside

    def tensors_at(self, kernel: Kernel) -> set[str]:
        """Those that its operations read or write."""
        nodes = [self._operations[name] for name in kernel.members if name]
        return {name for node in nodes for each in [*node.input_values(), *node.outputs()] for name in each.get_names()}


def _dequantized(node: Any) -> Any:
    """OpenVINO runs in int8 only while a quantizer's sole reader is its dequantizer, so that one is tapped."""
    if node.get_type_name() == "Convert" and node.input_value(0).get_node().get_type_name() == "FakeQuantize":
        for kind in ("Convert", "Subtract", "Multiply"):
            node = next((each for each in _readers(node) if each.get_type_name() == kind), node)
    return node


def _readers(node: Any) -> Iterator[Any]:
    return (target.get_node() for output in node.outputs() for target in output.get_target_inputs())
