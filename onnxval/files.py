"""Writing results so that no input is lost, and an interrupted run or a full disk leaves nothing half-written."""

from __future__ import annotations

import functools
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from onnxval.errors import InputError

# The real paths of the outputs that `unread` is guarding.
_guarded: list[str] = []


def check_writable(outputs: Sequence[Path]) -> None:
    """Refuse, before any work, outputs that cannot be written or would be written over each other."""
    for first, second in itertools.permutations(outputs, 2):
        if Path(os.path.realpath(first)).is_relative_to(os.path.realpath(second)):
            raise InputError(f"{second} is given for two outputs: choose a name for each")
    for output in outputs:
        with _writing(output):
            target = Path(os.path.realpath(output))
            if output.exists() and not output.is_file():
                raise InputError(f"cannot write {output}: it is a folder, a device or a pipe, not a file")
            if target.exists() and not os.access(target, os.W_OK):
                raise InputError(f"cannot write {output}: it is read-only")
            folder = next(folder for folder in target.parents if os.path.lexists(folder))
            os.rmdir(tempfile.mkdtemp(prefix=".onnxval-", dir=folder))


def check_not_read(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Under whatever name or link. `inputs` are only listed if some output exists."""
    existing = [output for output in outputs if os.path.exists(output)]
    for file in filter(os.path.exists, inputs) if existing else ():
        for output in filter(file.samefile, existing):
            raise _is_read(output)


@contextmanager
def unread(outputs: Sequence[Path]) -> Iterator[None]:
    """What a user's script reads shows only as it runs, so in this block opening one of the outputs raises."""
    existing = [os.path.realpath(output) for output in outputs if os.path.exists(output)]
    if existing:
        _watch_opened_files()
    _guarded.extend(existing)
    try:
        yield
    finally:
        for path in existing:
            _guarded.remove(path)


@functools.cache
def _watch_opened_files() -> None:
    def hook(event: str, arguments: tuple[object, ...]) -> None:
        path = arguments[0] if event == "open" and _guarded else None
        if isinstance(path, str | os.PathLike) and os.path.realpath(path) in _guarded:
            raise _is_read(path)

    sys.addaudithook(hook)


def _is_read(output: object) -> InputError:
    return InputError(f"{output} is one of the files to read: choose another name for the output")


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error


@contextmanager
def atomic_path(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path at which to create a file or folder. It becomes `destination` only if the block finishes."""
    target = Path(destination)
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise InputError(f"cannot write {target}: it is a device or a pipe, not a file")
    with _writing(target):
        target = target.resolve() if target.is_symlink() else target
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".onnxval-", dir=target.parent))
        try:
            yield staging / target.name
            (staging / target.name).replace(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def write_text(destination: str | os.PathLike[str], text: str) -> None:
    with atomic_path(destination) as path:
        path.write_text(text, encoding="utf-8")
