import cv2
import numpy as np
import pytest
import torch
from expansions import expand, homographies, launch, noise

from onnxval_models.functions import BORDERS, INTERPOLATIONS
from onnxval_ops.warp_perspective import warp_perspective

OPENCV = {
    "nearest": cv2.INTER_NEAREST,
    "linear": cv2.INTER_LINEAR,
    "cubic": cv2.INTER_CUBIC,
    "lanczos4": cv2.INTER_LANCZOS4,
    "constant": cv2.BORDER_CONSTANT,
    "replicate": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT,
    "reflect101": cv2.BORDER_REFLECT_101,
    "wrap": cv2.BORDER_WRAP,
}
IDENTITY = np.eye(3, dtype=np.float32)[None]


def assert_matches_expansion(inputs, device, provider="CPUExecutionProvider", **attributes):
    (actual,) = launch(warp_perspective, inputs, device, **attributes)
    (expected,) = expand("WarpPerspective", inputs, provider, **attributes)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    error = np.abs(actual.astype(float) - expected)
    if attributes.get("interpolation") == "nearest":
        assert error.max() == 0
    elif actual.dtype == np.float32:
        assert error.max() <= 16 * 2.0**-24 * 255
    else:
        assert error.max() <= 1 and error.mean() <= 1e-3


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_matches_the_expansion_and_opencv(device, interpolation, border):
    # Every coordinate is a multiple of 1/32, where OpenCV's five sub-pixel bits lose nothing; none is a half.
    matrix = np.array([[[1.25, 0.375, -31 - 1 / 32], [-0.5, 1.125, -9 - 3 / 32], [0, 0, 1]]], np.float32)
    inputs = {"images": noise(1, 9, 13, 1, dtype=np.float32), "matrices": matrix}
    attributes = {"size": (40, 48), "interpolation": interpolation, "border": border, "border_value": 77.0}
    (actual,) = launch(warp_perspective, inputs, device, layout="NHWC", **attributes)
    (expansion,) = expand("WarpPerspective", inputs, layout="NHWC", **attributes)
    flags = OPENCV[interpolation] | cv2.WARP_INVERSE_MAP
    opencv = cv2.warpPerspective(inputs["images"][0], matrix[0], (48, 40), None, flags, OPENCV[border], 77.0)
    np.testing.assert_allclose(actual, expansion, rtol=0, atol=16 * 2.0**-24 * 255)
    # OpenCV 5's cubic stops following the border rule about 15 pixels outside the image.
    compared = np.s_[10:30, 16:32] if interpolation == "cubic" else np.s_[:]
    np.testing.assert_allclose(actual[0, ..., 0][compared], opencv[compared], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("interpolation", "levels"), [("linear", 1), ("cubic", 1), ("lanczos4", 8)])
def test_a_tilted_uint8_view_is_within_opencvs_fixed_point(device, interpolation, levels):
    inputs = {"images": noise(1, 20, 30, 3), "matrices": homographies(1, (20, 30), (25, 33))}
    attributes = {"size": (25, 33), "interpolation": interpolation, "border": "reflect101", "layout": "NHWC"}
    (actual,) = launch(warp_perspective, inputs, device, **attributes)
    flags = OPENCV[interpolation] | cv2.WARP_INVERSE_MAP
    opencv = cv2.warpPerspective(
        inputs["images"][0], inputs["matrices"][0], (33, 25), None, flags, OPENCV["reflect101"]
    )
    assert np.abs(actual[0].astype(int) - opencv).max() <= levels


