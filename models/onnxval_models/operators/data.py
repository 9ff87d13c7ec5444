"""Seeded values for cases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
# One more than a whole number of blocks, for every block size that is a power of two up to 4,096.
PAST_A_BLOCK = 4097
BLOCK_EDGES = (1, 2, 31, 32, 33, 127, 128, 129, 1023, 1024, 1025, PAST_A_BLOCK)


def noise(*shape: int, dtype: Any = np.float32, seed: int | np.random.Generator = 0) -> np.ndarray:
    """Unit normal floats, or integers over their whole range. Neighbours differ, so a misplaced tap shows."""
    rng = np.random.default_rng(seed)
    if np.issubdtype(dtype, np.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(rng.standard_normal(shape), dtype)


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
