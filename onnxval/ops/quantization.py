"""Quantizing, dequantizing and exact integer products.

The semantics of an operator that ends by rounding return `Steps`, its real result before that rounding, in the scales'
type. The adapter `rounding_steps` rounds them; the oracle lets an element near a tie go either way.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics.convert import TORCH_TYPES, Device, numpy_type, to_numpy, to_torch
from onnxval.numerics.margins import Array, widen
from onnxval.ops.core.allowances import nan_input, stepped
from onnxval.ops.core.call import Call, total
from onnxval.ops.core.cutting import Axes, Shapes, attribute, input_ranks
from onnxval.ops.core.decision import Decision, Observed
from onnxval.ops.core.element_types import (
    FLOAT8_TYPES,
    as_given,
    plain_numbers,
    require,
    tensors_only,
    to_float8,
    torch_type,
)
from onnxval.ops.core.estimates import UNIT, Estimate, half_unit
from onnxval.ops.core.evaluation import run_semantics
from onnxval.ops.core.geometry import along, positive_axis
from onnxval.ops.core.record import MICROSOFT, Op, Trait
from onnxval.ops.elementwise import ADD
from onnxval.ops.indexing import checked_indices, gather
from onnxval.ops.products import CONV, MATMUL, conv
from onnxval.ops.rounding import Rounding, nearest_half

_CONV_ATTRIBUTES = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}
# Kernels multiply by a reciprocal, or by a product of scales.
RESCALED = 8 * UNIT
# Fused kernels fold the zero points into a constant, which leaves an error that does not shrink with the result.
FUSED_STEPS = 2.0**-10

_FP4 = 0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4
_NF4 = (
    *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1),
)
# What each of bitsandbytes' 4-bit codes stands for, by MatMulBnb4's quant_type.
_BNB4_LEVELS: dict[int, tuple[float, ...]] = {0: (*_FP4, *(-level for level in _FP4)), 1: _NF4}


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


def rounding_steps(function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(
        result.rounded() if isinstance(result, Steps) else result for result in as_given(function, inputs, keywords)
    )


def unrounded(op: Op, node: ir.Node, inputs: Sequence[Any]) -> Any:
    """The Steps behind the node's first output (QGemm without an output scale: the tensor itself)."""
    return run_semantics(replace(op, types=as_given), node, inputs)[0]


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


def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return _as_int32(_centred(a, None if a_zero_point is None else per_row(a_zero_point)) @ _centred(b, b_zero_point))


def conv_integer(
    x: Tensor, w: Tensor, x_zero_point: Tensor | None = None, w_zero_point: Tensor | None = None, **attributes: Any
) -> Tensor:
    require(attributes.keys() <= _CONV_ATTRIBUTES, f"a convolution with the attributes {sorted(attributes)}")
    return _as_int32(conv(_centred(x, spread(x_zero_point, x)), _centred(w, spread(w_zero_point, w, 0)), **attributes))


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


def matmul_bnb4(
    a: Tensor, b: Tensor, absmax: Tensor, *, K: int, N: int, block_size: int, quant_type: int, transB: int = 1
) -> Tensor:
    require(transB == 1, "weights that are not transposed")
    return a @ bnb4_weights(b, absmax, K=K, N=N, block_size=block_size, quant_type=quant_type).T


def bnb4_weights(b: Tensor, absmax: Tensor, *, K: int, N: int, block_size: int, quant_type: int) -> Tensor:
    """The [N, K] weights of a MatMulBnb4. A byte's high half comes first, and blocks run on across rows."""
    require(quant_type in _BNB4_LEVELS, f"quant_type={quant_type}")
    levels = torch.tensor(_BNB4_LEVELS[quant_type], dtype=torch.float32).to(absmax)
    codes = torch.stack([b >> 4, b & 15], -1).flatten()[: N * K]
    return (levels[codes.int()] * absmax.flatten().repeat_interleave(block_size)[: N * K]).reshape(N, K)


def gather_block_quantized(
    data: Any,
    indices: Tensor,
    scales: Tensor,
    zero_points: Any = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """uint8 data packs its levels along the last axis, and is centred where it has no zero points."""
    is_packed, axis = isinstance(data, Tensor), positive_axis(quantize_axis, data.ndim)
    require(gather_axis % data.ndim != axis, "a gather along the quantized axis")

    def levels(x: Any) -> Tensor:
        if not is_packed:
            rows = checked_indices(indices, x.shape[gather_axis]).cpu().numpy()
            return plain_numbers(np.take(x, rows, gather_axis), scales.device)
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=x.device)
        return ((gather(x, indices, axis=gather_axis)[..., None] >> shifts) & (2**bits - 1)).flatten(-2)

    values, factors = levels(data), plain_numbers(gather(scales, indices, axis=gather_axis), scales.device)
    axis += (indices.ndim - 1) * (axis > gather_axis % data.ndim)
    blocks = torch.arange(values.shape[axis], device=values.device) // block_size
    centres = 2 ** (bits - 1) * is_packed if zero_points is None else levels(zero_points).index_select(axis, blocks)
    return ((values.to(factors.dtype) - centres) * factors.index_select(axis, blocks)).to(scales.dtype)


