"""Each side's mAP, from pycocotools: against labels, or else against the reference's detections."""

from __future__ import annotations

import contextlib
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxval.comparison.sample_result import SampleResult
from onnxval.comparison.summary import Summary
from onnxval.errors import InputError
from onnxval.load.labels import ImageLabels, Labels
from onnxval.numerics.boxes import iou
from onnxval.numerics.margins import Array
from onnxval.report import MeanAveragePrecision

# COCO scores the best hundred detections of each class in an image.
_MOST_DETECTIONS = 100
_SAME_OBJECT_IOU = 0.5
# The class of a detection that has none, and of one for which the labels have none.
_ANY_CLASS, _UNLABELLED = 0, -1


@dataclass(frozen=True)
class ClassMatch:
    """`categories` has the labels' class for each of the model's, or is None if classes are ignored."""

    categories: Mapping[int, int] | None
    assumed: str

    def of_labels(self, rows: Array) -> Array:
        return rows if self.categories is not None else np.column_stack([np.full(len(rows), _ANY_CLASS), rows[:, 1:]])

    def of_detections(self, rows: Array) -> Array:
        if self.categories is None:
            return self.of_labels(rows)
        return np.column_stack([[self.categories.get(label, _UNLABELLED) for label in rows[:, 0]], rows[:, 1:]])


def against_labels(summary: Summary, labels: Labels) -> tuple[MeanAveragePrecision, dict[int, str]]:
    """Also returns the names that the labels give the model's classes."""
    truths = {sample: labels_of(labels, summary.names[sample], each) for sample, each in summary.results.items()}
    order = sorted(truths, key=lambda sample: (truths[sample].rank, sample))
    match = _class_match(summary, labels, truths)
    reference, candidate = (
        _mean_ap(
            (match.of_labels(truths[sample].rows), match.of_detections(_in_image(summary.results[sample], role)))
            for sample in order
        )
        for role in (0, 1)
    )
    names = {label: labels.classes[category] for label, category in (match.categories or {}).items()}
    found = MeanAveragePrecision(reference or 0.0, candidate or 0.0, str(labels.path), match.assumed)
    return found, {label: name for label, name in names.items() if name}


def against_reference(summary: Summary) -> MeanAveragePrecision | None:
    """None if the reference has no boxes."""

    def with_area(rows: Array) -> Array:
        return rows[(rows[:, 3:5] > rows[:, 1:3]).all(axis=1)]

    def as_labels(rows: Array) -> Array:
        rows = rows[np.argsort(-rows[:, 5], kind="stable")]
        best = [rows[rows[:, 0] == label][:_MOST_DETECTIONS] for label in np.unique(rows[:, 0])]
        return np.concatenate([rows[:0], *best]) * [1, 1, 1, 1, 1, 0]

    images = (
        [with_area(_table(rows[rows["image"] == image])) for rows in sides]
        for _, result in sorted(summary.results.items())
        for sides in [(result.rows(0), result.rows(1))]
        for image in np.union1d(sides[0]["image"], sides[1]["image"])
    )
    score = _mean_ap((as_labels(theirs), ours) for theirs, ours in images)
    return None if score is None else MeanAveragePrecision(1.0, score)


def labels_of(labels: Labels, name: str, result: SampleResult) -> ImageLabels:
    """A sample that was given as arrays is taken to be the labelled image itself."""
    size = result.placement.size if result.placement else result.size
    if size is None or (result.placement is None and any(result.rows(role)["image"].any() for role in (0, 1))):
        raise InputError(f"--labels needs one image in each sample, and {name} is not that")
    return labels.of(name, size)


def _table(rows: Array) -> Array:
    """A class, x1, y1, x2, y2 and a score in each row. A detection that is not finite matches nothing."""
    boxes = np.where(np.isfinite(rows["box"]).all(axis=1, keepdims=True), rows["box"], 0)
    return np.column_stack([np.nan_to_num(rows["label"], nan=_ANY_CLASS), boxes, np.nan_to_num(rows["score"], nan=1)])


