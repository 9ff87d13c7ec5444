"""The inputs that each output of a Resize reads along one axis, and their weights, in ONNX Runtime's float32 steps."""

import math
from typing import NamedTuple

import numpy as np

from onnxval_ops.resize_geometry import Axis, f32

NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
LINEAR_BITS = 10  # ORT's fixed point for 8-bit NHWC
ANTIALIAS_BITS = 22  # and for 8-bit antialiasing, as in Pillow
_TIE = f32(1e-6)  # ORT counts a fraction this close to a half as a tie


class Taps(NamedTuple):
    indices: np.ndarray  # [taps, outputs]
    weights: np.ndarray  # [taps, outputs]; further rows where a function says so


def nearest_taps(axis: Axis, coordinates: np.ndarray, rounding: str) -> Taps:
    low = np.floor(coordinates)
    past_half = (coordinates - low) - f32(0.5)
    up = {
        "floor": np.zeros_like(low, bool),
        "ceil": coordinates > low,
        "round_prefer_floor": past_half > _TIE,
        "round_prefer_ceil": past_half >= -_TIE,
    }[rounding]
    return Taps(_clamp(low[None] + up, axis), np.empty((0, axis.resized), f32))


def linear_taps(axis: Axis, coordinates: np.ndarray, fixed_point: bool) -> Taps:
    position = np.clip(coordinates, 0, f32(axis.length - 1))
    indices = _clamp(position.astype(np.int64) + np.arange(2)[:, None], axis)
    unit = 1 << LINEAR_BITS if fixed_point else 1
    if fixed_point:
        position = np.trunc(position * unit)
    weights = np.where(indices[0] == indices[1], f32(unit / 2), np.abs(position - (indices[::-1] * unit).astype(f32)))
    return Taps(indices, weights.astype(np.int32 if fixed_point else f32))


def cubic_taps(axis: Axis, coordinates: np.ndarray, a: float, exclude_outside: bool) -> Taps:
    """A fifth row of weights holds what the other four must be divided by."""
    low = np.floor(coordinates)
    t = coordinates - low
    weights = np.stack([_far(t + 1, f32(a)), _near(t, f32(a)), _near(1 - t, f32(a)), _far(2 - t, f32(a))])
    indices = low.astype(np.float64) + np.arange(-1, 3)[:, None]
    total = np.ones_like(t)
    if exclude_outside:
        weights = np.where((indices >= 0) & (indices < axis.length), weights, f32(0))
        total = weights[0] + weights[1] + weights[2] + weights[3]
    return Taps(_clamp(indices, axis), np.vstack([weights, total]))


def antialias_taps(
    axis: Axis, coordinates: np.ndarray, a: float | None, exclude_outside: bool, fixed_point: bool
) -> Taps:
    """The linear filter, or with `a` the cubic one, widened by 1/scale when shrinking and normalised.

    Windows differ in length: an index of −1 marks a tap that an output does not have.
    """
    widening = max(1 / f32(axis.scale), f32(1))
    support = widening if a is None else 2 * widening
    centres = coordinates + f32(0.5)
    first, end = (np.floor((centres + reach).astype(np.float64) + 0.5) for reach in (-support, support))
    indices = first + np.arange(2 * math.ceil(support) + 1)[:, None]
    distance = np.abs((indices.astype(f32) - centres + f32(0.5)) * (1 / widening))
    if a is None:
        weights = np.maximum(1 - distance, 0)
    else:
        far = (((distance - 5) * distance + 8) * distance - 4) * f32(a)
        weights = np.select([distance < 1, distance < 2], [_near(distance, f32(a)), far], f32(0))
    inside = (indices >= 0) & (indices < np.minimum(end, axis.length))
    weights = np.where(inside if exclude_outside else indices < end, weights, f32(0))

    total = weights.cumsum(axis=0)[-1]  # in order, which sum() does not promise
    taps, outputs = np.nonzero(~inside & inside.any(axis=0))
    border = (np.clip(indices, 0, axis.length - 1) - first).astype(np.int64)[taps, outputs]
    np.add.at(weights, (border, outputs), weights[taps, outputs])  # what falls outside goes to the border pixel
    weights *= 1 / np.where(total == 0, f32(1), total)
    if fixed_point:
        scaled = weights.astype(np.float64) * (1 << ANTIALIAS_BITS)
        weights = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int32)
    return Taps(np.where(inside, indices, -1).astype(np.int64), weights)


def sliding_windows(indices: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """A short sequence of inputs in which each output's taps are neighbours, and where in it each output's start.

    At `most` so many outputs have the same start.
    """
    taps, outputs = indices.shape
    new = np.full(outputs, taps)
    for count in reversed(range(taps)):
        new[1:][(indices[count:, :-1] == indices[: taps - count, 1:]).all(axis=0)] = count
    places = np.arange(outputs)
    sharing = places - np.maximum.accumulate(np.where(new > 0, places, 0))
    new[(sharing > 0) & (sharing % most == 0)] = taps
    return indices.T[np.arange(taps) >= taps - new[:, None]], new.cumsum() - taps


def _near(u: np.ndarray, a: np.float32) -> np.ndarray:
    return ((a + 2) * u - (a + 3)) * u * u + 1


def _far(u: np.ndarray, a: np.float32) -> np.ndarray:
    return ((a * u - 5 * a) * u + 8 * a) * u - 4 * a


def _clamp(indices: np.ndarray, axis: Axis) -> np.ndarray:
    return np.clip(indices.astype(np.float64), 0, axis.length - 1).astype(np.int64)
