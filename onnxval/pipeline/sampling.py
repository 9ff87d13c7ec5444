"""Every sample gets the cheap untouched run. All of them are audited as they go by, or else the most telling after."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from onnxval.audit.findings import Audit, Scope
from onnxval.comparison.gate import Gate
from onnxval.comparison.summary import Summary
from onnxval.detections import choose_reader
from onnxval.experiments.faults import audit_and_narrow
from onnxval.experiments.trial import Trial
from onnxval.load.samples import Sample
from onnxval.pairing.graphs import pair_graphs
from onnxval.pipeline.cases import Case
from onnxval.pipeline.request import Request
from onnxval.pipeline.sides import Models
from onnxval.report import Failure
from onnxval.runtimes import Run
from onnxval.workers.runner import Runner

# Where every sample is audited, so many of the most telling are kept for a closer look.
_MOST_KEPT = 32
Runs = dict[Runner, Future[Run | None]]
Audits = dict[Runner, Future[Audit]]


@dataclass
class Candidate:
    """What is remembered of one candidate's samples. `cases` are the most telling, in that order."""

    runner: Runner
    summary: Summary = field(default_factory=Summary)
    cases: list[Case] = field(default_factory=list)
    has_ended: bool = False

    def add(self, case: Case, most: int) -> None:
        self.summary += case.summary
        self.has_ended |= case.results is None
        cases = [each for each in self.cases if each.index != case.index] + [case]
        # The sample on which a side failed is always kept, since its audit says where.
        self.cases = sorted(cases, key=lambda each: (each.results is None, each.rank), reverse=True)[:most]


class Sampler:
    """`inspected` is the number of samples to audit, or None for all."""

    def __init__(self, request: Request, models: Models, runners: list[Runner], scope: Scope, inspected: int | None):
        self._request, self._models, self._runners, self._scope = request, models, runners, scope
        self._inspected = inspected
        self._most = _MOST_KEPT if inspected is None else max(inspected, 1)
        self._gate = Gate(None, *request.tolerances)
        self._pairing = pair_graphs(models.original.graph, models.twin.graph, models.twin is not models.original)
        self.candidates = [Candidate(runner) for runner in runners[1:]]

    def run(self, first: Sample, started: Runs, rest: Iterator[Sample], total: int | None) -> None:
        queued = itertools.chain([(first, started)], ((sample, self._submit_runs(sample)) for sample in rest))
        audited = (
            (sample, runs, self._submit_audits(runs) if self._inspected is None else {}) for sample, runs in queued
        )
        # The next sample is already queued while this one's outputs are compared, so no worker waits.
        for index, ((sample, runs, audits), _) in enumerate(itertools.pairwise(itertools.chain(audited, [_END]))):
            self._compare(index, sample, runs, audits)
            self._request.announce("running samples", index + 1, total)
            if all(candidate.has_ended for candidate in self.candidates):
                break
        for runner in self._runners:
            runner.wait()

    def _submit_runs(self, sample: Sample) -> Runs:
        return {
            each: each.submit(each.run, self._models.inputs_for(each.side.model, sample.arrays))
            for each in self._runners
        }

    def _submit_audits(self, runs: Runs) -> Audits:
        return {each: each.submit(lambda each: self._audit(each, runs[each].result()), each) for each in self._runners}

    def _audit(self, runner: Runner, run: Run | None) -> Audit:
        if run is None:
            return Audit()
        if run.outputs is not None:
            return audit_and_narrow(run, self._scope, self._request.explain)
        # Running one node at a time finds where it fails, and any wrong node that led there.
        error = runner.failure
        is_known = (
            error is None or error.kind in ("unsupported", "unavailable") or (error.kind != "error" and error.node)
        )
        return Audit() if is_known else audit_and_narrow(run, dataclasses.replace(self._scope, budget=0), explain=False)

    def _compare(self, index: int, sample: Sample, runs: Runs, audits: Audits) -> None:
        reference, request = self._runners[0], self._request
        expected = runs[reference].result()
        if index == 0 and expected is not None and expected.outputs is not None:
            choice = request.detections, request.score_threshold, request.iou_threshold
            reader = choose_reader(expected.model, sample.arrays, expected.outputs, *choice)
            self._gate = dataclasses.replace(self._gate, reader=reader)
        for candidate in (each for each in self.candidates if not each.has_ended):
            runner, actual = candidate.runner, runs[candidate.runner].result()
            failed = next(
                (each for each, run in ((reference, expected), (runner, actual)) if not run or run.outputs is None),
                None,
            )
            failure = Failure.of(failed.failure, failed.label) if failed and failed.failure else None
            if expected is None or actual is None:
                assert failure is not None
                candidate.summary, candidate.has_ended = candidate.summary + Summary.of_failure(index, failure), True
                continue
            trial = Trial(
                (expected, actual), self._gate, self._pairing, self._scope, request.announcer(runner.provider)
            )
            case = Case(index, sample, trial, None if failure else trial.results(), failure)
            candidate.add(
                case.with_audits(audits[reference].result(), audits[runner].result()) if audits else case, self._most
            )

    def audit_kept(self) -> None:
        """Each side audits its kept samples in its own thread, and the reference each of them only once."""
        reference = self._runners[0]
        waiting = [(each, case) for each in self.candidates for case in each.cases if case.audits is None]
        audits: dict[tuple[Runner, int], Future[Audit]] = {}
        for candidate, case in waiting:
            case.trial.announce("judging nodes")
            for runner, run in zip((reference, candidate.runner), case.trial.runs, strict=True):
                if (runner, case.index) not in audits:
                    audits[runner, case.index] = runner.submit(self._audit, runner, run)
        for candidate, case in waiting:
            found = (audits[runner, case.index].result() for runner in (reference, candidate.runner))
            candidate.add(case.with_audits(*found), self._most)


_END: tuple[Sample, Runs, Audits] = Sample("", {}), {}, {}
