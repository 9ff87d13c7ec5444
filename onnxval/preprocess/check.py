"""Checking a preprocessing pipeline against its stated recipe, one image at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from onnxval.errors import InputError, ProviderError
from onnxval.load.images import image_files
from onnxval.load.limits import check_size
from onnxval.load.model import ModelSource, load_model
from onnxval.load.recipe import Recipe, parse_recipe
from onnxval.preprocess.colour import colour
from onnxval.preprocess.diagnosis import BlindSpots, diagnose
from onnxval.preprocess.effect import Consumer
from onnxval.preprocess.geometry import Geometry, Renderer, Rendering
from onnxval.preprocess.implementations import Implementation, implementations
from onnxval.preprocess.pictures import Picture, Size, picture, probe_sizes
from onnxval.preprocess.result import TOLERANCE, Agreement, Diagnosis, Mistake, PreprocessReport
from onnxval.preprocess.subject import Subject, SubjectSource, Takes, open_subject

_FIRST_PROBE = (480, 640)


def check_preprocessing(
    subject: SubjectSource,
    recipe: str | Recipe,
    images: str | os.PathLike[str] | None = None,
    *,
    antialias: bool = False,
    takes: Takes = "rgb",
    model: ModelSource | None = None,
    provider: str = "cpu",
    detections: str | None = None,
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
) -> PreprocessReport:
    """Compare `subject`, a function, `FILE.py:FUNCTION` or an ONNX file, with the recipe, and name its mistakes.

    Without `images`, probes are drawn. With `model`, its results on the two tensors are compared too.
    """
    recipe = parse_recipe(recipe) if isinstance(recipe, str) else recipe
    files = [] if images is None else image_files(images)
    reading = (detections, score_threshold, iou_threshold)
    if model is not None and not files:
        raise InputError("a model's results on drawn probes mean nothing: give --images as well")
    if model is None and any(option is not None for option in reading):
        raise InputError("--detections, --score-threshold and --iou-threshold read a model's outputs: give --model")
    if recipe.size:
        check_size(f"an image of size={recipe.size[0]}x{recipe.size[1]}", 12 * recipe.size[0] * recipe.size[1])
    with ExitStack() as stack:
        tested = open_subject(subject, takes, provider, stack)
        consumer = None if model is None else Consumer(load_model(model), recipe, provider, stack, reading)
        recipe = consumer.recipe if consumer else recipe
        size = (consumer.size(files[0]) if consumer else None) or recipe.size
        check = _Check(tested, recipe, size, antialias, consumer, stack)
        return check.run([*files] or [*_probes(tested, size)])


def _probes(subject: Subject, size: Size | None) -> list[Size]:
    if subject.source_size:
        return [subject.source_size]
    return probe_sizes(size or subject.run(picture(_FIRST_PROBE)).shape[:2])


class _Check:
    def __init__(
        self,
        subject: Subject,
        recipe: Recipe,
        size: Size | None,
        antialias: bool,
        consumer: Consumer | None,
        stack: ExitStack,
    ):
        self._subject, self._recipe, self._size, self._consumer = subject, recipe, size, consumer
        self._geometry = Geometry(recipe.resize, "antialias" if antialias else "bilinear")
        self._colour = colour(recipe)
        self._blind_spots = BlindSpots(recipe, self._geometry)
        # Outputs that cannot be compared at all, by the name of what is wrong with them.
        self._unusable: dict[str, Mistake] = {}

        self._report = PreprocessReport(subject.name, f"{recipe}{' with antialiasing' if antialias else ''}")
        self._report.agreements.append(Agreement("recipe"))
        self._peers: list[tuple[Implementation, Agreement]] = []
        for peer in implementations(recipe, antialias, stack):
            filters = "always antialiases" if peer.antialiases else "never antialiases"
            self._report.agreements.append(
                Agreement(peer.name, note=None if peer.antialiases == antialias else filters)
            )
            self._peers.append((peer, self._report.agreements[-1]))
        if size is None:
            self._report.notes.append("the size was taken from the output: add size=HxW to the recipe to check it")

    def run(self, sources: list[Path | Size]) -> PreprocessReport:
        report = self._report
        gaps = {source: self._compare(picture(source)) for source in sources}
        report.images, report.untested = len(gaps), self._blind_spots.names()
        if self._unusable:
            report.diagnosis, report.untested = Diagnosis([*self._unusable.values()], confirmed=True), []
        elif report.mismatched:
            report.diagnosis = diagnose(self._pairs(sorted(gaps, key=lambda s: -gaps[s])), self._recipe, self._geometry)
            named = {mistake.name for mistake in report.diagnosis.mistakes}
            report.untested = [name for name in report.untested if name not in named]
        return report

    def _compare(self, shown: Picture) -> float:
        """Add one image to the report, and return its worst difference from the recipe."""
        output = self._subject.run(shown)
        size = output.shape[:2]
        if mistake := self._unusable_output(output, shown):
            self._unusable.setdefault(mistake.name, mistake)
            self._report.mismatched.append(shown.name)
            return np.inf
        renderer = Renderer(shown.pixels, size)
        expected = renderer.render(self._geometry, self._recipe.pad)
        self._blind_spots.observe(renderer, expected)
        levels = self._colour.levels(output)
        worst = _record(self._report.agreements[0], levels, expected.levels, expected)
        if worst > TOLERANCE:
            self._report.mismatched.append(shown.name)
        for peer, agreement in list(self._peers):
            try:
                _record(agreement, levels, self._colour.levels(peer.compute(shown.pixels, size)), expected)
            except ProviderError as error:
                agreement.note = f"could not run: {error}"
                self._peers.remove((peer, agreement))
        if self._consumer and shown.path:
            self._report.effects.append(self._consumer.effect(shown.path, self._colour.values(expected.levels), output))
        return worst

    def _unusable_output(self, output: np.ndarray, shown: Picture) -> Mistake | None:
        if self._size and output.shape[:2] != self._size:
            found, wanted = ("×".join(map(str, sides)) for sides in (output.shape[:2], self._size))
            transposed = output.shape[1::-1] == self._size
            cure = "exchange the two: OpenCV and Pillow take the width first" if transposed else "fill the full size"
            return Mistake("size", f"the output for {shown.name} is {found}, not {wanted}", cure)
        if not np.isfinite(output).all():
            return Mistake("non-finite", f"the output for {shown.name} holds NaN or infinity", "look for a std of 0")
        return None

    def _pairs(self, sources: list[Path | Size]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The pipeline runs again, so that no more than one image is ever held."""
        for shown in map(picture, sources):
            yield shown.pixels, self._subject.run(shown)


def _record(agreement: Agreement, levels: np.ndarray, expected: np.ndarray, regions: Rendering) -> float:
    differences = np.abs(levels - expected)
    agreement.content.add(differences[regions.content])
    agreement.padding.add(differences[regions.padding])
    return float(differences.max())
