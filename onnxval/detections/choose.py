"""Choosing the reader for a model: from --detections, or from a sample run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxval.detections import classes, heads, indices, lists, maps, tables
from onnxval.detections.custom import Custom
from onnxval.detections.outcome import Reader, Values
from onnxval.detections.postprocessing import Postprocessing, result_rows
from onnxval.detections.rows import ORDERS, Format, FormatMismatch
from onnxval.detections.sample_run import SampleRun
from onnxval.detections.sets import SetReader
from onnxval.errors import InputError
from onnxval.load.model import Model


@dataclass(frozen=True)
class _Entry:
    needs: str
    # The outputs that it can be given, in the order in which they may be listed without their role.
    roles: tuple[str, ...]
    recognise: Callable[[SampleRun], Format | None] | None = None
    options: tuple[str, ...] = ()


_QUERY_ROLES = "scores", "boxes"
FORMATS = {
    "boxes": _Entry(
        "boxes [N, 4] or [B, N, 4]", ("boxes", "scores", "labels", "masks", "count"), lists.recognise, ("order",)
    ),
    "rows": _Entry("rows of 5 or more numbers, such as [N, 6]", ("output",), tables.recognise, ("order", "columns")),
    "nms": _Entry("integer indices [N, 3]", ("output", "boxes", "scores"), indices.recognise, ("order",)),
    "yolov5": _Entry(
        "a head [B, N, 5 + classes] with scores from 0 to 1",
        ("output",),
        partial(heads.recognise_yolo, objectness=True),
    ),
    "yolov8": _Entry(
        "a head [B, 4 + classes, N] with scores from 0 to 1",
        ("output",),
        partial(heads.recognise_yolo, objectness=False),
    ),
    **{
        name: _Entry(
            "boxes [B, N, 4] and class scores [B, N, classes]",
            _QUERY_ROLES,
            partial(heads.recognise_queries, name=name),
            ("order",),
        )
        for name in ("detr", "rf-detr", "anchors")
    },
    "top1": _Entry("class scores [B, classes]", ("output",)),
    "map": _Entry("a map [..., H, W]", ("output",)),
}


def choose_reader(
    model: Model,
    inputs: Values,
    outputs: Values,
    spec: str | None = None,
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
) -> Reader | None:
    """The reader that `spec` names or, without one, that the model and one sample's outputs bear out."""
    if score_threshold is not None and not np.isfinite(score_threshold):
        raise InputError(f"--score-threshold must be a finite number, not {score_threshold}")
    if iou_threshold is not None and not 0 <= iou_threshold <= 1:
        raise InputError(f"--iou-threshold must be from 0 to 1, not {iou_threshold}")
    declared = {spec.name: outputs[spec.name] for spec in model.outputs if spec.name in outputs}
    run = SampleRun(model, inputs, declared)
    with np.errstate(all="ignore"):
        if spec == "none":
            reader = None
        elif spec is None or spec == "auto":
            reader = _guess(run, score_threshold, iou_threshold)
        else:
            reader = _as_asked(spec, run, score_threshold, iou_threshold)
    takes_score = isinstance(reader, SetReader) or (isinstance(reader, maps.PixelMap) and reader.threshold is not None)
    if (score_threshold is not None and not takes_score) or (
        iou_threshold is not None and not isinstance(reader, SetReader)
    ):
        raise InputError(
            f"--score-threshold and --iou-threshold have nothing to apply to in {_shapes(run)}: "
            "name the format with --detections"
        )
    return reader


def _guess(run: SampleRun, score: float | None, iou: float | None) -> Reader | None:
    guesses = heads.recognise_queries, lists.recognise, tables.recognise, indices.recognise, heads.recognise_yolo
    formats = [found for recognise in guesses if (found := recognise(run))]
    # What the graph has filtered is the result, even if the raw rows are outputs too.
    for found in sorted(formats, key=lambda found: not run.is_filtered(found.outputs[0])):
        with contextlib.suppress(FormatMismatch):
            return _set_reader(found, run, score, iou)
    return maps.recognise(run, score) or classes.recognise(run)


def _as_asked(spec: str, run: SampleRun, score: float | None, iou: float | None) -> Reader:
    name, _, arguments = spec.partition(":")
    run.asked = True
    found: Format | None
    if name not in FORMATS:
        if ".py" not in spec:
            raise InputError(f"--detections {name!r} is unknown: use {', '.join(FORMATS)}, none, or FILE.py:FUNCTION")
        found = Custom(spec, run)
    else:
        entry = FORMATS[name]
        run.roles = _parse_roles(name, arguments, run)
        found = entry.recognise(run) if entry.recognise else None
        other = {"top1": classes.recognise, "map": partial(maps.recognise, threshold=score)}.get(name)
        if other and (reader := other(run)):  # type: ignore[operator]
            return reader
        if found is None:
            raise InputError(f"--detections {name} needs {entry.needs}, but the outputs are {_shapes(run)}")
    try:
        return _set_reader(found, run, score, iou)
    except FormatMismatch as mismatch:
        raise InputError(f"--detections {name} does not fit the outputs: {mismatch}") from mismatch


def _set_reader(found: Format, run: SampleRun, score: float | None, iou: float | None) -> SetReader:
    postprocessing = Postprocessing(
        found.score_threshold if score is None else score, found.iou_threshold if iou is None else iou, found.limit
    )
    images = found.read(run.inputs, run.outputs)
    if (score is not None or iou is not None) and any(rows.scores is None or rows.boxes is None for rows in images):
        raise InputError(f"--score-threshold and --iou-threshold need boxes and scores, but {found.assumed}")
    detects = any(len(result_rows(rows, postprocessing.select(rows))) for rows in images)
    return SetReader(found, postprocessing, proven=run.asked or detects or postprocessing.score is None)


def _parse_roles(name: str, arguments: str, run: SampleRun) -> dict[str, str]:
    entry, roles = FORMATS[name], {}
    for position, argument in enumerate(filter(None, arguments.split(","))):
        role, equals, value = argument.partition("=")
        if not equals:
            role, value = entry.roles[position] if position < len(entry.roles) else argument, argument
        role = "scores" if role == "logits" else role
        if role not in (*entry.roles, *entry.options):
            raise InputError(f"--detections {name} takes {', '.join(entry.roles + entry.options)}, not {role!r}")
        is_input = name == "nms" and role != "output" and value in run.inputs
        if role in entry.roles and value not in run.outputs and not is_input:
            raise InputError(f"--detections: the model has no output {value!r}; it has {_shapes(run)}")
        roles[role] = value
    if roles.get("order", "xyxy") not in ORDERS:
        raise InputError(f"--detections: order must be one of {', '.join(ORDERS)}, not {roles['order']!r}")
    columns = roles.get("columns", "box+score").split("+")
    if not {"box", "score"} <= set(columns) <= {"box", "score", "label", "image"} or len(set(columns)) < len(columns):
        raise InputError("--detections: columns joins box, score and, if there, label and image, as in label+score+box")
    return roles


def _shapes(run: SampleRun) -> str:
    shapes = {name: list(a.shape) if isinstance(a, np.ndarray) else "(no tensor)" for name, a in run.outputs.items()}
    return ", ".join(f"{name!r} {shape}" for name, shape in shapes.items())
