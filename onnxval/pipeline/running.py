"""One sample at a time on all sides at once: the untouched runs, their results, and the audits."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from onnxval.audit.findings import Audit, Scope
from onnxval.comparison.gate import Gate
from onnxval.comparison.summary import Summary
from onnxval.detections import choose_reader
from onnxval.errors import InputError
from onnxval.experiments.faults import audit_and_narrow, prepare_full_precision
from onnxval.experiments.trial import Trial
from onnxval.load.samples import Sample
from onnxval.pairing.graphs import pair_graphs
from onnxval.pipeline.cases import Case
from onnxval.pipeline.request import Request
from onnxval.pipeline.sides import Models
from onnxval.report import Failure
from onnxval.runtimes import Arrays, Run
from onnxval.workers.runner import Runner

Runs = Mapping[Runner, Future[Run | None]]


@dataclass(frozen=True)
class Started:
    """A sample that the sides are working on."""

    index: int
    sample: Sample
    runs: Runs
    audits: Mapping[Runner, Future[Audit]]


class OpenSides:
    """The first runner is the reference. Each works in its own thread."""

    def __init__(self, request: Request, models: Models, runners: list[Runner], scope: Scope):
        self.request, self.models, self.runners, self.scope = request, models, runners, scope
        self.reference = runners[0]
        self.gate = Gate(None, *request.tolerances, request.gates.min_cosine)
        self._pairing = pair_graphs(models.original.graph, models.twin.graph, models.twin is not models.original)

    def choose_reader(self, inputs: Arrays, outputs: Arrays) -> None:
        """From the reference's outputs for the first sample. Raises if an option has nothing to apply to."""
        request, gates = self.request, self.request.gates
        choice = request.detections, request.score_threshold, request.iou_threshold, gates.box_iou
        reader = choose_reader(self.models.original, inputs, outputs, *choice)
        # Whoever asks for cosines has embeddings, whatever else they may look like.
        if gates.min_cosine is not None and getattr(reader, "guessed", False):
            reader = None
        self.gate = dataclasses.replace(self.gate, reader=reader)
        if gates.min_cosine is not None and not self.gate.embeddings(outputs):
            raise InputError("--min-cosine needs a float output that holds no detections: try --detections none")
        on_boxes = {"--box-iou": gates.box_iou, "--max-map-drop": gates.max_map_drop, "--labels": request.labels}
        asked = [flag for flag, value in on_boxes.items() if value is not None]
        if asked and (reader is None or reader.compare(inputs, outputs, outputs).report.unit != "detection"):
            raise InputError(f"{asked[0]} needs boxes, and none were recognised: name their format with --detections")
        if gates.min_recall is not None and reader is None:
            raise InputError("--min-recall needs detections or classes: name their format with --detections")

    def start(
        self, index: int, sample: Sample, candidates: Collection[Runner], audit: bool, runs: Runs | None = None
    ) -> Started:
        """`runs` are those of the first sample, which have been started already."""
        is_first = runs is not None
        runs = runs or {each: self.run(each, sample) for each in (self.reference, *candidates)}

        def audit_of(runner: Runner) -> Audit:
            return self._audit(runs[runner].result(), _failure(runner))

        def prepare(runner: Runner) -> None:
            if (run := runs[runner].result()) is not None and run.outputs is not None:
                prepare_full_precision(run, audits[runner].result(), self.scope)

        audits = {each: each.submit(audit_of, each) for each in runs if audit}
        for runner in audits if is_first and self.request.explain else ():
            runner.submit(prepare, runner)
        return Started(index, sample, runs, audits)

    def run(self, runner: Runner, sample: Sample) -> Future[Run | None]:
        return runner.submit(runner.run, self.models.inputs_for(runner.side.model, sample.arrays))

    def finish(self, started: Started, candidate: Runner) -> Case | Summary:
        """Where a side had failed before, there is no case, but only a summary of that failure."""
        runners = self.reference, candidate
        expected, actual = runs = [started.runs[each].result() for each in runners]
        failed = (runner for runner, run in zip(runners, runs, strict=True) if not run or run.outputs is None)
        failure = next(map(_failure, failed), None)
        if expected is None or actual is None:
            assert failure is not None
            return Summary.of_failure(started.index, failure)
        trial = Trial(
            (expected, actual), self.gate, self._pairing, self.scope, self.request.announcer(candidate.provider)
        )
        case = Case(started.index, started.sample, trial, None if failure else trial.results(), failure)
        return case.with_audits(*(started.audits[each].result() for each in runners)) if started.audits else case

    def audited(self, cases: Mapping[Runner, Case]) -> dict[Runner, Case]:
        """One sample's cases, by candidate. The reference is audited once for all."""
        audits: dict[Runner, Future[Audit]] = {}
        for candidate, case in cases.items():
            case.trial.announce(f"judging the nodes on {case.sample.name}")
            for runner, run in zip((self.reference, candidate), case.trial.runs, strict=True):
                if runner not in audits:
                    audits[runner] = runner.submit(self._audit, run, case.failure)
        return {
            each: case.with_audits(audits[self.reference].result(), audits[each].result())
            for each, case in cases.items()
        }

    def _audit(self, run: Run | None, failure: Failure | None) -> Audit:
        if run is None:
            return Audit()
        if run.outputs is not None:
            return audit_and_narrow(run, self.scope, self.request.explain)
        # Running one node at a time finds where it fails, and any wrong node that led there.
        if (
            failure is None
            or failure.kind in ("unsupported", "unavailable")
            or (failure.kind != "error" and failure.node)
        ):
            return Audit()
        return audit_and_narrow(run, dataclasses.replace(self.scope, budget=0), explain=False)

    def settle(self) -> None:
        """Wait for all work. A side that failed on a sample may then be given others."""
        for runner in self.runners:
            runner.wait()
            runner.failure = runner.failure if runner.session is None else None


def _failure(runner: Runner) -> Failure | None:
    return None if runner.failure is None else Failure.of(runner.failure, runner.label)
