"""Outputs that fit more than one reading."""

from __future__ import annotations

from dataclasses import dataclass

from onnxval.detections.outcome import Outcome, Values
from onnxval.detections.sets import SetReader

_MOST_FLAGS_SHOWN = 3


@dataclass
class RivalReadings:
    """Every reading that a sample bears out is checked, so that no wrong pick can hide a change."""

    # The likeliest first. All account for the same outputs.
    readers: list[SetReader]

    @property
    def outputs(self) -> list[str]:
        return self.readers[0].outputs

    def compare(self, inputs: Values, reference_outputs: Values, candidate_outputs: Values) -> Outcome:
        readers = [each for each in self.readers if each.format.fits(reference_outputs)] or self.readers[:1]
        outcomes = [each.compare(inputs, reference_outputs, candidate_outputs) for each in readers]
        if len(readers) == 1:
            return outcomes[0]
        shown = max(range(len(readers)), key=lambda at: _gravity(outcomes[at]))
        outcome, flags = outcomes.pop(shown), [each.format.flag for each in readers]
        first = flags.pop(shown)
        for flag, other in zip(flags, outcomes, strict=True):
            outcome.aligned |= {_read_as(part, flag): pair for part, pair in other.aligned.items()}
        others = " or ".join(flags) if len(flags) < _MOST_FLAGS_SHOWN else f"{flags[0]}, among others"
        outcome.report.assumed = (
            f"{len(readers)} readings fit and each was checked; choose with --detections {first} (shown) or {others}"
        )
        return outcome


def _gravity(outcome: Outcome) -> tuple[bool, bool]:
    """A gate may excuse a box that only moved, so a reading in which more happened goes first."""
    return any(change.kind != "moved" for change in outcome.report.changes), outcome.changed


def _read_as(part: str, flag: str) -> str:
    return f"{part[:-1]}, read as {flag})" if part.endswith(")") else f"{part} (read as {flag})"
