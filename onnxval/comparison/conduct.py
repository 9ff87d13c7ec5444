"""From a request and its open providers to the report: read the models and samples, start the runners, survey."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxval.comparison.crew import Crew
from onnxval.comparison.request import Request
from onnxval.comparison.runners import Runner
from onnxval.environment import collector_paused
from onnxval.errors import InputError
from onnxval.load.memory import window_bytes
from onnxval.load.model import Model, load_model
from onnxval.load.recording import open_recording
from onnxval.load.samples import Inputs, Sample, open_samples
from onnxval.load.tolerances import parse_tolerances
from onnxval.providers import ProviderSpec
from onnxval.report import Report


@dataclass(frozen=True)
class Compared:
    """For each of the report's comparisons there is a candidate, and the sample shown unless nothing ran."""

    report: Report
    reference: Runner
    candidates: list[Runner]
    shown: list[Sample | None]


def conduct(request: Request, crew: Crew) -> Compared:
    budget = window_bytes(request.memory)
    atol, rtol = parse_tolerances(request.atol, "--atol"), parse_tolerances(request.rtol, "--rtol")
    original = load_model(request.model)
    twin = original if request.against is None else load_model(request.against)
    _check_tolerance_names(original, atol, rtol)
    inputs = request.inputs
    if inputs is None and request.data_loader_script is None:
        inputs = _recorded_inputs([provider.spec for provider in crew.providers], original, twin)
    samples = open_samples(
        original,
        inputs,
        loader_script=request.data_loader_script,
        iterations=request.iterations,
        seed=request.seed,
        input_shapes=request.input_shapes,
        val_range=request.val_range,
        preprocess=request.preprocess,
    )
    remaining = iter(samples)
    first = next(remaining)
    report = Report(original.name, None if request.against is None else twin.name, exact=request.exact)
    runners = [Runner(provider, twin if index else original, original) for index, provider in enumerate(crew.providers)]
    request.announce("loading the model")
    loading = [crew.start(runner.provider, runner.start_early, first.arrays, budget) for runner in runners]
    # Importing torch takes seconds, which the workers spend on loading the model.
    with collector_paused():
        from onnxval.comparison.survey import SurveyOptions, survey
        from onnxval.judge.walk import judging_device
    judging_device()
    for future in loading:
        future.result()
    if request.providers is None:
        runners = _those_that_work(runners, report, needs_triton=request.kernels is not None)
    _check_available(runners)
    report.providers = {runner.label: runner.info for runner in runners}
    found = survey(crew, runners, samples, first, remaining, SurveyOptions(request, atol, rtol, budget))
    report.comparisons = [comparison for comparison, _ in found]
    if inputs is None and request.data_loader_script is None and original.inputs:
        report.notes.append(f"inputs: {samples.description}")
    report.notes += first.notes
    return Compared(report, runners[0], runners[1:], [sample for _, sample in found])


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
