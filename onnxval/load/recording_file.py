"""onnxval's recording: an uncompressed ZIP of a header, one safetensors file for each value, and an index.

The header comes first, so that even a cut-off file is known for what it is. The index comes last, so that
values can be written as they arrive.
"""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError

from onnxval.errors import InputError
from onnxval.files import atomic_path
from onnxval.load.folders import opened, reading
from onnxval.load.model import Model, Value
from onnxval.load.model_hash import model_hash
from onnxval.load.recorded import RecordedSample, Recording, Values
from onnxval.load.value_codec import decode, encode

FORMAT = 1
HEADER = "onnxval-recording.json"
INDEX = "index.json"
# Where a ZIP file holds the name of its first member.
_FIRST_NAME_OFFSET = 30


class RecordingWriter:
    """Holds one value in memory at a time. The file appears only when the `with` block ends without an error."""

    def __init__(self, path: str | os.PathLike[str], model: Model, provider_label: str, info: Mapping[str, str]):
        self._path = Path(path)
        self._header = {
            "format": FORMAT,
            "model": Path(model.name).name,
            "model_hash": model_hash(model),
            "provider": provider_label,
            "info": dict(info),
        }
        self._meta: dict[str, Any] = {}
        self._samples: list[dict[str, Any]] = []
        self._values_written = 0

    def __enter__(self) -> Self:
        if self._path.is_dir():
            raise InputError(f"cannot write {self._path}: it is a folder, and a recording is one file")
        self._stack = ExitStack()
        return self._stack.enter_context(self._writing())

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def set_meta(self, key: str, value: Any) -> None:
        self._meta[key] = value

    def begin_sample(self, name: str, inputs: Mapping[str, Value]) -> None:
        self._samples.append({"name": name, "inputs": self._store_all(inputs), "tensors": {}})

    def add_tensor(self, name: str, value: Value) -> None:
        self._samples[-1]["tensors"][name] = self._store(value)

    def end_sample(self, outputs: Mapping[str, Value], placement: Mapping[str, str]) -> None:
        self._samples[-1].update(outputs=self._store_all(outputs), placement=dict(placement))

    @contextmanager
    def _writing(self) -> Iterator[Self]:
        with atomic_path(self._path) as staging, zipfile.ZipFile(staging, "w") as self._archive:
            self._write(HEADER, json.dumps(self._header, indent=1))
            yield self
            if not all("outputs" in sample for sample in self._samples):
                raise ValueError("begin_sample was called without end_sample")
            self._write(INDEX, json.dumps({"meta": self._meta, "samples": self._samples}))

    def _store_all(self, values: Mapping[str, Value]) -> dict[str, Any]:
        return {name: self._store(value) for name, value in values.items()}

    def _store(self, value: Value) -> dict[str, Any]:
        # Numbered, because a tensor's name can be anything and a member's cannot.
        member = f"values/{self._values_written}.safetensors"
        self._values_written += 1
        layout, content = encode(value)
        self._write(member, content)
        return {"file": member, "layout": layout}

    def _write(self, member: str, content: bytes | str) -> None:
        # A bare ZipInfo has a fixed date, so the same run gives the same file.
        self._archive.writestr(zipfile.ZipInfo(member), content)


def is_recording(path: Path) -> bool:
    with opened(path) as file:
        return file.read(_FIRST_NAME_OFFSET + len(HEADER))[_FIRST_NAME_OFFSET:] == HEADER.encode()


def read_recording(path: Path, model: Model | None = None) -> Recording:
    """With a model, refuse a recording of any other."""
    with _refusing_damage(path):
        # Stays open for the samples' readers, and closes when the last of them is dropped.
        archive = zipfile.ZipFile(path)
        header = json.loads(_member(archive, HEADER))
        if header["format"] > FORMAT:
            raise InputError(
                f"{path} is a recording in the newer format {header['format']}, and this onnxval reads "
                f"format {FORMAT}: upgrade onnxval"
            )
        if model is not None and header["model_hash"] != (found := model_hash(model)):
            raise InputError(
                f"{path} is a recording of another model ({header['model']}, hash {header['model_hash'][:12]}), "
                f"not of {model.name} (hash {found[:12]}): record this model again"
            )
        index = json.loads(_member(archive, INDEX))

        def read(entry: Mapping[str, Any]) -> Value:
            with _refusing_damage(path):
                return decode(entry["layout"], _member(archive, entry["file"]))

        def read_all(entries: Mapping[str, Any]) -> Values:
            return {name: read(entry) for name, entry in entries.items()}

        samples = [
            RecordedSample(
                sample["name"],
                partial(read_all, sample["inputs"]),
                partial(read_all, sample["outputs"]),
                {name: partial(read, entry) for name, entry in sample["tensors"].items()},
                sample["placement"],
            )
            for sample in index["samples"]
        ]
        return Recording(header["provider"], header["info"], samples, index["meta"])


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    # A member that is stored as it is cannot need more memory than the file's size.
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} is compressed")
    return archive.read(name)


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    damage = (zipfile.BadZipFile, SafetensorError, EOFError, LookupError, TypeError, ValueError, AttributeError)
    try:
        with reading(path):
            yield
    except (*damage, RuntimeError) as error:
        raise InputError(f"the recording {path} is cut off (truncated) or damaged: copy or record it again") from error
