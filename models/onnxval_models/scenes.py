"""Seeded pictures for the built-in detector: coloured shapes on a grey, unevenly lit, noisy background."""

from __future__ import annotations

import colorsys
from dataclasses import dataclass

import numpy as np

HEIGHT, WIDTH = 192, 256
LABELS = ("block", "disc", "cross")
# Drawn like the others, but not to be reported: the detector's second stage has to reject it.
DECOY = "diamond"
SMALLEST, LARGEST = 30, 56
# The detector measures an object along rays from its centre, which must not reach a neighbour.
GAP = 20
_PLACEMENT_TRIES = 60


@dataclass(frozen=True)
class Scene:
    """`image` is uint8 RGB of shape [1, 192, 256, 3]. Boxes are x1, y1, x2, y2 in pixels; labels index LABELS."""

    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    decoys: np.ndarray

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        return {"image": self.image}


def draw_scene(seed: int = 0) -> Scene:
    """Draw two to five objects and one decoy."""
    rng = np.random.default_rng(seed)
    boxes = _place_boxes(rng, count=int(rng.integers(3, 7)))
    labels = rng.permutation(np.arange(len(boxes) - 1) + rng.integers(len(LABELS))) % len(LABELS)
    image = _background(rng)
    for (x1, y1, x2, y2), shape in zip(boxes, [DECOY, *(LABELS[label] for label in labels)], strict=True):
        colour = np.array(colorsys.hsv_to_rgb(rng.random(), 0.8, rng.uniform(0.8, 0.9)))
        cover = shape_mask(shape, y2 - y1, x2 - x1)[..., None]
        image[y1:y2, x1:x2] += cover * (colour - image[y1:y2, x1:x2])
    noisy = 255 * image + rng.normal(0, 3, image.shape)
    pixels = noisy.round().clip(0, 255).astype(np.uint8)
    return Scene(pixels[None], boxes[1:].astype(np.float32), labels, boxes[:1].astype(np.float32))


def shape_mask(shape: str, height: int, width: int, oversampling: int = 6) -> np.ndarray:
    """The share of each pixel that the shape covers, when it fills a box of this size."""
    y, x = (np.abs((np.arange(n * oversampling) + 0.5) / (n * oversampling) * 2 - 1) for n in (height, width))
    y, x = np.meshgrid(y, x, indexing="ij")
    inside = {
        "block": np.maximum(x, y) <= 1,
        "disc": np.hypot(x, y) <= 1,
        "cross": np.minimum(x, y) <= 0.3,
        "diamond": x + y <= 1,
    }[shape]
    return inside.reshape(height, oversampling, width, oversampling).mean(axis=(1, 3))


def _place_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    boxes = np.zeros((0, 4), np.int64)
    for _ in range(_PLACEMENT_TRIES * count):
        size = rng.integers(SMALLEST, LARGEST + 1, 2)
        corner = rng.integers(2, np.array([WIDTH, HEIGHT]) - size - 1)
        apart = (corner >= boxes[:, 2:] + GAP) | (corner + size + GAP <= boxes[:, :2])
        if apart.any(axis=1).all():
            boxes = np.vstack([boxes, [*corner, *corner + size]])
        if len(boxes) == count:
            break
    return boxes


def _background(rng: np.random.Generator) -> np.ndarray:
    y, x = np.mgrid[:HEIGHT, :WIDTH] / WIDTH
    slope_y, slope_x = rng.uniform(-0.15, 0.15, 2)
    ripple = 0.04 * np.sin(rng.uniform(10, 30) * x + rng.uniform(10, 30) * y)
    grey = rng.uniform(0.3, 0.6) + slope_y * y + slope_x * x + ripple
    return np.repeat(grey[..., None], 3, axis=2)
