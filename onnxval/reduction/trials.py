"""Whether a specimen still shows the same failure: the same node, the same side, the same cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from onnxval.comparison.verdict import inspect_sample
from onnxval.errors import OnnxvalError
from onnxval.explain.trial import Trial
from onnxval.judge.gate import Gate
from onnxval.judge.trace import CANDIDATE, REFERENCE, Subject
from onnxval.judge.walk import WalkSettings
from onnxval.load.model import Value, load_model
from onnxval.providers import Provider
from onnxval.reduction.piece import Piece, Specimen
from onnxval.reduction.target import FAULTS, ROUNDING, Target
from onnxval.report import Comparison

# Races show less often in small tensors. One that shows within so many runs will show in the script's too.
_RUNS_FOR_A_RACE = 3


@dataclass
class Trials:
    """Both providers stay open throughout, so that a trial costs only its own small sessions."""

    target: Target
    blamed: Provider
    other: Provider
    settings: WalkSettings
    on_trial: Callable[[int], None]
    count: int = 0

    def symptom(self, specimen: Specimen, name: str, explain: bool = False) -> tuple[bool, bool] | None:
        """None unless the node `name` fails as in the whole model; else whether shapes, and whether NaNs, differ.

        Without `explain` the experiments are left out, but for the one that tells the cause.
        """
        self.count += 1
        self.on_trial(self.count)
        races = self.target.cause == "nondeterminism"
        explain = explain or races
        try:
            with ExitStack() as sessions:
                trial = self._run(specimen, sessions)
                results = trial.results()
                if results.identical and not races:
                    return None
                found = inspect_sample(trial, results, None, _RUNS_FOR_A_RACE if races else 1, lambda _: explain)
                if not self._is_same(found, name, explain) or not self._is_cured(trial, name):
                    return None
        except OnnxvalError:
            return None
        return (
            any(output.mismatch for output in found.outputs),
            any(output.nan_mismatches or output.inf_mismatches for output in found.outputs),
        )

    def _run(self, specimen: Specimen, sessions: ExitStack) -> Trial:
        role = self.target.role
        subjects, outputs = {}, {}
        models = [load_model(piece.model) for piece in specimen.pieces]
        # The right side goes first: it refuses shapes that no longer fit, before a kernel can read out of bounds.
        for side, provider, index in ((1 - role, self.other, -1), (role, self.blamed, 0)):
            model, fed = models[index], specimen.pieces[index].fed
            session = sessions.enter_context(provider.load(model))
            subjects[side] = Subject(side, provider.label, provider, provider.spec, model, session, fed)
            outputs[side] = session.run(fed)
        settings = dataclasses.replace(self.settings, twins=specimen.original is not None)
        shared = {name: name for name in outputs[CANDIDATE] if name in outputs[REFERENCE]}
        return Trial((subjects[REFERENCE], subjects[CANDIDATE]), outputs, Gate(), settings, shared)

    def _is_same(self, found: Comparison, name: str, explained: bool) -> bool:
        wanted, first = self.target.divergence, found.first_divergent
        if found.failure is not None or (found.verdict == "fault") != (wanted.cause in FAULTS):
            return False
        if wanted.cause == "flip":
            return any(flip.node == name for flip in found.flips)
        if wanted.cause == ROUNDING:
            return found.first_difference == name
        if first is None or name not in first.region or first.provider != self.blamed.label:
            return False
        # Until the experiments have run, every wrong node is put down to its kernel.
        cause = "kernel" if wanted.cause == "optimizer" and not explained else wanted.cause
        return first.cause == cause and bool(first.undefined) == bool(wanted.undefined)

    def _is_cured(self, trial: Trial, name: str) -> bool:
        """An optimizer's fault is the same one only if it goes with the same passes."""
        if self.target.cause != "optimizer":
            return True
        spec, passes = self.blamed.spec, self.target.divergence.optimizers
        cured = spec.with_disabled(passes) if passes else spec.with_options({"opt": "none"})
        with trial.variant(self.target.role, cured) as subject:
            found = trial.audit(subject, [name])
        return found.failure is None and not found.faults


def run(provider: Provider, piece: Piece) -> dict[str, Value]:
    with provider.load(load_model(piece.model)) as session:
        return session.run(piece.fed)
