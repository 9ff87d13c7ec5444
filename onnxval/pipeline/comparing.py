"""A comparison, from its request to its report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnxval.audit.findings import Scope
from onnxval.environment import collector_paused, tune_torch
from onnxval.load.memory import window_bytes
from onnxval.pipeline.request import Request
from onnxval.report import Report
from onnxval.workers.runner import open_runners

if TYPE_CHECKING:
    from onnxval.experiments.trial import Trial


@dataclass(frozen=True)
class Compared:
    """For each of the report's comparisons, the sample that it shows, unless nothing ran."""

    report: Report
    shown: list[Trial | None]


@contextmanager
def comparing(request: Request) -> Iterator[Compared]:
    """A finished comparison whose providers and sessions are still open.

    Importing the libraries takes seconds, so each is imported only once the workers have something to do meanwhile.
    """
    tune_torch()
    scope = Scope(window_bytes(request.memory), request.repeat)
    with open_runners(request.runtimes(), request.timeout) as runners:
        with collector_paused():
            from onnxval.pipeline import sides
        models = sides.Models.load(request)
        models.check_tolerances(*request.tolerances)
        source, is_random = sides.open_inputs(request, models, runners)
        samples = iter(source)
        first = next(samples)
        request.announce("loading the model")
        started = sides.start_sides(runners, models, first.arrays, scope.budget)
        with collector_paused():
            from onnxval.pipeline.candidates import compare_candidates, inspected_samples
            from onnxval.pipeline.sampling import Sampler
        inspected = inspected_samples(request)
        for run in started.values():
            run.result()
        runners, notes = sides.usable_runners(request, runners)

        sampler = Sampler(request, models, runners, scope, inspected)
        sampler.run(first, started, samples, source.count)
        found = compare_candidates(request, sampler, runners[0], source.recipe)

        report = Report(models.original.name, None if request.against is None else models.twin.name)
        report.exact, report.strict = request.exact, request.strict
        report.comparisons = [comparison for comparison, _ in found]
        report.providers = {runner.label: runner.info for runner in runners}
        report.notes = notes + [f"inputs: {source.description}"] * is_random + first.notes
        yield Compared(report, [trial for _, trial in found])
