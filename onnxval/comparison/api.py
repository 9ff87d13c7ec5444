"""`onnxval.compare`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from onnxval.comparison.runners import Crew, Runner
from onnxval.environment import collector_paused, tune_torch
from onnxval.errors import InputError
from onnxval.load.memory import window_bytes
from onnxval.load.model import Model, ModelSource, load_model
from onnxval.load.recording import open_recording
from onnxval.load.samples import Inputs, open_samples
from onnxval.load.tolerances import parse_tolerances
from onnxval.providers import ProviderSpec, open_provider, parse_providers
from onnxval.providers.availability import DEFAULT_PROVIDERS
from onnxval.providers.base import Kernels
from onnxval.report import Report

if TYPE_CHECKING:
    from onnxval.load.recipe import Recipe

Tolerance: TypeAlias = "float | Mapping[str, float] | Sequence[str] | None"
# Hears what is being done, how much of it is done, and how much there is, if that is known.
Progress: TypeAlias = Callable[[str, int, int | None], None]
DEFAULT_INSPECTED = 5


def compare(
    model: ModelSource | Model,
    providers: str | Sequence[str] | None = None,
    inputs: Inputs = None,
    *,
    against: ModelSource | Model | None = None,
    kernels: Kernels = None,
    detections: str | None = None,
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
    exact: bool = False,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    data_loader_script: str | os.PathLike[str] | None = None,
    iterations: int | None = None,
    seed: int = 0,
    input_shapes: Any = None,
    val_range: Any = None,
    preprocess: str | Recipe | None = None,
    inspect: int = DEFAULT_INSPECTED,
    repeat: int = 1,
    explain: bool = True,
    memory: int | str | None = None,
    timeout: float | None = None,
    custom_op_libraries: Sequence[str] = (),
    picture: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Run a model on several providers, the first being the reference, and say where and why they part.

    The arguments are those of `onnxval compare`. Raises InputError for what cannot be used, and ProviderError if
    nothing can be compared because a provider is missing here. A provider that fails on the model is in the report.
    """
    tune_torch()
    specs = parse_providers(DEFAULT_PROVIDERS if providers is None else providers)
    budget, tolerances = window_bytes(memory), (parse_tolerances(atol, "--atol"), parse_tolerances(rtol, "--rtol"))
    _check_options(specs, kernels, against, inspect, repeat)
    original = load_model(model)
    twin = original if against is None else load_model(against)
    _check_tolerance_names(original, *tolerances)
    if inputs is None and data_loader_script is None:
        inputs = _recorded_inputs(specs, original, twin)
    samples = open_samples(
        original,
        inputs,
        loader_script=data_loader_script,
        iterations=iterations,
        seed=seed,
        input_shapes=input_shapes,
        val_range=val_range,
        preprocess=preprocess,
    )
    remaining = iter(samples)
    first = next(remaining)
    report = Report(original.name, None if against is None else twin.name, exact=exact)
    with Crew() as crew:

        def runner(spec: ProviderSpec, its_model: Model) -> Runner:
            provider = open_provider(spec, kernels, custom_op_libraries=custom_op_libraries, timeout=timeout)
            return Runner(crew.hire(provider), its_model, original, provider.label)

        if len(specs) == 1 or (providers is None and against is not None):
            specs.insert(1, specs[0])
        runners = [runner(specs[0], original), *(runner(spec, twin) for spec in specs[1:])]
        (progress or _ignore)("loading the model", 0, None)
        loading = crew.start(lambda runner: runner.start_early(first.arrays, budget), runners)
        # Importing torch takes seconds, which the workers spend on loading the model.
        with collector_paused():
            from onnxval.comparison.survey import SurveyOptions, survey
            from onnxval.judge.walk import judging_device
        judging_device()
        for future in loading:
            future.result()
        if providers is None:
            runners = _those_that_work(runners, report, needs_triton=kernels is not None)
        _check_available(runners)
        report.providers = {runner.label: runner.info for runner in runners}
        options = SurveyOptions(
            (detections, score_threshold, iou_threshold),
            *tolerances,
            budget,
            inspect,
            repeat,
            explain,
            picture,
            progress or _ignore,
        )
        report.comparisons = survey(crew, runners, samples, first, remaining, options)
    if inputs is None and data_loader_script is None and original.inputs:
        report.notes.append(f"inputs: {samples.description}")
    report.notes += first.notes
    return report


def _ignore(activity: str, done: int, total: int | None) -> None:
    pass


def _check_options(specs: list[ProviderSpec], kernels: Kernels, against: object, inspect: int, repeat: int) -> None:
    if len(specs) == 1 and against is None and (repeat == 1 or specs[0].name == "recorded"):
        raise InputError(f"{specs[0]} has nothing to be compared with: name a second provider, or use --against")
    if kernels is not None and all(spec.name != "triton" for spec in specs):
        raise InputError("--kernels replaces operators on the triton provider, which is not among --providers")
    if inspect < 1 or repeat < 1:
        raise InputError("--inspect and --repeat must be at least 1")


def _check_tolerance_names(model: Model, *tolerances: Mapping[str, float]) -> None:
    outputs = [spec.name for spec in model.outputs]
    for name in (name for given in tolerances for name in given):
        if name and name not in outputs:
            raise InputError(f"a tolerance names {name!r}, but the model's outputs are {', '.join(outputs)}")


def _recorded_inputs(specs: list[ProviderSpec], original: Model, twin: Model) -> Inputs:
    """A recording brings its own inputs. Random ones could never be those that it was made with."""
    recorded = [(spec, twin if index else original) for index, spec in enumerate(specs) if spec.name == "recorded"]
    for spec, model in recorded:
        if open_recording(spec.options["path"], model).samples[0].inputs() is not None:
            return spec.options["path"]
    if recorded and original.inputs:
        raise InputError(f"{recorded[0][0]} holds no inputs: give those that it was made with, through --inputs")
    return None


def _those_that_work(runners: list[Runner], report: Report, needs_triton: bool) -> list[Runner]:
    optional = ("cuda",) if needs_triton else ("cuda", "triton")
    missing = [runner for runner in runners if runner.label in optional and runner.is_unavailable]
    working = [runner for runner in runners if runner not in missing]
    if len(working) == 1 and not working[0].is_unavailable:
        raise InputError(
            "only cpu works here (`onnxval providers` says why), and a comparison needs two: "
            "try --providers cpu:opt=none,cpu or cpu,reference"
        )
    if missing:
        labels = ", ".join(runner.label for runner in missing)
        report.notes.append(f"left out, as it does not work here: {labels} (`onnxval providers` says why)")
    return working


def _check_available(runners: list[Runner]) -> None:
    missing = [runner for runner in runners if runner.is_unavailable]
    if missing and (missing[0] is runners[0] or len(missing) == len(runners) - 1):
        assert missing[0].failure is not None
        raise missing[0].failure
