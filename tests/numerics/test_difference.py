import ml_dtypes
import numpy as np
import pytest
import torch

from graphs import normal
from onnxval.numerics.difference import heat_map, measure, same_bits


@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
def test_figures_match_plain_float64_formulas(scale, device):
    expected = normal(3, 50_000) * np.float32(scale)
    actual = expected + normal(3, 50_000, seed=1) * np.float32(scale / 100)
    e, a = expected.astype(float), actual.astype(float)
    found = measure("y", expected, actual, device)
    assert found.max_abs == pytest.approx(np.abs(a - e).max())
    assert found.relative_l2 == pytest.approx(np.linalg.norm(a - e) / np.linalg.norm(e), rel=1e-5)
    assert found.cosine == pytest.approx((a * e).sum() / np.linalg.norm(a) / np.linalg.norm(e), abs=1e-8)
    assert found.max_ulps == pytest.approx((np.abs(a - e) / np.spacing(np.abs(expected))).max(), rel=1e-5)
    assert found.differing == (expected != actual).sum()
    assert tuple(found.worst_index) == np.unravel_index(np.abs(a - e).argmax(), e.shape)
    assert (found.expected, found.actual) == (e[*found.worst_index], a[*found.worst_index])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_ulps_are_those_of_the_actual_type(dtype):
    actual = np.array([1 + 3 * float(ml_dtypes.finfo(dtype).eps)], dtype)
    found = measure("y", np.ones(1), actual)
    assert (found.max_ulps, found.mismatch) == (3, None)


def test_nan_and_infinity_are_counted_apart():
    expected = np.array([1, np.nan, np.nan, np.inf, np.inf, 2], np.float32)
    actual = np.array([1.5, -np.nan, 0, np.inf, -np.inf, np.inf], np.float32)
    found = measure("y", expected, actual)
    assert (found.nan_mismatches, found.inf_mismatches, found.differing) == (1, 2, 4)
    assert (found.max_abs, found.relative_l2, found.worst_index) == (0.5, 0.5, [2])


@pytest.mark.parametrize(
    ("expected", "actual", "mismatch"),
    [
        (np.zeros((3, 4)), np.zeros((2, 4)), "shape [3, 4] against [2, 4]"),
        (np.zeros(2, np.int32), np.zeros(2, np.int64), "type int32 against int64"),
        ([np.zeros(2)], [], "1 items against 0"),
        (None, np.zeros(2), "nothing against a tensor"),
        ({"a": 1.0}, {"a": 2.0}, "other entries"),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), "1 other values"),
    ],
)
def test_what_cannot_be_subtracted_is_a_mismatch(expected, actual, mismatch):
    found = measure("y", expected, actual)
    assert found.mismatch == mismatch
    assert found.differing
    assert not same_bits(expected, actual)
    assert same_bits(actual, actual)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint32, np.int64, ml_dtypes.int4, ml_dtypes.float8_e4m3fn])
def test_discrete_types(dtype):
    expected, actual = np.array([0, 1, 1]).astype(dtype), np.array([0, 0, 1]).astype(dtype)
    found = measure("y", expected, actual)
    assert (found.differing, found.max_abs, found.worst_index) == (1, 1, [1])
    assert measure("y", expected, expected.copy()).differing == 0


def test_large_integers_differ_where_float64_does_not():
    assert measure("y", np.array([2**60]), np.array([2**60 + 1])).differing == 1


def test_empty_scalar_and_sequence():
    assert measure("y", np.zeros((0, 3)), np.zeros((0, 3), np.float32)).differing == 0
    assert measure("y", np.float32(1), np.float32(2)).worst_index == []
    found = measure("y", [np.ones(2), np.ones(3)], [np.ones(2), np.array([1, 1, 3.0])])
    assert (found.elements, found.differing, found.worst_index) == (5, 1, [1, 2])


def test_same_bits_tells_zeros_apart_but_not_nans():
    assert same_bits(np.array([np.nan, 1]), torch.tensor([-np.nan, 1], dtype=torch.float64))
    assert not same_bits(np.array([0.0]), np.array([-0.0]))
    assert measure("y", np.array([0.0]), np.array([-0.0])).differing == 1


def test_heat_map_shows_where_the_difference_lies():
    expected = normal(2, 3, 128, 32)
    actual = expected.copy()
    actual[1, 2, 127, 5] += 2
    actual[0, 0, 0, 0] = np.nan
    cells = np.array(heat_map("y", expected, actual).cells)
    assert cells.shape == (64, 32)
    assert np.argwhere(cells).tolist() == [[0, 0], [63, 5]]
    assert heat_map("y", expected, expected) is None
