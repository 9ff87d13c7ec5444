"""Lining up all rows of a list whose order means nothing, for when its detections are too little to go by."""

from __future__ import annotations

import numpy as np

from onnxval.detections.changes import unpaired
from onnxval.detections.matching import pair_up, relabelled
from onnxval.detections.rows import Columns, Rows
from onnxval.numerics.margins import Array

# A score within this share of a list's lowest ties for its last place.
_TIED_SHARE = 0.01
# If more than this share of the rows do, the list is not ranked in earnest, and none of them is excused.
_MOST_TIED = 0.1


def align_uncut(reference: Rows, candidate: Rows, pixel: float, output: str) -> tuple[Columns, Columns]:
    """Each side's numbers, row for row. Rows without a partner face each other in the order of their scores.

    Only those that tie for the last places of a top k are left out, since either may have made the list.
    """
    first, second = _one_for_each_query(reference), _one_for_each_query(candidate)
    pairs = pair_up(first, second, pixel)
    alike = ~relabelled(first.take(pairs.reference), second.take(pairs.candidate))
    paired = pairs.reference[alike], pairs.candidate[alike]
    rest = unpaired(len(first), paired[0]), unpaired(len(second), paired[1])
    if len(rest[0]) == len(rest[1]):
        excused = _tie_for_last(first)[rest[0]] & _tie_for_last(second)[rest[1]]
        rest = rest[0][~excused], rest[1][~excused]
    sides = [side.take(np.concatenate([paired[k], rest[k]])).completed() for k, side in enumerate((first, second))]
    return _numbers(sides[0], output, reference), _numbers(sides[1], output, candidate)


def _one_for_each_query(rows: Rows) -> Rows:
    """Best first. Where each class of a query is a row, the best stands for all: it brings their scores along."""
    assert rows.scores is not None
    order = np.argsort(-rows.scores, kind="stable")
    if rows.anchors is not None and rows.complete is not None:
        order = order[np.sort(np.unique(rows.anchors[order], return_index=True)[1])]
    return rows.take(order)


def _tie_for_last(rows: Rows) -> Array:
    assert rows.scores is not None
    tied = rows.scores <= rows.scores.min(initial=np.inf) * (1 + _TIED_SHARE)
    return tied & (tied.sum() <= _MOST_TIED * len(rows))


def _numbers(rows: Rows, output: str, whole: Rows) -> Columns:
    columns = dict(rows.columns)
    if rows.labels is not None and whole.class_scores is None and whole.anchors is None:
        columns[f"{output} (labels)"] = np.nan_to_num(rows.labels, nan=-1).astype(np.int64)
    if rows.rotated is not None:
        columns[f"{output} (angles)"] = rows.rotated[:, 4]
    if rows.masks is not None and rows.mask_windows is None:
        columns[f"{output} (masks)"] = rows.masks
    return columns
