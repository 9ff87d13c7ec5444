"""`onnxval ops`: many cases on several providers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from onnxval.errors import InputError
from onnxval.runtimes import Kernels, Provider, parse_provider, parse_providers
from onnxval.runtimes.registry import DEFAULT_PROVIDERS, KERNEL_PROVIDER
from onnxval.sweeps.cases import Bench, select_cases
from onnxval.sweeps.results import SweepReport
from onnxval.workers import open_provider
from onnxval.workers.availability import working_providers
from onnxval_models.operators import OPERATORS

if TYPE_CHECKING:
    from onnxval.pipeline.request import Progress, Tolerance


def sweep(
    selectors: Sequence[str] = (),
    providers: str | Sequence[str] | None = None,
    *,
    kernels: Kernels = None,
    random: int = 0,
    seed: int = 0,
    exact: bool = False,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> SweepReport:
    """Without selectors: the operators that `kernels` replaces, or else all."""
    cases = select_cases(selectors, random, seed)
    bench = open_bench(providers, kernels, exact, timeout)
    if not selectors:
        names = [name for name, operator in OPERATORS.items() if kernels is None or operator.op_type in bench.replaced]
        cases = select_cases(names, random, seed)
    if kernels is not None and not any(case.operator.op_type in bench.replaced for case in cases):
        raise InputError(
            f"none of these cases calls the given kernel for {', '.join(sorted(bench.replaced))}: "
            "name its operator, or test it in a model with `onnxval compare`"
        )
    report = SweepReport(bench.providers[0], list(bench.providers[1:]), exact=exact)
    with ExitStack() as stack:
        opened = [stack.enter_context(open_provider(label, kernels)) for label in bench.providers]
        report.providers = {provider.label: provider.info() for provider in opened}
    for done, case in enumerate(cases):
        if progress is not None:
            progress(case.id, done, len(cases))
        report.results += bench.run(case)
    return report


def open_bench(
    providers: str | Sequence[str] | None,
    kernels: Kernels,
    exact: bool = False,
    timeout: float | None = None,
    **gate: Tolerance,
) -> Bench:
    labels = provider_labels(providers, kernels)
    if len(labels) < 2 or len(set(labels)) < len(labels):
        others = "cpu,reference" if providers is None else "cpu,triton"  # by default, triton would be among them
        raise InputError(f"a sweep needs two or more different providers, not {','.join(labels)}: try {others}")
    return Bench(labels, kernels, _replaced(kernels), exact, timeout, **gate)


def provider_labels(providers: str | Sequence[str] | None, kernels: Kernels) -> list[str]:
    """By default, cpu and triton for kernels; otherwise those of cpu, cuda and triton that work here."""
    if providers is None:
        return working_providers() if kernels is None else [DEFAULT_PROVIDERS[0], KERNEL_PROVIDER]
    return [str(runtime) for runtime in parse_providers(providers, kernels)]


def _replaced(kernels: Kernels) -> frozenset[str]:
    if kernels is None or isinstance(kernels, Mapping):
        return frozenset(name.rpartition(".")[2] for name in kernels or ())
    from onnxval.interpreter.user_kernels import load_kernels

    # Opening the provider chooses between Triton's compiler and its interpreter, which must precede the import.
    with Provider(parse_provider(KERNEL_PROVIDER)):
        return frozenset(entry.op_type for entry in load_kernels(kernels))
