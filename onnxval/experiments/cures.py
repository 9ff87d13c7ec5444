"""Cures: a change of options that was run, and brought the results back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxval.audit.findings import Wrong
from onnxval.audit.graph_index import index_of
from onnxval.comparison.gate import Results
from onnxval.comparison.nodes import NodeTable
from onnxval.experiments.edits import audit_with, using
from onnxval.experiments.minimise import minimise
from onnxval.experiments.trial import Trial
from onnxval.ops import Trait, op_of
from onnxval.report import Cure
from onnxval.runtimes import Runtime

# A runtime to try, and what it does.
Remedy = tuple[Runtime | None, str]


def cure_fault(trial: Trial, table: NodeTable, role: int, wrongs: Sequence[Wrong], passes: list[str]) -> Cure | None:
    """The results must hold, and none of the side's `wrongs` may be wrong still. `passes` are the first one's."""
    nodes = list(dict.fromkeys(name for wrong in wrongs for name in wrong.region.nodes))
    for runtime, action in _remedies_for_fault(
        trial.runs[role].runtime, wrongs[0], nodes, passes, _uses_tf32(table, role)
    ):
        if runtime is not None and (cure := _checked(trial, role, runtime, action)):
            again = audit_with(trial.runs[role], using(runtime), nodes, trial.scope)
            if not again.wrong and again.failure is None:
                return cure
    return None


def cure_change(trial: Trial, table: NodeTable) -> Cure | None:
    """For results that changed although no node is wrong."""
    for role in reversed(range(len(trial.runs))):
        for runtime, action in _remedies_for_change(trial, role, _uses_tf32(table, role)):
            if runtime is not None and (cure := _checked(trial, role, runtime, action)):
                return cure
    return None


def _uses_tf32(table: NodeTable, role: int) -> bool:
    return ("tf32", role) in table.reduced.values()


def _remedies_for_fault(
    runtime: Runtime, first: Wrong, nodes: list[str], passes: list[str], tf32: bool
) -> Iterator[Remedy]:
    if first.diagnosis is not None:
        yield from ((each.runtime, each.action) for each in runtime.workarounds() if each.diagnosis)
    if first.cause == "optimizer":
        yield (runtime.without_passes(passes) if passes else None), _disables(passes)
        yield runtime.unoptimized(), "turns the optimizers off"
    elif first.cause != "model" and (moved := runtime.with_nodes_on_cpu(nodes)) is not None:
        action = f"runs {'that node' if len(nodes) == 1 else f'those {len(nodes)} nodes'} on ORT CPU"
        yield moved, action
        yield (moved.in_full_precision() if tf32 else None), f"{action} and turns TF32 off"


def _remedies_for_change(trial: Trial, role: int, tf32: bool) -> Iterator[Remedy]:
    run = trial.runs[role]
    yield (run.runtime.in_full_precision() if tf32 else None), "turns TF32 off"
    if any(op_of(each.node).has(Trait.DEQUANTIZES) for each in index_of(run.model).nodes.values()):
        yield from ((each.runtime, each.action) for each in run.runtime.workarounds() if not each.diagnosis)
    # Between different runtimes, a change of passes that happened to help would be luck.
    is_alike = not trial.pairing.twins and trial.reference.runtime.name == trial.candidate.runtime.name
    if is_alike and run.runtime.unoptimized() is not None:

        def cures(passes: list[str]) -> bool:
            results = trial.results_with(role, using(run.runtime.without_passes(passes)))
            return results is not None and not results.changed

        if passes := minimise(run.provider.passes(), cures):
            yield run.runtime.without_passes(passes), _disables(passes)


def _checked(trial: Trial, role: int, runtime: Runtime, action: str) -> Cure | None:
    trial.announce(f"trying {runtime}")
    results = trial.results_with(role, using(runtime))
    if results is None or results.changed:
        return None
    return Cure(str(runtime), f"{action}; {_recovered(results)}", runtime.session_code(trial.runs[role].model.name))


def _disables(passes: list[str]) -> str:
    return f"turns off {'that pass' if len(passes) == 1 else f'those {len(passes)} passes'}"


def _recovered(results: Results) -> str:
    report = results.outcome.report if results.outcome else None
    if report is not None and report.unit == "detection" and report.matched:
        return "the detection matches" if report.matched == 1 else f"all {report.matched} detections match"
    return "the results are then identical" if results.identical else "the results then hold"
