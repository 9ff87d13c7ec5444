"""Activation functions, in forms that do not cancel in their tails."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require, tensors_only
from onnxval.interpreter.geometry import softmax_layout
from onnxval.interpreter.table import operator

# Attributes are float32, so their defaults are the float32 nearest to 0.01, 0.2 and so on.
_LEAKY_RELU_ALPHA = 0.009999999776482582
_HARD_SIGMOID_ALPHA = 0.20000000298023224
_QUICK_GELU_ALPHA = 1.7020000219345093
_SELU_ALPHA = 1.67326319217681884765625
_SELU_GAMMA = 1.05070102214813232421875


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return x.relu()


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = _LEAKY_RELU_ALPHA) -> Tensor:
    return torch.where(x < 0, alpha * x, x)


@operator("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, slope * x, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@operator("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    require(x.is_floating_point(), "Shrink of integers")
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0))


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x < 0, alpha * x.expm1(), x)


@operator("Selu", since=6)
def selu(x: Tensor, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@operator("Celu", since=12)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.relu() + (alpha * (x / alpha).expm1()).clamp(max=0)


@operator("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = _HARD_SIGMOID_ALPHA, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@operator("HardSwish", since=14)
def hard_swish(x: Tensor) -> Tensor:
    return x * ((x + 3).clamp(0, 6) / 6)


@operator("Swish", since=24)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * (alpha * x).sigmoid()


@operator("QuickGelu", domain="com.microsoft")
def quick_gelu(x: Tensor, *, alpha: float = _QUICK_GELU_ALPHA) -> Tensor:
    return swish(x, alpha=alpha)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return x.relu() + (-x.abs()).exp().log1p()


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


@operator("Mish", since=18)
def mish(x: Tensor) -> Tensor:
    return x * softplus(x).tanh()


@operator("Gelu", since=20)
@operator("Gelu", domain="com.microsoft")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate={approximate}")
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()
    return 0.5 * x * (x * -math.sqrt(0.5)).erfc()


@operator("BiasGelu", domain="com.microsoft")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(x + bias)


@operator("FastGelu", domain="com.microsoft")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x if bias is None else x + bias, approximate="tanh")


def _over_rows(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, opset: int) -> Tensor:
    shape, axis = softmax_layout(x.shape, axis, opset)
    return function(x.reshape(shape), axis).reshape(x.shape) if x.numel() else x


@operator("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    return _over_rows(torch.softmax, x, axis, opset)


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    def logarithms(rows: Tensor, axis: int) -> Tensor:
        peak, place = rows.max(axis, keepdim=True)
        shifted = rows - peak
        # The peak's term, 1, stays out of the sum, where it would absorb the small ones.
        others = shifted.exp().scatter_add_(axis, place, torch.full_like(peak, -1)).sum(axis, keepdim=True)
        return shifted.sub_(others.log1p_())

    return _over_rows(logarithms, x, axis, opset)


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    def mark_largest(rows: Tensor, axis: int) -> Tensor:
        return torch.zeros_like(rows).scatter(axis, rows.argmax(axis, keepdim=True), 1)

    return _over_rows(mark_largest, x, axis, opset)


@operator("Dropout", since=7, host=(1, 2), types=tensors_only)
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
    opset: int = 13,
) -> tuple[Tensor, Tensor]:
    require(not training_mode or ratio == 0, "Dropout in training mode")
    # The mask is left open before opset 12, where ONNX Runtime gives zeros.
    mask = torch.tensor(opset >= 12, dtype=torch.bool if opset >= 10 else x.dtype, device=x.device)
    return x, mask.expand(x.shape)
