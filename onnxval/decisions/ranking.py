"""Flips of operators that rank values along an axis: TopK, ArgMax, ArgMin and Hardmax."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxval.decisions.margins import MAX_FLIPS, Array, Side, Site, counted, element_at, smallest, widen
from onnxval.report import Flip

RANKERS = frozenset({"TopK", "ArgMax", "ArgMin", "Hardmax"})


@dataclass(frozen=True)
class Ranking:
    """Both sides' values and chosen indices, with the ranked axis last."""

    site: Site
    axis: int
    largest: bool
    values: tuple[Array, Array]
    chosen: tuple[Array, Array]

    @classmethod
    def of(cls, node: ir.Node, reference: Side, candidate: Side) -> Ranking:
        (axis, values, chosen), (_, other_values, other_chosen) = _ranked(node, reference), _ranked(node, candidate)
        largest = node.op_type != "ArgMin" and bool(node.attributes.get_int("largest", 1))
        return cls(Site.of(node, values, other_values), axis, largest, (values, other_values), (chosen, other_chosen))

    def exchanged(self, row: tuple[int, ...]) -> tuple[Array, Array]:
        """The indices that only the reference chose, and those that only the candidate did."""
        first, second = self.chosen[0][row], self.chosen[1][row]
        return first[~np.isin(first, second)], second[~np.isin(second, first)]

    def flip(self, row: tuple[int, ...], index: int, rival: int, what: str, near: bool = False) -> Flip:
        element = [*row[: self.axis], int(index), *row[self.axis :]]
        own, other = ((self.values[0][row][at], self.values[1][row][at]) for at in (index, rival))
        return self.site.overtaking(element, f"element {element} and index {rival} {what}:", own, other, near=near)


def find_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    ranking = Ranking.of(node, reference, candidate)
    first, second = ranking.chosen
    if first.shape != second.shape or np.array_equal(first, second):
        return []
    moved = first != second
    other_set = (np.sort(first) != np.sort(second)).any(axis=-1)
    flips = []
    # An element that loses its place matters more than two that swap.
    for position in np.flatnonzero(other_set)[:MAX_FLIPS]:
        row = element_at(position, other_set.shape)
        lost, gained = ranking.exchanged(row)
        what = "compete for first place" if first.shape[-1] == 1 else f"compete for the top {first.shape[-1]}"
        flips += [ranking.flip(row, a, b, what) for a, b in zip(lost[:MAX_FLIPS], gained, strict=False)]
    if node.attributes.get_int("sorted", 1):
        for position in np.flatnonzero(moved.any(axis=-1) & ~other_set)[:MAX_FLIPS]:
            row = element_at(position, other_set.shape)
            place = int(moved[row].argmax())
            flips.append(ranking.flip(row, first[row][place], second[row][place], f"swap at rank {place + 1}"))
    return counted(flips, moved.sum())


def find_near_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    """Rows in which the last value chosen leads the first one left out by less than the noise on the two."""
    ranking = Ranking.of(node, reference, candidate)
    first, second = ranking.chosen
    if first.shape != second.shape or not first.size or first.shape[-1] == ranking.values[0].shape[-1]:
        return []
    values = [widen(side) if ranking.largest else -widen(side) for side in ranking.values]
    rest = values[0].copy()
    np.put_along_axis(rest, first, -np.inf, axis=-1)
    last = np.take_along_axis(first, np.take_along_axis(values[0], first, -1).argmin(axis=-1, keepdims=True), -1)
    pair = np.concatenate([last, rest.argmax(axis=-1, keepdims=True)], axis=-1)
    pairs = np.stack([np.take_along_axis(side, pair, -1) for side in values])
    margins = np.abs(pairs[..., 0] - pairs[..., 1]).min(axis=0)
    noise = np.abs(pairs[0] - pairs[1]).max(axis=-1)
    close = np.flatnonzero((margins < noise) & (np.sort(first) == np.sort(second)).all(axis=-1))
    rows = [element_at(at, np.shape(margins)) for at in close[smallest(np.ravel(margins)[close], 1)]]
    what = "nearly swap " + ("for first place" if first.shape[-1] == 1 else f"at the end of the top {first.shape[-1]}")
    return counted([ranking.flip(row, pair[row][0], pair[row][1], what, near=True) for row in rows], len(close))


def _ranked(node: ir.Node, side: Side) -> tuple[int, Array, Array]:
    values = side.inputs[0]
    if node.op_type == "Hardmax":
        marks, flattens = widen(side.outputs[0]), (node.version or 13) < 13
        axis = node.attributes.get_int("axis", 1 if flattens else -1) % values.ndim
        if flattens:
            values, marks = (array.reshape(*array.shape[:axis], -1) for array in (values, marks))
        chosen = marks.argmax(axis=axis, keepdims=True)
    elif node.op_type == "TopK":
        axis, chosen = node.attributes.get_int("axis", -1) % values.ndim, side.outputs[1]
    else:
        axis = node.attributes.get_int("axis", 0) % values.ndim
        chosen = side.outputs[0] if node.attributes.get_int("keepdims", 1) else np.expand_dims(side.outputs[0], axis)
    return axis, np.moveaxis(values, axis, -1), np.moveaxis(chosen, axis, -1)
