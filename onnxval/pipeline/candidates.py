"""Once every sample has run: audit the most telling, conclude each candidate's comparison, and apply the gates."""

from __future__ import annotations

import functools
import importlib.util

import numpy as np

from onnxval.comparison import mean_ap, wording
from onnxval.comparison.acceptance import Gates, unexcused
from onnxval.comparison.summary import Summary
from onnxval.comparison.verdict import is_accepted, verdict, why_inconclusive
from onnxval.errors import InputError
from onnxval.experiments.narrowing import is_conversion
from onnxval.experiments.trial import Trial
from onnxval.load.images import picture, thumbnail
from onnxval.load.labels import Labels
from onnxval.numerics.device import judging_device
from onnxval.pipeline.cases import Case
from onnxval.pipeline.changed_twin import examine_changed_twin
from onnxval.pipeline.conclusion import conclude
from onnxval.pipeline.examination import Examination, twin_changes_only
from onnxval.pipeline.repair_command import repair_command
from onnxval.pipeline.request import Request
from onnxval.pipeline.sampling import Candidate, Sampler
from onnxval.pipeline.tracing import examine_samples
from onnxval.report import Comparison

# Without a GPU, the oracle takes some twenty times as long as the model.
_INSPECTED_WITHOUT_GPU = 5
# The longest side of each picture in the gallery, worst sample first. Together they take under 10 MB.
_THUMBNAIL_SIDES = [512] * 100 + [224] * 400
_MOST_UNCHANGED_BOXES = 100


def inspected_samples(request: Request) -> int | None:
    """None for all."""
    is_limited = (judging_device() == "cpu" or request.first_only) and not request.allow_flips
    default = _INSPECTED_WITHOUT_GPU if is_limited else None
    return default if request.inspect is None else None if request.inspect == "all" else int(request.inspect)


def compare_candidates(sampler: Sampler, gates: Gates) -> list[tuple[Comparison, Trial | None]]:
    """For each candidate, its comparison and the sample in which its cause was found."""
    request = sampler.request
    if request.first_only and request.against is not None:
        for candidate in sampler.candidates:
            case = sampler.case(candidate, candidate.most_telling[0]) if candidate.telling else None
            if case and case.results and (settled := twin_changes_only(case)):
                return [(conclude(candidate.summary, settled, explain=False), case.trial)]
    if settled := _changed_twin(sampler):
        sampler.candidates[0].summary += settled.summary
    elif request.inspect != 0:
        sampler.audit_most_telling()
    return [_compare(sampler, candidate, gates, settled) for candidate in sampler.candidates]


def _changed_twin(sampler: Sampler) -> Examination | None:
    """Only where the user has left it open how much is judged, and judging is slow."""
    request, (candidate, *others) = sampler.request, sampler.candidates
    is_short = request.inspect is None and not request.strict and inspected_samples(request) is not None
    if request.against is None or others or not is_short or not candidate.telling:
        return None
    case = sampler.case(candidate, candidate.most_telling[0])
    return examine_changed_twin(case, request.confirms_flips) if case and case.results else None


def _compare(
    sampler: Sampler, candidate: Candidate, gates: Gates, settled: Examination | None
) -> tuple[Comparison, Trial | None]:
    request, summary, reference = sampler.request, candidate.summary, sampler.sides.reference
    for runner in (candidate.runner, reference) if candidate.telling else ():
        if runner.session is not None and not summary.failures and (reason := runner.session.idle_reason()):
            summary.voids[reason] = 0
    if (examined := (settled, settled) if settled else examine_samples(sampler, candidate)) is None:
        if (failure := summary.failure) is None:
            raise InputError("the samples could not be read a second time: were their files removed?")
        return Comparison(
            reference.label, candidate.runner.label, "error", wording.of_failure(failure), failure=failure
        ), None
    explained, shown = examined
    explain, case_of = request.explain and request.inspect != 0, functools.partial(sampler.case, candidate)
    comparison = conclude(summary, explained, explain, None if shown is explained else shown, case_of)
    summary.unreadable = comparison.samples.unreadable = sampler.unreadable
    request.announce("scoring the detections")
    _add_map(comparison, summary, sampler.data.labels, is_asked_for=gates.max_map_drop is not None)
    _apply_gates(comparison, summary, gates)
    if _needs_repair(comparison, explained.case):
        comparison.repair = repair_command(request)
    if request.wants_pictures:
        shown = explained if comparison.verdict == "fault" else shown
        comparison.picture = picture(shown.case.sample.arrays, sampler.data.source.recipe)
        _add_thumbnails(comparison, summary, sampler)
    return comparison, explained.case.trial


