"""The models that a search runs. They share two files of weights, since writing those anew would take half its time."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from onnxval.load.model import Model, load_model
from onnxval.pairing.conversion import Conversion
from onnxval.pairing.splice import keeping

_LARGEST_EMBEDDED = 1024


class TrialModels:
    """Only the latest model's file is kept."""

    def __init__(self, conversion: Conversion, folder: Path):
        self._conversion, self._folder = conversion, folder
        self._stored: Conversion | None = None

    def keeping(self, names: Collection[str]) -> Model:
        if not names:
            return self._conversion.twin
        if self._stored is None:
            reference, twin = self._conversion.reference, self._conversion.twin
            self._stored = Conversion(self._store(reference, "float32"), self._store(twin, "twin"))
        model, path = keeping(self._stored, names).onnx, self._folder / "trial.onnx"
        ir.save(model, path)
        return Model(model, path, data_folder=self._folder)

    def _store(self, model: Model, name: str) -> Model:
        path = self._folder / f"stored_{name}.onnx"
        ir.save(model.onnx, path, external_data=f"{path.name}.data", size_threshold_bytes=_LARGEST_EMBEDDED)
        return load_model(path)
