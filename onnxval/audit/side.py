"""The audit of one side on one sample. What a tapped run shows counts only if it is the run that gave the results."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from onnxval.audit.findings import Audit, Right, Scope, Unknown, Wrong
from onnxval.audit.graph_index import index_of
from onnxval.audit.steps import Follower
from onnxval.audit.walk import audit_tapped_run
from onnxval.numerics.convert import to_numpy
from onnxval.numerics.difference import same_bits
from onnxval.numerics.slices import measure_by_slice
from onnxval.runtimes import Arrays, Run

# A side whose runs differ is audited up to this often, in the hope of catching a bad run in the act.
_MOST_ATTEMPTS = 12
# An untouched run may lie this many times as far from a right tapped run as other right tapped runs do.
_VARIATION_SLACK = 4
NOT_REPRODUCED = "the results changed when the model was run again to see its inner tensors"


def audit(run: Run, scope: Scope, follower: Follower | None = None) -> Audit:
    audits, tapped = [], []

    def attempt() -> None:
        found, outputs = audit_tapped_run(run, scope, follower=follower)
        audits.append(found)
        tapped.append({name: to_numpy(value) for name, value in outputs.items()})

    attempt()
    if run.outputs is None or scope.only is not None:
        return audits[0]
    repeat = scope.repeat if run.runtime.can_rerun else 1
    untouched = [run.outputs, *(run.session.run(run.inputs) for _ in range(repeat - 1))]
    while True:
        if audits[-1].failure is not None:
            return next((each for each in audits if each.wrong), audits[-1])
        is_vouched = _are_vouched_for(run, untouched, tapped)
        if faulty := next((each for each in audits if each.wrong), None):
            if len(audits) > 1 or (is_vouched and repeat == 1) or not run.runtime.can_rerun:
                return _with_variation(faulty, audits)
        elif is_vouched and len(audits) >= repeat:
            varies = any(not same_bits(dict(tapped[0]), {n: each[n] for n in tapped[0]}) for each in untouched + tapped)
            is_random = any(isinstance(each, Unknown) and each.reason == "random" for each in audits[0].findings)
            note = f"{run.side.label} varies from run to run, within the allowances"
            return dataclasses.replace(audits[0], notes=audits[0].notes + (note,) * (varies and not is_random))
        elif len(audits) >= max(repeat, _MOST_ATTEMPTS) or not run.runtime.can_rerun:
            right = [each for each in audits[0].findings if isinstance(each, Right)]
            return audits[0].with_findings((Unknown(each.region, NOT_REPRODUCED, True) for each in right), right)
        attempt()


def _are_vouched_for(run: Run, untouched: Sequence[Arrays], tapped: Sequence[Arrays]) -> bool:
    """Whether each untouched run gave a tapped run's bits, or differs from it no more than tapped runs do."""
    for name, first in tapped[0].items():
        strays = [each[name] for each in untouched if not any(same_bits(each[name], one[name]) for one in tapped)]
        if strays and index_of(run.model).random_node_behind(name) is None:
            variation = max(measure_by_slice(name, first, each[name]).size for each in tapped)
            gap = max(measure_by_slice(name, first, stray).size for stray in strays)
            if not variation or gap > _VARIATION_SLACK * variation:
                return False
    return True


def _with_variation(faulty: Audit, audits: Sequence[Audit]) -> Audit:
    varying = [wrong for wrong in faulty.wrong if varies(wrong, audits)]
    marked = (dataclasses.replace(wrong, cause="nondeterminism", confirmed=True) for wrong in varying)
    return faulty.with_findings(marked, instead_of=varying)


def varies(wrong: Wrong, audits: Iterable[Audit]) -> bool:
    """Whether another run of the same side found this region right, or wrong by another amount."""
    for other in (each.of(wrong.region.last) for each in audits):
        if isinstance(other, Right):
            return True
        if isinstance(other, Wrong) and other.own and wrong.own and not are_alike(wrong, other):
            return True
    return False


def are_alike(first: Wrong, second: Wrong) -> bool:
    """Whether two findings are off by the same amount, as far as rounding before them permits."""
    if first.own is None or second.own is None:
        return False
    a, b = first.own.difference, second.own.difference
    return a.mismatch == b.mismatch and math.isclose(a.size, b.size, rel_tol=0.01)
