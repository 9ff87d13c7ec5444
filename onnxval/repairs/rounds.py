"""Searching on some of the samples, and checking on the others."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxval.comparison.acceptance import Gates
from onnxval.repairs.result import Check
from onnxval.repairs.search import Search

_MOST_SEARCHED = 64
_MOST_FAILURES = 2
# After each failure, the search allows itself this much of what the gates allow.
_SLACK_LEFT = 2 / 3


@dataclass(frozen=True)
class Split:
    """Samples by index. They alternate, since neighbours in a folder are often alike."""

    searched: list[int]
    held_out: list[int]

    @classmethod
    def of(cls, count: int) -> Split:
        searched = list(range(0, count, max(2, -(-count // _MOST_SEARCHED))))
        return cls(searched, sorted(set(range(count)) - set(searched)))

    def learning_from(self, failed: int) -> Split:
        """The search gets half of the held-out samples, with the one that failed."""
        others = [index for index in self.held_out if index != failed]
        moved = {failed, *others[1::2][:_MOST_SEARCHED]}
        return Split(sorted([*self.searched, *moved]), [index for index in others if index not in moved])


@dataclass(frozen=True)
class Found:
    """`kept` is None if no model holds on the searched samples. `failed` are the earlier rounds' held-out checks."""

    split: Split
    kept: list[str] | None
    held_out: Check | None
    failed: tuple[Check, ...]


def search_and_check(search: Search, split: Split, names: list[str]) -> Found:
    """If the fewest nodes fail on the held-out samples, the next round learns from half of those."""
    kept: list[str] | None = []
    failed: list[Check] = []
    while True:
        kept = search.enough(split.searched, kept or ())
        if kept is None:
            return Found(split, None, None, tuple(failed))
        kept = search.fewest(kept, split.searched)
        check = search.check(kept, split.held_out, in_full=True) if split.held_out else None
        if check is None or check.holds or len(split.held_out) < 2 or len(failed) == _MOST_FAILURES:
            return Found(split, kept, check, tuple(failed))
        failed.append(check)
        worst = next((index for index in split.held_out if names[index] == check.worst), split.held_out[0])
        split, search.gates = split.learning_from(worst), _with_margin(search.gates)


def _with_margin(gates: Gates) -> Gates:
    """A share that only just passes on some samples fails on others about half of the time."""
    return replace(
        gates,
        min_recall=gates.min_recall and 1 - (1 - gates.min_recall) * _SLACK_LEFT,
        max_changed=gates.max_changed and gates.max_changed * _SLACK_LEFT,
        max_map_drop=gates.max_map_drop and gates.max_map_drop * _SLACK_LEFT,
    )
