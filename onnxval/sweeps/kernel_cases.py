"""Which of the operators that have cases a user's kernels stand for, and which of the kernels have none."""

from __future__ import annotations

from dataclasses import dataclass

from onnxval.interpreter.user_kernels import EveryNode, kernels_from
from onnxval.load.model import CUSTOM_DOMAIN
from onnxval.runtimes import Kernels, Provider, parse_provider
from onnxval.runtimes.registry import KERNEL_PROVIDER
from onnxval_models.operators import OPERATORS, Operator


@dataclass(frozen=True)
class KernelCases:
    # The names of the operators whose cases call one of the kernels.
    operators: tuple[str, ...] = ()
    # The other kernels, as "TreeEnsemble" or "the fused kernel layer_norm".
    without_cases: tuple[str, ...] = ()


def kernel_cases(kernels: Kernels) -> KernelCases:
    if kernels is None:
        return KernelCases()
    # Opening the provider chooses between Triton's compiler and its interpreter, which must precede a file's import.
    with Provider(parse_provider(KERNEL_PROVIDER)):
        table = kernels_from(kernels)
    covered = {name: [each for each in table.operators if _calls(OPERATORS[name], each)] for name in OPERATORS}
    lacking = [str(each) for each in table.operators if not any(each in called for called in covered.values())]
    lacking += dict.fromkeys(f"the fused kernel {each}" for each in table.fused)
    return KernelCases(tuple(name for name, called in covered.items() if called), tuple(lacking))


def _calls(operator: Operator, kernel: EveryNode) -> bool:
    """A function for one of onnxval's own operators may be given without the domain."""
    domains = (operator.domain, "") if operator.domain == CUSTOM_DOMAIN else (operator.domain,)
    return kernel.op_type == operator.op_type and kernel.domain in domains
