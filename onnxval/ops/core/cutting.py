"""How an operator's tensors can be made smaller, for reducing a failing case."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx

from onnxval.load.model import Value

# A tensor's name and one of its axes.
TensorAxis: TypeAlias = tuple[str, int]
Shapes: TypeAlias = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Cut:
    """Axes of one size, of which `kept` remains. `before` and `after` hold the stored tensors; `shapes` are the old."""

    axes: frozenset[TensorAxis]
    size: int
    kept: slice
    shapes: Shapes
    before: Mapping[str, Value]
    after: dict[str, Value]

    @property
    def length(self) -> int:
        return self.kept.stop - self.kept.start

    def stored_input(self, node: onnx.NodeProto, position: int) -> str | None:
        return next((name for name in node.input[position : position + 1] if name in self.before), None)

    def shrink_sizes(self, name: str, described: Sequence[TensorAxis]) -> None:
        """The stored tensor lists the sizes of these axes: shrink those that were cut."""
        self.after[name] = sizes = self.before[name].copy()
        for place, axis in enumerate(described[: len(sizes)]):
            if axis in self.axes and sizes[place] > 0:
                sizes[place] = math.ceil(int(sizes[place]) * self.length / self.size)


@dataclass(frozen=True)
class Axes:
    """`signature` has a letter for each axis of each input, then of the outputs: "nc*,c,c>nc*".

    Axes with the same letter are cut together, and "-" is never cut. "*" stands for the remaining axes, which are cut
    with the others' in the same place.
    """

    signature: str | Callable[[onnx.NodeProto, Shapes], str] = "*>*"
    # The inputs after this many hold sizes, pads or axes, and have none of the data's axes.
    data_inputs: int | None = None
    # Whether the output is the first input in another shape.
    reshapes: bool = False
    # Changes the node, or the stored inputs that speak of a cut axis.
    refit: Callable[[onnx.NodeProto, Cut], None] | None = None


BROADCAST = Axes()
WITH_SETTINGS = Axes(data_inputs=1)
PER_CHANNEL = Axes("nc*,c,c,c,c>nc*")


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def input_ranks(node: onnx.NodeProto, shapes: Shapes) -> list[int]:
    return [len(shapes.get(name, ())) for name in node.input]
