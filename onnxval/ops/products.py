"""Matrix products and convolutions, whose allowance is in units of u * (|W| * |x| + |b|).

Convolutions are built from matrix products. torch's own are slow in float64 and unfold whole images there, and cuDNN
may choose Winograd or FFT algorithms, whose errors are not those of a sum of products.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from onnxval.numerics.difference import is_float
from onnxval.numerics.float16 import SMALLEST
from onnxval.ops.core.call import Call, Rule
from onnxval.ops.core.cutting import Axes, Cut, Shapes, attribute, input_ranks
from onnxval.ops.core.element_types import require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.geometry import Window, along, chunk_elements, pad_ends, transposed_window, window
from onnxval.ops.core.record import Op, Trait, Triton
from onnxval.ops.core.sums import drift_units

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

Contraction = Callable[[Tensor, Tensor], Tensor]


def _contract(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    first = operands[0]
    if first.is_floating_point():
        return function(*operands)
    # CUDA has no integer matrix product.
    return function(*(operand.cpu() for operand in operands)).to(first.device, first.dtype)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _contract(torch.matmul, a, b)


def einsum(*operands: Tensor, equation: str) -> Tensor:
    return _contract(lambda *tensors: torch.einsum(equation.replace(" ", ""), *tensors), *operands)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.ndim == 2, "Gemm of a vector or of a batch")
    require(a.is_floating_point() or alpha == beta == 1, "Gemm of integers with alpha or beta")
    y = matmul(a.T if transA else a, b.T if transB else b)
    if alpha != 1:
        y = alpha * y
    return y if c is None or beta == 0 else y + (c if beta == 1 else beta * c)


def det(x: Tensor) -> Tensor:
    return torch.linalg.det(x)


def _kernel_shape(w: Tensor, stated: Sequence[int] | None) -> Sequence[int]:
    if stated and list(stated) != list(w.shape[2:]):
        raise ValueError(f"kernel_shape {list(stated)} does not fit weights of shape {list(w.shape)}")
    return w.shape[2:]


def _check_weights(x: Tensor, w: Tensor, channels: int, kernel_shape: Sequence[int] | None) -> None:
    _kernel_shape(w, kernel_shape)
    if x.ndim != w.ndim or x.shape[1] != channels:
        raise ValueError(f"weights of shape {list(w.shape)} do not fit an input of shape {list(x.shape)}")


def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    _check_weights(x, w, w.shape[1] * group, kernel_shape)
    sliding = window(x.shape[2:], w.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations)
    is_depthwise = w.shape[1] == 1 < group
    if group == 1 and {*sliding.kernel, *sliding.strides} == {1} and not any(sliding.begin + sliding.end):
        y = (w.flatten(1) @ x.flatten(2)).unflatten(2, sliding.output)
    elif is_depthwise and x.is_cuda and x.ndim == 4 and x.numel() and x.is_floating_point():
        # torch's own depthwise kernel is a plain sum of products, and one launch.
        y = torch.conv2d(sliding.pad(x), w, None, sliding.strides, 0, sliding.dilations, group)
    else:
        y = x.new_empty(len(x), len(w), *sliding.output)
        for image, result in zip(x, y, strict=True):
            (_depthwise if is_depthwise else _unfolded)(sliding.pad(image), w, group, sliding, result)
    return y if b is None else y.add_(along(b, 1, y.ndim))


def _depthwise(image: Tensor, w: Tensor, group: int, sliding: Window, result: Tensor) -> None:
    """One multiply-add for each kernel element, over as many channels as stay in the cache."""
    planes = result.zero_().unflatten(0, (group, -1))
    weights = w.reshape(*planes.shape[:2], -1, *[1] * len(sliding.kernel))
    step = max(chunk_elements(image) // 8 // planes[0].numel(), 1)
    for source, weight, target in zip(image[:, None].split(step), weights.split(step), planes.split(step), strict=True):
        for index, tap in enumerate(sliding.taps(sliding.output)):
            target.addcmul_(source[tap], weight[:, :, index])


def _unfolded(image: Tensor, w: Tensor, group: int, sliding: Window, result: Tensor) -> None:
    """Unfold a band of output rows at a time into a matrix, and multiply by the weights."""
    channel_stride, *strides = image.stride()
    within = [stride * dilation for stride, dilation in zip(strides, sliding.dilations, strict=True)]
    between = [stride * step for stride, step in zip(strides, sliding.strides, strict=True)]
    patches = image.as_strided((len(image), *sliding.kernel, *sliding.output), (channel_stride, *within, *between))
    weights = w.reshape(group, len(w) // group, -1)
    row = math.prod(sliding.output[1:])
    rows = max(chunk_elements(image) // (group * weights.shape[2] * row), math.ceil(256 / row))
    for band, target in zip(patches.split(rows, image.ndim), result.split(rows, 1), strict=True):
        target.copy_((weights @ band.reshape(group, weights.shape[2], -1)).reshape(target.shape))


def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    _check_weights(x, w, len(w), kernel_shape)
    lengths, channels = x.shape[2:], w.shape[1] * group
    placing: dict[str, Any] = {"auto_pad": auto_pad, "pads": pads, "strides": strides, "dilations": dilations}
    sliding = transposed_window(
        lengths, w.shape[2:], output_padding=output_padding, output_shape=output_shape, **placing
    )
    sources = x.reshape(len(x), group, len(w) // group, math.prod(lengths))
    weights = w.reshape(group, len(w) // group, w.shape[1], -1).permute(3, 0, 2, 1).contiguous()
    full = x.new_zeros(len(x), channels, *sliding.reach(lengths))
    for weight, tap in zip(weights, sliding.taps(lengths), strict=True):
        full[tap].add_((weight @ sources).reshape(len(x), channels, *lengths))
    y = pad_ends(full, [-amount for amount in sliding.begin], [-amount for amount in sliding.end])
    return y if b is None else y.add_(along(b, 1, y.ndim))


def _conv_allowance(call: Call) -> Estimate:
    w = call[1].held
    kernel = math.prod(w.shape[2:])
    channels = w.shape[1] if call.node.op_type == "Conv" else len(w) // call.attributes.get("group", 1)
    shape = -1, *[1] * (w.ndim - 2)
    bias = call.optional(2)
    addend = bias and Estimate(bias.held.reshape(shape), bias.dtype, bias.bound().reshape(shape))
    result = _product(call, lambda x, w: call.run([x, w])[0], channels * kernel, addend, convolves=True)
    if result.dtype == ir.DataType.FLOAT16:
        # A subnormal weight is off by up to half the smallest step, however small it is. So is the bias.
        result.folding_error = lambda: (call.run([call[0].held.abs(), torch.ones_like(w)])[0] + 1) * (SMALLEST / 2)
    return result


def _matmul_allowance(call: Call) -> Estimate:
    return _product(call, lambda a, b: call.run([a, b])[0], call[0].held.shape[-1])


def _gemm_allowance(call: Call) -> Estimate:
    c, beta = call.optional(2), abs(call.attributes.get("beta", 1.0))
    addend = Estimate(c.held * beta, c.dtype, None if c.is_exact else c.bound() * beta) if c and beta else None
    terms = call[0].held.shape[0 if call.attributes.get("transA") else 1]
    return _product(call, lambda a, b: call.run([a, b])[0].abs_(), terms, addend)


def _empty_gemm(call: Call) -> str | None:
    is_lost = not call[0].held.numel() and call.attributes.get("beta", 1) != 1
    return "ONNX Runtime's Gemm ignores beta when the product has no terms." if is_lost else None


def _einsum_allowance(call: Call) -> Estimate:
    helds = call.helds
    terms = call.run([torch.ones_like(held) for held in helds])[0]
    count = int(terms.max()) if terms.numel() else 0
    if len(helds) == 2:
        return _product(call, lambda a, b: call.run([a, b])[0], count)
    require(call.is_exact, "an allowance through this Einsum")
    share = call.units(_UNITS + drift_units(count), _HALF_UNITS) + call.arithmetic.tf32 * _TF32 * 2 * (len(helds) - 1)
    value = call.run(call.values)[0]
    return call.result(value, call.run([held.abs() for held in helds])[0] * share if is_float(value) else None)


def _product(
    call: Call, contract: Contraction, terms: int, addend: Estimate | None = None, convolves: bool = False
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
    absorbed = terms / 8 if terms > _UNITS and not convolves and _is_softmax(a) else 0
    plain = call.units(_UNITS + math.sqrt(terms) + absorbed, _HALF_UNITS)
    # Terms of one sign add up without cancelling, so a long sum's roundings grow with the result itself.
    growth = math.sqrt(terms) + (drift_units(terms) if terms > 4 * _UNITS and _is_flat(b) and _is_flat(a) else 0)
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
    if convolves and math.prod(b.held.shape[2:]) not in (1, terms) and spread.numel():
        # On a GPU the extra pass costs less than the wait for the answer.
        largest = None if spread.is_cuda else spread.flatten(2).amax(2)
        if largest is None or not largest.isfinite().all():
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


# A weight comes back for every sample, and asking again would wait for the GPU.
_flatness = WeakTensorKeyDictionary()


def _is_flat(operand: Estimate) -> bool:
    """Whether neighbouring elements are mostly equal and not zero, so that the products repeat."""
    if operand.held not in _flatness:
        flat = operand.held.reshape(-1)
        step = max(1, len(flat) // _SAMPLE)
        first, second = flat[:-1:step], flat[1::step]
        _flatness[operand.held] = 4 * int(torch.count_nonzero((first == second) & (first != 0))) > len(first)
    return bool(_flatness[operand.held])


def _is_softmax(operand: Estimate) -> bool:
    """Whether the first row holds probabilities."""
    row = operand.held[(0,) * (operand.held.ndim - 1)] if operand.held.numel() else operand.held
    return abs(float(row.sum()) - 1) < 0.01 and float(row.min()) >= 0


def _int8_noise(contract: Contraction, activations: Tensor, weights: Tensor) -> Tensor:
    """Rounding errors of activations are independent, so they add in squares: their worst case would hide any fault."""
    return contract(torch.ones_like(activations), weights.square()).sqrt_().mul_(activations.max() * _INT8_NOISE)


def _conv_in_triton(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, group: int = 1, kernel_shape: Any = None, **placing: Any
) -> Tensor:
    from onnxval_ops.conv import conv

    return conv(x, w, b, group=group, **window(x.shape[2:], _kernel_shape(w, kernel_shape), **placing).explicit)


def _conv_transpose_in_triton(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, group: int = 1, kernel_shape: Any = None, **placing: Any
) -> Tensor:
    from onnxval_ops.conv import conv_transpose

    sliding = transposed_window(x.shape[2:], _kernel_shape(w, kernel_shape), **placing)
    return conv_transpose(x, w, b, group=group, **sliding.explicit)


def _gemm_in_triton(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, transA: int = 0, transB: int = 0, **factors: float
) -> Tensor:
    from onnxval_ops.matmul import gemm

    require(a.ndim == 2, "Gemm of a vector or of a batch")
    return gemm(a.T if transA else a, b.T if transB else b, c, **factors)


def _is_depthwise(node: onnx.NodeProto, shapes: Shapes) -> bool:
    group = attribute(node, "group", 1)
    return group > 1 and [*shapes.get(node.input[1], [])][:2] == [group, 1]


def _conv_axes(channels: str) -> Axes:
    """`channels` names the weights' first two axes: c for the input's channels, and m for the output's."""

    def signature(node: onnx.NodeProto, shapes: Shapes) -> str:
        kernel = "-" * (input_ranks(node, shapes)[1] - 2)
        if _is_depthwise(node, shapes):
            return f"nc*,c-{kernel},c>nc*"
        return f"n-*,--{kernel},->n-*" if attribute(node, "group", 1) > 1 else f"nc*,{channels}{kernel},m>nm*"

    def refit(node: onnx.NodeProto, cut: Cut) -> None:
        if _is_depthwise(node, cut.shapes) and (node.input[1], 0) in cut.axes:
            next(each for each in node.attribute if each.name == "group").i = cut.length

    return Axes(signature, refit=refit)


