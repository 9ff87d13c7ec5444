"""Whether the results hold: the detections as sets, and every other output against its gate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxval.detections import Outcome, Reader
from onnxval.judge.twins import size_of
from onnxval.load.model import Value
from onnxval.numerics.difference import measure
from onnxval.providers.base import Arrays
from onnxval.report import Difference

GATE = 0.01


@dataclass
class Results:
    """`failing` names the outputs that are past their gate."""

    differences: list[Difference]
    outcome: Outcome | None = None
    failing: dict[str, Difference] = field(default_factory=dict)
    # The largest error among what the gate looks at, to find the worst sample.
    severity: float = 0.0

    @property
    def identical(self) -> bool:
        return not any(difference.differing for difference in self.differences)

    @property
    def changed(self) -> bool:
        return bool(self.failing) or (self.outcome is not None and self.outcome.changed)


@dataclass
class Gate:
    """Tolerances are by output name, with the default under ""."""

    reader: Reader | None = None
    atol: Mapping[str, float] = field(default_factory=dict)
    rtol: Mapping[str, float] = field(default_factory=dict)

    def compare(self, inputs: Arrays, reference: Arrays, candidate: Arrays) -> Results:
        differences = {name: measure(name, reference[name], value) for name, value in candidate.items()}
        results = Results(list(differences.values()))
        gated = {name: (reference[name], value) for name, value in candidate.items()}
        if self.reader is not None:
            results.outcome = self.reader.compare(inputs, reference, candidate)
            gated = {name: pair for name, pair in gated.items() if name not in self.reader.outputs}
            aligned = {} if results.identical else results.outcome.aligned
            differences |= {name: measure(name, *pair) for name, pair in aligned.items()}
            gated |= aligned
        for name, (expected, actual) in gated.items():
            results.severity = max(results.severity, size_of(differences[name]))
            if not self._holds(name, differences[name], expected, actual):
                results.failing[name] = differences[name]
        return results

    def _holds(self, name: str, difference: Difference, expected: Value, actual: Value) -> bool:
        if not difference.differing:
            return True
        if difference.mismatch or difference.nan_mismatches or difference.inf_mismatches:
            return False
        if isinstance(expected, list):
            return all(self._holds(name, measure(name, *pair), *pair) for pair in zip(expected, actual, strict=True))
        if not _is_float_array(expected):
            return False
        output = name.partition(" (")[0]
        atol, rtol = (given.get(name, given.get(output, given.get(""))) for given in (self.atol, self.rtol))
        if atol is None and rtol is None:
            return difference.relative_l2 <= GATE
        actual, expected = (np.asarray(value).astype(np.float64) for value in (actual, expected))
        return bool(np.allclose(actual, expected, rtol=rtol or 0.0, atol=atol or 0.0, equal_nan=True))


def _is_float_array(value: Value) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.name in (
        "float16",
        "bfloat16",
        "float32",
        "float64",
    )


def all_nan(outputs: Arrays) -> bool:
    real = [value for value in outputs.values() if _is_float_array(value) and value.size]
    return bool(real) and all(np.isnan(value).all() for value in real)


def has_non_finite(outputs: Arrays) -> bool:
    return any(_is_float_array(value) and not np.isfinite(value).all() for value in outputs.values())
