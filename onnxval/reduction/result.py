"""What a reduction gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from onnxval.errors import OnnxvalError
from onnxval.report import Divergence


class NothingToReduce(OnnxvalError):
    """The comparison ran, and no node is to blame."""


class NotReproduced(OnnxvalError):
    """The providers part on the whole model, but not on any piece of it."""


@dataclass
class Reduction:
    """`divergence` is what the whole model showed. `shapes` has each input's and weight's shape, before and after."""

    folder: Path
    divergence: Divergence
    # Each node of the reproducer, with its operator.
    nodes: dict[str, str]
    original_nodes: int
    shapes: dict[str, tuple[list[int], list[int]]]
    # The command that judges the reproducer again, from inside its folder. None where the wrong side is a recording.
    command: str | None
    # What the script needs besides onnxruntime and numpy.
    needs: list[str] = field(default_factory=list)
    providers: dict[str, dict[str, str]] = field(default_factory=dict)
    trials: int = 0
    notes: list[str] = field(default_factory=list)
