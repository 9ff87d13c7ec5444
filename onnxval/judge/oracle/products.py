"""Convolutions and matrix products, in units of u * (|W| * |x| + |b|)."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from onnxval.interpreter.element_types import require
from onnxval.interpreter.ops.quantization import n_bit_weights
from onnxval.judge.difference import is_float
from onnxval.judge.oracle.estimates import Estimate
from onnxval.judge.oracle.rules import Call, rule
from onnxval.judge.oracle.sums import drift_units

_UNITS = 32
# Weights folded or biases added in a half type take a rounding of that type each.
_HALF_UNITS = 3
# Winograd and FFT algorithms spread an element's error over its plane: units of the plane's largest magnitude.
_SPREAD_UNITS = 8
# TF32 keeps ten bits of each factor. Rounding costs this share of the magnitude, and truncating that of the result too.
_TF32 = 2.0**-10
# Six standard deviations of a uniform error, in steps of 1/127 of the largest activation.
_INT8_NOISE = 6 / math.sqrt(12) / 127
_SAMPLE = 4096
# An allowance as large as the result is the input's doing, not cancellation's, once the input is this uncertain.
_BLURRED = 0.01

Contraction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@rule("Conv ConvTranspose")
def convolution(call: Call) -> Estimate:
    w = call[1].held
    kernel = math.prod(w.shape[2:])
    channels = w.shape[1] if call.node.op_type == "Conv" else len(w) // call.attributes.get("group", 1)
    shape = -1, *[1] * (w.ndim - 2)
    bias = call.optional(2)
    addend = bias and Estimate(bias.held.reshape(shape), bias.dtype, bias.bound().reshape(shape))
    spreads = kernel > 1 and channels > 1
    return _product(call, lambda x, w: call.run([x, w])[0], channels * kernel, addend, spreads)


@rule("MatMul")
def matrix_product(call: Call) -> Estimate:
    return _product(call, lambda a, b: call.run([a, b])[0], call[0].held.shape[-1])


@rule("Gemm")
def general_matrix_product(call: Call) -> Estimate:
    c, beta = call.optional(2), abs(call.attributes.get("beta", 1.0))
    addend = Estimate(c.held * beta, c.dtype, None if c.is_exact else c.bound() * beta) if c and beta else None
    terms = call[0].held.shape[0 if call.attributes.get("transA") else 1]
    return _product(call, lambda a, b: call.run([a, b])[0].abs_(), terms, addend)


@rule("Einsum")
def einstein_sum(call: Call) -> Estimate:
    helds = call.helds
    terms = call.run([torch.ones_like(held) for held in helds])[0]
    count = int(terms.max()) if terms.numel() else 0
    if len(helds) == 2:
        return _product(call, lambda a, b: call.run([a, b])[0], count)
    require(call.is_exact, "an allowance through this Einsum")
    share = call.units(_UNITS + drift_units(count), _HALF_UNITS) + call.arithmetic.tf32 * _TF32 * 2 * (len(helds) - 1)
    value = call.run(call.values)[0]
    return call.result(value, call.run([held.abs() for held in helds])[0] * share if is_float(value) else None)


@rule("MatMulNBits")
def n_bit_product(call: Call) -> Estimate:
    layout = {name: call.attributes.get(name, 4) for name in ("K", "N", "block_size", "bits")}
    unpacked = n_bit_weights(call.held(1), call.held(2), call.held(3), call.held(4), **layout)
    weights = call.result(unpacked.T, relative=call.units(2))
    product = call.step("MatMul", call[0], weights)
    return product if call.optional(5) is None else call.step("Add", product, call[5])


def _product(
    call: Call, contract: Contraction, terms: int, addend: Estimate | None = None, spreads: bool = False
) -> Estimate:
    """`contract` is the operator without its addend, on operands that are not negative."""
    a, b = call[0], call[1]
    value = call.run(call.values)[0]
    if not is_float(value):
        require(call.is_exact, "an allowance through a product of integers")
        return call.unrounded(value)
    result = call.result(value)
    del value

    # Once a sum holds attention's few large terms, it drops the many tiny ones whole.
    absorbed = terms / 8 if terms > _UNITS and _is_softmax(a) else 0
    plain = call.units(_UNITS + math.sqrt(terms) + absorbed, _HALF_UNITS)
    # Terms of one sign add up without cancelling, so a long sum's roundings grow with the result itself.
    growth = math.sqrt(terms) + (drift_units(terms) if terms > 4 * _UNITS and _is_flat(a) and _is_flat(b) else 0)
    share, relative = plain, call.units(growth)
    if call.arithmetic.tf32 and not call.units(0, 1):
        share, relative = share + _TF32, relative + _TF32
        result.precision, result.widening = "tf32", share / plain
    if call.arithmetic.low_precision:
        share, relative = share + 2.0**-10, relative + 2.0**-11 * 1.5 * math.sqrt(terms)
        result.precision, result.widening = "low-precision", share / plain
    result.relative += relative

    size_a, size_b = a.held.abs(), b.held.abs()
    errors_a = size_a * (share + a.relative + b.relative)
    if a.spread is not None:
        errors_a += a.spread
    spread = contract(errors_a.add_(a.floor) if a.floor else errors_a, size_b)
    if b.spread is not None or b.floor:
        spread += contract(size_a + a.bound(), Estimate(b.held, b.dtype, b.spread, floor=b.floor).bound())
    if spreads and spread.numel():
        largest = spread.flatten(2).amax(2)
        if not largest.isfinite().all():
            largest = spread.flatten(2).nan_to_num(0, 0).amax(2)
        own_share = call.units(_SPREAD_UNITS, 1 / 8) / (share + a.relative + b.relative)
        spread += (largest * own_share).reshape(*largest.shape, *[1] * (spread.ndim - 2))
    if addend is not None:
        spread += addend.held.abs() * plain + addend.bound()
    if a.spread is not None and a.spread.mean() > size_a.mean() * _BLURRED:
        is_vacuous = spread.mean() > result.held.abs().mean()
        require(not is_vacuous, "the allowance carried through this fused region is as large as the result")
    if call.arithmetic.low_precision and size_a.numel():
        spread += _int8_noise(contract, size_a, size_b)
    result.spread = spread
    return result


def _is_flat(operand: Estimate) -> bool:
    """Whether neighbouring elements are mostly equal and not zero, so that the products repeat."""
    flat = operand.held.reshape(-1)
    step = max(1, len(flat) // _SAMPLE)
    first, second = flat[:-1:step], flat[1::step]
    return 4 * int(torch.count_nonzero((first == second) & (first != 0))) > len(first)


def _is_softmax(operand: Estimate) -> bool:
    """Whether the first row holds probabilities."""
    row = operand.held[(0,) * (operand.held.ndim - 1)] if operand.held.numel() else operand.held
    return abs(float(row.sum()) - 1) < 0.01 and float(row.min()) >= 0


def _int8_noise(contract: Contraction, activations: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Rounding errors of activations are independent, so they add in squares: their worst case would hide any fault."""
    return contract(torch.ones_like(activations), weights.square()).sqrt_().mul_(activations.max() * _INT8_NOISE)
