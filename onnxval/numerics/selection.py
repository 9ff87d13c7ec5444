"""Why a score cut and greedy suppression kept a box on one side only, inside the graph or outside it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxval.numerics.boxes import iou, suppress
from onnxval.numerics.margins import Array, Site, noise_near, smallest
from onnxval.numerics.rotated import gaussian_iou
from onnxval.report import Flip

# Near-flips are sought among this many of the best boxes kept, and of the others.
_NEAR_KEPT = 300
_NEAR_OTHERS = 1000


@dataclass(frozen=True)
class Selection:
    """One side's boxes (corners sorted) and scores, and the indices that it kept, best first."""

    boxes: Array
    scores: Array
    kept: Array
    score_threshold: float | None = None
    iou_threshold: float | None = None
    limit: int | None = None
    # Where given, only boxes of one label suppress each other.
    labels: Array | None = None

    @cached_property
    def is_kept(self) -> Array:
        marks = np.zeros(len(self.scores), bool)
        marks[self.kept] = True
        return marks

    def passes(self, index: int | slice) -> Array:
        return self.scores[index] > (-np.inf if self.score_threshold is None else self.score_threshold)

    def overlap(self, first: Array | int, second: Array | int) -> Array:
        ratio = self._iou(self.boxes[first], self.boxes[second])
        return ratio if self.labels is None else ratio * (self.labels[first] == self.labels[second])

    def _iou(self, first: Array, second: Array) -> Array:
        return iou(first, second)

    @property
    def suppressors(self) -> Array:
        """The boxes that remove the worse ones which they overlap."""
        return self.kept

    def suppressor(self, index: int) -> int | None:
        """The box that removed one which passed the cut; None if the limit did."""
        ahead = self.suppressors[(self.scores[self.suppressors] >= self.scores[index]) & (self.suppressors != index)]
        if self.iou_threshold is None or not len(ahead):
            return None
        overlaps = self.overlap(index, ahead)
        # Below the limit something did suppress it, if only by a provider's own last bit of the IoU.
        if overlaps.max() > self.iou_threshold or len(self.kept) != self.limit:
            return int(ahead[overlaps.argmax()])
        return None

    def run(self) -> Selection:
        """Apply the cut, the suppression and the limit to the boxes."""
        kept = np.flatnonzero(self.passes(slice(None)))
        if self.iou_threshold is not None or self.limit is not None:
            kept = suppress(self.boxes, self.scores, kept, self.iou_threshold, self.limit, self.labels)
        return replace(self, kept=kept)


@dataclass(frozen=True)
class RotatedSelection(Selection):
    """Ultralytics' suppression of rotated boxes, in which a box that was itself removed still removes others."""

    def _iou(self, first: Array, second: Array) -> Array:
        return gaussian_iou(first, second)

    @cached_property
    def suppressors(self) -> Array:
        passing = np.flatnonzero(self.passes(slice(None)))
        return passing[np.argsort(-self.scores[passing], kind="stable")]

    def run(self) -> Selection:
        ranked, cut = self.suppressors, self.iou_threshold
        free = (
            index
            for rank, index in enumerate(ranked)
            if cut is None or not (self.overlap(index, ranked[:rank]) > cut).any()
        )
        return replace(self, kept=np.fromiter(itertools.islice(free, self.limit), np.int64))


@dataclass(frozen=True)
class Cause:
    """A decision that differed: about one box, or about that box and a rival."""

    kind: str
    index: int
    rival: int | None = None

    @property
    def key(self) -> tuple[str, frozenset[int | None]]:
        return self.kind, frozenset({self.index, self.rival})