def _gathered_allowance(call: Call) -> Estimate:
    require(call.is_exact, "an allowance through GatherBlockQuantized")
    return call.result(call.run(call.helds)[0], relative=call.units(4))


def rounded_estimate(call: Call, steps: Steps, slack: Tensor | None) -> Estimate:
    def levels(part: Steps, slack: Tensor | None) -> Estimate:
        return stepped(call, lambda value: replace(part, value=value).rounded(), part.value, slack)

    if slack is None or steps.dtype.kind not in "iu" or steps.value.ndim == 0:
        return levels(steps, slack)
    # Few elements lie near a tie, and only those are rounded both ways.
    result = call.unrounded(steps.rounded())
    is_clear = steps.value.round().sub_(steps.value).abs_().add_(slack) < 0.5
    near = is_clear.logical_not_().nonzero(as_tuple=True)
    zero_points = steps.zero_point.expand(steps.value.shape)[near]
    jumps = levels(Steps(steps.value[near], zero_points, steps.dtype), slack[near]).spread
    if jumps is not None:
        result.spread = jumps.new_zeros(steps.value.shape).index_put_(near, jumps)
        result.ties = result.spread > 0
    return result


def _broadcast(call: Call, parameter: Tensor, like: Tensor) -> Tensor:
    return spread(parameter, like, call.attributes.get("axis", 1), call.attributes.get("block_size", 0))


def _relative_allowance(scale: Estimate) -> float:
    return 0.0 if scale.is_exact else float((scale.bound() / scale.held.abs()).nan_to_num(0).max())


def _quantize_allowance(call: Call) -> Estimate:
    x, scale = call[0], call[1]
    require(all(item.is_exact for item in call.given[2:]), "a zero point that may go either way")
    steps = unrounded(call.op, call.node, call.helds)
    scales = _broadcast(call, scale.held, steps.value).abs()
    if call.is_exact and (torch.frexp(scales).mantissa == 0.5).all():
        # Dividing by a power of two is exact, so a tie has one right answer.
        return rounded_estimate(call, steps, None)
    slack = steps.value.abs().nan_to_num_(0, 0).mul_(RESCALED + 2 * half_unit(call.dtype) + _relative_allowance(scale))
    if not x.is_exact:
        slack += x.bound() / scales + FUSED_STEPS
    return rounded_estimate(call, steps, slack)


def _dequantize_allowance(call: Call) -> Estimate:
    x, scale, zero_point = call[0], call[1], call.optional(2)
    dtype = ir.DataType(call.attributes.get("output_dtype") or scale.dtype or ir.DataType.FLOAT)
    value = call.run(call.helds)[0]
    shift = None if zero_point is None or zero_point.is_exact else _broadcast(call, zero_point.bound(), value)
    steps = total([x.allowance, shift])
    carried = None if steps is None else steps.to(value.device) * _broadcast(call, scale.held, value).abs()
    ties = None if x.ties is None else x.ties.to(value.device)
    if call.arithmetic.storage:
        # OpenVINO scales first and then shifts, by factors from the ends of the range. Their roundings do not cancel.
        offset = 0.0 if zero_point is None else _broadcast(call, zero_point.held.float(), value).abs()
        slack = offset * call.units(4, 2) + 256 * call.units(4)
        carried = total([carried, _broadcast(call, scale.held, value).abs() * slack])
    return call.result(value, carried, 4 * UNIT + _relative_allowance(scale), dtype=dtype, ties=ties)


def _dynamic_allowance(call: Call) -> list[Estimate]:
    x = call[0]
    steps = unrounded(call.op, call.node, call.helds)
    _, scale, zero_point = call.run(call.helds)
    # In steps: how far the input, and with it each end of the range, may lie from the estimate.
    reach = x.bound().max() / scale
    share = RESCALED + call.units(0, 6) + 2 * reach / 255
    zero = Steps(-x.held.min().clamp(max=0) / scale, torch.zeros_like(zero_point), steps.dtype)
    zero_estimate = rounded_estimate(call, zero, zero.value * share + reach)
    levels = rounded_estimate(call, steps, steps.value.abs().mul_(share).add_(x.bound() / scale))
    if zero_estimate.spread is not None:
        levels.spread = levels.bound() + zero_estimate.spread
        levels.ties = levels.spread > 0
    return [
        levels,
        call.result(scale, None if x.is_exact else scale * share, RESCALED, nan_is_open=True),
        zero_estimate,
    ]


