"""The `--memory` budget."""

from __future__ import annotations

import re

from onnxval.errors import InputError

DEFAULT_MEMORY = "2GB"
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
# Each of two sides holds a window of tensors, while the judge holds the live ones and the oracle's scratch.
_WINDOWS_PER_BUDGET = 8


def window_bytes(memory: int | str | None) -> int:
    """The size of one provider's window of tensors, from a budget such as `1GB`, `512MiB` or a number of bytes."""
    text = str(DEFAULT_MEMORY if memory is None else memory)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?\s*", text.lower())
    if match is None or not float(match[1]):
        raise InputError(f"--memory {text} is not a size: write it as 512MB or 2GB")
    return max(int(float(match[1]) * _UNITS[match[2]]) // _WINDOWS_PER_BUDGET, 1)
