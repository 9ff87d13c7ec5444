import numpy as np
import pytest

from graphs import normal
from onnxval.errors import InputError
from onnxval.sweeps.policies import CrossCheck, Levels, Tolerance


def test_a_tolerance_names_the_tensor_count_index_values_and_allowance():
    expected = np.float32([[1, 100], [2, 3]])
    actual = np.float32([[1.25, 100.5], [2, 4]])
    assert Tolerance(atol=1).check("y", expected, actual) is None
    assert str(Tolerance(atol=0.1, rtol=0.01).check("y", expected, actual)) == (
        "tensor y: 2 of 4 elements are outside atol=0.1, rtol=0.01; "
        "worst at [1, 1]: reference 3, candidate 4, allowance 0.13"
    )


@pytest.mark.parametrize(("expected", "actual"), [(1, np.nan), (np.nan, 1), (np.inf, -np.inf), (np.inf, 1)])
def test_a_one_sided_nan_or_infinity_passes_no_tolerance(expected, actual):
    assert Tolerance(atol=1e30, rtol=1).check("y", np.float32([expected]), np.float32([actual])).count == 1


def test_the_same_nans_and_infinities_agree():
    values = np.float32([np.nan, np.inf, -np.inf])
    assert Tolerance().check("y", values, values.copy()) is None


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64", "uint64"])
def test_levels_neither_wrap_nor_round(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert Levels(1, 1).check("y", np.array([low], dtype), np.array([high], dtype)).count == 1
    assert Levels(1, 1).check("y", np.array([high], dtype), np.array([high - 2], dtype)).count == 1
    assert Levels(1, 1).check("y", np.array([high], dtype), np.array([high - 1], dtype)) is None


def test_the_bound_on_the_mean_tells_truncation_from_rounding_noise():
    values = 100 + 20 * normal(1000)
    rounded = values.round().astype(np.uint8)
    assert Levels(1, 0.25).check("y", rounded, (values + 0.1 * normal(1000, seed=1)).round().astype(np.uint8)) is None
    assert "the mean difference is 0.495" in str(Levels(1, 0.25).check("y", rounded, values.astype(np.uint8)))


def with_error(truth, size, seed):
    return (truth + size * np.random.default_rng(seed).uniform(-1, 1, truth.shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("times", "passes"), [(1, ["loose", "medium", "strict"]), (1.35, ["loose", "medium"]), (1.75, ["loose"]), (3, [])]
)
def test_cross_check_levels(times, passes):
    truth = normal(4000, dtype=np.float64)
    truth[0] = 0
    expected, actual = with_error(truth, 1e-5, 1), with_error(truth, times * 1e-5, 2)
    levels = ["loose", "medium", "strict"]
    assert [level for level in levels if CrossCheck.at(level).check("y", truth, expected, actual) is None] == passes


def test_cross_check_finds_one_bad_element_that_the_means_hide():
    truth = normal(40000, dtype=np.float64)
    expected, actual = with_error(truth, 1e-5, 1), with_error(truth, 1e-5, 2)
    actual[7] += 1e-3
    mismatch = CrossCheck.at("loose").check("y", truth, expected, actual)
    assert (mismatch.count, mismatch.index) == (1, [7])
    actual[7] = np.nan
    assert CrossCheck.at("loose").check("y", truth, expected, actual).index == [7]


def test_an_exact_reference_allows_a_rare_last_bit_but_no_more():
    truth = np.arange(1.0, 101.0)
    expected, actual = truth.astype(np.float32), truth.astype(np.float32)
    actual[60] = np.nextafter(actual[60], np.float32(np.inf))
    assert CrossCheck.at("strict").check("y", truth, expected, actual) is None
    assert CrossCheck.at("loose").check("y", truth, expected, actual * np.float32(1.00001)) is not None


@pytest.mark.parametrize("level", ["tight", (1, 2), (1, 0, 1)])
def test_an_unknown_level_is_refused(level):
    with pytest.raises(InputError, match="loose, medium, strict"):
        CrossCheck.at(level)
