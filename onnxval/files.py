"""Writing results so that an interrupted run or a full disk leaves nothing half-written."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxval.errors import InputError


@contextmanager
def atomic_path(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path at which to create a file or folder. It becomes `destination` only if the block finishes."""
    target = Path(destination)
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise InputError(f"cannot write {target}: it is a device or a pipe, not a file")
    try:
        target = target.resolve() if target.is_symlink() else target
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".onnxval-", dir=target.parent))
        try:
            yield staging / target.name
            (staging / target.name).replace(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error


def write_text(destination: str | os.PathLike[str], text: str) -> None:
    with atomic_path(destination) as path:
        path.write_text(text, encoding="utf-8")
