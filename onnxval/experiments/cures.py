"""Cures: a change of options that was run, and brought the results back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxval.arithmetic import FORMATS
from onnxval.audit.findings import Wrong
from onnxval.audit.graph_index import index_of
from onnxval.comparison.gate import Results
from onnxval.comparison.nodes import NodeTable
from onnxval.comparison.wording import some
from onnxval.experiments.edits import audit_with, using
from onnxval.experiments.minimise import minimise
from onnxval.experiments.narrowing import is_conversion
from onnxval.experiments.trial import Trial
from onnxval.ops import Trait, op_of
from onnxval.report import Cure
from onnxval.runtimes import Run, Runtime


@dataclass(frozen=True)
class Remedy:
    """A runtime to try, if there is one, and what it does. Where it cures a sample, that shows `cause` at work."""

    runtime: Runtime | None
    action: str
    cause: str | None = None


@dataclass(frozen=True)
class Cured:
    """With the remedy on the side in this `role`, the sample gave these `results`."""

    remedy: Remedy
    role: int
    results: Results

    def results_on(self, trial: Trial) -> Results | None:
        assert self.remedy.runtime is not None
        return trial.results_with(self.role, using(self.remedy.runtime))


def cure_fault(trial: Trial, table: NodeTable, role: int, wrongs: Sequence[Wrong], passes: list[str]) -> Cured | None:
    """The results must hold, and none of the side's `wrongs` may be wrong still. `passes` are the first one's."""
    nodes = list(dict.fromkeys(name for wrong in wrongs for name in wrong.region.nodes))
    for remedy in _remedies_for_fault(trial.runs[role], wrongs[0], nodes, passes, table.format_of(role)):
        if remedy.runtime is not None and (cured := _tried(trial, role, remedy)):
            again = audit_with(trial.runs[role], using(remedy.runtime), nodes, trial.scope)
            if not again.wrong and again.failure is None:
                return cured
    return None


def cure_change(trial: Trial, table: NodeTable) -> Cured | None:
    """For results that changed although no node is wrong."""
    for role in reversed(range(len(trial.runs))):
        # Beside a conversion's own errors, it would be luck if TF32's tipped the results.
        used = None if table.format_of(role) == "tf32" and is_conversion(trial) else table.format_of(role)
        for remedy in _remedies_for_change(trial, role, used):
            if cured := _tried(trial, role, remedy):
                return cured
    return None


def describe_cure(cured: Cured, trial: Trial, holds: Mapping[str, bool], changed: int, sample: str | None) -> Cure:
    """`holds` says, for those of the `changed` samples that it was run on, whether their results came back.

    `sample` names the trial's sample, if there are others.
    """
    runtime, uncured = cured.remedy.runtime, [name for name, is_back in holds.items() if not is_back]
    assert runtime is not None
    if changed == len(holds) <= 1 and not uncured:
        effect = _recovered(cured.results) + f" in {sample}" * (sample is not None)
    elif len(holds) == changed and not uncured:
        effect = f"{'both' if changed == 2 else f'all {changed:,}'} changed samples then match"
    else:
        effect = f"{len(holds) - len(uncured):,} of the {changed:,} changed samples then match"
        effect += f", but not {some(uncured)}" if uncured else ""
        effect += f"; {changed - len(holds):,} could not be run again" if len(holds) < changed else ""
    code = runtime.session_code(trial.runs[cured.role].model.name)
    return Cure(str(runtime), f"{cured.remedy.action}; {effect}", code, len(holds), uncured)


def cure_format(trial: Trial, table: NodeTable, sample: str | None) -> Cure | None:
    """For results that hold, where a side chose a half type unasked and its nodes were found Right in float32."""
    for role, run in reversed(list(enumerate(trial.runs))):
        is_unasked = table.format_of(role) in ("f16", "bf16") and "precision" not in run.runtime.options
        if is_unasked and (cured := _tried(trial, role, _in_float32(run.runtime, table.format_of(role)))):
            return describe_cure(cured, trial, {}, 0, sample)
    return None


def _in_float32(runtime: Runtime, used: str | None) -> Remedy:
    """`used` is the format that the runtime was seen to choose."""
    name = FORMATS[used or "f32"]
    return Remedy(runtime.in_full_precision() if used else None, f"turns {name} off", name)


def _remedies_for_fault(
    run: Run, first: Wrong, nodes: list[str], passes: list[str], used: str | None
) -> Iterator[Remedy]:
    runtime, among = run.runtime, [node.name or "" for node in run.model.graph]
    if first.diagnosis is not None:
        yield from (Remedy(each.runtime, each.action) for each in runtime.workarounds() if each.diagnosis)
    if first.cause == "optimizer":
        yield Remedy(runtime.without_passes(passes) if passes else None, _disables(passes))
        yield Remedy(runtime.unoptimized(), "turns the optimizers off")
    elif first.cause != "model" and (moved := runtime.with_nodes_on_cpu(nodes, among)) is not None:
        nodes = [name for name in moved.nodes_on_cpu if name not in runtime.nodes_on_cpu]
        action = f"runs {'that node' if len(nodes) == 1 else f'those {len(nodes)} nodes'} on ORT CPU"
        yield Remedy(moved, action)
        full = _in_float32(moved, used)
        yield Remedy(full.runtime, f"{action} and {full.action}")


def _remedies_for_change(trial: Trial, role: int, used: str | None) -> Iterator[Remedy]:
    run = trial.runs[role]
    yield _in_float32(run.runtime, used)
    if any(op_of(each.node).has(Trait.DEQUANTIZES) for each in index_of(run.model).nodes.values()):
        yield from (Remedy(each.runtime, each.action) for each in run.runtime.workarounds() if not each.diagnosis)
    # Between different runtimes, a change of passes that happened to help would be luck.
    is_alike = not trial.pairing.twins and trial.reference.runtime.name == trial.candidate.runtime.name
    if is_alike and run.runtime.unoptimized() is not None and run.provider.passes():

        def cures(passes: list[str]) -> bool:
            results = trial.results_with(role, using(run.runtime.without_passes(passes)))
            return results is not None and not results.changed

        if passes := minimise(run.provider.passes(), cures):
            yield Remedy(run.runtime.without_passes(passes), _disables(passes), " + ".join(passes))


def _tried(trial: Trial, role: int, remedy: Remedy) -> Cured | None:
    if remedy.runtime is None:
        return None
    trial.announce(f"trying {remedy.runtime}")
    results = trial.results_with(role, using(remedy.runtime))
    return None if results is None or results.changed else Cured(remedy, role, results)


def _disables(passes: list[str]) -> str:
    return f"turns off {'that pass' if len(passes) == 1 else f'those {len(passes)} passes'}"


def _recovered(results: Results) -> str:
    report = results.outcome.report if results.outcome else None
    if report is not None and report.unit == "detection" and report.matched:
        return "the detection matches" if report.matched == 1 else f"all {report.matched} detections match"
    return "the results are then identical" if results.identical else "the results then hold"
