"""Every sample gets the cheap untouched run; the first, the worst and those that changed are then inspected."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxval.comparison.crew import Crew
from onnxval.comparison.request import Request
from onnxval.comparison.runners import Runner
from onnxval.comparison.verdict import failed_comparison, inspect_sample
from onnxval.detections import choose_reader
from onnxval.explain.trial import Trial
from onnxval.judge.findings import Findings
from onnxval.judge.gate import Gate, Results
from onnxval.judge.trace import CANDIDATE, REFERENCE, Subject
from onnxval.judge.walk import WalkSettings
from onnxval.load.images import picture
from onnxval.load.model import Value
from onnxval.load.samples import Sample, SampleSource
from onnxval.report import Comparison, Flip, Samples, worst_verdict

_MOST_NEAR_FLIPS = 10


@dataclass(frozen=True)
class SurveyOptions:
    """The request, with those of its options that had to be parsed."""

    request: Request
    atol: Mapping[str, float]
    rtol: Mapping[str, float]
    budget: int


@dataclass(eq=False)
class _Kept:
    """A sample held for inspection. A side that failed on it has no outputs, and then there are no results."""

    sample: Sample
    outputs: dict[int, dict[str, Value]]
    results: Results | None


@dataclass
class _Tally:
    """What is remembered of one candidate's samples. It does not grow with their number, but for the changed names."""

    samples: Samples = field(default_factory=Samples)
    first: _Kept | None = None
    worst: _Kept | None = None
    failed: _Kept | None = None
    changed: list[_Kept] = field(default_factory=list)
    near_flips: list[tuple[str, Flip]] = field(default_factory=list)
    any_detection: bool = False

    def add(self, kept: _Kept, cap: int) -> None:
        results = kept.results
        if results is None:
            self.failed = self.failed or kept
            return
        self.samples.total += 1
        self.first = self.first or kept
        if self.worst is None or _badness(kept) > _badness(self.worst):
            self.worst = kept
        if results.changed:
            self.samples.changed.append(kept.sample.name)
            self.changed = [*self.changed, kept][:cap]
        if results.outcome is not None:
            self.any_detection |= bool(results.outcome.report.reference or results.outcome.report.candidate)
            self.near_flips += [(kept.sample.name, flip) for flip in results.outcome.near_flips]
            del self.near_flips[_MOST_NEAR_FLIPS:]

    def chosen(self, cap: int) -> list[_Kept]:
        """The most telling first, so that a small cap still finds what changed."""
        candidates = [self.failed, *self.changed[:1], self.worst, self.first, *self.changed[1:]]
        return [kept for kept in dict.fromkeys(candidates) if kept is not None][:cap]


def _badness(kept: _Kept) -> tuple[float, bool]:
    assert kept.results is not None
    return kept.results.severity, not kept.results.identical


def survey(
    crew: Crew,
    runners: list[Runner],
    source: SampleSource,
    first: Sample,
    rest: Iterator[Sample],
    options: SurveyOptions,
) -> list[tuple[Comparison, Sample | None]]:
    """For each candidate, its comparison and the sample that this shows."""
    request = options.request
    reference, *candidates = runners
    tallies = {runner: _Tally() for runner in candidates}
    gate = Gate(None, options.atol, options.rtol)
    for index, (sample, outputs) in enumerate(_run_all(crew, runners, itertools.chain([first], rest))):
        request.announce("running samples", index + 1, source.count)
        expected = outputs[reference]
        if index == 0 and expected is not None:
            thresholds = request.score_threshold, request.iou_threshold
            gate.reader = choose_reader(reference.model, sample.arrays, expected, request.detections, *thresholds)
        for runner, tally in tallies.items():
            if tally.failed is None:
                tally.add(_keep(sample, expected, runner, outputs[runner], gate), request.inspect)
        if all(tally.failed for tally in tallies.values()):
            crew.wait()  # No session may be used from two threads at once.
            break
    return [_conclude(reference, runner, tally, gate, source, options) for runner, tally in tallies.items()]


