"""Quantizing, dequantizing and exact integer products.

An operator that ends by rounding is written as a function that returns `Steps`, its real result before that rounding.
`unrounded(node, inputs)` gives it to the oracle; the table's entry rounds it. Real arithmetic has the scales' type.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.interpreter.element_types import FLOAT8_TYPES, as_given, require, tensors_only, torch_type
from onnxval.interpreter.geometry import along, positive_axis
from onnxval.interpreter.ops.creation import plain_numbers, to_float8
from onnxval.interpreter.ops.linear import conv
from onnxval.interpreter.table import Table, evaluate, operator
from onnxval.interpreter.tensors import TORCH_TYPES, Device, numpy_type, to_numpy

MICROSOFT = "com.microsoft"
UNROUNDED = Table(types=as_given, module="onnxval.interpreter.ops")
_CONV_ATTRIBUTES = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}


@dataclass(frozen=True)
class Steps:
    """A real result in units of the output's scale, which becomes saturate(round(value) + zero_point) in `dtype`."""

    value: Tensor
    zero_point: Tensor
    dtype: np.dtype[Any]
    saturate: int = 1

    def rounded(self) -> Any:
        dtype = TORCH_TYPES.get(self.dtype)
        if dtype is not None and dtype in FLOAT8_TYPES:
            return to_float8(self.value + self.zero_point, dtype, self.saturate)
        require("int" in self.dtype.name, f"quantizing to {self.dtype.name}")
        limits = ml_dtypes.iinfo(self.dtype)
        # The specification leaves NaN open; ONNX Runtime's CPU provider gives the lowest value.
        levels = (self.value.round() + self.zero_point).nan_to_num(limits.min).clamp(limits.min, limits.max).int()
        return to_numpy(levels).astype(self.dtype) if dtype is None else levels.to(dtype)


def unrounded(node: ir.Node, inputs: Sequence[Any]) -> Any:
    """The Steps behind the node's first output (QGemm without an output scale: the tensor itself)."""
    return evaluate(node, inputs, UNROUNDED)[0]


def rounding_operator(op_type: str, since: int = 1, domain: str = "") -> Callable[[Any], Any]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def rounded(*inputs: Any, **keywords: Any) -> tuple[Any, ...]:
            results = as_given(function, inputs, keywords)
            return tuple(result.rounded() if isinstance(result, Steps) else result for result in results)

        operator(op_type, since, domain, types=as_given)(rounded)
        return UNROUNDED.operator(op_type, since, domain)(function)

    return register


def spread(parameter: Any, x: Tensor, axis: int = 1, block_size: int = 0) -> Tensor:
    """A scale or zero point (None is 0) for a whole tensor, each slice or each block, shaped to broadcast over x."""
    if parameter is None:
        return torch.zeros((), dtype=torch.int32, device=x.device)
    values = plain_numbers(parameter, x.device)
    if values.numel() == 1:
        return values.reshape(())
    axis = positive_axis(axis, x.ndim)
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return along(values, axis, x.ndim)


def dequantized(x: Tensor, scale: Any, zero_point: Any, axis: int = 1, block_size: int = 0) -> Tensor:
    scale, zero_point = (spread(parameter, x, axis, block_size) for parameter in (scale, zero_point))
    return (x.to(scale.dtype) - zero_point.to(scale.dtype)) * scale


@rounding_operator("QuantizeLinear", since=10)
@rounding_operator("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Tensor,
    scale: Any,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Steps:
    require(precision in (0, ir.DataType.FLOAT), f"precision={precision}")
    dtype = ir.DataType(output_dtype or ir.DataType.UINT8).numpy() if zero_point is None else numpy_type(zero_point)
    values, scales = plain_numbers(x, x.device), spread(scale, x, axis, block_size)
    real = torch.promote_types(torch.promote_types(values.dtype, scales.dtype), torch.float32)
    return Steps(values.to(real) / scales.to(real), spread(zero_point, x, axis, block_size), dtype, saturate)


@operator("DequantizeLinear", since=10, types=as_given)
@operator("DequantizeLinear", domain=MICROSOFT, types=as_given)
def dequantize_linear(
    x: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    device: Device = "cpu",
) -> Tensor:
    require(output_dtype or isinstance(scale, Tensor), "DequantizeLinear with no output type")
    y = dequantized(plain_numbers(x, device), scale, zero_point, axis, block_size)
    return y if y.dtype == torch.float64 else y.to(torch_type(output_dtype) if output_dtype else scale.dtype)


@rounding_operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Tensor) -> tuple[Steps, Tensor, Tensor]:
    require(x.numel(), "DynamicQuantizeLinear of an empty tensor")
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    # A tensor as divisor, since CUDA multiplies by the reciprocal of a number. All zeros: 1, as in ONNX Runtime.
    scale = torch.where(low == high, 1, (high - low) / x.new_tensor(255))
    zero_point = (-low / scale).clamp(0, 255).round().to(torch.uint8)
    return Steps(x / scale, zero_point, np.dtype(np.uint8)), scale, zero_point


def per_row(parameter: Tensor) -> Tensor:
    """A left operand's scale or zero point, where a vector has one value for each row."""
    return parameter[:, None] if parameter.ndim == 1 and len(parameter) > 1 else parameter


def _centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """In float64, where sums of products of 8-bit integers are exact on every device."""
    require(isinstance(x, Tensor) and not x.is_floating_point(), "an integer product of other values")
    return x.double() if zero_point is None else x.double().sub_(zero_point)


def _as_int32(y: Tensor) -> Tensor:
    return y.long().int()


@operator("MatMulInteger", since=10, types=tensors_only)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return _as_int32(_centred(a, None if a_zero_point is None else per_row(a_zero_point)) @ _centred(b, b_zero_point))


@operator("ConvInteger", since=10, types=tensors_only)
def conv_integer(
    x: Tensor, w: Tensor, x_zero_point: Tensor | None = None, w_zero_point: Tensor | None = None, **attributes: Any
) -> Tensor:
    require(attributes.keys() <= _CONV_ATTRIBUTES, f"a convolution with the attributes {sorted(attributes)}")
    return _as_int32(conv(_centred(x, spread(x_zero_point, x)), _centred(w, spread(w_zero_point, w, 0)), **attributes))


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """At full accuracy, which every accuracy_level permits."""
    weights = n_bit_weights(b, scales, zero_points, g_idx, K=K, N=N, block_size=block_size, bits=bits)
    y = a @ weights.T
    return y if bias is None else y + bias


def n_bit_weights(
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int,
) -> Tensor:
    """The [N, K] weights of a MatMulNBits in the scales' type."""
    require(bits in (2, 4, 8), f"bits={bits}")

    def unpacked(packed: Tensor) -> Tensor:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
        return ((packed.reshape(N, -1, 1) >> shifts) & (2**bits - 1)).flatten(1)

    blocks = torch.arange(K, device=b.device) // block_size if g_idx is None else g_idx[:K].long()
    weights = unpacked(b)[:, :K].to(scales.dtype)
    if zero_points is None:
        weights -= 2 ** (bits - 1)
    else:
        weights -= (zero_points.reshape(N, -1) if zero_points.is_floating_point() else unpacked(zero_points))[:, blocks]
    return weights.mul_(scales.reshape(N, -1)[:, blocks])
