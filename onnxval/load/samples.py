"""The samples that a model is run on, from wherever the user keeps them. They are read one at a time."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from onnxval.errors import InputError
from onnxval.load import polygraphy
from onnxval.load.data_sets import data_files, data_set_folders, read_values
from onnxval.load.fit import fit_inputs, shape_text
from onnxval.load.folders import files_in, reading
from onnxval.load.image_inputs import ImageInputs
from onnxval.load.images import IMAGE_SUFFIXES
from onnxval.load.model import Model, Value
from onnxval.load.named_options import NamedOption, parse_ranges, parse_shapes
from onnxval.load.numpy_files import ARRAY_SUFFIXES, read_arrays
from onnxval.load.random_inputs import RandomInputs
from onnxval.load.recipe import Recipe, parse_recipe
from onnxval.load.recording_file import is_recording, read_recording
from onnxval.load.shapes import checked_shapes
from onnxval.load.user_code import describe_failure, load_function

Inputs: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]] | None
_Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
# A sample's name and its values as they were found.
_Found: TypeAlias = tuple[str, Mapping[str, Any]]


@dataclass
class Sample:
    name: str
    arrays: dict[str, Value]
    notes: list[str] = field(default_factory=list)


@dataclass
class _Origin:
    description: str
    count: int | None
    read: Callable[[], Iterable[_Found]]
    notes: list[str] = field(default_factory=list)
    recipe: Recipe | None = None


class SampleSource:
    """Each iteration reads the samples afresh, except those of an iterator, which can be read once.

    `count` is None where only reading tells. `recipe` is the one applied to images, for `images.picture`.
    """

    def __init__(self, model: Model, origin: _Origin, shapes: _Shapes, limit: int | None):
        self._model, self._origin, self._shapes, self._limit = model, origin, shapes, limit
        self.description = origin.description
        self.recipe = origin.recipe
        self.count = origin.count if origin.count is None or limit is None else min(origin.count, limit)

    def __iter__(self) -> Iterator[Sample]:
        name = None
        for name, given in itertools.islice(self._origin.read(), self._limit):
            arrays, notes = fit_inputs(self._model, given, name)
            for key, shape in self._shapes.items():
                if (found := getattr(arrays[key], "shape", shape)) != shape:
                    raise InputError(
                        f"{name}: the input {key!r} has the shape {shape_text(found)}, "
                        f"but --input-shapes says {shape_text(shape)}"
                    )
            yield Sample(name, arrays, self._origin.notes + notes)
        if name is None:
            raise InputError(f"there are no samples in {self.description}")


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


def _from_random(random: RandomInputs, seed: int, count: int) -> _Origin:
    return _Origin(
        f"random values (seed {seed}) for {random.description or 'no inputs'}",
        count,
        lambda: ((f"random {index}", random.draw(index)) for index in range(count)),
    )


def _from_memory(inputs: Any) -> _Origin:
    feeds = [inputs] if isinstance(inputs, Mapping) or hasattr(inputs, "shape") else inputs
    if not isinstance(feeds, Iterable):
        raise InputError(f"inputs must be a path, a mapping of names to arrays or several, not {type(inputs).__name__}")
    return _Origin("the given arrays", len(feeds) if isinstance(feeds, Sized) else None, lambda: _numbered(feeds))


def _numbered(feeds: Iterable[Any]) -> Iterator[_Found]:
    for index, feed in enumerate(feeds):
        if not isinstance(feed, Mapping) and not hasattr(feed, "shape"):
            raise InputError(f"sample {index} is a {type(feed).__name__}, not a mapping of input names to arrays")
        # A generator may fill the same buffer again while an earlier sample is still in use.
        values = feed if isinstance(feed, Mapping) else {"arr_0": feed}
        yield f"sample {index}", {name: _own_copy(value) for name, value in values.items()}


def _own_copy(value: Any) -> Any:
    return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)


def _from_script(script: str | os.PathLike[str]) -> _Origin:
    load_data = load_function(script, default="load_data")

    def feeds() -> Iterator[Any]:
        try:
            loaded = load_data()
            yield from [loaded] if isinstance(loaded, Mapping) else loaded
        except (Exception, SystemExit) as error:
            file = script if Path(script).is_file() else os.fspath(script).rpartition(":")[0]
            raise InputError(f"the data loader failed: {describe_failure(error, file)}") from error

    return _Origin(os.fspath(script), None, lambda: _numbered(feeds()))


def _from_path(model: Model, path: Path, shapes: _Shapes, recipe: Recipe | None) -> _Origin:
    with reading(path):
        path.stat()
    if path.is_dir():
        return _from_folder(model, path, shapes, recipe)
    suffix = path.suffix.lower()
    if is_recording(path):
        samples = read_recording(path).samples
        return _Origin(str(path), len(samples), lambda: ((sample.name, sample.inputs() or {}) for sample in samples))
    if suffix in ARRAY_SUFFIXES:
        return _from_files(path, [path], read_arrays)
    if suffix in IMAGE_SUFFIXES:
        return _from_images(path, [path], ImageInputs(model, shapes, recipe))
    if suffix == ".pb":
        return _from_files(path, [path], lambda file: read_values({0: file}, model, "input"))
    if suffix == ".json":
        return _Origin(str(path), None, lambda: _polygraphy_samples(path))
    if suffix == ".py":
        raise InputError(f"{path} is a script: give it as --data-loader-script")
    raise InputError(
        f"cannot take inputs from {path}: give .npz, .npy, an image, Polygraphy's .json, a recording or a folder"
    )


def _from_folder(model: Model, folder: Path, shapes: _Shapes, recipe: Recipe | None) -> _Origin:
    if data_sets := data_set_folders(folder):
        return _from_files(folder, data_sets, lambda path: read_values(data_files(path, "input"), model, "input"))
    arrays, images = files_in(folder, ARRAY_SUFFIXES), files_in(folder, IMAGE_SUFFIXES)
    by_input = {path.stem: path for path in arrays if path.suffix.lower() == ".npy"}
    if len(model.inputs) > 1 and all(spec.name in by_input for spec in model.inputs):
        return _from_files(folder, [folder], lambda _: _one_file_each(model, by_input))
    if images and (recipe is not None or len(images) > len(arrays)):
        origin, ignored = _from_images(folder, images, ImageInputs(model, shapes, recipe)), arrays
    elif arrays:
        origin, ignored = _from_files(folder, arrays, read_arrays), images
    elif files := polygraphy.iteration_files(folder):
        return _Origin(str(folder), len(files), lambda: itertools.chain.from_iterable(map(_polygraphy_samples, files)))
    else:
        raise InputError(f"{folder} holds no .npz or .npy files, images, test_data_set_N folders or Polygraphy inputs")
    if ignored:
        kind = "image" if ignored is images else "array"
        origin.notes.append(f"{folder} holds both arrays and images: ignored {len(ignored)} {kind} file(s)")
    return origin


def _one_file_each(model: Model, files: Mapping[str, Path]) -> dict[str, Value]:
    return {spec.name: read_arrays(files[spec.name]).get("arr_0") for spec in model.inputs}


def _from_files(source: Path, files: list[Path], read: Callable[[Path], Mapping[str, Any]]) -> _Origin:
    return _Origin(str(source), len(files), lambda: ((file.absolute().name, read(file)) for file in files))


def _from_images(source: Path, files: list[Path], images: ImageInputs) -> _Origin:
    origin = _from_files(source, files, images.read)
    origin.notes, origin.recipe = images.notes, images.recipe
    return origin


def _polygraphy_samples(path: Path) -> Iterator[_Found]:
    iterations = polygraphy.saved_inputs(path)
    for index, iteration in enumerate(iterations):
        name = f"{path.name}[{index}]" if len(iterations) > 1 else path.name
        yield name, {key: polygraphy.decode(iteration, key, path) for key in iteration}
