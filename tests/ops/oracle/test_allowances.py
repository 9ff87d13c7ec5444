"""Every family passes ONNX Runtime's healthy output, and catches small faults in it."""

import numpy as np
import pytest
import torch
from ops.oracle.families import IMAGE, LAYER_NORM, NAMES, ROW, ROWS, SHIFT, WEIGHTS, build, floats, rois, uniform
from ops.oracle.judging import Case

from graphs import normal
from onnxval.load.model import load_model
from onnxval.ops import Unsupported
from onnxval.ops.oracle import OTHER_SIDE, Estimate, check, estimate, replayed


@pytest.mark.parametrize("name", NAMES)
def test_float32_passes_and_its_faults_do_not(name, device):
    case = build(name)
    (y,) = case.run()
    healthy = case.judge(y, device=device)
    assert healthy.allowance_used < 0.5
    assert (healthy.outside, healthy.precision) == (0, None)
    assert case.judge(y * np.float32(1.0001), device=device).outside
    for wrong in (y.flat[y.size // 3] + np.abs(y).max() / 100, np.nan, np.inf):
        faulty = y.copy()
        faulty.flat[y.size // 3] = wrong
        error = case.judge(faulty, device=device)
        assert error.outside == 1
        assert np.ravel_multi_index(error.difference.worst_index, y.shape) == y.size // 3
    assert case.judge(y[1:], device=device).difference.mismatch


@pytest.mark.parametrize("name", NAMES)
def test_float16_passes_and_its_faults_do_not(name, device):
    case = build(name, np.float16)
    (y,) = case.run()
    assert not case.judge(y, device=device).outside
    assert case.judge(y * np.float16(1.125), device=device).outside


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "tf32"), [(np.float32, False), (np.float32, True), (np.float16, False)])
def test_cuda_passes(dtype, tf32):
    is_half = dtype == np.float16
    # CUDA's float16 mean of more than 65,504 elements really is wrong.
    cases = {name: build(name, dtype) for name in NAMES if not (is_half and name == "long positive mean")}
    outputs = {name: case.run("CUDAExecutionProvider", use_tf32=int(tf32)) for name, case in cases.items()}
    for name, case in cases.items():
        low_precision = is_half and name.startswith("RoiAlign")
        assert not case.judge(*outputs[name], device="cuda", tf32=tf32, low_precision=low_precision).outside, name


@pytest.mark.parametrize("name", ["Conv", "MatMul", "Gemm", "fused Conv SiLU"])
@pytest.mark.parametrize("half_step", [0x1000, 0], ids=["rounded", "truncated"])
def test_tf32_needs_its_own_allowance_and_hides_no_large_fault(name, half_step):
    case, narrowed = build(name), build(name)
    narrowed.feeds = {key: ((x.view(np.int32) + half_step) & ~0x1FFF).view(np.float32) for key, x in case.feeds.items()}
    (y,) = narrowed.run()
    error = case.judge(y, tf32=True)
    assert not error.outside
    assert error.precision == "tf32"
    assert case.judge(y).outside
    assert case.judge(y * np.float32(1.02), tf32=True).outside
    assert case.judge(*case.run(), tf32=True).precision is None


def test_a_convolution_by_fft_passes_beside_large_neighbours():
    x = np.maximum(normal(1, 16, 32, 32), 0) * (uniform(32, 32) > 0.8)
    x[..., 16:] = 0
    spectra = (
        torch.fft.rfft2(torch.from_numpy(x))[:, None] * torch.fft.rfft2(torch.from_numpy(WEIGHTS), (32, 32)).conj()
    )
    y = torch.fft.irfft2(spectra.sum(2))[..., :30, :30].numpy()
    assert y[..., 20:].any()
    assert not Case("y = Conv(x, w)", x=x, w=WEIGHTS).judge(y).outside


def test_a_serial_sum_of_equal_terms_passes():
    x = np.full((1, 60_000), 0.1, np.float32)
    y = np.cumsum(x, 1)[:, -1:]
    assert abs(y / 6000 - 1) > 1e-4
    assert not Case("y = ReduceSum(x)", x=x).judge(y).outside


def test_a_serial_sum_over_peaked_attention_passes():
    logits = normal(64, 2000) * 2
    logits[:, 0] = 20
    x, w = torch.from_numpy(logits).softmax(1).numpy(), normal(2000, 1) + 3
    y = np.cumsum(x * w.T, 1)[:, -1:]
    case = Case("y = MatMul(x, w)", x=x, w=w)
    error = case.judge(y)
    assert error.difference.relative_l2 > 100 * 2**-24
    assert not error.outside
    assert case.judge(y * np.float32(1.0001)).outside


def test_subnormals_may_be_flushed():
    case = Case("y = Mul(x, x)", x=floats(1e-20, 1))
    assert not case.judge(floats(0, 1)).outside


@pytest.mark.parametrize("mean", [0, 30, 1000])
@pytest.mark.parametrize("body", ["y = LayerNormalization(x, w, b)", LAYER_NORM])
def test_normalisations_follow_cancellation(body, mean):
    constants = {"two": np.float32(2), "epsilon": np.float32(1e-5), "constants": "w b two epsilon"}
    case = Case(body, 17, x=ROWS + mean, w=ROW, b=ROW, **constants)
    assert case.judge(*case.run()).allowance_used < 0.5


@pytest.mark.parametrize(("op", "size"), [("InstanceNormalization", 16), ("LayerNormalization", 24)])
def test_a_wrong_epsilon_shows_on_low_variance(op, size):
    inputs = {"x": IMAGE / 100 + 1, "w": ROW[:size], "b": ROW[:size]}
    case = Case(f"y = {op}(x, w, b)", **inputs)
    assert not case.judge(*case.run()).outside
    assert case.judge(*Case(f"y = {op}<epsilon=0.000001>(x, w, b)", **inputs).run()).outside


def resizing(mode, way, scale, x=IMAGE, nearest="floor"):
    attributes = f'mode="{mode}", coordinate_transformation_mode="{way}", nearest_mode="{nearest}"'
    return Case(f'y = Resize<{attributes}>(x, "", scales)', x=x, scales=floats(1, 1, scale, scale))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("scale", [0.3, 2, 3])
def test_a_half_pixel_shift_is_caught(mode, scale):
    assert resizing(mode, "asymmetric", scale).judge(*resizing(mode, "half_pixel", scale).run()).outside


def test_an_exact_nearest_tie_has_one_answer():
    floor, ceil = (resizing("nearest", "half_pixel", 0.5, nearest=f"round_prefer_{way}") for way in ("floor", "ceil"))
    assert floor.judge(*ceil.run()).outside


def test_nearest_may_pick_the_pixel_that_a_reciprocal_gives():
    x = normal(1, 1, 1, 2)
    case = Case(
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", "", sizes)',
        x=x,
        sizes=[1, 1, 1, 82],
    )
    y = x[..., (np.arange(82, dtype=np.float32) * np.float32(1 / 41)).astype(int)]
    assert (y != case.run()[0]).sum() == 1
    error = case.judge(y)
    assert not error.outside
    assert OTHER_SIDE in error.note


def test_other_coordinate_arithmetic_passes():
    case = build("Resize 1080p")
    y = torch.nn.functional.interpolate(torch.from_numpy(case.feeds["x"]).double(), (64, 650), mode="bilinear")
    assert case.judge(y.float()).allowance_used < 0.7
    case = build("GridSample bilinear zeros")
    x, grid = (torch.from_numpy(array).double() for array in case.feeds.values())
    assert case.judge(torch.nn.functional.grid_sample(x, grid, align_corners=False).float()).allowance_used < 0.7


def test_resize_may_follow_the_specification_where_onnx_runtime_does_not():
    case = resizing("linear", "align_corners", 0.6, np.arange(1, 9, dtype=np.float32).reshape(1, 1, 2, 4))
    assert case.judge(*case.run()).note is None
    literal = case.judge(floats(1, 1 + 3 / 1.4).reshape(1, 1, 1, 2))
    assert not literal.outside
    assert "specification" in literal.note
    assert case.judge(floats(1, 3.5).reshape(1, 1, 1, 2)).outside


def test_integer_resize_may_truncate_or_round():
    x = (uniform(1, 2, 9, 9) * 200).astype(np.uint8)
    case = resizing("linear", "half_pixel", 1.7, x)
    (y,) = case.run()
    assert not case.judge(y).outside
    assert case.judge(y + 3).outside


def roi_align(boxes, way="half_pixel", ratio=2):
    attributes = f'coordinate_transformation_mode="{way}", sampling_ratio={ratio}, output_height=2, output_width=2'
    return Case(f"y = RoiAlign<{attributes}>(x, r, i)", 16, x=IMAGE, r=boxes, i=np.zeros(len(boxes), np.int64))


def test_roi_align_shifted_by_half_a_pixel_is_caught():
    assert roi_align(rois(9, 20)).judge(*roi_align(rois(9, 20), "output_half_pixel").run()).outside


@pytest.mark.parametrize(("box", "ratio"), [((-1, 2, 3, 9), 2), ((2, 2, 8, 9), 0)], ids=["in bounds", "sample count"])
def test_roi_align_may_take_either_side_of_a_boundary(box, ratio):
    boxes = floats(*box)[None]
    (y,) = roi_align(boxes - floats(5e-7, 0, 0, 0), ratio=ratio).run()
    case = roi_align(boxes, ratio=ratio)
    assert np.abs(y - case.run()[0]).max() > 0.01
    error = case.judge(y)
    assert not error.outside
    assert OTHER_SIDE in error.note


def test_overflow_to_infinity_is_correct_rounding_only_past_the_largest_half():
    case = Case("y = Mul(x, x)", x=np.array([300, 200], np.float16))
    assert not case.judge(np.array([np.inf, 40_000], np.float16)).outside
    assert not case.judge(floats(90_000, 40_000)).outside
    for wrong in ([-np.inf, 40_000], [65_504, 40_000], [np.inf, np.inf]):
        assert case.judge(np.array(wrong, np.float16)).outside == 1


def test_a_hidden_half_may_have_overflowed():
    case = Case("h = Cast<to=10>(x) d = Sub(h, h) y = Cast<to=1>(d)", x=floats(1e5, 3))
    assert not case.judge(floats(np.nan, 0)).outside
    assert not case.judge(floats(0, 0)).outside
    assert case.judge(floats(0, np.nan)).outside


def test_float32_may_stand_for_a_half_rounded_or_not():
    node = load_model(Case("y = Add(x, w)", x=SHIFT, w=SHIFT).proto).graph[0]
    x, w = SHIFT + 100, np.full(16, -100, np.float16)
    inputs = [Estimate.exactly(x, dtype=np.float16), Estimate.exactly(w)]
    kept, rounded, wrong = (
        check(node, inputs, estimate(node, inputs), [y], "cpu") for y in (x + w, x.astype(np.float16) + w, x + w + 0.1)
    )
    assert (kept.outside, kept.precision) == (0, None)
    assert (rounded.outside, rounded.precision) == (0, "low-precision")
    assert wrong.outside


def test_nan_must_pass_through_arithmetic_but_not_through_a_maximum():
    x = floats(np.nan, np.inf, 1)
    assert not Case("y = Add(x, x)", x=x).judge(x + x).outside
    assert Case("y = Add(x, x)", x=x).judge(floats(0, 3e38, 2)).outside == 2
    assert not Case("y = Relu(x)", x=x).judge(floats(0, np.inf, 1)).outside
    assert Case("y = ReduceMin(x)", 13, x=floats(np.inf, np.inf)).judge(floats(3.4e38)).outside


@pytest.mark.parametrize("name", NAMES)
def test_a_nan_from_upstream_blames_no_later_node(name):
    case = build(name)
    x = case.feeds["x"] = case.feeds["x"].copy()
    x.flat[x.size // 2] = np.nan
    assert not case.judge(*case.run()).outside


def test_allowances_move_with_the_data():
    body = "c = Conv(x, w) p = Pad(c, pads) t = Transpose<perm=[0,1,3,2]>(p) y = Concat<axis=1>(t, t)"
    case = Case(body, x=IMAGE, w=WEIGHTS, pads=[0, 0, 1, 0, 0, 0, 0, 0])
    (y,) = case.run()
    assert not case.judge(y).outside
    y[0, 0, 0, 0] = 1e-20
    assert case.judge(y).outside == 1


def test_what_has_no_honest_bound_is_unsupported():
    with pytest.raises(Unsupported, match="either way"):
        Case("i = ArgMax(x) y = Gather(w, i)", x=floats(1, 1), w=floats(3, 4)).judge(floats(3))
    chain = " ".join(f"x{layer + 1} = Conv(x{layer}, w)" for layer in range(8))
    with pytest.raises(Unsupported, match="as large as the result"):
        Case(chain, outputs="x8", x0=IMAGE, w=WEIGHTS).judge(IMAGE)
    with pytest.raises(Unsupported, match="random"):
        Case("y = RandomNormalLike(x)", x=floats(1)).judge(floats(3))


def test_a_failure_of_the_oracle_is_not_taken_for_an_unsupported_case():
    with pytest.raises(RuntimeError, match="must match the size"):
        Case("y = Add(x, w)", x=floats(1, 1), w=floats(1, 2, 3)).judge(floats(3))


def test_a_replay_has_a_generic_allowance():
    node = load_model(Case("y = local.Unknown(x)", x=ROWS).proto).graph[0]
    assert not check(node, [], replayed([ROWS]), [ROWS + np.float32(1e-6)], "cuda").outside
    assert check(node, [], replayed([ROWS]), [ROWS * np.float32(1.0001)], "cuda").outside
