"""Finding sample files in folders that also hold other things."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxval.errors import InputError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def entries(folder: Path) -> list[Path]:
    """What is not hidden (macOS leaves a `._photo.jpg` beside each photo), with 2 before 10."""
    with reading(folder):
        return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=_natural_order)


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() in suffixes and path.is_file()]


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
