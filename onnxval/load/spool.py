"""Samples that can be read only once, kept on disk in case they are needed again."""

from __future__ import annotations

import dataclasses
import os
import tempfile

from onnxval.errors import InputError
from onnxval.load import value_codec
from onnxval.load.samples import Entry, Sample

_MOST_BYTES = 8 << 30


class Spool:
    """Its file has no name, so not even a kill leaves it behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= _MOST_BYTES

    def keep(self, sample: Sample) -> Entry:
        layout, content = value_codec.encode(list(sample.arrays.values()))
        names, rest, start, length = (
            list(sample.arrays),
            dataclasses.replace(sample, arrays={}),
            self._size,
            len(content),
        )
        try:
            self._file.seek(0, os.SEEK_END)
            self._size += self._file.write(content)
        except OSError as error:
            raise InputError(f"cannot keep {sample.name} for later: {error.strerror} (TMPDIR moves it)") from error

        def read() -> Sample:
            self._file.seek(start)
            values = value_codec.decode(layout, self._file.read(length))
            return dataclasses.replace(rest, arrays=dict(zip(names, values, strict=True)))

        return Entry(sample.name, read)

    def close(self) -> None:
        self._file.close()
