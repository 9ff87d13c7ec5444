"""The one-pass screen must give the general route's figures, or stand aside."""

import dataclasses

import numpy as np
import pytest
import torch

from onnxval.numerics import screening
from onnxval.ops.core.checking import check_output, screen_output
from onnxval.ops.core.estimates import Estimate

TINY = torch.finfo(torch.float32).tiny


def tensors(seed, count, device="cpu"):
    random = np.random.default_rng(seed)
    expected = (random.normal(size=count) * 10.0 ** random.integers(-6, 6)).astype(np.float32)
    actual = (expected * (1 + random.normal(size=count) * 1e-6)).astype(np.float32)
    spread = (np.abs(expected).mean() * random.uniform(1e-6, 1e-5, count)).astype(np.float32)
    return [torch.from_numpy(each).to(device) for each in (expected, actual, spread)]


def by_kernel(flat):
    from onnxval.numerics.screening_kernel import rows_on_device

    return screening.Screen(rows_on_device(flat, TINY, 1e-7, 1e-30)).figures


def on_host(flat):
    expected, actual, *spread = (each.cpu() for each in flat)
    return screening.screen(expected, actual, TINY, 1e-7, 1e-30, *(spread or [None])).figures


@pytest.mark.parametrize("count", [7, 1000, 70_001])
@pytest.mark.parametrize("seed", range(3))
def test_the_screen_gives_the_general_routes_figures(seed, count, device):
    expected, actual, spread = tensors(seed, count, device)
    estimate = dataclasses.replace(Estimate.exactly(expected, device), spread=spread, relative=1e-5)
    screened = screen_output(estimate, actual)
    assert screened.figures.share <= 1
    quick, general = check_output("y", estimate, actual, "p", screened), check_output("y", estimate, actual, "p")
    assert quick.difference.worst_index == general.difference.worst_index
    assert quick.difference.differing == general.difference.differing > 0
    for name in ("max_abs", "max_ulps", "relative_l2", "expected", "actual"):
        assert getattr(quick.difference, name) == pytest.approx(getattr(general.difference, name), rel=1e-5)
    assert (quick.allowance, quick.allowance_used) == pytest.approx((general.allowance, general.allowance_used))


@pytest.mark.parametrize("parts", [2, 3])
@pytest.mark.parametrize("count", [5, 1024, 3001])
def test_the_kernel_gives_the_hosts_figures(count, parts, device, monkeypatch):
    monkeypatch.setattr("onnxval.numerics.screening_kernel._MOST_PROGRAMS", 2)
    flat = tensors(count, count, device)[:parts]
    # The sum of the allowances only serves to reveal one that is not finite.
    assert by_kernel(flat)._replace(allowances=0) == pytest.approx(on_host(flat)._replace(allowances=0), rel=1e-5)


@pytest.mark.parametrize("route", [by_kernel, on_host])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("part", range(3))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_number_that_is_not_finite_is_left_to_the_general_route(part, value, route, device):
    flat = tensors(0, 1500, device)
    flat[part][1234] = value
    assert route(flat) is None


@pytest.mark.parametrize("position", [0, 40_000, 70_000])
def test_one_wrong_element_is_outside(position, device):
    expected, _, spread = tensors(1, 70_001, device)
    actual = expected.clone()
    actual[position] += 1.5 * spread[position]
    estimate = dataclasses.replace(Estimate.exactly(expected, device), spread=spread)
    error = check_output("y", estimate, actual, "p", screen_output(estimate, actual))
    assert error.outside == 1 and error.difference.worst_index == [position]


@pytest.mark.gpu
def test_the_kernel_builds():
    assert screening.fused_kernel() is not None
