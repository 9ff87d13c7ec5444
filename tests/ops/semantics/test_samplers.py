"""Resize, RoiAlign, GridSample and NMS over random attributes, against ONNX Runtime."""

import numpy as np
import pytest
from ops.semantics.nodes import assert_like_ort, f32, i64, pick

from graphs import normal

MODES = [
    "half_pixel",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
    "half_pixel_symmetric",
    "tf_crop_and_resize",
]


@pytest.mark.parametrize("transformation", MODES)
@pytest.mark.parametrize(
    ("mode", "antialias"), [("nearest", 0), ("linear", 0), ("cubic", 0), ("linear", 1), ("cubic", 1)]
)
def test_resize(device, mode, antialias, transformation):
    rng = np.random.default_rng(0)
    for _ in range(20):
        attributes = {"mode": mode, "antialias": antialias, "coordinate_transformation_mode": transformation}
        roi = scales = sizes = None
        if transformation == "tf_crop_and_resize":
            beyond = 0.02 if antialias else 0.2  # ONNX Runtime raises if a whole filter lies outside
            roi = f32(0, 0, *rng.uniform(-beyond, 0.4, 2), 1, 1, *rng.uniform(0.6, 1 + beyond, 2))
            attributes["extrapolation_value"] = 3.0
        if mode == "nearest":
            attributes["nearest_mode"] = pick(rng, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        if mode == "cubic":
            attributes["cubic_coeff_a"] = pick(rng, -0.75, -0.5)
        if mode == "cubic" or antialias:
            attributes["exclude_outside"] = pick(rng, 0, 1)
        if rng.random() < 0.5:
            scales = f32(1, 1, *(pick(rng, 0.5, 1, 1.02, 2, rng.uniform(0.3, 3)) for _ in range(2)))
        else:
            sizes = i64(1, 2, pick(rng, 1, *rng.integers(2, 40, 4)), rng.integers(2, 40))
        x = normal(1, 2, *rng.integers(4, 30, 2))
        assert_like_ort(device, "Resize", x, roi, scales, sizes, opset=19, tolerance=4e-6, **attributes)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_resize_axes_and_aspect_ratio(device, policy):
    x = normal(1, 2, 13, 22)
    assert_like_ort(
        device, "Resize", x, None, None, i64(9, 17), axes=[3, 2], mode="linear", keep_aspect_ratio_policy=policy
    )


def test_resize_coordinates_are_float32_even_in_float64(device):
    # Exact coordinates would be 1e-4 away here.
    assert_like_ort(
        device, "Resize", normal(1, 1, 3, 1920), None, None, i64(1, 1, 3, 641), mode="linear", tolerance=2e-7
    )


def test_linear_resize_spreads_infinities_as_ort_does(device):
    x = normal(1, 1, 4, 5)
    x[0, 0, 1, 1] = x[0, 0, -1, -1] = np.inf
    assert_like_ort(
        device, "Resize", x, None, f32(1, 1, 2, 2), mode="linear", coordinate_transformation_mode="asymmetric"
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_before_opset_11(device, mode):
    x = normal(1, 2, 7, 9)
    assert_like_ort(device, "Upsample", x, opset=7, scales=[1.0, 1.0, 2.0, 1.7], mode=mode)
    assert_like_ort(device, "Upsample", x, f32(1, 1, 2.5, 3), opset=9, mode=mode)
    assert_like_ort(device, "Resize", x, f32(1, 1, 0.6, 1.7), opset=10, mode=mode)
    assert_like_ort(device, "Resize", x, f32(), f32(), i64(1, 2, 5, 20), opset=11, mode=mode)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2, 3])
@pytest.mark.parametrize(
    "version", [{"opset": 10}, {"opset": 16}, {"opset": 16, "coordinate_transformation_mode": "output_half_pixel"}]
)
def test_roi_align(device, mode, ratio, version):
    rng = np.random.default_rng(1)
    starts = rng.uniform(-20, 900, (30, 2))
    rois = np.hstack([starts, starts + rng.uniform(0, 90, (30, 2)) * (rng.random((30, 1)) > 0.1)]).astype(np.float32)
    attributes = {"mode": mode, "sampling_ratio": ratio, "output_height": 3, "output_width": 4, "spatial_scale": 0.3}
    for count in (30, 0):
        inputs = normal(2, 2, 250, 270), rois[:count], rng.integers(0, 2, count)
        assert_like_ort(device, "RoiAlign", *inputs, tolerance=5e-7, **attributes, **version)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("opset", "mode", "lengths"),
    [(16, "bilinear", (9, 700)), (16, "nearest", (4, 8)), (16, "bicubic", (9, 6)), (20, "linear", (3, 4, 5))],
)
def test_grid_sample(device, opset, mode, lengths, padding_mode, align_corners):
    grid = normal(2, *[6] * len(lengths), len(lengths)) * 1.5
    grid[0] = (grid[0] * 4).round() / 4  # ties and borders
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    assert_like_ort(device, "GridSample", normal(2, 3, *lengths), grid, opset=opset, **attributes)


@pytest.mark.parametrize("center_point_box", [0, 1])
def test_nms(device, center_point_box):
    rng = np.random.default_rng(2)
    boxes = rng.integers(0, 12, (2, 80, 4)).astype(np.float32)
    scores = rng.integers(0, 8, (2, 3, 80)).astype(np.float32) / 8
    for limits in ([], [i64(9)], [i64(2**62), f32(0.5)], [i64(20), f32(0.25), f32(0.5)], [i64(5), None, f32(2)]):
        assert_like_ort(device, "NonMaxSuppression", boxes, scores, *limits, center_point_box=center_point_box)
