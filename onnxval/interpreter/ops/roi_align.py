"""RoiAlign. Sample positions are float32 in ONNX Runtime's order, unless the model itself is float64.

As in ONNX Runtime and ONNX's reference, `max` takes the largest weighted term rather than the largest sample, and a
sample outside the image reads pixel (0, 0) with weight 0.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.ops.linear import chunk_elements
from onnxval.interpreter.table import operator

_MOST_SAMPLES = 1 << 24


@dataclass(frozen=True)
class Bins:
    """One axis of every ROI, each [rois] on the CPU: where it starts, a bin's size, and the samples in a bin."""

    start: Tensor
    size: Tensor
    grid: Tensor
    count: int

    def positions(self, rois: Tensor | list[int]) -> Tensor:
        """[rois, bins, samples], unclamped, for ROIs (by index) that share one grid count."""
        start, size = self.start[rois, None, None], self.size[rois, None, None]
        samples = torch.arange(int(self.grid[rois][0]), dtype=start.dtype)
        bins = torch.arange(self.count, dtype=start.dtype)[:, None]
        return (start + bins * size) + ((samples + 0.5) * size) / len(samples)


def default_coordinate_mode(opset: int) -> str:
    return "half_pixel" if opset >= 16 else "output_half_pixel"


def roi_bins(
    rois: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> tuple[Bins, Bins]:
    """The vertical and the horizontal bins. `grid` is a float, and is negative for an inverted adaptive ROI."""
    mode = coordinate_transformation_mode
    require(mode in ("half_pixel", "output_half_pixel"), f"coordinate_transformation_mode={mode}")
    corners = rois.to("cpu", dtype) * spatial_scale - (0.5 if mode == "half_pixel" else 0.0)

    def bins(start: Tensor, end: Tensor, count: int) -> Bins:
        size = (end - start if mode == "half_pixel" else (end - start).clamp(min=1)) / count
        return Bins(start, size, torch.full_like(size, sampling_ratio) if sampling_ratio > 0 else size.ceil(), count)

    return bins(corners[:, 1], corners[:, 3], output_height), bins(corners[:, 0], corners[:, 2], output_width)


def is_outside(positions: Tensor, length: int) -> Tensor:
    return (positions < -1) | (positions > length)


def _neighbours(positions: Tensor, length: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Indices, weights and the outside test, each [rois, bins, 2 × samples], on the device of `like`."""
    clamped = positions.to(like).clamp(0, length - 1)
    low = clamped.long()
    fraction, outside = clamped - low, is_outside(positions, length).to(like.device)
    pairs = (low, (low + 1).clamp(max=length - 1)), (1 - fraction, fraction), (outside, outside)
    indices, weights, outside = (torch.cat(pair, -1) for pair in pairs)
    return indices, weights, outside


@operator("RoiAlign", since=10, host=(1, 2))
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int = 16,
    native: bool = False,
) -> Tensor:
    require(mode in ("avg", "max"), f"mode={mode}")
    require(rois.isfinite().all(), "ROIs that are not finite")
    if ((batch_indices < 0) | (batch_indices >= len(x))).any():
        raise IndexError(f"a batch index lies outside the batch of {len(x)}")
    vertical, horizontal = roi_bins(
        rois,
        coordinate_transformation_mode=coordinate_transformation_mode or default_coordinate_mode(opset),
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
        dtype=x.dtype if native else torch.float32,
    )
    channels, height, width = x.shape[1:]
    y = x.new_zeros(len(rois), output_height, output_width, channels)
    groups: dict[tuple[int, int], list[int]] = {}
    for index, (down, across) in enumerate(zip(vertical.grid.tolist(), horizontal.grid.tolist(), strict=True)):
        if down > 0 and across > 0:
            groups.setdefault((int(down), int(across)), []).append(index)
    pixels = x.permute(0, 2, 3, 1).flatten(0, 2).contiguous() if groups else x
    for (down, across), members in groups.items():
        samples = output_height * output_width * down * across
        require(samples <= _MOST_SAMPLES, f"an ROI with {samples} samples")
        for chunk in torch.tensor(members).split(max(chunk_elements(x) // (4 * samples * max(channels, 1)), 1)):
            rows = (part[:, :, None, :, None] for part in _neighbours(vertical.positions(chunk), height, x))
            columns = (part[:, None, :, None, :] for part in _neighbours(horizontal.positions(chunk), width, x))
            (row, column), (row_weight, column_weight), (above, beside) = zip(rows, columns, strict=True)
            origins = (batch_indices[chunk].long() * height * width).to(x.device)[:, None, None, None]
            offsets = origins + (row * width + column).masked_fill(above | beside, 0).flatten(3)
            weights = (row_weight * column_weight).masked_fill(above | beside, 0).flatten(3)
            terms = pixels.index_select(0, offsets.flatten()).unflatten(0, offsets.shape).mul_(weights[..., None])
            y[chunk] = terms.sum(3) / (down * across) if mode == "avg" else terms.amax(3)
    return y.permute(0, 3, 1, 2).contiguous()
