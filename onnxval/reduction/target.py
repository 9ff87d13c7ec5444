"""Which divergence of a report to reduce, and between which two providers."""

from __future__ import annotations

from dataclasses import dataclass

from onnxval.errors import ProviderError
from onnxval.judge.trace import CANDIDATE, REFERENCE
from onnxval.providers import ProviderSpec, parse_provider
from onnxval.reduction.result import NothingToReduce, NotReproduced
from onnxval.report import Comparison, Divergence, Report

FAULTS = ("kernel", "optimizer", "model", "nondeterminism")
# With --exact, the cause of a difference in bits that is within every allowance.
ROUNDING = "rounding"
_STAND_INS = ("cpu:opt=none", "reference")


@dataclass(frozen=True)
class Target:
    """`role` is the side to blame, which runs on `blamed`. `other` gives the reproducer's expected outputs."""

    divergence: Divergence
    role: int
    blamed: ProviderSpec
    other: ProviderSpec

    @property
    def cause(self) -> str:
        return self.divergence.cause


def worst_position(report: Report) -> int:
    return [comparison.verdict for comparison in report.comparisons].index(report.verdict)


def targets_of(report: Report) -> list[Target]:
    """There are two only where twins ran on one provider, whose label does not tell them apart."""
    comparison = report.comparisons[worst_position(report)]
    divergence = _divergence(comparison, report)
    labels = {CANDIDATE: comparison.candidate, REFERENCE: comparison.reference}
    roles = [role for role, label in labels.items() if label == divergence.provider]
    if divergence.cause == "model" or report.against is None:
        roles = roles[:1]
    targets = []
    for role in roles:
        blamed, other = parse_provider(labels[role]), parse_provider(labels[1 - role])
        if other.name == "recorded" or (other == blamed and divergence.cause != "model"):
            other = next(spec for spec in map(parse_provider, _STAND_INS) if spec != blamed)
        targets.append(Target(divergence, role, blamed, other))
    return targets


def _divergence(comparison: Comparison, report: Report) -> Divergence:
    found = comparison.first_divergent
    if comparison.verdict != "fault" and comparison.failure is not None:
        failure = comparison.failure
        raise ProviderError(
            f"{failure.message} (a provider that fails is not a divergence, so nothing was reduced)",
            failure.kind,
            failure.node,
            failure.provider,
        )
    if report.exit_code != 1:
        raise NothingToReduce(f"nothing to reduce: the verdict is {comparison.verdict} ({comparison.summary})")
    if report.against is not None and (found is None or found.cause not in FAULTS):
        where = f" at {found.node}" if found else ""
        raise NotReproduced(
            f"the verdict is {comparison.verdict}{where}, and no node of either model is wrong: the difference builds "
            "up across the twin, so no piece of it shows it. `onnxval compare` lists the nodes that add the most"
        )
    if found is None:
        node = next((node for node in comparison.nodes if node.name == comparison.first_difference), None)
        if node is None:
            raise NotReproduced("the outputs differ, but no node could be compared: record every tensor")
        region = node.region or [node.name]
        return Divergence(
            node.name, node.op_type, region, comparison.candidate, ROUNDING, description="its bits differ"
        )
    if found.cause == "amplified":
        raise NotReproduced(
            f"no node is wrong: the model amplifies rounding, most of it from {found.node}, so no piece of it shows "
            "the drift. `onnxval compare -v` shows where the error grows"
        )
    return found
