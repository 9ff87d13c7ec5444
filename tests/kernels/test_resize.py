import numpy as np
import pytest
import torch

from graphs import normal
from on_ort import assert_same_bits, floats, launch, on_ort, uniform, with_specials
from onnxval_ops.resize import STRIPS, _plan, resize
from onnxval_ops.resize_geometry import COORDINATE_MODES
from onnxval_ops.resize_taps import NEAREST_MODES

MODES = ["nearest", "linear", "cubic"]
CROP = "tf_crop_and_resize"


def agree(x, device, roi=None, scales=None, sizes=None, **attributes):
    inputs = [x, roi and floats(*roi), scales and floats(*scales), sizes and np.array(sizes)]
    assert_same_bits(launch(resize, inputs, device, **attributes), on_ort("Resize", inputs, **attributes))


def pixels(*shape, dtype=np.uint8):
    limits = np.iinfo(dtype)
    return uniform(limits.min - 60, limits.max + 60, *shape).clip(limits.min, limits.max).astype(dtype)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("coordinates", COORDINATE_MODES)
def test_every_bit_equals_ort(device, mode, coordinates):
    x = with_specials(normal(2, 3, 11, 14))
    arguments = {"mode": mode, "coordinate_transformation_mode": coordinates, "extrapolation_value": 7.3}
    arguments["roi"] = [0, 0, -0.2, 0.1, 1, 1, 0.9, 1.3] if coordinates == CROP else None
    for scales in [1, 1, 2, 2], [1, 1, 0.6, 1.7], [1, 1, 1, 0.45], [1, 1, 1.02, 3]:
        agree(x, device, scales=scales, **arguments)
    for sizes in [2, 3, 25, 9], [2, 3, 1, 1]:
        agree(x, device, sizes=sizes, **arguments)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_strips(device, mode, monkeypatch):
    """Over several strips, and backwards. Only a GPU takes this kernel by itself."""
    monkeypatch.setitem(STRIPS, mode, ((6, 64), 1))
    monkeypatch.setattr("onnxval_ops.resize._plan", _plan.__wrapped__)
    x = with_specials(normal(1, 2, 5, 9))
    agree(x, device, sizes=[1, 2, 11, 13], mode=mode, exclude_outside=int(mode == "cubic"))
    agree(x, device, [0, 0, 1.2, 0, 1, 1, 0.1, 0.8], sizes=[1, 2, 6, 4], mode=mode, coordinate_transformation_mode=CROP)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_strips_in_which_many_rows_share_a_window(device, mode, monkeypatch):
    """A narrow crop enlarges more than the sizes say, so its windows are split."""
    monkeypatch.setitem(STRIPS, mode, ((6, 64), 1))
    monkeypatch.setattr("onnxval_ops.resize._plan", _plan.__wrapped__)
    x = with_specials(normal(1, 1, 4, 9))
    agree(x, device, [0, 0, 0.4, 0, 1, 1, 0.5, 1], sizes=[1, 1, 7, 16], mode=mode, coordinate_transformation_mode=CROP)
    agree(x[:, :, :2], device, sizes=[1, 1, 15, 16], mode=mode)


@pytest.mark.parametrize("rounding", NEAREST_MODES)
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners"])
def test_nearest_ties(device, rounding, coordinates):
    arguments = {"nearest_mode": rounding, "coordinate_transformation_mode": coordinates}
    for shape, sizes in ((20, 14), [6, 4]), ((6, 26), [12, 64]), ((10, 3), [15, 5]):
        agree(normal(*shape), device, sizes=sizes, **arguments)


@pytest.mark.parametrize(
    ("mode", "shape", "sizes"),
    [
        ("nearest", (7,), [12]),
        ("nearest", (2, 3, 4, 5), [3, 2, 9, 4]),
        ("nearest", (2, 3, 4, 5, 2), [3, 3, 7, 2, 5]),
        ("nearest", (2, 5, 6, 3), [2, 8, 4, 3]),
        ("linear", (5, 6), [8, 4]),
        ("linear", (2, 5, 6, 3), [2, 8, 4, 3]),
        ("linear", (2, 5, 6, 3), [2, 8, 6, 3]),
        ("linear", (4, 5, 6), [7, 3, 11]),
        ("linear", (4, 5, 6), [4, 5, 11]),
        ("linear", (2, 2, 4, 5, 6), [2, 2, 7, 3, 11]),
        ("linear", (1, 2, 1, 1), [1, 2, 3, 4]),
        ("cubic", (5, 6), [8, 4]),
        ("cubic", (2, 5, 6, 3), [2, 8, 13, 3]),
        ("cubic", (2, 5, 6, 16), [2, 8, 6, 16]),
        ("linear", (2, 5, 6, 16), [2, 8, 4, 16]),
    ],
    ids=str,
)
def test_ranks_and_layouts(device, mode, shape, sizes):
    agree(normal(*shape), device, sizes=sizes, mode=mode)


