"""For operators that choose elements. Any choice is right that an input within its allowance permits, ties included."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch

from onnxval.numerics.difference import describe_mismatch
from onnxval.ops.core.estimates import Estimate

OTHER_CHOICE = "it chose another of several right answers"
BY_INDEX = "it takes equal values in the order of their indices"
NOT_BY_INDEX = "it takes equal values in another order than that of their indices"


def open_indices(indices: torch.Tensor, open_ones: torch.Tensor) -> Estimate:
    spread = torch.where(open_ones, torch.inf, 0).expand(indices.shape) if open_ones.any() else None
    return Estimate(indices, ir.DataType.INT64, spread)


def adopted(expected: torch.Tensor, observed: torch.Tensor, valid: torch.Tensor, has_ties: bool) -> Estimate:
    """The observed indices where they are valid, and the oracle's where they are not."""
    if torch.equal(expected, observed):
        return Estimate(expected, ir.DataType.INT64, reading=BY_INDEX if has_ties else None)
    return Estimate(observed.where(valid, expected), ir.DataType.INT64, note=OTHER_CHOICE, reading=NOT_BY_INDEX)


def fits(estimate: Estimate, observed: Any) -> bool:
    return (
        isinstance(observed, torch.Tensor) and observed.numel() > 0 and not describe_mismatch(estimate.held, observed)
    )
