"""`onnxval ops`: many cases on several providers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from onnxval.errors import InputError
from onnxval.runtimes import Kernels, parse_providers
from onnxval.runtimes.registry import DEFAULT_PROVIDERS, KERNEL_PROVIDER
from onnxval.sweeps.cases import Bench, select_cases
from onnxval.sweeps.kernel_cases import KernelCases, kernel_cases
from onnxval.sweeps.results import HOW_TO_TEST, SweepReport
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
    cases = cases or select_cases(default_selectors(bench.given if kernels is not None else None), random, seed)
    if kernels is not None and not any(map(bench.calls_kernel, cases)):
        called = ", ".join(default_selectors(bench.given))
        raise InputError(f"none of these cases calls the given kernels: name {called}, or no operator at all")
    report = SweepReport(bench.providers[0], list(bench.providers[1:]), exact=exact)
    report.without_cases = list(bench.given.without_cases)
    with ExitStack() as stack:
        opened = [stack.enter_context(open_provider(label, kernels)) for label in bench.providers]
        report.providers = {provider.label: provider.info() for provider in opened}
    for done, case in enumerate(cases):
        if progress is not None:
            progress(case.id, done, len(cases))
        report.results += bench.run(case)
    return report


def default_selectors(given: KernelCases | None) -> list[str]:
    """The operators that the user's kernels replace or, if none were given, all."""
    if given is not None and not given.operators:
        lacking = " or ".join(given.without_cases) or "an empty list of kernels"
        raise InputError(f"there are no cases for {lacking}: {HOW_TO_TEST}")
    return list(OPERATORS if given is None else given.operators)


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
    return Bench(labels, kernels, kernel_cases(kernels), exact, timeout, **gate)


def provider_labels(providers: str | Sequence[str] | None, kernels: Kernels) -> list[str]:
    """By default, cpu and triton for kernels; otherwise those of cpu, cuda and triton that work here."""
    if providers is None:
        return working_providers() if kernels is None else [DEFAULT_PROVIDERS[0], KERNEL_PROVIDER]
    return [str(runtime) for runtime in parse_providers(providers, kernels)]