@pytest.mark.parametrize("a", [-0.5, -0.6])
@pytest.mark.parametrize("exclude", [0, 1])
def test_cubic_options(device, a, exclude):
    agree(normal(1, 2, 7, 9), device, sizes=[1, 2, 17, 6], mode="cubic", cubic_coeff_a=a, exclude_outside=exclude)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("sizes", [[2, 9, 23, 7], [2, 20, 7, 11]], ids=["nchw", "nhwc"])
def test_integers(device, dtype, mode, sizes):
    x = pixels(2, 9, 10, 11, dtype=dtype)
    agree(x, device, sizes=sizes, mode=mode)
    crop = {"roi": [0, 0, -0.1, 0, 1, 1, 0.8, 1], "coordinate_transformation_mode": CROP, "extrapolation_value": 9.7}
    agree(x, device, sizes=sizes, mode=mode, **crop)


@pytest.mark.parametrize("mode", MODES)
def test_one_axis_is_a_row_of_an_image(device, mode):
    """ORT interpolates nothing of rank 1."""
    x = normal(9)
    expected = on_ort("Resize", [np.stack([x, x]), None, None, np.array([2, 14])], mode=mode)[0]
    assert_same_bits(launch(resize, [x, None, None, np.array([14])], device, mode=mode), expected)


def test_cubic_volume_is_separable(device):
    """ORT has no such kernel."""
    x, scales = normal(1, 4, 5, 6), floats(1, 1.5, 2, 0.5)
    images = on_ort("Resize", [x, None, floats(1, 1, 2, 0.5)], mode="cubic")
    expected = on_ort("Resize", [images.reshape(4, 30), None, floats(1.5, 1)], mode="cubic").reshape(1, 6, 10, 3)
    assert_same_bits(launch(resize, [x, None, scales], device, mode="cubic"), expected)


def test_linear_along_the_batch_is_left_to_the_caller(device):
    with pytest.raises(NotImplementedError, match=r"does not cover axes \[0, 3\] of rank 4"):
        resize(torch.zeros(2, 2, 4, 4, device=device), scales=[2, 1, 1, 2], mode="linear")


def test_cubic_integers_round_and_saturate(device):
    """ORT has no such kernel."""
    x, sizes = pixels(1, 2, 7, 9), np.array([1, 2, 17, 6])
    wide = on_ort("Resize", [x.astype(np.float32), None, None, sizes], mode="cubic")
    expected = np.floor(wide + 0.5).clip(0, 255).astype(np.uint8)
    assert_same_bits(launch(resize, [x, None, None, sizes], device, mode="cubic"), expected)


@pytest.mark.parametrize("arguments", [{"mode": mode} for mode in MODES] + [{"mode": "cubic", "antialias": 1}], ids=str)
def test_float16_is_rounded_once(device, arguments):
    x, rest = normal(1, 2, 9, 11).astype(np.float16), [None, None, np.array([1, 2, 14, 5])]
    wide = launch(resize, [x.astype(np.float32), *rest], device, **arguments)
    assert_same_bits(launch(resize, [x, *rest], device, **arguments), wide.astype(np.float16))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude", [0, 1])
@pytest.mark.parametrize("sizes", [[2, 17, 6, 30], [2, 17, 19, 1], [2, 5, 7, 23]], ids=str)
def test_antialias(device, mode, exclude, sizes):
    arguments = {"sizes": sizes, "mode": mode, "antialias": 1, "exclude_outside": exclude}
    agree(with_specials(normal(2, 17, 19, 23)), device, **arguments)
    agree(pixels(2, 17, 19, 23), device, **arguments)


@pytest.mark.parametrize("coordinates", COORDINATE_MODES)
def test_antialias_coordinate_modes(device, coordinates):
    arguments = {"mode": "linear", "antialias": 1, "coordinate_transformation_mode": coordinates}
    arguments["roi"] = [0, 0, -0.04, 0.1, 1, 1, 0.9, 1.03] if coordinates == CROP else None
    agree(normal(1, 2, 19, 23), device, scales=[1, 1, 0.4, 0.7], extrapolation_value=3.0, **arguments)


def test_antialias_extrapolates_nhwc_as_it_does_nchw(device):
    """ORT 1.30 puts extrapolation_value in the wrong places in NHWC."""
    x, rest = normal(1, 2, 9, 13), [floats(-0.03, 0.1, 1.02, 1.03), None, np.array([18, 6])]
    attributes = {"mode": "linear", "antialias": 1, "coordinate_transformation_mode": CROP, "extrapolation_value": 5.0}
    expected = on_ort("Resize", [x, *rest], axes=[2, 3], **attributes).transpose(0, 2, 3, 1)
    assert_same_bits(launch(resize, [x.transpose(0, 2, 3, 1), *rest], device, axes=[1, 2], **attributes), expected)


