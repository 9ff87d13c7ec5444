"""The samples that a model is run on, from wherever the user keeps them. They are read one at a time."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from onnxval.errors import InputError
from onnxval.load import polygraphy
from onnxval.load.data_sets import data_files, data_set_folders, read_values
from onnxval.load.fit import fit_inputs, quoted, shape_text
from onnxval.load.folders import entries, file_of, files_in, require_path
from onnxval.load.image_inputs import ImageInputs
from onnxval.load.images import IMAGE_SUFFIXES, Placement, read_image
from onnxval.load.model import Model, Value
from onnxval.load.named_options import NamedOption, parse_ranges, parse_shapes
from onnxval.load.numpy_files import ARRAY_SUFFIXES, read_arrays
from onnxval.load.random_inputs import RandomInputs
from onnxval.load.recipe import Recipe, parse_recipe
from onnxval.load.recorded import RecordedSample
from onnxval.load.recording_file import is_recording, read_recording
from onnxval.load.shapes import checked_shapes
from onnxval.load.user_code import describe_failure, load_function

Inputs: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]] | None
_Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
_OTHER_IMAGES = ".heic", ".heif", ".jxl", ".jp2", ".exr", ".dng", ".dcm"


class Unreadable(InputError):
    """One sample's file cannot be read. The others may still be."""


@dataclass
class Sample:
    name: str
    arrays: dict[str, Value]
    notes: list[str] = field(default_factory=list)
    # Set for a sample that was made from an image file.
    placement: Placement | None = None


@dataclass(frozen=True)
class Entry:
    """A sample that has not been read yet. `read` may be called again."""

    name: str
    read: Callable[[], Sample]


@dataclass
class _Origin:
    """Its entries give the values as they were found."""

    description: str
    count: int | None
    entries: Callable[[], Iterable[Entry]]
    files: list[Path] = field(default_factory=list)
    is_stream: bool = False
    notes: list[str] = field(default_factory=list)
    recipe: Recipe | None = None


class SampleSource:
    """Each iteration reads the samples afresh, except those of an iterator, which can be read once.

    `count` is None where only reading tells. `recipe` is the one applied to images, for `images.picture`. `files` are
    those that hold the samples. An entry of a source that `is_stream` holds its values in memory.
    """

    def __init__(self, model: Model, origin: _Origin, shapes: _Shapes, limit: int | None):
        self._model, self._origin, self._shapes, self._limit = model, origin, shapes, limit
        self.description, self.recipe = origin.description, origin.recipe
        self.files, self.is_stream = origin.files, origin.is_stream
        self.count = origin.count if origin.count is None or limit is None else min(origin.count, limit)

    def __iter__(self) -> Iterator[Sample]:
        return (entry.read() for entry in self.entries())

    def entries(self) -> Iterator[Entry]:
        entry = None
        for entry in itertools.islice(self._origin.entries(), self._limit):
            yield Entry(entry.name, partial(self._fitted, entry))
        if entry is None:
            raise InputError(f"there are no samples in {self.description}")

    def _fitted(self, entry: Entry) -> Sample:
        given = entry.read()
        arrays, notes = fit_inputs(self._model, given.arrays, entry.name)
        for key, shape in self._shapes.items():
            if (found := getattr(arrays[key], "shape", shape)) != shape:
                raise InputError(
                    f"{entry.name}: the input {key!r} has the shape {shape_text(found)}, "
                    f"but --input-shapes says {shape_text(shape)}"
                )
        return dataclasses.replace(given, arrays=arrays, notes=self._origin.notes + given.notes + notes)


