"""A model that is loaded on a runtime."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self, TypeAlias

from onnxval.load.values import Value

Arrays: TypeAlias = "Mapping[str, Value]"

# Where a node ran, besides a runtime's own name. A folded node was computed from constants when the model was loaded.
FOLDED = "folded"
ORT_CPU = "cpu"
USER_KERNEL = "user"
UNRECORDED = "recorded"


@dataclass
class Tap:
    """The intermediate tensors of one run, under their names in the original graph and in about its order.

    They are arrays or, to be judged where they lie, torch tensors. A `widened` tensor is float16 in the graph but was
    kept in float32. A `loose` one arrives as float16, though some of its consumers read it in float32.
    """

    names: frozenset[str]
    tensors: Iterator[tuple[str, Value]]
    loose: frozenset[str] = frozenset()
    widened: frozenset[str] = frozenset()
    notes: list[str] = field(default_factory=list)
    # The nodes of each call of a user's fused kernel.
    fused: list[list[str]] = field(default_factory=list)

    def keeping(self, wanted: Collection[str]) -> Tap:
        tensors = ((name, value) for name, value in self.tensors if name in wanted)
        return Tap(self.names.intersection(wanted), tensors, self.loose, self.widened, self.notes, self.fused)


def as_array(value: Value) -> Value:
    """A tapped tensor on the host. This imports torch only where it is loaded already."""
    if isinstance(value, list):
        return [as_array(item) for item in value]
    if not type(value).__module__.startswith("torch"):
        return value
    from onnxval.numerics.convert import to_numpy

    return to_numpy(value)


class Closing:
    def close(self) -> None:
        """Release what this object holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


class Session(Closing):
    def run(self, inputs: Arrays) -> dict[str, Value]:
        """The outputs of the model as a user would deploy it."""
        raise NotImplementedError

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        """Run again, holding about `budget` bytes of tensors at a time; 0 runs one node at a time."""
        raise NotImplementedError

    def tap_on(self, device: str, inputs: Arrays, budget: int) -> Tap:
        """As `tap`, for a caller that wants the tensors on this torch device, and whose inputs may lie there."""
        return self.tap({name: as_array(value) for name, value in inputs.items()}, budget)

    def tap_only(self, inputs: Arrays, budget: int, wanted: Collection[str]) -> Tap:
        """As `tap`, for a few tensors. A session may spare itself the others."""
        return self.tap(inputs, budget).keeping(wanted)

    def placement(self) -> dict[str, str]:
        """What ran each node so far, by the node's name."""
        return {}

    def misconduct(self) -> dict[str, str]:
        """What a node's kernel did since the last call that its outputs do not show, such as writing to its input."""
        return {}

    def idle_reason(self) -> str | None:
        """Why the runs so far say nothing about this runtime, if that is so."""
        return None
