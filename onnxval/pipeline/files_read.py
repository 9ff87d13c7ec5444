"""The files that a run reads. No output may replace one, and a checkpoint is void once one has changed."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from onnxval.load import polygraphy
from onnxval.load.data_sets import data_files, data_set_folders
from onnxval.load.folders import file_of, with_neighbours
from onnxval.load.model import Model, stored_tensors
from onnxval.pipeline.request import File
from onnxval.runtimes import Runtime


def model_files(model: Model) -> Iterator[Path]:
    external = (Path(each.path) for each in stored_tensors(model.onnx) if isinstance(each, ir.ExternalTensor))
    yield from filter(None, [model.path, *dict.fromkeys(external)])


def code_files(spec: File) -> Iterator[Path]:
    """Of `FILE.py` or `FILE.py:FUNCTION`."""
    if spec is not None and file_of(spec).is_file():
        yield from with_neighbours(file_of(spec))


def runtime_files(runtime: Runtime) -> Iterator[Path]:
    yield from code_files(runtime.kernel_file)
    yield from map(Path, runtime.libraries)
    if runtime.can_rerun or "path" not in runtime.options:
        return
    recording = file_of(runtime.options["path"], "#")
    if not recording.is_dir():
        yield recording
        return
    yield from polygraphy.iteration_files(recording)
    for folder in data_set_folders(recording):
        yield from (*data_files(folder, "input").values(), *data_files(folder, "output").values())
