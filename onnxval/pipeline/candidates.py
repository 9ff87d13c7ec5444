"""Once every sample has run: audit those kept, and conclude each candidate's comparison."""

from __future__ import annotations

from onnxval.comparison import wording
from onnxval.experiments.trial import Trial
from onnxval.load.images import picture
from onnxval.load.recipe import Recipe
from onnxval.numerics.device import judging_device
from onnxval.pipeline.conclusion import choose_shown, conclude
from onnxval.pipeline.examination import twin_changes_only
from onnxval.pipeline.request import Request
from onnxval.pipeline.sampling import Candidate, Sampler
from onnxval.report import Comparison
from onnxval.workers.runner import Runner

# Without a GPU, the oracle takes some twenty times as long as the model.
_INSPECTED_WITHOUT_GPU = 5


def inspected_samples(request: Request) -> int | None:
    """None for all."""
    default = _INSPECTED_WITHOUT_GPU if judging_device() == "cpu" or request.first_only else None
    return default if request.inspect is None else None if request.inspect == "all" else int(request.inspect)


def compare_candidates(
    request: Request, sampler: Sampler, reference: Runner, recipe: Recipe | None
) -> list[tuple[Comparison, Trial | None]]:
    """For each candidate, its comparison and the sample that this shows."""
    if request.first_only and request.against is not None:
        for candidate in sampler.candidates:
            case = candidate.cases[0] if candidate.cases else None
            if case and case.results and (settled := twin_changes_only(case)):
                return [(conclude(candidate.summary, settled, explain=False), case.trial)]
    if request.inspect != 0:
        sampler.audit_kept()
    return [_compare(request, reference, candidate, recipe) for candidate in sampler.candidates]


def _compare(
    request: Request, reference: Runner, candidate: Candidate, recipe: Recipe | None
) -> tuple[Comparison, Trial | None]:
    summary = candidate.summary
    if not candidate.cases:
        failure = summary.failure
        assert failure is not None
        return Comparison(
            reference.label, candidate.runner.label, "error", wording.of_failure(failure), failure=failure
        ), None
    for runner in (candidate.runner, reference):
        if runner.session is not None and not summary.failures and (reason := runner.session.idle_reason()):
            summary.voids[reason] = 0
    shown = choose_shown(summary, candidate.cases, request.explain)
    comparison = conclude(summary, shown, request.explain)
    if request.picture:
        comparison.picture = picture(shown.case.sample.arrays, recipe)
    return comparison, shown.case.trial
