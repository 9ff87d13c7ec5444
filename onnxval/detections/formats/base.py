"""What a format is, and what most of them need."""

from __future__ import annotations

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TypeVar

import numpy as np

from onnxval.detections.postprocessing import Postprocessing
from onnxval.detections.rows import MAX_DETECTIONS, FormatMismatch, Rows, image_size
from onnxval.detections.sample_run import SampleRun
from onnxval.load.model import Value
from onnxval.numerics.margins import Array

# For outputs whose maker is unknown.
USUAL_CUT = Postprocessing(score=0.25)
USUAL_NMS = Postprocessing(score=0.25, iou=0.45, limit=MAX_DETECTIONS)
# An unfiltered list this long is a fixed top-k, mostly background; a far longer one holds every anchor.
FIXED_LIST_ROWS = 100
ALL_ANCHORS_ROWS = 1001
# The strides of a detector's levels, without and with a fourth.
STRIDES = (8, 16, 32), (8, 16, 32, 64)
_LARGEST_BATCH = 4096


@dataclass
class Format(ABC):
    """How to read rows from one model's outputs, and what is left to do outside the graph."""

    name: str
    _: KW_ONLY
    postprocessing: Postprocessing = field(default_factory=Postprocessing)
    # Whether row i is the same anchor or query on both sides.
    positional: bool = False
    # Whether the exporter's metadata says that this is the reading.
    stated: bool = False
    # How many classes there are, where the outputs show it.
    classes: int | None = None
    # The outputs that it accounts for, and a line on how it reads them.
    outputs: list[str] = field(init=False)
    assumed: str = field(init=False)

    @property
    def flag(self) -> str:
        """What to give --detections for this very reading."""
        return self.name

    def fits(self, outputs: Mapping[str, Value]) -> bool:
        """Whether a sample's values bear the reading out. Asked only where the first sample left a choice."""
        return True

    @abstractmethod
    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        """The rows of each image of the batch. Raises FormatMismatch."""


class Precedence(enum.IntEnum):
    """Which reading wins where several fit, the most telling signs first. Readings of one precedence are rivals."""

    MAKER = enum.auto()
    QUERIES = enum.auto()
    LISTS = enum.auto()
    TABLES = enum.auto()
    INDICES = enum.auto()
    HEADS = enum.auto()


@dataclass(frozen=True)
class FormatSpec:
    """A value of --detections. `recognise` yields each reading that fits; if `run.asked`, only the shapes must."""

    name: str
    needs: str
    recognise: Callable[[SampleRun], Iterable[Format]] = lambda run: ()
    precedence: Precedence = Precedence.MAKER
    # The outputs that it can be given, in the order in which they may be listed without their role.
    roles: tuple[str, ...] = ("output",)
    options: tuple[str, ...] = ()


_Format = TypeVar("_Format", bound=Format)


def usual_cuts(found: _Format, run: SampleRun, name: str, rows: int) -> _Format:
    """Give a list that the graph has not filtered the cuts that its caller would apply."""
    if run.is_filtered(name) or rows < FIXED_LIST_ROWS:
        return found
    if run.selectors(name) or rows < ALL_ANCHORS_ROWS:
        return replace(found, postprocessing=USUAL_CUT)
    return replace(found, postprocessing=USUAL_NMS, positional=True)


def is_padding(rows: Rows) -> Array:
    """Rows that only fill a list up to its fixed length: no score, and all four edges alike."""
    assert rows.boxes is not None
    empty = (rows.boxes == rows.boxes[:, :1]).all(axis=1) & (rows.boxes[:, 0] <= 0)
    return empty if rows.scores is None else empty & (rows.scores <= 0)


def by_image(rows: Rows, images: Array, real: Array, batch: int = 1) -> list[Rows]:
    if not ((images >= 0) & (images < _LARGEST_BATCH) & (images == np.rint(images)))[real].all():
        raise FormatMismatch("an image index is not a small whole number")
    count = max(batch, int(images[real].max(initial=0)) + 1)
    return [rows.take(np.flatnonzero(real & (images == image))) for image in range(count)]


def grid_cells(inputs: Mapping[str, Value], anchors: int, *choices: tuple[int, ...]) -> Array | None:
    """Each anchor's column, row and stride, if one choice of strides gives the image that many cells.

    Without an image among the inputs, it is taken to be square.
    """
    for strides in choices or STRIDES:
        side = 32 * round(math.sqrt(anchors / sum(stride**-2 for stride in strides)) / 32)
        width, height = image_size(inputs) or (side, side)
        levels = []
        for stride in strides:
            rows, columns = np.indices((math.ceil(height / stride), math.ceil(width / stride))).reshape(2, -1)
            levels.append(np.column_stack([columns, rows, np.full_like(rows, stride)]))
        if anchors and sum(map(len, levels)) == anchors:
            return np.concatenate(levels).astype(np.float32)
    return None
