"""A saved run, whichever tool saved it. Values are read from disk when they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onnxval.load.model import Value

Values: TypeAlias = dict[str, Value]


@dataclass
class RecordedSample:
    name: str
    # Returns None where the inputs were not saved with the outputs.
    inputs: Callable[[], Values | None]
    outputs: Callable[[], Values]
    # Empty where only the final outputs were saved.
    tensor_readers: Mapping[str, Callable[[], Value]] = field(default_factory=dict)
    placement: dict[str, str] = field(default_factory=dict)

    @property
    def tensor_names(self) -> list[str]:
        return list(self.tensor_readers)

    def tensor(self, name: str) -> Value:
        return self.tensor_readers[name]()


@dataclass
class Recording:
    label: str
    info: dict[str, str]
    samples: list[RecordedSample]
    meta: dict[str, Any] = field(default_factory=dict)
