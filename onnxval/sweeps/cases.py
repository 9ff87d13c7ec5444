"""Running one case on a candidate, and saying what came of it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxval.errors import InputError
from onnxval.load.model import CUSTOM_DOMAIN, load_model
from onnxval.load.samples import Sample
from onnxval.pipeline.api import compare
from onnxval.pipeline.request import Tolerance
from onnxval.report import Comparison
from onnxval.runtimes import Kernels, Runtime, parse_provider
from onnxval.runtimes.session import USER_KERNEL
from onnxval.runtimes.triton.runtime import TritonRuntime
from onnxval.sweeps.kernel_cases import KernelCases
from onnxval.sweeps.policies import CrossCheck
from onnxval.sweeps.results import CaseResult
from onnxval.sweeps.wording import describe_comparison
from onnxval_models.operators import Case, find_cases

# Some kernels are registered for an operator, and then refuse a mode of it when they run.
_REFUSAL = re.compile(r"only supports|not supported|does not support|not implemented", re.IGNORECASE)


def select_cases(selectors: Sequence[str], random: int = 0, seed: int = 0) -> list[Case]:
    try:
        found = [case for selector in selectors for case in find_cases(selector, random, seed)]
    except ValueError as error:
        raise InputError(str(error)) from error
    return list({case.id: case for case in found}.values())


def kernels_for(case: Case, kernels: Kernels) -> Kernels:
    """A function for one of onnxval's own operators may be given without the domain."""
    if not isinstance(kernels, Mapping):
        return kernels
    custom = {node.op_type for node in case.model.graph.node if node.domain == CUSTOM_DOMAIN}
    return {f"{CUSTOM_DOMAIN}.{name}" if name in custom else name: function for name, function in kernels.items()}


@dataclass(frozen=True)
class Bench:
    """The providers that cases run on, the first being the reference."""

    providers: Sequence[str]
    kernels: Kernels = None
    # For these operators only the user's kernel counts as the triton provider's.
    given: KernelCases = field(default_factory=KernelCases)
    exact: bool = False
    timeout: float | None = None
    atol: Tolerance = None
    rtol: Tolerance = None

    def calls_kernel(self, case: Case) -> bool:
        return case.operator.name in self.given.operators

    def runtimes(self, case: Case, labels: Sequence[str] | None = None) -> list[Runtime]:
        """A case calls just one of the user's kernels, so these do not hold the idle ones against it."""
        parsed = (parse_provider(label, kernels_for(case, self.kernels)) for label in labels or self.providers)
        return [each.for_operator_cases() if isinstance(each, TritonRuntime) else each for each in parsed]

    def run(self, case: Case) -> list[CaseResult]:
        report = compare(
            case.model,
            self.runtimes(case),
            case.inputs,
            detections="none",
            explain=False,
            atol=self.atol,
            rtol=self.rtol,
            timeout=self.timeout,
        )
        return [self._result(case, comparison) for comparison in report.comparisons]

    def lacks_kernel(self, case: Case, provider: str, ran_on: str | None) -> bool:
        runtime = parse_provider(provider)
        if runtime.takes_kernels and self.calls_kernel(case):
            return ran_on != USER_KERNEL
        # A function that ORT expanded ran on "cpu or cuda": its shape arithmetic stays on the CPU.
        return runtime.name not in (ran_on or "").split(" or ")

    def _result(self, case: Case, comparison: Comparison) -> CaseResult:
        result = CaseResult(case.operator.name, case.name, comparison.candidate, comparison.verdict)
        result.replay = self._replay(case, comparison)
        if (failure := comparison.failure) is not None and comparison.verdict == "error":
            built_in = not parse_provider(failure.provider).takes_kernels
            refused = failure.kind == "error" and built_in and _REFUSAL.search(failure.message)
            result.outcome = "unsupported" if refused or failure.kind == "unsupported" else "error"
            result.blamed, result.description = failure.provider, failure.message
            return result
        node = next(node for node in comparison.nodes if node.op_type == case.operator.op_type)
        result.ran_on = node.ran_on
        for provider, ran_on in ((comparison.reference, node.reference_ran_on), (comparison.candidate, node.ran_on)):
            if self.lacks_kernel(case, provider, ran_on):
                result.outcome, result.blamed = "unsupported", provider
                result.description = f"{provider} has no kernel for this case: it fell back to {ran_on}"
                return result
        result.max_ulps = max(difference.max_ulps for difference in comparison.outputs)
        result.allowance_used = max((each.own.allowance_used for each in comparison.nodes if each.own), default=0.0)
        if result.outcome != "identical":
            result.description = describe_comparison(comparison, self.exact)
        if result.outcome == "fault" and comparison.first_divergent is not None:
            result.blamed = comparison.first_divergent.provider
        elif result.outcome != "identical" and (problem := self._cross_check(case, comparison)):
            result.outcome, result.blamed, result.description = "fault", comparison.candidate, problem
        return result

    def _cross_check(self, case: Case, comparison: Comparison) -> str | None:
        if case.operator.cross_check is None:
            return None
        from onnxval.sweeps.outputs import Policy, check_outputs  # imports torch

        policy = Policy(cross_check=CrossCheck.at(case.operator.cross_check))
        pair, sample = self.runtimes(case, [comparison.reference, comparison.candidate]), Sample(case.id, case.inputs)
        checked = check_outputs(load_model(case.model), pair, [sample], policy, timeout=self.timeout)
        return next((text for _, text in checked.problems), None)

    def _replay(self, case: Case, comparison: Comparison) -> str:
        """Kernels that were given as functions have no command line."""
        words = ["onnxval", "ops", case.id, "--providers", f"{comparison.reference},{comparison.candidate}"]
        if self.kernels is not None and any(
            parse_provider(each).takes_kernels for each in (comparison.reference, comparison.candidate)
        ):
            if not isinstance(self.kernels, str | os.PathLike):
                return ""
            words += ["--kernels", os.fspath(self.kernels)]
        return shlex.join(words + ["--exact"] * self.exact)
