"""A twin with other weights is a fault whatever else is found, so a short run need not judge both models."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from onnxval.audit.graph_index import index_of
from onnxval.audit.steps import Step
from onnxval.numerics.device import judging_device
from onnxval.ops import Trait, op_of
from onnxval.pairing.changed_nodes import REEXPORT, has_other_weights
from onnxval.pairing.trace import Trace, trace_runs
from onnxval.pipeline.cases import Case
from onnxval.pipeline.examination import Examination, audits_of, examine
from onnxval.workers.auditing import audit_run

_SPARED = "the models differ, so its kernels were judged only in the second (--inspect N judges both)"


def examine_changed_twin(case: Case, explain: bool) -> Examination | None:
    """Audits only the twin. None unless the models share their runtime, and the twin's changes are the only fault."""
    trial = case.trial
    reference, twin = trial.runs
    if reference.runtime != twin.runtime or not has_other_weights(reference.model, twin.model, trial.pairing):
        return None
    trial.announce(f"judging the nodes on {case.sample.name}")
    traces: list[Trace | None] = [None]

    def trace(steps: Iterable[Step]) -> None:
        traces.append(trace_runs(trial.runs, trial.pairing, trial.scope.budget, follows=lambda name: True, steps=steps))

    # Which quantizers can flip is known only after the audit. On a GPU, an audit keeps shapes apart on the host.
    quantizes = any(op_of(each.node).has(Trait.QUANTIZES) for each in index_of(twin.model).nodes.values())
    audit = audit_run(twin, trial.scope, None if quantizes or judging_device() != "cpu" else trace)
    if audit.wrong or audit.failure:
        return None
    spared = dataclasses.replace(audits_of(case)[0], unreached=_SPARED)
    found = examine(case.with_audits(spared, audit), explain, trace=traces[-1])
    changed = {name for each in audits_of(found.case)[1].wrong for name in each.region.nodes}
    return found if changed and _agree_up_to(changed, found) else None


def _agree_up_to(changed: set[str], found: Examination) -> bool:
    """Whether the two models were seen to agree on all that the changes cannot reach, and on what those nodes read."""
    index, gaps = found.table.index, found.trace.gaps
    read = {source for name in changed for source in index.nodes[name].sources if not index.nodes[source].uncounted}
    unaffected = (read | gaps.keys()) - changed - index.descendants(changed)
    return all(name in gaps and gaps[name].size <= REEXPORT for name in unaffected)
