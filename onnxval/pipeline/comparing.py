"""A comparison, from its request to its report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnxval.audit.findings import Scope
from onnxval.environment import collector_paused, tune_torch
from onnxval.files import check_not_read, check_writable, unread
from onnxval.load.memory import window_bytes
from onnxval.pipeline.request import Request
from onnxval.report import Report
from onnxval.workers.runner import open_runners

if TYPE_CHECKING:
    from onnxval.experiments.trial import Trial


@dataclass(frozen=True)
class Compared:
    """For each of the report's comparisons, the sample that its cause was found in, unless nothing ran."""

    report: Report
    shown: list[Trial | None]


@contextmanager
def comparing(request: Request) -> Iterator[Compared]:
    """A finished comparison whose providers and sessions are still open.

    Importing the libraries takes seconds, so each is imported only once the workers have something to do meanwhile.
    """
    tune_torch()
    scope, gates = Scope(window_bytes(request.memory), request.repeat), request.gates
    outputs = [*request.outputs.values(), *filter(None, [request.checkpoint_file])]
    check_writable(outputs)
    with open_runners(request.runtimes(), request.timeout) as runners, ExitStack() as resources:
        with collector_paused():
            from onnxval.pipeline import data_set, sides
        models = sides.Models.load(request)
        models.check_tolerances(*request.tolerances)
        resources.enter_context(unread([*request.outputs.values()] if request.runs_user_code else []))
        data = data_set.DataSet.open(request, models, runners)
        check_not_read(outputs, data_set.files_read(request, models, runners, data))
        request.announce("loading the model")
        budget = None if request.inspect == 0 else scope.budget
        started = sides.start_sides(runners, models, data.first.arrays, budget)
        with collector_paused():
            from onnxval.pipeline.candidates import compare_candidates, inspected_samples
            from onnxval.pipeline.running import OpenSides
            from onnxval.pipeline.sampling import Sampler
        inspected = inspected_samples(request)
        for run in started.values():
            run.result()
        runners, notes = sides.usable_runners(request, runners)

        sampler = resources.enter_context(Sampler(OpenSides(request, models, runners, scope), data, inspected))
        sampler.run(started)
        found = compare_candidates(sampler, gates)

        report = Report(models.original.name, None if request.against is None else models.twin.name)
        report.exact, report.strict = request.exact, request.strict
        report.comparisons = [comparison for comparison, _ in found]
        report.providers = {runner.label: runner.info for runner in runners}
        report.notes = notes + data.notes + sampler.sample_notes()
        yield Compared(report, [trial for _, trial in found])
