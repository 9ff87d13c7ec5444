"""Whether rounding errors of the measured size can open a gap of the size seen."""

from __future__ import annotations

from typing import Any

import torch

from onnxval.comparison.gate import Results
from onnxval.comparison.nodes import NodeTable
from onnxval.errors import ProviderError
from onnxval.experiments.trial import Trial
from onnxval.interpreter.run import Interpreter
from onnxval.numerics.device import judging_device
from onnxval.numerics.difference import is_float
from onnxval.ops import Trait, op_of
from onnxval.report import NodeReport

_DRAWS = 4
# Random errors never fall as the real ones did, so this share of the gap is enough.
_ENOUGH = 0.1


def noise_opens_gap(trial: Trial, table: NodeTable, results: Results) -> bool | None:
    """Run the candidate's graph with and without noise of the own errors at each node. None if it cannot be run."""
    sizes = {name: size for name, row in table.rows.items() if (size := _rounding_error(row))}
    device, run = judging_device(), trial.candidate
    generator = torch.Generator(device).manual_seed(0)

    def disturb(name: str, value: Any) -> Any:
        if name not in sizes or not is_float(value) or not value.numel():
            return value
        wide = value.double()
        # A sum's error follows the size of its terms, and not that of its result.
        is_sum = op_of(table.index.nodes[name].node).has(Trait.PRODUCT)
        scale = wide.nan_to_num(0, 0, 0).abs().median() if is_sum else wide.nan_to_num(0, 0, 0)
        # Noise under half a step of the tensor's type would be rounded away again.
        size = max(sizes[name], torch.finfo(value.dtype).eps / 2)
        noise = torch.randn(value.shape, generator=generator, dtype=torch.float64, device=device)
        return (wide + noise * size * scale).to(value.dtype)

    interpreter = Interpreter(run.model, device)
    interpreter.libraries = run.runtime.libraries
    try:
        clean = trial.renamed(interpreter.run(run.inputs))
        interpreter.disturb = disturb
        draws = (trial.renamed(interpreter.run(run.inputs)) for _ in range(_DRAWS if sizes else 0))
        return any(_is_as_far(trial.gate.compare(trial.reference.inputs, clean, noisy), results) for noisy in draws)
    except ProviderError:
        return None


def _rounding_error(row: NodeReport) -> float:
    """Taking the other side of a tie, or another reading of the specification, is not rounding."""
    return max(
        (own.difference.relative_l2 for own in (row.own, row.reference_own) if own and not (own.note or own.reading)),
        default=0.0,
    )


def _is_as_far(simulated: Results, seen: Results) -> bool:
    gaps = {each.tensor: each.size for each in simulated.differences}
    real = {each.tensor: each.size for each in seen.differences}
    return all(gaps.get(name, 0.0) >= _ENOUGH * real[name] for name in seen.changed_outputs if name in real)
