"""Elementwise operators with broadcasting: one strided kernel, to which each operator adds only its formula.

float16 is computed in float32 and rounded once.
"""

import math

import torch
import triton.language as tl

from onnxval_ops import formulas
from onnxval_ops.dense import (
    FLOATS,
    broadcast_shape,
    check_like,
    lanes,
    stride_table,
    strided_offsets,
    tile,
    tile_grid,
    unspecialised,
)
from onnxval_ops.formulas import algebraic, clamp, of_two, transcendental
from onnxval_ops.launch import EXACT, check_choice, check_tensor, index_type, launching, output, span


@unspecialised
def _elementwise(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    y_ptr: tl.tensor,
    strides: tl.tensor,
    count: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    FAMILY: tl.constexpr,
    NAME: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = lanes(tl.program_id(0), BLOCK, INDEX)
    live = index < count
    a_at, b_at, c_at = strided_offsets(strides, index)
    a = tl.load(a_ptr + a_at, live).to(tl.float32)
    if FAMILY == "algebraic":
        y = algebraic(a, alpha, beta, NAME)
    elif FAMILY == "transcendental":
        y = transcendental(a, alpha, beta, NAME)
    else:
        b = tl.load(b_ptr + b_at, live).to(tl.float32)
        if FAMILY == "binary":
            y = of_two(a, b, NAME)
        elif NAME == "clip":
            y = clamp(a, b, tl.load(c_ptr + c_at, live).to(tl.float32))
        else:
            y = tl.where(tl.load(c_ptr + c_at, live), a, b)
    tl.store(y_ptr + index, y, live)


def unary(name: str, x: torch.Tensor, alpha: float = 1.0, beta: float = 1.0) -> torch.Tensor:
    """A formula of `formulas.ALGEBRAIC` or `formulas.TRANSCENDENTAL`.

    `alpha` and `beta` are ONNX's attributes: for "selu", alpha and gamma; for "shrink", lambd and bias.
    """
    check_choice("name", name, formulas.ALGEBRAIC + formulas.TRANSCENDENTAL)
    check_tensor("x", x, FLOATS)
    return _launch("algebraic" if name in formulas.ALGEBRAIC else "transcendental", name, [x], alpha, beta)


def binary(name: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """A formula of `formulas.ARITHMETIC`, which gives a's type, or of `formulas.COMPARISONS`, which gives bool."""
    check_choice("name", name, formulas.ARITHMETIC + formulas.COMPARISONS)
    check_tensor("a", a, FLOATS)
    check_tensor("b", b, FLOATS if name == "pow" else (a.dtype,), device=a.device)
    return _launch("binary", name, [a, b])


def clip(x: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    check_tensor("x", x, FLOATS)
    check_like(x, "low", low)
    check_like(x, "high", high)
    return _launch("ternary", "clip", [x, low, high])


def where(condition: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    check_tensor("a", a, FLOATS)
    check_like(a, "b", b)
    check_tensor("condition", condition, (torch.bool,), device=a.device)
    return _launch("ternary", "where", [a, b, condition])


def _launch(family: str, name: str, operands: list[torch.Tensor], alpha: float = 0, beta: float = 0) -> torch.Tensor:
    first = operands[0]
    shape = broadcast_shape(*(operand.shape for operand in operands))
    y = output(None, shape, torch.bool if name in formulas.COMPARISONS else first.dtype, first)
    if count := math.prod(shape):
        strides = stride_table(shape, [operand.expand(shape).stride() for operand in operands], y.device)
        block = tile(1, count, (1, 512))
        with launching(y):
            _elementwise[tile_grid(1, count, block)](
                *[*operands, first, first][:3],
                y,
                strides,
                count,
                float(alpha),
                float(beta),
                family,
                name,
                index_type(count, *map(span, operands)),
                block[1],
                **EXACT,
            )
    return y
