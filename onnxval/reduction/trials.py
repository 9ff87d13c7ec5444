"""Whether a specimen still shows the same failure: the same node, the same side, the same cause."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnxval.comparison.api import compare
from onnxval.errors import OnnxvalError
from onnxval.judge.trace import CANDIDATE
from onnxval.load.model import Value, load_model
from onnxval.providers import Provider, ProviderSpec
from onnxval.reduction.piece import Piece, Specimen
from onnxval.reduction.target import FAULTS, ROUNDING, Target
from onnxval.report import Comparison

# Races show less often in small tensors. One that stays within so many runs will show in the script's too.
_RUNS_FOR_A_RACE = 3


@dataclass
class Trials:
    """`other` is the side that is not blamed, already open. `options` go to every comparison."""

    target: Target
    other: Provider
    options: Mapping[str, Any]
    on_trial: Callable[[int], None]
    count: int = 0

    @property
    def providers(self) -> list[ProviderSpec]:
        """In the order of the whole model's comparison."""
        specs = [self.target.other, self.target.blamed]
        return specs if self.target.role == CANDIDATE else specs[::-1]

    def symptom(self, specimen: Specimen, name: str, explain: bool = False) -> tuple[bool, bool] | None:
        """None unless the node `name` fails as in the whole model; else whether shapes, and whether NaNs, differ.

        Without `explain` the experiments are left out, but for the one that tells the cause.
        """
        self.count += 1
        self.on_trial(self.count)
        cause = self.target.cause
        try:
            # Shapes that no longer fit are caught here, before a kernel can read out of bounds.
            run(self.other, specimen.reference)
            explain = explain or cause == "nondeterminism"
            found = self._compare(specimen, self.providers, explain)
            same = self._is_same(found, name, explain)
            if not same or (cause == "optimizer" and not explain and not self._is_cured(specimen)):
                return None
        except OnnxvalError:
            return None
        return (
            any(output.mismatch for output in found.outputs),
            any(output.nan_mismatches or output.inf_mismatches for output in found.outputs),
        )

    def _compare(self, specimen: Specimen, specs: list[ProviderSpec], explain: bool) -> Comparison:
        return compare(
            specimen.reference.model,
            [str(spec) for spec in specs],
            specimen.reference.fed,
            against=specimen.piece.model if specimen.original else None,
            detections="none",
            explain=explain,
            repeat=_RUNS_FOR_A_RACE if self.target.cause == "nondeterminism" else 1,
            **self.options,
        ).comparisons[0]

    def _is_same(self, found: Comparison, name: str, explained: bool) -> bool:
        wanted, first = self.target.divergence, found.first_divergent
        # A race may leave the first run right.
        shows = wanted.cause == "nondeterminism" or any(output.differing for output in found.outputs)
        if found.failure is not None or not shows or (found.verdict == "fault") != (wanted.cause in FAULTS):
            return False
        if wanted.cause == "flip":
            return any(flip.node == name for flip in found.flips)
        if wanted.cause == ROUNDING:
            return found.first_difference == name
        if first is None or name not in first.region or first.provider != str(self.target.blamed):
            return False
        # Until the experiments have run, every wrong node is put down to its kernel.
        cause = "kernel" if wanted.cause == "optimizer" and not explained else wanted.cause
        return first.cause == cause and bool(first.undefined) == bool(wanted.undefined)

    def _is_cured(self, specimen: Specimen) -> bool:
        blamed, passes = self.target.blamed, self.target.divergence.optimizers
        cured = blamed.with_disabled(passes) if passes else blamed.with_options({"opt": "none"})
        found = self._compare(specimen, [self.target.other, cured], explain=False)
        return found.failure is None and not found.faults


def run(provider: Provider, piece: Piece) -> dict[str, Value]:
    with provider.load(load_model(piece.model)) as session:
        return session.run(piece.fed)
