"""What a runtime hides by computing float16 nodes in float32: the values that float16 could not have held."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir
import torch

from onnxval.arithmetic import PLAIN
from onnxval.audit.steps import Step
from onnxval.numerics.float16 import OVERFLOWS_AT, SMALLEST
from onnxval.ops import Trait, op_of
from onnxval.runtimes import Runtime, Tap

_COPIES = Trait.MOVES_DATA | Trait.READS_SHAPE
# With so few steps under its largest value, rounding costs a tensor over 1%.
_TOO_SMALL = 64 * SMALLEST


class SkippedRoundings:
    """`unfit` has the largest magnitude of each unrounded node's output that float16 cannot hold."""

    def __init__(self) -> None:
        self._has_widened = False
        self.unfit: dict[str, float] = {}

    def visit(self, members: Iterable[Step], tap: Tap, prefix: str) -> None:
        """For the steps of one region that ran on such a runtime, once the oracle has been through them."""
        for step in members:
            if step.constant or op_of(step.node).has(_COPIES):
                continue
            for position, estimate in enumerate(step.estimates.get(PLAIN, ())):
                name = step.node.outputs[position].name
                is_rounded = position in step.observed and name not in tap.widened and name not in tap.loose
                if estimate.dtype != ir.DataType.FLOAT16 or is_rounded or not estimate.held.numel():
                    continue
                self._has_widened |= name in tap.widened
                peak = float(torch.nan_to_num(estimate.held, 0, 0, 0).abs_().max())
                if peak >= OVERFLOWS_AT or 0 < peak < _TOO_SMALL:
                    self.unfit[prefix + step.name] = max(peak, self.unfit.get(prefix + step.name, 0.0))

    def notes(self, runtime: Runtime) -> list[str]:
        if not self._has_widened and not self.unfit:
            return []
        text = f"{runtime} computed float16 nodes in float32, so a GPU's results may be worse"
        true = runtime.in_true_float16()
        return [text + (f"; the provider {true} rounds each one's output, as a GPU does" if true else "")]
