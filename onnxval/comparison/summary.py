"""What is known of one candidate over its samples. Summaries merge, in any order and any number of times."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, fields, replace
from typing import Any

from onnxval.audit.findings import Audit, Unknown, Wrong
from onnxval.audit.graph_index import GraphIndex
from onnxval.comparison.gate import Results
from onnxval.comparison.sample_result import Explanation, SampleResult
from onnxval.comparison.wording import count, of_unfit, some
from onnxval.load.samples import Sample
from onnxval.report import Coverage, Divergence, Failure, Flip

_MOST_NEAR_FLIPS = 10
_MOST_DETAILED = 300
# Kernels that sum in no fixed order give other errors on each run, but not so many times smaller, or above this.
_VARIATION, _ROUNDING = 10, 2.0**-17


@dataclass
class Summary:
    """Samples go by their index. Sets merge by union, and mappings keep one value for each key."""

    names: dict[int, str] = field(default_factory=dict)
    compared: set[int] = field(default_factory=set)
    # The samples with other bits anywhere, with any detection, with reduced precision at work, with changed results.
    differing: set[int] = field(default_factory=set)
    detecting: set[int] = field(default_factory=set)
    reduced: set[int] = field(default_factory=set)
    changed: set[int] = field(default_factory=set)
    # The changed samples in which every change is a close call, those in which one is not, and those left to chance.
    flipped: set[int] = field(default_factory=set)
    drifted: set[int] = field(default_factory=set)
    random: set[int] = field(default_factory=set)
    audited: set[int] = field(default_factory=set)
    judged: set[int] = field(default_factory=set)
    # The counted nodes that ran, and why some were not judged, by role and name.
    nodes: set[str] = field(default_factory=set)
    unjudged: dict[tuple[bool, str], str] = field(default_factory=dict)
    # For each wrong node, the first sample and the place at which it was found.
    faults: dict[str, tuple[int, int]] = field(default_factory=dict)
    # Each with its first sample: why nothing was really compared, and why a pass would be unfounded.
    voids: dict[str, int] = field(default_factory=dict)
    doubts: dict[str, int] = field(default_factory=dict)
    failures: dict[tuple[int, str], Failure] = field(default_factory=dict)
    near_flips: dict[tuple[int, int], Flip] = field(default_factory=dict)
    # The earliest wrong region, by its sample and place.
    first_fault: dict[tuple[int, int], Divergence] = field(default_factory=dict)
    results: dict[int, SampleResult] = field(default_factory=dict)
    # Every changed sample with its worst change, and the worst samples with their other changes too.
    explanations: dict[int, Explanation] = field(default_factory=dict)
    detailed: dict[int, Explanation] = field(default_factory=dict)
    class_names: dict[int, str] = field(default_factory=dict)
    # By its name, why a sample could not be read; and each remark on one that could.
    unreadable: dict[str, str] = field(default_factory=dict)
    notes: dict[tuple[str, int], int] = field(default_factory=dict)

    def __iadd__(self, other: Summary) -> Summary:
        for each in fields(self):
            ours, theirs = getattr(self, each.name), getattr(other, each.name)
            if isinstance(ours, set):
                ours |= theirs
            else:
                ours |= {key: _one_of(ours[key], value) if key in ours else value for key, value in theirs.items()}
        self.near_flips = dict(sorted(self.near_flips.items(), key=lambda item: item[0])[:_MOST_NEAR_FLIPS])
        self.first_fault = dict(sorted(self.first_fault.items(), key=lambda item: item[0])[:1])
        while len(self.detailed) > _MOST_DETAILED:
            del self.detailed[min(self.detailed, key=lambda sample: (self.detailed[sample].badness, -sample))]
        return self

    def __add__(self, other: Summary) -> Summary:
        merged = Summary(**{each.name: getattr(self, each.name).copy() for each in fields(self)})
        merged += other
        return merged

    @classmethod
    def of_sample(cls, index: int, sample: Sample) -> Summary:
        return cls({index: sample.name}, notes={(note, index): place for place, note in enumerate(sample.notes)})

    @classmethod
    def of_explanation(cls, sample: int, found: Explanation) -> Summary:
        return cls(explanations={sample: replace(found, changes=found.changes[:1])}, detailed={sample: found})

    @classmethod
    def of_results(cls, sample: int, given: Sample, results: Results, random_node: str | None) -> Summary:
        """`random_node` is given if every change lies behind a random node."""
        found = cls.of_explanation(sample, Explanation.of(results)) if results.changed else cls()
        found.compared, found.results = {sample}, {sample: SampleResult.of(given, results)}
        found.differing, found.changed = _only(sample, not results.identical), _only(sample, results.changed)
        if results.outcome is not None:
            report = results.outcome.report
            found.detecting = _only(sample, report.reference or report.candidate)
            named = (each for each in report.reference + report.candidate if each.name)
            found.class_names = {each.label: each.name or "" for each in named if each.label is not None}
            # Decisions outside the graph need no tracing.
            are_close = all(change.decision is not None and change.decision.close for change in report.changes)
            found.flipped = _only(sample, results.changed and are_close and not results.failing)
            found.near_flips = {(sample, place): flip for place, flip in enumerate(results.outcome.near_flips)}
        if results.all_nan:
            found.doubts["all outputs are NaN on both sides"] = sample
        if random_node is not None:
            found.random, found.doubts[f"the results differ through the random node {random_node}"] = {sample}, sample
        return found

    @classmethod
    def of_failure(cls, sample: int, failure: Failure) -> Summary:
        return cls(failures={(sample, failure.provider): failure})

    @classmethod
    def of_audits(
        cls, sample: int, audits: tuple[Audit, Audit], indexes: tuple[GraphIndex, GraphIndex], labels: tuple[str, str]
    ) -> Summary:
        """A node counts as judged only if it was on every side that ran it."""
        found = cls(audited={sample})
        for audit, index, label in zip(audits, indexes, labels, strict=True):
            is_own_graph = index is indexes[-1]
            counted = [name for name in audit.ran_on if not index.nodes[name].uncounted]
            unknown = {name: each for name in counted if isinstance(each := audit.of(name), Unknown)}
            side = Summary(
                nodes=set(counted if is_own_graph else ()),
                unjudged={(is_own_graph, name): f"on {label}: {each.reason}" for name, each in unknown.items()},
                faults={name: (sample, place_in(index, name)) for wrong in audit.wrong for name in wrong.region.nodes},
                first_fault={
                    (sample, place_in(index, each.region.main)): divergence_of(each, label) for each in audit.wrong
                },
                doubts={
                    f"on {label}, {each.reason}": sample
                    for each in audit.findings
                    if isinstance(each, Unknown) and each.failed
                },
            )
            found += side + cls.of_failure(sample, audit.failure) if audit.failure else side
        found.judged = _only(
            sample, not found.failures and not found.doubts and found.coverage().judged >= bool(found.nodes)
        )
        found.doubts |= {
            of_unfit(each.unfit, label): sample for each, label in zip(audits, labels, strict=True) if each.unfit
        }
        return found

    @property
    def failure(self) -> Failure | None:
        return self.failures[min(self.failures)] if self.failures else None

    @property
    def wrong_nodes(self) -> list[str]:
        return sorted(self.faults, key=lambda name: (self.faults[name], name))

    def not_repeated(self, sample: int, again: Results | None) -> str | None:
        """Why an audit of a sample's second run would say nothing of its first, if so."""
        first = self.results.get(sample)
        if first is None or again is None or first.severity <= max(_VARIATION * again.severity, _ROUNDING):
            return None
        return "the sides differed in one run and not in the next, so a kernel may be wrong on some calls"

    def coverage(self, same: frozenset[str] = frozenset()) -> Coverage:
        """`same` are the nodes with equal bits on both sides."""
        unjudged = {name for is_own_graph, name in self.unjudged if is_own_graph} - self.faults.keys()
        total = len(self.names)
        return Coverage(len(self.nodes), len(self.nodes - unjudged), len(unjudged & same), total, len(self.judged))

    def not_judged(self) -> list[str]:
        """A line for each reason, the most common first."""
        by_reason = defaultdict(list)
        for (is_own_graph, name), reason in sorted(self.unjudged.items()):
            if name not in self.faults:
                by_reason[" of the reference model" * (not is_own_graph), reason].append(name)
        ranked = sorted(by_reason.items(), key=lambda item: -len(item[1]))
        return [f"{count(len(names), 'node')}{whose} ({some(names)}) {reason}" for (whose, reason), names in ranked]

    def worst_first(self) -> list[int]:
        """The changed samples."""
        return sorted(self.changed, key=lambda sample: (self.results[sample].badness, -sample), reverse=True)

    def sample_notes(self) -> list[str]:
        """A remark that holds for only some of the samples names them."""
        by_note = defaultdict(list)
        for note, sample in sorted(self.notes, key=lambda key: (key[1], self.notes[key])):
            by_note[note].append(self.names[sample])
        return [note if len(names) == len(self.names) else f"{some(names)}: {note}" for note, names in by_note.items()]


def place_in(index: GraphIndex, node: str) -> int:
    return index.nodes[node].position if node in index.nodes else len(index.nodes)


def divergence_of(wrong: Wrong, provider: str) -> Divergence:
    region = wrong.region
    found = Divergence(region.main, region.op_type, list(region.nodes), provider, wrong.cause)
    found.confirmed, found.description, found.undefined = wrong.confirmed, wrong.description, wrong.undefined
    found.module = wrong.module.name if wrong.module else None
    found.diagnosis = wrong.diagnosis
    return found


def _only(sample: int, condition: object) -> set[int]:
    return {sample} if condition else set()


def _one_of(first: Any, second: Any) -> Any:
    """The choice does not depend on which came first."""
    if isinstance(first, Failure):
        return min(first, second, key=lambda failure: (failure.node is None, repr(failure)))
    if isinstance(first, SampleResult | Explanation):
        return max(first, second, key=lambda each: (each.order, repr(each)))
    return min(first, second, key=repr) if isinstance(first, Flip | Divergence) else min(first, second)
