"""One sample on two sides, with its results and, once it has been judged, its audits."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, get_args

from onnxval.audit.findings import Audit
from onnxval.audit.graph_index import GraphIndex, index_of
from onnxval.comparison.gate import Results
from onnxval.comparison.summary import Summary
from onnxval.comparison.verdict import verdict, without_disputes
from onnxval.experiments.trial import Trial
from onnxval.load.samples import Sample
from onnxval.report import Failure, Verdict


@dataclass(frozen=True)
class Case:
    """There are no `results` where a side failed on the sample."""

    index: int
    sample: Sample
    trial: Trial
    results: Results | None
    failure: Failure | None = None
    audits: tuple[Audit, Audit] | None = None

    def with_audits(self, reference: Audit, candidate: Audit) -> Case:
        audits = without_disputes((reference, candidate), self.trial.pairing.counterparts)
        # The audit of a failed run goes one node at a time, and so finds where it fails.
        nodes = (audit.failure.node for audit in audits if audit.failure and audit.failure.node)
        failure = self.failure and dataclasses.replace(self.failure, node=next(nodes, self.failure.node))
        return dataclasses.replace(self, audits=audits, failure=failure)

    @property
    def indexes(self) -> tuple[GraphIndex, GraphIndex]:
        return index_of(self.trial.reference.model), index_of(self.trial.candidate.model)

    @functools.cached_property
    def summary(self) -> Summary:
        found = Summary.of_sample(self.index, self.sample)
        if self.results is not None:
            found += Summary.of_results(self.index, self.sample, self.results, self._random_node(self.results))
        if self.audits is not None:
            labels = self.trial.reference.side.label, self.trial.candidate.side.label
            found += Summary.of_audits(self.index, self.audits, self.indexes, labels)
        if self.failure is not None:
            found.failures = {(self.index, self.failure.provider): self.failure}
        return found

    def _random_node(self, results: Results) -> str | None:
        """One that lies behind every change, if there is a change."""
        outputs = self.trial.own_outputs(results.changed_outputs)
        nodes = [self.indexes[-1].random_node_behind(name) for name in outputs]
        return nodes[0] if nodes and all(nodes) and len(outputs) == len(set(results.changed_outputs)) else None


def rank_of(index: int, summary: Summary) -> tuple[Any, ...]:
    """From one sample's summary. The most telling sample ranks highest; of those with a fault, that is the first."""
    found = verdict(summary)
    badness = summary.results[index].badness if summary.results and found != "fault" else ()
    return get_args(Verdict).index("drift" if found == "flip" else found), badness, -index
