"""What a difference in preprocessing does to a model's results."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from onnxval.comparison.gate import GATE
from onnxval.detections import choose_reader
from onnxval.errors import InputError
from onnxval.load.image_inputs import ImageInputs
from onnxval.load.images import image_axes
from onnxval.load.model import Model, Value
from onnxval.load.recipe import Recipe
from onnxval.preprocess.result import Effect
from onnxval.workers import open_provider


class Consumer:
    """The model that the preprocessing feeds."""

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        provider: str,
        stack: ExitStack,
        detections: tuple[str | None, float | None, float | None],
    ):
        self._model, self._detections = model, detections
        self.recipe = ImageInputs(model, {}, recipe).recipe
        self._session = stack.enter_context(stack.enter_context(open_provider(provider)).load(model))

    def size(self, path: Path) -> tuple[int, int] | None:
        """The height and width of the model's image input, where it fixes both."""
        name = next(iter(ImageInputs(self._model, {}, self.recipe).read(path)))
        shape = next(spec.shape for spec in self._model.inputs if spec.name == name) or ()
        channels, height, width = (shape[axis] for axis in image_axes(shape) or ())
        if channels == 1:
            raise InputError(f"{self._model.name} takes grey images, and onnxval preprocess checks three channels")
        return (height, width) if isinstance(height, int) and isinstance(width, int) else None

    def effect(self, path: Path, expected: np.ndarray, actual: np.ndarray) -> Effect:
        """Both tensors are height × width × 3."""
        from onnxval.numerics.difference import measure  # imports torch

        inputs = ImageInputs(self._model, {}, dataclasses.replace(self.recipe, size=expected.shape[:2])).read(path)
        reference_inputs = _with_image(inputs, expected)
        reference, candidate = self._session.run(reference_inputs), self._session.run(_with_image(inputs, actual))
        reader = choose_reader(self._model, reference_inputs, reference, *self._detections)
        outcome = reader.compare(reference_inputs, reference, candidate) if reader else None
        errors = {}
        for name in reference:
            if reader is None or name not in reader.outputs:
                difference = measure(name, reference[name], candidate[name])
                comparable = not (difference.mismatch or difference.nan_mismatches or difference.inf_mismatches)
                errors[name] = difference.relative_l2 if comparable else None
        changed = bool(outcome and outcome.changed) or any(error is None or error > GATE for error in errors.values())
        return Effect(str(path), changed, outcome.report if outcome else None, errors)


def _with_image(inputs: dict[str, Value], tensor: np.ndarray) -> dict[str, Value]:
    """The image is the first of the inputs."""
    name, template = next(iter(inputs.items()))
    filled = np.empty_like(template)
    values = np.rint(tensor).clip(0, 255) if template.dtype.kind in "iu" else tensor
    np.moveaxis(filled, image_axes(template.shape) or (), (-1, -3, -2))[...] = values
    return inputs | {name: filled}