def _run_all(
    crew: Crew, runners: list[Runner], samples: Iterator[Sample]
) -> Iterator[tuple[Sample, dict[Runner, Any]]]:
    """The next sample is already queued while the caller compares the last one's outputs, so no worker waits."""
    started = ((each, {one: crew.start(one.provider, one.run, each.arrays) for one in runners}) for each in samples)
    current = next(started, None)
    while current is not None:
        (sample, running), current = current, next(started, None)
        yield sample, {runner: future.result() for runner, future in running.items()}


def _keep(sample: Sample, expected: Any, runner: Runner, actual: Any, gate: Gate) -> _Kept:
    outputs = {role: found for role, found in ((REFERENCE, expected), (CANDIDATE, actual)) if found is not None}
    if len(outputs) < 2:
        return _Kept(sample, outputs, None)
    renamed = {name: actual[own] for own, name in runner.renames.items()}
    return _Kept(sample, outputs, gate.compare(sample.arrays, expected, renamed))


def _conclude(
    reference: Runner, candidate: Runner, tally: _Tally, gate: Gate, source: SampleSource, options: SurveyOptions
) -> tuple[Comparison, Sample | None]:
    request, failure = options.request, reference.failure or candidate.failure
    if reference.session is None or candidate.session is None:
        assert failure is not None
        return failed_comparison(reference.label, candidate.label, failure), None
    inspected: dict[_Kept, Comparison] = {}
    for kept in tally.chosen(request.inspect):
        trial = _trial(reference, candidate, kept, gate, options)
        worth_explaining = functools.partial(_could_be_shown, kept, inspected) if request.explain else lambda _: False
        inspected[kept] = inspect_sample(trial, kept.results, failure, request.repeat, worth_explaining)
    verdict = worst_verdict(comparison.verdict for comparison in inspected.values())
    shown, comparison = next(pair for pair in inspected.items() if pair[1].verdict == verdict)
    comparison.failure = comparison.failure or next((each.failure for each in inspected.values() if each.failure), None)
    for other in inspected.values():
        comparison.faults += [name for name in other.faults if name not in comparison.faults]
    comparison.samples = dataclasses.replace(
        tally.samples,
        flip_rate=len(tally.samples.changed) / max(tally.samples.total, 1),
        inspected=[kept.sample.name for kept in inspected],
        shown=shown.sample.name,
    )
    comparison.near_flips += [
        dataclasses.replace(flip, description=f"{name}: {flip.description}")
        for name, flip in tally.near_flips
        if name != shown.sample.name
    ]
    if comparison.detections is not None and comparison.detections.unit == "detection" and not tally.any_detection:
        comparison.notes.append("no sample had any detection, so matching boxes says nothing: use inputs with objects")
    if missing := [spec.name for spec in reference.model.outputs if spec.name not in candidate.renames.values()]:
        comparison.not_inspected.append(f"outputs that the twin lacks: {', '.join(missing)}")
    if request.picture:
        comparison.picture = picture(shown.sample.arrays, source.recipe)
    return comparison, shown.sample


def _could_be_shown(kept: _Kept, earlier: dict[_Kept, Comparison], findings: Findings) -> bool:
    """Experiments take several more runs, so a sample gets them only if it may be worse than those before it."""
    verdicts = {comparison.verdict for comparison in earlier.values()}
    if findings.faults:
        return "fault" not in verdicts
    if kept.results is not None and kept.results.changed:
        return not verdicts & {"fault", "flip"}
    return not verdicts or (any(findings.tf32) and verdicts <= {"identical", "rounding"})


def subject_of(runner: Runner, role: int, sample: Sample) -> Subject:
    assert runner.session is not None
    inputs = runner.inputs_for(sample.arrays)
    return Subject(role, runner.label, runner.provider, runner.provider.spec, runner.model, runner.session, inputs)


def _trial(reference: Runner, candidate: Runner, kept: _Kept, gate: Gate, options: SurveyOptions) -> Trial:
    activity = [""]

    def announce(text: str) -> None:
        activity[0] = f"{candidate.label}: {text}"
        options.request.announce(activity[0])

    settings = WalkSettings(
        options.budget,
        twins=candidate.model is not reference.model,
        first_only=options.request.first_only,
        on_step=lambda done, total: options.request.announce(activity[0], done, total),
    )
    subjects = subject_of(reference, REFERENCE, kept.sample), subject_of(candidate, CANDIDATE, kept.sample)
    return Trial(subjects, kept.outputs, gate, settings, candidate.renames, announce)
