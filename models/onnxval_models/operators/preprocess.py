"""Stretch and letterbox: as the fused Preprocess operator, and as a subgraph of standard operators."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxval_models.graph import Example
from onnxval_models.operators.data import noise, pick
from onnxval_models.operators.record import Call, Operator, function_call
from onnxval_models.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Size, build_preprocessing

_TARGET = (16, 16)
# The heights and widths of images. A letterbox of 20×32 leaves 6 rows to pad; one of 18×32 leaves 7.
_SOURCES = {
    "stretch-down": (23, 37),
    "stretch-up": (5, 9),
    "stretch-same-size": _TARGET,
    "stretch-one-pixel": (1, 1),
    "letterbox-even-rows": (20, 32),
    "letterbox-odd-rows": (18, 32),
    "letterbox-even-columns": (32, 20),
    "letterbox-odd-columns": (32, 18),
    "letterbox-rounded-size": (23, 37),
    "letterbox-up": (5, 9),
    "letterbox-no-padding": (24, 24),
    "letterbox-sliver": (1, 60),
}


def _call(images: np.ndarray, resize: str, channels: str = "rgb", size: Size = _TARGET) -> Call:
    attributes = {"size": size, "resize": resize, "channels": channels, "mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    return Call({"images": images}, attributes)


def _edge_cases() -> Iterator[tuple[str, Call]]:
    for name, source in _SOURCES.items():
        yield name, _call(noise(1, *source, 3, dtype=np.uint8), name.partition("-")[0])
    for resize in ("stretch", "letterbox"):
        yield f"{resize}-bgr", _call(noise(1, 18, 32, 3, dtype=np.uint8), resize, "bgr")
        yield f"{resize}-solid-colour", _call(np.full((1, 23, 37, 3), [255, 128, 7], np.uint8), resize)
        yield f"{resize}-oblong-target", _call(noise(1, 23, 37, 3, dtype=np.uint8), resize, size=(12, 31))


def _generate(rng: np.random.Generator) -> Call:
    height, width = (int(n) for n in rng.integers(1, 33, 2))
    source = [max(1, pick(rng, [n - 1, n + 1, n // 2, 2 * n, 2 * n + 1, 45])) for n in (height, width)]
    images = noise(1, *source, 3, dtype=np.uint8, seed=rng)
    return _call(images, pick(rng, ["stretch", "letterbox"]), pick(rng, ["rgb", "bgr"]), (height, width))


def _subgraph(_: Operator, call: Call) -> Example:
    (image,), recipe = call.inputs.values(), call.attributes
    assert image is not None
    return build_preprocessing(
        image, recipe["size"], letterbox=recipe["resize"] == "letterbox", swap_channels=recipe["channels"] == "bgr"
    )


PREPROCESS = Operator("Preprocess", "Preprocess", _edge_cases, _generate, build=function_call, domain="onnxval")
PREPROCESS_SUBGRAPH = Operator("PreprocessSubgraph", "Resize", _edge_cases, _generate, build=_subgraph)
