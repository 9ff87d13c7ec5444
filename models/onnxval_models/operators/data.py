"""Seeded values for cases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def noise(*shape: int, dtype: Any = np.float32, seed: int | np.random.Generator = 0) -> np.ndarray:
    """Unit normal floats, or integers over their whole range. Neighbours differ, so a misplaced tap shows."""
    rng = np.random.default_rng(seed)
    if np.issubdtype(dtype, np.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)


def pick(rng: np.random.Generator, options: Sequence[T]) -> T:
    return options[int(rng.integers(len(options)))]


def near_boundaries(rng: np.random.Generator, low: float, high: float, *shape: int, step: float = 0.5) -> np.ndarray:
    """Float32 values in a range: a third anywhere, a third on a multiple of `step`, a third one ULP beside one."""
    anywhere = rng.uniform(low, high, shape).astype(np.float32)
    on = (np.round(anywhere / step) * step).astype(np.float32)
    # Zero stays: its neighbours are subnormal, which is another subject.
    beside = np.nextafter(on, on * rng.choice(np.array([0, 2], np.float32), shape))
    return np.choose(rng.integers(3, size=shape), [anywhere, on, beside])


def slug(*words: object) -> str:
    return "-".join(str(word) for word in words).replace("_", "-")
