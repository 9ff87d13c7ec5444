"""Whether a specimen still shows the same failure: the same node, the same side, the same cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from onnxval.audit.findings import Scope
from onnxval.comparison.gate import Gate
from onnxval.errors import InputError, OnnxvalError
from onnxval.experiments.edits import audit_with, using
from onnxval.experiments.trial import Trial
from onnxval.load.model import Value, load_model
from onnxval.pairing.graphs import pair_graphs
from onnxval.pairing.trace import CANDIDATE, REFERENCE
from onnxval.pipeline.conclusion import compare_trial
from onnxval.reduction.piece import Piece, Specimen
from onnxval.reduction.target import FAULTS, ROUNDING, Target
from onnxval.report import Comparison
from onnxval.runtimes import Provider, Run, Side

# Races show less often in small tensors. One that shows within so many runs will show in the script's too.
_RUNS_FOR_A_RACE = 3


@dataclass
class Trials:
    """Both providers stay open throughout, so that a trial costs only its own small sessions."""

    target: Target
    blamed: Provider
    other: Provider
    scope: Scope
    on_trial: Callable[[int], None]
    count: int = 0

    def symptom(self, specimen: Specimen, name: str, explain: bool = False) -> tuple[bool, ...] | None:
        """None unless the node `name` fails as in the whole model. Else whether shapes differ, whether NaNs do, and
        whether its kernel broke a rule, which the results need not show.

        Without `explain` the experiments are left out, but for the one that tells the cause.
        """
        self.count += 1
        self.on_trial(self.count)
        races = self.target.cause == "nondeterminism"
        explain = explain or races
        try:
            with ExitStack() as sessions:
                trial = self._run(specimen, sessions)
                misbehaves = bool(trial.runs[self.target.role].session.misconduct())
                if trial.results().identical and not races and not misbehaves:
                    return None
                found = compare_trial(trial, explain)
                if not self._is_same(found, name, explain) or not self._is_cured(trial, name):
                    return None
        except OnnxvalError:
            return None
        return (
            any(output.mismatch for output in found.outputs),
            any(output.nan_mismatches or output.inf_mismatches for output in found.outputs),
            misbehaves,
        )

    def _run(self, specimen: Specimen, sessions: ExitStack) -> Trial:
        role = self.target.role
        runs = {}
        models = [load_model(piece.model) for piece in specimen.pieces]
        # The right side goes first: it refuses shapes that no longer fit, before a kernel can read out of bounds.
        for side, provider, index in ((1 - role, self.other, -1), (role, self.blamed, 0)):
            model, fed = models[index], specimen.pieces[index].fed
            runtime = provider.runtime.for_part()
            session = sessions.enter_context(provider.load(model, runtime))
            runs[side] = Run(Side(model, runtime), provider, session, fed, session.run(fed))
        pairing = pair_graphs(runs[REFERENCE].model.graph, runs[CANDIDATE].model.graph, specimen.original is not None)
        scope = dataclasses.replace(self.scope, repeat=_RUNS_FOR_A_RACE if self.target.cause == "nondeterminism" else 1)
        return Trial((runs[REFERENCE], runs[CANDIDATE]), Gate(), pairing, scope)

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
        runtime, passes = trial.runs[self.target.role].runtime, self.target.divergence.optimizers
        cured = runtime.without_passes(passes) if passes else runtime.unoptimized()
        return cured is not None and audit_with(trial.runs[self.target.role], using(cured), [name], self.scope).clears(
            [name]
        )


@dataclass(frozen=True)
class Outcome:
    outputs: Mapping[str, Value]
    # Whether a user's kernel broke a rule.
    misbehaved: bool = False


def run(provider: Provider, piece: Piece) -> Outcome:
    with provider.load(load_model(piece.model), provider.runtime.for_part()) as session:
        return Outcome(session.run(piece.fed), bool(session.misconduct()))


def calls_every_kernel(provider: Provider, piece: Piece) -> bool:
    try:
        with provider.load(load_model(piece.model)) as session:
            session.run(piece.fed)
            session.misconduct()
            return session.idle_reason() is None
    except InputError:  # A fused kernel names tensors that were cut away.
        return False
