import numpy as np
import pytest
import torch

from graphs import normal
from on_ort import assert_same_bits, floats, launch, on_ort, uniform, with_specials
from onnxval_ops.roi_align import roi_align

EDGE_ROIS = floats(
    [0, 0, 0, 0],  # no size
    [4.2, 3.1, 4.3, 3.2],  # under a pixel
    [0, 0, 22, 18],  # the whole map
    [-9, -7, 5, 4],  # partly off it
    [15, 12, 30, 27],
    [40, 40, 48, 47],  # wholly off it
    [-3, -3, -1, -1],  # around the cut-off at −1
    [21, 17, 25, 21],  # and at the length
)


def random_rois(count, width, height, longest):
    corners = uniform(-0.1, 1, count, 2, seed=1) * floats(width, height)
    return np.hstack([corners, corners + uniform(0, longest, count, 2, seed=2)])


def agree(x, rois, device, **attributes):
    inputs = [x, rois, np.random.default_rng(0).integers(len(x), size=len(rois))]
    assert_same_bits(launch(roi_align, inputs, device, **attributes), on_ort("RoiAlign", inputs, **attributes))


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("ratio", [0, 1, 2, 3])
def test_every_bit_equals_ort(device, mode, coordinates, ratio):
    rois = np.vstack([EDGE_ROIS, random_rois(12, 22, 18, 14)])
    attributes = {"output_height": 3, "output_width": 4, "spatial_scale": 0.5, "sampling_ratio": ratio}
    x = with_specials(normal(3, 9, 9, 11))
    x[:, 0, 0, 0] = np.inf  # which samples off the map read
    agree(x, rois, device, mode=mode, coordinate_transformation_mode=coordinates, **attributes)


@pytest.mark.parametrize(("coordinates", "ratio"), [("half_pixel", 2), ("output_half_pixel", 0)])
def test_inverted_rois(device, coordinates, ratio):
    rois = floats([5, 5, 1, 2], [5, 1, 2, 4])
    agree(normal(1, 2, 7, 7), rois, device, coordinate_transformation_mode=coordinates, sampling_ratio=ratio)


def test_map_of_one_pixel(device):
    agree(normal(1, 1, 1, 1), floats([0, 0, 1, 1]), device, output_height=2, output_width=2)


def test_float16_is_rounded_once(device):
    x, rois, indices = normal(1, 3, 9, 11).astype(np.float16), EDGE_ROIS.astype(np.float16), np.zeros(8, np.int64)
    wide = on_ort("RoiAlign", [x.astype(np.float32), rois.astype(np.float32), indices], sampling_ratio=2)
    assert_same_bits(launch(roi_align, [x, rois, indices], device, sampling_ratio=2), wide.astype(np.float16))


def test_no_rois(device):
    inputs = [normal(1, 3, 4, 4), normal(0, 4), np.zeros(0, np.int64)]
    assert launch(roi_align, inputs, device, output_height=2).shape == (0, 3, 2, 1)


@pytest.mark.parametrize("index", [-1, 2, 2**40])
def test_batch_index_out_of_range(device, index):
    with pytest.raises(IndexError, match=rf"batch_indices holds {index}, outside \[0, 2\)"):
        launch(roi_align, [normal(2, 1, 4, 4), EDGE_ROIS[:2], np.array([0, index])], device)


@pytest.mark.parametrize("end", [1e9, np.inf, np.nan])
def test_wild_roi_with_an_adaptive_grid_is_refused(device, end):
    with pytest.raises(ValueError, match=r"ROI 1 .* clip the ROIs"):
        launch(roi_align, [normal(1, 1, 4, 4), floats([0, 0, 1, 1], [0, 0, end, 3]), np.zeros(2, np.int64)], device)


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 2), ("avg", 0), ("max", 2), ("max", 0)])
def test_large(mode, ratio):
    attributes = {"output_height": 7, "output_width": 7, "spatial_scale": 0.25, "sampling_ratio": ratio}
    agree(normal(2, 200, 100, 152), random_rois(500, 608, 400, 160), "cuda", mode=mode, **attributes)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(33, 64, 1024, 1024, dtype=torch.float16, device="cuda")
    rois = torch.from_numpy(random_rois(50, 1024, 1024, 30)).to(x)
    last = torch.full((50,), 32, device="cuda")
    assert torch.equal(roi_align(x, rois, last), roi_align(x[32:].clone(), rois, last - 32))
