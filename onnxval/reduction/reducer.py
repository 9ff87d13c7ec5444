"""From one blamed side with its sample to a written reproducer."""

from __future__ import annotations

import platform
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnxval.comparison.api import Progress
from onnxval.comparison.runners import Runner
from onnxval.judge.trace import CANDIDATE, Subject
from onnxval.judge.walk import WalkSettings
from onnxval.load.memory import window_bytes
from onnxval.load.model import Model
from onnxval.providers import Provider, ProviderSpec, open_provider
from onnxval.providers.base import Arrays
from onnxval.reduction.capture import Site, capture, sites
from onnxval.reduction.context import MOST_NODES, isolate, isolate_change
from onnxval.reduction.piece import NotCaptured, Specimen, cut
from onnxval.reduction.reproducer import write_reproducer
from onnxval.reduction.result import NotReproduced, Reduction
from onnxval.reduction.script import Evidence, make_script
from onnxval.reduction.shrink import shrink
from onnxval.reduction.target import ROUNDING, Target
from onnxval.reduction.trials import Trials, run
from onnxval.report import Divergence


def reduce_targets(
    targets: list[Target],
    models: tuple[Model, Model],
    inputs: Arrays,
    folder: Path,
    options: Mapping[str, Any],
    progress: Progress,
) -> Reduction:
    """`models` are by role, and `options` are those of `compare` that say how to run a provider."""
    for target in targets:
        with _Reducer(target, models, inputs, options, progress) as reducer:
            if reduction := reducer.write(folder):
                return reduction
    raise NotReproduced(_why_not(targets[0].divergence))


class _Reducer(ExitStack):
    def __init__(
        self,
        target: Target,
        models: tuple[Model, Model],
        inputs: Arrays,
        options: Mapping[str, Any],
        progress: Progress,
    ):
        super().__init__()
        self._target, self._models, self._inputs = target, models, inputs
        self._options, self._progress = options, progress
        self._settings = WalkSettings(window_bytes(options["memory"]))

    def write(self, folder: Path) -> Reduction | None:
        target = self._target
        self._progress("cutting out the blamed node", 0, None)
        blamed, other = self._open(target.blamed), self._open(target.other)
        model = self._models[target.role]
        inputs = Runner(blamed, model, self._models[0], blamed.label).inputs_for(self._inputs)
        session = self.enter_context(blamed.load(model))
        subject = Subject(target.role, blamed.label, blamed, target.blamed, model, session, inputs)
        trials = Trials(target, blamed, other, self._settings, lambda count: self._progress("shrinking", count, None))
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
                self._options["kernels"],
                self._options["custom_op_libraries"],
            )
            script = make_script(evidence)
            before, after = whole.piece.shapes(), specimen.piece.shapes()
            reduction = Reduction(
                folder,
                target.divergence,
                {node.name: node.op_type for node in specimen.piece.nodes},
                len(model.graph),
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

    def _open(self, spec: ProviderSpec) -> Provider:
        given = {name: self._options[name] for name in ("kernels", "custom_op_libraries", "timeout")}
        return self.enter_context(open_provider(spec, **given))

    def _smallest(self, site: Site, trials: Trials) -> tuple[Specimen, Specimen, Arrays] | None:
        """The specimen as it was cut out, the same shrunk, and the blamed side's outputs for that."""
        if self._target.cause == "model":
            whole = isolate_change(site, self._models[0], self._inputs, self._settings)
        else:
            whole = isolate(site, trials, self._settings)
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
                specimen = isolate_change(site, self._models[0], self._inputs, self._settings)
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
