"""Where a pipeline puts an image's pixels: the recipe's way, and the ways that pipelines depart from it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from onnxval.preprocess.pictures import Size
from onnxval.preprocess.result import Mistake

# Bilinear filters, by the source coordinate of output pixel i where `length` pixels become `content`.
_COORDINATES: dict[str, Callable[[np.ndarray, int, float], np.ndarray]] = {
    "bilinear": lambda i, length, content: (i + 0.5) * length / content - 0.5,
    "align-corners": lambda i, length, content: i * (length - 1) / max(content - 1, 1),
    "asymmetric": lambda i, length, content: i * length / content,
}
_OPENCV = {
    "INTER_NEAREST": cv2.INTER_NEAREST,
    "INTER_CUBIC": cv2.INTER_CUBIC,
    "INTER_AREA": cv2.INTER_AREA,
    "INTER_LANCZOS4": cv2.INTER_LANCZOS4,
}
_PILLOW = {
    "antialias": Image.Resampling.BILINEAR,
    "NEAREST": Image.Resampling.NEAREST,
    "BICUBIC": Image.Resampling.BICUBIC,
    "LANCZOS": Image.Resampling.LANCZOS,
}

_CURE_SHIFT = "put (size - content) // 2 whole pixels of padding above and to the left"
_CURE_SIZE = "resize to round(side * ratio) pixels"
_CURE_FILTER = "resize bilinearly, with half-pixel centres"
_DEPARTURES = {
    "stretch": Mistake("resize-mode", "the image is stretched, not letterboxed", "keep the aspect ratio, and pad"),
    "letterbox": Mistake("resize-mode", "the image is letterboxed, not stretched", "resize to the full size"),
    "fractional": Mistake(
        "half-pixel-shift", "a half-pixel shift: odd letterbox padding is halved without rounding", _CURE_SHIFT
    ),
    "resampled": Mistake(
        "half-pixel-shift", "a half-pixel shift: with odd letterbox padding, the content is resampled", _CURE_SHIFT
    ),
    "late": Mistake(
        "half-pixel-shift",
        "the half pixel of odd letterbox padding is rounded up, which shifts the content by a whole one",
        _CURE_SHIFT,
    ),
    "blended": Mistake(
        "edge", "only the content's outermost pixels differ, as when a warp blends its border in", "repeat the edge"
    ),
    "corner": Mistake("not-centred", "the content is in the top left corner, not centred", _CURE_SHIFT),
    "truncated": Mistake("content-size", "the content's size is truncated, not rounded", _CURE_SIZE),
    "ratio": Mistake("content-size", "the content is sampled at the ratio, not at its rounded size", _CURE_SIZE),
    "unrounded": Mistake("content-size", "the content's size is not rounded to whole pixels", _CURE_SIZE),
    "antialias": Mistake(
        "antialias",
        "the resize antialiases, as Pillow and torchvision do, and the recipe does not",
        "use cv2.resize or antialias=False; if the model was trained with it, state --antialias",
    ),
    "bilinear": Mistake(
        "antialias", "the resize does not antialias, and the recipe does", "use Pillow's BILINEAR or antialias=True"
    ),
    "align-corners": Mistake(
        "align-corners", "the resize aligns corners, not pixel centres", "use align_corners=False"
    ),
    "asymmetric": Mistake("asymmetric", "the resize leaves out the half-pixel offset of pixel centres", _CURE_FILTER),
    **{name: Mistake("interpolation", f"the resize is OpenCV's {name}", _CURE_FILTER) for name in _OPENCV},
    **{
        name: Mistake("interpolation", f"the resize is Pillow's {name}", _CURE_FILTER)
        for name in ("NEAREST", "BICUBIC", "LANCZOS")
    },
}


@dataclass(frozen=True)
class Geometry:
    resize: str
    filter: str = "bilinear"
    placement: str = "centred"
    sizing: str = "rounded"

    def mistakes(self, stated: Geometry) -> list[Mistake]:
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(stated), strict=True)
        return [_DEPARTURES[mine] for mine, theirs in pairs if mine != theirs]

    @property
    def samples_between_pixels(self) -> bool:
        """Whether the content cannot be had by resizing to whole pixels and pasting."""
        return self.placement == "fractional" or self.sizing in ("ratio", "unrounded")


def geometries() -> Iterator[Geometry]:
    placements = ("centred", "blended", "fractional", "late", "resampled", "corner")
    for name in (*_COORDINATES, *_PILLOW, *_OPENCV):
        yield from (Geometry("stretch", name, placement) for placement in placements[:2])
        for sizing, placement in itertools.product(("rounded", "truncated", "ratio", "unrounded"), placements):
            geometry = Geometry("letterbox", name, placement, sizing)
            if not geometry.samples_between_pixels or (name in _COORDINATES and placement != "resampled"):
                yield geometry


@dataclass(frozen=True)
class Span:
    """The content along one axis of the output."""

    start: float
    length: float
    # The length at which the source is sampled.
    sampled: float

    @property
    def pixels(self) -> slice:
        return slice(math.floor(self.start), math.ceil(self.start + self.length - 1e-9))


def spans(geometry: Geometry, source: Size, size: Size) -> list[Span]:
    if geometry.resize == "stretch":
        return [Span(0, side, side) for side in size]
    ratio = min(size[0] / source[0], size[1] / source[1])
    found = []
    for extent, side in zip(source, size, strict=True):
        exact = min(extent * ratio, side)
        length = max({"truncated": int(extent * ratio), "unrounded": exact}.get(geometry.sizing, round(exact)), 1)
        half = (side - length) / 2
        starts = {"fractional": half, "resampled": half, "late": math.ceil(half), "corner": 0}
        start = starts.get(geometry.placement, math.floor(half))
        found.append(Span(start, length, exact if geometry.sizing == "ratio" else length))
    return found


@dataclass
class Rendering:
    """RGB levels as height × width × 3, and which pixels are content and which padding. A seam is neither."""

    levels: np.ndarray
    content: np.ndarray
    padding: np.ndarray


class Renderer:
    """Renders one image at one size, in any geometry."""

    def __init__(self, image: np.ndarray, size: Size):
        self._image, self._size = image, size
        self._sampled = functools.lru_cache(maxsize=4)(functools.partial(_sample, image))

    def render(self, geometry: Geometry, pad: float) -> Rendering:
        source = (self._image.shape[0], self._image.shape[1])
        both = spans(geometry, source, self._size)
        if geometry.samples_between_pixels:
            pasted = self._sampled(geometry.filter, *both)
        else:
            pasted = self._sampled(geometry.filter, *(Span(0, span.length, span.length) for span in both))
            for axis, span in enumerate(both):
                if span.start % 1:
                    pasted = _interpolate(pasted, axis, np.arange(span.length + 1) - 0.5)
        levels = np.full((*self._size, 3), pad, np.float32)
        box = tuple(span.pixels for span in both)
        levels[box] = pasted
        content, padding = np.zeros(self._size, bool), np.ones(self._size, bool)
        # Pipelines that sample between pixels differ in how they blend the content's edge into the padding.
        blends = geometry.samples_between_pixels or geometry.placement in ("resampled", "blended")
        seam = math.ceil(max(both[0].length / source[0], both[1].length / source[1])) if blends else 0
        content[tuple(slice(side.start + seam, max(side.stop - seam, 0)) for side in box)] = True
        padding[tuple(slice(max(side.start - seam, 0), side.stop + seam) for side in box)] = False
        return Rendering(levels, content, padding)


def _sample(image: np.ndarray, name: str, down: Span, across: Span) -> np.ndarray:
    width_and_height = (int(across.length), int(down.length))
    if name in _OPENCV:
        return cv2.resize(image, width_and_height, interpolation=_OPENCV[name])
    if name in _PILLOW:
        return np.asarray(Image.fromarray(image).resize(width_and_height, _PILLOW[name]))
    for axis, span in enumerate((down, across)):
        positions = np.arange(span.pixels.start, span.pixels.stop) - span.start
        image = _interpolate(image, axis, _COORDINATES[name](positions, image.shape[axis], span.sampled))
    return image


def _interpolate(image: np.ndarray, axis: int, coordinates: np.ndarray) -> np.ndarray:
    coordinates = coordinates.clip(0, image.shape[axis] - 1)
    low, high = (image.take(end(coordinates).astype(int), axis).astype(np.float32) for end in (np.floor, np.ceil))
    return low + (coordinates % 1).astype(np.float32).reshape(-1, *[1] * (2 - axis)) * (high - low)
