"""Assertions for a test suite.

@pytest.mark.parametrize("case", cases("RoiAlign"))
def test_roi_align(case):
    assert_agree(case, kernels={"RoiAlign": my_roi_align})
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxval.errors import InputError, ProviderError
from onnxval.load.model import Model, ModelSource, load_model
from onnxval.load.samples import Inputs, open_samples
from onnxval.load.tolerances import parse_tolerances
from onnxval.pipeline.api import compare
from onnxval.pipeline.request import Tolerance
from onnxval.report import Comparison, Report
from onnxval.runtimes import Kernels, Runtime, parse_provider
from onnxval.source.runtime import Source
from onnxval.sweeps.cases import Bench, select_cases
from onnxval.sweeps.conformance import conformance_problems
from onnxval.sweeps.outputs import Policy, check_outputs
from onnxval.sweeps.policies import CrossCheck, Levels
from onnxval.sweeps.sweep import open_bench, provider_labels
from onnxval.sweeps.wording import describe_comparison
from onnxval.views.exports import module_rows
from onnxval.views.rows import FEW
from onnxval.views.text import plain
from onnxval_models.operators import OPERATORS, Case

__all__ = ["Case", "UnsupportedCase", "assert_agree", "assert_conforms", "assert_exported", "cases"]

Providers = str | Sequence[str] | None
_SAMPLING = {"iterations", "seed", "input_shapes", "val_range", "preprocess"}


class UnsupportedCase(AssertionError):
    """A provider has no kernel for the case, so nothing was tested."""


def cases(*selectors: str, random: int = 0, seed: int = 0) -> list[Case]:
    """The cases that `RoiAlign`, `Resize/linear-*` or `TopK/all-equal` stand for; all if none is named.

    An operator's name alone also gives `random` generated cases, with the seeds from `seed` on.
    """
    return select_cases(selectors or list(OPERATORS), random, seed)


def assert_agree(
    model: Case | ModelSource | Model,
    providers: Providers = None,
    inputs: Inputs = None,
    *,
    kernels: Kernels = None,
    exact: bool = False,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    levels: int | None = None,
    mean_levels: float | None = None,
    cross_check: str | tuple[float, float, float] | None = None,
    allow_flips: bool = False,
    **options: Any,
) -> None:
    """Raise AssertionError unless the providers agree on a model, or on one of `cases()`.

    The verdict is that of `onnxval.compare`, which takes `atol`, `rtol`, the gates and the other options: every node
    must be right on its own inputs, and the results must hold. `exact` asks for the same bits. `allow_flips` accepts
    changes that were all traced to close calls.

    Either of these judges the outputs instead, and outputs that no tolerance covers must be equal:
    `levels` for integers, on average at most `mean_levels` (a quarter of `levels` if not given);
    `cross_check` ("loose", "medium", "strict" or three ratios), which bounds the error against float64.
    """
    __tracebackhide__ = True
    policy = _policy(atol, rtol, levels, mean_levels, cross_check)
    if (exact and (policy, atol, rtol) != (None, None, None)) or (allow_flips and policy is not None):
        raise InputError("exact takes no tolerance, and allow_flips no levels or cross_check: choose one policy")
    if isinstance(model, Case) and (inputs is not None or options):
        raise InputError(f"a case brings its own model and inputs: leave out {', '.join(options) or 'inputs'}")
    if isinstance(model, Case):
        problems = _case_problems(
            model, open_bench(providers, kernels, exact, atol=atol, rtol=rtol), policy, allow_flips
        )
    elif policy is not None:
        problems = _policy_problems(load_model(model), providers, inputs, kernels, policy, **options)
    else:
        providers = provider_labels(providers, kernels) if kernels is not None else providers
        options |= {"kernels": kernels, "exact": exact, "atol": atol, "rtol": rtol, "allow_flips": allow_flips}
        report = compare(model, providers, inputs, **options)
        problems = [line for each in report.comparisons for line in _comparison_problems(each, report)]
    if problems:
        raise AssertionError("\n".join(map(plain, problems)))


def assert_exported(
    model: ModelSource | Model, source: Source, inputs: Inputs = None, providers: Providers = "cpu", **options: Any
) -> None:
    """Raise AssertionError unless the file computes what the PyTorch module `source` does.

    The other options are those of `onnxval.compare`.
    """
    __tracebackhide__ = True
    report = compare(model, providers, inputs, source=source, **options)
    if problems := [line for each in report.comparisons for line in _comparison_problems(each, report)]:
        raise AssertionError("\n".join(map(plain, problems)))


def assert_conforms(runtime: str | Runtime | type[Runtime]) -> None:
    """Raise AssertionError unless a runtime, given as a provider, an object or a class, can take part in a comparison.

    It must run a small network and be found right at every node, leave its inputs and earlier outputs alone, declare
    its precision, and refuse an unknown operator.
    """
    __tracebackhide__ = True
    given = runtime(runtime.__name__.lower(), {}) if isinstance(runtime, type) else runtime
    if problems := conformance_problems(parse_provider(given) if isinstance(given, str) else given):
        raise AssertionError("\n".join(map(plain, [f"{given} does not conform:", *(f"  {each}" for each in problems)])))


def _policy(
    atol: Tolerance, rtol: Tolerance, levels: int | None, mean_levels: float | None, cross_check: Any
) -> Policy | None:
    if mean_levels is not None and levels is None:
        raise InputError("mean_levels bounds the mean of what levels allows: give levels too")
    if levels is None and cross_check is None:
        return None
    return Policy(
        parse_tolerances(atol, "atol"),
        parse_tolerances(rtol, "rtol"),
        None if levels is None else Levels(levels, levels / 4 if mean_levels is None else mean_levels),
        None if cross_check is None else CrossCheck.at(cross_check),
    )


def _comparison_problems(comparison: Comparison, report: Report) -> list[str]:
    if not report.exit_code_of(comparison):
        return []
    headline = f"{comparison.reference} vs {comparison.candidate}: {comparison.verdict}, {comparison.summary}"
    details = {describe_comparison(comparison, report.exact): None} | dict.fromkeys(comparison.not_inspected)
    details |= dict.fromkeys(f"{gate.name} fails: {gate.description}" for gate in comparison.gates if not gate.holds)
    if comparison.first_divergent is not None and comparison.first_divergent.module is not None:
        del details[describe_comparison(comparison, report.exact)]
    details = dict.fromkeys(text for _, text in module_rows(comparison, FEW)) | details
    details |= dict.fromkeys(comparison.samples.unreadable.values())
    return [headline, *(f"  {detail}" for detail in details if detail and detail != comparison.summary)]


def _policy_problems(
    model: Model,
    providers: Providers,
    inputs: Inputs,
    kernels: Kernels,
    policy: Policy,
    against: ModelSource | Model | None = None,
    data_loader_script: str | None = None,
    custom_op_libraries: Sequence[str] = (),
    timeout: float | None = None,
    **sampling: Any,
) -> list[str]:
    if unused := sorted(sampling.keys() - _SAMPLING):
        raise InputError(f"levels and cross_check judge only the outputs: leave out {', '.join(unused)}")
    labels = provider_labels(providers, kernels)
    if against is not None and (providers is None or len(labels) == 1):
        labels = labels[:1] * 2
    if len(labels) < 2:
        raise InputError(f"{labels[0]} has nothing to be compared with: name a second provider, or give against")
    samples = open_samples(model, inputs, loader_script=data_loader_script, **sampling)
    twin = None if against is None else load_model(against)
    try:
        checked = check_outputs(
            model, labels, samples, policy, kernels, twin, custom_op_libraries=custom_op_libraries, timeout=timeout
        )
    except ProviderError as error:
        if error.kind == "unavailable":
            raise
        return [str(error)]
    problems = [f"{labels[0]} vs {label}: {text}" for label, text in checked.problems]
    return problems + [f"nothing was compared: {reason}" for reason in checked.idle]


def _case_problems(case: Case, bench: Bench, policy: Policy | None, allow_flips: bool) -> list[str]:
    __tracebackhide__ = True
    if bench.kernels is not None and not bench.calls_kernel(case):
        raise UnsupportedCase(f"{case.id} calls {case.operator.op_type}, for which no kernel was given")
    results = bench.run(case)
    for result in results:
        if result.outcome == "unsupported":
            raise UnsupportedCase(plain(f"{case.id}: {result.description}"))
    if policy is not None and all(result.outcome != "error" for result in results):
        model = load_model(case.model)
        checked = check_outputs(model, bench.runtimes(case), open_samples(model, case.inputs), policy)
        return [f"{case.id}, {bench.providers[0]} vs {label}: {text}" for label, text in checked.problems]
    problems = []
    for result in results:
        if result.fails(bench.exact) and not (allow_flips and result.outcome == "flip"):
            problems += [
                f"{case.id}, {bench.providers[0]} vs {result.candidate}: {result.outcome}",
                f"  {result.description}",
            ]
            problems += [f"  replay: {result.replay}"] if result.replay else []
    return problems
