"""The images that a check runs on: the user's files, or probes drawn to show every mistake."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxval.load.images import read_image

Size = tuple[int, int]


@dataclass(frozen=True)
class Picture:
    name: str
    pixels: np.ndarray
    path: Path | None = None


def picture(source: Path | Size) -> Picture:
    """The file, or a probe of that height and width."""
    if isinstance(source, Path):
        return Picture(str(source), read_image(source), source)
    # Ramps tell the channels apart and span the levels; noise shows any change in where a pixel is sampled.
    down, across = np.meshgrid(*(np.linspace(0, 1, side, dtype=np.float32) for side in source), indexing="ij")
    ramps = 175 * np.stack([across, down, 1 - across], axis=-1)
    noise = np.random.default_rng(source).integers(0, 81, ramps.shape, np.uint8)
    return Picture(f"probe {source[0]}×{source[1]}", ramps.astype(np.uint8) + noise)


def probe_sizes(size: Size) -> list[Size]:
    """A wide image that shrinks and a tall one that grows, both with odd letterbox padding, and one with even."""
    return [
        _probe_size(size, 0, 1.7, odd=True),
        _probe_size(size, 1, 0.6, odd=True),
        _probe_size(size, 0, 2.3, odd=False),
    ]


def _probe_size(size: Size, padded: int, factor: float, odd: bool) -> Size:
    filled = max(round(size[1 - padded] * factor), 1)
    ratio = size[1 - padded] / filled
    first = max(round(0.6 * size[padded] / ratio), 1)
    # Content that rounds up also tells rounding from truncation.
    fitting = [side for side in range(first, first + 16) if (size[padded] - round(side * ratio)) % 2 == odd]
    side = next((side for side in fitting if round(side * ratio) > side * ratio), first if not fitting else fitting[0])
    return (side, filled) if padded == 0 else (filled, side)
