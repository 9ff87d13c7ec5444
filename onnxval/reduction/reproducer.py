"""The files of a reproducer."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from onnxval.load.data_sets import write_test_data_set
from onnxval.load.folders import with_neighbours
from onnxval.load.model import Value
from onnxval.load.partial import input_for
from onnxval.reduction.folder import writing
from onnxval.reduction.piece import Piece
from onnxval.reduction.result import Reduction
from onnxval.reduction.script import Reproduction, Script


def write_reproducer(reduction: Reduction, reproduction: Reproduction, script: Script) -> None:
    specimen = reproduction.specimen
    manifest = {key: value for key, value in dataclasses.asdict(reduction).items() if key != "folder"}
    with writing(reduction.folder, manifest) as folder:
        _save(specimen.reference, reproduction.expected, folder / "model.onnx")
        if specimen.original is not None:
            _save(specimen.piece, reproduction.actual, folder / "twin.onnx")
        write_test_data_set(folder / "test_data_set_0", specimen.reference.fed, reproduction.expected)
        np.savez(folder / "arrays.npz", allow_pickle=False, **script.arrays)
        (folder / "reproduce.py").write_text(script.text, encoding="utf-8")
        if reproduction.kernel_file is not None:
            for file in with_neighbours(reproduction.kernel_file):
                copy = folder / "kernels" / file.relative_to(reproduction.kernel_file.parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)


def _save(piece: Piece, outputs: Mapping[str, Value], path: Path) -> None:
    """ONNX's checker wants a type and a rank for each output, which inference does not always find."""
    model = piece.model
    for info in model.graph.output:
        if not info.type.tensor_type.HasField("shape") and info.name in outputs:
            info.CopyFrom(input_for(info.name, outputs[info.name], info))
    onnx.save(model, path)
