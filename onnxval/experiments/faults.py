"""Why a region is wrong: its kernel, an optimizer pass, or run-to-run variation. And whether a format hides a fault.

A Wrong finding goes only where that region is audited again and found Right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import suppress

from onnxval.audit.findings import Audit, Finding, Right, Scope, Unknown, Wrong
from onnxval.audit.graph_index import index_of
from onnxval.audit.side import varies
from onnxval.errors import ProviderError
from onnxval.experiments.edits import audit_with, using
from onnxval.experiments.minimise import minimise
from onnxval.load.model import reads
from onnxval.ops import Trait, op_of
from onnxval.runtimes import Run
from onnxval.workers.auditing import audit_run

# A race may show only in some runs.
_TRIES_WHERE_UNDEFINED = 4


def audit_and_narrow(run: Run, scope: Scope, explain: bool) -> Audit:
    found = audit_run(run, scope)
    if not (found.wrong and explain and run.runtime.can_rerun and run.outputs is not None):
        return found
    return _with_workarounds(run, _without_optimizers(run, found, scope), scope)


def _nodes(wrongs: Sequence[Wrong]) -> list[str]:
    return [name for wrong in wrongs for name in wrong.region.nodes]


def _without_optimizers(run: Run, found: Audit, scope: Scope) -> Audit:
    """Unoptimized, a kernel's fault stays, at its exact node, and an optimizer's goes."""
    suspects = [wrong for wrong in found.wrong if not wrong.confirmed]
    if (plain := run.runtime.unoptimized()) is None:
        return found.with_findings((dataclasses.replace(each, confirmed=True) for each in suspects), suspects)
    again = audit_with(run, using(plain), _nodes(suspects), scope) if suspects else Audit()
    gone = [wrong for wrong in suspects if again.clears(wrong.region.nodes)]
    stayed = [wrong for wrong in suspects if not set(_nodes(again.wrong)).isdisjoint(wrong.region.nodes)]
    exact = [_as_found_on(run, each) for each in again.findings if each.region.last in _nodes(stayed)]
    cleared, merged = _misnamed(run, gone, scope)
    blamed = [dataclasses.replace(each, cause="optimizer", confirmed=True) for each in gone if each not in cleared]
    return found.with_findings([*exact, *blamed, *merged], instead_of=[*gone, *stayed])


def _as_found_on(run: Run, finding: Finding) -> Finding:
    """A fault that shows without the optimizers too is reported as the side's own."""
    if not isinstance(finding, Wrong) or finding.own is None:
        return finding
    description = finding.description.replace(finding.own.provider, run.side.label)
    own = dataclasses.replace(finding.own, provider=run.side.label)
    return dataclasses.replace(finding, description=description, own=own, confirmed=True)


def _misnamed(run: Run, wrongs: list[Wrong], scope: Scope) -> tuple[list[Wrong], list[Finding]]:
    """A rewrite may give a tensor's name to another value, so that both its maker and its reader look wrong.

    Returns those that are Right once that tensor is ignored, and the findings that say so.
    """
    nodes = index_of(run.model).nodes
    read = {value.name for name in _nodes(wrongs) for value in reads(nodes[name].node)}
    outputs = {spec.name for spec in run.model.outputs}
    hidden = frozenset(name for wrong in wrongs for name in wrong.region.tensors if name in read - outputs)
    if not hidden:
        return [], []
    # Not limited to the wrong regions: whatever else reads such a tensor was judged on it.
    again = audit_run(run, dataclasses.replace(scope, hidden=hidden, repeat=1))
    cleared = [wrong for wrong in wrongs if again.clears(wrong.region.nodes)]
    return cleared, [each for each in again.findings if not set(each.region.nodes).isdisjoint(_nodes(cleared))]


def _with_workarounds(run: Run, found: Audit, scope: Scope) -> Audit:
    if not any(op_of(each.node).has(Trait.QUANTIZED) for each in index_of(run.model).nodes.values()):
        return found
    for workaround in run.runtime.workarounds():
        suspects = [wrong for wrong in found.wrong if wrong.diagnosis is None]
        if workaround.diagnosis is None or workaround.control is None or not suspects:
            continue
        again = audit_with(run, using(workaround.runtime), _nodes(suspects), scope)
        cured = [wrong for wrong in suspects if again.clears(wrong.region.nodes)]
        if cured and workaround.control != run.runtime:
            control = audit_with(run, using(workaround.control), _nodes(cured), scope)
            cured = [wrong for wrong in cured if isinstance(control.of(wrong.region.last), Wrong)]
        # The optimizers only chose the integer kernel, so they are not the cause.
        text = workaround.diagnosis
        diagnosed = [
            dataclasses.replace(w, diagnosis=text.replace("{node}", w.region.main), cause="kernel", confirmed=True)
            for w in cured
        ]
        found = found.with_findings(diagnosed, cured)
    return found


def guilty_passes(run: Run, wrong: Wrong, scope: Scope) -> list[str]:
    # A fault that only float32 showed would seem cured by anything in the coarse format.
    full = run.runtime.in_full_precision()
    runtime = full if full and wrong.own and wrong.own.provider == str(full) else run.runtime

    def cures(passes: list[str]) -> bool:
        nodes = wrong.region.nodes
        return audit_with(run, using(runtime.without_passes(passes)), nodes, scope).clears(nodes)

    passes = run.provider.passes()
    return (minimise(passes, cures) or []) if passes else []


def varies_between_runs(run: Run, wrong: Wrong, scope: Scope) -> bool:
    tries = _TRIES_WHERE_UNDEFINED if wrong.undefined else 1
    return varies(wrong, (audit_run(run, scope.limited_to(wrong.region.nodes)) for _ in range(tries)))


def prepare_full_precision(run: Run, found: Audit, scope: Scope) -> None:
    """Load what `with_full_precision` will need, at a time when this side would only wait for another."""
    if _in_formats(found) and (full := run.runtime.in_full_precision()) is not None:
        with suppress(ProviderError):  # The experiment meets the same failure, and reports it.
            run.edited(using(full)).session.tap(run.inputs, scope.budget)


def _in_formats(found: Audit) -> list[Right]:
    return [each for each in found.findings if isinstance(each, Right) and each.own and each.own.format]


def with_full_precision(run: Run, found: Audit, scope: Scope) -> tuple[Audit, bool]:
    """A small fault hides in a coarse format's allowance. Also returns whether those regions are Right in float32."""
    nodes = [name for each in _in_formats(found) for name in each.region.nodes]
    # A coarse format's allowance may also have been too wide to judge a fused region by.
    unjudged = [name for each in found.findings if isinstance(each, Unknown) for name in each.region.nodes]
    if not (nodes or unjudged) or (full := run.runtime.in_full_precision()) is None:
        return found, not nodes
    again = audit_with(run, using(full), nodes + unjudged, scope)
    hidden = _without_optimizers(run.edited(using(full)), again, scope).wrong if again.wrong else []
    hidden = [each for each in hidden if not set(each.region.nodes) <= set(_nodes(found.wrong))]
    return found.with_findings(hidden), again.clears(nodes) and not _in_formats(again)