def test_antialias_keeps_int8_negative(device):
    """ORT 1.30 clamps int8 to [0, 255]."""
    x, rest = pixels(1, 2, 19, 23), [None, None, np.array([1, 2, 7, 9])]
    expected = on_ort("Resize", [x, *rest], mode="cubic", antialias=1).astype(int) - 128
    signed = (x.astype(int) - 128).astype(np.int8)
    np.testing.assert_array_equal(launch(resize, [signed, *rest], device, mode="cubic", antialias=1), expected)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
@pytest.mark.parametrize("axes", [[2, 3], [3, 2], [3]], ids=str)
def test_axes_and_aspect_policy(device, policy, axes):
    arguments = {"sizes": [7, 16][: len(axes)], "axes": axes, "keep_aspect_ratio_policy": policy}
    agree(normal(1, 2, 9, 14), device, mode="linear", **arguments)


def test_negative_axes_under_an_aspect_policy(device):
    """ORT 1.30 leaves such an axis as it was."""
    inputs, policy = [normal(1, 2, 9, 14), None, None, np.array([7, 7])], {"keep_aspect_ratio_policy": "not_larger"}
    expected = on_ort("Resize", inputs, axes=[2, 3], **policy)
    assert_same_bits(launch(resize, inputs, device, axes=[-2, -1], **policy), expected)


def test_crop_follows_axes(device):
    arguments = {"roi": [0.1, 0.3, 0.9, 1.2], "sizes": [5, 8], "axes": [3, 2], "coordinate_transformation_mode": CROP}
    agree(normal(1, 2, 9, 14), device, mode="linear", **arguments)


def test_equal_shapes_give_a_copy(device):
    agree(normal(1, 2, 9, 14), device, scales=[1, 1, 1.02, 1.05], mode="linear")


@pytest.mark.parametrize(("shape", "scales"), [((0, 2, 4, 4), [1, 1, 2, 2]), ((1, 2, 4, 4), [1, 1, 0.1, 2])], ids=str)
def test_empty(device, shape, scales):
    agree(normal(*shape), device, scales=scales)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "exactly one of scales and sizes"),
        ({"scales": [1, 2, 2], "sizes": [2, 8, 8]}, ValueError, "exactly one of scales and sizes"),
        ({"scales": [2, 2]}, ValueError, "scales must hold 3 values"),
        ({"scales": [1, 0, 2]}, ValueError, "scales must be positive"),
        ({"sizes": [2, -1, 2]}, ValueError, "cannot resize"),
        ({"sizes": [2], "axes": [3]}, IndexError, "out of range for rank 3"),
        ({"sizes": [2, 2], "axes": [2, -1]}, ValueError, "twice"),
        ({"sizes": [2, 2, 2], "roi": [0, 1], "coordinate_transformation_mode": CROP}, ValueError, "roi must hold 6"),
    ],
)
def test_refusals(device, arguments, error, message):
    with pytest.raises(error, match=message):
        resize(torch.zeros(2, 4, 4, device=device), **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sizes", [[3, 37, 200, 304], [3, 37, 67, 45]], ids=["up", "down"])
def test_large(mode, sizes):
    agree(normal(3, 37, 100, 152), "cuda", sizes=sizes, mode=mode, exclude_outside=int(mode == "cubic"))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_large_antialias(mode):
    for x in normal(2, 3, 1080, 1920), pixels(2, 3, 1080, 1920):
        agree(x, "cuda", sizes=[2, 3, 224, 224], mode=mode, antialias=1)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[2, 3, 641, 643], [2, 7, 500, 1920]], ids=["nchw", "nhwc"])
def test_large_integers(sizes):
    agree(pixels(2, 3, 1080, 1920), "cuda", sizes=sizes, mode="linear")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("shape", [(1, 1, 2**14 + 1, 2**15), (1, 513, 2**10, 2**10)], ids=["one plane", "many planes"])
def test_more_than_2_to_the_31_elements(mode, shape):
    x = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
    arguments = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    doubled = resize(x, scales=[1, 1, 2, 2], **arguments)
    assert torch.equal(resize(doubled, scales=[1, 1, 0.5, 0.5], **arguments), x)


@pytest.mark.gpu
def test_a_captured_call_keeps_its_tables_when_the_cache_moves_on():
    x, graph = torch.randn(1, 2, 9, 8, device="cuda"), torch.cuda.CUDAGraph()
    expected = resize(x, sizes=[1, 2, 18, 16], mode="linear")
    with torch.cuda.graph(graph):
        replayed = resize(x, sizes=[1, 2, 18, 16], mode="linear")
    for width in range(17, 300):
        resize(x, sizes=[1, 2, 18, width], mode="linear")
    graph.replay()
    assert torch.equal(replayed, expected)
