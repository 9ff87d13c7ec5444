"""The pass over all samples. Each one's summary comes from a checkpoint, from a cluster, or from a run here.

Only the most telling samples stay in memory. Any other that is needed later is read and run again.
"""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from onnxval.comparison.summary import Summary
from onnxval.errors import InputError
from onnxval.load.samples import Entry, Sample, Unreadable
from onnxval.load.spool import Spool
from onnxval.pipeline.cases import Case, rank_of
from onnxval.pipeline.checkpoint import Checkpoint
from onnxval.pipeline.cluster import Cluster
from onnxval.pipeline.data_set import DataSet
from onnxval.pipeline.running import OpenSides, Runs
from onnxval.workers.runner import Runner

_MOST_IN_MEMORY = 16
# Waits for one sample, and gives what each candidate made of it.
Pending = Callable[[], Mapping[Runner, Case | Summary]]


@dataclass
class Candidate:
    """What is remembered of one candidate's samples. `telling` has the ranks of the most telling, the least first."""

    runner: Runner
    summary: Summary = field(default_factory=Summary)
    ranks: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    telling: list[tuple[bool, tuple[Any, ...], int]] = field(default_factory=list)
    cases: dict[int, Case] = field(default_factory=dict)
    has_ended: bool = False

    def add(self, case: Case, most: int) -> None:
        self.cases[case.index] = case
        self.add_summary(case.index, case.summary, most)

    def add_summary(self, index: int, summary: Summary, most: int) -> None:
        self.summary += summary
        self.has_ended |= not summary.compared
        if not summary.names:
            return
        rank = rank_of(index, summary)
        self.ranks[index] = rank = max(rank, self.ranks.get(index, rank))
        self.telling = [each for each in self.telling if each[-1] != index]
        # The sample on which a side failed is always among them, since its audit says where.
        bisect.insort(self.telling, (not summary.compared, rank, index))
        del self.telling[:-most]
        self.cases = {at: self.cases[at] for *_, at in self.telling[-_MOST_IN_MEMORY:] if at in self.cases}

    @property
    def most_telling(self) -> list[int]:
        return [index for *_, index in reversed(self.telling)]


