"""Opening a user's files, and finding them in folders that also hold other things."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO

from onnxval.errors import InputError
from onnxval.load.limits import check_size

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def require_path(path: Path) -> None:
    with reading(path):
        path.stat()


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    with reading(path), path.open("rb") as file:
        refuse_lfs_pointer(file, str(path))
        yield file


def refuse_lfs_pointer(file: BufferedReader, label: str) -> None:
    """A checkout without Git LFS, which is CI's default, holds a few lines of text in place of each large file."""
    if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
        raise InputError(f"{label} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def file_of(spec: str | os.PathLike[str], separator: str = ":") -> Path:
    """The file in `FILE.py:FUNCTION` or `FILE.json#RUNNER`. Its own path may hold the separator too."""
    return Path(spec if os.path.exists(spec) else os.fspath(spec).rpartition(separator)[0] or spec)


def with_neighbours(file: Path) -> list[Path]:
    """A user's Python file, and those beside it that it imports."""
    files = [file]
    for source in files:
        try:
            nodes = ast.walk(ast.parse(source.read_bytes()))
        except (OSError, SyntaxError, ValueError):
            continue  # Running it will say what is wrong.
        for node in nodes:
            for path in _imported(node, source, file.parent):
                files += [path] * (path.is_file() and path not in files)
    return files


def _imported(node: ast.AST, source: Path, root: Path) -> Iterator[Path]:
    """The files that a statement in `source` would load, if they exist: modules, and the packages on their way."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return
    package: tuple[str, ...] = ()
    if isinstance(node, ast.ImportFrom):
        inside = source.relative_to(root).parts[: -node.level] if node.level else ()
        package = *inside, *filter(None, (node.module or "").split("."))
    for parts in ((*package, *alias.name.split(".")) for alias in node.names):
        for module in (root.joinpath(*parts[: depth + 1]) for depth in range(len(parts))):
            yield from (module.with_suffix(".py"), module / "__init__.py")


def read_whole(path: Path) -> bytes:
    with opened(path) as file:
        check_size(path, path.stat().st_size)
        return file.read()


def entries(folder: Path) -> list[Path]:
    """What is not hidden (macOS leaves a `._photo.jpg` beside each photo), with 2 before 10."""
    with reading(folder):
        return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=_natural_order)


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """A link that leads nowhere is listed too: it is a sample that cannot be read, not a stray file."""
    named = (path for path in entries(folder) if path.suffix.lower() in suffixes)
    return [path for path in named if path.is_file() or not path.exists()]


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
