"""The samples of a comparison with their labels, checked against each other before any work is done."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxval.errors import InputError
from onnxval.load.images import upright_size
from onnxval.load.labels import Labels, read_labels
from onnxval.load.samples import Entry, Inputs, Sample, SampleSource, Unreadable, open_samples
from onnxval.pipeline.files_read import code_files, model_files, runtime_files
from onnxval.pipeline.request import Request
from onnxval.pipeline.sides import Models
from onnxval.workers.runner import Runner


@dataclass(frozen=True)
class DataSet:
    """`first` is the first sample that can be read. `entries` still has it, at `first_index`, and all others."""

    source: SampleSource
    entries: Iterator[tuple[int, Entry]]
    first: Sample
    first_index: int
    labels: Labels | None
    notes: list[str]

    @classmethod
    def open(cls, request: Request, models: Models, runners: list[Runner]) -> DataSet:
        source, is_random = _open_inputs(request, models, runners)
        labels = None if request.labels is None else read_labels(request.labels)
        notes = [f"inputs: {source.description}"] * is_random + ([] if labels is None else _fitted(labels, source))
        entries = enumerate(source.entries())
        seen, first = _up_to_first_readable(entries)
        return cls(source, itertools.chain(seen, entries), first, len(seen) - 1, labels, notes)


def files_read(request: Request, models: Models, runners: list[Runner], data: DataSet) -> Iterator[Path]:
    yield from model_files(models.original)
    yield from model_files(models.twin) if models.twin is not models.original else ()
    yield from data.source.files
    yield from data.labels.files if data.labels else ()
    yield from code_files(request.data_loader_script)
    yield from code_files(request.source_file)
    yield from code_files(request.detections) if request.runs_user_code else ()
    for runner in runners:
        yield from runtime_files(runner.provider.runtime)


def _up_to_first_readable(entries: Iterator[tuple[int, Entry]]) -> tuple[list[tuple[int, Entry]], Sample]:
    seen, errors = [], []
    for index, entry in entries:
        seen.append((index, entry))
        try:
            return seen, entry.read()
        except Unreadable as error:
            errors.append(str(error))
    raise InputError(errors[0] + f"; nor can any of the other {len(errors) - 1:,} samples be read" * (len(errors) > 1))


def _fitted(labels: Labels, source: SampleSource) -> list[str]:
    """Returns notes. Only an image file tells its size without being read in full."""
    if source.is_stream or not source.files:
        raise InputError("--labels go by file name: give --inputs a folder of images")
    names = [entry.name for entry in source.entries()]
    notes = labels.check_names(names)
    for file in source.files[: len(names)] if source.recipe else ():
        size = None
        with contextlib.suppress(InputError):  # The run names the images that it cannot read.
            size = upright_size(file)
        if size is not None:
            labels.of(file.name, size)
    return notes


def _open_inputs(request: Request, models: Models, runners: list[Runner]) -> tuple[SampleSource, bool]:
    """The samples, and whether they are random."""
    inputs = request.inputs
    if inputs is None and request.data_loader_script is None:
        inputs = _recorded_inputs(models, runners)
    source = open_samples(
        models.original,
        inputs,
        loader_script=request.data_loader_script,
        iterations=request.iterations,
        seed=request.seed,
        input_shapes=request.input_shapes,
        val_range=request.val_range,
        preprocess=request.preprocess,
    )
    return source, inputs is None and request.data_loader_script is None and bool(models.original.inputs)


def _recorded_inputs(models: Models, runners: list[Runner]) -> Inputs:
    """A recording brings its own inputs. Random ones could never be those that it was made with."""
    sides = [(each.provider.runtime, models.twin if index else models.original) for index, each in enumerate(runners)]
    recorded = [(runtime, model) for runtime, model in sides if not runtime.can_rerun]
    for runtime, model in recorded:
        if path := runtime.saved_inputs(model):
            return path
    if recorded and models.original.inputs:
        raise InputError(f"{recorded[0][0]} holds no inputs: give those that it was made with, through --inputs")
    return None
