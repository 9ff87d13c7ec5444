"""Judging the outputs of untouched runs by a policy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxval.comparison.gate import all_nan
from onnxval.errors import InputError
from onnxval.load.model import Model, Value
from onnxval.load.samples import Sample
from onnxval.numerics.convert import stored_array, to_numpy, to_torch
from onnxval.numerics.difference import describe_mismatch, is_float, measure, same_bits
from onnxval.ops import Unsupported, evaluate
from onnxval.pipeline.sides import Models
from onnxval.runtimes import Arrays, Kernels, Runtime
from onnxval.sweeps.policies import CrossCheck, Levels, Mismatch, Tolerance
from onnxval.sweeps.wording import describe_difference
from onnxval.workers import open_provider


@dataclass(frozen=True)
class Policy:
    """Floats go by the tolerances and the cross-check, integers by `levels`. What none covers must be equal."""

    # By output name, with the default under "".
    atol: Mapping[str, float] = field(default_factory=dict)
    rtol: Mapping[str, float] = field(default_factory=dict)
    levels: Levels | None = None
    cross_check: CrossCheck | None = None

    def problems(self, name: str, expected: Value, actual: Value, truth: Value) -> Iterator[str]:
        if same_bits(expected, actual):
            return
        if mismatch := describe_mismatch(to_torch(expected), to_torch(actual)):
            yield f"tensor {name}: {mismatch}"
        elif found := list(self._checks(name, expected, actual, truth)):
            yield from (str(each) for each in found if each is not None)
        else:
            yield describe_difference(measure(name, expected, actual), exact=True)

    def _checks(self, name: str, expected: Value, actual: Value, truth: Value) -> Iterator[Mismatch | None]:
        if is_float(to_torch(actual)):
            atol, rtol = (given.get(name, given.get("")) for given in (self.atol, self.rtol))
            if atol is not None or rtol is not None:
                yield Tolerance(atol or 0.0, rtol or 0.0).check(name, expected, actual)
            if self.cross_check is not None:
                if truth.shape != actual.shape:
                    raise InputError(f"no cross-check is possible: in float64, {name} has another shape")
                yield self.cross_check.check(name, truth, expected, actual)
        elif self.levels is not None and isinstance(actual, np.ndarray) and actual.dtype.kind in "iu":
            yield self.levels.check(name, expected, actual)


@dataclass(frozen=True)
class Checked:
    # Each candidate that breaks the policy, and how.
    problems: list[tuple[str, str]]
    # Why the runs say nothing about a provider or a kernel.
    idle: list[str]


def check_outputs(
    model: Model,
    providers: Sequence[str | Runtime],
    samples: Iterable[Sample],
    policy: Policy,
    kernels: Kernels = None,
    twin: Model | None = None,
    **settings: Any,
) -> Checked:
    """`settings` are those of `open_provider`. Raises ProviderError if a provider fails."""
    models = Models(model, twin or model)
    models.check_tolerances(policy.atol, policy.rtol)
    problems = []
    with ExitStack() as stack:
        opened = [stack.enter_context(open_provider(label, kernels, **settings)) for label in providers]
        reference, *others = (each.load(models.twin if index else model) for index, each in enumerate(opened))
        for sample in samples:
            expected = reference.run(sample.arrays)
            truth = float64_outputs(model, sample.arrays) if policy.cross_check else {}
            for provider, session in zip(opened[1:], others, strict=True):
                actual = session.run(models.inputs_for(models.twin, sample.arrays))
                renamed = {name: actual[own] for own, name in models.output_names.items()}
                found = [*session.misconduct().values(), *_problems(policy, expected, renamed, truth)]
                problems += [(provider.label, text) for text in found]
        return Checked(problems, [reason for session in (reference, *others) if (reason := session.idle_reason())])


def _problems(policy: Policy, expected: Arrays, actual: Arrays, truth: Arrays) -> Iterator[str]:
    if all_nan(expected) and all_nan(actual):
        yield "nothing was compared: all outputs are NaN on both sides"
    for name, value in expected.items():
        yield from (
            policy.problems(name, value, actual[name], truth.get(name))
            if name in actual
            else [f"the second model lacks the output {name}"]
        )


def float64_outputs(model: Model, inputs: Arrays) -> dict[str, Value]:
    """The whole model with every node's float inputs widened to float64."""
    known: dict[ir.Value, Any] = {
        value: to_torch(inputs[value.name or ""]) for value in model.graph.inputs if value.name in inputs
    }

    def widened(value: ir.Value | None) -> Any:
        if value is None:
            return None
        found = (
            known.get(value)
            if value in known or value.const_value is None
            else to_torch(stored_array(value.const_value))
        )
        return found.double() if isinstance(found, torch.Tensor) and found.is_floating_point() else found

    for node in model.graph:
        try:
            known.update(zip(node.outputs, evaluate(node, [widened(value) for value in node.inputs]), strict=True))
        except Unsupported as error:
            raise InputError(
                f"no cross-check is possible: {node.name} cannot be computed in float64 ({error})"
            ) from error
    return {value.name or "": to_numpy(widened(value)) for value in model.graph.outputs}
