"""What a preprocessing check found, as plain data."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from onnxval.report import SCHEMA, DetectionReport, without_non_finite

# OpenCV's 11-bit weights and its rounding to uint8 stay well inside this many 8-bit levels.
TOLERANCE = 2.0


@dataclass
class Gap:
    """Absolute differences in 8-bit levels."""

    values: int = 0
    worst: float = 0.0
    mean: float = 0.0

    def add(self, differences: np.ndarray) -> None:
        if differences.size:
            self.values += differences.size
            self.worst = max(self.worst, float(differences.max()))
            self.mean += (float(differences.mean(dtype=np.float64)) - self.mean) * differences.size / self.values


@dataclass
class Agreement:
    """The checked preprocessing against one way of computing the recipe."""

    implementation: str
    content: Gap = field(default_factory=Gap)
    padding: Gap = field(default_factory=Gap)
    note: str | None = None

    @property
    def worst(self) -> float:
        return max(self.content.worst, self.padding.worst)


@dataclass(frozen=True)
class Mistake:
    name: str
    description: str
    cure: str


@dataclass
class Diagnosis:
    mistakes: list[Mistake] = field(default_factory=list)
    # Whether the recipe with these mistakes reproduces every image within the tolerance.
    confirmed: bool = False
    # The worst difference that the mistakes leave unexplained, in levels; None where nothing was tried.
    residual: float | None = None
    # Other sets of mistakes, no larger, that these images cannot tell from this one.
    alternatives: list[list[str]] = field(default_factory=list)


@dataclass
class Effect:
    """A model's results on one image: from the recipe (the reference) and from the checked preprocessing."""

    image: str
    changed: bool
    detections: DetectionReport | None = None
    # The relative L2 error of each output that is not part of the detections; None where the shapes differ.
    outputs: dict[str, float | None] = field(default_factory=dict)


@dataclass
class PreprocessReport:
    subject: str
    recipe: str
    images: int = 0
    mismatched: list[str] = field(default_factory=list)
    # The first is the recipe in floating point, which sets the verdict.
    agreements: list[Agreement] = field(default_factory=list)
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    # Mistakes that these images would not have shown.
    untested: list[str] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Literal["match", "mismatch"]:
        return "mismatch" if self.mismatched else "match"

    @property
    def exit_code(self) -> int:
        return 1 if self.mismatched else 0

    def to_json(self) -> str:
        head = {"schema": SCHEMA, "verdict": self.verdict, "exit_code": self.exit_code, "tolerance": TOLERANCE}
        return json.dumps(without_non_finite(head | dataclasses.asdict(self)), indent=1)
