"""From one blamed side with its sample to a written reproducer."""

from __future__ import annotations

import platform
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from onnxval.comparison.conduct import Compared
from onnxval.comparison.request import Request
from onnxval.comparison.runners import Runner
from onnxval.comparison.survey import subject_of
from onnxval.judge.trace import CANDIDATE, REFERENCE
from onnxval.judge.walk import WalkSettings
from onnxval.load.memory import window_bytes
from onnxval.load.samples import Sample
from onnxval.providers import Provider
from onnxval.providers.base import Arrays
from onnxval.reduction.capture import Site, capture, sites
from onnxval.reduction.context import MOST_NODES, isolate, isolate_change
from onnxval.reduction.piece import NotCaptured, Specimen, cut
from onnxval.reduction.reproducer import write_reproducer
from onnxval.reduction.result import NotReproduced, Reduction
from onnxval.reduction.script import Evidence, make_script
from onnxval.reduction.shrink import shrink
from onnxval.reduction.target import ROUNDING, Target, targets_of, worst_position
from onnxval.reduction.trials import Trials, run
from onnxval.report import Divergence


def reduce_compared(request: Request, compared: Compared, folder: Path) -> Reduction:
    targets, worst = targets_of(compared.report), worst_position(compared.report)
    sample = compared.shown[worst]
    assert sample is not None
    for target in targets:
        with _Reducer(request, target, (compared.reference, compared.candidates[worst]), sample) as reducer:
            if reduction := reducer.write(folder):
                return reduction
    raise NotReproduced(_why_not(targets[0].divergence))


class _Reducer(ExitStack):
    """`runners` are by role, with the sessions that showed the divergence."""

    def __init__(self, request: Request, target: Target, runners: tuple[Runner, Runner], sample: Sample):
        super().__init__()
        self._request, self._target, self._runners, self._sample = request, target, runners, sample
        self._settings = WalkSettings(window_bytes(request.memory))

    def write(self, folder: Path) -> Reduction | None:
        request, target = self._request, self._target
        request.announce("cutting out the blamed node")
        subject = subject_of(self._runners[target.role], target.role, self._sample)
        blamed, other = subject.provider, self._runners[1 - target.role].provider
        if other.spec != target.other:
            other = self.enter_context(request.open(target.other))
        trials = Trials(target, blamed, other, self._settings, lambda count: request.announce("shrinking", count))
        for site in sites(subject, target, self._settings):
            found = self._from_recording(site) if subject.is_recording else self._smallest(site, trials)
            if found is None:
                continue
            whole, specimen, actual = found
            evidence = Evidence(
                target,
                specimen,
                run(other, specimen.reference),
                actual,
                subject.behaves_as,
                self._versions(blamed, other),
                request.kernels,
                request.custom_op_libraries,
            )
            script = make_script(evidence)
            before, after = whole.piece.shapes(), specimen.piece.shapes()
            reduction = Reduction(
                folder,
                target.divergence,
                {node.name: node.op_type for node in specimen.piece.nodes},
                len(subject.model.graph),
                {
                    name: (before[name], after[name])
                    for name in specimen.piece.fed | specimen.piece.weights
                    if name in after
                },
                None if subject.is_recording else _command(evidence),
                script.needs,
                {label: dict(info) for label, info in evidence.versions.items()},
                trials.count,
                _notes(evidence),
            )
            write_reproducer(reduction, evidence, script)
            return reduction
        return None

    def _isolate_change(self, site: Site) -> Specimen | None:
        return isolate_change(site, self._runners[REFERENCE].model, self._sample.arrays, self._settings)

    def _smallest(self, site: Site, trials: Trials) -> tuple[Specimen, Specimen, Arrays] | None:
        """The specimen as it was cut out, the same shrunk, and the blamed side's outputs for that."""
        whole = self._isolate_change(site) if self._target.cause == "model" else isolate(site, trials, self._settings)
        symptom = whole and trials.symptom(whole, site.name)
        if whole is None or not symptom:
            return None
        small = shrink(whole, lambda specimen: trials.symptom(specimen, site.name) == symptom)
        for specimen in (small, whole):
            if trials.symptom(specimen, site.name, explain=True):
                return whole, specimen, run(site.subject.provider, specimen.piece)
        return None

    def _from_recording(self, site: Site) -> tuple[Specimen, Specimen, Arrays] | None:
        values = capture(site.subject, site.nodes, self._settings)
        try:
            if self._target.cause == "model":
                specimen = self._isolate_change(site)
            else:
                specimen = Specimen(cut(site.subject.model, site.nodes, values))
        except NotCaptured:
            return None
        if specimen is None or any(name not in values for name in specimen.piece.outputs):
            return None
        return specimen, specimen, {name: values[name] for name in specimen.piece.outputs}

    def _versions(self, *providers: Provider) -> dict[str, dict[str, str]]:
        host = {name: version(name) for name in ("onnxval", "onnx", "numpy")}
        host |= {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
        return {provider.label: provider.info() for provider in providers} | {"host": host}


def _command(evidence: Evidence) -> str:
    target = evidence.target
    specs = [target.other, target.blamed] if target.role == CANDIDATE else [target.blamed, target.other]
    words = ["onnxval", "compare", "model.onnx", "--providers", ",".join(dict.fromkeys(map(str, specs)))]
    words += ["--inputs", "test_data_set_0"]
    words += ["--against", "twin.onnx"] * (evidence.specimen.original is not None)
    words += ["--kernels", f"kernels/{evidence.kernel_file.name}"] if evidence.kernel_file else []
    words += [word for file in evidence.libraries for word in ("--custom-op-library", str(Path(file).absolute()))]
    words += {"nondeterminism": ["--repeat", "5"], ROUNDING: ["--exact"]}.get(target.cause, [])
    return shlex.join(words)


def _notes(evidence: Evidence) -> list[str]:
    if evidence.target.blamed.name == "recorded":
        return ["a recording cannot be run again, so this is neither shrunk nor checked: try it where it was recorded"]
    if evidence.target.blamed.name == "triton" and isinstance(evidence.kernels, Mapping):
        return ["the kernels were given as functions, so the script shows saved outputs: give a file to have it run"]
    return []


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
