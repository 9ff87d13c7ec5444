"""Activation functions, in forms that do not cancel in their tails."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.ops.core.allowances import (
    DIVIDED,
    ROUNDED,
    TRANSCENDENTAL,
    approximated,
    change_sign,
    nan_input,
    rearranged,
    step_function,
)
from onnxval.ops.core.call import Call, sensitivity
from onnxval.ops.core.element_types import require, tensors_only
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.formulas import binary_formula, unary_formula
from onnxval.ops.core.record import MICROSOFT, Op, Trait, Triton
from onnxval.ops.elementwise import ADD

# Attributes are float32, so their defaults are the float32 nearest to 0.01, 0.2 and so on.
_LEAKY_RELU_ALPHA = 0.009999999776482582
_HARD_SIGMOID_ALPHA = 0.20000000298023224
_QUICK_GELU_ALPHA = 1.7020000219345093
_SELU_ALPHA = 1.67326319217681884765625
_SELU_GAMMA = 1.05070102214813232421875


def relu(x: Tensor) -> Tensor:
    return x.relu()


def leaky_relu(x: Tensor, *, alpha: float = _LEAKY_RELU_ALPHA) -> Tensor:
    return torch.where(x < 0, alpha * x, x)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, slope * x, x)


def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    require(x.is_floating_point(), "Shrink of integers")
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0))


def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x < 0, alpha * x.expm1(), x)


def selu(x: Tensor, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Tensor:
    return gamma * elu(x, alpha=alpha)


def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.relu() + (alpha * (x / alpha).expm1()).clamp(max=0)


def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


def hard_sigmoid(x: Tensor, *, alpha: float = _HARD_SIGMOID_ALPHA, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


def hard_swish(x: Tensor) -> Tensor:
    return x * ((x + 3).clamp(0, 6) / 6)


def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * (alpha * x).sigmoid()


def quick_gelu(x: Tensor, *, alpha: float = _QUICK_GELU_ALPHA) -> Tensor:
    return swish(x, alpha=alpha)


def softplus(x: Tensor) -> Tensor:
    return x.relu() + (-x.abs()).exp().log1p()


def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


def mish(x: Tensor) -> Tensor:
    return x * softplus(x).tanh()


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate={approximate}")
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()
    return 0.5 * x * (x * -math.sqrt(0.5)).erfc()


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(x + bias)


def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x if bias is None else x + bias, approximate="tanh")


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


def _leaky_allowance(call: Call) -> Estimate:
    value = call.run(call.helds)[0]
    return call.result(value, sensitivity(call, value), call.units(2 * ROUNDED, 1), nan_is_open=True)


def _bias_gelu_allowance(call: Call) -> Estimate:
    return call.step(_GELU, call.step(ADD, call[0], call[1]))


def _shrink_allowance(call: Call) -> Estimate:
    return replace(step_function(call, nan_is_open=True), relative=replace(call, stashes=True).units(2, 2))


def _may_be_training(node: ir.Node) -> bool:
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return False
    training = ir.convenience.get_const_tensor(node.inputs[2])
    return training is None or bool(training.numpy().any())


def _gelu_in_triton(x: Tensor, *, approximate: str = "none") -> Tensor:
    from onnxval_ops.elementwise import unary

    require(approximate in ("none", "tanh"), f"approximate={approximate}")
    return unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


# The argument times a function of it that lies between 0 and 1.
_GATED = approximated(8, of_argument=12)
_GELU = Op("Gelu", gelu, since=20, allowance=_GATED, triton=Triton(_gelu_in_triton))
_SELU = unary_formula("selu", alpha=_SELU_ALPHA, gamma=_SELU_GAMMA)
_HARD_SIGMOID = unary_formula("hard_sigmoid", alpha=0.2, beta=0.5)
_rectified = partial(change_sign, nan_is_open=True)

OPS = [
    Op("Relu", relu, allowance=_rectified, undefined=nan_input, triton=unary_formula("relu"), traits=Trait.CLAMPS),
    Op("LeakyRelu", leaky_relu, allowance=_leaky_allowance, triton=unary_formula("leaky_relu", alpha=0.01)),
    Op("PRelu", prelu, since=7, allowance=_leaky_allowance, triton=binary_formula("prelu")),
    Op("Shrink", shrink, since=9, allowance=_shrink_allowance, triton=unary_formula("shrink", lambd=0.5, bias=0.0)),
    Op("Elu", elu, allowance=TRANSCENDENTAL, triton=unary_formula("selu", alpha=1.0, gamma=1.0)),
    Op("Selu", selu, since=6, allowance=approximated(8, 24), triton=_SELU),
    Op("Celu", celu, since=12, allowance=TRANSCENDENTAL, triton=unary_formula("celu", alpha=1.0)),
    Op("Sigmoid", sigmoid, allowance=TRANSCENDENTAL, triton=unary_formula("sigmoid")),
    Op("HardSigmoid", hard_sigmoid, allowance=approximated(2, 4), triton=_HARD_SIGMOID),
    Op("Softplus", softplus, allowance=TRANSCENDENTAL, triton=unary_formula("softplus")),
    Op("Softsign", softsign, allowance=approximated(DIVIDED), triton=unary_formula("softsign")),
    Op("HardSwish", hard_swish, since=14, allowance=_GATED, triton=unary_formula("hard_swish")),
    Op("Swish", swish, since=24, allowance=_GATED, triton=unary_formula("swish", alpha=1.0)),
    Op("Mish", mish, since=18, allowance=_GATED, triton=unary_formula("mish")),
    _GELU,
    replace(_GELU, domain=MICROSOFT, since=1),
    Op("QuickGelu", quick_gelu, domain=MICROSOFT, allowance=_GATED),
    Op("FastGelu", fast_gelu, domain=MICROSOFT, allowance=_GATED),
    Op("BiasGelu", bias_gelu, domain=MICROSOFT, allowance=_bias_gelu_allowance),
    Op("Dropout", dropout, since=7, host=(1, 2), types=tensors_only, allowance=rearranged, is_random=_may_be_training),
]