@pytest.mark.parametrize(
    ("dtype", "zero_point", "layout", "channels", "interpolation"),
    [
        (np.float32, 0, "NCHW", 3, "linear"),
        (np.float32, 0, "NHWC", 5, "linear"),
        (np.uint8, 127, "NCHW", 2, "cubic"),
        (np.uint8, 3, "NHWC", 3, "nearest"),
        (np.int8, 0, "NHWC", 2, "cubic"),
    ],
)
def test_123_matrices_over_5_images(device, dtype, zero_point, layout, channels, interpolation):
    shape = [{"N": 5, "C": channels, "H": 10, "W": 11}[axis] for axis in layout]
    index = np.random.default_rng(0).integers(0, 5, 123, np.int32)
    inputs = {"images": noise(*shape, dtype=dtype), "matrices": homographies(123, (10, 11), (7, 9)), "index": index}
    attributes = {"interpolation": interpolation, "layout": layout, "zero_point": zero_point, "border_value": -9.5}
    assert_matches_expansion(inputs, device, size=(7, 9), **attributes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "provider", ["CPUExecutionProvider", pytest.param("CUDAExecutionProvider", marks=pytest.mark.cuda)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize(("interpolation", "border"), list(zip([*INTERPOLATIONS, "linear"], BORDERS, strict=True)))
def test_large_images(device, interpolation, border, dtype, provider):
    inputs = {"images": noise(2, 3, 540, 960, dtype=dtype), "matrices": homographies(2, (540, 960), (257, 321))}
    attributes = {"size": (257, 321), "interpolation": interpolation, "border": border}
    assert_matches_expansion(inputs, device, provider, **attributes)
    first, second = (launch(warp_perspective, inputs, device, **attributes)[0] for _ in range(2))
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("border", BORDERS)
def test_the_horizon_and_a_single_column(device, border):
    through_zero = [[1, 0, -2], [0, 1, -1], [0.5, 0, -1]]
    matrices = np.array([through_zero, np.zeros((3, 3)), np.full((3, 3), np.nan)], np.float32)
    inputs = {"images": noise(3, 1, 4, 1, dtype=np.float32), "matrices": matrices}
    assert_matches_expansion(inputs, device, size=(4, 5), border=border)


def test_nearest_rounds_halves_to_even(device):
    inputs = {
        "images": np.arange(4, dtype=np.uint8).reshape(1, 1, 1, 4),
        "matrices": IDENTITY * np.float32([0.5, 1, 1]),
    }
    (actual,) = launch(warp_perspective, inputs, device, size=(1, 8), interpolation="nearest", border_value=9)
    assert actual.ravel().tolist() == [0, 0, 1, 2, 2, 2, 3, 9]


def test_the_border_value_counts_from_the_zero_point_and_saturates(device):
    inputs = {"images": np.full((1, 1, 1, 1), 50, np.uint8), "matrices": IDENTITY}
    for value, level in [(0, 100), (-30, 70), (1e9, 255)]:
        (actual,) = launch(warp_perspective, inputs, device, size=(1, 2), zero_point=100, border_value=value)
        assert actual.ravel().tolist() == [50, level]


def test_strided_inputs_out_and_no_matrices(device):
    images = torch.from_numpy(noise(2, 6, 14, 3, dtype=np.float32)).to(device).permute(0, 3, 1, 2)[..., ::2]
    matrices = torch.from_numpy(homographies(2, (6, 7), (5, 4))).to(device)
    out = images.new_empty(2, 3, 5, 4)
    assert warp_perspective(images, matrices.mT.contiguous().mT, size=(5, 4), out=out) is out
    assert torch.equal(out, warp_perspective(images.contiguous(), matrices, size=(5, 4)))
    no_index = torch.empty(0, dtype=torch.int64, device=device)
    assert warp_perspective(images, matrices[:0], no_index, size=(5, 4)).shape == (0, 3, 5, 4)


@pytest.mark.parametrize(
    ("change", "attributes", "error", "message"),
    [
        ({"index": np.array([1])}, {}, IndexError, r"holds 1, outside \[0, 1\)"),
        ({"index": np.array([-1])}, {}, IndexError, "holds -1"),
        ({"index": np.array([0, 0])}, {}, ValueError, r"index must have shape \[1\]"),
        ({"matrices": IDENTITY.repeat(2, 0)}, {}, ValueError, r"matrices must have shape \[1, 3, 3\]"),
        ({"matrices": IDENTITY.astype(float)}, {}, TypeError, "matrices must be"),
        ({"images": noise(1, 1, 0, 4)}, {}, ValueError, "images' size"),
        ({"out": noise(1, 1, 2, 2, dtype=np.int8)}, {}, TypeError, "out must be"),
        ({}, {"border": "mirror"}, ValueError, "border must be one of"),
        ({}, {"size": (2, -1)}, ValueError, "size must be"),
        ({}, {"zero_point": 256}, ValueError, r"\[0, 255\]"),
        ({}, {"border_value": np.nan}, ValueError, "finite"),
    ],
)
def test_rejects(device, change, attributes, error, message):
    inputs = {"images": noise(1, 1, 4, 4), "matrices": IDENTITY} | change
    with pytest.raises(error, match=message):
        launch(warp_perspective, inputs, device, **{"size": (2, 2)} | attributes)


@pytest.mark.gpu
def test_past_two_to_the_31_elements(device):
    images = torch.zeros(1, 3, 2**15, 2**15, dtype=torch.uint8, device=device)
    images[0, :, -1, -1] = torch.tensor([1, 2, 3], device=device)
    warped = warp_perspective(images, torch.from_numpy(IDENTITY).to(device), size=images.shape[2:])
    assert torch.equal(warped, images)
