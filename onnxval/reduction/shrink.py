"""Making a specimen's tensors smaller, a group of axes at a time, for as long as it still fails."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx

from onnxval.load.model import Value
from onnxval.reduction.axes import Axis, attribute, is_depthwise, labels
from onnxval.reduction.piece import Piece, Specimen

_MOST_TRIALS = 300
# The input that gives the shape of the node's output.
_SHAPE_INPUT = {"Resize": 3, "Reshape": 1, "Expand": 1}


@dataclass(frozen=True)
class Group:
    """Axes of one size that are cut together, for each piece of the specimen."""

    size: int
    axes: tuple[frozenset[Axis], ...]


def shrink(specimen: Specimen, still_fails: Callable[[Specimen], bool]) -> Specimen:
    """A cut that is wrong for its operator only costs a trial: the provider refuses it, and so does `still_fails`."""
    # Cuts that were refused are tried again only in a second pass, since a later cut may have made room for them.
    trials = 0
    while True:
        start, refused = specimen, set[Group]()
        while group := next((group for group in _groups(specimen) if group not in refused), None):
            for kept in _spans(group.size):
                if (trials := trials + 1) > _MOST_TRIALS:
                    return specimen
                smaller = Specimen(
                    *(_cut(*pair, group.size, kept) for pair in zip(specimen.pieces, group.axes, strict=True))
                )
                if still_fails(smaller):
                    specimen = smaller
                    break
            else:
                refused.add(group)
        if specimen is start:
            return specimen


def _spans(size: int) -> list[slice]:
    """The boldest first: one element, a half, then three quarters."""
    half, most = (size + 1) // 2, min(math.ceil(size * 3 / 4), size - 1)
    spans = [(0, 1), (0, half), (size - half, size), (0, most), (size - most, size)]
    return [slice(*span) for span in dict.fromkeys(spans)]


def _groups(specimen: Specimen) -> Iterator[Group]:
    """The largest first. Then, for operators whose axes are not known here, all axes of one size at once."""
    shapes = [piece.shapes() for piece in specimen.pieces]
    sharing: dict[Hashable, list[tuple[int, Axis]]] = defaultdict(list)
    fixed = set()
    for index, piece in enumerate(specimen.pieces):
        for name in [*piece.fed, *piece.outputs]:
            for axis, size in enumerate(shapes[index].get(name, ())):
                sharing[name, axis, size].append((index, (name, axis)))
        for position, node in enumerate(piece.nodes):
            for (name, axis), label in labels(node, shapes[index]):
                # Where an operator changes a size, the output's axis follows the input's without being cut.
                size = shapes[index][name][axis]
                sharing[index, position, label or (name, axis), size].append((index, (name, axis)))
                if label is None:
                    fixed.add((index, (name, axis)))
    by_size: dict[int, list[set[tuple[int, Axis]]]] = defaultdict(list)
    for members in _merged([set(members) for members in sharing.values()]):
        index, (name, axis) = next(iter(members))
        stored = any(name in specimen.pieces[index].values for index, (name, _) in members)
        if stored and shapes[index][name][axis] > 1 and fixed.isdisjoint(members):
            by_size[shapes[index][name][axis]].append(members)
    ordered = sorted(by_size.items(), reverse=True)
    single = [(size, members) for size, found in ordered for members in found]
    for size, members in [*single, *((size, set().union(*found)) for size, found in ordered if len(found) > 1)]:
        yield Group(size, tuple(frozenset(axis for i, axis in members if i == index) for index in range(len(shapes))))


def _merged(sets: list[set[tuple[int, Axis]]]) -> list[set[tuple[int, Axis]]]:
    merged: list[set[tuple[int, Axis]]] = []
    for members in sets:
        joined = members.union(*(other for other in merged if other & members))
        merged = [*(other for other in merged if not other & members), joined]
    return merged


def _cut(piece: Piece, axes: frozenset[Axis], size: int, kept: slice) -> Piece:
    shapes, values = piece.shapes(), piece.values
    for name, axis in axes:
        if name in values:
            values[name] = np.ascontiguousarray(values[name][(slice(None),) * axis + (kept,)])
    nodes = []
    for node in piece.nodes:
        values |= _refitted(
            node, piece.values, values, axes, size, kept, len(shapes.get(node.input[0], ())) if node.input else 0
        )
        regrouped = is_depthwise(node, shapes) and (node.input[1], 0) in axes
        nodes.append(_with_group(node, kept.stop - kept.start) if regrouped else node)
    return dataclasses.replace(piece.with_values(values), nodes=nodes)


def _refitted(
    node: onnx.NodeProto,
    before: dict[str, Value],
    after: dict[str, Value],
    axes: frozenset[Axis],
    size: int,
    kept: slice,
    rank: int,
) -> dict[str, Value]:
    """The inputs whose values speak of a cut axis: sizes, a count, batch indices."""
    position = {**_SHAPE_INPUT, "TopK": 1, "RoiAlign": 2}.get(node.op_type, len(node.input))
    if position >= len(node.input) or (name := node.input[position]) not in before:
        return {}
    length = kept.stop - kept.start
    if node.op_type == "RoiAlign":
        return {name: np.clip(after[name] - kept.start, 0, length - 1)} if (node.input[0], 0) in axes else {}
    if node.op_type == "TopK":
        is_cut = rank and (node.input[0], attribute(node, "axis", -1) % rank) in axes
        return {name: np.minimum(before[name], length)} if is_cut else {}
    sizes = before[name].copy()
    if node.op_type == "Resize":
        described = [(node.input[0], axis % max(rank, 1)) for axis in attribute(node, "axes", range(len(sizes)))]
    else:
        extra = max(rank - len(sizes), 0) if node.op_type == "Expand" else 0
        described = [(node.output[0], extra + axis) for axis in range(len(sizes))]
    for place, axis in enumerate(described[: len(sizes)]):
        if axis in axes and sizes[place] > 0:
            sizes[place] = math.ceil(int(sizes[place]) * length / size)
    return {name: sizes}


def _with_group(node: onnx.NodeProto, group: int) -> onnx.NodeProto:
    copy = onnx.NodeProto.FromString(node.SerializeToString())
    next(each for each in copy.attribute if each.name == "group").i = group
    return copy