def _needs_repair(comparison: Comparison, case: Case) -> bool:
    """Leaving nodes in float32 does not mend a runtime's fault."""
    cause = comparison.first_divergent and comparison.first_divergent.cause
    has_changed = comparison.verdict in ("drift", "flip") and not comparison.accepted
    is_hidden = comparison.verdict == "inconclusive" and any(audit.unfit for audit in case.audits or ())
    has_changed |= comparison.verdict == "fault" and comparison.origin is not None
    return (has_changed or is_hidden or cause == "model") and comparison.cure is None and is_conversion(case.trial)


def _add_map(comparison: Comparison, summary: Summary, labels: Labels | None, is_asked_for: bool) -> None:
    totals = comparison.totals
    if totals is None or totals.unit != "detection":
        return
    if labels is not None:
        comparison.map, names = mean_ap.against_labels(summary, labels)
        for tally in totals.classes:
            tally.name = tally.name or names.get(tally.label or 0)
        if not comparison.map.reference:
            comparison.notes.append(
                "no detection of the reference matches a label: check --preprocess, the order of a box's "
                "coordinates in --detections, and that the labels are of the model's classes"
            )
    # A machine that only runs models may lack the library, which must not cost it a report that did not ask for mAP.
    elif is_asked_for or (len(summary.compared) > 1 and importlib.util.find_spec("pycocotools")):
        comparison.map = mean_ap.against_reference(summary)


def _apply_gates(comparison: Comparison, summary: Summary, gates: Gates) -> None:
    comparison.gates = found = gates.check(summary, comparison.totals, comparison.map)
    before, comparison.verdict = comparison.verdict, verdict(summary, found)
    comparison.accepted = is_accepted(summary, found)
    if comparison.verdict == "inconclusive":
        comparison.summary = why_inconclusive(summary, found)
    elif comparison.verdict == "error" != before and comparison.failure is not None:
        comparison.summary = f"{wording.of_failure(comparison.failure)}; before that, {comparison.summary}"
    if summary.unreadable:
        comparison.summary = f"{wording.count(len(summary.unreadable), 'unreadable sample')}; {comparison.summary}"
    if (left := unexcused(summary, found)) and (gates.min_recall, gates.max_map_drop) != (None, None):
        outputs = sorted({name for sample in left for name in summary.results[sample].other_outputs})
        comparison.notes.insert(
            0,
            f"{wording.some(outputs)} changed in {wording.count(len(left), 'sample')}, which no gate on detections "
            "lets pass: add --min-cosine, --atol or --max-changed",
        )


def _add_thumbnails(comparison: Comparison, summary: Summary, sampler: Sampler) -> None:
    ranked = list(zip(summary.worst_first(), comparison.changed_samples, _THUMBNAIL_SIDES, strict=False))
    for done, (index, changed, side) in enumerate(ranked):
        sampler.request.announce("drawing the gallery", done, len(ranked))
        if changed.size is not None and (sample := sampler.sample(index)) is not None:
            changed.picture = thumbnail(sample.arrays, sampler.data.source.recipe, side)
            rows = summary.results[index].rows(0)
            boxes = rows["box"][(rows["fate"] == 0) & (rows["image"] == 0) & np.isfinite(rows["box"]).all(axis=1)]
            changed.unchanged = list(map(tuple, boxes[:_MOST_UNCHANGED_BOXES].tolist()))
