"""Adapters for the elementwise Triton kernel. Integers and booleans, which no provider rounds, stay in torch."""

from __future__ import annotations

from torch import Tensor

from onnxval.ops.core.element_types import require
from onnxval.ops.core.record import Triton


def unary_formula(formula: str, **defaults: float) -> Triton:
    """`defaults` holds the operator's attributes, in the order in which the formula takes them."""

    def launch(x: Tensor, **attributes: float) -> Tensor:
        from onnxval_ops.elementwise import unary

        require(attributes.keys() <= defaults.keys(), f"the attributes {sorted(attributes)}")
        return unary(formula, x, *(defaults | attributes).values())

    return Triton(launch)


def binary_formula(formula: str) -> Triton:
    def launch(a: Tensor, b: Tensor) -> Tensor:
        from onnxval_ops.elementwise import binary

        return binary(formula, a, b)

    return Triton(launch)
