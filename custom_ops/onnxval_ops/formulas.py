"""The formulas of the elementwise kernel, from float32 to float32.

Algebraic ones follow ONNX Runtime's order of operations. The GPU's float32 `exp` is an approximation whose error
grows with its argument, so transcendental ones are evaluated in float64 and rounded once.
"""

import triton
import triton.language as tl

from onnxval_ops.dense import INF, larger

ALGEBRAIC = (
    *("abs", "neg", "sign", "floor", "ceil", "round", "reciprocal", "sqrt", "softsign"),
    *("relu", "leaky_relu", "thresholded_relu", "hard_sigmoid", "hard_swish", "shrink"),
)
TRANSCENDENTAL = (
    *("exp", "log", "erf", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("sigmoid", "swish", "softplus", "mish", "selu", "celu", "gelu", "gelu_tanh"),
)
ARITHMETIC = ("add", "sub", "mul", "div", "pow", "max", "min", "prelu")
COMPARISONS = ("equal", "less", "less_or_equal", "greater", "greater_or_equal")

# Below this, two terms of a series are exact to float32; above it, float64 absorbs the cancellation.
_TINY = tl.constexpr(1e-5)


@triton.jit
def algebraic(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "abs":
        y = tl.abs(x)
    elif NAME == "neg":
        y = x * -1.0  # Triton's `-x` is 0 − x, which loses the sign of zero
    elif NAME == "sign":
        y = tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, tl.abs(x)))
    elif NAME == "floor":
        y = tl.floor(x)
    elif NAME == "ceil":
        y = tl.ceil(x)
    elif NAME == "round":
        # From 2²³ on, float32 holds only integers, so the addition itself rounds half to even.
        size = tl.abs(x)
        y = _with_sign(tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size), x)
    elif NAME == "reciprocal":
        y = tl.div_rn(1.0, x)
    elif NAME == "sqrt":
        y = tl.sqrt_rn(x)
    elif NAME == "softsign":
        y = tl.div_rn(x, 1 + tl.abs(x))
    elif NAME == "relu":
        y = tl.where(x < 0, 0.0, x)
    elif NAME == "leaky_relu":
        y = tl.where(x >= 0, x, x * alpha)
    elif NAME == "thresholded_relu":
        y = tl.where(x > alpha, x, 0.0)
    elif NAME == "hard_sigmoid":
        y = clamp(x * alpha + beta, 0.0, 1.0)
    elif NAME == "hard_swish":
        y = x * clamp(x * (1 / 6) + 0.5, 0.0, 1.0)
    else:
        tl.static_assert(NAME == "shrink")
        y = tl.where(x < -alpha, x + beta, tl.where(x > alpha, x - beta, 0.0))
    return y


