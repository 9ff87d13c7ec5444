"""Operators that rank values along an axis. In the semantics, the lowest index wins among equals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics.difference import as_numbers
from onnxval.numerics.margins import Array, Site, counted, element_at, listed, smallest, widen
from onnxval.ops.core.allowances import nan_input
from onnxval.ops.core.call import Call, distance
from onnxval.ops.core.choices import adopted, fits, open_indices
from onnxval.ops.core.cutting import Axes, Cut, attribute, input_ranks
from onnxval.ops.core.decision import Choice, Decision, Entry, Observed, is_score_of
from onnxval.ops.core.element_types import indexed, require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.readings import negative_axis_of_empty, open_where
from onnxval.ops.core.record import Op
from onnxval.ops.softmax import over_rows
from onnxval.report import Detection, Flip


def top_k(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """Always sorted, which is one of the orders that sorted=0 permits."""
    if not 0 <= int(k) <= x.shape[axis]:
        raise ValueError(f"k is {int(k)}, but axis {axis} has {x.shape[axis]} elements")
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, int(k)).contiguous(), indices.narrow(axis, 0, int(k)).contiguous()


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def find(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return find


def hardmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    def mark_largest(rows: Tensor, axis: int) -> Tensor:
        return torch.zeros_like(rows).scatter(axis, rows.argmax(axis, keepdim=True), 1)

    return over_rows(mark_largest, x, axis, opset)


def _hardmax_allowance(call: Call) -> Estimate:
    require(call.is_exact, "an allowance through Hardmax")
    x, layout = call[0].held, (call.attributes.get("axis"), call.node.version or 13)
    unordered = over_rows(lambda rows, axis: rows.any(axis, keepdim=True).expand_as(rows), x.isnan(), *layout)
    return open_where(call.unrounded(call.run(call.helds)[0]), unordered)


def _reach(x: Estimate, axis: int) -> Tensor:
    """How far any element of a row, and so each of its order statistics, may move. Rows with a NaN have no order."""
    reach = x.bound().amax(axis, keepdim=True).nan_to_num(torch.inf, torch.inf)
    return reach.masked_fill(as_numbers(x.held).isnan().any(axis, keepdim=True), torch.inf)


def _top_k_allowance(call: Call) -> list[Estimate]:
    x, axis = call[0], call.attributes.get("axis", -1)
    values, indices = call.run(call.helds)
    if values.numel() == 0:
        return [call.unrounded(values), call.unrounded(indices)]
    count, reach = values.shape[axis], _reach(x, axis)
    ranked = (
        as_numbers(x.held)
        .topk(min(count + 1, x.held.shape[axis]), axis, bool(call.attributes.get("largest", 1)))
        .values
    )
    close = ~(ranked.diff(dim=axis).abs() > 2 * reach)
    unsorted = not call.attributes.get("sorted", 1)
    spread = reach if reach.any() else None
    return [call.unrounded(values, spread), open_indices(indices, close.any(axis, keepdim=True) | unsorted)]


def _chosen_top_k(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    x, axis = call[0], call.attributes.get("axis", -1)
    best, positions = estimates
    values, indices = observed[0], observed[-1]
    is_sorted, largest = call.attributes.get("sorted", 1), bool(call.attributes.get("largest", 1))

    def in_order_of(chosen: Tensor) -> Tensor:
        ranks = chosen.argsort(dim=axis, descending=largest, stable=True).argsort(dim=axis)
        return best.held if is_sorted else best.held.gather(axis, ranks)

    def arranged(held: Tensor) -> Estimate:
        order = "sorted" if torch.equal(held, best.held) else "unsorted"
        reading = None if is_sorted or held.shape[axis] < 2 else f"it gives the top {held.shape[axis]} {order}"
        return Estimate(held, best.dtype, best.spread, reading=reading)

    if not fits(positions, indices):
        held = in_order_of(values) if fits(best, values) else best.held
        return [arranged(held), Estimate(positions.held, positions.dtype)]
    inside = indices.clamp(0, x.held.shape[axis] - 1)
    picked = x.held.gather(axis, inside)
    uses = torch.zeros_like(x.held, dtype=torch.int32).scatter_add_(axis, inside, torch.ones_like(inside).int())
    gap = distance(as_numbers(picked), as_numbers(in_order_of(picked)))
    valid = (inside == indices) & (uses.gather(axis, inside) == 1) & ~(gap > 2 * _reach(x, axis))
    return [arranged(picked), adopted(positions.held, indices, valid, bool(is_sorted) and not positions.is_exact)]


def _shortfall(call: Call) -> Tensor:
    """How far each element is from winning an ArgMax or ArgMin, beyond what its allowance covers."""
    x, axis = as_numbers(call[0].held), call.attributes.get("axis", 0)
    best = x.amax(axis, keepdim=True) if call.node.op_type == "ArgMax" else x.amin(axis, keepdim=True)
    return distance(x, best.expand_as(x)) - 2 * _reach(call[0], axis)


def _position_allowance(call: Call) -> Estimate:
    indices = call.run(call.helds)[0]
    contenders = (~(_shortfall(call) > 0)).sum(call.attributes.get("axis", 0))
    return open_indices(indices, contenders.reshape(indices.shape) > 1)


def _chosen_position(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    expected, indices, axis = estimates[0].held, observed[0], call.attributes.get("axis", 0)
    if not fits(estimates[0], indices):
        return [Estimate(expected, ir.DataType.INT64)]
    inside = indices.clamp(0, call[0].held.shape[axis] - 1)
    shortfall = _shortfall(call).gather(axis, inside if call.attributes.get("keepdims", 1) else inside.unsqueeze(axis))
    valid = (inside == indices) & ~(shortfall.reshape(indices.shape) > 0)
    return [adopted(expected, indices, valid, not estimates[0].is_exact)]


@dataclass(frozen=True)
class Ranking:
    """Both sides' values and chosen indices, with the ranked axis last."""

    site: Site
    axis: int
    largest: bool
    values: tuple[Array, Array]
    chosen: tuple[Array, Array]

    @classmethod
    def of(cls, node: ir.Node, reference: Observed, candidate: Observed) -> Ranking:
        (axis, values, chosen), (_, other_values, other_chosen) = _ranked(node, reference), _ranked(node, candidate)
        largest = node.op_type != "ArgMin" and bool(node.attributes.get_int("largest", 1))
        site = Site.of(node, reference.inputs[0], candidate.inputs[0])
        return cls(site, axis, largest, (values, other_values), (chosen, other_chosen))

    def exchanged(self, row: tuple[int, ...]) -> tuple[Array, Array]:
        """The indices that only the reference chose, and those that only the candidate did."""
        first, second = self.chosen[0][row], self.chosen[1][row]
        return first[~np.isin(first, second)], second[~np.isin(second, first)]

    def are_close(self, indices: Array) -> Array:
        """Whether the values at these indices of each row are close on the two sides."""
        return self.site.are_close(*(np.take_along_axis(side, indices, -1) for side in self.values))

    def far_exchanges(self) -> Array:
        """Whether each row's choices differ by an element whose values are far apart."""
        marks = np.zeros((2, *self.values[0].shape), bool)
        for far, chosen in zip(marks, self.chosen, strict=True):
            np.put_along_axis(far, chosen, ~self.are_close(chosen), -1)
        return np.asarray((marks[0] != marks[1]).any(axis=-1))

    def flip(self, row: tuple[int, ...], index: int, rival: int, what: str, near: bool = False) -> Flip:
        element = [*row[: self.axis], int(index), *row[self.axis :]]
        own, other = ((self.values[0][row][at], self.values[1][row][at]) for at in (index, rival))
        return self.site.overtaking(element, f"element {element} and index {rival} {what}:", own, other, near=near)


