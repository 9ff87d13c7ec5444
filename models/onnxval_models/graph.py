"""A small builder for graphs whose nodes and tensors have readable names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# ONNX Runtime refuses the IR version that onnx writes by default.
IR_VERSION = 10
# ONNX Runtime's CUDA provider has the most kernels here; its CPU provider has no RoiAlign from opset 22.
DEFAULT_OPSET = 17


@dataclass(frozen=True)
class Example:
    """A model and inputs for it."""

    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]


class GraphBuilder:
    """Collects nodes. A node's input is a tensor's name, an array (which becomes an initializer) or None."""

    def __init__(self, name: str, opset: int = DEFAULT_OPSET):
        self._graph = onnx.GraphProto(name=name)
        self._opset = opset

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))
        return name

    def output(self, name: str, dtype: Any, shape: Sequence[int | str | None]) -> None:
        self._graph.output.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def add(self, op_type: str, name: str, *inputs: str | np.ndarray | None, **attributes: Any) -> str:
        """Add a node with one output, which takes the node's name."""
        self.add_node(op_type, name, inputs, [name], attributes)
        return name

    def add_node(
        self,
        op_type: str,
        name: str,
        inputs: Sequence[str | np.ndarray | None],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
    ) -> None:
        names = [self._name_of(value, f"{name}.{position}") for position, value in enumerate(inputs)]
        self._graph.node.append(helper.make_node(op_type, names, outputs, name=name, **attributes))

    def model(self) -> onnx.ModelProto:
        return helper.make_model(
            self._graph,
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", self._opset)],
            producer_name="onnxval",
        )

    def _name_of(self, value: str | np.ndarray | None, constant_name: str) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        self._graph.initializer.append(numpy_helper.from_array(value, constant_name))
        return constant_name


def floats(values: Any) -> np.ndarray:
    return np.array(values, np.float32)


def ints(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
