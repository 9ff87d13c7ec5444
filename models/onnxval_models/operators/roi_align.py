from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxval_models.graph import DEFAULT_OPSET, floats, ints
from onnxval_models.operators.data import near_boundaries, noise, pick, slug
from onnxval_models.operators.record import Call, Operator

_COORDINATE_MODES = ("half_pixel", "output_half_pixel")
# On a map 10 high and 12 wide.
_ROIS: dict[str, list[list[float]]] = {
    "whole-map": [[0, 0, 12, 10]],
    "several-rois": [[0, 0, 4, 4], [2, 1, 11, 9], [6, 5, 12, 10], [1, 7, 9, 9]],
    "fractional-bounds": [[0.3, 1.7, 7.9, 8.2], [2.51, 0.49, 5.125, 3.333]],
    "zero-size-roi": [[4, 3, 4, 3], [2.5, 1, 2.5, 8]],
    "roi-under-one-pixel": [[4.2, 3.1, 4.6, 3.4]],
    "inverted-roi": [[9, 8, 3, 2]],
    "roi-partly-off-map": [[-6, -5, 5, 4], [7, 6, 19, 16]],
    "roi-off-map": [[20, 20, 26, 25], [-12, -9, -4, -3]],
    # A sample counts from −1 to the size of the map, both included.
    "samples-on-the-limits": [[-1.5, -1.5, 4.5, 4.5], [-1, -1, 5, 5], [6.5, 4.5, 12.5, 10.5], [7, 5, 13, 11]],
}
_SEVERAL = _ROIS["several-rois"] + _ROIS["fractional-bounds"]


def _call(rois: Any, images: Any = None, x: np.ndarray | None = None, opset: int = DEFAULT_OPSET, **given: Any) -> Call:
    x = noise(2, 3, 10, 12) if x is None else x
    rois = floats(rois).reshape(-1, 4).astype(x.dtype)
    inputs = {"x": x, "rois": rois, "batch_indices": ints([0] * len(rois) if images is None else images)}
    return Call(inputs, {"output_height": 3, "output_width": 3, "sampling_ratio": 2} | given, opset)


def _edge_cases() -> Iterator[tuple[str, Call]]:
    for coordinates in _COORDINATE_MODES:
        mode: dict[str, Any] = {"coordinate_transformation_mode": coordinates}
        for name, rois in _ROIS.items():
            yield slug(name, coordinates), _call(rois, **mode)
        yield slug("adaptive-grid", coordinates), _call(_SEVERAL, sampling_ratio=0, **mode)
        yield slug("adaptive-grid-zero-size-roi", coordinates), _call(_ROIS["zero-size-roi"], sampling_ratio=0, **mode)
        yield slug("max", coordinates), _call(_SEVERAL, mode="max", **mode)
    yield (
        "max-of-negative-map",
        _call(_SEVERAL + _ROIS["roi-partly-off-map"], x=-1 - noise(1, 2, 10, 12) ** 2, mode="max"),
    )
    yield "max-adaptive-grid", _call(_SEVERAL, mode="max", sampling_ratio=0)
    yield "second-image", _call(_ROIS["whole-map"], [1])
    yield "mixed-images", _call(_ROIS["several-rois"], [1, 0, 0, 1])
    yield "spatial-scale", _call(16 * floats(_SEVERAL), spatial_scale=1 / 16)
    yield "oblong-output", _call(_SEVERAL, output_height=2, output_width=5, sampling_ratio=3)
    yield "many-channels", _call(_SEVERAL, x=noise(1, 67, 10, 12), output_height=7, output_width=7)
    yield "one-pixel-map", _call([[0, 0, 1, 1], [-1, -1, 3, 3]], x=noise(1, 2, 1, 1))
    yield "no-rois", _call([])
    yield "float16", _call(_ROIS["several-rois"], x=noise(1, 3, 10, 12, dtype=np.float16))
    yield "opset-10", _call(_SEVERAL, opset=10)


def _generate(rng: np.random.Generator) -> Call:
    batch, channels, height, width, count = (int(n) for n in rng.integers(1, [3, 6, 16, 16, 7]))
    corners = near_boundaries(rng, -3, max(height, width) + 1, count, 2)
    scale = pick(rng, [1.0, 0.25, 0.3])
    return _call(
        np.hstack([corners, corners + near_boundaries(rng, 0, 9, count, 2)]) / scale,
        rng.integers(batch, size=count),
        noise(batch, channels, height, width, seed=rng),
        mode=pick(rng, ["avg", "avg", "max"]),
        coordinate_transformation_mode=pick(rng, _COORDINATE_MODES),
        output_height=pick(rng, [1, 2, 3, 7]),
        output_width=pick(rng, [1, 2, 3, 7]),
        sampling_ratio=pick(rng, [0, 1, 2, 3]),
        spatial_scale=scale,
    )


ROI_ALIGN = Operator("RoiAlign", "RoiAlign", _edge_cases, _generate)