class Sampler(ExitStack):
    """`inspected` is the number of samples to audit, or None for all."""

    def __init__(self, sides: OpenSides, data: DataSet, inspected: int | None):
        super().__init__()
        self.sides, self.data, self.request = sides, data, sides.request
        self.candidates = [Candidate(runner) for runner in sides.runners[1:]]
        self.unreadable: dict[str, str] = {}
        if inspected and _MOST_IN_MEMORY < (data.source.count or 0) <= inspected:
            inspected = None  # Judging each as it comes spares a second run of those that do not stay in memory.
        self._audits_all = inspected is None
        self._most = _MOST_IN_MEMORY if inspected is None else max(inspected, 1)
        self._recordings = [each for each in sides.runners if not each.provider.runtime.can_rerun]
        self._entries: dict[int, Entry] = {}
        self._spool = self.enter_context(closing(Spool())) if data.source.is_stream else None

    def run(self, first_runs: Runs) -> None:
        request, sides, data = self.request, self.sides, self.data
        first = first_runs[sides.reference].result()
        outputs = first.outputs if first else None
        if outputs is not None:
            sides.choose_reader(data.first.arrays, outputs)
        first_runs = {each: first_runs[each] for each in sides.runners}
        with ExitStack() as stack:
            checkpoint = None if request.checkpoint is None else stack.enter_context(closing(Checkpoint(sides, data)))
            cluster = None
            if request.cluster is not None and outputs is not None:
                cluster = stack.enter_context(Cluster(sides, data.first.arrays, outputs, self._audits_all))
            # Later samples are already under way while one's outputs are compared, so no worker waits.
            queue: deque[tuple[int, Entry, Pending]] = deque()
            for index, entry in data.entries:
                runs = first_runs if index == data.first_index else None
                queue.append((index, entry, self._start(index, entry, runs, checkpoint, cluster)))
                if len(queue) > (cluster.capacity if cluster else 1):
                    self._finish(*queue.popleft(), checkpoint)
                if not self._live():
                    break
            else:
                if checkpoint:
                    checkpoint.check_count(index + 1)
            while queue and self._live():
                self._finish(*queue.popleft(), checkpoint)
        sides.settle()

    def _live(self) -> list[Runner]:
        return [candidate.runner for candidate in self.candidates if not candidate.has_ended]

    def _start(
        self, index: int, entry: Entry, runs: Runs | None, checkpoint: Checkpoint | None, cluster: Cluster | None
    ) -> Pending:
        live = self._live()
        saved = checkpoint.load(index, entry) if checkpoint else {}
        if runs is None and all(runner in saved for runner in live):
            # A recording without inputs gives its samples in turn.
            for runner in self._recordings:
                self.sides.run(runner, entry.read())
            return lambda: saved
        # The first sample is always run here. What an earlier run found in a sample stands too.
        for candidate in (each for each in self.candidates if each.runner in saved):
            candidate.add_summary(index, saved[candidate.runner], self._most)
        try:
            sample = self.data.first if runs else entry.read()
        except InputError as error:
            # Once one file has fitted the model, another that does not costs only itself.
            if self._recordings or not (isinstance(error, Unreadable) or self.data.source.files):
                raise
            self.unreadable[entry.name] = str(error)
            return dict
        if cluster and runs is None:
            return cluster.submit(index, sample, live)
        started = self.sides.start(index, sample, live, self._audits_all, runs)
        return lambda: {runner: self.sides.finish(started, runner) for runner in self._live()}

    def _finish(self, index: int, entry: Entry, pending: Pending, checkpoint: Checkpoint | None) -> None:
        found, summaries, is_telling, has_changed = pending(), {}, False, False
        for candidate in (each for each in self.candidates if each.runner in found and not each.has_ended):
            if isinstance(outcome := found[candidate.runner], Case):
                candidate.add(outcome, self._most)
            else:
                candidate.add_summary(index, outcome, self._most)
            summaries[candidate.runner] = outcome.summary if isinstance(outcome, Case) else outcome
            is_telling |= index in candidate.most_telling
            has_changed |= index in candidate.summary.changed
        if checkpoint:
            checkpoint.save(index, entry, summaries)
        if self._spool is None:
            self._entries |= {index: entry} if is_telling or has_changed else {}
        elif is_telling or (has_changed and not self._spool.is_full):
            self._entries[index] = self._spool.keep(entry.read())
        self.request.announce("running samples", index + 1, self.data.source.count)

    def sample(self, index: int) -> Sample | None:
        """A telling or a changed one, unless there was no room for it or its file has gone."""
        try:
            return self._entries[index].read() if index in self._entries else None
        except Unreadable:
            return None

    def case(self, candidate: Candidate, index: int) -> Case | None:
        """From memory, or else run again, and then without its audits."""
        if index in candidate.cases:
            return candidate.cases[index]
        if (sample := self.sample(index)) is None:
            return None
        found = self.sides.finish(self.sides.start(index, sample, [candidate.runner], audit=False), candidate.runner)
        self.sides.settle()
        if isinstance(found, Case) and (doubt := candidate.summary.not_repeated(index, found.results)):
            candidate.summary.doubts.setdefault(doubt, index)
        candidate.summary += found.summary if isinstance(found, Case) else found
        return found if isinstance(found, Case) else None

    def audit_most_telling(self) -> None:
        wanted = [] if self._audits_all else [(each, each.most_telling) for each in self.candidates]
        for index in dict.fromkeys(index for _, indexes in wanted for index in indexes):
            found = [(each, self.case(each, index)) for each, indexes in wanted if index in indexes]
            audited = self.sides.audited({each.runner: case for each, case in found if case})
            for candidate in (each for each in self.candidates if each.runner in audited):
                candidate.add(audited[candidate.runner], self._most)

    def sample_notes(self) -> list[str]:
        fullest = max((candidate.summary for candidate in self.candidates), key=lambda summary: len(summary.names))
        return fullest.sample_notes() if fullest.names else self.data.first.notes