def _matmul_signature(node: onnx.NodeProto, shapes: Shapes) -> str:
    ranks = input_ranks(node, shapes)
    rows, columns = "m" * (ranks[0] > 1), "n" * (ranks[1] > 1)
    return f"*{rows}k,*k{columns},m,n>*{rows}{columns}"


def _gemm_signature(node: onnx.NodeProto, shapes: Shapes) -> str:
    a, b = "km" if attribute(node, "transA", 0) else "mk", "nk" if attribute(node, "transB", 0) else "kn"
    return f"{a},{b},{'mn' if input_ranks(node, shapes)[2:] == [2] else 'n'}>mn"


def _product_op(op_type: str, semantics: Any, allowance: Rule, kernel: Any, axes: Axes, **fields: Any) -> Op:
    return Op(op_type, semantics, allowance=allowance, triton=Triton(kernel), axes=axes, traits=Trait.PRODUCT, **fields)


CONV = _product_op("Conv", conv, _conv_allowance, _conv_in_triton, _conv_axes("mc"))
MATMUL = _product_op("MatMul", matmul, _matmul_allowance, "matmul.matmul", Axes(_matmul_signature))
OPS = [
    CONV,
    _product_op("ConvTranspose", conv_transpose, _conv_allowance, _conv_transpose_in_triton, _conv_axes("cm")),
    MATMUL,
    _product_op("Gemm", gemm, _gemm_allowance, _gemm_in_triton, Axes(_gemm_signature), since=7, departure=_empty_gemm),
    Op("Einsum", einsum, since=12, allowance=_einsum_allowance, traits=Trait.PRODUCT),
    Op("Det", det, since=11),
]
