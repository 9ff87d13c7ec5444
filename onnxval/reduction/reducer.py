"""From one blamed side with its sample to a written reproducer."""

from __future__ import annotations

import platform
import shlex
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from onnxval.experiments.trial import Trial
from onnxval.pairing.trace import CANDIDATE
from onnxval.pipeline.comparing import Compared
from onnxval.pipeline.request import Request
from onnxval.reduction.capture import Site, capture, sites
from onnxval.reduction.context import MOST_NODES, isolate, isolate_change
from onnxval.reduction.piece import NotCaptured, Specimen, cut
from onnxval.reduction.reproducer import write_reproducer
from onnxval.reduction.result import NotReproduced, Reduction
from onnxval.reduction.script import Reproduction, make_script
from onnxval.reduction.shrink import shrink
from onnxval.reduction.target import ROUNDING, Target, targets_of, worst_position
from onnxval.reduction.trials import Outcome, Trials, calls_every_kernel, run
from onnxval.report import Divergence
from onnxval.runtimes import Provider
from onnxval.workers import open_provider


def reduce_compared(request: Request, compared: Compared, folder: Path) -> Reduction:
    trial = compared.shown[worst_position(compared.report)]
    targets = targets_of(compared.report, trial)
    assert trial is not None
    for target in targets:
        with _Reducer(request, target, trial) as reducer:
            if reduction := reducer.write(folder):
                return reduction
    raise NotReproduced(_why_not(targets[0].divergence))


class _Reducer(ExitStack):
    """`trial` is the sample that showed the divergence."""

    def __init__(self, request: Request, target: Target, trial: Trial):
        super().__init__()
        self._request, self._target, self._trial, self._scope = request, target, trial, trial.scope

    def write(self, folder: Path) -> Reduction | None:
        request, target = self._request, self._target
        request.announce("cutting out the blamed node")
        whole_run = self._trial.runs[target.role]
        blamed, other = whole_run.provider, self._trial.runs[1 - target.role].provider
        blamed.on_step = other.on_step = lambda done, total: None
        if other.runtime != target.other:
            other = self.enter_context(open_provider(target.other, timeout=request.timeout))
        trials = Trials(target, blamed, other, self._scope, lambda count: request.announce("shrinking", count))
        for site in sites(whole_run, target, self._scope):
            found = self._smallest(site, trials) if target.blamed.can_rerun else self._from_recording(site)
            if found is None:
                continue
            whole, specimen, actual = found
            reproduction = Reproduction(
                target,
                specimen,
                run(other, specimen.reference).outputs,
                actual.outputs,
                self._versions(blamed, other),
                is_plain_call=not (actual.misbehaved or site.is_fused_kernel),
                has_idle_kernels=bool(target.blamed.kernel_file) and not calls_every_kernel(blamed, specimen.piece),
            )
            script = make_script(reproduction)
            before, after = whole.piece.shapes(), specimen.piece.shapes()
            reduction = Reduction(
                folder,
                target.divergence,
                {node.name: node.op_type for node in specimen.piece.nodes},
                len(whole_run.model.graph),
                {
                    name: (before[name], after[name])
                    for name in specimen.piece.fed | specimen.piece.weights
                    if name in after
                },
                _command(reproduction) if target.blamed.can_rerun else None,
                script.needs,
                {label: dict(info) for label, info in reproduction.versions.items()},
                trials.count,
                _notes(reproduction, site),
            )
            write_reproducer(reduction, reproduction, script)
            return reduction
        return None

    def _isolate_change(self, site: Site) -> Specimen | None:
        return isolate_change(site, self._trial.reference.model, self._trial.reference.inputs, self._scope)

    def _smallest(self, site: Site, trials: Trials) -> tuple[Specimen, Specimen, Outcome] | None:
        """The specimen as it was cut out, the same shrunk, and the blamed side's outputs for that."""
        whole = self._isolate_change(site) if self._target.cause == "model" else isolate(site, trials, self._scope)
        symptom = whole and trials.symptom(whole, site.name)
        if whole is None or not symptom:
            return None
        # A fused kernel may rightly rely on its nodes' shapes and constants, and so would be wrong on smaller ones.
        small = whole
        if not site.is_fused_kernel:
            small = shrink(whole, lambda specimen: trials.symptom(specimen, site.name) == symptom)
        for specimen in (small, whole):
            if trials.symptom(specimen, site.name, explain=True):
                return whole, specimen, run(site.run.provider, specimen.piece)
        return None

    def _from_recording(self, site: Site) -> tuple[Specimen, Specimen, Outcome] | None:
        values = capture(site.run, site.nodes, self._scope)
        try:
            if self._target.cause == "model":
                specimen = self._isolate_change(site)
            else:
                specimen = Specimen(cut(site.run.model, site.nodes, values, site.exposed))
        except NotCaptured:
            return None
        if specimen is None or any(name not in values for name in specimen.piece.outputs):
            return None
        return specimen, specimen, Outcome({name: values[name] for name in specimen.piece.outputs})

    def _versions(self, *providers: Provider) -> dict[str, dict[str, str]]:
        host = {name: version(name) for name in ("onnxval", "onnx", "numpy")}
        host |= {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
        return {provider.label: provider.info() for provider in providers} | {"host": host}


def _command(reproduction: Reproduction) -> str:
    target = reproduction.target
    specs = [target.other, target.blamed] if target.role == CANDIDATE else [target.blamed, target.other]
    words = [
        "onnxval",
        "compare",
        "model.onnx",
        "--providers",
        ",".join(dict.fromkeys(map(reproduction.spelled, specs))),
    ]
    words += ["--inputs", "test_data_set_0"]
    words += ["--against", "twin.onnx"] * (reproduction.specimen.original is not None)
    words += ["--kernels", f"kernels/{reproduction.kernel_file.name}"] if reproduction.kernel_file else []
    words += [word for file in target.blamed.libraries for word in ("--custom-op-library", file)]
    words += {"nondeterminism": ["--repeat", "5"], ROUNDING: ["--exact"]}.get(target.cause, [])
    return shlex.join(words)


def _notes(reproduction: Reproduction, site: Site) -> list[str]:
    if not reproduction.target.blamed.can_rerun:
        return ["a recording cannot be run again, so this is neither shrunk nor checked: try it where it was recorded"]
    notes = ["a fused kernel may rely on its shapes and constants, so they were not shrunk"] * site.is_fused_kernel
    if reproduction.target.blamed.kernels is not None and reproduction.target.blamed.kernel_file is None:
        notes += ["the kernels were given as functions, so the script shows saved outputs: give a file to have it run"]
    return notes


def _why_not(divergence: Divergence) -> str:
    node = f"{divergence.node} ({divergence.op_type})"
    if divergence.cause == "flip":
        return (
            f"{node} flipped, but no node is wrong: given the same tensors both sides decide alike, even with up to "
            f"{MOST_NODES} nodes before it. The difference builds up further back; `onnxval compare` names its sources"
        )
    return (
        f"{node} diverges in the whole model, but not when it is cut out, even with up to {MOST_NODES} of its "
        "neighbours: it depends on the rest of the run. `onnxval record` keeps the whole run"
    )