@dataclass(frozen=True)
class SelectionPair:
    """Both sides' selections from the same numbered boxes. `prefix` leads each flip's element."""

    site: Site
    reference: Selection
    candidate: Selection
    prefix: tuple[int, ...] = ()

    def disputed(self) -> Array:
        """The boxes that only one side kept, best first."""
        indices = np.flatnonzero(self.reference.is_kept != self.candidate.is_kept)
        best = np.fmax(self.reference.scores[indices], self.candidate.scores[indices])
        return indices[np.argsort(-best, kind="stable")]

    def root_cause(self, index: int) -> Cause | None:
        """Follow a disputed box through whatever displaced it, to the decision that really differed."""
        chain = [index]
        while True:
            keeper, loser = self.reference, self.candidate
            if not keeper.is_kept[index]:
                keeper, loser = loser, keeper
            if not loser.passes(index):
                return Cause("score", index)
            rival = loser.suppressor(index)
            if rival is None:
                gained = [int(other) for other in loser.kept if not keeper.is_kept[other]]
                if not gained:
                    return None
                crowded_out = [other for other in gained if keeper.passes(other) and keeper.suppressor(other) is None]
                if crowded_out:
                    return Cause("limit", index, crowded_out[-1])
                rival = next((other for other in gained if other not in chain), gained[0])
            elif isinstance(keeper, RotatedSelection):
                if not keeper.passes(rival):
                    return Cause("score", rival)
                return Cause("iou" if keeper.scores[rival] > keeper.scores[index] else "order", index, rival)
            elif keeper.is_kept[rival]:
                return Cause("iou", index, rival)
            elif keeper.passes(rival) and keeper.suppressor(rival) == index:
                return Cause("order", index, rival)
            if rival in chain:
                return self._swap_in([*chain[chain.index(rival) :], rival])
            chain.append(rival)
            index = rival

    def first_swap(self) -> Cause | None:
        """The first two boxes that both sides kept, but in another order."""
        first = self.reference.kept[self.candidate.is_kept[self.reference.kept]]
        second = self.candidate.kept[self.reference.is_kept[self.candidate.kept]]
        places = np.flatnonzero(first != second)
        return Cause("swap", int(first[places[0]]), int(second[places[0]])) if len(places) else None

    def flip(self, cause: Cause, near: bool = False) -> Flip:
        index, rival = cause.index, cause.rival
        element = (*self.prefix, index)
        if rival is None:
            cut = self.reference.score_threshold
            subject = f"box {index} scores"
            return self.site.crossing(
                "score", element, subject, self._scores(index), -np.inf if cut is None else cut, near=near
            )
        if cause.kind == "iou":
            overlaps = float(self.reference.overlap(index, rival)), float(self.candidate.overlap(index, rival))
            subject = f"boxes {index} and {rival} have IoU"
            # An IoU is a share of 1, whatever the scores are like.
            site = replace(self.site, tensor=np.ones(2))
            return site.crossing("iou", element, subject, overlaps, self.reference.iou_threshold or 0, near=near)
        what = {
            "order": "overlap, and the better one wins",
            "limit": f"compete for the last of {self.reference.limit} places",
            "swap": "change places",
        }[cause.kind]
        subject = f"boxes {index} and {rival} {what}: scores"
        return self.site.overtaking(element, subject, self._scores(index), self._scores(rival), near=near)

    def near_causes(self) -> list[Cause]:
        """Decisions within the noise of going the other way, where that would change what is kept."""
        return [cause for cause in (*self._near_cut(), *self._near_suppression()) if self.flip(cause, near=True).close]

    def _scores(self, index: int) -> tuple[float, float]:
        return float(self.reference.scores[index]), float(self.candidate.scores[index])

    def _swap_in(self, ring: list[int]) -> Cause:
        """Boxes can displace each other in a ring only if two of them rank differently on the two sides."""
        pairs = [(a, b) for a in ring for b in ring if a < b]
        gaps = np.array([np.subtract(self._scores(a), self._scores(b)) for a, b in pairs])
        return Cause("order", *pairs[int(np.sign(gaps).prod(axis=1).argmin())])

    def _near_cut(self) -> Iterator[Cause]:
        first, second = self.reference, self.candidate
        cut = first.score_threshold
        if cut is None:
            return
        margins = np.minimum(np.abs(first.scores - cut), np.abs(second.scores - cut))
        close = np.flatnonzero(margins < noise_near(first.scores, second.scores, cut))
        for index in close[smallest(margins[close], _NEAR_KEPT)].tolist():
            if first.is_kept[index] and second.is_kept[index]:
                yield Cause("score", index)
            elif not first.passes(index) and not second.passes(index) and len(first.kept) != first.limit:
                threshold = first.iou_threshold
                if threshold is None or first.overlap(index, first.suppressors).max(initial=0) <= threshold:
                    yield Cause("score", index)

    def _near_suppression(self) -> Iterator[Cause]:
        first, second = self.reference, self.candidate
        threshold = first.iou_threshold
        kept = first.kept[second.is_kept[first.kept]][:_NEAR_KEPT]
        if threshold is None or not len(kept) or isinstance(first, RotatedSelection):
            return
        others = np.flatnonzero(first.passes(slice(None)) & ~first.is_kept & ~second.is_kept)
        boxes = np.concatenate([kept, others[smallest(-first.scores[others], _NEAR_OTHERS)]])
        overlaps = [side.overlap(boxes[:, None], kept[None, :]) for side in (first, second)]
        gaps = [side.scores[kept][None, :] - side.scores[boxes][:, None] for side in (first, second)]
        ahead = (gaps[0] >= 0) & (boxes[:, None] != kept[None, :]) & (overlaps[0] > 0)
        suppresses = ahead & (overlaps[0] > threshold)
        # A pair decides only if nothing else suppresses the box.
        decisive = ahead & (suppresses.sum(axis=1, keepdims=True) == suppresses)
        noise = noise_near(overlaps[0][ahead], overlaps[1][ahead], threshold)
        margins = np.minimum(np.abs(overlaps[0] - threshold), np.abs(overlaps[1] - threshold))
        for row, column in np.argwhere(decisive & (margins < noise)):
            yield Cause("iou", int(boxes[row]), int(kept[column]))
        drift = np.abs(first.scores[boxes] - second.scores[boxes])
        close = np.minimum(*gaps) < np.maximum(drift[:, None], drift[None, : len(kept)])
        for row, column in np.argwhere(decisive & suppresses & close):
            yield Cause("order", int(kept[column]), int(boxes[row]))
