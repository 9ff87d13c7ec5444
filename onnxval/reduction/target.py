"""Which divergence of a report to reduce, and between which two providers."""

from __future__ import annotations

from dataclasses import dataclass

from onnxval.errors import ProviderError
from onnxval.experiments.trial import Trial
from onnxval.pairing.trace import CANDIDATE, REFERENCE
from onnxval.reduction.result import NothingToReduce, NotReproduced
from onnxval.report import Comparison, Divergence, Report
from onnxval.runtimes import Runtime, parse_provider
from onnxval.runtimes.registry import STAND_INS

FAULTS = ("kernel", "optimizer", "model", "nondeterminism")
# With --exact, the cause of a difference in bits that is within every allowance.
ROUNDING = "rounding"


@dataclass(frozen=True)
class Target:
    """`role` is the side to blame, which runs on `blamed`. `other` gives the reproducer's expected outputs."""

    divergence: Divergence
    role: int
    blamed: Runtime
    other: Runtime

    @property
    def cause(self) -> str:
        return self.divergence.cause


def worst_position(report: Report) -> int:
    return [comparison.verdict for comparison in report.comparisons].index(report.verdict)


def targets_of(report: Report, trial: Trial | None) -> list[Target]:
    """There are two only where twins ran on one provider, whose label does not tell them apart."""
    comparison = report.comparisons[worst_position(report)]
    divergence = _divergence(comparison, report)
    assert trial is not None
    roles = [role for role in (CANDIDATE, REFERENCE) if trial.runs[role].side.label == divergence.provider]
    if divergence.cause == "model" or report.against is None:
        roles = roles[:1]
    targets = []
    for role in roles:
        blamed, other = trial.runs[role].runtime, trial.runs[1 - role].runtime
        if not other.can_rerun or (other == blamed and divergence.cause != "model"):
            stand_ins = (parse_provider(text, libraries=blamed.libraries) for text in STAND_INS)
            other = next(runtime for runtime in stand_ins if runtime != blamed)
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
            "up over many nodes, so no piece of it shows it. `onnxval compare` lists the nodes that add the most"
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
