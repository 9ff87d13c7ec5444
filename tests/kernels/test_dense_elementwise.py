"""Every elementwise formula over the whole range of float32, and the kernel's broadcasting."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from graphs import normal
from onnxval_ops import formulas
from onnxval_ops.elementwise import binary, clip, unary, where

ALPHA, BETA = 0.75, 1.25
SPECIAL = [0, 1e-45, 1e-39, 1e-5, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 88.7, 104, 2**23 + 1, 3e38, np.inf, np.nan]
# As written, in float32: the kernel must give these bits.
ALGEBRAIC = {
    **{name: getattr(torch, name) for name in ("abs", "neg", "floor", "ceil", "round", "reciprocal", "relu")},
    "sqrt": lambda x: x.double().sqrt().float(),
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "softsign": lambda x: x / (1 + x.abs()),
    "leaky_relu": lambda x: F.leaky_relu(x, ALPHA),
    "thresholded_relu": lambda x: torch.where(x > ALPHA, x, 0),
    "hard_sigmoid": lambda x: (x * ALPHA + BETA).clamp(0, 1),
    "hard_swish": lambda x: x * (x * (1 / 6) + 0.5).clamp(0, 1),
    "shrink": lambda x: torch.where(x < -ALPHA, x + BETA, torch.where(x > ALPHA, x - BETA, 0)),
}
# In float64: the kernel must be within one unit in the last place.
TRANSCENDENTAL = {
    **{name: getattr(torch, name) for name in formulas.TRANSCENDENTAL if hasattr(torch, name)},
    "swish": lambda x: x * torch.sigmoid(x * ALPHA),
    "softplus": lambda x: F.softplus(x, threshold=40),
    "mish": lambda x: x * F.softplus(x, threshold=40).tanh(),
    "selu": lambda x: F.elu(x, ALPHA) * BETA,
    "celu": lambda x: F.celu(x, ALPHA),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
BINARY = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "less", "greater")},
    "max": torch.maximum,
    "min": torch.minimum,
    "prelu": lambda x, slope: torch.where(x >= 0, x, x * slope),
    "equal": operator.eq,
    "less_or_equal": operator.le,
    "greater_or_equal": operator.ge,
}


def values(count):
    sizes = np.concatenate([SPECIAL, np.geomspace(1e-44, 1e38, count), np.abs(normal(count)) * 3])
    return torch.tensor(np.concatenate([sizes, -sizes]), dtype=torch.float32)


def assert_same(actual, expected, rtol=0.0, atol=0.0):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("name", formulas.ALGEBRAIC)
def test_algebraic_formulas_are_exact(device, name):
    x = values(500)
    assert_same(unary(name, x.to(device), ALPHA, BETA), ALGEBRAIC[name](x))


@pytest.mark.parametrize("name", ["neg", "round", "floor", "ceil", "sqrt"])
def test_zero_keeps_its_sign(device, name):
    x = torch.tensor([0.0, -0.0, 0.25])
    assert torch.equal(unary(name, x.to(device)).signbit().cpu(), ALGEBRAIC[name](x).signbit())


@pytest.mark.parametrize("name", formulas.TRANSCENDENTAL)
def test_transcendental_formulas_are_within_one_ulp(device, name):
    x = values(500)
    floor = 1e-14 if name.startswith("gelu") else 2**-149  # 1 + erf cancels even in float64
    assert_same(unary(name, x.to(device), ALPHA, BETA), TRANSCENDENTAL[name](x.double()).float(), 2**-23, floor)


@pytest.mark.parametrize("name", BINARY)
def test_binary_formulas_are_exact(device, name):
    x = values(20)
    assert_same(binary(name, x[:, None].to(device), x.to(device)), BINARY[name](x[:, None], x))


def test_pow_follows_c(device):
    x = values(20)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(np.power(x[:, None].double().numpy(), x.double().numpy())).float()
    assert_same(binary("pow", x[:, None].to(device), x.to(device)), expected, 2**-22, 2**-149)  # a cube rounds twice


@pytest.mark.parametrize(
    ("a", "b", "c"),
    [((2, 1, 3, 1, 2, 5), (4, 1, 2, 1, 5), (3, 1, 1, 1)), ((), (), ()), ((0, 3), (3,), (1,)), ((300, 231), (231,), ())],
)
def test_three_operands_broadcast(device, a, b, c):
    a, b, c = (torch.from_numpy(normal(*shape, seed=seed)).to(device) for seed, shape in enumerate((a, b, c)))
    assert_same(where(c > 0, a, b), torch.where(c > 0, a, b))
    assert_same(clip(a, b, c), torch.minimum(torch.maximum(a, b), c))


def test_views_are_read_in_place(device):
    x = torch.from_numpy(normal(6, 6, 8)).to(device)
    a, b = x[:, 1:, ::2].transpose(0, 1), x[:5, :, 3:7]
    assert_same(binary("sub", a, b), a - b)


def test_float16_is_rounded_once(device):
    x = values(200).half().to(device)
    assert_same(unary("hard_swish", x), unary("hard_swish", x.float()).half())
    assert_same(unary("gelu", x), unary("gelu", x.float()).half())
    assert_same(binary("div", x, x.flip(0)), (x.float() / x.flip(0).float()).half())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: unary("cbrt", x), ValueError, "name must be one of"),
        (lambda x: unary("abs", x.long()), TypeError, "x must be"),
        (lambda x: binary("add", x, x.half()), TypeError, "b must be torch.float32"),
        (lambda x: binary("add", x, x.T), ValueError, r"\[2, 3\] and \[3, 2\] do not broadcast"),
        (lambda x: where(x, x, x), TypeError, "condition must be torch.bool"),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3, device=device))
