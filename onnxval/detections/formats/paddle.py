"""PaddleDetection: the rows that its NMS gives, and PicoDet without that NMS."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxval.detections.formats.base import STRIDES, Format, FormatSpec, grid_cells
from onnxval.detections.formats.queries import ROLES, Queries, query_views
from onnxval.detections.formats.tables import table_of
from onnxval.detections.postprocessing import Postprocessing
from onnxval.detections.rows import FormatMismatch, numbers, softmax
from onnxval.detections.sample_run import SampleRun, are_scores, named
from onnxval.load.model import Value
from onnxval.numerics.margins import Array, widen

_PADDLE_NAME = r"\.tmp_\d|multiclass_nms|^fetch_name|^save_infer_model|^bbox_num$|^im_shape$|^scale_factor$|paddle"
# As its PicoDetPostProcess, but that keeps 100 boxes of each class.
_PICODET_CUTS = Postprocessing(score=0.4, iou=0.5, limit=1000)


def recognise_rows(run: SampleRun) -> Iterator[Format]:
    """[N, 6] for the whole batch, and how many rows each image has."""
    names = [*run.inputs, *run.outputs, run.model.onnx.producer_name or ""]
    if run.asked or any(named(name, _PADDLE_NAME) for name in names):
        for name in (name for name, array in run.floats("output").items() if array.ndim == 2):
            table = table_of(run, "paddle", name, ("label", "score", "box"))
            if table.fits(run.outputs) and (
                run.asked or "count" in table.roles or run.selectors(name) or table.is_unmistakable(run.outputs)
            ):
                yield table


@dataclass
class Levels(Queries):
    """Two outputs for each stride: class scores, and for each side of the box a distribution of its distance."""

    # Each level's distances and scores, finest first.
    levels: list[tuple[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.outputs = [name for level in self.levels for name in level]
        scores = f"{self.classes} class score{'s' * (self.classes != 1)}"
        self.assumed = f"picodet: {scores} and the distances to a box's sides, at {len(self.levels)} strides"

    def boxes_and_scores(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> tuple[Array, Array]:
        try:
            bins, scores = (
                np.concatenate([numbers(outputs, name) for name in names], 1)
                for names in zip(*self.levels, strict=True)
            )
            chances = softmax(widen(bins).reshape(*scores.shape[:2], 4, -1))
        except ValueError as error:
            raise FormatMismatch("the strides' outputs do not fit together") from error
        cells = grid_cells(inputs, scores.shape[1], STRIDES[1][: len(self.levels)])
        if cells is None:
            raise FormatMismatch(f"the image does not have {scores.shape[1]} cells")
        distances = chances @ np.arange(chances.shape[-1], dtype=chances.dtype)
        centres = cells[:, :2] + 0.5
        return np.concatenate([centres - distances[..., :2], centres + distances[..., 2:]], axis=-1) * cells[
            :, 2:
        ], scores


def recognise_picodet(run: SampleRun) -> Iterator[Format]:
    """Exported without post-processing, or with boxes [B, N, 4] decoded beside scores [B, classes, N]."""
    heads = sorted((item for item in run.floats().items() if item[1].ndim == 3), key=lambda item: -item[1].shape[1])
    scores = [(name, array) for name, array in heads if are_scores(array)]
    bins = [name for name, array in heads if not are_scores(array)]
    if len(scores) == len(bins) in (3, 4):
        levels = [(distances, name) for distances, (name, _) in zip(bins, scores, strict=True)]
        yield Levels(
            "picodet",
            *levels[0],
            "xyxy",
            every_class=True,
            levels=levels,
            postprocessing=_PICODET_CUTS,
            positional=True,
            classes=scores[0][1].shape[2],
        )
        return
    for view in query_views(run):
        if run.asked or (view.classes_first and view.is_decoded_grid(STRIDES[1])):
            yield view.read_as("picodet", "xyxy", _PICODET_CUTS, every_class=True)
            return


PADDLE = FormatSpec("paddle", "rows [N, 6] of label, score and box", recognise_rows)
PICODET = FormatSpec(
    "picodet", "scores and distances for each stride, or boxes [B, N, 4] and scores", recognise_picodet, roles=ROLES
)
