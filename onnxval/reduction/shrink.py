"""Making a specimen's tensors smaller, a group of axes at a time, for as long as it still fails."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxval.ops.axes import Cut, TensorAxis, labels, refitted
from onnxval.reduction.piece import Piece, Specimen

_MOST_TRIALS = 300


@dataclass(frozen=True)
class Group:
    """Axes of one size that are cut together, for each piece of the specimen."""

    size: int
    axes: tuple[frozenset[TensorAxis], ...]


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
    sharing: dict[Hashable, list[tuple[int, TensorAxis]]] = defaultdict(list)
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
    by_size: dict[int, list[set[tuple[int, TensorAxis]]]] = defaultdict(list)
    for members in _merged([set(members) for members in sharing.values()]):
        index, (name, axis) = next(iter(members))
        stored = any(name in specimen.pieces[index].values for index, (name, _) in members)
        if stored and shapes[index][name][axis] > 1 and fixed.isdisjoint(members):
            by_size[shapes[index][name][axis]].append(members)
    ordered = sorted(by_size.items(), reverse=True)
    single = [(size, members) for size, found in ordered for members in found]
    for size, members in [*single, *((size, set().union(*found)) for size, found in ordered if len(found) > 1)]:
        yield Group(size, tuple(frozenset(axis for i, axis in members if i == index) for index in range(len(shapes))))


def _merged(sets: list[set[tuple[int, TensorAxis]]]) -> list[set[tuple[int, TensorAxis]]]:
    merged: list[set[tuple[int, TensorAxis]]] = []
    for members in sets:
        joined = members.union(*(other for other in merged if other & members))
        merged = [*(other for other in merged if not other & members), joined]
    return merged


def _cut(piece: Piece, axes: frozenset[TensorAxis], size: int, kept: slice) -> Piece:
    shapes, values = piece.shapes(), piece.values
    for name, axis in axes:
        if name in values:
            values[name] = np.ascontiguousarray(values[name][(slice(None),) * axis + (kept,)])
    cut = Cut(axes, size, kept, shapes, piece.values, values)
    nodes = [refitted(node, cut) for node in piece.nodes]
    return dataclasses.replace(piece.with_values(cut.after), nodes=nodes)
