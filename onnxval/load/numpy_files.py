"""Reading .npy and .npz files. Headers are checked first, and nothing is unpickled."""

from __future__ import annotations

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from onnxval.errors import InputError
from onnxval.load.folders import opened
from onnxval.load.limits import check_size

ARRAY_SUFFIXES = (".npy", ".npz")


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays by name. A lone array is called `arr_0`, as `numpy.savez` would call it."""
    with opened(path) as file, _refusing_damage(path):
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            return {"arr_0": read_npy(file, str(path))}
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if _is_array(member.filename)]
            check_size(path, sum(member.file_size for member in members))
            arrays = {}
            for member in members:
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as stream:
                    arrays[name] = read_npy(stream, f"{name!r} in {path}")
            return arrays


def read_npy(stream: IO[bytes], label: str) -> NDArray[Any]:
    with _refusing_damage(label):
        stream.seek(0)
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise InputError(
                f"{label} holds pickled Python objects, which are never loaded: "
                "save plain arrays with numpy.savez(file, name=array), and strings with dtype=str"
            )
        check_size(label, math.prod(shape) * dtype.itemsize)
        stream.seek(0)
        return np.asarray(npy.read_array(stream, allow_pickle=False))


def _is_array(member: str) -> bool:
    """Finder's Compress adds `__MACOSX/._x.npy` for each `x.npy`."""
    return member.endswith(".npy") and not member.rpartition("/")[2].startswith("._")


@contextmanager
def _refusing_damage(label: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise InputError(f"{label} is truncated or is not a NumPy file: save it again with numpy.savez") from error