def _integer_product_allowance(call: Call) -> Estimate:
    value = call.run(call.helds)[0]
    if call.is_exact:
        return call.unrounded(value)
    x, w, x_zero, w_zero = (call.optional(position) for position in range(4))
    assert x is not None and w is not None
    is_matrix = call.node.op_type == "MatMulInteger"

    def per_weight(values: Tensor) -> Tensor:
        return values if is_matrix else spread(values, w.held, 0)

    product = call.inner(MATMUL if is_matrix else CONV, x, w, **call.attributes)
    shifts = x.bound() + (0 if x_zero is None else per_row(x_zero.bound()))
    weights = w.held.float() - (0 if w_zero is None else per_weight(w_zero.held))
    error = product.run((shifts, weights.abs_()))[0]
    # Weights that the graph itself quantizes, and a runtime folds away, may have ties of their own.
    if not (w.is_exact and (w_zero is None or w_zero.is_exact)):
        levels = x.held.float() - (0 if x_zero is None else per_row(x_zero.held))
        weight_shifts = w.bound() + (0 if w_zero is None else per_weight(w_zero.bound()))
        error += product.run((levels.abs_() + shifts, weight_shifts))[0]
    return call.unrounded(value, error)


def _n_bit_allowance(call: Call) -> Estimate:
    layout = {name: call.attributes.get(name, 4) for name in ("K", "N", "block_size", "bits")}
    unpacked = n_bit_weights(call.held(1), call.held(2), call.held(3), call.held(4), **layout)
    weights = call.result(unpacked.T, relative=call.units(2))
    product = call.step(MATMUL, call[0], weights)
    return product if call.optional(5) is None else call.step(ADD, product, call[5])


def _bnb4_allowance(call: Call) -> Estimate:
    layout = {name: call.attributes[name] for name in ("K", "N", "block_size", "quant_type")}
    unpacked = bnb4_weights(call.held(1), call.held(2), **layout)
    return call.step(MATMUL, call[0], call.result(unpacked.T, relative=call.units(2)))


def _scale_of_each_element(node: ir.Node, side: Observed) -> Array:
    layout = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
    return to_numpy(spread(to_torch(side.inputs[1]), to_torch(widen(side.inputs[0])), *layout))


def _signature(node: onnx.NodeProto, shapes: Shapes) -> str:
    ranks, axis = input_ranks(node, shapes), attribute(node, "axis", 1)
    letters = string.ascii_lowercase[: ranks[0]]
    scales = letters[axis] if -len(letters) <= axis < len(letters) else "-"
    return f"{letters},{scales},{scales}>{letters}" if ranks[1] == 1 else "*>*"


_QUANTIZE = Op(
    "QuantizeLinear",
    quantize_linear,
    since=10,
    types=rounding_steps,
    allowance=_quantize_allowance,
    undefined=nan_input,
    decision=Decision(Rounding(nearest_half, _scale_of_each_element).flips),
    axes=Axes(_signature),
    traits=Trait.QUANTIZED | Trait.QUANTIZES | Trait.CONVERTS,
    output_scale=1,
)
_DEQUANTIZE = Op(
    "DequantizeLinear",
    dequantize_linear,
    since=10,
    types=as_given,
    allowance=_dequantize_allowance,
    axes=Axes(_signature),
    traits=Trait.QUANTIZED | Trait.DEQUANTIZES | Trait.CONVERTS,
)
_integer_product = partial(
    Op, since=10, types=tensors_only, allowance=_integer_product_allowance, traits=Trait.QUANTIZED
)

OPS = [
    _QUANTIZE,
    _DEQUANTIZE,
    *(replace(op, domain=MICROSOFT, since=1) for op in (_QUANTIZE, _DEQUANTIZE)),
    Op(
        "DynamicQuantizeLinear",
        dynamic_quantize_linear,
        since=11,
        types=rounding_steps,
        allowance=_dynamic_allowance,
        decision=Decision(
            Rounding(nearest_half, lambda node, side: side.outputs[1].reshape(())).flips, outputs_needed=(0, 1)
        ),
        traits=Trait.QUANTIZED | Trait.QUANTIZES,
    ),
    _integer_product("MatMulInteger", matmul_integer, axes=MATMUL.axes),
    _integer_product("ConvInteger", conv_integer),
    Op(
        "GatherBlockQuantized",
        gather_block_quantized,
        domain=MICROSOFT,
        types=as_given,
        allowance=_gathered_allowance,
        traits=Trait.QUANTIZED,
    ),
    Op("MatMulBnb4", matmul_bnb4, domain=MICROSOFT, allowance=_bnb4_allowance, traits=Trait.QUANTIZED),
    Op("MatMulNBits", matmul_n_bits, domain=MICROSOFT, allowance=_n_bit_allowance, traits=Trait.QUANTIZED),
]
