"""Cures: a change of options that was run, and brought the results back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from onnxval.errors import ProviderError
from onnxval.explain.causes import Diagnosis, minimal_subset
from onnxval.explain.trial import Trial
from onnxval.judge.gate import Results
from onnxval.providers.spec import ProviderSpec, execution_provider
from onnxval.report import Cure


def find_cure(trial: Trial, diagnosis: Diagnosis) -> Cure | None:
    for role, spec, action in _remedies(trial, diagnosis):
        trial.announce(f"trying {spec}")
        with contextlib.suppress(ProviderError):
            results = trial.results_with({role: spec})
            if not results.changed:
                code = session_code(spec, trial.subjects[role].model.name)
                return Cure(str(spec), f"{action}; {_recovered(results)}", code)
    return None


def _remedies(trial: Trial, diagnosis: Diagnosis) -> Iterator[tuple[int, ProviderSpec, str]]:
    findings = diagnosis.findings
    if findings.faults:
        first = findings.faults[0]
        spec = trial.subjects[first.role].spec
        if diagnosis.saturates:
            yield first.role, spec.without_saturation(), "stores the weights as uint8"
        if first.cause == "optimizer":
            if diagnosis.optimizers:
                yield first.role, spec.with_disabled(diagnosis.optimizers), _disables(diagnosis.optimizers)
            yield first.role, spec.with_options({"opt": "none"}), "turns the optimizers off"
        elif first.cause != "model" and spec.name not in ("cpu", "reference", "recorded"):
            names = [name for fault in findings.faults if fault.role == first.role for name in fault.region]
            moved = spec.with_cpu_nodes(names)
            action = f"runs {'that node' if len(names) == 1 else f'those {len(names)} nodes'} on ORT CPU"
            yield first.role, moved, action
            if spec.uses_tf32 and findings.tf32[first.role]:
                yield first.role, moved.with_options({"tf32": "off"}), f"{action} and turns TF32 off"
        return
    for role, subject in reversed(list(enumerate(trial.subjects))):
        if subject.spec.uses_tf32 and findings.tf32[role]:
            yield role, subject.spec.with_options({"tf32": "off"}), "turns TF32 off"
        if subject.spec.is_ort and any(node.op_type == "DequantizeLinear" for node in subject.model.graph):
            exact = subject.spec.with_options({"session.qdq_matmulnbits_accuracy_level": "1"})
            yield role, exact, "keeps float32 arithmetic in MatMulNBits"
        # Between different providers, a change of passes that happened to help would be luck.
        alike = not trial.settings.twins and trial.reference.spec.name == trial.candidate.spec.name
        if alike and subject.spec.optimizes and (passes := _passes_behind_change(trial, role)):
            yield role, subject.spec.with_disabled(passes), _disables(passes)


def _passes_behind_change(trial: Trial, role: int) -> list[str] | None:
    subject = trial.subjects[role]

    def cures(passes: list[str]) -> bool:
        try:
            return not trial.results_with({role: subject.spec.with_disabled(passes)}).changed
        except ProviderError:
            return False

    return minimal_subset(subject.provider.passes(), cures)


def _disables(passes: list[str]) -> str:
    return f"turns off {'that pass' if len(passes) == 1 else f'those {len(passes)} passes'}"


def _recovered(results: Results) -> str:
    report = results.outcome.report if results.outcome else None
    if report is not None and report.unit == "detection" and report.matched:
        return "the detection matches" if report.matched == 1 else f"all {report.matched} detections match"
    return "the results are then identical" if results.identical else "the results then hold"


def session_code(spec: ProviderSpec, model: str) -> str | None:
    """Python that builds an ORT session with these options. Every value is written with repr."""
    if not spec.is_ort:
        return None
    full = execution_provider(spec.name)
    setup = [f"options.add_session_config_entry({key!r}, {value!r})" for key, value in spec.session_config.items()]
    if spec.options.get("opt", "all") != "all":
        setup.append(f"options.graph_optimization_level = ort.GraphOptimizationLevel.{spec.level_name}")
    arguments = [repr(model), *["options"] * bool(setup)]
    arguments.append(f"providers=[{(full, spec.execution_options) if spec.execution_options else full!r}]")
    if spec.disabled_passes:
        arguments.append(f"disabled_optimizers={spec.disabled_passes!r}")
    lines = ["options = ort.SessionOptions()", *setup] if setup else []
    return "\n".join([*lines, f"session = ort.InferenceSession({', '.join(arguments)})"])
