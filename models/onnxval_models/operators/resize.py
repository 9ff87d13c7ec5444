"""Resize, and its crop-and-resize mode as an operator of its own."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxval_models.graph import DEFAULT_OPSET, floats, ints
from onnxval_models.operators.data import noise, pick, slug
from onnxval_models.operators.record import Call, Operator

_MODES = ("nearest", "linear", "cubic")
_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric")
_NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_CONSTANTS = ("scales", "sizes")
# Boxes are y1, x1, y2, x2 as shares of the image. On binary fractions, every order of operations gives the same.
_EXACT_BOXES = {
    "whole-image": (0, 0, 1, 1),
    "binary-fractions": (0.25, 0.125, 0.75, 0.875),
    "partly-outside": (-0.25, 0.5, 0.75, 1.5),
    "wholly-outside": (1.25, 1.25, 1.75, 1.5),
    "mirrored": (0.75, 1, 0.25, 0),
    "zero-size-box": (0.5, 0.25, 0.5, 0.25),
}


def _call(
    x: np.ndarray,
    size: Sequence[int] | None = None,
    scale: Sequence[float] | None = None,
    roi: np.ndarray | None = None,
    **attributes: Any,
) -> Call:
    """`size` and `scale` are those of the last axes, or of `axes`."""
    kept = () if "axes" in attributes else x.shape[: x.ndim - len(size or scale or ())]
    scales = None if scale is None else floats([1] * len(kept) + [*scale])
    sizes = None if size is None else ints([*kept, *size])
    opset = 18 if attributes.keys() & {"antialias", "axes"} else DEFAULT_OPSET
    if attributes.get("coordinate_transformation_mode") == "half_pixel_symmetric":
        opset = 19
    return Call({"x": x, "roi": roi, "scales": scales, "sizes": sizes}, attributes, opset)


def _resize_cases() -> Iterator[tuple[str, Call]]:
    x = noise(1, 2, 7, 9)
    for mode, coordinates in itertools.product(_MODES, _COORDINATE_MODES):
        attributes: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": coordinates}
        yield slug(mode, coordinates, "up"), _call(x, scale=(1.7, 2.3), **attributes)
        yield slug(mode, coordinates, "down"), _call(x, (4, 5), **attributes)
    for mode in _MODES:
        yield slug(mode, "double"), _call(noise(2, 3, 7, 9), scale=(2, 2), mode=mode)
        yield slug(mode, "same-size"), _call(x, (7, 9), mode=mode)
        yield slug(mode, "from-one-pixel"), _call(noise(1, 2, 1, 1), (3, 4), mode=mode)
        for coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners"):
            call = _call(x, (1, 1), mode=mode, coordinate_transformation_mode=coordinates)
            yield slug(mode, coordinates, "to-one-pixel"), call
    for nearest in _NEAREST_MODES:
        call = _call(x, scale=(2, 4), nearest_mode=nearest, coordinate_transformation_mode="asymmetric")
        yield slug("nearest-ties", nearest), call
    # In exact arithmetic these coordinates are halves; in float32 some land just beside them.
    for nearest in _NEAREST_MODES[:2]:
        yield slug("nearest-inexact-ties", nearest), _call(noise(1, 1, 14, 20), (9, 6), nearest_mode=nearest)
    for mode, dtype in itertools.product(_MODES[:2], ("float16", "uint8")):
        yield slug(mode, dtype), _call(noise(1, 3, 7, 9, dtype=dtype), (11, 13), mode=mode)
    yield "linear-uint8-white", _call(np.full((1, 1, 7, 9), 255, np.uint8), (11, 13), mode="linear")
    for dtype in ("float32", "uint8"):
        yield slug("linear-nhwc", dtype), _call(noise(1, 7, 9, 3, dtype=dtype), (11, 13, 3), mode="linear")
    yield "linear-long-row", _call(noise(1, 1, 2, 1920), (3, 641), mode="linear")
    yield "linear-axes", _call(x, (13, 4), mode="linear", axes=[3, 2])
    yield "linear-keep-aspect", _call(x, (12, 12), mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_larger")
    yield "cubic-coefficient", _call(x, (11, 13), mode="cubic", cubic_coeff_a=-0.5)
    yield "cubic-exclude-outside", _call(x, (11, 13), mode="cubic", exclude_outside=1)
    for mode, exclude in itertools.product(_MODES[1:], (0, 1)):
        call = _call(noise(1, 2, 17, 23), (5, 9), mode=mode, antialias=1, exclude_outside=exclude)
        yield slug(mode, "antialias") + "-exclude-outside" * exclude, call


def _generate_resize(rng: np.random.Generator) -> Call:
    height, width = (int(n) for n in rng.integers(1, 25, 2))
    x = noise(1, pick(rng, [1, 3]), height, width, seed=rng)
    mode = pick(rng, _MODES)
    attributes: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": pick(rng, _COORDINATE_MODES)}
    if mode == "nearest":
        attributes["nearest_mode"] = pick(rng, _NEAREST_MODES)
    if rng.random() < 0.3:
        scales = [max(pick(rng, [0.5, 0.6, 1.0, 1.5, 2.0, 7 / 3]), 1.01 / n) for n in (height, width)]
        return _call(x, scale=scales, **attributes)
    sizes = [max(1, pick(rng, [1, n - 1, n + 1, n // 2, 2 * n - 1, 2 * n, 3 * n // 2])) for n in (height, width)]
    return _call(x, sizes, **attributes)


def _crop(x: np.ndarray, box: Sequence[float], size: Sequence[int], mode: str, outside: float = 10.0) -> Call:
    roi = floats([0, 0, *box[:2], 1, 1, *box[2:]])
    cropping = "tf_crop_and_resize"
    return _call(x, size, roi=roi, mode=mode, coordinate_transformation_mode=cropping, extrapolation_value=outside)


def _crop_cases() -> Iterator[tuple[str, Call]]:
    x = noise(1, 2, 9, 17)
    for mode in _MODES:
        for name, box in _EXACT_BOXES.items():
            yield slug(mode, name), _crop(x, box, (5, 9), mode)
        stored = _crop(x, _EXACT_BOXES["binary-fractions"], (5, 9), mode)
        yield slug(mode, "constant-box"), dataclasses.replace(stored, constants=["roi"])
        yield slug(mode, "to-one-pixel"), _crop(x, _EXACT_BOXES["binary-fractions"], (1, 1), mode)
        yield slug(mode, "decimal-box"), _crop(x, (0.2, 0.2, 0.8, 0.8), (6, 7), mode)
        # 0.2·223 + 0.8·223 exceeds 223 in float32: whether the last row is inside depends on the order of operations.
        yield slug(mode, "edge-on-last-row"), _crop(noise(1, 1, 224, 5), (0.2, 0, 1, 1), (7, 3), mode)
        yield slug(mode, "edge-on-last-column"), _crop(noise(1, 1, 5, 224), (0, 0.8, 1, 1), (3, 14), mode)


def _generate_crop(rng: np.random.Generator) -> Call:
    x = noise(1, 2, *rng.integers(16, 64, 2), seed=rng)
    starts = [pick(rng, [0, 0.1, 0.2, 0.25, 0.3, -0.1]) for _ in range(2)]
    ends = [pick(rng, [1, 1, 0.75, 0.8, 1.1]) for _ in range(2)]
    return _crop(x, starts + ends, rng.integers(1, 15, 2).tolist(), pick(rng, _MODES), pick(rng, [0.0, 10.0]))


RESIZE = Operator("Resize", "Resize", _resize_cases, _generate_resize, constants=_CONSTANTS)
CROP_AND_RESIZE = Operator("CropAndResize", "Resize", _crop_cases, _generate_crop, constants=_CONSTANTS)


def _upsample(x: np.ndarray, scale: Sequence[float], mode: str) -> Call:
    return Call({"x": x, "scales": floats([1, 1, *scale])}, {"mode": mode}, opset=9)


def _upsample_cases() -> Iterator[tuple[str, Call]]:
    for mode in ("nearest", "linear"):
        yield slug(mode, "double"), _upsample(noise(2, 3, 5, 7), (2, 2), mode)
        yield slug(mode, "fractional"), _upsample(noise(1, 2, 5, 7), (1.25, 2.5), mode)
        yield slug(mode, "past-a-block"), _upsample(noise(1, 1, 5, 205), (1, 2), mode)
        yield slug(mode, "from-one-pixel"), _upsample(noise(1, 2, 1, 1), (3, 2), mode)


def _generate_upsample(rng: np.random.Generator) -> Call:
    x = noise(1, 2, pick(rng, [1, 4, 9]), pick(rng, [1, 16, 33]), seed=rng)
    return _upsample(x, [pick(rng, [1, 1.25, 2, 4]) for _ in range(2)], pick(rng, ["nearest", "linear"]))


UPSAMPLE = Operator("Upsample", "Upsample", _upsample_cases, _generate_upsample, constants=("scales",))