def _flips(node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
    ranking = Ranking.of(node, reference, candidate)
    first, second = ranking.chosen
    if first.shape != second.shape or np.array_equal(first, second):
        return []
    moved = first != second
    other_set = (np.sort(first) != np.sort(second)).any(axis=-1)
    flips = []
    # An element that loses its place matters more than two that swap.
    rows = np.flatnonzero(other_set)
    for position in rows[listed(~ranking.far_exchanges().flat[rows])]:
        row = element_at(position, other_set.shape)
        lost, gained = ranking.exchanged(row)
        close = [ranking.site.are_close(*(side[row][at] for side in ranking.values)) for at in (lost, gained)]
        what = "compete for first place" if first.shape[-1] == 1 else f"compete for the top {first.shape[-1]}"
        flips += [ranking.flip(row, lost[at], gained[at], what) for at in listed(close[0] & close[1])]
    if node.attributes.get_int("sorted", 1):
        far = moved & ~ranking.are_close(first)
        rows = np.flatnonzero(moved.any(axis=-1) & ~other_set)
        for position in rows[listed(~far.any(axis=-1).flat[rows])]:
            row = element_at(position, other_set.shape)
            place = int((far[row] if far[row].any() else moved[row]).argmax())
            flips.append(ranking.flip(row, first[row][place], second[row][place], f"swap at rank {place + 1}"))
    return counted(flips, moved.sum())


def _near_flips(node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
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
    agreed = (np.sort(first) == np.sort(second)).all(axis=-1)
    close = np.flatnonzero((margins < noise) & agreed & ranking.are_close(pair).all(axis=-1))
    rows = [element_at(at, np.shape(margins)) for at in close[smallest(np.ravel(margins)[close], 1)]]
    what = "nearly swap " + ("for first place" if first.shape[-1] == 1 else f"at the end of the top {first.shape[-1]}")
    return counted([ranking.flip(row, pair[row][0], pair[row][1], what, near=True) for row in rows], len(close))


def _ranked(node: ir.Node, side: Observed) -> tuple[int, Array, Array]:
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


def _locate(detection: Detection, keeper: int, node: ir.Node, reference: Observed, candidate: Observed) -> Flip | None:
    ranking = Ranking.of(node, reference, candidate)
    if ranking.chosen[0].shape != ranking.chosen[1].shape:
        return None
    differs = (np.sort(ranking.chosen[0]) != np.sort(ranking.chosen[1])).any(axis=-1)
    for position in np.flatnonzero(differs).tolist():
        row = element_at(position, differs.shape)
        exchanged = ranking.exchanged(row)
        for at in np.flatnonzero(is_score_of(detection, widen(ranking.values[keeper][row][exchanged[keeper]]))):
            what = f"compete for the top {ranking.chosen[0].shape[-1]}"
            return ranking.flip(row, exchanged[keeper][at], exchanged[1 - keeper][at], what)
    return None


def _choice(node: ir.Node, reference: Observed, candidate: Observed) -> Choice | None:
    """Only where a single row is ranked."""
    ranking = Ranking.of(node, reference, candidate)
    first, second = ranking.chosen
    if first.shape != second.shape or first.size != first.shape[-1]:
        return None
    row = (0,) * (first.ndim - 1)
    exchanges = {index: pair for pair in zip(*ranking.exchanged(row), strict=True) for index in pair}

    def flip(entry: Entry, rival: Entry | None) -> Flip:
        if rival is not None:
            return ranking.flip(row, entry[0], rival[0], "change places")
        return ranking.flip(row, *exchanges[entry[0]], what=f"compete for the top {first.size}")

    theirs, ours = (list(map(tuple, side[row].reshape(-1, 1).tolist())) for side in ranking.chosen)
    return Choice((theirs, ours), flip)


def _values_at_indices(node: ir.Node, position: int, given: ir.Value) -> dict[int, ir.Node]:
    axis = node.attributes.get_int("axis", -1)
    if position != 1:
        return {}
    if (node.version or 11) >= 11:
        return {0: ir.node("GatherElements", [node.inputs[0], given], {"axis": axis})}
    # Without GatherElements there can be only one row, as in a detector for one image. Squeeze refuses any other.
    rank = len(given.shape or ())
    if others := [each for each in range(rank) if each != axis % rank]:
        row = ir.Value(name=f"{given.name}/row")
        given = ir.node("Squeeze", [given], {"axes": others}, outputs=[row], name=row.name).outputs[0]
    return {0: ir.node("Gather", [node.inputs[0], given], {"axis": axis % rank})}


def _refit_count(node: onnx.NodeProto, cut: Cut) -> None:
    name, rank = cut.stored_input(node, 1), input_ranks(node, cut.shapes)[0]
    if name and rank and (node.input[0], attribute(node, "axis", -1) % rank) in cut.axes:
        cut.after[name] = np.minimum(cut.before[name], cut.length)


_SELECTION = Decision(_flips, _near_flips, selects_rows=True)
_arg = partial(
    Op,
    types=indexed,
    allowance=_position_allowance,
    choice=_chosen_position,
    undefined=nan_input,
    departure=lambda call: negative_axis_of_empty(call, [call.attributes.get("axis", 0)]),
    decision=_SELECTION,
)

OPS = [
    Op(
        "TopK",
        top_k,
        host=(1,),
        types=indexed,
        allowance=_top_k_allowance,
        choice=_chosen_top_k,
        undefined=nan_input,
        decision=replace(
            _SELECTION, outputs_needed=(1,), locate=_locate, choice=_choice, derived_outputs=_values_at_indices
        ),
        axes=Axes(data_inputs=1, refit=_refit_count),
    ),
    _arg("ArgMax", _position(torch.argmax)),
    _arg("ArgMin", _position(torch.argmin)),
    Op("Hardmax", hardmax, allowance=_hardmax_allowance, undefined=nan_input, decision=Decision(_flips, _near_flips)),
]
