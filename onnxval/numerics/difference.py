"""How far one value is from another."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from onnxval.load.model import Value
from onnxval.numerics.convert import SIGNED_OF_SIZE, Device, numpy_type, to_numpy, to_torch
from onnxval.numerics.screening import SAFE_SQUARES, Figures, screen
from onnxval.report import Difference, HeatMap

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
HEAT_MAP_CELLS = 64
# On a CPU, the few temporaries of one chunk stay in the cache; a GPU wants few, large launches.
_CPU_CHUNK = 1 << 16
_GPU_CHUNK = 1 << 24
_EXPONENT_BITS = {torch.float32: 0x7F800000, torch.float64: 0x7FF0000000000000}


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[int, list[torch.Tensor]]]:
    """Flat pieces of equally large tensors, each with its offset."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    size = _CPU_CHUNK if flat[0].is_cpu else _GPU_CHUNK
    if 0 < flat[0].numel() <= size:
        yield 0, flat
        return
    for start in range(0, flat[0].numel(), size):
        yield start, [tensor[start : start + size] for tensor in flat]


def is_float(value: Any) -> bool:
    """Whether this is a tensor of a type that arithmetic is done in, unlike float8."""
    return isinstance(value, torch.Tensor) and value.dtype in FLOATS


def is_real(value: Any) -> bool:
    """Whether a tensor or array holds real numbers, unlike text."""
    return numpy_type(value).kind not in "OSUTc"


def as_numbers(value: Any) -> torch.Tensor:
    """A tensor or array of any real type as a tensor that can be subtracted."""
    if is_float(value):
        return value
    if isinstance(value, torch.Tensor):
        return value.to(torch.float32 if value.element_size() <= 2 else torch.float64)
    return torch.from_numpy(value.astype(np.float32))


