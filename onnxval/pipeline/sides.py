"""The start of a comparison: read the models and the samples, and load each side."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from onnxval.errors import InputError, ProviderError
from onnxval.load.model import Model, load_model
from onnxval.load.names import match_names
from onnxval.pipeline.request import Request
from onnxval.runtimes import Arrays, Run
from onnxval.runtimes.registry import KERNEL_PROVIDER, OPTIONAL_PROVIDERS
from onnxval.source.runtime import SourceRuntime
from onnxval.workers.runner import Runner


@dataclass(frozen=True)
class Models:
    """Without `--against`, `twin` is the original itself."""

    original: Model
    twin: Model

    @classmethod
    def load(cls, request: Request) -> Models:
        original = load_model(request.model)
        return cls(original, original if request.against is None else load_model(request.against))

    def __post_init__(self) -> None:
        if missing := [spec.name for spec in self.twin.inputs if spec.name not in self._input_names]:
            raise InputError(
                f"{self.twin.name} has the input {missing[0]!r}, which the first model lacks: they are not comparable"
            )
        if not self.output_names:
            raise InputError(f"{self.twin.name} and {self.original.name} have no output in common")

    @property
    def _input_names(self) -> dict[str, str]:
        return match_names(*([spec.name for spec in model.inputs] for model in (self.twin, self.original)))

    @property
    def output_names(self) -> dict[str, str]:
        """The original's name for each output that both have."""
        return match_names(*([spec.name for spec in model.outputs] for model in (self.twin, self.original)))

    def inputs_for(self, model: Model, arrays: Arrays) -> Arrays:
        """A twin may name its inputs differently, or take them in a narrower type."""
        if model is self.original:
            return arrays
        given = {spec: arrays[self._input_names[spec.name]] for spec in model.inputs}
        with np.errstate(over="ignore"):
            return {
                spec.name: value if spec.dtype is None else value.astype(spec.dtype, copy=False)
                for spec, value in given.items()
            }

    def check_tolerances(self, *tolerances: Mapping[str, float]) -> None:
        outputs = [spec.name for spec in self.original.outputs]
        for name in (name for given in tolerances for name in given):
            if name and name not in outputs:
                raise InputError(f"a tolerance names {name!r}, but the model's outputs are {', '.join(outputs)}")


def start_sides(
    runners: list[Runner], models: Models, first: Arrays, budget: int | None
) -> dict[Runner, Future[Run | None]]:
    """Load each side, run the first sample and get a tap of this `budget` ready, all while the caller goes on."""

    def start(runner: Runner, model: Model) -> Run | None:
        runner.load(model)
        run = runner.run(models.inputs_for(model, first))
        if run is not None and run.outputs is not None and budget is not None:
            with contextlib.suppress(ProviderError):  # The audit meets the same failure, and reports it.
                run.session.tap(run.inputs, budget)
        return run

    if isinstance(source := runners[0].provider.runtime, SourceRuntime):
        runners[0].wait()
        runners[0].info = source.open(models.original)
    return {
        each: each.submit(start, each, models.twin if index else models.original) for index, each in enumerate(runners)
    }


def usable_runners(request: Request, runners: list[Runner]) -> tuple[list[Runner], list[str]]:
    """Those to go on with, and notes on the others. Raises if no comparison is left."""
    optional = set(OPTIONAL_PROVIDERS) - {KERNEL_PROVIDER if request.kernels is not None else ""}
    dropped = [each for each in runners if request.providers is None and each.label in optional and each.is_unavailable]
    kept = [each for each in runners if each not in dropped]
    missing = [each.failure for each in kept if each.failure is not None and each.is_unavailable]
    if missing and (kept[0].is_unavailable or len(missing) == len(kept) - 1):
        raise missing[0]
    if len(kept) == 1:
        raise InputError(
            "only cpu works here (`onnxval providers` says why), and a comparison needs two: "
            "try --providers cpu:opt=none,cpu or cpu,reference"
        )
    labels = ", ".join(each.label for each in dropped)
    return kept, [f"left out, as it does not work here: {labels} (`onnxval providers` says why)"] * bool(dropped)
