"""The record that describes an operator's cases. It drives `onnxval ops`, `onnxval build` and `onnxval.testing`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxval_models.graph import DEFAULT_OPSET, Example, GraphBuilder

RANDOM_PREFIX = "random-"


@dataclass(frozen=True)
class Call:
    """One use of an operator: its inputs in ONNX's order (None where omitted), and its attributes."""

    inputs: Mapping[str, np.ndarray | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = DEFAULT_OPSET
    # Inputs that are initializers here, besides the operator's usual ones.
    constants: Sequence[str] = ()
    # Of the operator's usual initializers, those that are inputs here.
    fed: Sequence[str] = ()


def standard_node(operator: Operator, call: Call) -> Example:
    """A model of one node, which is named after its type."""
    graph = GraphBuilder(operator.name, call.opset)
    constants = {*operator.constants, *call.constants} - {*call.fed}
    fed = {name: array for name, array in call.inputs.items() if array is not None and name not in constants}
    arguments = [
        graph.input(name, fed[name].dtype, fed[name].shape) if name in fed else array
        for name, array in call.inputs.items()
    ]
    while arguments[-1] is None:
        arguments.pop()
    graph.add_node(operator.op_type, operator.op_type, arguments, operator.outputs, call.attributes)
    model = graph.model()
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in operator.outputs)
    if operator.domain:
        model.graph.node[0].domain = operator.domain
        model.opset_import.append(onnx.helper.make_opsetid(operator.domain, 1))
        # ONNX cannot infer its output. The only such operator here keeps the type and shape of its input.
        model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    return Example(onnx.shape_inference.infer_shapes(model), fed)


def function_call(operator: Operator, call: Call) -> Example:
    """A model that is one call of an operator in the `onnxval` domain, with its definition."""
    from onnxval_models.functions import call_model  # onnxscript takes a second to import

    fed = {name: array for name, array in call.inputs.items() if array is not None}
    return Example(call_model(operator.op_type, fed, **call.attributes), fed)


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    # The operator under test: a provider that has no kernel for it does not support the case.
    op_type: str
    edge_cases: Callable[[], Iterator[tuple[str, Call]]]
    generate: Callable[[np.random.Generator], Call]
    outputs: Sequence[str] = ("y",)
    # The inputs that models usually hold as initializers.
    constants: Sequence[str] = ()
    build: Callable[[Operator, Call], Example] = standard_node
    # Judge by cross-check at this level, in addition to the own-error rule.
    cross_check: str | None = None
    domain: str = ""

    @cached_property
    def cases(self) -> list[Case]:
        return [Case(self, name, call) for name, call in self.edge_cases()]

    def random_case(self, seed: int) -> Case:
        return Case(self, f"{RANDOM_PREFIX}{seed}", self.generate(np.random.default_rng(seed)))


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    operator: Operator
    name: str
    call: Call

    def __repr__(self) -> str:
        return self.id

    @property
    def __name__(self) -> str:
        """pytest calls a parameter by this."""
        return self.id

    @property
    def id(self) -> str:
        return f"{self.operator.name}/{self.name}"

    @property
    def model(self) -> onnx.ModelProto:
        return self.example.model

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        return self.example.inputs

    @cached_property
    def example(self) -> Example:
        return self.operator.build(self.operator, self.call)
