"""Operators that work element by element: functions of one input, and those that broadcast several."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxval_models.graph import DEFAULT_OPSET, floats
from onnxval_models.operators.data import BLOCK_EDGES, PAST_A_BLOCK, noise, pick
from onnxval_models.operators.record import Call, Operator

_SHAPES = {"ordinary": (2, 3, 5), "one-past-a-block": (PAST_A_BLOCK,), "scalar": (), "empty": (2, 0)}
# Zeros, ties, the usual thresholds, and where exp() overflows float16, stops adding to 1, and overflows float32.
_SIZES = floats([0, 1e-20, 1e-4, 0.5, 1, 1.5, 2.5, 3, 6, 12, 20, 50, 89, 200, 1e4, 3e9, 1e20])
_BROADCASTS: dict[str, list[tuple[int, ...]]] = {
    "same-shapes": [(2, 3, 5)] * 3,
    "one-past-a-block": [(PAST_A_BLOCK,)] * 3,
    "scalar-last": [(2, 3, 5), (2, 3, 5), ()],
    "broadcast-row": [(4, 4), (4, 4), (4,)],
    "broadcast-channels": [(2, 3, 3, 3), (3, 1, 1), (3, 1, 1)],
    "broadcast-every-input": [(5,), (2, 1, 5), (3, 1)],
    "one-element": [(1,)] * 3,
    "empty": [(0, 3), (0, 3), (3,)],
}


@dataclass(frozen=True)
class _Function:
    """Its inputs lie from `low` to `high`. `attributes` differ from the defaults."""

    op_type: str
    low: float = -np.inf
    high: float = np.inf
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = DEFAULT_OPSET
    domain: str = ""
    has_float16: bool = True

    def values(self, shape: Sequence[int], dtype: Any = np.float32, seed: Any = 0) -> np.ndarray:
        rng = np.random.default_rng(seed)
        return np.asarray(rng.uniform(max(self.low, -4), min(self.high, 4), shape), dtype)

    def cases(self) -> Iterator[tuple[str, Call]]:
        inputs = {name: self.values(shape) for name, shape in _SHAPES.items()}
        special = np.concatenate([_SIZES, -_SIZES])
        inputs["large-and-special-values"] = special[(self.low <= special) & (special <= self.high)]
        inputs |= {"float16": self.values((3, 43), np.float16)} if self.has_float16 else {}
        yield from ((name, Call({"x": x}, opset=self.opset)) for name, x in inputs.items())
        if self.attributes:
            yield "attributes", Call({"x": inputs["ordinary"]}, self.attributes, self.opset)

    def generate(self, rng: np.random.Generator) -> Call:
        x = self.values((pick(rng, [1, 3]), pick(rng, BLOCK_EDGES)), seed=rng)
        return Call({"x": x}, pick(rng, [{}, self.attributes]), self.opset)

    def operator(self) -> Operator:
        name = f"Microsoft{self.op_type}" if self.domain else self.op_type
        return Operator(name, self.op_type, self.cases, self.generate, domain=self.domain)


_PLAIN = "Abs Neg Sign Floor Ceil Round Relu Sigmoid Softplus Softsign HardSwish Tanh Erf Atan Asinh"
_FUNCTIONS = [
    *map(_Function, _PLAIN.split()),
    *(_Function(name, -1, 1) for name in ("Asin", "Acos")),
    *(_Function(name, -200, 200) for name in ("Sin", "Cos")),
    *(_Function(name, -88, 88) for name in ("Sinh", "Cosh")),
    *(_Function(name, low=0) for name in ("Sqrt", "Log")),
    _Function("Reciprocal", low=1e-20),
    _Function("Exp", high=88),
    _Function("Tan", -1.5, 1.5),
    _Function("Acosh", low=1),
    _Function("Atanh", -0.999, 0.999),
    _Function("LeakyRelu", attributes={"alpha": 1.5}),
    _Function("ThresholdedRelu", attributes={"alpha": -0.5}),
    _Function("Elu", attributes={"alpha": 2.0}),
    _Function("Celu", attributes={"alpha": 2.0}, has_float16=False),
    _Function("Selu", attributes={"alpha": 2.0, "gamma": 3.0}),
    _Function("HardSigmoid", attributes={"alpha": 0.3, "beta": 0.6}),
    _Function("Shrink", attributes={"lambd": 1.5, "bias": 0.5}),
    _Function("Mish", opset=18),
    _Function("Swish", attributes={"alpha": 1.702}, opset=24),
    _Function("Gelu", attributes={"approximate": "tanh"}, opset=20),
    _Function("Gelu", domain="com.microsoft"),
]


@dataclass(frozen=True)
class _Broadcasting:
    """It takes the last of a case's three shapes, one for each of its `inputs`. `special` has a row for each."""

    op_type: str
    special: Any
    inputs: Sequence[str] = ("a", "b")
    # Makes noise fit for the first input.
    first: Callable[[np.ndarray], Any] = lambda x: x
    left_out: Sequence[str] = ()

    def call(self, arrays: Sequence[np.ndarray]) -> Call:
        return Call(dict(zip(self.inputs, [np.asarray(self.first(arrays[0])), *arrays[1:]], strict=True)))

    def noise(self, shapes: Sequence[Sequence[int]], dtype: Any = np.float32, seed: int = 0) -> Call:
        shapes = shapes if len(self.inputs) == 3 else [shapes[0], shapes[2]]
        return self.call([noise(*shape, dtype=dtype, seed=seed + index) for index, shape in enumerate(shapes)])

    def cases(self) -> Iterator[tuple[str, Call]]:
        yield from ((name, self.noise(shapes)) for name, shapes in _BROADCASTS.items() if name not in self.left_out)
        yield "large-and-special-values", Call(dict(zip(self.inputs, map(np.asarray, self.special), strict=True)))
        yield "float16", self.noise([(3, 43), (3, 43), (43,)], np.float16)

    def generate(self, rng: np.random.Generator) -> Call:
        full = (pick(rng, [1, 2]), pick(rng, [1, 3]), pick(rng, BLOCK_EDGES))
        others = [[pick(rng, [1, size]) for size in full][pick(rng, [0, 1, 2]) :] for _ in range(2)]
        return self.noise([full, *others], seed=int(rng.integers(1 << 30)))

    def operator(self) -> Operator:
        return Operator(self.op_type, self.op_type, self.cases, self.generate)


