"""How a pipeline turns levels into values: the recipe's way, and the ways that pipelines depart from it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxval.load.recipe import Recipe
from onnxval.preprocess.result import TOLERANCE, Mistake

_USUAL_PAD = 114
# A line through levels that spread less than this says nothing of the normalisation.
_LEAST_SPREAD = 4 * TOLERANCE


@dataclass(frozen=True, eq=False)
class Colour:
    """Output channel c is `gain[c] * level + offset[c]` of the image's channel c, or of 2 − c if `bgr`."""

    bgr: bool
    gain: np.ndarray
    offset: np.ndarray
    mistakes: tuple[Mistake, ...] = ()
    fitted: bool = False

    def values(self, levels: np.ndarray) -> np.ndarray:
        return (levels[..., ::-1] if self.bgr else levels) * self.gain + self.offset

    def levels(self, values: np.ndarray) -> np.ndarray:
        ordered = (values - self.offset) / self.gain
        return ordered[..., ::-1] if self.bgr else ordered


def colour(
    recipe: Recipe, swapped: bool = False, crossed: bool = False, scale: float | None = None, bare: bool = False
) -> Colour:
    """The recipe; or with its planes in the other order, with red's and blue's statistics exchanged, and so on."""
    mistakes = []
    stated, other = ("RGB", "BGR") if recipe.channels == "rgb" else ("BGR", "RGB")
    if swapped:
        mistakes.append(_swapped(recipe))
    if crossed:
        data, statistics = (other, stated) if swapped else ("BGR", "RGB")
        cure = f"convert to {stated} before normalising" if swapped else "order mean and std like the data"
        mistakes.append(Mistake("bgr-mean-std", f"{data} data is normalised with {statistics} mean and std", cure))
    if scale is not None:
        mistakes.append(
            Mistake("missing-255", "the ÷255 is missing", "divide by 255 before subtracting the mean")
            if scale > recipe.scale
            else Mistake("extra-255", "there is one ÷255 too many", "remove a division by 255")
        )
    if bare:
        mistakes.append(Mistake("not-normalised", "mean and std are not applied", "subtract mean, then divide by std"))
    order = -1 if swapped != crossed else 1
    mean, std = np.array([[0] * 3, [1] * 3] if bare else [recipe.mean, recipe.std], np.float32)[:, ::order]
    return Colour((recipe.channels == "bgr") != swapped, (scale or recipe.scale) / std, -mean / std, tuple(mistakes))


def colours(recipe: Recipe) -> Iterator[Colour]:
    scales = (None, recipe.scale / 255, *([recipe.scale * 255] if recipe.scale < 1 else []))
    for swapped, scale in itertools.product((False, True), scales):
        for crossed, bare in ((False, False), (True, False), (False, True)):
            yield colour(recipe, swapped, crossed, scale, bare)


def fitted_colours(recipe: Recipe, levels: np.ndarray, values: np.ndarray) -> Iterator[Colour]:
    """For each channel order, the mean and std that best turn these pixels' levels into their values."""
    if not len(levels) or levels.std(0).min() < _LEAST_SPREAD:
        return
    for swapped in (False, True):
        bgr = (recipe.channels == "bgr") != swapped
        ordered = levels[:, :: -1 if bgr else 1].astype(float)
        gain = ((ordered - ordered.mean(0)) * values).mean(0) / ordered.var(0)
        offset = (values - gain * ordered).mean(0)
        if (gain > 0).all():
            std = recipe.scale / gain
            found = f"about mean={_listed(-offset * std)} and std={_listed(std)} are applied"
            mistake = Mistake("other-mean-std", found, "use the recipe's scale, mean and std")
            yield Colour(bgr, gain, offset, (_swapped(recipe), mistake) if swapped else (mistake,), fitted=True)


def padding_mistakes(recipe: Recipe, applied: Colour, extremes: np.ndarray) -> list[Mistake]:
    """What is wrong with padding whose lowest and highest values, per channel, are the rows of `extremes`."""
    levels = applied.levels(extremes)
    if np.abs(levels - recipe.pad).max() <= TOLERANCE:
        return []
    cure = f"pad with level {recipe.pad} before normalising"
    if np.ptp(levels, axis=0).max() > 2 * TOLERANCE:
        return [Mistake("pad-level", "the padding is not one colour", cure)]
    written = {f"raw {level}": level for level in (recipe.pad, _USUAL_PAD, 0)} | {f"{recipe.pad}/255": recipe.pad / 255}
    # Without a mean, black before normalising is 0 after it: that is a wrong level, not a wrong order of steps.
    is_grey_level = np.ptp(levels) <= TOLERANCE and -TOLERANCE <= levels.mean() <= 255 + TOLERANCE
    for text, value in written.items():
        if np.allclose(extremes, value, rtol=1e-3, atol=1e-6) and (applied.offset.any() or not is_grey_level):
            return [Mistake("raw-padding", f"the padding is written as {text} after normalising", cure)]
    found = _listed(levels.mean(0)[: 1 if is_grey_level else 3].round())
    return [Mistake("pad-level", f"the padding has level {found}, not {recipe.pad}", cure)]


def _swapped(recipe: Recipe) -> Mistake:
    stated = recipe.channels.upper()
    description = f"the channels are swapped: the planes are {stated[::-1]}, not {stated}"
    return Mistake("channels-swapped", description, f"convert to {stated}")


def _listed(numbers: np.ndarray) -> str:
    return ",".join(f"{round(float(number), 3) + 0.0:g}" for number in numbers)
