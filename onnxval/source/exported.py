"""A module and the file that was exported from it, bound to each other on the first sample."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onnxval.errors import InputError, ProviderError
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import Model, Value
from onnxval.numerics.convert import TORCH_TYPES, to_numpy, to_torch
from onnxval.numerics.difference import measure
from onnxval.runtimes import Arrays
from onnxval.source.binding import Convention, conventions, match_outputs, notes_on_outputs
from onnxval.source.capture import Capture, capture
from onnxval.source.structure import Place, describe_place, tensors_in
from onnxval.source.user_module import UserModule

# Results this close show that a convention is the exporter's, even through TF32 or float16.
_AGREES = 0.01
_MOST_SIZES = 3
_LONGEST_MESSAGE = 200


@dataclass(frozen=True)
class Binding:
    convention: Convention
    outputs: Mapping[str, Place]
    notes: tuple[str, ...] = ()


class Export:
    """`sizes` keeps one sample for each of the first few sets of input shapes."""

    def __init__(self, module: UserModule, model: Model, libraries: Sequence[str]):
        self.module, self.model = module, model
        self.interpreter = Interpreter(model, module.judging_device)
        self.interpreter.libraries = libraries
        self.sizes: dict[str, Arrays] = {}
        self._binding: Binding | None = None

    def binding(self, inputs: Arrays) -> Binding:
        self._binding = self._binding or self._bind(inputs)
        return self._binding

    def run(self, inputs: Arrays) -> dict[str, Value]:
        """The module's results, untouched, under the file's names."""
        binding = self.binding(inputs)
        if len(self.sizes) < _MOST_SIZES:
            self.sizes.setdefault(describe_shapes(inputs), inputs)
        try:
            results = self._results(binding.convention, inputs)
        except Exception as error:
            raise ProviderError(f"the module failed: {_describe(error)}", provider="pytorch") from error
        if missing := [place for place in binding.outputs.values() if place not in results]:
            raise ProviderError(f"the module no longer returns {describe_place(missing[0])}", provider="pytorch")
        types = {spec.name: TORCH_TYPES.get(spec.dtype) for spec in self.model.outputs if spec.dtype is not None}
        return {name: to_numpy(_as_type(results[place], types.get(name))) for name, place in binding.outputs.items()}

    def capture(self, inputs: Arrays, in_eval_mode: bool = False) -> Capture:
        """Another run, which keeps what goes into and comes out of every module."""
        binding = self.binding(inputs)
        with self.module.borrowed(in_eval_mode):
            try:
                return capture(self.module, *binding.convention.fill(self._tensors(inputs)), binding.outputs)
            except Exception as error:
                message = f"the module failed when run with hooks: {_describe(error)}"
                raise ProviderError(message, provider="pytorch") from error

    def graph_outputs(self, inputs: Arrays) -> dict[str, Value]:
        """Empty where the graph fails on these inputs, which the comparison goes on to report."""
        try:
            with self.module.without_tf32():
                return self.interpreter.run(inputs)
        except ProviderError:
            return {}

    def agrees_on(self, inputs: Arrays, tolerance: float) -> bool:
        return _gap(self.run(inputs), self.graph_outputs(inputs)) <= tolerance

    def _tensors(self, inputs: Arrays) -> dict[str, Any]:
        """Copies, since a module may write to its input."""

        def copied(value: Any) -> Any:
            if isinstance(value, list):
                return [copied(each) for each in value]
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            dtype = self.module.float_type if is_float else None
            return value.to(self.module.device, dtype, copy=True) if isinstance(value, torch.Tensor) else value

        return {name: copied(to_torch(value)) for name, value in inputs.items()}

    def _results(self, convention: Convention, inputs: Arrays) -> dict[Place, torch.Tensor]:
        with self.module.borrowed() as module:
            positional, keywords = convention.fill(self._tensors(inputs))
            found = tensors_in(module(*positional, **keywords), numbers=True)
            return {place: tensor.detach().clone() for place, tensor in found}

    def _bind(self, inputs: Arrays) -> Binding:
        """Of the ways to call the module that work, the first that gives the file's results, or else the first."""
        graph_outputs = functools.cache(functools.partial(self.graph_outputs, inputs))
        names = [spec.name for spec in self.model.inputs]
        working, failures, mismatches = [], [], []
        for convention in conventions(self.module.root, names):
            try:
                results = self._results(convention, inputs)
            except Exception as error:
                failures.append((convention, error))
                continue
            try:
                outputs = match_outputs(self.model.outputs, results, graph_outputs)
            except InputError as error:
                mismatches.append(error)
                continue
            binding = Binding(convention, outputs, notes_on_outputs(outputs, list(results)))
            if _gap({name: results[place].cpu() for name, place in outputs.items()}, graph_outputs()) <= _AGREES:
                return binding
            working.append(binding)
        if working:
            first = working[0]
            guess = f"the module was called as {first.convention}; if the export was not, wrap it in a module that is"
            return Binding(first.convention, first.outputs, first.notes + (guess,) * (len(names) > 1))
        if mismatches:
            raise mismatches[0]
        convention, failure = failures[0]
        advice = f"pass a module whose forward takes ({', '.join(names)}), such as the wrapper that was exported"
        mode = "it is in training mode, so call .eval() on it, or " * self.module.root.training
        raise InputError(f"the module fails as {convention} ({_describe(failure)}): {mode}{advice}") from failure


def describe_shapes(inputs: Arrays) -> str:
    return ", ".join(f"{name} {list(getattr(value, 'shape', ()))}" for name, value in inputs.items())


def takes_several_sizes(model: Model) -> bool:
    return any(not isinstance(size, int) for spec in model.inputs for size in spec.shape or [None])


def _gap(expected: Mapping[str, Any], actual: Arrays) -> float:
    return max(measure(name, each, actual[name]).size if name in actual else 1.0 for name, each in expected.items())


def _as_type(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """An exporter may widen an integer or a mask. That is no difference as long as the values are the same."""
    if dtype is None or (tensor.is_floating_point() and dtype.is_floating_point):
        return tensor
    return tensor.to(dtype) if torch.equal(tensor.to(dtype).to(tensor.dtype), tensor) else tensor


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:_LONGEST_MESSAGE]}"