def open_samples(
    model: Model,
    inputs: Inputs = None,
    *,
    loader_script: str | os.PathLike[str] | None = None,
    iterations: int | None = None,
    seed: int = 0,
    input_shapes: NamedOption = None,
    val_range: NamedOption | tuple[float, float] = None,
    preprocess: str | Recipe | None = None,
) -> SampleSource:
    """With neither `inputs` nor `loader_script`, draw `iterations` random samples; otherwise read at most so many."""
    shapes = checked_shapes(model, parse_shapes(input_shapes))
    ranges = parse_ranges(val_range)
    recipe = parse_recipe(preprocess) if isinstance(preprocess, str) else preprocess
    if iterations is not None and iterations < 1:
        raise InputError("--iterations must be at least 1")
    if inputs is not None and loader_script is not None:
        raise InputError("give either --inputs or --data-loader-script, not both")
    if ranges and (inputs is not None or loader_script is not None):
        raise InputError("--val-range is for random inputs: leave it out when giving your own")
    if loader_script is not None:
        origin = _from_script(loader_script)
    elif inputs is None:
        origin = _from_random(RandomInputs(model, shapes, ranges, seed), seed, iterations or 1)
    elif isinstance(inputs, str | os.PathLike):
        origin = _from_path(model, Path(inputs), shapes, recipe)
    else:
        origin = _from_memory(inputs)
    if recipe is not None and origin.recipe is None:
        raise InputError("--preprocess is for images: give --inputs an image or a folder of them")
    return SampleSource(model, origin, shapes, iterations)


def _entry(name: str, read: Callable[[], Mapping[str, Any]]) -> Entry:
    return Entry(name, lambda: Sample(name, dict(read())))


def _from_random(random: RandomInputs, seed: int, count: int) -> _Origin:
    return _Origin(
        f"random values (seed {seed}) for {random.description or 'no inputs'}",
        count,
        lambda: (_entry(f"random {index}", partial(random.draw, index)) for index in range(count)),
    )


def _from_memory(inputs: Any) -> _Origin:
    feeds = [inputs] if isinstance(inputs, Mapping) or hasattr(inputs, "shape") else inputs
    if not isinstance(feeds, Iterable):
        raise InputError(f"inputs must be a path, a mapping of names to arrays or several, not {type(inputs).__name__}")
    count, is_stream = len(feeds) if isinstance(feeds, Sized) else None, not isinstance(feeds, list | tuple)
    return _Origin("the given arrays", count, lambda: _numbered(feeds, is_stream), is_stream=is_stream)


def _numbered(feeds: Iterable[Any], is_stream: bool) -> Iterator[Entry]:
    for index, feed in enumerate(feeds):
        if not isinstance(feed, Mapping) and not hasattr(feed, "shape"):
            raise InputError(f"sample {index} is a {type(feed).__name__}, not a mapping of input names to arrays")
        values = feed if isinstance(feed, Mapping) else {"arr_0": feed}
        # A generator may fill the same buffer again while an earlier sample is still in use.
        yield _entry(f"sample {index}", _copied(values).copy if is_stream else partial(_copied, values))


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _own_copy(value) for name, value in values.items()}


def _own_copy(value: Any) -> Any:
    return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)


def _from_script(script: str | os.PathLike[str]) -> _Origin:
    load_data = load_function(script, default="load_data")

    def feeds() -> Iterator[Any]:
        try:
            loaded = load_data()
            yield from [loaded] if isinstance(loaded, Mapping) else loaded
        except (Exception, SystemExit) as error:
            raise InputError(f"the data loader failed: {describe_failure(error, file_of(script))}") from error

    return _Origin(os.fspath(script), None, lambda: _numbered(feeds(), is_stream=True), is_stream=True)


def _from_path(model: Model, path: Path, shapes: _Shapes, recipe: Recipe | None) -> _Origin:
    require_path(path)
    if path.is_dir():
        return _from_folder(model, path, shapes, recipe)
    suffix = path.suffix.lower()
    if is_recording(path):
        samples = read_recording(path).samples
        return _Origin(
            str(path),
            len(samples),
            lambda: (_entry(each.name, partial(_saved_inputs, each)) for each in samples),
            [path],
        )
    if suffix in ARRAY_SUFFIXES:
        return _from_files(path, [path], read_arrays)
    if suffix in IMAGE_SUFFIXES:
        return _from_images(path, [path], ImageInputs(model, shapes, recipe))
    if suffix == ".pb":
        return _from_files(path, [path], lambda file: read_values({0: file}, model, "input"))
    if suffix == ".json":
        return _Origin(str(path), None, lambda: _polygraphy_samples([path]), [path], is_stream=True)
    if suffix == ".py":
        raise InputError(f"{path} is a script: give it as --data-loader-script")
    raise InputError(
        f"cannot take inputs from {path}: give .npz, .npy, an image, Polygraphy's .json, a recording or a folder"
    )


