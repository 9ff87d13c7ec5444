"""Finished detections in separate outputs: boxes, scores, labels and masks, as torchvision and TensorFlow give them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxval.detections.formats.base import Format, FormatSpec, Precedence, by_image, is_padding, usual_cuts
from onnxval.detections.formats.side_outputs import is_count, side_outputs, with_parts
from onnxval.detections.rows import ORDERS, FormatMismatch, Rows, corners, numbers, per_row
from onnxval.detections.sample_run import (
    BOX_NAME,
    LABEL_NAME,
    SCORE_NAME,
    SampleRun,
    ancestors,
    are_corners,
    are_scores,
    are_whole,
    named,
    source,
)
from onnxval.load.model import Value
from onnxval.numerics.margins import Array, is_float, widen

_FEWEST_TELLING_ROWS = 3


@dataclass
class Lists(Format):
    boxes: str
    order: str
    # The other outputs by role: scores, labels, masks, keypoints, count, indices, anchors, images.
    roles: dict[str, str]
    # Further outputs with a row for each detection.
    extras: list[str]

    def __post_init__(self) -> None:
        self.outputs = list(dict.fromkeys([self.boxes, *self.roles.values(), *self.extras]))
        others = "".join(f", {role} {name!r}" for role, name in self.roles.items())
        self.assumed = f"boxes {self.boxes!r} as {ORDERS[self.order]}{others}"

    @property
    def flag(self) -> str:
        return f"boxes:{self.boxes},{self.roles['scores']}" if "scores" in self.roles else f"boxes:{self.boxes}"

    def fits(self, outputs: Mapping[str, Value]) -> bool:
        scores, labels = (widen(numbers(outputs, self.roles[role])) for role in ("scores", "labels"))
        return are_scores(scores) and are_whole(labels)

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        boxes = numbers(outputs, self.boxes)
        if boxes.ndim not in (2, 3) or boxes.shape[-1] not in (4, 5):
            raise FormatMismatch(f"{self.boxes!r} has shape {list(boxes.shape)}")
        lead = boxes.shape[:-1]
        boxes = boxes.reshape(-1, boxes.shape[-1])
        parts = {role: per_row(outputs, name, lead) for role, name in self.roles.items() if role != "count"}
        columns = {self.boxes: boxes[:, :4]}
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
        rows = Rows(corners(boxes[:, :4], self.order), scores, labels, anchors, columns=columns)
        rows = with_parts(rows, outputs, self.roles, self.extras, lead)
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

    def __post_init__(self) -> None:
        self.outputs = [name for image in self.images for name in image.outputs]
        self.assumed = f"{self.images[0].assumed}, and the same for {len(self.images) - 1} more images"

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        found = [rows for image in self.images for rows in image.read(inputs, outputs)]
        if len({len(rows.columns) for rows in found}) > 1:
            raise FormatMismatch("the images have different outputs")
        return [replace(r, columns=dict(zip(found[0].columns, r.columns.values(), strict=True))) for r in found]


def recognise(run: SampleRun) -> Iterator[Format]:
    names = list(run.outputs)
    count = sum(_is_box_shaped(array) for array in run.floats().values())
    if count > 1 and len(names) >= 2 * count and len(names) % count == 0 and not run.roles:
        size = len(names) // count
        groups = [{name: run.outputs[name] for name in names[at : at + size]} for at in range(0, len(names), size)]
        images = [_recognise_one(replace(run, outputs=group)) for group in groups]
        found = [image for image in images if image and image.postprocessing.score is None]
        if len(found) == count and len({tuple(image.roles) for image in found}) == 1:
            yield Batch("boxes", found)
            return
    if single := _recognise_one(run):
        yield single
        if _may_be_swapped(run, single.roles):
            swapped = {"scores": single.roles["labels"], "labels": single.roles["scores"]}
            yield replace(single, roles=single.roles | swapped)


def _may_be_swapped(run: SampleRun, roles: dict[str, str]) -> bool:
    """In a sample without detections, scores and labels of one type differ by nothing but their names."""
    names = [roles[role] for role in ("scores", "labels") if role in roles and role not in run.roles]
    return len(names) == 2 and all(
        is_float(run.outputs[name]) and not run.outputs[name].any() and not named(name, f"{SCORE_NAME}|{LABEL_NAME}")
        for name in names
    )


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
            found = Lists("boxes", name, box_order(run, name, boxes[..., :4]), roles, extras)
            if "scores" in roles or boxes.shape[-1] == 5:
                found = usual_cuts(found, run, name, boxes.shape[-2])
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


BOXES = FormatSpec(
    "boxes",
    "boxes [N, 4] or [B, N, 4]",
    recognise,
    Precedence.LISTS,
    ("boxes", "scores", "labels", "masks", "count", "keypoints"),
    ("order",),
)
