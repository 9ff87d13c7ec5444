"""What a sweep found: plain data, of which the matrix and the JSON are views."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from onnxval.report import SCHEMA, Comparison, Report, Verdict, without_non_finite, worst_verdict

Outcome: TypeAlias = "Verdict | Literal['unsupported']"
HOW_TO_TEST = "such a kernel is tested inside a model, with `onnxval compare MODEL --kernels FILE`"


@dataclass
class CaseResult:
    """One case on one candidate."""

    operator: str
    case: str
    candidate: str
    outcome: Outcome
    # The provider that is wrong, failed or has no kernel. It may be the reference.
    blamed: str | None = None
    ran_on: str | None = None
    max_ulps: float = 0.0
    # The largest share of its allowance that the candidate's own error takes.
    allowance_used: float = 0.0
    description: str = ""
    replay: str = ""

    def fails(self, exact: bool = False) -> bool:
        return self.outcome not in ("identical", "unsupported") and (
            exact or self.outcome not in ("rounding", "precision")
        )


@dataclass
class SweepReport:
    reference: str
    candidates: list[str]
    results: list[CaseResult] = field(default_factory=list)
    providers: dict[str, dict[str, str]] = field(default_factory=dict)
    exact: bool = False
    # The user's kernels that no case calls, which therefore were not tested.
    without_cases: list[str] = field(default_factory=list)

    def verdict_of(self, candidate: str) -> Verdict:
        """The worst of the cases that it supports; `inconclusive` if there are none."""
        outcomes = [result.outcome for result in self.results if result.candidate == candidate]
        return worst_verdict([outcome for outcome in outcomes if outcome != "unsupported"] or ["inconclusive"])

    @property
    def verdict(self) -> Verdict:
        return worst_verdict(map(self.verdict_of, self.candidates))

    @property
    def exit_code(self) -> int:
        comparisons = [Comparison(self.reference, name, self.verdict_of(name)) for name in self.candidates]
        return Report("ops", comparisons=comparisons, exact=self.exact).exit_code

    def to_dict(self) -> dict[str, Any]:
        heading = {"schema": SCHEMA, "verdict": self.verdict, "exit_code": self.exit_code}
        return dict(without_non_finite(heading | dataclasses.asdict(self)))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False)
