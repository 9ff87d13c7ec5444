"""Running a converted model on some samples, and holding its results against the float32 model's."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from onnxval.comparison import mean_ap, wording
from onnxval.comparison.acceptance import Gates
from onnxval.comparison.gate import Results
from onnxval.comparison.sample_result import distance
from onnxval.comparison.summary import Summary
from onnxval.comparison.totals import totals_of
from onnxval.comparison.verdict import is_accepted, verdict, why_inconclusive
from onnxval.errors import ProviderError
from onnxval.load.labels import Labels
from onnxval.load.model import Model
from onnxval.load.samples import Entry, Sample
from onnxval.pipeline.running import OpenSides
from onnxval.pipeline.sides import Models
from onnxval.repairs.result import Check
from onnxval.runtimes import Provider, Run, Runtime, Session

_PASSES = "identical", "rounding", "precision"
# The samples of a search are run again and again. So many stay in memory, with the reference's outputs.
_MOST_IN_MEMORY = 128


def strictest(runtime: Runtime) -> Runtime:
    """A repair must hold in true float16, also where the runtime would compute in float32."""
    return runtime if "float16" in runtime.options else runtime.in_true_float16() or runtime


class Checker:
    """Samples go by their index among `entries`. A model must hold on each of the `candidates`."""

    def __init__(self, sides: OpenSides, entries: Sequence[Entry], labels: Labels | None):
        self._sides, self._entries, self._labels, self.gates = sides, entries, labels, sides.request.gates
        self.candidates: list[tuple[Provider, Runtime]] = [
            (runner.provider, runner.provider.runtime) for runner in sides.runners[1:]
        ]
        # How far each sample's results have ever moved in a model that failed.
        self._suspicion = [0.0] * len(entries)
        # What became of the results in the latest run.
        self._latest = ""
        self.sample = functools.lru_cache(_MOST_IN_MEMORY)(self._read)
        self._unchanged = functools.cache(self._as_if_unchanged)

    def _read(self, index: int) -> tuple[Sample, Run]:
        sample, runner = self._entries[index].read(), self._sides.reference
        run = runner.run(sample.arrays)
        if run is None or run.outputs is None:
            assert runner.failure is not None
            raise runner.failure
        return sample, run

    def worst_first(self, samples: Sequence[int]) -> list[int]:
        return sorted(samples, key=lambda index: -self._suspicion[index])

    def check(self, model: Model, samples: Sequence[int], gates: Gates, in_full: bool) -> Check:
        """Unless `in_full`, it stops once the samples that are left could not save the model."""
        names = [self._entries[index].name for index in samples]
        try:
            for session in self._sessions(model):
                if not (found := self._check_on(session, model, samples, gates, in_full)).holds:
                    break
        except ProviderError as error:
            if error is self._sides.reference.failure or error.kind in ("unavailable", "memory"):
                raise
            return Check(False, f"it does not run: {error}", names)
        return found

    def effect(self, model: Model, samples: Sequence[int]) -> float:
        """How far the results move, whether or not they hold. It is infinite for a model that does not run."""
        try:
            sessions = self._sessions(model)
            return math.hypot(*(distance(self._results(each, model, index)) for each in sessions for index in samples))
        except ProviderError:
            return math.inf

    def check_of_reference(self, samples: Sequence[int]) -> Check:
        """Fails where the gates cannot be checked on these samples at all."""
        return self._judged({index: self._unchanged(index) for index in samples}, self.gates, strict=True)

    def lacks_detections(self, samples: Sequence[int]) -> bool:
        """Where the float32 model finds nothing, a model that can find nothing at all would hold."""
        for summary in map(self._unchanged, samples):
            totals = totals_of(summary)
            if totals is None or totals.unit != "detection" or summary.detecting:
                return False
        return bool(samples)

    def _sessions(self, model: Model) -> Iterator[Session]:
        for provider, runtime in self.candidates:
            with provider.load(model, runtime) as session:
                yield session

    def _check_on(self, session: Session, model: Model, samples: Sequence[int], gates: Gates, in_full: bool) -> Check:
        summaries: dict[int, Summary] = {}
        distances = {}
        for index in self.worst_first(samples):
            results = self._results(session, model, index)
            self._latest = wording.of_results(results)
            summaries[index], distances[index] = self._summary(index, results), distance(results) + results.changed
            if results.changed and not in_full:
                at_best = self._judged(
                    {at: summaries.get(at) or self._unchanged(at) for at in samples}, gates, at_best=True
                )
                if not at_best.holds:
                    break
        is_whole = len(summaries) == len(samples)
        found = self._judged(summaries, gates) if is_whole else at_best
        if not found.holds:
            for index, moved in distances.items():
                self._suspicion[index] = moved
        return found

    def _results(self, session: Session, model: Model, index: int) -> Results:
        sample, reference = self.sample(index)
        models = Models(reference.model, model)
        outputs = session.run(models.inputs_for(model, sample.arrays))
        renamed = {name: outputs[own] for own, name in models.output_names.items()}
        return self._sides.gate.compare(sample.arrays, reference.outputs or {}, renamed)

    def _summary(self, index: int, results: Results) -> Summary:
        sample, _ = self.sample(index)
        return Summary.of_sample(index, sample) + Summary.of_results(index, sample, results, None)

    def _as_if_unchanged(self, index: int) -> Summary:
        sample, reference = self.sample(index)
        outputs = reference.outputs or {}
        return self._summary(index, self._sides.gate.compare(sample.arrays, outputs, outputs))

    def _judged(
        self, summaries: dict[int, Summary], limits: Gates, at_best: bool = False, strict: bool = False
    ) -> Check:
        """`at_best` says that some of the samples have not been run, and stand here as unchanged."""
        summary = Summary()
        for each in summaries.values():
            summary += each
        totals, scored = totals_of(summary), None
        if limits.max_map_drop is not None:
            labels = self._labels
            scored = mean_ap.against_labels(summary, labels)[0] if labels else mean_ap.against_reference(summary)
        gates = limits.check(summary, totals, scored)
        # A few samples without any detection leave a gate nothing to measure. They hold if nothing has changed.
        counted = gates if strict else [gate for gate in gates if gate.value is not None]
        found = verdict(summary, counted)
        worst = summary.names[summary.worst_first()[0]] if summary.changed else None
        if found == "inconclusive":
            text = why_inconclusive(summary, counted)
        elif worst is not None and at_best and len(summaries) > 1:
            text = f"{worst}: {summary.explanations[summary.worst_first()[0]].description}"
        elif len(summaries) == 1:
            text = self._latest
        else:
            severity = max(each.severity for each in summary.results.values())
            text = wording.of_data_set(len(summary.changed), len(summaries), totals, severity)
        holds = found in _PASSES or is_accepted(summary, counted)
        return Check(holds, text, [summary.names[index] for index in sorted(summaries)], gates, worst)
