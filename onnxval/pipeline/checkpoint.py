"""Each sample's summaries, saved as they come, so that a run that was killed goes on where it stopped."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxval.comparison.sample_result import Explanation, SampleResult
from onnxval.comparison.summary import Summary
from onnxval.errors import InputError
from onnxval.load import value_codec
from onnxval.load.images import Placement
from onnxval.load.model_hash import model_hash
from onnxval.load.samples import Entry
from onnxval.pipeline.data_set import DataSet
from onnxval.pipeline.files_read import code_files, runtime_files
from onnxval.pipeline.request import FORMATS
from onnxval.pipeline.running import OpenSides
from onnxval.report import Change, Detection, Divergence, Failure, Flip
from onnxval.source.runtime import SourceRuntime
from onnxval.workers.runner import Runner

# These do not change the report, or are compared by what they name.
_NOT_OPTIONS = {
    *FORMATS,
    *("picture", "progress", "checkpoint", "cluster", "memory", "timeout", "providers", "custom_op_libraries"),
    *("model", "against", "source", "inputs", "labels", "kernels", "data_loader_script"),
}
# The only classes that a checkpoint can name, so that nothing like unpickling takes place.
_RECORDS = {
    each.__name__: each
    for each in (Summary, SampleResult, Explanation, Placement, Change, Detection, Divergence, Failure, Flip)
}
_CONTAINERS = {each.__name__: each for each in (list, tuple, set, dict)}


class Checkpoint:
    """Raises InputError if the folder holds another run's."""

    def __init__(self, sides: OpenSides, data: DataSet):
        path = sides.request.checkpoint_file
        assert path is not None
        self._folder, self._runners = path.parent, sides.runners
        # Files are compared before the run. Other samples can only be compared as they come.
        self._compares_values = not data.source.files
        sides.request.announce("opening the checkpoint")
        run = _describe_run(sides, data)
        with self._using():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, isolation_level=None)
            self._execute("CREATE TABLE IF NOT EXISTS run (id PRIMARY KEY, description)")
            self._execute("CREATE TABLE IF NOT EXISTS samples (id PRIMARY KEY, digest, summaries)")
            if not (done := self._execute("SELECT count(*) FROM samples")[0]):
                self._execute("REPLACE INTO run VALUES (0, ?)", json.dumps(run))
            saved = json.loads(self._execute("SELECT description FROM run")[0])
        if changed := [name for name in run if saved.get(name) != run[name]]:
            raise self._refusal(", ".join(changed))
        if done:
            logging.getLogger("onnxval").info("resuming from %s, which holds %s samples", self._folder, f"{done:,}")

    def load(self, index: int, entry: Entry) -> dict[Runner, Summary]:
        with self._using():
            if (row := self._execute("SELECT digest, summaries FROM samples WHERE id = ?", index)) is None:
                return {}
            saved = _decode(json.loads(zlib.decompress(row[1])))
        if row[0] != self._digest(entry):
            raise self._refusal(f"the inputs ({entry.name})")
        return {self._runners[position]: summary for position, summary in saved.items()}

    def save(self, index: int, entry: Entry, summaries: Mapping[Runner, Summary]) -> None:
        """A crash may be the machine's doing, so a sample that met one is run again. A fault is never forgotten."""
        kept = {
            self._runners.index(each): found for each, found in summaries.items() if found.faults or not found.failures
        }
        if kept and not self._execute("SELECT 1 FROM samples WHERE id = ?", index):
            content = zlib.compress(json.dumps(_encode(kept)).encode())
            self._execute("REPLACE INTO samples VALUES (?, ?, ?)", index, self._digest(entry), content)

    def check_count(self, count: int) -> None:
        if self._execute("SELECT 1 FROM samples WHERE id >= ?", count):
            raise self._refusal("the inputs (there are fewer)")

    def close(self) -> None:
        self._database.close()

    def _execute(self, statement: str, *values: object) -> Any:
        with self._using():
            return self._database.execute(statement, values).fetchone()

    def _digest(self, entry: Entry) -> str:
        if not self._compares_values:
            return ""
        layout, content = value_codec.encode(list(entry.read().arrays.values()))
        return hashlib.sha256(json.dumps(layout).encode() + content).hexdigest()

    def _refusal(self, what: str) -> InputError:
        return InputError(
            f"the checkpoint in {self._folder} is of a run that differs in {what}: delete it, or name another folder"
        )

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, zlib.error, ValueError, TypeError, KeyError) as error:
            raise InputError(f"cannot use the checkpoint in {self._folder} ({error}): name another folder") from error


def _describe_run(sides: OpenSides, data: DataSet) -> dict[str, str]:
    """All that decides the report, under the names by which a user knows it."""
    request, models = sides.request, sides.models
    options = {each.name: getattr(request, each.name) for each in dataclasses.fields(request)}
    options |= dataclasses.asdict(request.gates) | {"preprocess": data.source.recipe}
    runtimes = [runner.provider.runtime for runner in sides.runners]
    functions = request.kernels if isinstance(request.kernels, Mapping) else {}
    described = {
        # A version's number would not tell two commits apart.
        "onnxval's version": _digest_of(sorted(Path(__file__).parents[1].rglob("*.py"))),
        "the model": model_hash(models.original),
        "the second model": None if models.twin is models.original else model_hash(models.twin),
        "the module": [each.export.module.digest() for each in runtimes if isinstance(each, SourceRuntime)],
        "the file of --source": _digest_of(code_files(request.source_file)),
        "the inputs": _digest_of(data.source.files),
        "the labels": _digest_of(data.labels.files if data.labels else ()),
        "the providers": [runner.label for runner in sides.runners],
        "the providers' devices or versions": sorted({repr(runner.info) for runner in sides.runners}),
        "the providers' files": _digest_of(dict.fromkeys(file for each in runtimes for file in runtime_files(each))),
        "the kernels": {name: _code_of(function) for name, function in functions.items()},
        "the function of --detections": _digest_of(code_files(request.detections)),
    }
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items() if name not in _NOT_OPTIONS}
    return {name: repr(value) for name, value in (described | flags).items()}


def _digest_of(files: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for file in files:
        whole.update(os.fsencode(file.name) + b"\0")
        # The run itself names a file that cannot be read.
        with contextlib.suppress(OSError), file.open("rb") as content:
            whole.update(hashlib.file_digest(content, "sha256").digest())
    return whole.hexdigest()


def _code_of(function: Any) -> object:
    code = getattr(function, "__code__", None)
    constants = code and [each for each in code.co_consts if not hasattr(each, "co_code")]
    return (code.co_code, code.co_names, constants) if code else getattr(function, "__name__", type(function).__name__)


def _encode(value: Any) -> Any:
    """Whatever JSON has no plain value for becomes its type's name, followed by its parts."""
    kind = type(value).__name__
    if isinstance(value, bytes):
        return [kind, base64.b64encode(value).decode()]
    if kind in _RECORDS:
        return [kind, *(_encode(getattr(value, each.name)) for each in dataclasses.fields(value))]
    if kind in _CONTAINERS:
        return [kind, *map(_encode, value.items() if isinstance(value, dict) else value)]
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, parts = value[0], map(_decode, value[1:])
    if kind == "bytes":
        return base64.b64decode(value[1])
    return _CONTAINERS[kind](parts) if kind in _CONTAINERS else _RECORDS[kind](*parts)
