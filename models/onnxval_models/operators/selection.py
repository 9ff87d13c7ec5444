"""NonMaxSuppression and TopK."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxval_models.graph import floats, ints
from onnxval_models.operators.data import noise, pick
from onnxval_models.operators.record import Call, Operator

_APART = [[0, 0, 1, 1], [0, 2, 1, 3], [0, 4, 1, 5], [0, 6, 1, 7]]
_CHAIN = [[0, 0, 4, 4], [0, 1, 4, 5], [0, 2, 4, 6]]
# The intersection is 2 and the union 4, with no rounding.
_HALF_OVERLAP = [[0, 0, 1, 3], [0, 1, 1, 4]]


def _nms(boxes: Any, scores: Any, limit: int = 100, iou: float = 0.5, cut: float | None = 0.0, **given: Any) -> Call:
    inputs = {
        "boxes": np.array(boxes, np.float32, ndmin=3),
        "scores": np.array(scores, np.float32, ndmin=3),
        "max_output_boxes_per_class": ints([limit]),
        "iou_threshold": floats([iou]),
        "score_threshold": None if cut is None else floats([cut]),
    }
    return Call(inputs, given)


def _crowd(seed: int | np.random.Generator, batch: int, classes: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Boxes on whole pixels and scores in sixteenths: equal scores and IoUs right on a threshold are common."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 3 + int(count**0.5), (batch, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(1, 5, corners.shape)], axis=-1)
    return boxes, rng.integers(0, 17, (batch, classes, count)) / 16


def _nms_cases() -> Iterator[tuple[str, Call]]:
    below_half, above_half = np.nextafter(np.float32(0.5), floats([0, 1]))
    yield "no-overlap", _nms(_APART, [0.3, 0.9, 0.6, 0.7])
    yield "suppressed-box-does-not-suppress", _nms(_CHAIN, [0.9, 0.8, 0.7])
    yield "iou-on-threshold", _nms(_HALF_OVERLAP, [0.9, 0.8])
    yield "iou-above-threshold", _nms(_HALF_OVERLAP, [0.9, 0.8], iou=0.4999)
    yield "score-on-threshold", _nms(_APART, [0.9, 0.5, above_half, below_half], cut=0.5)
    yield "touching-boxes-threshold-zero", _nms([[0, 0, 1, 1], [0, 1, 1, 2], [0, 1.5, 1, 3]], [0.9, 0.8, 0.7], iou=0)
    yield "identical-boxes-threshold-one", _nms([[0, 0, 2, 2]] * 3, [0.9, 0.8, 0.7], iou=1)
    yield "tied-scores-apart", _nms(_APART, [0.5] * 4)
    yield "tied-scores-overlapping", _nms(_CHAIN, [0.5] * 3)
    yield "zero-area-boxes", _nms([[1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 2, 2], [0, 1, 2, 1]], [0.9, 0.8, 0.7, 0.6])
    yield "flipped-corners", _nms([[4, 4, 0, 0], [0, 5, 4, 1], [4, 2, 0, 6]], [0.9, 0.8, 0.7])
    yield "centre-format", _nms([[2, 2, 4, 4], [3, 2, 4, 4], [4, 2, 4, 4]], [0.9, 0.8, 0.7], center_point_box=1)
    yield "negative-scores-no-cut", _nms(_APART, [-0.3, -2, 0, 0.7], cut=None)
    yield "output-limit", _nms(_APART, [0.3, 0.9, 0.6, 0.7], limit=2)
    yield "output-limit-zero", _nms(_APART, [0.3, 0.9, 0.6, 0.7], limit=0)
    yield "all-below-cut", _nms(_APART, [0.1] * 4, cut=0.5)
    yield "no-boxes", _nms(np.zeros((1, 0, 4)), np.zeros((1, 1, 0)))
    yield "batches-and-classes", _nms(*_crowd(0, 2, 3, 12), limit=5)
    yield "many-boxes", _nms(*_crowd(1, 1, 1, 300), limit=300, cut=0.25)


def _generate_nms(rng: np.random.Generator) -> Call:
    return _nms(
        *_crowd(rng, pick(rng, [1, 2]), pick(rng, [1, 3]), pick(rng, [1, 7, 31, 32, 33, 65])),
        limit=pick(rng, [1, 5, 100]),
        iou=pick(rng, [0, 0.25, 1 / 3, 0.5, 0.6]),
        cut=pick(rng, [None, 0, 0.5]),
        center_point_box=pick(rng, [0, 1]),
    )


def _top_k(x: np.ndarray, k: int, **attributes: Any) -> Call:
    return Call({"x": x, "k": ints([k])}, attributes)


def _top_k_cases() -> Iterator[tuple[str, Call]]:
    x = noise(3, 4, 20)
    yield "largest", _top_k(x, 5)
    yield "smallest", _top_k(x, 5, largest=0)
    yield "first-axis", _top_k(x, 2, axis=0)
    yield "k-is-one", _top_k(x, 1)
    yield "k-is-all", _top_k(x, 20)
    # ONNX's shape inference rejects a constant 0, but a k that is computed can still come out as one.
    yield "k-is-zero", Call({"x": x, "k": ints([0])}, fed=("k",))
    yield "all-equal", _top_k(np.ones((2, 20), np.float32), 5)
    yield "ties-across-the-cut", _top_k(x.round(), 5)
    yield "ties-smallest", _top_k(x.round(), 5, largest=0)
    yield "ties-in-long-rows", _top_k(noise(2, 5000).round(), 100)
    yield "signed-zeros", _top_k(floats([[-0.0, 0.0, -1, 0.0, -0.0]]), 3)
    yield "infinities", _top_k(floats([[1, -np.inf, np.inf, 0, -np.inf, np.inf]]), 5)
    yield "float16", _top_k(x.astype(np.float16), 5)
    for name, base in {"float32": 2**40, "float64": 2**60}.items():
        yield f"int64-beyond-{name}", _top_k(base + ints([[3, 1, 4, 0, 5, 2]]), 3)


def _generate_top_k(rng: np.random.Generator) -> Call:
    length = pick(rng, [1, 31, 32, 33, 255, 256, 257, 1025, 3000])
    x = noise(pick(rng, [1, 3]), length, seed=rng).round(pick(rng, [0, 1, 6]))
    return _top_k(x, min(length, pick(rng, [1, 2, 16, 17, 300, length])), largest=pick(rng, [0, 1]))


NON_MAX_SUPPRESSION = Operator(
    "NonMaxSuppression",
    "NonMaxSuppression",
    _nms_cases,
    _generate_nms,
    outputs=("selected_indices",),
    constants=("max_output_boxes_per_class", "iou_threshold", "score_threshold"),
)
TOP_K = Operator("TopK", "TopK", _top_k_cases, _generate_top_k, outputs=("values", "indices"), constants=("k",))
