"""The preprocessing under test, a Python function or an ONNX graph, as a call from a picture to its tensor."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from PIL import Image

from onnxval.errors import InputError
from onnxval.load.fit import shape_text
from onnxval.load.images import image_axes
from onnxval.load.model import load_model
from onnxval.load.user_code import describe_failure, load_function
from onnxval.preprocess.pictures import Picture
from onnxval.providers import open_provider

SubjectSource: TypeAlias = "str | os.PathLike[str] | Callable[..., Any]"
Takes = Literal["rgb", "bgr", "pil", "path"]


@dataclass
class Subject:
    name: str
    _call: Callable[[Picture], Any]
    # The only image size that it takes, if there is one.
    source_size: tuple[int, int] | None = None

    def run(self, picture: Picture) -> np.ndarray:
        """The output as float32 height × width × 3."""
        result = self._call(picture)
        # Letterbox functions also return the ratio and the padding; image processors return a mapping.
        if isinstance(result, Mapping):
            result = next(iter(result.values()), None)
        if isinstance(result, tuple | list) and result:
            result = result[0]
        if hasattr(result, "detach"):
            result = result.detach().float().cpu().numpy()
        array = np.asarray(result) if isinstance(result, np.ndarray | Image.Image) else None
        if array is None or array.dtype.kind not in "iuf":
            found = type(result).__name__ if array is None else f"an array of {array.dtype}"
            raise InputError(f"{self.name} returned {found}: return a NumPy array or a torch tensor of numbers")
        planes = array[0] if array.ndim == 4 and len(array) == 1 else array
        axes = image_axes(planes.shape) if planes.ndim == 3 and planes.size else None
        if axes is None:
            raise InputError(
                f"{self.name} returned the shape {shape_text(array.shape)}: "
                "return [3,H,W] or [H,W,3], with or without a batch axis of 1"
            )
        return np.moveaxis(planes, axes[0], -1).astype(np.float32, order="C")


def open_subject(source: SubjectSource, takes: Takes, provider: str, stack: ExitStack) -> Subject:
    if takes not in get_args(Takes):
        raise InputError(f"takes is {takes!r}: choose from {', '.join(get_args(Takes))}")
    if callable(source):
        return _function(getattr(source, "__name__", repr(source)), source, takes)
    name = os.fspath(source)
    if name.lower().endswith(".onnx"):
        return _graph(name, takes, provider, stack)
    return _function(name, load_function(name, default="preprocess"), takes)


def _function(name: str, function: Callable[..., Any], takes: Takes) -> Subject:
    def call(argument: Any, picture: Picture) -> Any:
        try:
            return function(argument)
        except (Exception, SystemExit) as error:
            file = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", name)
            raise InputError(
                f"{name} failed on {picture.name}, given as --takes {takes}: {describe_failure(error, file)}"
            ) from error

    def hand_over(picture: Picture) -> Any:
        if takes != "path":
            return call(Image.fromarray(picture.pixels) if takes == "pil" else _ordered(picture, takes), picture)
        if picture.path is not None:
            return call(str(picture.path), picture)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "probe.png")
            Image.fromarray(picture.pixels).save(path, compress_level=0)
            return call(str(path), picture)

    return Subject(name, hand_over)


def _graph(name: str, takes: Takes, provider: str, stack: ExitStack) -> Subject:
    if takes not in ("rgb", "bgr"):
        raise InputError(f"an ONNX graph cannot take a {takes}: use --takes rgb or --takes bgr")
    model = load_model(name)
    spec = model.inputs[0] if len(model.inputs) == 1 else None
    shape = (spec.shape if spec else None) or ()
    axes = image_axes(shape)
    if spec is None or axes is None or shape[axes[0]] == 1 or spec.dtype is None:
        declared = ", ".join(f"{each.name} {shape_text(each.shape)}" for each in model.inputs) or "nothing"
        raise InputError(f"{name} must take one colour image, such as uint8 [1,H,W,3], but it takes {declared}")
    session = stack.enter_context(stack.enter_context(open_provider(provider)).load(model))
    height, width = (shape[axis] for axis in axes[1:])

    def call(picture: Picture) -> Any:
        sides = picture.pixels.shape[:2]
        if any(isinstance(fixed, int) and fixed != side for fixed, side in zip((height, width), sides, strict=True)):
            raise InputError(
                f"{name} takes {shape_text(shape)}, but {picture.name} is {sides[0]}×{sides[1]}: "
                "give images of that size, or none"
            )
        pixels = _ordered(picture, takes).reshape(*[1] * (len(shape) - 3), *sides, 3)
        return session.run({spec.name: np.moveaxis(pixels, -1, axes[0]).astype(spec.dtype, order="C")})

    return Subject(name, call, (height, width) if isinstance(height, int) and isinstance(width, int) else None)


def _ordered(picture: Picture, takes: Takes) -> np.ndarray:
    """A copy, since pipelines convert in place."""
    return picture.pixels[..., :: -1 if takes == "bgr" else 1].copy()