def _from_folder(model: Model, folder: Path, shapes: _Shapes, recipe: Recipe | None) -> _Origin:
    if data_sets := data_set_folders(folder):
        origin = _from_files(folder, data_sets, lambda path: read_values(data_files(path, "input"), model, "input"))
        return dataclasses.replace(
            origin, files=[file for each in data_sets for file in data_files(each, "input").values()]
        )
    arrays, images = files_in(folder, ARRAY_SUFFIXES), files_in(folder, IMAGE_SUFFIXES)
    by_input = {path.stem: path for path in arrays if path.suffix.lower() == ".npy"}
    if len(model.inputs) > 1 and all(spec.name in by_input for spec in model.inputs):
        origin = _from_files(folder, [folder], lambda _: _one_file_each(model, by_input))
        return dataclasses.replace(origin, files=[by_input[spec.name] for spec in model.inputs])
    if images and (recipe is not None or len(images) > len(arrays)):
        origin, ignored = _from_images(folder, images, ImageInputs(model, shapes, recipe)), arrays
    elif arrays:
        origin, ignored = _from_files(folder, arrays, read_arrays), images
    elif files := polygraphy.iteration_files(folder):
        return _Origin(str(folder), len(files), lambda: _polygraphy_samples(files), files, is_stream=True)
    else:
        raise InputError(f"{folder} holds no .npz or .npy files, images, test_data_set_N folders or Polygraphy inputs")
    if ignored:
        kind = "image" if ignored is images else "array"
        origin.notes.append(f"{folder} holds both arrays and images: ignored {len(ignored)} {kind} file(s)")
    if left_out := _left_out(folder):
        origin.notes.append(f"left out {quoted(left_out)} in {folder}: subfolders and such images are not read")
    return origin


def _left_out(folder: Path) -> list[str]:
    """What may hold samples, and is passed over."""

    def holds_samples(path: Path) -> bool:
        return any(each.suffix.lower() in ARRAY_SUFFIXES + IMAGE_SUFFIXES for each in path.glob("*"))

    others = (path for path in entries(folder) if path.suffix.lower() not in ARRAY_SUFFIXES + IMAGE_SUFFIXES)
    return [path.name for path in others if path.suffix.lower() in _OTHER_IMAGES or holds_samples(path)]


def _one_file_each(model: Model, files: Mapping[str, Path]) -> dict[str, Value]:
    return {spec.name: read_arrays(files[spec.name]).get("arr_0") for spec in model.inputs}


def _saved_inputs(sample: RecordedSample) -> Mapping[str, Value]:
    return sample.inputs() or {}


@contextmanager
def _one_sample_at_stake() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Unreadable(str(error)) from error


def _from_files(source: Path, files: list[Path], read: Callable[[Path], Mapping[str, Any]]) -> _Origin:
    def values(file: Path) -> Mapping[str, Any]:
        with _one_sample_at_stake():
            return read(file)

    return _Origin(
        str(source), len(files), lambda: (_entry(file.absolute().name, partial(values, file)) for file in files), files
    )


def _from_images(source: Path, files: list[Path], images: ImageInputs) -> _Origin:
    def read(file: Path) -> Sample:
        notes: list[str] = []
        with _one_sample_at_stake():
            image = read_image(file, notes)
        arrays, placement = images.prepare(image)
        return Sample(file.name, arrays, notes, placement)

    def entries() -> Iterator[Entry]:
        return (Entry(file.name, partial(read, file)) for file in files)

    return _Origin(str(source), len(files), entries, files, notes=images.notes, recipe=images.recipe)


def _polygraphy_samples(files: list[Path]) -> Iterator[Entry]:
    for path in files:
        iterations = polygraphy.saved_inputs(path)
        for index, iteration in enumerate(iterations):
            name = f"{path.name}[{index}]" if len(iterations) > 1 else path.name
            yield _entry(name, {key: polygraphy.decode(iteration, key, path) for key in iteration}.copy)
