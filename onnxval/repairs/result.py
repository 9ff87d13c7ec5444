"""What a repair found. This is plain data, of which the terminal and the JSON file are views."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from onnxval.report import SCHEMA, GateResult, without_non_finite


@dataclass(frozen=True)
class Check:
    """A model's results on some samples, against the float32 model's. `worst` is the sample that changed most."""

    holds: bool
    summary: str
    samples: list[str]
    gates: list[GateResult] = field(default_factory=list)
    worst: str | None = None


@dataclass(frozen=True)
class Reason:
    """What converting does to the node's worst tensor, and what became of the results when it was converted again."""

    op_type: str
    damage: str | None
    without: str | None


@dataclass(frozen=True)
class Figures:
    """The size of a model's files, and its median time for one sample on each provider."""

    bytes: int
    milliseconds: dict[str, float]


@dataclass
class Repair:
    """`output` is None if nothing was written, and `summary` then says why. `kept` are the nodes left in float32.

    `plain` checks the conversion before the repair. `figures` has the "float32", "plain" and "repaired" models.
    """

    model: str
    format: str
    against: str | None
    providers: list[str]
    output: str | None = None
    summary: str = ""
    # How many nodes the plain conversion narrows.
    nodes: int = 0
    kept: list[str] = field(default_factory=list)
    reasons: dict[str, Reason] = field(default_factory=dict)
    # Whether converting any one of the kept nodes was tried, and broke the results.
    minimal: bool = False
    plain: Check | None = None
    searched: Check | None = None
    held_out: Check | None = None
    figures: dict[str, Figures] = field(default_factory=dict)
    # The keywords with which ONNX Runtime's own tool leaves the same nodes alone.
    tool_options: dict[str, object] = field(default_factory=dict)
    # How many models were built and run, and the seconds until the last check had ended.
    trials: int = 0
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return 0 if self.output is not None else 1

    def to_json(self) -> str:
        fields = {"schema": SCHEMA, "exit_code": self.exit_code, **without_non_finite(self)}
        return json.dumps(fields, indent=1, allow_nan=False)
