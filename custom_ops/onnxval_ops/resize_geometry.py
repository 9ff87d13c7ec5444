"""Where each output of a Resize falls in its input, rounded step by step as ONNX Runtime's CPU kernel rounds it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

f32 = np.float32

COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ASPECT_POLICIES = ("stretch", "not_larger", "not_smaller")


class Axis(NamedTuple):
    length: int
    resized: int
    scale: float = 1.0
    start: float = 0.0  # of the crop, as a share of the axis
    end: float = 1.0

    def coordinates(self, mode: str) -> np.ndarray:
        """The float32 input coordinate of each output. At scale 1 ORT ignores the mode, and so the crop."""
        i = np.arange(self.resized).astype(f32)
        scale, last, steps = f32(self.scale), f32(self.length) - 1, f32(self.resized) - 1
        if scale == 1:
            return i
        if mode == "asymmetric":
            return i / scale
        if mode == "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
        if mode == "half_pixel_symmetric":
            offset = f32(self.length) / 2 * (1 - f32(self.resized) / (scale * f32(self.length)))
            return (float(offset) + (i.astype(np.float64) + 0.5) / float(scale) - 0.5).astype(f32)
        if mode == "tf_crop_and_resize":
            start, end = f32(self.start), f32(self.end)
            if steps == 0:
                return np.array([0.5 * float(start + end) * float(last)], f32)
            return start * last + i * (end - start) * last / steps
        if steps == 0 and mode != "half_pixel":
            return i
        return i * last / steps if mode == "align_corners" else (i + 0.5) / scale - 0.5

    def off_the_input(self, mode: str) -> np.ndarray:
        """The outputs that take `extrapolation_value`."""
        if mode != "tf_crop_and_resize":
            return np.empty(0, np.int64)
        coordinates = self.coordinates(mode)
        return np.flatnonzero((coordinates < 0) | (coordinates > self.length - 1))


def resolve_axes(
    shape: Sequence[int],
    roi: Sequence[float],
    scales: Sequence[float],
    sizes: Sequence[int],
    axes: Sequence[int],
    policy: str,
) -> tuple[Axis, ...]:
    """Every axis of the tensor, from Resize's inputs and attributes. An empty sequence is one left out."""
    rank = len(shape)
    if any(not -rank <= axis < rank for axis in axes):
        raise IndexError(f"axes {list(axes)} are out of range for rank {rank}")
    named = [axis % rank for axis in axes or range(rank)]
    if len(set(named)) < len(named):
        raise ValueError(f"axes {list(axes)} name an axis twice")
    if bool(scales) == bool(sizes):
        raise ValueError("give exactly one of scales and sizes")
    for name, values, each in (("scales", scales, 1), ("sizes", sizes, 1), ("roi", roi, 2)):
        if values and len(values) != each * len(named):
            raise ValueError(f"{name} must hold {each * len(named)} values for {len(named)} axes, not {len(values)}")
    if not all(map(math.isfinite, roi)):
        raise ValueError(f"roi must be finite, not {list(roi)}")

    lengths = [shape[axis] for axis in named]
    resized = _by_scales(lengths, scales) if scales else _by_sizes(lengths, sizes, policy)
    result = [Axis(length, length) for length in shape]
    for i, (position, axis) in enumerate(zip(named, resized, strict=True)):
        result[position] = axis._replace(start=roi[i], end=roi[len(named) + i]) if roi else axis
    return tuple(result)


def _by_scales(lengths: Sequence[int], scales: Sequence[float]) -> list[Axis]:
    if not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"scales must be positive and finite, not {list(scales)}")
    return [
        Axis(length, length if scale == 1 else int(f32(scale) * f32(length)), float(f32(scale)))
        for length, scale in zip(lengths, scales, strict=True)
    ]


def _by_sizes(lengths: Sequence[int], sizes: Sequence[int], policy: str) -> list[Axis]:
    pairs = list(zip(lengths, sizes, strict=True))
    if any(size < 0 or (size and not length) for length, size in pairs):
        raise ValueError(f"cannot resize axes of lengths {list(lengths)} to sizes {list(sizes)}")
    axes = [Axis(length, size, float(f32(size) / f32(length)) if length else 1.0) for length, size in pairs]
    if policy == "stretch":
        return axes
    scale = (min if policy == "not_larger" else max)(axis.scale for axis in axes)
    return [Axis(length, math.floor(float(f32(scale) * f32(length)) + 0.5), scale) for length in lengths]
