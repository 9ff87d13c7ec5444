"""Writing a reproducer, whole or not at all, and never over anything but an earlier one."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxval.errors import InputError
from onnxval.files import atomic_path

MANIFEST = "reduction.json"


def check_destination(folder: Path, sources: Iterable[object] = ()) -> None:
    for source in sources:
        if isinstance(source, str | os.PathLike) and Path(source).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{folder} holds {source}, which is being read: choose another folder for the output")
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file: choose a new folder for the output")
    known = _listed(folder)
    if foreign := next((name for name in _files(folder) if name not in known), None):
        raise InputError(
            f"{folder} holds {foreign}, which no earlier reduction wrote: choose a new or empty folder for the output"
        )


@contextmanager
def writing(folder: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yield an empty folder. If the block finishes, it gets the manifest and takes the place of `folder`."""
    target = folder.resolve()
    with atomic_path(target) as staging:
        staging.mkdir()
        yield staging
        content = {"onnxval_reduction": 1, **manifest, "files": [*sorted(_files(staging)), MANIFEST]}
        (staging / MANIFEST).write_text(json.dumps(content, indent=1), encoding="utf-8")
        check_destination(folder)
        if target.exists():
            target.rename(staging.with_name(f"{staging.name}.earlier"))


def _files(folder: Path) -> Iterator[str]:
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return (path.as_posix() for path in found if "__pycache__" not in path.parts)


def _listed(folder: Path) -> list[str]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return list(manifest["files"]) if manifest["onnxval_reduction"] else []
    except (OSError, ValueError, TypeError, KeyError):
        return []
