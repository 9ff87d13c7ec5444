"""The `--preprocess` recipe: how an image becomes a model's input."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from onnxval.errors import InputError

_CHOICES = {"resize": ("stretch", "letterbox"), "channels": ("rgb", "bgr")}
_EXAMPLE = "letterbox,rgb,scale=1/255,mean=0.485,0.456,0.406,std=0.229,0.224,0.225,pad=114,size=640x640"


@dataclass(frozen=True)
class Recipe:
    """Resize, order the channels, then `(pixel * scale - mean) / std`. `mean` and `std` follow `channels`."""

    resize: Literal["stretch", "letterbox"] = "stretch"
    channels: Literal["rgb", "bgr"] = "rgb"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    # The grey level, 0 to 255, of a letterbox's borders.
    pad: int = 114
    # Height and width, for a model that leaves them open.
    size: tuple[int, int] | None = None

    def __str__(self) -> str:
        words = [self.resize, self.channels, "scale=1/255" if self.scale == 1 / 255 else f"scale={self.scale:.9g}"]
        for name, values, neutral in (("mean", self.mean, 0), ("std", self.std, 1)):
            if any(value != neutral for value in values):
                words.append(f"{name}=" + ",".join(f"{value:.9g}" for value in values))
        if self.resize == "letterbox":
            words.append(f"pad={self.pad}")
        if self.size:
            words.append(f"size={self.size[0]}x{self.size[1]}")
        return ",".join(words)


def parse_recipe(text: str) -> Recipe:
    """Read a recipe such as `letterbox,bgr,scale=1,mean=104,117,123`. What it leaves out keeps its default."""
    settings: dict[str, Any] = {}
    # A separator starts a new setting only before a letter, so the commas of `mean=1,2,3` stay.
    for item in filter(None, re.split(r"[,;:\s]+(?=[a-z]|$)", re.sub(r"\s*=\s*", "=", text.strip().lower()))):
        key, _, value = item.partition("=")
        if not value:
            key, value = next((name for name, choices in _CHOICES.items() if key in choices), key), key
        if key not in Recipe.__dataclass_fields__:
            raise InputError(f"--preprocess has no setting {key!r}: write it like {_EXAMPLE}")
        if key in settings:
            raise InputError(f"--preprocess sets {key} twice")
        try:
            settings[key] = _setting(key, value)
        except (ValueError, ArithmeticError) as error:
            raise InputError(f"--preprocess cannot use {item!r}: write it like {_EXAMPLE}") from error
    return Recipe(**settings)


def _setting(key: str, text: str) -> Any:
    if key in _CHOICES:
        return _CHOICES[key][_CHOICES[key].index(text)]
    # Two slashes separate three channels; one makes a fraction.
    separators = r"[,x×/\s]+" if text.count("/") == 2 else r"[,x×\s]+"
    words = re.split(separators, text.strip("[]() "))
    if key == "size":
        height, width = map(int, words * 2 if len(words) == 1 else words)
        if min(height, width) < 1:
            raise ValueError(text)
        return height, width
    if key == "pad":
        return range(256).index(int(text))
    numbers = tuple(float(Fraction(word)) for word in words)
    if key == "scale":
        (scale,) = numbers
        if not 0 < scale <= 1:
            raise InputError("--preprocess multiplies pixels of 0 to 255 by scale: write scale=1/255 or scale=1")
        return scale
    if len(numbers) not in (1, 3) or (key == "std" and 0 in numbers):
        raise ValueError(text)
    return numbers * (3 // len(numbers))
