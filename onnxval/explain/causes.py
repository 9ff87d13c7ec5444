"""Why a node is wrong: its kernel, an optimizer pass, or run-to-run variation. And whether TF32 is really TF32."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from onnxval.errors import ProviderError
from onnxval.explain.trial import Trial
from onnxval.judge.findings import Fault, Findings
from onnxval.judge.own_error import is_quantized
from onnxval.judge.trace import CANDIDATE, REFERENCE, Subject
from onnxval.judge.walk import walk
from onnxval.numerics.difference import same_bits
from onnxval.providers.spec import ProviderSpec

# A race may show only in some runs.
_TRIES_WHERE_UNDEFINED = 4


@dataclass
class Diagnosis:
    """The findings after the experiments. `confirmed`, `optimizers` and `saturates` are about their first fault."""

    findings: Findings
    confirmed: bool = False
    optimizers: list[str] = field(default_factory=list)
    tf32_confirmed: bool = False
    saturates: bool = False


def diagnose(trial: Trial, findings: Findings, repeat: int) -> Diagnosis:
    for role in (REFERENCE, CANDIDATE):
        findings = _without_optimizers(trial, findings, role)
    diagnosis = Diagnosis(findings)
    confirmations = [_confirm_tf32(trial, findings, role) for role in (REFERENCE, CANDIDATE)]
    diagnosis.tf32_confirmed = all(confirmations)
    if not findings.faults:
        return diagnosis
    fault = findings.faults[0]
    subject = trial.subjects[fault.role]
    diagnosis.confirmed = fault.cause == "model" or not subject.is_recording
    diagnosis.saturates = _saturates(trial, subject, fault)
    if fault.cause == "optimizer":
        diagnosis.optimizers = _guilty_passes(trial, subject, fault)
    elif fault.cause == "kernel" and not subject.is_recording and (repeat > 1 or _is_on_gpu(subject)):
        trial.announce(f"running {subject.label} again")
        tries = max(repeat - 1, _TRIES_WHERE_UNDEFINED if fault.undefined else 1)
        if any(set(fault.region) & set(varying_nodes(trial, subject)) for _ in range(tries)):
            fault.cause = "nondeterminism"
    return diagnosis


def varies(trial: Trial, role: int, runs: int) -> bool:
    subject, first = trial.subjects[role], trial.outputs[role]
    reruns = (subject.session.run(subject.inputs) for _ in range(runs))
    return any(not same_bits(first[name], value) for outputs in reruns for name, value in outputs.items())


def varying_nodes(trial: Trial, subject: Subject) -> list[str]:
    """The nodes at which two runs of one provider part."""
    with trial.variant(subject.role, subject.spec) as second:
        pair = dataclasses.replace(subject, role=REFERENCE), dataclasses.replace(second, role=CANDIDATE)
        return walk(*pair, dataclasses.replace(trial.settings, twins=False, only=frozenset())).origins


def minimal_subset(items: Sequence[str], suffices: Callable[[list[str]], bool]) -> list[str] | None:
    """A subset that suffices and from which nothing can be dropped, preferring early items; None if all do not."""
    if not suffices(list(items)):
        return None
    needed: list[str] = []
    rest = list(items)
    while rest and not (needed and suffices(needed)):
        low, high = 1, len(rest)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if suffices(needed + rest[:middle]) else (middle + 1, high)
        needed.insert(0, rest[low - 1])
        rest = rest[: low - 1]
    return needed


def _is_on_gpu(subject: Subject) -> bool:
    return subject.provider.info().get("device", "CPU") != "CPU"


def _without_optimizers(trial: Trial, findings: Findings, role: int) -> Findings:
    """Run a faulty side unoptimized: a kernel's fault stays, at its exact node, and an optimizer's goes."""
    subject = trial.subjects[role]
    faults = [fault for fault in findings.faults if fault.role == role and fault.cause == "kernel"]
    if not faults or not subject.spec.optimizes:
        return findings
    trial.announce(f"running {subject.label} without optimizers")
    blamed = (name for fault in faults for name in fault.region)
    unoptimized = _audit_with(trial, role, subject.spec.with_options({"opt": "none"}), blamed)
    if unoptimized.failure is not None:
        return findings
    exact = {id(fault): [own for own in unoptimized.faults if set(own.region) & set(fault.region)] for fault in faults}
    vanished = [fault for fault in faults if not exact[id(fault)]]
    if len(vanished) > 1:
        # A rewrite may give a tensor's name to another value, so that both its maker and its reader look wrong.
        outputs = {spec.name for spec in subject.model.outputs}
        hidden = frozenset(name for fault in vanished for name in fault.tensors if name not in outputs)
        unexposed = trial.walk(dataclasses.replace(subject, hidden=hidden)) if hidden else findings
        if not unexposed.failure and not any(fault.role == role for fault in unexposed.faults):
            return unexposed
    for fault in vanished:
        fault.cause = "optimizer"
    refined = [each for fault in findings.faults for each in exact.get(id(fault)) or [fault]]
    findings.replace_faults(list({(fault.node, fault.role): fault for fault in refined}.values()))
    return findings


def _guilty_passes(trial: Trial, subject: Subject, fault: Fault) -> list[str]:
    trial.announce("finding the optimizer passes at fault")

    def cures(passes: list[str]) -> bool:
        return _is_right_with(trial, subject.spec.with_disabled(passes), fault)

    return minimal_subset(subject.provider.passes(), cures) or []


def _saturates(trial: Trial, subject: Subject, fault: Fault) -> bool:
    """Without VNNI, ORT adds pairs of uint8 by int8 products in 16 bits."""
    if fault.cause == "model" or subject.spec.name != "cpu" or not any(map(is_quantized, subject.model.graph)):
        return False
    trial.announce(f"running {subject.label} with uint8 weights")
    control = subject.spec.at_least_extended()
    is_cured = _is_right_with(trial, subject.spec.without_saturation(), fault)
    return is_cured and (control == subject.spec or not _is_right_with(trial, control, fault))


def _is_right_with(trial: Trial, spec: ProviderSpec, fault: Fault) -> bool:
    found = _audit_with(trial, fault.role, spec, fault.region)
    return not found.faults and found.failure is None


def _audit_with(trial: Trial, role: int, spec: ProviderSpec, nodes: Iterable[str]) -> Findings:
    """Judge these nodes on one side, with other options. A provider that refuses them is the findings' failure."""
    try:
        with trial.variant(role, spec) as variant:
            return trial.audit(variant, nodes)
    except ProviderError as error:
        return Findings(failure=error)


def _confirm_tf32(trial: Trial, findings: Findings, role: int) -> bool:
    """A small fault hides inside TF32's allowance, so those nodes must also be right with TF32 off."""
    subject, nodes = trial.subjects[role], findings.tf32[role]
    if not nodes:
        return True
    if not subject.spec.uses_tf32:
        return False
    trial.announce(f"running {subject.label} with TF32 off")
    found = _audit_with(trial, role, subject.spec.with_options({"tf32": "off"}), nodes)
    if found.faults:
        findings.replace_faults(findings.faults + found.faults)
    return found.failure is None and not found.faults
