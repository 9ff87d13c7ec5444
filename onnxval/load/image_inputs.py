"""Feeding image files to a model: which input takes them, in what layout and at what size."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnxval.errors import InputError
from onnxval.load.fit import Shape, family, quoted, shape_text
from onnxval.load.images import Placement, apply_recipe, image_axes, read_image
from onnxval.load.limits import check_size
from onnxval.load.model import Model, TensorSpec, Value
from onnxval.load.random_inputs import companion
from onnxval.load.recipe import Recipe
from onnxval.load.shapes import complete_shapes

USUAL_STRIDE = 32
LONGEST_SIDE = 1280
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class ImageInputs:
    def __init__(self, model: Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe | None):
        self._model, self._shapes = model, shapes
        spec, self._axes = _image_input(model, shapes)
        self._name, self._stride = spec.name, _stride(model)
        self._dtype = spec.dtype or np.dtype(np.float32)
        self._shape: Shape = shapes.get(spec.name) or spec.shape or ()
        self.recipe = self._suited(recipe or Recipe())
        self.notes = [] if recipe else [f"images were prepared as {self.recipe}: change that with --preprocess"]
        if not self.recipe.size and not all(isinstance(self._shape[axis], int) for axis in self._axes[1:]):
            self.notes.append(
                f"the model leaves the image size open: each keeps its own, at most {LONGEST_SIDE} a side and "
                f"rounded to a multiple of {self._stride}; fix it with --preprocess size=HxW"
            )
        if others := [other.name for other in model.inputs if other.name != spec.name]:
            self.notes.append(f"filled {quoted(others)} to suit the image")

    def read(self, path: Path) -> dict[str, Value]:
        return self.prepare(read_image(path))[0]

    def prepare(self, image: NDArray[np.uint8]) -> tuple[dict[str, Value], Placement]:
        height, width = self._size(image.shape[0], image.shape[1])
        channel_axis, height_axis, width_axis = self._axes
        chosen = {channel_axis: 3, height_axis: height, width_axis: width}
        shape = tuple(dim if isinstance(dim, int) else chosen.get(axis, 1) for axis, dim in enumerate(self._shape))
        check_size(f"the input {self._name} {shape_text(shape)}", math.prod(shape) * np.float32().itemsize)
        planes = apply_recipe(image, self.recipe, height, width)
        if shape[channel_axis] == 1:
            planes = np.tensordot(_LUMA[:: -1 if self.recipe.channels == "bgr" else 1], planes, 1)[None]
        array = np.empty(shape, self._dtype)
        # A fixed batch is filled with copies.
        np.moveaxis(array, self._axes, (-3, -2, -1))[...] = np.rint(planes) if family(self._dtype) == "int" else planes
        arrays = {self._name: array, **self._companions(shape, (height, width))}
        return arrays, Placement.of(image, self.recipe, height, width)

    def _suited(self, recipe: Recipe) -> Recipe:
        sides = [self._shape[axis] for axis in self._axes[1:]]
        for side, wanted in zip(sides, recipe.size or (), strict=False):
            if isinstance(side, int) and side != wanted:
                raise InputError(f"the size in --preprocess does not fit {self._name!r} {shape_text(self._shape)}")
        if family(self._dtype) == "float":
            return recipe
        if recipe.scale not in (1, Recipe.scale) or any(recipe.mean) or set(recipe.std) != {1}:
            raise InputError(f"{self._name!r} takes whole pixels ({self._dtype.name}): leave out scale, mean and std")
        return dataclasses.replace(recipe, scale=1.0)

    def _size(self, rows: int, columns: int) -> tuple[int, int]:
        if self.recipe.size:
            return self.recipe.size
        height, width = (self._shape[axis] for axis in self._axes[1:])
        ratio = min(1, LONGEST_SIDE / max(rows, columns))
        if isinstance(height, int):
            ratio = height / rows
        elif isinstance(width, int):
            ratio = width / columns
        rows, columns = (max(1, round(side * ratio / self._stride)) * self._stride for side in (rows, columns))
        return height if isinstance(height, int) else rows, width if isinstance(width, int) else columns

    def _companions(self, image_shape: tuple[int, ...], size: tuple[int, int]) -> dict[str, Value]:
        shapes = complete_shapes(self._model, {**self._shapes, self._name: image_shape})
        arrays = {}
        for spec in self._model.inputs:
            if spec.name == self._name:
                continue
            shape = shapes[spec.name]
            if spec.name not in self._shapes and spec.shape and len(shape) >= 3:
                sides = zip(spec.shape[-2:], size, strict=True)
                shape = (*shape[:-2], *(dim if isinstance(dim, int) else side for dim, side in sides))
            arrays[spec.name] = companion(spec.name, spec.dtype, shape, size) if spec.dtype is not None else None
            if arrays[spec.name] is None:
                raise InputError(
                    f"an image fills {self._name!r}, but the model also takes {spec.name!r}: "
                    "give all inputs in .npz files, or with --data-loader-script"
                )
        return arrays


def _stride(model: Model) -> int:
    """What the sides of an image must be a multiple of. Ultralytics' exporter states it."""
    stated = model.onnx.metadata_props.get("stride", "")
    return int(stated) if stated.isdecimal() and 0 < int(stated) <= LONGEST_SIDE else USUAL_STRIDE


def _image_input(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> tuple[TensorSpec, tuple[int, int, int]]:
    for spec in sorted(model.inputs, key=lambda spec: "mask" in spec.name.lower()):
        axes = image_axes(shapes.get(spec.name, spec.shape))
        if axes and spec.dtype is not None and (family(spec.dtype) == "float" or spec.dtype.name in ("uint8", "int32")):
            return spec, axes
    declared = ", ".join(f"{spec.name} {spec.dtype} {shape_text(spec.shape)}" for spec in model.inputs)
    raise InputError(
        f"no input of the model looks like an image ({declared}): give its shape with --input-shapes, or use .npz files"
    )
