"""The gate sees each channel, row and column on its own scale, and a channel near zero raises no alarm."""

import numpy as np
import pytest

import onnxval
from graphs import normal, parse
from onnxval.comparison.gate import Gate
from scripted import Scripted


def holds(expected, actual):
    return not Gate().compare({}, {"y": np.float32(expected)}, {"y": np.float32(actual)}).changed


def scaled(values, axis, index, factor):
    changed = values.copy()
    np.moveaxis(changed, axis, 0)[index] *= factor
    return changed


@pytest.mark.parametrize(
    ("shape", "axis"), [((64, 6), 1), ((1, 10), 1), ((2, 8, 16, 16), 1), ((1, 84, 400), 1), ((40, 32), 0)]
)
@pytest.mark.parametrize("large", [1e3, 1e9])
def test_one_large_channel_hides_no_other(shape, axis, large):
    values = scaled(np.abs(normal(*shape)) + 0.5, axis, 0, large)
    assert not holds(values, scaled(values, axis, 2, 1.2))
    assert holds(values, values * (1 + 2e-3 * normal(*shape, seed=1)))


@pytest.mark.parametrize("rows", [1, 3])
def test_large_channels_hide_no_small_one_in_a_few_rows(rows):
    values = np.tile([200, 310, 150, 420, 0.9], (rows, 1))
    rounded = values * (1 + 1e-6 * normal(rows, 5))
    assert not holds(values, scaled(rounded, 1, 4, 0.7))
    assert holds(values, values + 0.1 * normal(rows, 5))


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38, -np.inf])
def test_a_mask_in_every_row_and_column_hides_nothing(mask):
    is_masked = np.triu(np.ones((32, 32), bool), 1) | np.eye(32, k=-31, dtype=bool)
    values = normal(32, 32)
    assert not holds(np.where(is_masked, mask, values), np.where(is_masked, mask, values * 1.1))


@pytest.mark.parametrize("shape", [(1, 1000), (8, 1000), (64, 16), (1, 32, 14, 14)])
@pytest.mark.parametrize("size", [1e-3, 1, 30])
def test_noise_on_a_channel_near_zero_raises_no_alarm(shape, size):
    values = scaled(normal(*shape) * size, 1, 3, 1e-7)
    assert holds(values, values + normal(*shape, seed=1) * min(size, 1) * 3e-3)


def test_the_small_probabilities_of_a_softmax_raise_no_alarm():
    logits = normal(4, 1000) * 4
    first, second = (
        np.exp(each) / np.exp(each).sum(1, keepdims=True) for each in (logits, logits + normal(4, 1000, seed=1) * 4e-3)
    )
    assert holds(first, second)


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_changed_weight_behind_a_mask_is_a_fault(rewritten):
    weights, bias = normal(16, 10, seed=1), np.float32([0] * 8 + [-1e9] * 2)
    text = "(float[4,16] x) => (float[4,10] y) { [project] y = Gemm(x, w, b) }"
    twin_text = text.replace("y = Gemm(x, w, b)", "a = MatMul(x, w) y = Add(a, b)") if rewritten else text
    twin = parse(twin_text, w=scaled(weights, 1, 1, 1.002), b=bias)
    found = onnxval.compare(parse(text, w=weights, b=bias), [Scripted()], against=twin, detections="none").comparisons[
        0
    ]
    assert (found.first_divergent.node, found.first_divergent.cause) == ("project", "model")