def working_type(*tensors: torch.Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def describe_mismatch(expected: Any, actual: Any) -> str | None:
    """Why two tensors cannot be subtracted."""
    if tuple(expected.shape) != tuple(actual.shape):
        return f"shape {list(expected.shape)} against {list(actual.shape)}"
    if _type_name(expected) != _type_name(actual) and not (is_float(expected) and is_float(actual)):
        return f"type {_type_name(expected)} against {_type_name(actual)}"
    return None


def unravel(position: int, shape: Any) -> list[int]:
    index = []
    for length in reversed(shape):
        position, place = divmod(position, length)
        index.append(int(place))
    return index[::-1]


class Tally:
    """The figures of a Difference, gathered a chunk at a time. ULPs are those of `unit_type`, or steps of 1."""

    def __init__(self, name: str, elements: int, unit_type: torch.dtype | None):
        self.difference = Difference(name, elements)
        self.last_had_non_finite = False
        self._limits = torch.finfo(unit_type) if unit_type in FLOATS else None
        self._expected_norm = self._actual_norm = self._error_norm = 0.0
        self._worst: tuple[int, torch.Tensor] | None = None
        self._first_non_finite: int | None = None

    def add(self, start: int, expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        """Count a chunk of one type, and return its absolute errors: 0 where either side is not finite."""
        error = (actual - expected).abs_()
        bits = SIGNED_OF_SIZE[expected.element_size()]
        self.difference.differing += int(torch.count_nonzero(expected.view(bits) ^ actual.view(bits)))
        largest = float(error.max())
        self.last_had_non_finite = not math.isfinite(largest)
        if self.last_had_non_finite:
            expected, actual = self._set_aside_non_finite(start, expected, actual)
            error = (actual.double() - expected.double()).abs_()
            largest = float(error.max())
        self._expected_norm = math.hypot(self._expected_norm, _norm(expected))
        self._actual_norm = math.hypot(self._actual_norm, _norm(actual))
        if largest > 0:
            self._error_norm = math.hypot(self._error_norm, _norm(error))
            self.difference.max_ulps = max(self.difference.max_ulps, self._ulps(expected, error))
            if largest > self.difference.max_abs:
                self.difference.max_abs, self._worst = largest, (start, error)
        return error

    def _set_aside_non_finite(
        self, start: int, expected: torch.Tensor, actual: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        expected_nan, actual_nan = expected.isnan(), actual.isnan()
        finite = expected.isfinite() & actual.isfinite()
        nans = expected_nan ^ actual_nan
        infinities = ~(finite | expected_nan | actual_nan) & (expected != actual)
        bits = SIGNED_OF_SIZE[expected.element_size()]
        self.difference.differing -= int((expected_nan & actual_nan & (expected.view(bits) != actual.view(bits))).sum())
        self.difference.nan_mismatches += int(nans.sum())
        self.difference.inf_mismatches += int(infinities.sum())
        if self._first_non_finite is None and (nans | infinities).any():
            self._first_non_finite = start + int((nans | infinities).byte().argmax())
        return expected.where(finite, 0), actual.where(finite, 0)

    def _ulps(self, expected: torch.Tensor, error: torch.Tensor) -> float:
        if self._limits is None:
            return float(error.max())
        exponents = expected.view(SIGNED_OF_SIZE[expected.element_size()]) & _EXPONENT_BITS[expected.dtype]
        powers = exponents.view(expected.dtype).clamp_min_(self._limits.tiny)
        largest = float((error / powers).max())
        if math.isinf(largest):
            largest = float((error.double() / powers).max())
        return largest / self._limits.eps

    @property
    def worst_position(self) -> int | None:
        if self._first_non_finite is not None or self._worst is None:
            return self._first_non_finite
        return self._worst[0] + int(self._worst[1].argmax())

    def finish(self, expected: torch.Tensor, actual: torch.Tensor, position: int | None) -> Difference:
        """The totals, with the element at the flat `position` as the worst."""
        difference = self.difference
        _set_angles(difference, self._expected_norm, self._actual_norm, self._error_norm)
        if position is not None:
            difference.worst_index = unravel(position, expected.shape)
            index = tuple(difference.worst_index)
            difference.expected, difference.actual = float(expected[index]), float(actual[index])
        return difference


def _set_angles(difference: Difference, expected: float, actual: float, error: float) -> None:
    """The relative L2 error and the cosine, from the lengths of both tensors and of their difference."""
    if error > 0:
        difference.relative_l2 = error / expected if expected else math.inf
        # By the law of cosines, which keeps its digits where the two are nearly parallel.
        gap = abs(expected - actual)
        turn = (error - gap) / expected * ((error + gap) / actual) / 2 if expected and actual else 1.0
        difference.cosine = min(1.0, max(-1.0, 1 - turn))


def difference_of(name: str, figures: Figures, shape: Any, unit_type: torch.dtype) -> Difference:
    found = Difference(name, math.prod(shape), int(figures.differing), figures.max_abs)
    _set_angles(found, *map(math.sqrt, (figures.expected_squares, figures.actual_squares, figures.error_squares)))
    if figures.max_abs:
        found.max_ulps = figures.max_binades / torch.finfo(unit_type).eps
        found.worst_index = unravel(int(figures.position), shape)
        found.expected, found.actual = figures.expected, figures.actual
    return found


def _norm(values: torch.Tensor) -> float:
    squares = float(torch.dot(values, values))
    if SAFE_SQUARES[0] < squares < SAFE_SQUARES[1]:
        return math.sqrt(squares)
    largest = float(values.abs().max())
    if largest == 0 or math.isinf(largest):
        return largest
    return largest * float(torch.linalg.vector_norm(values.double() / largest))


def measure(name: str, expected: Value, actual: Value, device: Device | None = None) -> Difference:
    """`differing` counts elements whose bits differ, all NaNs alike. ULPs are those of `actual`'s type."""
    if device is None:
        device = next((value.device for value in (actual, expected) if isinstance(value, torch.Tensor)), "cpu")
    expected, actual = to_torch(expected, device), to_torch(actual, device)
    if isinstance(expected, list) and isinstance(actual, list):
        return _measure_sequence(name, expected, actual)
    if not (_is_tensor(expected) and _is_tensor(actual)):
        if _kind(expected) != _kind(actual):
            return Difference(name, 1, 1, mismatch=f"{_kind(expected)} against {_kind(actual)}")
        return Difference(name, 1) if same_bits(expected, actual) else Difference(name, 1, 1, mismatch="other entries")
    elements = math.prod(actual.shape)
    if mismatch := describe_mismatch(expected, actual):
        return Difference(name, elements, max(elements, 1), mismatch=mismatch)
    # On the host, equal bits are the quickest to find. On a device, every question costs a wait.
    if (not is_float(actual) or actual.is_cpu) and _same_memory(expected, actual):
        return Difference(name, elements)
    screened = is_float(actual) and screen(expected, actual, torch.finfo(actual.dtype).tiny, 0.0, 1.0, None)
    if screened and screened.figures:
        return difference_of(name, screened.figures, actual.shape, actual.dtype)
    if not is_real(actual):
        differing = int(np.count_nonzero(to_numpy(expected) != to_numpy(actual)))
        return Difference(name, elements, differing, mismatch=f"{differing} other values" if differing else None)
    left, right = as_numbers(expected), as_numbers(actual)
    tally, dtype = Tally(name, elements, actual.dtype if is_float(actual) else None), working_type(left, right)
    for start, (left_chunk, right_chunk) in chunks(left, right):
        tally.add(start, left_chunk.to(dtype), right_chunk.to(dtype))
    difference = tally.finish(left, right, tally.worst_position)
    if not is_float(actual) and numpy_type(actual).itemsize == 8:
        # Integers past 2**53 can differ where their float64 values do not.
        difference.differing = int(torch.count_nonzero(expected.view(torch.int64) ^ actual.view(torch.int64)))
        difference.max_abs, difference.max_ulps = max(difference.max_abs, 1.0), max(difference.max_ulps, 1.0)
    return difference


def _measure_sequence(name: str, expected: list[Any], actual: list[Any]) -> Difference:
    """The figures of the worst item, with the counts of all."""
    if len(expected) != len(actual):
        return Difference(name, 1, 1, mismatch=f"{len(expected)} items against {len(actual)}")
    items = [measure(name, left, right) for left, right in zip(expected, actual, strict=True)]
    worst = max(items, key=lambda d: (d.mismatch is not None, d.relative_l2), default=Difference(name))
    if worst.worst_index is not None:
        worst.worst_index = [items.index(worst), *worst.worst_index]
    for count in ("elements", "differing", "nan_mismatches", "inf_mismatches"):
        setattr(worst, count, sum(getattr(item, count) for item in items))
    return worst


def same_bits(a: Value, b: Value) -> bool:
    """Whether two values have the same type, shape and bits, all NaNs alike."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_bits, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        pairs = ((a[key], b[key]) for key in a)
        return a.keys() == b.keys() and all(
            same_bits(x, y) if isinstance(x, list) else same_bits(np.asarray(x), np.asarray(y)) for x, y in pairs
        )
    if not (_is_tensor(a) and _is_tensor(b)):
        return _kind(a) == _kind(b) and bool(a == b)
    device = a.device if isinstance(a, torch.Tensor) else "cpu"
    a, b = to_torch(a, device), to_torch(b, device)
    if _type_name(a) != _type_name(b) or tuple(a.shape) != tuple(b.shape):
        return False
    if not isinstance(a, torch.Tensor) or a.is_complex():
        return bool(np.array_equal(to_numpy(a), to_numpy(b)))
    bits = SIGNED_OF_SIZE[a.element_size()]
    if torch.equal(a.view(bits), b.view(bits)):
        return True
    return a.is_floating_point() and all(
        (left.float().isnan() & right.float().isnan() | (left.view(bits) == right.view(bits))).all()
        for _, (left, right) in chunks(a, b)
    )


def _same_memory(a: Any, b: Any) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return same_bits(a, b)
    return a.dtype == b.dtype and ((a.data_ptr(), a.stride()) == (b.data_ptr(), b.stride()) or same_bits(a, b))


def heat_map(name: str, expected: Value, actual: Value) -> HeatMap | None:
    """None where the two cannot be subtracted or do not differ. A one-sided NaN counts as the largest difference."""
    expected, actual = to_torch(expected), to_torch(actual)
    if not (_is_tensor(expected) and _is_tensor(actual)) or describe_mismatch(expected, actual):
        return None
    if not is_real(actual) or 0 in actual.shape:
        return None
    left, right = as_numbers(expected), as_numbers(actual)
    height, width = (1, 1, *left.shape)[-2:]
    errors = torch.zeros(height, width, dtype=torch.float64)
    planes = (side.reshape(-1, height, width).split(max(1, _CPU_CHUNK // (height * width))) for side in (left, right))
    for a, b in zip(*planes, strict=True):
        error = (a.double() - b.double()).abs_().masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)
        errors = torch.maximum(errors, error.amax(0))
    if not errors.any():
        return None
    largest = float(errors.nan_to_num(0, 0).max()) or 1.0
    size = min(height, HEAT_MAP_CELLS), min(width, HEAT_MAP_CELLS)
    cells = torch.nn.functional.adaptive_max_pool2d(errors.nan_to_num(largest, largest)[None], size)[0]
    return HeatMap(name, list(left.shape), cells.tolist())


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.generic)


def _kind(value: Any) -> str:
    if _is_tensor(value):
        return "a tensor"
    return {list: "a sequence", dict: "a map", type(None): "nothing"}.get(type(value), type(value).__name__)


def _type_name(tensor: Any) -> str:
    if isinstance(tensor, torch.Tensor):
        return str(tensor.dtype).removeprefix("torch.")
    return "string" if tensor.dtype.kind in "OSUT" else tensor.dtype.name
