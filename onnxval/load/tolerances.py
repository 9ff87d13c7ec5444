"""`--atol` and `--rtol`, for all outputs or by name."""

from __future__ import annotations

from numbers import Real
from typing import Any

from onnxval.load.named_options import NamedOption, parse_named


def parse_tolerances(given: float | NamedOption, option: str = "--atol/--rtol") -> dict[str, float]:
    """Read `1e-3`, `{"boxes": 0.5}` or `["1e-3", "boxes:0.5"]`. The default for all outputs is kept under ""."""
    named = {"": given} if isinstance(given, Real | float | int) else given
    return parse_named(named, _tolerance, option, "1e-3 or boxes:0.5")


def _tolerance(value: Any) -> float:
    if not float(value) >= 0:
        raise ValueError(value)
    return float(value)
