"""Operators that take a statistic along axes: Softmax, normalisations and reductions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxval_models.graph import floats, ints
from onnxval_models.operators.data import BLOCK_EDGES, PAST_A_BLOCK, noise, pick
from onnxval_models.operators.record import Call, Operator

_REDUCTIONS = "Sum Mean L1 L2 SumSquare LogSum LogSumExp Prod Max Min"


def _rows() -> Iterator[tuple[str, np.ndarray]]:
    """For an operator that works along the last axis."""
    yield "rows-of-a-block", noise(4, 64)
    yield "rows-short-of-a-block", noise(2, 3, 37)
    # The last element is the row's largest, so that leaving it out shows.
    yield "rows-longer-than-a-block", np.concatenate([noise(2, 2 * PAST_A_BLOCK - 2), floats([[6], [7]])], axis=1)
    yield "rows-past-a-tile", noise(33, 3)
    yield "rows-of-one", noise(3, 1)
    yield "one-element", noise(1, 1)
    yield "no-rows", noise(0, 5)
    # A lane that is masked with 0, where it needs −inf or +inf, then wins.
    yield "all-negative", noise(3, 37) - 120
    yield "large-values", noise(3, 37) * 30 + 200
    yield "float16", noise(3, 43, dtype=np.float16)


def _random_rows(rng: np.random.Generator) -> np.ndarray:
    x = noise(pick(rng, [1, 2]), pick(rng, [1, 3]), pick(rng, BLOCK_EDGES), seed=rng)
    return pick(rng, [1, 10]) * (x + pick(rng, [0, -10, 10]))


def _softmax_cases() -> Iterator[tuple[str, Call]]:
    yield from ((name, Call({"x": x})) for name, x in _rows())
    x = noise(2, 3, 5)
    yield "rows-far-apart", Call({"x": x + floats([[-500], [0], [500]])})
    # A running maximum that starts at −inf meets a whole block of −inf, and takes their difference.
    yield "masked-first-block", Call({"x": np.where(np.arange(1100) < 1050, -np.inf, noise(2, 1100))})
    yield "first-axis", Call({"x": x}, {"axis": 0})
    yield "middle-axis", Call({"x": x}, {"axis": -2})
    yield "opset-11-flattens", Call({"x": x}, {"axis": 1}, opset=11)


def _generate_softmax(rng: np.random.Generator) -> Call:
    return Call({"x": _random_rows(rng)}, {"axis": pick(rng, [-1, -1, 1])})


def _layer_norm(x: np.ndarray, has_bias: bool = True, **attributes: Any) -> Call:
    scale, bias = (noise(*x.shape[attributes.get("axis", -1) :], dtype=x.dtype, seed=seed) for seed in (1, 2))
    return Call({"x": x, "scale": scale, "bias": bias if has_bias else None}, attributes)


def _layer_norm_cases() -> Iterator[tuple[str, Call]]:
    yield from ((name, _layer_norm(x)) for name, x in _rows())
    x = noise(2, 3, 37)
    yield "two-values", _layer_norm(noise(3, 2))
    yield "tiny-variance", _layer_norm(1e-3 * x)
    yield "constant-rows", _layer_norm(np.full((2, 64), 3, np.float32))
    yield "large-mean", _layer_norm(1000 + x)
    yield "squares-overflow-float16", _layer_norm((300 * x).astype(np.float16))
    yield "large-epsilon", _layer_norm(x, epsilon=0.1)
    yield "no-bias", _layer_norm(x, has_bias=False)
    yield "two-axes", _layer_norm(x, axis=1)


def _generate_layer_norm(rng: np.random.Generator) -> Call:
    return _layer_norm(_random_rows(rng), rng.random() < 0.7, epsilon=pick(rng, [1e-5, 1e-3]))


def _batch_norm(x: np.ndarray, spread: float = 1, **attributes: Any) -> Call:
    scale, bias, mean, root = (noise(x.shape[1], dtype=x.dtype, seed=seed) for seed in range(1, 5))
    statistics = {"mean": spread * mean, "variance": (spread * root) ** 2}
    return Call({"x": spread * x, "scale": scale, "bias": bias, **statistics}, attributes)


def _batch_norm_cases() -> Iterator[tuple[str, Call]]:
    x = noise(2, 3, 5, 7)
    yield "two-images", _batch_norm(x)
    yield "planes-longer-than-a-block", _batch_norm(noise(1, 2, PAST_A_BLOCK))
    yield "channels-past-a-block", _batch_norm(noise(2, 65, 1, 1))
    yield "rank-2", _batch_norm(noise(4, 3))
    yield "one-element", _batch_norm(noise(1, 1, 1, 1))
    yield "no-images", _batch_norm(noise(0, 3, 2, 2))
    yield "tiny-variance", _batch_norm(x, spread=1e-3)
    yield "large-epsilon", _batch_norm(x, epsilon=0.1)
    yield "float16", _batch_norm(x.astype(np.float16))


def _generate_batch_norm(rng: np.random.Generator) -> Call:
    return _batch_norm(_random_rows(rng), epsilon=pick(rng, [1e-5, 1e-3]))


def _reduce(op_type: str, x: np.ndarray, axes: Sequence[int] | None = (-1,), **attributes: Any) -> Call:
    if op_type == "ReduceLogSum":
        x = abs(x)
    elif op_type == "ReduceProd":  # Factors near ±1 keep a long product in range.
        x = np.sign(x) * (1 + np.sin(x) / 16)
    return Call({"x": x, "axes": None if axes is None else ints(axes)}, attributes, opset=18)


def _reduction_cases(op_type: str) -> Iterator[tuple[str, Call]]:
    reduce, x = partial(_reduce, op_type), noise(2, 3, 5)
    yield from ((name, reduce(rows)) for name, rows in _rows() if rows.size)
    # ONNX Runtime ignores a negative axis where the input is empty.
    yield "no-rows", reduce(noise(0, 5), [1])
    yield "first-axis-dropped", reduce(x, [0], keepdims=0)
    yield "axes-apart", reduce(x, [2, 0])
    yield "all-axes", reduce(x, None)
    # ReduceSum has taken its axes as an input since opset 13.
    opset = 12 if op_type == "ReduceSum" else 17
    yield "axes-as-attribute", dataclasses.replace(reduce(x, None), attributes={"axes": [1]}, opset=opset)


def _generate_reduction(op_type: str, rng: np.random.Generator) -> Call:
    return _reduce(op_type, _random_rows(rng), pick(rng, [[-1], [1], [0, 2], None]), keepdims=pick(rng, [0, 1]))


def _global_pool_cases() -> Iterator[tuple[str, Call]]:
    yield "two-images", Call({"x": noise(2, 3, 5, 7)})
    yield from ((name, Call({"x": x.reshape(1, -1, x.shape[-1])})) for name, x in _rows() if x.size)


def _generate_global_pool(rng: np.random.Generator) -> Call:
    return Call({"x": _random_rows(rng)})


ROWS = [
    *(Operator(name, name, _softmax_cases, _generate_softmax) for name in ("Softmax", "LogSoftmax")),
    Operator(
        "LayerNormalization", "LayerNormalization", _layer_norm_cases, _generate_layer_norm, constants=("scale", "bias")
    ),
    Operator(
        "BatchNormalization",
        "BatchNormalization",
        _batch_norm_cases,
        _generate_batch_norm,
        constants=("scale", "bias", "mean", "variance"),
    ),
    *(
        Operator(name, name, partial(_reduction_cases, name), partial(_generate_reduction, name), constants=("axes",))
        for name in (f"Reduce{kind}" for kind in _REDUCTIONS.split())
    ),
    *(
        Operator(name, name, _global_pool_cases, _generate_global_pool)
        for name in ("GlobalAveragePool", "GlobalMaxPool")
    ),
]
