"""What the outputs beside a list of boxes are: scores, labels, masks, keypoints, a count, indices.

An output that is given a role no longer faces the gate as a tensor, so a role needs more than a likely name.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxval.detections.rows import FormatMismatch, Rows, per_row, row_shape
from onnxval.detections.sample_run import (
    LABEL_NAME,
    OPTIONS,
    SCORE_NAME,
    SampleRun,
    are_scores,
    are_whole,
    named,
    row_source,
    suppression_indices,
)
from onnxval.load.lineage import upstream
from onnxval.load.model import Value
from onnxval.numerics.margins import Array, is_float, widen

_COUNT_NAME = "(^|_)(num|number_of|counts?|valid)([^a-z]|$|det|box)"
_COUNT_OF_ROWS_NAME = r"^(num|counts?|valid|num_valid|valid_count)[^a-z]*$|det|box|pred|obj|output"
_INDEX_NAME = "index|indices|idx"
_ROW_INDEX_NAME = f"^({_INDEX_NAME})|keep|select|nms|top|anchor|prior|proposal|quer|box|det"
_KEYPOINT_NAME = "key_?point|kpt|kps|joint|landmark"
_SMALLEST_MASK_SIDE = 14
# RF-DETR gives each keypoint eight numbers. More are likely to be a heat map.
_MOST_KEYPOINT_NUMBERS = 8


def side_outputs(run: SampleRun, boxes_name: str, boxes: Array) -> tuple[dict[str, str], list[str]]:
    """The role of each output that has a row for every box, and those that have rows but no known role."""
    lead = boxes.shape[:-1]
    roles = {role: name for role, name in run.roles.items() if role not in ("boxes", "output", *OPTIONS)}
    in_boxes = {"scores"} if boxes.shape[-1] == 5 else set()
    extras = []
    selectors = run.selectors(boxes_name)
    others = {name: array for name, array in run.tensors().items() if name != boxes_name}
    for name in sorted(others, key=lambda name: not named(name, f"{SCORE_NAME}|{LABEL_NAME}")):
        array, rest = others[name], row_shape(others[name].shape, lead)
        taken = {*roles, *in_boxes}
        if is_count(array, lead) and _counts_rows(run, name, selectors):
            roles.setdefault("count", name)
        elif rest is not None and _chosen_alike(run, name, selectors):
            role = _role(run, name, array, rest, taken)
            if role and role not in taken:
                roles[role] = name
                # Planes that only look like masks may be something else, so their values face the gate too.
                if role == "masks" and not selectors and not named(name, "mask"):
                    extras.append(name)
            elif selectors:
                extras.append(name)
    return roles, extras


def parts_beside(run: SampleRun, boxes_name: str, boxes: Array) -> tuple[dict[str, str], list[str]]:
    """The same for a format that has its own scores and labels, so that only masks and keypoints get a role."""
    roles, extras = side_outputs(run, boxes_name, boxes)
    return {role: name for role, name in roles.items() if role in ("masks", "keypoints")}, extras


def with_parts(
    rows: Rows,
    outputs: Mapping[str, Value],
    roles: dict[str, str],
    extras: list[str],
    lead: tuple[int, ...],
    places: Array | slice = slice(None),
) -> Rows:
    """The rows with their masks, keypoints and further outputs. `places` says which of the batch's rows they are."""
    columns = rows.columns | {name: per_row(outputs, name, lead)[places] for name in extras}
    if "masks" in roles:
        rows = replace(rows, masks=per_row(outputs, roles["masks"], lead)[places])
    if "keypoints" in roles:
        points = columns[roles["keypoints"]] = per_row(outputs, roles["keypoints"], lead)[places]
        if points.ndim != 3:
            raise FormatMismatch(f"{roles['keypoints']!r} is not a list of points for each box")
        rows = replace(rows, keypoints=widen(points[..., :2]))
    return replace(rows, columns=columns)


def is_count(array: Array, lead: tuple[int, ...]) -> bool:
    """Whether it holds one whole number for each image. `lead` is the boxes' shape without the coordinates."""
    return array.size == (lead[0] if len(lead) == 2 else 1) and array.dtype != bool and are_whole(widen(array))


def _counts_rows(run: SampleRun, name: str, selectors: frozenset[ir.Node]) -> bool:
    """`num_dets` says what it counts; `num_faces` must be computed from the choice of the boxes."""
    if not named(name, _COUNT_NAME):
        return False
    return named(name, _COUNT_OF_ROWS_NAME) or not selectors.isdisjoint(upstream([run.value(name).producer()]))


def _chosen_alike(run: SampleRun, name: str, selectors: frozenset[ir.Node]) -> bool:
    """Whether an output's rows are those of the boxes, and do not merely number the same in this sample."""
    own = run.selectors(name)
    return own >= selectors or (bool(own) and named(name, f"{SCORE_NAME}|{LABEL_NAME}|mask"))


def _role(run: SampleRun, name: str, array: Array, rest: tuple[int, ...], taken: set[str]) -> str | None:
    indices = suppression_indices(run.value(name))
    if indices and (indices[1] is not None or rest == (3,)):
        return {None: "indices", 0: "images", 1: "labels", 2: "anchors"}[indices[1]]
    if len(rest) == 2 and rest[1] <= _MOST_KEYPOINT_NUMBERS and named(name, _KEYPOINT_NAME):
        return None if named(name, SCORE_NAME) else "keypoints"
    if rest:
        return "masks" if _are_masks(name, array, rest) else None
    if array.dtype == bool:
        return None
    if not is_float(array):
        return _integer_role(run, name)
    if named(name, SCORE_NAME):
        return "scores"
    if named(name, LABEL_NAME) or "scores" in taken:
        return "labels" if are_whole(widen(array)) else None
    return "scores" if are_scores(widen(array)) else "labels" if are_whole(widen(array)) else None


def _are_masks(name: str, array: Array, rest: tuple[int, ...]) -> bool:
    if named(name, "mask"):
        return len(rest) >= 2
    # Several planes for each box may be keypoints' heat maps, in which no pixel need reach a mask's level.
    return len(rest) == 2 and min(rest) >= _SMALLEST_MASK_SIDE and are_scores(widen(array))


def _integer_role(run: SampleRun, name: str) -> str:
    if named(name, LABEL_NAME):
        return "labels"
    if named(name, "batch|image"):
        return "images"
    # The same detection may have another row number on each side, so these are never compared.
    is_row_number = named(name, _ROW_INDEX_NAME) or row_source(run.value(name)) in run.selectors(name)
    return "anchors" if named(name, _INDEX_NAME) and is_row_number else "labels"
