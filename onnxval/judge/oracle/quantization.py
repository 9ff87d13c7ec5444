"""Quantized operators. Their integer arithmetic is exact; an element near a rounding tie may go either way."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir
import torch

from onnxval.interpreter.element_types import require
from onnxval.interpreter.ops.quantization import Steps, per_row, spread, unrounded
from onnxval.judge.oracle.estimates import UNIT, Estimate, half_unit
from onnxval.judge.oracle.rounding import stepped
from onnxval.judge.oracle.rules import Call, rule, total

# Kernels multiply by a reciprocal, or by a product of scales.
_RESCALED = 8 * UNIT
# Fused kernels fold the zero points into a constant, which leaves an error that does not shrink with the result.
_FUSED_STEPS = 2.0**-10


def _rounded(call: Call, steps: Steps, slack: torch.Tensor | None) -> Estimate:
    def levels(part: Steps, slack: torch.Tensor | None) -> Estimate:
        return stepped(call, lambda value: dataclasses.replace(part, value=value).rounded(), part.value, slack)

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


def _broadcast(call: Call, parameter: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return spread(parameter, like, call.attributes.get("axis", 1), call.attributes.get("block_size", 0))


def _relative_allowance(scale: Estimate) -> float:
    return 0.0 if scale.is_exact else float((scale.bound() / scale.held.abs()).nan_to_num(0).max())


@rule("QuantizeLinear")
def quantize(call: Call) -> Estimate:
    x, scale = call[0], call[1]
    require(all(item.is_exact for item in call.given[2:]), "a zero point that may go either way")
    steps = unrounded(call.node, call.helds)
    scales = _broadcast(call, scale.held, steps.value).abs()
    if call.is_exact and (torch.frexp(scales).mantissa == 0.5).all():
        # Dividing by a power of two is exact, so a tie has one right answer.
        return _rounded(call, steps, None)
    slack = steps.value.abs().nan_to_num_(0, 0).mul_(_RESCALED + 2 * half_unit(call.dtype) + _relative_allowance(scale))
    if not x.is_exact:
        slack += x.bound() / scales + _FUSED_STEPS
    return _rounded(call, steps, slack)


@rule("DequantizeLinear")
def dequantize(call: Call) -> Estimate:
    x, scale, zero_point = call[0], call[1], call.optional(2)
    dtype = ir.DataType(call.attributes.get("output_dtype") or scale.dtype or ir.DataType.FLOAT)
    value = call.run(call.helds)[0]
    shift = None if zero_point is None or zero_point.is_exact else _broadcast(call, zero_point.bound(), value)
    steps = total([x.allowance, shift])
    carried = None if steps is None else steps.to(value.device) * _broadcast(call, scale.held, value).abs()
    ties = None if x.ties is None else x.ties.to(value.device)
    return call.result(value, carried, 4 * UNIT + _relative_allowance(scale), dtype=dtype, ties=ties)


@rule("DynamicQuantizeLinear")
def quantize_dynamically(call: Call) -> list[Estimate]:
    x = call[0]
    steps = unrounded(call.node, call.helds)
    _, scale, zero_point = call.run(call.helds)
    # In steps: how far the input, and with it each end of the range, may lie from the estimate.
    reach = x.bound().max() / scale
    share = _RESCALED + 2 * reach / 255
    zero = Steps(-x.held.min().clamp(max=0) / scale, torch.zeros_like(zero_point), steps.dtype)
    zero_estimate = _rounded(call, zero, zero.value * share + reach)
    levels = _rounded(call, steps, steps.value.abs().mul_(share).add_(x.bound() / scale))
    if zero_estimate.spread is not None:
        levels.spread = levels.bound() + zero_estimate.spread
        levels.ties = levels.spread > 0
    return [
        levels,
        call.result(scale, None if x.is_exact else scale * share, _RESCALED, nan_is_open=True),
        zero_estimate,
    ]


@rule("MatMulInteger ConvInteger")
def integer_product(call: Call) -> Estimate:
    value = call.run(call.helds)[0]
    if call.is_exact:
        return call.unrounded(value)
    x, w, x_zero, w_zero = (call.optional(position) for position in range(4))
    assert x is not None and w is not None
    require(w.is_exact and (w_zero is None or w_zero.is_exact), "integer weights that may go either way")
    is_matrix = call.node.op_type == "MatMulInteger"
    shifts = x.bound() + (0 if x_zero is None else per_row(x_zero.bound()))
    offsets = 0 if w_zero is None else w_zero.held if is_matrix else spread(w_zero.held, w.held, 0)
    operands = shifts, (w.held.float() - offsets).abs_()
    product = call.inner("MatMul" if is_matrix else "Conv", x, w, **call.attributes)
    return call.unrounded(value, product.run(operands)[0])


@rule(
    "QLinearConv QLinearMatMul QGemm QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearAveragePool "
    "QLinearGlobalAveragePool QLinearConcat"
)
def quantized_operator(call: Call) -> Estimate:
    require(call.is_exact, f"an allowance through {call.node.op_type}")
    steps = unrounded(call.node, call.helds)
    if not isinstance(steps, Steps):
        return call.result(steps, relative=_RESCALED)
    return _rounded(call, steps, steps.value.abs().mul_(_RESCALED + 4 * half_unit(call.dtype)).add_(_FUSED_STEPS))
