"""What a Ray worker does: load the sides once, and then turn each sample into its summaries."""

from __future__ import annotations

import contextlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxval.audit.findings import Scope
from onnxval.comparison.summary import Summary
from onnxval.load.model import Model, load_model, save_model
from onnxval.load.samples import Sample
from onnxval.load.values import WEIGHTS_LOCK
from onnxval.pipeline.cases import Case
from onnxval.pipeline.request import Request
from onnxval.pipeline.running import OpenSides
from onnxval.pipeline.sides import Models
from onnxval.runtimes import Arrays, Runtime
from onnxval.workers.runner import open_runners

# A saved model's files by name. As arrays, the workers of a node share one copy in the object store.
Files = dict[str, NDArray[np.uint8]]
_MODEL = "model.onnx"


@dataclass(frozen=True)
class Job:
    """`infos` and the first sample's `inputs` and `outputs` are as on the machine that runs the command."""

    request: Request
    runtimes: list[Runtime]
    infos: list[dict[str, str]]
    models: list[Files]
    scope: Scope
    inputs: Arrays
    outputs: Arrays
    audits: bool
    folder: str


class WorkerKilled(Exception):
    """A provider's process was killed, which Ray does not see. The `summaries` stand once its retries are spent."""

    def __init__(self, summaries: dict[int, Summary]):
        super().__init__(summaries)
        self.summaries = summaries


def packed(model: Model) -> Files:
    with tempfile.TemporaryDirectory(prefix="onnxval-") as folder, WEIGHTS_LOCK:
        save_model(model.onnx, Path(folder, _MODEL))
        return {file.name: np.fromfile(file, np.uint8) for file in Path(folder).iterdir()}


def _unpacked(files: Files) -> Model:
    with tempfile.TemporaryDirectory(prefix="onnxval-") as folder:
        for name, content in files.items():
            content.tofile(Path(folder, name))
        return Model(ir.external_data.load_to_model(load_model(Path(folder, _MODEL)).onnx))


class _Loaded(contextlib.ExitStack):
    """The sides that this worker holds. `key` says for which job and GPU."""

    key: object = None

    def load(self, key: object, job: Job) -> None:
        self.unload()
        # A user's kernels or detection function may have been named by a relative path.
        with contextlib.suppress(OSError):
            os.chdir(job.folder)
        models = [_unpacked(files) for files in job.models]
        runners = self.enter_context(open_runners(job.runtimes, job.request.timeout))
        for loading in [each.submit(each.load, models[-1 if at else 0]) for at, each in enumerate(runners)]:
            loading.result()
        self.sides = OpenSides(job.request, Models(models[0], models[-1]), runners, job.scope)
        self.sides.choose_reader(job.inputs, job.outputs)
        self.notes = [
            f"{each.label} ran on a node with {', '.join(f'{name} {value}' for name, value in each.info.items())}"
            for each, info in zip(runners, job.infos, strict=True)
            if each.info and each.info != info
        ]
        self.key, self.audits = key, job.audits

    def unload(self) -> None:
        self.key = None
        self.close()


_loaded = _Loaded()


def run_sample(name: str, job: list[Any], index: int, sample: Sample, positions: list[int]) -> dict[int, Summary]:
    """The summaries of the candidates at these positions among the runtimes."""
    import ray

    if _loaded.key != (key := (name, os.environ.get("CUDA_VISIBLE_DEVICES"))):
        _loaded.load(key, ray.get(job[0]))
    sides = _loaded.sides
    sample.notes += _loaded.notes
    # Ray's arrays are read-only views of its store.
    sample.arrays = {
        name: each.copy() if isinstance(each, np.ndarray) else each for name, each in sample.arrays.items()
    }
    started = sides.start(index, sample, [sides.runners[position] for position in positions], _loaded.audits)
    found = {position: sides.finish(started, sides.runners[position]) for position in positions}
    summaries = {position: each.summary if isinstance(each, Case) else each for position, each in found.items()}
    if failures := [failure for each in summaries.values() for failure in each.failures.values()]:
        _loaded.unload()
        if any(failure.kind == "memory" for failure in failures) and not any(
            each.faults for each in summaries.values()
        ):
            raise WorkerKilled(summaries)
    return summaries
