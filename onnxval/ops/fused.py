"""What ONNX Runtime's optimizers make of a product or a normalisation and its neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxval.ops.composite import Bounded, composite
from onnxval.ops.core.element_types import require
from onnxval.ops.core.record import MICROSOFT, Trait
from onnxval.ops.indexing import gather
from onnxval.ops.normalization import OPS as NORMALIZATIONS

_EPSILON = 9.999999960041972e-13
# The attributes that an activation's parameters stand for, in their order.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_CONV_ATTRIBUTES = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}


def _activated(x: Bounded, activation: str, **parameters: float) -> Bounded:
    require(not activation or activation in _PARAMETERS, f"the activation {activation}")
    return x.step(activation, **parameters) if activation else x


def fused_conv(
    x: Bounded,
    w: Bounded,
    b: Bounded | None = None,
    residual: Bounded | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **placing: Any,
) -> Bounded:
    require(placing.keys() <= _CONV_ATTRIBUTES, f"a convolution with the attributes {sorted(placing)}")
    y = x.step("Conv", w, b, **placing)
    parameters = dict(zip(_PARAMETERS.get(activation, ()), activation_params, strict=False))
    return _activated(y if residual is None else y.step("Add", residual), activation, **parameters)


def fused_gemm(a: Bounded, b: Bounded, c: Bounded | None = None, *, activation: str = "", **given: Any) -> Bounded:
    names = (name for name in _PARAMETERS.get(activation, ()) if f"activation_{name}" in given)
    parameters = {name: given[f"activation_{name}"] for name in names}
    layout = {name: value for name, value in given.items() if not name.startswith("activation_")}
    return _activated(a.step("Gemm", b, c, **layout), activation, **parameters)


def fused_matmul(
    a: Bounded,
    b: Bounded,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Bounded:
    def arranged(batch_is_inside: int, transposed: int, x: Tensor) -> Tensor:
        x = x.movedim(0, -2) if batch_is_inside else x
        return x.mT if transposed and x.ndim > 1 else x

    y = a.moved(partial(arranged, transBatchA, transA)).step("MatMul", b.moved(partial(arranged, transBatchB, transB)))
    return y if alpha == 1 else y * alpha


def _integer_product(
    a: Bounded, b: Bounded, a_scale: Bounded, b_scale: Bounded, a_zero: Bounded | None, b_zero: Bounded | None
) -> Bounded:
    sums = a.step("MatMulInteger", b, a_zero, b_zero)
    return replace(sums, value=sums.value.to(b_scale.value.dtype)) * (a_scale * b_scale)


def matmul_integer_to_float(
    a: Bounded,
    b: Bounded,
    a_scale: Bounded,
    b_scale: Bounded,
    a_zero_point: Bounded | None = None,
    b_zero_point: Bounded | None = None,
    bias: Bounded | None = None,
) -> Bounded:
    return _integer_product(a, b, a_scale, b_scale, a_zero_point, b_zero_point) + bias


def dynamic_quantize_matmul(
    a: Bounded, b: Bounded, b_scale: Bounded, b_zero_point: Bounded | None = None, bias: Bounded | None = None
) -> Bounded:
    levels, scale, zero_point = a.steps("DynamicQuantizeLinear", 3)
    return _integer_product(levels, b, scale, b_scale, zero_point, b_zero_point) + bias


def _skip_normalization(
    op_type: str, x: Bounded, skip: Bounded, bias: Bounded | None, weights: Sequence[Bounded | None], epsilon: float
) -> tuple[Bounded, ...]:
    summed = x + skip + bias
    # The mean and the inverse deviation are for training, and kernels for inference leave them unwritten.
    rows = summed.value
    mean = rows.mean(-1, keepdim=True) * (op_type == "LayerNormalization")
    inverse = ((rows - mean).square().mean(-1, keepdim=True) + epsilon).rsqrt()
    statistics = (x.exact(each).open_where(torch.ones_like(each, dtype=torch.bool)) for each in (mean, inverse))
    return summed.step(op_type, *weights, epsilon=epsilon), *statistics, summed


def skip_layer_normalization(
    x: Bounded,
    skip: Bounded,
    gamma: Bounded,
    beta: Bounded | None = None,
    bias: Bounded | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[Any, ...]:
    return _skip_normalization("LayerNormalization", x, skip, bias, [gamma, beta], epsilon)


def skip_rms_normalization(
    x: Bounded, skip: Bounded, gamma: Bounded, bias: Bounded | None = None, *, epsilon: float = _EPSILON
) -> tuple[Any, ...]:
    return _skip_normalization("RMSNormalization", x, skip, bias, [gamma], epsilon)


def _looked_up(table: Bounded | None, ids: Tensor | None) -> Any:
    return None if table is None or ids is None else table.moved(lambda x: gather(x, ids))


def _counting(ids: Tensor) -> Tensor:
    return torch.arange(ids.shape[1], device=ids.device)


def _lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    return ids.new_zeros(len(ids)) if mask is None else (mask == 1).sum(1).to(ids.dtype)


def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Bounded,
    positions: Bounded,
    segments: Bounded | None,
    gamma: Bounded,
    beta: Bounded,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[Bounded, Tensor, Bounded]:
    places = _counting(ids) if position_ids is None else position_ids
    summed = _looked_up(words, ids) + _looked_up(positions, places) + _looked_up(segments, segment_ids)
    return summed.step("LayerNormalization", gamma, beta, epsilon=epsilon), _lengths(ids, mask), summed


def quantized_embed_layer_normalization(
    ids: Tensor, segment_ids: Tensor | None, *inputs: Any, epsilon: float = _EPSILON
) -> tuple[Bounded, Tensor]:
    """`inputs` holds the three tables, gamma and beta, then the mask, then those five's scales and zero points."""
    tables, mask, scales, zero_points = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    levels = [*map(_looked_up, tables, (ids, _counting(ids), segment_ids)), *tables[3:]]
    words, positions, segments, gamma, beta = (
        x and scale.exact(x.value.int() - zero_point.value.int()) * scale
        for x, scale, zero_point in zip(levels, scales, zero_points, strict=True)
    )
    return (words + positions + segments).step("LayerNormalization", gamma, beta, epsilon=epsilon), _lengths(ids, mask)


_fused = partial(composite, domain=MICROSOFT)
_RMS_NORMALIZATION = next(op for op in NORMALIZATIONS if op.op_type == "RMSNormalization")

OPS = [
    _fused("FusedConv", fused_conv, traits=Trait.PRODUCT),
    _fused("FusedGemm", fused_gemm, traits=Trait.PRODUCT),
    _fused("FusedMatMul", fused_matmul, traits=Trait.PRODUCT),
    _fused("MatMulIntegerToFloat", matmul_integer_to_float, traits=Trait.QUANTIZED),
    _fused("DynamicQuantizeMatMul", dynamic_quantize_matmul, traits=Trait.QUANTIZED),
    _fused("SkipLayerNormalization", skip_layer_normalization),
    _fused("SkipSimplifiedLayerNormalization", skip_rms_normalization),
    _fused("EmbedLayerNormalization", embed_layer_normalization),
    _fused("QEmbedLayerNormalization", quantized_embed_layer_normalization, traits=Trait.QUANTIZED),
    # ONNX Runtime's older name for it, which it keeps in ONNX's own domain.
    replace(_RMS_NORMALIZATION, op_type="SimplifiedLayerNormalization", since=1),
]
