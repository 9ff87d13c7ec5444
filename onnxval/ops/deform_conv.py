"""DeformConv: a convolution whose taps are sampled at learned offsets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from onnxval.ops.composite import Bounded, composite, joined
from onnxval.ops.core.call import distance
from onnxval.ops.core.geometry import Window, window
from onnxval.ops.core.record import Trait

_BLEND_UNITS = 8


def _sampled(image: Tensor, coordinates: Tensor) -> Tensor:
    """`image` is [groups, channels, *lengths], with zeros all round it. `coordinates` is [groups, axes, points]."""
    lengths, planes = image.shape[2:], image.flatten(2)
    result = image.new_zeros(*image.shape[:2], coordinates.shape[2])
    for corner in itertools.product((0, 1), repeat=len(lengths)):
        offsets, weights = torch.zeros_like(coordinates[:, 0]), torch.ones_like(coordinates[:, 0])
        for wanted, above, length in zip(coordinates.unbind(1), corner, lengths, strict=True):
            pixel = wanted.floor() + above
            weights *= torch.where((pixel >= 0) & (pixel < length), 1 - (wanted - pixel).abs(), 0)
            offsets = offsets.long() * length + pixel.nan_to_num(0).clamp(0, length - 1).long()
        taps = planes.gather(2, offsets[:, None].expand(result.shape))
        result += torch.where(weights[:, None] == 0, 0, taps * weights[:, None])
    return result


def _bounded_samples(image: Bounded, coordinates: Bounded) -> Bounded:
    value = _sampled(image.value, coordinates.value)
    if image.call is None:
        return Bounded(value)
    error = _sampled(image.value.abs() * image.call.units(_BLEND_UNITS, 4) + image.bound, coordinates.value)
    for axis in range(coordinates.shape[1]):
        shift = torch.zeros_like(coordinates.value)
        shift[:, axis] = coordinates.bound[:, axis]
        low, high = (distance(_sampled(image.value, coordinates.value + step), value) for step in (-shift, shift))
        error += torch.maximum(low, high)
    return replace(image, value=value, error=error)


def _regular_grid(sliding: Window) -> Tensor:
    """[taps, axes, outputs]: where a plain convolution reads."""
    taps, outputs = (
        torch.cartesian_prod(*map(torch.arange, sizes)).reshape(-1, len(sizes))
        for sizes in (sliding.kernel, sliding.output)
    )
    starts = outputs * torch.tensor(sliding.strides) - torch.tensor(sliding.begin)
    return (taps * torch.tensor(sliding.dilations))[:, :, None] + starts.T


def deform_conv(
    x: Bounded,
    w: Bounded,
    offset: Bounded,
    b: Bounded | None = None,
    mask: Bounded | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Bounded:
    sliding = window(x.shape[2:], w.shape[2:], pads=pads, strides=strides, dilations=dilations)
    grid, points = x.exact(_regular_grid(sliding)), math.prod(sliding.output)
    weights = w.moved(lambda w: w.reshape(group, len(w) // group, -1))
    results = [x.exact(torch.empty(0, w.shape[0], *sliding.output))]
    for index in range(x.shape[0]):
        coordinates = grid + offset[index].moved(lambda x: x.reshape(offset_group, *grid.shape))
        image = x[index].moved(lambda x: x.unflatten(0, (offset_group, -1)))
        samples = _bounded_samples(image, coordinates.moved(lambda x: x.transpose(1, 2).flatten(2)))
        if mask is not None:
            samples = samples * mask[index].moved(lambda x: x.reshape(offset_group, 1, -1))
        y = weights @ samples.moved(lambda x: x.reshape(group, -1, points))
        results.append(y.moved(lambda y: y.reshape(1, -1, *sliding.output)))
    return joined(results, 0) + (b and b.moved(lambda b: b.reshape(-1, *[1] * len(sliding.output))))


OPS = [composite("DeformConv", deform_conv, since=19, traits=Trait.PRODUCT)]
