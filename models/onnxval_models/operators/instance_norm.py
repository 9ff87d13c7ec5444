"""InstanceNormalization, and InstanceNormInfer, which is given its statistics."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxval_models.graph import floats
from onnxval_models.operators.data import noise, pick, slug
from onnxval_models.operators.record import Call, Operator, function_call

_TYPES = ("float32", "float16")
_SHAPES = {"rank-3": (2, 3, 11), "rank-4": (2, 3, 5, 7), "rank-5": (1, 2, 3, 4, 5)}


def _planes() -> Iterator[tuple[str, np.ndarray]]:
    for dtype, (name, shape) in itertools.product(_TYPES, _SHAPES.items()):
        yield slug(name, dtype), noise(*shape, dtype=dtype)
    x = noise(2, 3, 8, 9)
    # Dividing by n − 1 shows most on few values; a wrong epsilon, where the variance is as small as it.
    yield "two-values", noise(2, 3, 2)
    yield "tiny-variance", 1e-3 * x
    yield "constant-plane", np.full_like(x, 3)
    yield "large-mean", 1000 + x
    yield "large-mean-float16", (100 + x).astype(np.float16)
    yield "squares-overflow-float16", (60 * x).astype(np.float16)
    yield "images-differ", x * floats([1, 20]).reshape(2, 1, 1, 1) + floats([5, -3]).reshape(2, 1, 1, 1)
    yield "odd-long-plane", noise(1, 2, 67, 129)


def _random_planes(rng: np.random.Generator) -> np.ndarray:
    dtype = pick(rng, _TYPES)
    length = pick(rng, [2, 3, 7, 8, 9, 127, 128, 129, 1023, 1025, 4097])
    x = noise(pick(rng, [1, 2]), pick(rng, [1, 3, 5]), length, seed=rng)
    return (pick(rng, [1e-3, 1, 30]) * (x + pick(rng, [0, 3, 100]))).astype(dtype)


def _affine(x: np.ndarray) -> dict[str, np.ndarray]:
    channels = x.shape[1]
    return {"gamma": noise(channels, dtype=x.dtype, seed=1), "beta": noise(channels, dtype=x.dtype, seed=2)}


def _normalise(x: np.ndarray, **attributes: Any) -> Call:
    return Call({"x": x, **_affine(x)}, attributes)


def _normalisation_cases() -> Iterator[tuple[str, Call]]:
    yield from ((name, _normalise(x)) for name, x in _planes())
    yield "large-epsilon", _normalise(noise(2, 3, 5, 7), epsilon=0.1)
    yield "one-value", _normalise(noise(2, 3, 1, 1))


def _generate_normalisation(rng: np.random.Generator) -> Call:
    return _normalise(_random_planes(rng), epsilon=pick(rng, [1e-5, 1e-3]))


def _infer(x: np.ndarray, affine: bool = True, **attributes: Any) -> Call:
    planes = x.reshape(*x.shape[:2], -1).astype(np.float64)
    # Not quite the data's own statistics, so that a kernel which computes them afresh is wrong.
    mean, variance = planes.mean(axis=2) + planes.std(axis=2) / 4, planes.var(axis=2) * 1.25
    inputs = {"x": x, "mean": mean.astype(x.dtype), "variance": variance.astype(x.dtype)}
    return Call(inputs | (_affine(x) if affine else {}), attributes)


def _inference_cases() -> Iterator[tuple[str, Call]]:
    yield from ((name, _infer(x)) for name, x in _planes())
    for dtype in _TYPES:
        yield slug("no-gamma-and-beta", dtype), _infer(noise(2, 3, 5, 7, dtype=dtype), affine=False)
        x = noise(4, 6, dtype=dtype)
        statistics = {"mean": noise(4, 6, dtype=dtype, seed=3), "variance": noise(4, 6, dtype=dtype, seed=4) ** 2}
        yield slug("rank-2", dtype), Call({"x": x, **statistics, **_affine(x)})
    yield "large-epsilon", _infer(noise(2, 3, 5, 7), epsilon=0.1)


def _generate_inference(rng: np.random.Generator) -> Call:
    return _infer(_random_planes(rng), affine=rng.random() < 0.7, epsilon=pick(rng, [1e-5, 1e-3]))


INSTANCE_NORMALIZATION = Operator(
    "InstanceNormalization",
    "InstanceNormalization",
    _normalisation_cases,
    _generate_normalisation,
    constants=("gamma", "beta"),
)
INSTANCE_NORM_INFER = Operator(
    "InstanceNormInfer",
    "InstanceNormInfer",
    _inference_cases,
    _generate_inference,
    build=function_call,
    cross_check="medium",
    domain="onnxval",
)
