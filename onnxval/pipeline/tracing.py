"""Which samples get a closer look, and how close: the worst in full, other changed ones at their choices of rows."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from onnxval.audit.graph_index import index_of
from onnxval.ops import flips
from onnxval.pipeline.cases import rank_of
from onnxval.pipeline.examination import Examination, examine
from onnxval.pipeline.sampling import Candidate, Sampler

# Unless --inspect asks for more. Tracing the choices of rows takes a few runs, and tracing in full far more.
_MOST_TRACED = 50
# A twin's changes are the same in every sample, but their effect may show in only some.
_MOST_IN_FULL = 5


def examine_samples(sampler: Sampler, candidate: Candidate) -> tuple[Examination, Examination] | None:
    """Adds what it finds to the summary. Returns the sample that best explains the verdict, and the worst one."""
    request, summary, models = sampler.request, candidate.summary, sampler.sides.models
    traces = request.inspect != 0
    left = math.inf if request.inspect == "all" or request.allow_flips else max(_MOST_TRACED, int(request.inspect or 0))
    chooses_rows = any(flips.selects_rows(each.node) for each in index_of(models.twin).nodes.values())
    if not traces:
        summary.drifted |= summary.changed - summary.flipped
    best: tuple[Examination, Examination] | None = None
    in_full = 0
    for index in sorted({*candidate.most_telling, *summary.changed}, key=candidate.ranks.__getitem__, reverse=True):
        is_twin_sample = models.twin is not models.original and index in summary.audited and in_full < _MOST_IN_FULL
        if best and (not traces or (summary.faults and not (is_twin_sample and request.inspect))):
            break
        if best and not is_twin_sample:
            if index not in summary.changed or index in summary.flipped:
                continue
            if summary.drifted and not chooses_rows:
                summary.drifted.add(index)
                continue
            left -= 1
            if left < 0 or _settled_at_choices(sampler, candidate, index):
                continue
            if index not in summary.audited and in_full >= _MOST_IN_FULL:
                continue
        if (case := sampler.case(candidate, index)) is None:
            continue
        if case.audits is None and index in summary.audited:
            case = sampler.sides.audited({candidate.runner: case})[candidate.runner]
        found = examine(case, request.confirms_flips and traces, traces=traces)
        summary += found.summary
        explained, shown = best or (found, found)
        best, in_full = (max(explained, found, key=_as_explanation), max(shown, found, key=_as_example)), in_full + 1
    return best


def _settled_at_choices(sampler: Sampler, candidate: Candidate, index: int) -> bool:
    """Whether a full trace could no longer change the verdict. The sample may or may not have been audited."""
    if (case := sampler.case(candidate, index)) is None:
        return True
    found = examine(dataclasses.replace(case, audits=None), sampler.request.confirms_flips, in_full=False)
    if is_settled := found.is_flip or bool(candidate.summary.drifted):
        candidate.summary += found.summary
    return is_settled


def _as_explanation(found: Examination) -> tuple[Any, ...]:
    return rank_of(found.case.index, found.summary)[0], bool(found.summary.drifted)


def _as_example(found: Examination) -> tuple[Any, ...]:
    """A lost detection is shown even where another sample's drift gives the verdict."""
    outcome = found.case.results and found.case.results.outcome
    verdict, has_drifted = _as_explanation(found)
    return verdict, outcome.report.dropped if outcome else 0, has_drifted
