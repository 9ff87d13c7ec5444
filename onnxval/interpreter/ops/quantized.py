"""Operators from quantized values to quantized values, each as its real result before the final rounding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require, widen
from onnxval.interpreter.geometry import along
from onnxval.interpreter.ops.activations import leaky_relu
from onnxval.interpreter.ops.pooling import average_pool, global_average_pool
from onnxval.interpreter.ops.quantization import (
    MICROSOFT,
    Steps,
    conv_integer,
    dequantized,
    matmul_integer,
    per_row,
    rounding_operator,
    spread,
)
from onnxval.interpreter.tensors import numpy_type


def _steps(real: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Steps:
    """Without a zero point, the output has the type of `like`."""
    dtype = numpy_type(like if zero_point is None else zero_point)
    return Steps(real / spread(scale, real), spread(zero_point, real), dtype)


def _rescaled(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero_point: Tensor) -> Steps:
    """As ONNX Runtime does it: the integer sums times one combined factor."""
    require(y_scale.numel() == 1 and not y_zero_point.is_floating_point(), "an output not quantized by one integer")
    factor = scale / spread(y_scale, sums)
    return Steps(sums.to(factor.dtype) * factor, spread(y_zero_point, sums), numpy_type(y_zero_point))


@rounding_operator("QLinearConv", since=10)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Steps:
    sums = conv_integer(x, w, x_zero_point, w_zero_point, **attributes)
    if bias is not None:
        sums = sums + along(bias, 1, sums.ndim)
    return _rescaled(sums, spread(x_scale, sums) * spread(w_scale, sums), y_scale, y_zero_point)


@rounding_operator("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Steps:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return _rescaled(sums, per_row(widen(a_scale)) * widen(b_scale), y_scale, y_zero_point)


@rounding_operator("QGemm", domain=MICROSOFT)
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Steps | Tensor:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero_point, b_zero_point)
    if c is not None:
        sums = sums + c
    scale = alpha * a_scale * b_scale
    if y_scale is None or y_zero_point is None:
        return sums.to(scale.dtype) * scale
    return _rescaled(sums, scale, y_scale, y_zero_point)


def _register_binary(op_type: str, function: Any) -> None:
    @rounding_operator(op_type, domain=MICROSOFT)
    def binary(
        a: Tensor,
        a_scale: Tensor,
        a_zero_point: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero_point: Tensor | None,
        y_scale: Tensor,
        y_zero_point: Tensor | None = None,
    ) -> Steps:
        real = function(dequantized(a, a_scale, a_zero_point), dequantized(b, b_scale, b_zero_point))
        return _steps(real, y_scale, y_zero_point, a)


def _register_unary(op_type: str, function: Any, known: set[str]) -> None:
    @rounding_operator(op_type, domain=MICROSOFT)
    def unary(
        x: Tensor,
        x_scale: Tensor,
        x_zero_point: Tensor | None,
        y_scale: Tensor,
        y_zero_point: Tensor | None = None,
        **attributes: Any,
    ) -> Steps:
        require(attributes.keys() <= known, f"{op_type} with the attributes {sorted(attributes)}")
        real = dequantized(x, x_scale, x_zero_point)
        if attributes.pop("channels_last", 0):
            return _steps(function(real.movedim(-1, 1), **attributes).movedim(1, -1), y_scale, y_zero_point, x)
        return _steps(function(real, **attributes), y_scale, y_zero_point, x)


_POOLING = {"auto_pad", "ceil_mode", "channels_last", "count_include_pad", "kernel_shape", "pads", "strides"}
_register_binary("QLinearAdd", torch.add)
_register_binary("QLinearMul", torch.mul)
_register_unary("QLinearSigmoid", torch.sigmoid, set())
_register_unary("QLinearLeakyRelu", leaky_relu, {"alpha"})
_register_unary("QLinearAveragePool", average_pool, _POOLING)
_register_unary("QLinearGlobalAveragePool", global_average_pool, {"channels_last"})


@rounding_operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(y_scale: Tensor, y_zero_point: Tensor, *triples: Tensor, axis: int) -> Steps:
    parts = [dequantized(*triples[start : start + 3]) for start in range(0, len(triples), 3)]  # type: ignore[arg-type]
    return _steps(torch.cat(parts, axis), y_scale, y_zero_point, triples[0])
