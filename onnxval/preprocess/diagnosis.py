"""Naming mistakes by experiment: render every combination of them, and keep those that reproduce every image."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from onnxval.load.recipe import Recipe
from onnxval.preprocess.colour import Colour, colour, colours, fitted_colours, padding_mistakes
from onnxval.preprocess.geometry import Geometry, Renderer, Rendering, geometries
from onnxval.preprocess.result import TOLERANCE, Diagnosis, Gap, Mistake

# So many pixels, spread over the content, dismiss nearly every hypothesis before the whole image is compared.
_SCREENED_PIXELS = 1000
# A fitted mean and std can imitate named mistakes, so it counts as more than all of those that concern colour.
_FITTED_COST = 3
# A partial explanation is offered if it leaves at most this share of the mean difference,
_WORTH_OFFERING = 0.5
# and a simpler one is preferred if it leaves at most this many times what the best leaves.
_AS_GOOD = 1.25


@dataclass
class Hypothesis:
    geometry: Geometry
    colour: Colour
    residual: Gap = field(default_factory=Gap)
    # The lowest and highest value of each channel where this geometry has padding.
    padding: np.ndarray | None = None

    def observe(self, levels: np.ndarray, values: np.ndarray, padding: np.ndarray) -> None:
        self.residual.add(np.abs(self.colour.levels(values) - levels))
        seen = padding if self.padding is None else np.concatenate([self.padding, padding])
        self.padding = _extremes(seen) if len(seen) else None

    def mistakes(self, recipe: Recipe, stated: Geometry) -> list[Mistake]:
        padding = [] if self.padding is None else padding_mistakes(recipe, self.colour, self.padding)
        return [*self.colour.mistakes, *padding, *self.geometry.mistakes(stated)]


def diagnose(pairs: Iterable[tuple[np.ndarray, np.ndarray]], recipe: Recipe, stated: Geometry) -> Diagnosis:
    """`pairs` holds each image and the pipeline's output for it, as height × width × 3; the worst comes first."""
    remaining = iter(pairs)
    worst = next(remaining)
    screened = _screen(*worst, recipe)
    alive = [Hypothesis(each.geometry, each.colour) for each in screened if each.residual.worst <= TOLERANCE]
    for pair in itertools.chain([worst], remaining):
        alive = _survivors(alive, *pair)
        if not alive:
            break
    # A hypothesis without mistakes explains nothing, as where the output changes from call to call.
    alive = [hypothesis for hypothesis in alive if hypothesis.mistakes(recipe, stated)]
    return _simplest(alive, recipe, stated) if alive else _closest(screened, recipe, stated)


def _screen(image: np.ndarray, output: np.ndarray, recipe: Recipe) -> list[Hypothesis]:
    renderer, named = Renderer(image, output.shape[:2]), list(colours(recipe))
    hypotheses = []
    for geometry in geometries():
        rendering = renderer.render(geometry, recipe.pad)
        content, padding = _spread(rendering.content), _extremes(output[_spread(rendering.padding)])
        levels, values = rendering.levels[content], output[content]
        for candidate in (*named, *fitted_colours(recipe, levels, values)) if len(levels) else ():
            hypotheses.append(Hypothesis(geometry, candidate))
            hypotheses[-1].observe(levels, values, padding)
    return hypotheses


def _survivors(hypotheses: list[Hypothesis], image: np.ndarray, output: np.ndarray) -> list[Hypothesis]:
    renderer = Renderer(image, output.shape[:2])
    for geometry in dict.fromkeys(hypothesis.geometry for hypothesis in hypotheses):
        rendering = renderer.render(geometry, 0)
        seen = rendering.levels[rendering.content], output[rendering.content], _extremes(output[rendering.padding])
        for hypothesis in hypotheses:
            if hypothesis.geometry == geometry:
                hypothesis.observe(*seen)
    return [hypothesis for hypothesis in hypotheses if hypothesis.residual.worst <= TOLERANCE]


def _simplest(hypotheses: list[Hypothesis], recipe: Recipe, stated: Geometry) -> Diagnosis:
    def cost(hypothesis: Hypothesis) -> int:
        return len(hypothesis.mistakes(recipe, stated)) + _FITTED_COST * hypothesis.colour.fitted

    least = min(map(cost, hypotheses))
    # Rounded, so that equals stay in the order of `geometries`, the likelier first.
    tied = sorted((each for each in hypotheses if cost(each) == least), key=lambda each: round(each.residual.mean, 1))
    names = dict.fromkeys(tuple(mistake.name for mistake in each.mistakes(recipe, stated)) for each in tied)
    return Diagnosis(tied[0].mistakes(recipe, stated), True, tied[0].residual.worst, [list(n) for n in names][1:])


def _closest(hypotheses: list[Hypothesis], recipe: Recipe, stated: Geometry) -> Diagnosis:
    as_stated = next(each for each in hypotheses if each.geometry == stated and not each.colour.mistakes)
    best = min(hypothesis.residual.mean for hypothesis in hypotheses)
    close = [each for each in hypotheses if each.residual.mean <= _AS_GOOD * best]
    if best > _WORTH_OFFERING * as_stated.residual.mean:
        close = [as_stated]
    return dataclasses.replace(_simplest(close, recipe, stated), confirmed=False, residual=None, alternatives=[])


def _spread(mask: np.ndarray) -> tuple[np.ndarray, ...]:
    chosen = np.flatnonzero(mask)
    if len(chosen) > _SCREENED_PIXELS:
        chosen = chosen[np.random.default_rng(0).integers(len(chosen), size=_SCREENED_PIXELS)]
    return np.unravel_index(chosen, mask.shape)


def _extremes(pixels: np.ndarray) -> np.ndarray:
    return np.stack([pixels.min(0), pixels.max(0)]) if len(pixels) else pixels


class BlindSpots:
    """The usual mistakes that would have changed none of the images seen so far by more than the tolerance."""

    def __init__(self, recipe: Recipe, stated: Geometry):
        self._recipe = recipe
        applied = colour(recipe)
        other_filter = "bilinear" if stated.filter == "antialias" else "antialias"
        self._hidden = {
            "channels-swapped": (stated, colour(recipe, swapped=True, crossed=True)),
            "antialias": (dataclasses.replace(stated, filter=other_filter), applied),
            "align-corners": (dataclasses.replace(stated, filter="align-corners"), applied),
        }
        if (recipe.mean, recipe.std) != (recipe.mean[::-1], recipe.std[::-1]):
            self._hidden["bgr-mean-std"] = (stated, colour(recipe, crossed=True))
        if recipe.resize == "letterbox":
            self._hidden["half-pixel-shift"] = (dataclasses.replace(stated, placement="resampled"), applied)
        self._padding_unseen = recipe.resize == "letterbox"

    def observe(self, renderer: Renderer, expected: Rendering) -> None:
        self._padding_unseen &= not expected.padding.any()
        for name, (geometry, applied) in list(self._hidden.items()):
            rendering = renderer.render(geometry, self._recipe.pad)
            levels = colour(self._recipe).levels(applied.values(rendering.levels))
            if (np.abs(levels - expected.levels)[rendering.content] > TOLERANCE).any():
                del self._hidden[name]

    def names(self) -> list[str]:
        return [*self._hidden, *(["raw-padding"] if self._padding_unseen else [])]
