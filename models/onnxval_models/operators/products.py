"""MatMul and Gemm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxval_models.operators.data import noise, pick
from onnxval_models.operators.record import Call, Operator

# Rows, inner length and columns.
_SIZES = {
    "whole-tiles": (128, 128, 128),
    "smaller-than-a-tile": (3, 5, 7),
    "rows-past-a-tile": (129, 64, 64),
    "columns-past-a-tile": (64, 64, 129),
    "inner-past-a-tile": (64, 129, 64),
    "long-inner": (2, 1025, 3),
    "outer-product": (5, 1, 7),
    "one-element": (1, 1, 1),
    "no-rows": (0, 5, 7),
    "no-inner": (3, 0, 7),
}
_BATCHES: dict[str, list[tuple[int, ...]]] = {
    "batch": [(2, 3, 4, 5), (2, 3, 5, 6)],
    "batch-times-matrix": [(2, 4, 5), (5, 6)],
    "matrix-times-batch": [(4, 5), (2, 5, 6)],
    "broadcast-batches": [(2, 1, 4, 5), (3, 5, 6)],
    "vector-times-matrix": [(5,), (5, 6)],
    "matrix-times-vector": [(4, 5), (5,)],
}
_TILE_EDGES = (1, 15, 16, 17, 31, 33, 64, 65, 129)


def _product(*shapes: Sequence[int], dtype: Any = np.float32, seed: int = 0, **attributes: Any) -> Call:
    arrays = (noise(*shape, dtype=dtype, seed=seed + index) for index, shape in enumerate(shapes))
    return Call(dict(zip("abc", arrays, strict=False)), attributes)


def _matrix_cases() -> Iterator[tuple[str, Call]]:
    yield from ((name, _product((m, k), (k, n))) for name, (m, k, n) in _SIZES.items())
    a, b = noise(3, 5), noise(5, 7, seed=1)
    yield "beyond-float16", Call({"a": 1e6 * a, "b": 1e-9 * b})
    yield "float16", _product((17, 33), (33, 9), dtype=np.float16)
    # The first half of each sum passes float16's largest number, and the second takes it back.
    a, b = 100 + noise(2, 256), np.repeat([8, -7.75], 128)[:, None] + noise(256, 3, seed=1) / 16
    yield "sums-overflow-float16", Call({"a": a.astype(np.float16), "b": b.astype(np.float16)})


def _matmul_cases() -> Iterator[tuple[str, Call]]:
    yield from _matrix_cases()
    yield from ((name, _product(*shapes)) for name, shapes in _BATCHES.items())


def _generate_matmul(rng: np.random.Generator) -> Call:
    m, k, n = (pick(rng, _TILE_EDGES) for _ in range(3))
    first, second = (pick(rng, [(), (1,), (2,)]) for _ in range(2))
    return _product((*first, m, k), (*second, k, n), seed=int(rng.integers(1 << 30)))


def _gemm_cases() -> Iterator[tuple[str, Call]]:
    yield from _matrix_cases()
    # Square, so that a missed transpose or a bias along the wrong axis still has the right shape.
    square = (5, 5)
    for name, shape in {"matrix": square, "row": (5,), "column": (5, 1), "scalar": ()}.items():
        yield f"bias-{name}", _product(square, square, shape)
    yield "transposed-a", _product(square, square, transA=1)
    yield "transposed-b", _product(square, square, transB=1)
    yield "both-transposed", _product((5, 3), (7, 5), (7,), transA=1, transB=1)
    yield "alpha-and-beta", _product((3, 5), (5, 7), (7,), alpha=0.5, beta=-2.0)


def _generate_gemm(rng: np.random.Generator) -> Call:
    m, k, n = (pick(rng, _TILE_EDGES) for _ in range(3))
    flip_a, flip_b = pick(rng, [0, 1]), pick(rng, [0, 1])
    shapes = (k, m) if flip_a else (m, k), (n, k) if flip_b else (k, n), pick(rng, [(n,), (m, 1), (m, n)])
    return _product(*shapes, seed=int(rng.integers(1 << 30)), transA=flip_a, transB=flip_b, beta=pick(rng, [1.0, 0.5]))


PRODUCTS = [
    Operator("MatMul", "MatMul", _matmul_cases, _generate_matmul),
    Operator("Gemm", "Gemm", _gemm_cases, _generate_gemm),
]
