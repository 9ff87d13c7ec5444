"""Flips of NonMaxSuppression."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxval.decisions.boxes import from_centres, sorted_corners
from onnxval.decisions.margins import MAX_FLIPS, Side, Site, counted, widen
from onnxval.decisions.selection import Cause, Contest, Selection
from onnxval.report import Flip

# Tracing one box takes a pass over all that were kept, and a two-stage detector keeps tens of thousands.
_MOST_TRACED = 200


def find_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    if np.array_equal(reference.outputs[0], candidate.outputs[0]):
        return []
    roots: list[tuple[Contest, Cause]] = []
    swaps: list[tuple[Contest, Cause]] = []
    for contest in contests(node, reference, candidate):
        causes = filter(None, map(contest.root_cause, contest.disputed()[:_MOST_TRACED].tolist()))
        distinct = {cause.key: cause for cause in causes}
        roots += [(contest, cause) for cause in distinct.values()]
        if swap := contest.first_swap():
            swaps.append((contest, swap))
    found = roots or swaps
    return counted([contest.flip(cause) for contest, cause in found[:MAX_FLIPS]], len(found))


def find_near_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    found = [(contest, cause) for contest in contests(node, reference, candidate) for cause in contest.near_causes()]
    return counted([contest.flip(cause, near=True) for contest, cause in found[:MAX_FLIPS]], len(found))


def contests(node: ir.Node, reference: Side, candidate: Side) -> Iterator[Contest]:
    """One for each image and class."""
    site = Site.of(node, reference.inputs[1], candidate.inputs[1])
    for image in range(reference.inputs[1].shape[0]):
        pairs = zip(_selections(node, reference, image), _selections(node, candidate, image), strict=True)
        for label, pair in enumerate(pairs):
            yield Contest(site, *pair, prefix=(image, label))


def _selections(node: ir.Node, side: Side, image: int) -> Iterator[Selection]:
    boxes, selected = widen(side.inputs[0][image]), side.outputs[0]
    boxes = sorted_corners(from_centres(boxes) if node.attributes.get_int("center_point_box", 0) else boxes)
    selected = selected[selected[:, 0] == image]
    for label, scores in enumerate(widen(side.inputs[1][image])):
        kept = selected[selected[:, 1] == label, 2]
        yield Selection(boxes, scores, kept, side.scalar(4), side.scalar(3) or 0.0, int(side.scalar(2) or 0))