_PAIRS = floats([[0, 1, -1, 1 + 2**-23, 1e18, -1e-18, 3, -np.inf], [2, 1, -1, 1, -1e18, 1e-18, -1e9, -2]])
_TRIPLES = floats([*_PAIRS, [-5, 1, -2, 1, 1e18, 0, -1, -3]])
_BROADCASTING = [
    *(_Broadcasting(name, _PAIRS) for name in ("Add", "Sub", "Mul", "Div")),
    *(_Broadcasting(name, _PAIRS) for name in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")),
    *(_Broadcasting(name, _TRIPLES, "abc") for name in ("Sum", "Mean", "Max", "Min")),
    # A negative base has whole powers, and zero has a power of zero, which exp(b * log(a)) gets wrong.
    _Broadcasting("Pow", floats([[-2, -2, -3, 0, 0, 1, 10], [2, 3, -1, 0, 2, 1e9, 30]]), first=lambda x: abs(x) + 0.5),
    _Broadcasting("PRelu", _PAIRS, ("x", "slope"), left_out=["broadcast-every-input"]),
    # The input that is not chosen holds an infinity, which blending by arithmetic turns into NaN.
    _Broadcasting(
        "Where",
        [[True, False, True], floats([1, np.inf, -1e30]), floats([-np.inf, 2, 1e30])],
        ("condition", "a", "b"),
        first=lambda x: x > 0,
    ),
]


def _clip(x: np.ndarray, low: float | None = -0.5, high: float | None = 1) -> Call:
    low_bound, high_bound = (None if bound is None else np.array(bound, x.dtype) for bound in (low, high))
    return Call({"x": x, "min": low_bound, "max": high_bound})


def _clip_cases() -> Iterator[tuple[str, Call]]:
    yield from ((name, _clip(noise(*shape))) for name, shape in _SHAPES.items())
    x = np.concatenate([_SIZES, -_SIZES])
    yield "no-min", _clip(x, low=None)
    yield "no-max", _clip(x, high=None)
    yield "bound-of-zero", _clip(x, 0, 6)
    yield "min-above-max", _clip(x, 2, 1)
    yield "float16", _clip(noise(3, 43, dtype=np.float16))
    yield "opset-10", Call({"x": x}, {"min": -1.0, "max": 2.0}, opset=10)


def _generate_clip(rng: np.random.Generator) -> Call:
    return _clip(noise(pick(rng, BLOCK_EDGES), seed=rng), pick(rng, [None, -1, 0]), pick(rng, [None, 0, 0.5]))


ELEMENTWISE = [
    *(each.operator() for each in _FUNCTIONS),
    *(each.operator() for each in _BROADCASTING),
    Operator("Clip", "Clip", _clip_cases, _generate_clip, constants=("min", "max")),
]
