"""The pixels of a thresholded map as results."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from onnxval.detections import wording
from onnxval.detections.outcome import Outcome, Values
from onnxval.detections.sample_run import SampleRun
from onnxval.numerics.margins import Array, Site, coarsest, counted, element_at, is_float, noise_near, smallest, widen
from onnxval.report import Change, ChangeKind, Detection, DetectionReport, Flip

_DEFAULT_THRESHOLD = 0.5
# Any large map has some pixel on a threshold. At a guessed one, this share of the marked pixels may change.
_GUESSED_SHARE = 0.01
_SMALLEST_SIDE = 4
_COMPARISONS = "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"


@dataclass
class PixelMap:
    output: str
    # None where the graph has applied it.
    threshold: float | None
    tolerated_share: float = 0.0
    # The map itself stays under the gate.
    outputs: list[str] = field(default_factory=list)

    @property
    def assumed(self) -> str:
        if self.threshold is None:
            return f"{self.output!r} is a map of marked pixels"
        tolerance = f"; up to {self.tolerated_share:.0%} of them may change" if self.tolerated_share else ""
        return f"{self.output!r} is a map whose pixels above {self.threshold:g} are marked{tolerance}"

    def compare(self, inputs: Values, reference_outputs: Values, candidate_outputs: Values) -> Outcome:
        outcome = Outcome(DetectionReport("map", self.assumed, "pixel"))
        first, second = (np.asarray(side.get(self.output)) for side in (reference_outputs, candidate_outputs))
        if first.ndim < 2 or first.shape != second.shape or not first.size:
            return outcome
        maps = first, second
        marked = [side != 0 if self.threshold is None else widen(side) > self.threshold for side in maps]
        lost, gained = marked[0] & ~marked[1], marked[1] & ~marked[0]
        report = outcome.report
        report.matched = int(np.count_nonzero(marked[0] & marked[1]))
        report.reference, report.candidate = _extents(marked[0]), _extents(marked[1])
        changed = int(np.count_nonzero(lost) + np.count_nonzero(gained))
        if changed > self.tolerated_share * (report.matched + changed):
            report.dropped, report.added = int(np.count_nonzero(lost)), int(np.count_nonzero(gained))
            report.changes = self._changes("dropped", lost, maps) + self._changes("added", gained, maps)
            flips = [change.decision for change in report.changes if change.decision]
        else:
            flips = self._example(maps, np.flatnonzero(lost | gained))
        outcome.flips = counted(flips, changed)
        if self.threshold is not None and not changed:
            outcome.near_flips = self._near_flips(maps, self.threshold)
        return outcome

    def _changes(self, kind: ChangeKind, pixels: Array, maps: tuple[Array, Array]) -> list[Change]:
        changes = []
        for extent in _extents(pixels):
            planes = _images(pixels)[extent.image]
            positions = np.flatnonzero(planes) + extent.image * planes.size
            count = len(positions)
            side = "reference" if kind == "dropped" else "candidate"
            change = Change(kind, *((extent, None) if kind == "dropped" else (None, extent)))
            change.description = f"{count} pixel{'s' * (count != 1)} in {wording.place(extent)} marked on {side} only"
            change.decision = next(iter(self._example(maps, positions)), None)
            if change.decision:
                change.decision.changed_results = True
                change.description += f"; {change.decision.description}"
            changes.append(change)
        return changes

    def _example(self, maps: tuple[Array, Array], positions: Array) -> list[Flip]:
        """The flip of one of these pixels: the first that is no close call, or else the first."""
        first, second = (widen(side.flat[positions]) for side in maps)
        finite = np.isfinite(first) & np.isfinite(second)
        if self.threshold is None or not finite.any():
            return []
        close = _site(maps).are_close(first[finite], second[finite], self.threshold)
        return [_flip(maps, positions[finite][close.argmin()], self.threshold)]

    def _near_flips(self, maps: tuple[Array, Array], threshold: float) -> list[Flip]:
        first, second = (widen(side).ravel() for side in maps)
        if self.tolerated_share or np.array_equal(first, second):
            return []
        with np.errstate(all="ignore"):
            margins = np.minimum(np.abs(first - threshold), np.abs(second - threshold))
            near = np.flatnonzero(margins < noise_near(first, second, threshold))
            near = near[_site(maps).are_near(first[near], second[near], threshold)]
        return counted([_flip(maps, at, threshold, near=True) for at in near[smallest(margins[near], 1)]], len(near))


def _site(maps: tuple[Array, Array]) -> Site:
    return Site("threshold", "", coarsest(*maps), maps[0])


def _flip(maps: tuple[Array, Array], position: int, threshold: float, near: bool = False) -> Flip:
    element = element_at(position, maps[0].shape)
    values, subject = (maps[0][element], maps[1][element]), f"pixel {list(element)} is"
    return _site(maps).crossing("score", element, subject, values, threshold, noun="threshold", near=near)


def recognise(run: SampleRun, threshold: float | None) -> PixelMap | None:
    for name, array in run.tensors("output").items():
        if array.ndim < 2 or not (run.asked or _is_image_shaped(array)):
            continue
        if run.made_by(name, *_COMPARISONS) or (run.asked and not is_float(array) and threshold is None):
            return PixelMap(name, None)
        if run.asked or (threshold is not None and is_float(array)):
            return PixelMap(name, _DEFAULT_THRESHOLD if threshold is None else threshold)
        is_plane = array.ndim == 4 and array.shape[1] == 1 and len(run.outputs) == 1
        if is_plane and is_float(array) and run.made_by(name, "Sigmoid"):
            return PixelMap(name, _DEFAULT_THRESHOLD, _GUESSED_SHARE)
    return None


def _is_image_shaped(array: Array) -> bool:
    return array.ndim in (3, 4) and min(array.shape[-2:]) >= _SMALLEST_SIDE


def _images(pixels: Array) -> Array:
    return pixels.reshape(len(pixels) if pixels.ndim > 2 else 1, -1, *pixels.shape[-2:])


def _extents(pixels: Array) -> list[Detection]:
    """For each image that has marked pixels, the box around them; its anchor is the first of them."""
    extents = []
    for image, planes in enumerate(_images(pixels)):
        rows, columns = np.flatnonzero(planes.any(axis=(0, 2))), np.flatnonzero(planes.any(axis=(0, 1)))
        if len(rows):
            box = float(columns[0]), float(rows[0]), float(columns[-1] + 1), float(rows[-1] + 1)
            extents.append(Detection(box, image=image, anchor=image * planes.size + int(planes.argmax())))
    return extents
