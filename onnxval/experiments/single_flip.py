"""Which of a node's many flips changed a result: undo them one after another, until the result comes back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxval.comparison.gate import Changes
from onnxval.experiments.minimise import shortest_prefix
from onnxval.numerics.margins import Array
from onnxval.ops.flips import Choice, Entry
from onnxval.report import Flip

_MOST_DISPUTED = 2000


class OutOfRuns(Exception):
    """Ends the search without an answer. `results_with` may raise it too."""


@dataclass(frozen=True)
class _Undo:
    """Gives the candidate the reference's say on these entries or, with a `rank`, the reference's order up to it."""

    entries: frozenset[Entry] = frozenset()
    flip: Flip | None = None
    rank: int = 0


class SingleFlipSearch:
    """`tensors` hold each side's `choice`, entry for entry. `results_with` forces such a tensor on the candidate."""

    def __init__(
        self, choice: Choice, tensors: tuple[Array, Array], results_with: Callable[[Array], Changes], most_runs: int
    ):
        self._choice, self._tensors, self._results_with, self._most_runs = choice, tensors, results_with, most_runs
        self._results: dict[int, Changes] = {}

    def flip(self, persists: Callable[[Changes], bool]) -> Flip | None:
        """The result must come back once all are undone. None if the search cannot tell."""
        if not self._undos:
            return None
        try:
            undos = shortest_prefix(self._undos, lambda undos: not persists(self._results_of(undos)))
            if persists(self._results_of(undos)):
                return None
        except OutOfRuns:
            return None
        if not (rank := undos[-1].rank):
            return undos[-1].flip
        return self._choice.flip(self._choice.entries[0][rank - 1], self._entries(undos[:-1])[rank - 1])

    @functools.cached_property
    def _undos(self) -> list[_Undo]:
        """Entries that one decision brought in or pushed out are undone together."""
        theirs, ours = self._choice.entries
        disputed = set(theirs) ^ set(ours)
        if len(disputed) > _MOST_DISPUTED or not self._fits():
            return []
        groups: dict[object, _Undo] = {}
        for entry in (each for each in (*theirs, *ours) if each in disputed):
            flip = self._choice.flip(entry, None)
            key = entry if flip is None else (flip.kind, flip.threshold, frozenset(flip.element), flip.description)
            known = groups.get(key, _Undo(flip=flip))
            groups[key] = _Undo(known.entries | {entry}, known.flip)
        undos = list(groups.values())
        if self._choice.is_elementwise:
            return undos
        entries = self._entries(undos)
        for place, entry in enumerate(theirs):
            if entries[place] != entry:
                entries.remove(entry)
                entries.insert(place, entry)
                undos.append(_Undo(rank=place + 1))
        return undos

    def _entries(self, undos: Sequence[_Undo]) -> list[Entry]:
        """The candidate's choice after these. An entry that comes back follows the one that it follows there."""
        theirs, ours = self._choice.entries
        undone = frozenset[Entry]().union(*(undo.entries for undo in undos))
        kept = [each for each in ours if each not in undone]
        followers: dict[Entry | None, list[Entry]] = {each: [] for each in (None, *kept)}
        following = followers[None]
        for entry in theirs:
            if entry in undone:
                following.append(entry)
            else:
                following = followers.get(entry, following)
        entries = [*followers[None], *(each for entry in kept for each in (entry, *followers[entry]))]
        first = theirs[: max((undo.rank for undo in undos), default=0)]
        return list(dict.fromkeys([*first, *entries]))

    def _results_of(self, undos: Sequence[_Undo]) -> Changes:
        if len(undos) not in self._results:
            if len(self._results) >= self._most_runs:
                raise OutOfRuns
            self._results[len(undos)] = self._results_with(self._tensor(self._entries(undos)))
        return self._results[len(undos)]

    def _tensor(self, entries: list[Entry]) -> Array:
        theirs, ours = self._choice.entries
        if self._choice.is_elementwise:
            tensor, undone = self._tensors[1].copy(), [at for (at,) in entries]
            tensor.flat[undone] = self._tensors[0].flat[undone]
            return tensor
        places = {entry: place for place, entry in enumerate([*theirs, *ours])}
        taken = np.array([places[entry] for entry in entries], np.int64)
        return np.concatenate(self._tensors, self._axis).take(taken, self._axis)

    @functools.cached_property
    def _axis(self) -> int | None:
        lengths = tuple(map(len, self._choice.entries))
        sizes = zip(*(tensor.shape for tensor in self._tensors), strict=True)
        return next((axis for axis, each in enumerate(sizes) if each == lengths), None)

    def _fits(self) -> bool:
        """Whether the tensors are the choice itself. That of a node in a branch may have been worked on since."""
        first, second = self._tensors
        sides = zip(self._tensors, self._choice.entries, strict=True)
        if self._choice.is_elementwise:
            flipped = [at for (at,) in self._choice.entries[0]]
            return first.shape == second.shape and np.array_equal(np.flatnonzero(first != second), flipped)
        axis = self._axis if first.ndim == second.ndim else None
        return axis is not None and all(
            [row.flat[-1] for row in np.moveaxis(tensor, axis, 0)] == [entry[-1] for entry in entries]
            for tensor, entries in sides
        )