def _in_image(result: SampleResult, role: int) -> Array:
    """A fixed batch holds copies of the image."""
    rows = result.rows(role)
    table = _table(rows[rows["image"] == 0])
    if result.placement is not None:
        table[:, 1:5] = result.placement.in_image(table[:, 1:5])
    return table


def _class_match(summary: Summary, labels: Labels, truths: Mapping[int, ImageLabels]) -> ClassMatch:
    """Models number their classes in several ways. Take the one that the reference's detections bear out best."""
    if all(np.isnan(each.rows(role)["label"]).all() for each in summary.results.values() for role in (0, 1)):
        return ClassMatch(None, "the model gives no classes, so any labelled box counts")
    ids = sorted(labels.classes)
    by_name = {name.strip().casefold(): category for category, name in labels.classes.items() if isinstance(name, str)}
    named = {
        label: by_name[name.casefold()] for label, name in summary.class_names.items() if name.casefold() in by_name
    }
    options = [
        ClassMatch(dict(zip(ids, ids, strict=True)), "the model's class numbers are the labels'"),
        ClassMatch(named, "classes are matched by name"),
        ClassMatch(dict(enumerate(ids)), "the model counts the labels' classes from 0, in the order of their ids"),
        ClassMatch(dict(enumerate(ids, 1)), "the model counts the labels' classes from 1, in the order of their ids"),
        # Roboflow puts a class without objects first.
        ClassMatch({each - 1: each for each in ids}, "the model's class numbers are one below the labels'"),
    ]
    together = Counter[tuple[int, int]]()
    for sample, truth in truths.items():
        found = _in_image(summary.results[sample], 0)
        rows, columns = np.nonzero(iou(found[:, None, 1:5], truth.rows[None, :, 1:5]) >= _SAME_OBJECT_IOU)
        together.update(zip(found[rows, 0].tolist(), truth.rows[columns, 0].tolist(), strict=True))
    return max(options, key=lambda each: sum(together[pair] for pair in (each.categories or {}).items()))


def _mean_ap(images: Iterable[tuple[Array, Array]]) -> float | None:
    """Of each image's labels and detections; None without labels. Image by image, it takes little memory."""
    matches = defaultdict(list)
    with contextlib.redirect_stdout(io.StringIO()) as chatter:
        for truth, found in images:
            evaluation = _evaluation(truth, found, np.union1d(truth[:, 0], found[:, 0]).tolist(), 1)
            evaluation.evaluate()
            for each in evaluation.evalImgs:
                kept = {key: np.array(each[key], bool) for key in ("dtMatches", "dtIgnore", "gtIgnore")}
                matches[each["category_id"]].append(kept | {"dtScores": np.array(each["dtScores"])})
            chatter.truncate(chatter.seek(0))
        precisions = np.ravel([_precisions(found) for _, found in sorted(matches.items())])
    return float(precisions[precisions >= 0].mean()) if (precisions >= 0).any() else None


def _precisions(matches: list[dict[str, Array]]) -> Array:
    """Of one class, at each IoU and recall; -1 if it has no labels."""
    evaluation = _evaluation(np.empty((0, 6)), np.empty((0, 6)), [_ANY_CLASS], len(matches))
    evaluation.evaluate()
    evaluation.evalImgs = matches
    evaluation.accumulate()
    return np.asarray(evaluation.eval["precision"])


def _evaluation(truth: Array, found: Array, classes: list[float], images: int) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def as_coco(rows: Array, last: str) -> COCO:
        coco = COCO()
        coco.dataset["annotations"] = [
            {"id": number, "image_id": 0, "category_id": label, "iscrowd": 0, last: extra}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            for number, (label, x1, y1, x2, y2, extra) in enumerate(rows.tolist(), 1)
        ]
        coco.dataset["categories"] = []
        coco.createIndex()
        return coco

    evaluation = COCOeval(as_coco(truth, "iscrowd"), as_coco(found, "score"), "bbox")
    settings = evaluation.params
    settings.imgIds, settings.catIds = list(range(images)), classes
    settings.areaRng, settings.maxDets = settings.areaRng[:1], [_MOST_DETECTIONS]
    return evaluation
