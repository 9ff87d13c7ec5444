"""Entries for the elementwise kernel. Integers and booleans, which no provider rounds, stay in torch."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.table import Table
from onnxval.interpreter.triton_table.coverage import all_floats, covering
from onnxval_ops.dense import FLOATS
from onnxval_ops.elementwise import binary, clip, unary, where

ELEMENTWISE = Table(types=all_floats)
operator = ELEMENTWISE.operator

_PLAIN = (
    "Abs Neg Sign Floor Ceil Round Reciprocal Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh "
    "Atanh Relu Sigmoid Softplus Softsign Mish"
)
# Each operator's formula, and its attributes with their defaults, in the order in which the formula takes them.
_UNARY: dict[str, tuple[str, dict[str, float]]] = {
    **{op_type: (op_type.lower(), {}) for op_type in _PLAIN.split()},
    "HardSwish": ("hard_swish", {}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "ThresholdedRelu": ("thresholded_relu", {"alpha": 1.0}),
    "Shrink": ("shrink", {"lambd": 0.5, "bias": 0.0}),
    "Swish": ("swish", {"alpha": 1.0}),
    "Celu": ("celu", {"alpha": 1.0}),
    "Elu": ("selu", {"alpha": 1.0, "gamma": 1.0}),
    "Selu": ("selu", {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Pow", "PRelu", "Equal", "Less", "Greater")},
    "LessOrEqual": "less_or_equal",
    "GreaterOrEqual": "greater_or_equal",
}


def _unary_entry(formula: str, defaults: dict[str, float]) -> Callable[..., Tensor]:
    def entry(x: Tensor, **attributes: float) -> Tensor:
        require(attributes.keys() <= defaults.keys(), f"the attributes {sorted(attributes)}")
        return unary(formula, x, *(defaults | attributes).values())

    return entry


def _fold(formula: str, *inputs: Tensor) -> Tensor:
    """From left to right in float32, so that float16 is rounded once."""
    return functools.reduce(functools.partial(binary, formula), (x.float() for x in inputs))


def _variadic_entry(formula: str) -> Callable[..., Tensor]:
    return lambda *inputs: _fold(formula, *inputs).to(inputs[0].dtype)


for _op_type, (_formula, _defaults) in _UNARY.items():
    operator(_op_type)(_unary_entry(_formula, _defaults))
for _op_type, _formula in _BINARY.items():
    operator(_op_type)(functools.partial(binary, _formula))
for _op_type, _formula in {"Sum": "add", "Max": "max", "Min": "min"}.items():
    operator(_op_type)(_variadic_entry(_formula))
operator("Where", since=9, types=covering(*FLOATS, inputs=slice(1, None)))(where)


@operator("Mean")
def mean(*inputs: Tensor) -> Tensor:
    total = _fold("add", *inputs)
    return binary("mul", total, total.new_full((), 1 / len(inputs))).to(inputs[0].dtype)


@operator("Gelu", since=20)
@operator("Gelu", domain="com.microsoft")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate={approximate}")
    return unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


@operator("Clip")
def clip_between(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """The bounds are attributes before opset 11. A missing one is the largest finite number, which clips infinity."""
    limit = torch.finfo(x.dtype).max
    low, high = (
        torch.as_tensor(default if bound is None else bound, dtype=x.dtype, device=x.device).reshape(())
        for bound, default in ((min, -limit), (max, limit))
    )
    return clip(x, low, high)
