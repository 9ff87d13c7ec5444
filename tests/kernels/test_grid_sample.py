import numpy as np
import pytest
import torch

from graphs import normal
from on_ort import assert_same_bits, floats, launch, on_ort, uniform, with_specials
from onnxval_ops.grid_sample import grid_sample

PADDINGS = ["zeros", "border", "reflection"]


def agree(x, grid, device, **attributes):
    expected = on_ort("GridSample", [x, grid], opset=20, **attributes)
    assert_same_bits(launch(grid_sample, [x, grid], device, **attributes), expected)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("align", [0, 1])
def test_every_bit_equals_ort(device, mode, padding, align):
    grid = uniform(-1.3, 1.3, 2, 9, 13, 2)
    grid[:, :3] = np.round(grid[:, :3] * 8) / 8  # pixel centres, ties and borders
    grid[:, 3] *= 7  # several reflections away
    agree(with_specials(normal(2, 9, 8, 5)), grid, device, mode=mode, padding_mode=padding, align_corners=align)


@pytest.mark.parametrize("padding", PADDINGS)
def test_map_of_one_pixel(device, padding):
    agree(normal(1, 1, 1, 1), uniform(-3, 3, 1, 4, 4, 2), device, padding_mode=padding)


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_points_far_away(device, padding):
    grid = floats([1e4, 0], [-3e6, 0.3], [0.2, 4e6], [1e7, 1e7], [-1e9, 0.1], [1e12, -1e12]).reshape(1, 1, -1, 2)
    agree(normal(1, 2, 8, 5), grid, device, padding_mode=padding)


@pytest.mark.parametrize("padding", PADDINGS)
def test_points_that_are_not_finite_read_nothing_outside_the_map(device, padding):
    grid = floats([np.nan, 0], [0, np.inf], [-np.inf, 3e38]).reshape(1, 1, -1, 2)
    x = np.ones((1, 2, 8, 5), np.float32)
    result = launch(grid_sample, [x, grid], device, mode="nearest", padding_mode=padding)
    assert (result == (padding != "zeros")).all()


def test_float16_is_rounded_once(device):
    inputs = [normal(1, 3, 8, 5).astype(np.float16), uniform(-1, 1, 1, 6, 6, 2).astype(np.float16)]
    wide = on_ort("GridSample", [value.astype(np.float32) for value in inputs], mode="bilinear")
    assert_same_bits(launch(grid_sample, inputs, device, mode="bilinear"), wide.astype(np.float16))


def test_empty_grid(device):
    assert launch(grid_sample, [normal(2, 3, 4, 4), normal(2, 0, 5, 2)], device).shape == (2, 3, 0, 5)


def test_volumes_are_left_to_the_caller(device):
    with pytest.raises(NotImplementedError, match="2 spatial axes, not 3"):
        launch(grid_sample, [normal(1, 1, 2, 2, 2), normal(1, 2, 2, 2, 3)], device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "padding", "align"),
    [("linear", "zeros", 0), ("linear", "border", 1), ("nearest", "zeros", 1), ("cubic", "reflection", 0)],
)
def test_large(mode, padding, align):
    grid = uniform(-1.2, 1.2, 3, 150, 170, 2)
    agree(normal(3, 72, 131, 97), grid, "cuda", mode=mode, padding_mode=padding, align_corners=align)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(33, 64, 1024, 1024, dtype=torch.float16, device="cuda")
    grid = torch.rand(33, 1024, 1024, 2, device="cuda") * 2 - 1
    assert torch.equal(grid_sample(x, grid)[32:], grid_sample(x[32:].clone(), grid[32:].clone()))
