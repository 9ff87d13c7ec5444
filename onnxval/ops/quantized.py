"""Operators from quantized values to quantized values, each as its real result before the final rounding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics import margins
from onnxval.numerics.convert import numpy_type
from onnxval.numerics.margins import Site, counted, element_at, listed
from onnxval.ops.activations import leaky_relu
from onnxval.ops.core.call import Call
from onnxval.ops.core.decision import Decision, Observed
from onnxval.ops.core.element_types import require, widen
from onnxval.ops.core.estimates import Estimate, half_unit
from onnxval.ops.core.geometry import along
from onnxval.ops.core.readings import either
from onnxval.ops.core.record import MICROSOFT, Op, Trait
from onnxval.ops.pooling import average_pool, whole_window_average
from onnxval.ops.quantization import (
    FUSED_STEPS,
    RESCALED,
    Steps,
    conv_integer,
    dequantized,
    matmul_integer,
    per_row,
    rounded_estimate,
    rounding_steps,
    spread,
    unrounded,
)
from onnxval.ops.reductions import global_average_pool
from onnxval.ops.softmax import softmax
from onnxval.report import Flip

_POOLING = {"auto_pad", "ceil_mode", "channels_last", "count_include_pad", "kernel_shape", "pads", "strides"}


def _steps(real: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Steps:
    """Without a zero point, the output has the type of `like`."""
    dtype = numpy_type(like if zero_point is None else zero_point)
    return Steps(real / spread(scale, real), spread(zero_point, real), dtype)


def _rescaled(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero_point: Tensor) -> Steps:
    """As ONNX Runtime does it: the integer sums times one combined factor."""
    require(y_scale.numel() == 1 and not y_zero_point.is_floating_point(), "an output not quantized by one integer")
    factor = scale / spread(y_scale, sums)
    return Steps(sums.to(factor.dtype) * factor, spread(y_zero_point, sums), numpy_type(y_zero_point))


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


def qlinear_concat(y_scale: Tensor, y_zero_point: Tensor, *triples: Tensor, axis: int) -> Steps:
    parts = [dequantized(*triples[start : start + 3]) for start in range(0, len(triples), 3)]  # type: ignore[arg-type]
    return _steps(torch.cat(parts, axis), y_scale, y_zero_point, triples[0])


def qlinear_where(condition: Tensor, *inputs: Tensor) -> Steps:
    real = torch.where(condition, dequantized(*inputs[:3]), dequantized(*inputs[3:6]))  # type: ignore[arg-type]
    return _steps(real, inputs[6], inputs[7], inputs[0])


def qlinear_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor,
    *,
    axis: int = -1,
    node: ir.Node,
    opset: int,
) -> Steps:
    """Its attribute `opset`, that of the Softmax, has the name of the keyword for the node's own."""
    real = softmax(dequantized(x, x_scale, x_zero_point), axis=axis, opset=node.attributes.get_int("opset", 13))
    return _steps(real, y_scale, y_zero_point, x)


def _whole_reciprocal(call: Call) -> str | None:
    reciprocal = float(1 / call[3].held)
    if reciprocal == int(reciprocal):
        return None
    return (
        f"ONNX Runtime's QLinearSoftmax multiplies by {int(reciprocal)}, where one over its scale is {reciprocal:.9g}."
    )


def _allowance(call: Call) -> Estimate:
    require(call.is_exact, f"an allowance through {call.node.op_type}")
    steps = unrounded(call.op, call.node, call.helds)
    if not isinstance(steps, Steps):
        return call.result(steps, relative=RESCALED)
    return rounded_estimate(call, steps, steps.value.abs().mul_(RESCALED + 4 * half_unit(call.dtype)).add_(FUSED_STEPS))


def _flips(node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
    """The value before rounding is never seen, so these flips give the two levels and have no margin.

    Once the integer inputs differ, so must the output: that is an echo of an earlier flip.
    """
    results = reference.outputs[0], candidate.outputs[0]
    if margins.is_float(results[0]) or results[0].shape != results[1].shape:
        return []
    changed = np.flatnonzero(results[0] != results[1])
    if not len(changed) or not all(map(np.array_equal, reference.inputs, candidate.inputs)):
        return []
    close = np.abs(results[0].flat[changed].astype(np.int64) - results[1].flat[changed]) <= 1
    flips = []
    for at in listed(close):
        element = element_at(changed[at], results[0].shape)
        levels = float(results[0][element]), float(results[1][element])
        subject = f"from the same inputs, element {list(element)} rounds to"
        flip = Site.of(node, *results).crossing("round", element, subject, levels, sum(levels) / 2, noun="step at")
        flip.margin_ulps, flip.close = None, bool(close[at])
        flips.append(flip)
    return counted(flips, len(changed))


_requantizing = partial(
    Op, domain=MICROSOFT, types=rounding_steps, allowance=_allowance, decision=Decision(_flips), traits=Trait.QUANTIZED
)


def _binary(op_type: str, function: Any) -> Op:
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

    return _requantizing(op_type, binary, output_scale=6)


def _unary(op_type: str, function: Any, known: set[str]) -> Op:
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

    return _requantizing(op_type, unary, output_scale=3)


def _chosen_divisor(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    if not (call.attributes.get("ceil_mode") and call.attributes.get("count_include_pad")):
        return list(estimates)
    whole = replace(call, op=_unary(call.node.op_type, whole_window_average, _POOLING)).estimate()
    return either(
        (estimates, "as AveragePool does, it does not count what ceil_mode adds beyond the padding"),
        (whole, "as ONNX Runtime's quantized kernel does, it counts what ceil_mode adds beyond the padding"),
        observed,
    )


def known_by_name(domain: str, op_type: str) -> Op | None:
    """What the name says of a quantized operator that has no record, such as QLinearReduceMean."""
    if op_type.startswith("QLinear") and domain in ("", MICROSOFT):
        return _requantizing(op_type, domain=domain, output_scale=3)
    marks = "QuantizeLinear", "quantizeLinear", "QLinear", "Integer", "NBits", "QGemm"
    return Op(op_type, domain=domain, traits=Trait.QUANTIZED) if any(mark in op_type for mark in marks) else None


OPS = [
    _requantizing("QLinearConv", qlinear_conv, domain="", since=10, output_scale=6),
    _requantizing("QLinearMatMul", qlinear_matmul, domain="", since=10, output_scale=6),
    _requantizing("QGemm", qgemm, output_scale=7),
    _requantizing("QLinearConcat", qlinear_concat, output_scale=0),
    _requantizing("QLinearWhere", qlinear_where, output_scale=7),
    _requantizing("QLinearSoftmax", qlinear_softmax, output_scale=3, departure=_whole_reciprocal),
    _binary("QLinearAdd", torch.add),
    _binary("QLinearMul", torch.mul),
    _unary("QLinearSigmoid", torch.sigmoid, set()),
    _unary("QLinearLeakyRelu", leaky_relu, {"alpha"}),
    replace(_unary("QLinearAveragePool", average_pool, _POOLING), choice=_chosen_divisor),
    _unary("QLinearGlobalAveragePool", global_average_pool, {"channels_last"}),
]
