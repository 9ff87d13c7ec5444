"""Finished detections in separate outputs: boxes, scores, labels and masks, as torchvision and TensorFlow give them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxval.detections.rows import (
    DEFAULT_IOU_THRESHOLD,
    DEFAULT_SCORE_THRESHOLD,
    MAX_DETECTIONS,
    ORDERS,
    Format,
    FormatMismatch,
    Rows,
    corners,
    numbers,
    per_row,
)
from onnxval.detections.sample_run import (
    BOX_NAME,
    SampleRun,
    ancestors,
    are_corners,
    are_scores,
    named,
    source,
)
from onnxval.detections.side_outputs import is_count, side_outputs
from onnxval.load.model import Value
from onnxval.numerics.margins import Array, widen

# An unfiltered list this long is a fixed top-k, mostly background; a far longer one holds every anchor.
FIXED_LIST_ROWS = 100
_ALL_ANCHORS_ROWS = 1001
_FEWEST_TELLING_ROWS = 3
_LARGEST_BATCH = 4096


@dataclass
class Lists(Format):
    boxes: str
    order: str
    # The other outputs by role: scores, labels, masks, count, indices, anchors, images.
    roles: dict[str, str]
    # Further outputs with a row for each detection, such as keypoints.
    extras: list[str]

    name = "boxes"

    def __post_init__(self) -> None:
        self.outputs = list(dict.fromkeys([self.boxes, *self.roles.values(), *self.extras]))
        others = "".join(f", {role} {name!r}" for role, name in self.roles.items())
        self.assumed = f"boxes {self.boxes!r} as {ORDERS[self.order]}{others}"

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        boxes = numbers(outputs, self.boxes)
        if boxes.ndim not in (2, 3) or boxes.shape[-1] not in (4, 5):
            raise FormatMismatch(f"{self.boxes!r} has shape {list(boxes.shape)}")
        lead = boxes.shape[:-1]
        boxes = boxes.reshape(-1, boxes.shape[-1])
        parts = {role: per_row(outputs, name, lead) for role, name in self.roles.items() if role != "count"}
        columns = {self.boxes: boxes[:, :4]} | {name: per_row(outputs, name, lead) for name in self.extras}
        batch = lead[0] if len(lead) == 2 else 1
        if "scores" in parts:
            columns[self.roles["scores"]] = parts["scores"]
        if boxes.shape[1] == 5:
            columns[f"{self.boxes} ({'other columns' if 'scores' in parts else 'scores'})"] = boxes[:, 4]
            parts.setdefault("scores", boxes[:, 4])
        if "images" in parts and batch > 1:
            # The batch axis already says which image, so these numbers are a result of their own.
            columns[self.roles["images"]] = parts["images"]
        if "indices" in parts:
            parts = dict(zip(("images", "labels", "anchors"), parts["indices"].T, strict=True)) | parts
        scores, labels, anchors, images = (
            _vector(parts, role, len(boxes)) for role in ("scores", "labels", "anchors", "images")
        )
        rows = Rows(corners(boxes[:, :4], self.order), scores, labels, anchors, parts.get("masks"), columns=columns)
        rows = replace(rows, box_type=boxes.dtype, score_type=parts.get("scores", boxes).dtype)
        real = ~is_padding(rows)
        if "count" in self.roles:
            counts = numbers(outputs, self.roles["count"])
            if not is_count(counts, lead):
                raise FormatMismatch(f"{self.roles['count']!r} is not one whole number for each image")
            real &= (np.arange(lead[-1]) < counts.reshape(-1, 1)).ravel()
        if images is None or batch > 1:
            images = np.repeat(np.arange(batch), lead[-1])
        return by_image(rows, images, real, batch)


@dataclass
class Batch(Format):
    """torchvision exports a batch as one group of outputs for each image."""

    images: list[Lists]

    name = "boxes"

    def __post_init__(self) -> None:
        self.outputs = [name for image in self.images for name in image.outputs]
        self.assumed = f"{self.images[0].assumed}, and the same for {len(self.images) - 1} more images"

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        found = [rows for image in self.images for rows in image.read(inputs, outputs)]
        if len({len(rows.columns) for rows in found}) > 1:
            raise FormatMismatch("the images have different outputs")
        return [replace(r, columns=dict(zip(found[0].columns, r.columns.values(), strict=True))) for r in found]


def recognise(run: SampleRun) -> Format | None:
    names = list(run.outputs)
    count = sum(_is_box_shaped(array) for array in run.floats().values())
    if count > 1 and len(names) >= 2 * count and len(names) % count == 0 and not run.roles:
        size = len(names) // count
        groups = [{name: run.outputs[name] for name in names[at : at + size]} for at in range(0, len(names), size)]
        images = [_recognise_one(replace(run, outputs=group)) for group in groups]
        found = [image for image in images if image and image.score_threshold is None]
        if len(found) == count and len({tuple(image.roles) for image in found}) == 1:
            return Batch(found)
    return _recognise_one(run)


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


def add_default_postprocessing(found: Format, run: SampleRun, name: str, rows: int) -> None:
    """Give a list that the graph has not filtered the cuts that its caller would apply."""
    if not run.is_filtered(name) and rows >= FIXED_LIST_ROWS:
        found.score_threshold = DEFAULT_SCORE_THRESHOLD
        if not run.selectors(name) and rows >= _ALL_ANCHORS_ROWS:
            found.iou_threshold, found.limit, found.positional = DEFAULT_IOU_THRESHOLD, MAX_DETECTIONS, True


def box_order(run: SampleRun, name: str, boxes: Array) -> str:
    """The order changes where a box is shown, never whether it matches."""
    if "order" in run.roles:
        return run.roles["order"]
    suppression = _suppression_of(run, name)
    centred = suppression.attributes.get_int("center_point_box", 0) if suppression else 0
    if centred or not are_corners(boxes):
        return "cxcywh"
    nearby = [name, *(node.outputs[0].name or "" for node in itertools.islice(ancestors(run.value(name)), 12))]
    for order in ("xyxy", "yxyx"):
        if any(named(text, order) for text in nearby):
            return order
    # TensorFlow's name; and the order that ONNX gives for NonMaxSuppression, which torchvision's exporter ignores.
    return "yxyx" if named(name, "detection_boxes") or suppression else "xyxy"


def _suppression_of(run: SampleRun, name: str) -> ir.Node | None:
    """The NonMaxSuppression whose own box input the output is gathered from."""
    maker = run.maker(name)
    if maker is None or not maker.op_type.startswith("Gather") or maker.inputs[0] is None:
        return None
    table = source(maker.inputs[0], {"Squeeze", "Reshape", "Identity"})
    nodes = (node for node in run.selectors(name) if node.op_type == "NonMaxSuppression")
    return next((node for node in nodes if node.inputs[0] in (table, maker.inputs[0])), None)


def _recognise_one(run: SampleRun) -> Lists | None:
    shaped = {name: array for name, array in run.tensors("boxes").items() if _is_box_shaped(array)}
    ranked = sorted(shaped, key=lambda name: (not named(name, "box|det"), -len(run.selectors(name))))
    for name in ranked:
        boxes = widen(shaped[name])
        roles, extras = side_outputs(run, name, boxes)
        if run.asked or _are_detections(run, name, boxes, roles):
            found = Lists(name, box_order(run, name, boxes[..., :4]), roles, extras)
            if "scores" in roles or boxes.shape[-1] == 5:
                add_default_postprocessing(found, run, name, boxes.shape[-2])
            return found
    return None


def _are_detections(run: SampleRun, name: str, boxes: Array, roles: dict[str, str]) -> bool:
    scores = boxes[..., 4] if boxes.shape[-1] == 5 else None
    if scores is None and "scores" in roles:
        scores = widen(run.outputs[roles["scores"]])
    ordered = are_corners(boxes[..., :4])
    if run.follows(name, "NonMaxSuppression"):
        gathered = run.made_by(name, "Gather", "GatherND", "GatherElements", "Compress")
        return named(name, BOX_NAME) or bool(_suppression_of(run, name)) or (ordered and (gathered or bool(roles)))
    if scores is None or not are_scores(scores):
        return False
    if named(name, BOX_NAME):
        return ordered or bool((boxes[..., 2:4] >= 0).all())
    return ordered and "labels" in roles and scores.size >= _FEWEST_TELLING_ROWS


def _is_box_shaped(array: Array) -> bool:
    return array.ndim in (2, 3) and array.shape[-1] in (4, 5)


def _vector(parts: dict[str, Array], role: str, count: int) -> Array | None:
    if role in parts and parts[role].size != count:
        raise FormatMismatch(f"the {role} are not one number for each box")
    return widen(parts[role]).reshape(count) if role in parts else None