@triton.jit
def transcendental(narrow: tl.tensor, alpha: tl.tensor, beta: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    x = narrow.to(tl.float64)
    if NAME == "exp":
        y = tl.exp(x)
    elif NAME == "log":
        y = tl.log(x)
    elif NAME == "erf":
        y = tl.erf(x)
    elif NAME == "sin":
        y = tl.sin(x)
    elif NAME == "cos":
        y = tl.cos(x)
    elif NAME == "tan":
        y = tl.sin(x) / tl.cos(x)
    elif NAME == "asin":
        y = _angle(x, tl.sqrt(1 - x * x))
    elif NAME == "acos":
        y = _angle(tl.sqrt(1 - x), tl.sqrt(1 + x)) * 2
    elif NAME == "atan":
        y = _angle(clamp(x, -1e30, 1e30), 1.0)
    elif NAME == "sinh":
        y = tl.where(tl.abs(x) < _TINY, x, (tl.exp(x) - tl.exp(-x)) * 0.5)
    elif NAME == "cosh":
        y = (tl.exp(x) + tl.exp(-x)) * 0.5
    elif NAME == "tanh":
        y = _tanh(x)
    elif NAME == "asinh":
        y = tl.where(tl.abs(x) < _TINY, x, tl.log(tl.abs(x) + tl.sqrt(x * x + 1)) * tl.where(x < 0, -1.0, 1.0))
    elif NAME == "acosh":
        y = tl.log(x + tl.sqrt(x - 1) * tl.sqrt(x + 1))
    elif NAME == "atanh":
        y = tl.where(tl.abs(x) < _TINY, x, tl.log((1 + x) / (1 - x)) * 0.5)
    elif NAME == "sigmoid":
        y = 1 / (1 + tl.exp(-x))
    elif NAME == "swish":
        y = x / (1 + tl.exp(-x * alpha))
    elif NAME == "softplus":
        y = _softplus(x)
    elif NAME == "mish":
        y = x * _tanh(_softplus(x))
    elif NAME == "selu":
        y = tl.where(x > 0, x, _expm1(x) * alpha) * beta
    elif NAME == "celu":
        y = tl.where(x > 0, x, _expm1(x / alpha) * alpha)
    elif NAME == "gelu":
        y = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(NAME == "gelu_tanh")
        y = x / (1 + tl.exp((x + x * x * x * 0.044715) * -1.5957691216057308))  # (1 + tanh u)/2 is sigmoid 2u
    return y.to(tl.float32)


@triton.jit
def of_two(a: tl.tensor, b: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "add":
        y = a + b
    elif NAME == "sub":
        y = a - b
    elif NAME == "mul":
        y = a * b
    elif NAME == "div":
        y = tl.div_rn(a, b)
    elif NAME == "pow":
        y = _power(a, b)
    elif NAME == "max":
        y = larger(a, b)
    elif NAME == "min":
        y = tl.where((b < a) | (b != b), b, a)
    elif NAME == "prelu":
        y = tl.where(a >= 0, a, a * b)
    elif NAME == "equal":
        y = a == b
    elif NAME == "less":
        y = a < b
    elif NAME == "less_or_equal":
        y = a <= b
    elif NAME == "greater":
        y = a > b
    else:
        tl.static_assert(NAME == "greater_or_equal")
        y = a >= b
    return y


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """NaN stays NaN, and `high` wins where the bounds cross."""
    raised = tl.where(x < low, low, x)
    return tl.where(raised > high, high, raised)


@triton.jit
def _with_sign(size: tl.tensor, source: tl.tensor) -> tl.tensor:
    return tl.where(source.to(tl.int32, bitcast=True) < 0, size * -1.0, size)


@triton.jit
def _angle(rise: tl.tensor, run: tl.tensor) -> tl.tensor:
    """atan2 for run ≥ 0, which Triton's interpreter lacks. The guess is within 0.08, and each step cubes its error."""
    angle = rise / (tl.abs(rise) + run) * 1.5707963267948966
    for _ in tl.static_range(2):
        sine, cosine = tl.sin(angle), tl.cos(angle)
        angle += (rise * cosine - run * sine) / (run * cosine + rise * sine)
    return angle


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < _TINY, x * (1 + x * 0.5), tl.exp(x) - 1)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < _TINY, x, 1 - 2 / (tl.exp(x * 2) + 1))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.where(x > 0, x, 0.0) + tl.where(small < _TINY, small * (1 - small * 0.5), tl.log(1 + small))


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """C's `pow`, with its special cases."""
    size = tl.abs(base)
    y = tl.exp(exponent.to(tl.float64) * tl.log(size.to(tl.float64))).to(tl.float32)
    y = tl.where((exponent == 0) | (base == 1) | ((size == 1) & (tl.abs(exponent) == INF)), 1.0, y)
    whole = tl.floor(exponent) == exponent
    y = tl.where(whole & (tl.floor(exponent * 0.5) != exponent * 0.5), _with_sign(y, base), y)
    y = tl.where((base < 0) & (size < INF) & ~whole, INF - INF, y)
    return tl.where(exponent == 2, base * base, tl.where(exponent == 3, base * base * base, y))
