"""Opening a saved run: onnxval's own recording, Polygraphy's saved outputs, or ONNX test data sets."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from pathlib import Path

from onnxval.errors import InputError
from onnxval.load import polygraphy
from onnxval.load.data_sets import data_files, data_set_folders, read_values, write_test_data_set
from onnxval.load.fit import fit_inputs, quoted
from onnxval.load.model import Model, Value
from onnxval.load.model_hash import model_hash
from onnxval.load.recorded import RecordedSample, Recording, Values
from onnxval.load.recording_file import RecordingWriter, is_recording, read_recording

__all__ = ["RecordedSample", "Recording", "RecordingWriter", "model_hash", "open_recording", "write_test_data_set"]


def open_recording(path: str | os.PathLike[str], model: Model) -> Recording:
    """`PATH#1` or `PATH#trt` chooses one of several Polygraphy runners, by position or by the start of its name."""
    source, runner = Path(path), None
    if not source.exists() and "#" in str(source):
        file, _, runner = os.fspath(path).rpartition("#")
        source = Path(file)
    if source.is_dir() and (folders := data_set_folders(source)):
        recording = _from_data_sets(folders, model)
    elif source.is_dir() and (files := polygraphy.iteration_files(source)):
        return _from_polygraphy(source, files, runner, model)
    elif not source.is_dir() and is_recording(source):
        recording = read_recording(source, model)
        for sample in recording.samples:
            sample.outputs = partial(_complete_outputs, sample.outputs, source, model)
    elif source.suffix.lower() == ".json":
        return _from_polygraphy(source, [source], runner, model)
    else:
        raise InputError(
            f"{source} is not a recording, or is cut off: give a file from `onnxval record`, "
            "Polygraphy's saved outputs, or test_data_set_N folders"
        )
    if runner is not None:
        raise InputError(f"{source} holds one run: leave out #{runner}")
    if not recording.samples:
        raise InputError(f"the recording {source} holds no samples: record it again")
    return recording


def _from_data_sets(folders: Sequence[Path], model: Model) -> Recording:
    def inputs(folder: Path) -> Values | None:
        if not (files := data_files(folder, "input")) and model.inputs:
            return None
        return fit_inputs(model, read_values(files, model, "input"), str(folder))[0]

    def outputs(folder: Path) -> Values:
        values = read_values(data_files(folder, "output"), model, "output")
        _check_outputs(values, folder, model)
        return {spec.name: values[spec.name] for spec in model.outputs}

    for folder in folders:
        if not data_files(folder, "output"):
            raise InputError(f"{folder} holds no expected outputs (output_0.pb, ...)")
    samples = [RecordedSample(path.absolute().name, partial(inputs, path), partial(outputs, path)) for path in folders]
    return Recording("expected", {"source": "ONNX test data set"}, samples)


def _from_polygraphy(source: Path, files: Sequence[Path], choice: str | None, model: Model) -> Recording:
    dtypes = {spec.name: spec.dtype for spec in model.outputs}
    produced = {value.name for node in model.graph for value in node.outputs}

    @lru_cache(maxsize=1)
    def run(file: Path) -> tuple[str, list[polygraphy.Iteration]]:
        runners = polygraphy.saved_outputs(file)
        return runners[_choose_runner([name for name, _ in runners], choice, source)]

    def tensor(file: Path, index: int, name: str) -> Value:
        array, dtype = polygraphy.decode(run(file)[1][index], name, file), dtypes.get(name)
        # TensorRT before version 10 returns int32 for int64.
        return (
            array.astype(dtype) if dtype is not None and (array.dtype.name, dtype.name) == ("int32", "int64") else array
        )

    def outputs(file: Path, index: int) -> Values:
        return {name: tensor(file, index, name) for name in dtypes}

    samples: list[RecordedSample] = []
    for file in files:
        runner, iterations = run(file)
        for index, iteration in enumerate(iterations):
            _check_outputs(iteration, file, model)
            names = [name for name in iteration if name in produced]
            readers = {name: partial(tensor, file, index, name) for name in names if not set(names) <= set(dtypes)}
            name = f"iteration {len(samples)}"
            samples.append(RecordedSample(name, lambda: None, partial(outputs, file, index), readers))
    if not samples:
        raise InputError(f"{source} holds no iterations")
    return Recording(runner.partition("-runner")[0], {"source": "Polygraphy", "runner": runner}, samples)


def _choose_runner(names: Sequence[str], choice: str | None, source: Path) -> int:
    if choice is not None and choice.isdecimal():
        matches = [index for index in range(len(names)) if index == int(choice)]
    else:
        matches = [index for index, name in enumerate(names) if name.lower().startswith((choice or "").lower())]
    if len(matches) == 1:
        return matches[0]
    if not names:
        raise InputError(f"{source} holds no runs")
    listed = ", ".join(f"#{index} {name}" for index, name in enumerate(names))
    problem = "several runners" if matches else f"no runner #{choice}"
    raise InputError(f"{source} holds {problem}: choose one of {listed}, as in {source}#0")


def _complete_outputs(read: Callable[[], Values], source: Path, model: Model) -> Values:
    outputs = read()
    _check_outputs(outputs, source, model)
    return outputs


def _check_outputs(names: Collection[str], source: Path, model: Model) -> None:
    if missing := [spec.name for spec in model.outputs if spec.name not in names]:
        raise InputError(
            f"{source} lacks the output {quoted(missing)} of {model.name} (it holds {quoted(names)}): "
            "it is from another model, or was saved without that output"
        )
