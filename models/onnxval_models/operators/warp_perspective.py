from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxval_models.graph import floats, ints
from onnxval_models.operators.data import near_boundaries, noise, pick, slug
from onnxval_models.operators.record import Call, Operator, function_call

_SHAPES = {"square": (8, 8), "wide": (5, 12), "tall": (12, 5)}
_SIZE = (10, 11)
# Matrices map an output pixel to its source.
_HALVE = [[0.5, 0, 0], [0, 0.5, 0], [0, 0, 1]]


def _homographies(count: int, height: int, width: int, seed: int | np.random.Generator = 0) -> np.ndarray:
    """Tilted views that see past all four borders of the image."""
    overview = np.array([[(width + 6) / _SIZE[1], 0, -3], [0, (height + 6) / _SIZE[0], -3], [0, 0, 1]])
    spread = np.array([[0.1, 0.1, 0.5], [0.1, 0.1, 0.5], [0.005, 0.005, 0]])
    return floats(overview + spread * noise(count, 3, 3, seed=seed))


def _call(images: np.ndarray, matrices: Any, index: Any = None, **attributes: Any) -> Call:
    inputs = {"images": images, "matrices": floats(matrices), "index": None if index is None else ints(index)}
    return Call(inputs, {"size": _SIZE} | attributes)


def _edge_cases() -> Iterator[tuple[str, Call]]:
    from onnxval_models.functions import BORDERS, INTERPOLATIONS

    for interpolation, border, channels, shape in itertools.product(INTERPOLATIONS, BORDERS, (1, 2, 3), _SHAPES):
        images, matrices = noise(1, channels, *_SHAPES[shape]), _homographies(1, *_SHAPES[shape])
        call = _call(images, matrices, interpolation=interpolation, border=border, border_value=1.5)
        yield slug(interpolation, border, f"{channels}ch", shape), call
    one, tilted = noise(1, 3, 8, 8), _homographies(1, 8, 8)
    for interpolation in INTERPOLATIONS:
        method: dict[str, Any] = {"interpolation": interpolation}
        yield slug(interpolation, "identity"), _call(one, [np.eye(3)], size=(8, 8), **method)
        yield slug(interpolation, "exact-double"), _call(one, [_HALVE], size=(16, 16), border="replicate", **method)
        yield slug(interpolation, "nhwc"), _call(noise(1, 8, 8, 3), tilted, layout="NHWC", **method)
        yield slug(interpolation, "int8"), _call(noise(1, 3, 8, 8, dtype=np.int8), tilted, border_value=-7, **method)
        quantized = _call(noise(1, 8, 8, 3, dtype=np.uint8), tilted, layout="NHWC", zero_point=128, **method)
        yield slug(interpolation, "uint8-zero-point"), quantized
    for border in BORDERS:
        yield slug("far-outside", border), _call(one, [[[7.25, 0, -40], [0, 6.5, -30], [0, 0, 1]]], border=border)
        yield slug("one-pixel", border), _call(noise(1, 3, 1, 1), _homographies(1, 1, 1), border=border)
    yield "one-matrix-per-image", _call(noise(3, 3, 8, 8), _homographies(3, 8, 8))
    yield "matrix-indices", _call(noise(5, 3, 8, 8), _homographies(123, 8, 8), (3 + 2 * np.arange(123)) % 5)
    yield "horizon-in-view", _call(one, [[[1, 0, 0], [0, 1, 0], [-0.25, 0, 1]]])


def _generate(rng: np.random.Generator) -> Call:
    from onnxval_models.functions import BORDERS, INTERPOLATIONS

    batch, channels, height, width, count = (int(n) for n in rng.integers(1, [4, 4, 14, 14, 5]))
    matrices = _homographies(count, height, width, rng)
    # A pure shift by about a whole or half pixel puts every sample beside a boundary.
    matrices[0] = np.eye(3)
    matrices[0, :2, 2] = near_boundaries(rng, -4, 2, 2)
    layout, dtype = pick(rng, ["NCHW", "NHWC"]), pick(rng, ["float32", "float32", "int8", "uint8"])
    shape = (channels, height, width) if layout == "NCHW" else (height, width, channels)
    return _call(
        noise(batch, *shape, dtype=dtype, seed=rng),
        matrices,
        rng.integers(batch, size=count),
        interpolation=pick(rng, INTERPOLATIONS),
        border=pick(rng, BORDERS),
        border_value=pick(rng, [0, 3]),
        layout=layout,
        zero_point=pick(rng, [0, 128]) if dtype == "uint8" else 0,
    )


WARP_PERSPECTIVE = Operator(
    "WarpPerspective", "WarpPerspective", _edge_cases, _generate, build=function_call, domain="onnxval"
)
