"""Choosing the reader for a model: from --detections, from its metadata, or from a sample run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnxval.detections import classes, maps
from onnxval.detections.formats import BOX_FORMATS
from onnxval.detections.formats.base import Format, FormatSpec
from onnxval.detections.formats.custom import Custom
from onnxval.detections.metadata import TASKS, Metadata
from onnxval.detections.outcome import Reader, Values
from onnxval.detections.postprocessing import result_rows
from onnxval.detections.rivals import RivalReadings
from onnxval.detections.rows import ORDERS, FormatMismatch
from onnxval.detections.sample_run import SampleRun
from onnxval.detections.sets import SetReader
from onnxval.errors import InputError
from onnxval.load.model import Model

_OTHER_FORMATS = FormatSpec("top1", "class scores [B, classes]"), FormatSpec("map", "a map [..., H, W]")
FORMATS = {spec.name: spec for spec in (*BOX_FORMATS, *_OTHER_FORMATS)}
_COLUMNS = "box", "score", "label", "image", "angle"


def choose_reader(
    model: Model,
    inputs: Values,
    outputs: Values,
    spec: str | None = None,
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
    box_iou: float | None = None,
) -> Reader | None:
    """The reader that `spec` names or, without one, that the model and one sample's outputs bear out."""
    if score_threshold is not None and not np.isfinite(score_threshold):
        raise InputError(f"--score-threshold must be a finite number, not {score_threshold}")
    if iou_threshold is not None and not 0 <= iou_threshold <= 1:
        raise InputError(f"--iou-threshold must be from 0 to 1, not {iou_threshold}")
    declared = {spec.name: outputs[spec.name] for spec in model.outputs if spec.name in outputs}
    run = SampleRun(model, inputs, declared, Metadata.of(model))
    cuts = {name: cut for name, cut in (("score", score_threshold), ("iou", iou_threshold)) if cut is not None}
    with np.errstate(all="ignore"):
        if spec == "none":
            reader = None
        elif spec is None or spec == "auto":
            reader = (
                _box_reader(BOX_FORMATS, run, cuts) or maps.recognise(run, score_threshold) or classes.recognise(run)
            )
        else:
            reader = _as_asked(spec, run, cuts)
    is_cut_map = isinstance(reader, maps.PixelMap) and reader.threshold is not None and iou_threshold is None
    if cuts and not is_cut_map and not isinstance(reader, SetReader | RivalReadings):
        raise InputError(
            f"--score-threshold and --iou-threshold have nothing to apply to in {_shapes(run)}: "
            "name the format with --detections"
        )
    for each in reader.readers if isinstance(reader, RivalReadings) else [reader]:
        if isinstance(each, SetReader):
            each.box_iou = box_iou
    return reader


def _as_asked(spec: str, run: SampleRun, cuts: dict[str, float]) -> Reader:
    name, _, arguments = spec.partition(":")
    run.asked = True
    if name not in FORMATS and ".py" not in spec:
        raise InputError(f"--detections {name!r} is unknown: use {', '.join(FORMATS)}, none, or FILE.py:FUNCTION")
    reader: Reader | None
    try:
        if name not in FORMATS:
            return _set_reader(Custom(spec, run), run, cuts)
        run.roles = _parse_roles(FORMATS[name], arguments, run)
        if name == "top1":
            reader = classes.recognise(run)
        elif name == "map":
            reader = maps.recognise(run, cuts.get("score"))
        else:
            reader = _box_reader([FORMATS[name]], run, cuts)
    except FormatMismatch as mismatch:
        raise InputError(f"--detections {name} does not fit the outputs: {mismatch}") from mismatch
    if reader is None:
        raise InputError(f"--detections {name} needs {FORMATS[name].needs}, but the outputs are {_shapes(run)}")
    return reader


def _box_reader(specs: Iterable[FormatSpec], run: SampleRun, cuts: dict[str, float]) -> Reader | None:
    """The reading with the best evidence, together with any other of the same outputs whose evidence is as good."""
    ranked = []
    for spec in specs:
        for found in spec.recognise(run):
            try:
                reader = _set_reader(found, run, cuts)
            except FormatMismatch:
                if run.asked:
                    raise
                continue
            # What the graph has filtered is the result, even if the raw rows are outputs too.
            ranked.append(((not run.is_filtered(found.outputs[0]), not found.stated, spec.precedence), reader))
    if not ranked:
        # The graph may have been edited since the metadata was written.
        return None if run.metadata == Metadata() else _box_reader(specs, replace(run, metadata=Metadata()), cuts)
    best_rank, best = min(ranked, key=lambda each: each[0])
    rivals = [reader for rank, reader in ranked if rank == best_rank and set(reader.outputs) == set(best.outputs)]
    return RivalReadings(rivals) if len(rivals) > 1 else best


def _set_reader(found: Format, run: SampleRun, cuts: dict[str, float]) -> SetReader:
    postprocessing = found.postprocessing = replace(found.postprocessing, **cuts)  # type: ignore[arg-type]
    images = found.read(run.inputs, run.outputs)
    if cuts and any(rows.scores is None or rows.boxes is None for rows in images):
        raise InputError(f"--score-threshold and --iou-threshold need boxes and scores, but {found.assumed}")
    detects = any(len(result_rows(rows, postprocessing.select(rows))) for rows in images)
    proven = run.asked or detects or postprocessing.score is None
    return SetReader(found, run.metadata.names_of(found.classes), run.asked, proven)


def _parse_roles(spec: FormatSpec, arguments: str, run: SampleRun) -> dict[str, str]:
    roles = {}
    for position, argument in enumerate(filter(None, arguments.split(","))):
        role, equals, value = argument.partition("=")
        if not equals:
            role, value = spec.roles[position] if position < len(spec.roles) else argument, argument
        role = "scores" if role == "logits" else role
        if role not in (*spec.roles, *spec.options):
            takes = ", ".join(spec.roles + spec.options) or "nothing more"
            raise InputError(f"--detections {spec.name} takes {takes}, not {role!r}")
        is_input = spec.name == "nms" and role != "output" and value in run.inputs
        if role in spec.roles and value not in run.outputs and not is_input:
            raise InputError(f"--detections: the model has no output {value!r}; it has {_shapes(run)}")
        roles[role] = value
    for option, choices in ("order", ORDERS), ("task", TASKS):
        if option in roles and roles[option] not in choices:
            raise InputError(f"--detections: {option} must be one of {', '.join(choices)}, not {roles[option]!r}")
    columns = roles.get("columns", "box+score").split("+")
    if not {"box", "score"} <= set(columns) <= set(_COLUMNS) or len(set(columns)) < len(columns):
        raise InputError(
            "--detections: columns joins box, score and any of label, image and angle, as in label+score+box"
        )
    return roles


def _shapes(run: SampleRun) -> str:
    shapes = {name: list(a.shape) if isinstance(a, np.ndarray) else "(no tensor)" for name, a in run.outputs.items()}
    return ", ".join(f"{name!r} {shape}" for name, shape in shapes.items())
