"""The search for the fewest nodes to leave in float32: rank them, keep the first that suffice, then drop the idle."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from onnxval.comparison.acceptance import Gates
from onnxval.experiments.damages import damages_by_part
from onnxval.experiments.minimise import pruned, shortest_prefix
from onnxval.numerics.damage import NOTABLE, Damage
from onnxval.pairing.conversion import Conversion
from onnxval.repairs.checking import Checker
from onnxval.repairs.result import Check
from onnxval.repairs.trial_models import TrialModels

# How many of the most damaged nodes are tried, before effects are measured.
_FIRST_GUESSES = 1, 4, 16
_MOST_SPLITS = 20
_SAMPLES_FOR_EFFECTS = 2
# A group with this share of the largest effect is not worth splitting.
_NEGLIGIBLE = 0.1


class Search:
    """Models go by the names of the conversion's parts that they keep. `trials` counts those that were run.

    `most_trials` limits only the dropping of nodes, which can end at any time with a model that holds.
    """

    def __init__(
        self,
        conversion: Conversion,
        checker: Checker,
        scratch: Path,
        budget: int,
        most_trials: int,
        announce: Callable[[str], None],
    ):
        self._conversion, self._checker, self._budget, self._announce = conversion, checker, budget, announce
        self._models = TrialModels(conversion, scratch)
        self._most_trials, self.trials = most_trials, 0
        self._checks: dict[tuple[frozenset[str], tuple[int, ...], Gates], Check] = {}
        self.gates = checker.gates
        self._ranking: list[str] | None = None
        self.damages: dict[str, list[Damage]] = {}

    def check(self, kept: Collection[str], samples: Sequence[int], in_full: bool = False) -> Check:
        """One `in_full` is for the report, and so by the user's own gates."""
        gates = self._checker.gates if in_full else self.gates
        key = frozenset(kept), tuple(samples), gates
        if key not in self._checks:
            self._count(f"{len(kept):,} of {len(self._conversion.parts):,} nodes in float32")
            self._checks[key] = self._checker.check(self._models.keeping(kept), samples, gates, in_full)
        return self._checks[key]

    def without(self, name: str, kept: Collection[str], samples: Sequence[int]) -> Check | None:
        """If converting this one of the kept nodes has been tried."""
        return self._checks.get((frozenset(kept) - {name}, tuple(samples), self.gates))

    def enough(self, samples: Sequence[int], start: Sequence[str] = ()) -> list[str] | None:
        """Nodes that suffice, the most needed first, among them `start`. None if not even all of them do."""

        def suffices(added: list[str]) -> bool:
            return self.check([*start, *added], samples).holds

        if suffices([]):
            return list(start)
        by_damage = [name for name in self._by_damage(samples) if name not in start]
        suspects = [name for name in by_damage if self._damage(name) > NOTABLE]
        for guess in (suspects[:count] for count in _FIRST_GUESSES):
            if suffices(guess):
                return [*guess, *start]
        if self._ranking is None and not suffices(by_damage):
            return None
        self._ranking = self._ranking or self._by_effect(samples)
        ranked = [name for name in self._ranking if name not in start]
        enough = next((ranked[:count] for count in _doubling(len(ranked)) if suffices(ranked[:count])), None)
        if enough is None:
            return None
        known = len(enough) // 2
        added = enough[:known] + shortest_prefix(enough[known:], lambda more: suffices(enough[:known] + more))
        return [*start, *added]

    def fewest(self, kept: Sequence[str], samples: Sequence[int]) -> list[str]:
        def suffices(chosen: list[str]) -> bool:
            is_known = (frozenset(chosen), tuple(samples), self.gates) in self._checks
            return (is_known or self.trials < self._most_trials) and self.check(chosen, samples).holds

        return pruned(kept, suffices)

    def _count(self, activity: str) -> None:
        self.trials += 1
        self._announce(f"trial {self.trials}: {activity}")

    def _damage(self, name: str) -> float:
        return self.damages[name][0].size if self.damages[name] else 0.0

    def _by_damage(self, samples: Sequence[int]) -> list[str]:
        """On the sample that has changed most. Among equals, the first in the graph leads."""
        self._announce("measuring what the conversion does to each tensor")
        _, run = self._checker.sample(self._checker.worst_first(samples)[0])
        for name, damages in damages_by_part(self._conversion, run, self._budget).items():
            self.damages[name] = sorted([*self.damages.get(name, ()), *damages], key=lambda each: -min(each.size, 1.0))
        return sorted(self.damages, key=lambda name: -min(self._damage(name), 1.0))

    def _by_effect(self, samples: Sequence[int]) -> list[str]:
        """A small error may matter most. So runs of nodes are converted alone, and the worst run is split again."""
        parts, worst = list(self._conversion.parts), self._checker.worst_first(samples)[:_SAMPLES_FOR_EFFECTS]

        def measured(group: list[str]) -> tuple[float, list[str]]:
            self._count(f"the effect of converting {len(group):,} nodes alone")
            return -self._checker.effect(self._models.keeping(set(parts) - set(group)), worst), group

        waiting, single = [(0.0, parts)], list[tuple[float, list[str]]]()
        for _ in range(_MOST_SPLITS):
            if not waiting or (single and waiting[0][0] > _NEGLIGIBLE * min(single)[0]):
                break
            _, group = heapq.heappop(waiting)
            for half in filter(None, (group[: len(group) // 2], group[len(group) // 2 :])):
                heapq.heappush(waiting if len(half) > 1 else single, measured(half))
        # Independent errors add in squares.
        shares = {name: effect**2 / len(group) for effect, group in waiting + single for name in group}
        return sorted(parts, key=lambda name: (-shares[name], -self._damage(name)))


def _doubling(most: int) -> Iterator[int]:
    yield from (2**power for power in range(most.bit_length()) if 2**power < most)
    yield most
