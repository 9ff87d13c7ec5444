from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from onnxval_models.graph import DEFAULT_OPSET, floats
from onnxval_models.operators.data import near_boundaries, noise, pick, slug
from onnxval_models.operators.record import Call, Operator

_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")


def _call(
    x: np.ndarray, grid: np.ndarray, mode: str, padding: str = "zeros", corners: int = 0, opset: int = DEFAULT_OPSET
) -> Call:
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    return Call({"x": x, "grid": grid.astype(x.dtype)}, attributes, opset)


def _lattice(steps: np.ndarray) -> np.ndarray:
    return floats(np.stack(np.meshgrid(steps, steps), axis=-1)[None])


def _edge_cases() -> Iterator[tuple[str, Call]]:
    x, scattered = noise(2, 3, 5, 7), 0.9 * noise(2, 6, 8, 2, seed=1)
    for mode, padding, corners in itertools.product(_MODES, _PADDINGS, (0, 1)):
        yield slug(mode, padding) + "-align-corners" * corners, _call(x, scattered, mode, padding, corners)
    # On a 4×4 image these hit every pixel's centre and every edge between pixels exactly.
    centres_and_edges = _lattice(np.arange(-6, 7) / 4)
    for mode, padding in itertools.product(_MODES, _PADDINGS):
        yield slug(mode, padding, "centres-and-edges"), _call(noise(1, 2, 4, 4), centres_and_edges, mode, padding)
    for padding in _PADDINGS:
        yield slug("bilinear", padding, "far-outside"), _call(x, 9 * scattered, "bilinear", padding)
        yield slug("bilinear", padding, "one-pixel"), _call(noise(2, 2, 1, 1), scattered, "bilinear", padding)
    yield "bilinear-float16", _call(x.astype(np.float16), scattered, "bilinear")
    for mode in ("linear", "cubic"):
        yield slug(mode, "opset-20"), _call(x, scattered, mode, opset=20)


def _generate(rng: np.random.Generator) -> Call:
    batch, channels, size, rows, columns = (int(n) for n in rng.integers([1, 1, 2, 1, 1], [3, 5, 13, 9, 9]))
    corners = pick(rng, [0, 1])
    grid = near_boundaries(rng, -1.5, 1.5, batch, rows, columns, 2, step=1 / (size - corners))
    x = noise(batch, channels, size, pick(rng, [size, size + 3]), seed=rng)
    return _call(x, grid, pick(rng, _MODES), pick(rng, _PADDINGS), corners)


GRID_SAMPLE = Operator("GridSample", "GridSample", _edge_cases, _generate)
