"""A twin with other weights is a fault whatever else is found, so a short run need not judge both models."""

from __future__ import annotations

import dataclasses

from onnxval.experiments.faults import audit_and_narrow
from onnxval.pairing.changed_nodes import REEXPORT, has_other_weights
from onnxval.pipeline.cases import Case
from onnxval.pipeline.examination import Examination, audits_of, examine

_SPARED = "the models differ, so its kernels were judged only in the second (--inspect N judges both)"


def examine_changed_twin(case: Case, explain: bool) -> Examination | None:
    """Audits only the twin. None unless the models share their runtime, and the twin's changes are the only fault."""
    trial = case.trial
    reference, twin = trial.runs
    if reference.runtime != twin.runtime or not has_other_weights(reference.model, twin.model, trial.pairing):
        return None
    trial.announce(f"judging the nodes on {case.sample.name}")
    audit = audit_and_narrow(twin, trial.scope, explain=False)
    if audit.wrong or audit.failure:
        return None
    found = examine(case.with_audits(dataclasses.replace(audits_of(case)[0], unreached=_SPARED), audit), explain)
    changed = {name for each in audits_of(found.case)[1].wrong for name in each.region.nodes}
    return found if changed and _agree_up_to(changed, found) else None


def _agree_up_to(changed: set[str], found: Examination) -> bool:
    """Whether the two models were seen to agree on all that the changes cannot reach, and on what those nodes read."""
    index, gaps = found.table.index, found.trace.gaps
    read = {source for name in changed for source in index.nodes[name].sources if not index.nodes[source].uncounted}
    unaffected = (read | gaps.keys()) - changed - index.descendants(changed)
    return all(name in gaps and gaps[name].size <= REEXPORT for name in unaffected)
