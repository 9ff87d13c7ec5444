"""How an operator with a discrete step says where two sides took it differently."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxval.load.model import Value
from onnxval.numerics.margins import Array
from onnxval.report import Detection, Flip


@dataclass
class Observed:
    """One side's inputs and outputs of a node, as arrays. The first input may be up to `doubt` from what it read."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    doubt: float = 0.0

    def __post_init__(self) -> None:
        self.inputs, self.outputs = (
            [None if value is None else np.asarray(value) for value in values] for values in (self.inputs, self.outputs)
        )

    def scalar(self, position: int) -> float | None:
        value = self.inputs[position] if position < len(self.inputs) else None
        return None if value is None or not value.size else float(np.ravel(value)[0])


# Given the node, the reference and the candidate.
Finder: TypeAlias = Callable[[ir.Node, Observed, Observed], list[Flip]]


# One thing that a node chose. Its last number is the index.
Entry: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Choice:
    """What each side chose, in its order. If it `is_elementwise`, the first list has the flat positions that differ.

    `flip` gives the decision that left an entry to one side or, with a rival, that ranked the two otherwise.
    """

    entries: tuple[list[Entry], list[Entry]]
    flip: Callable[[Entry, Entry | None], Flip | None]
    is_elementwise: bool = False


@dataclass(frozen=True)
class Decision:
    flips: Finder
    near_flips: Finder | None = None
    # Whether a node has the discrete step, where that depends on its attributes or types.
    applies: Callable[[ir.Node], bool] = lambda node: True
    # Whether its indices or mask choose what later tensors hold.
    selects_rows: bool = False
    # The positions of the outputs that must have been seen.
    outputs_needed: tuple[int, ...] = (0,)
    # The flip that concerns one detection, which the reference (0) or the candidate (1) kept.
    locate: Callable[[Detection, int, ir.Node, Observed, Observed], Flip | None] | None = None
    choice: Callable[[ir.Node, Observed, Observed], Choice | None] | None = None
    # With one output forced to a given value, the nodes that compute the others, by position. Each may read a new node.
    derived_outputs: Callable[[ir.Node, int, ir.Value], dict[int, ir.Node]] | None = None


def is_score_of(detection: Detection, values: Array) -> Array:
    return values == (np.nan if detection.score is None else np.float64(detection.score))
