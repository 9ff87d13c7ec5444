"""What is kept, how small it gets, and that it is still the same failure."""

import numpy as np
import onnx
import pytest
import torch

import onnxval
import reported
from fusions import GRAPHS, graph
from graphs import normal, parse
from onnxval.errors import ProviderError
from onnxval.reduction.result import NothingToReduce, NotReproduced
from onnxval_ops.roi_align import roi_align
from reported import require_difference

OPTIMIZERS = "cpu:opt=none,cpu"


def reduced(folder, model, inputs, providers="cpu,triton", **options):
    """Whatever is written must be a valid model on which compare says the same."""
    result = onnxval.reduce(model, providers, inputs, output=folder, **options)
    onnx.checker.check_model(folder / "model.onnx")
    again = onnxval.compare(
        folder / "model.onnx", providers, folder / "test_data_set_0", kernels=options.get("kernels"), explain=False
    ).comparisons[0]
    if result.divergence.cause in ("kernel", "optimizer"):
        assert (again.verdict, again.first_divergent.provider) == ("fault", result.divergence.provider)
    return result


def sizes(result):
    return {name: after for name, (_, after) in result.shapes.items()}


def too_large(function):
    return lambda *inputs, **attributes: function(*inputs, **attributes) * 1.01


def test_a_fusion_keeps_its_region_and_its_constants(tmp_path, run_script):
    require_difference(OPTIMIZERS, *reported.pad_maxpool_fusion())
    result = reduced(tmp_path, *reported.pad_maxpool_fusion(), OPTIMIZERS)
    assert list(result.nodes) == ["pad", "pool"]
    assert sizes(result) == {"x": [1, 1, 1, 1], "pads": [8]}
    assert [tensor.name for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer] == ["pads"]
    assert run_script(tmp_path).returncode == 1

    script = tmp_path / "reproduce.py"
    script.write_text(script.read_text().replace("'disabled_optimizers': []", "'disabled_optimizers': ['Pad_Fusion']"))
    assert run_script(tmp_path).returncode == 0


def test_a_flip_grows_until_the_fusion_fires(tmp_path, run_script):
    require_difference(OPTIMIZERS, *reported.qdq_avgpool_off_by_one())
    result = reduced(tmp_path, *reported.qdq_avgpool_off_by_one(), OPTIMIZERS)
    assert (result.divergence.cause, list(result.nodes)) == ("flip", ["dequantize", "pool", "quantize"])
    assert np.prod(sizes(result)["a"]) <= 16
    assert run_script(tmp_path).returncode == 1


def test_a_fusion_of_int8_tensors_is_reduced(tmp_path):
    case = GRAPHS["int8 AveragePool, ceil_mode"]
    require_difference(OPTIMIZERS, *case)
    result = reduced(tmp_path, *case, OPTIMIZERS)
    assert "AveragePool" in result.nodes.values() and len(result.nodes) <= 5


def test_the_reference_can_be_the_side_to_blame(tmp_path, run_script):
    require_difference("cpu,reference", *reported.lpnorm_l1_signed())
    result = reduced(tmp_path, *reported.lpnorm_l1_signed(), "reference,cpu")
    assert (list(result.nodes), result.needs) == (["suspect"], ["onnx"])
    assert run_script(tmp_path, without=["onnxval", "torch"]).returncode == 1


@pytest.mark.parametrize(
    ("node", "x", "weights", "kernel", "expected"),
    [
        (
            "Conv(x, w, b)",
            normal(4, 8, 8, 8),
            {"w": normal(8, 8, 3, 3), "b": normal(8)},
            torch.conv2d,
            {"x": [1, 1, 3, 3], "w": [1, 1, 3, 3], "b": [1]},
        ),
        (
            "Conv<group=8>(x, w)",
            normal(2, 8, 8, 8),
            {"w": normal(8, 1, 3, 3)},
            lambda x, w, group: torch.conv2d(x, w, groups=group),
            {"x": [1, 1, 3, 3], "w": [1, 1, 3, 3]},
        ),
        (
            "Gemm<transB=1>(x, w, b)",
            normal(6, 6),
            {"w": normal(6, 6), "b": normal(6)},
            lambda x, w, b, **_: x @ w.T + b,
            {"x": [1, 1], "w": [1, 1], "b": [1]},
        ),
        (
            "Reshape(x, shape)",
            normal(4, 6, 2, 2),
            {"shape": np.int64([4, 6, 4])},
            lambda x, shape: x.reshape(shape.tolist()),
            {"x": [1, 1, 2, 2], "shape": [3]},
        ),
    ],
    ids=["Conv", "depthwise", "Gemm", "Reshape"],
)
def test_weights_and_sizes_are_cut_with_the_data(tmp_path, node, x, weights, kernel, expected):
    op_type = node.replace("<", "(").partition("(")[0]
    result = reduced(tmp_path, *graph(f"y = {node}", x, **weights), kernels={op_type: too_large(kernel)})
    assert sizes(result) == expected


def test_a_resize_keeps_its_ratio(tmp_path):
    def asymmetric(x, roi, scales, sizes, **attributes):
        return torch.nn.functional.interpolate(x, sizes[2:].tolist())

    case = graph('y = Resize<mode="linear">(x, "", "", sizes)', normal(2, 3, 8, 8), sizes=np.int64([2, 3, 16, 16]))
    result = reduced(tmp_path, *case, kernels={"Resize": asymmetric})
    wanted = onnx.numpy_helper.to_array(onnx.load(tmp_path / "model.onnx").graph.initializer[0])
    assert np.prod(sizes(result)["x"]) == 2
    assert wanted.tolist() == (np.array(sizes(result)["x"]) * [1, 1, 2, 2]).tolist()


def test_the_one_bad_roi_is_found_with_its_image(tmp_path):
    def wrong_outside(x, rois, batch_indices, **attributes):
        return roi_align(x, rois, batch_indices, **attributes) + (rois[:, 0] < 0).reshape(-1, 1, 1, 1)

    rois = np.float32([[1, 1, 5, 5]] * 9)
    rois[6, 0] = -2
    case = graph(
        "y = RoiAlign<output_height=2, output_width=2>(x, rois, index)",
        normal(3, 4, 8, 8),
        rois=rois,
        index=np.arange(9) % 3,
    )
    result = reduced(tmp_path, *case, kernels={"RoiAlign": wrong_outside})
    assert (sizes(result)["rois"], sizes(result)["index"], sizes(result)["x"][:2]) == ([1, 4], [1], [1, 1])


def test_a_crash_is_not_taken_for_the_divergence(tmp_path):
    def fragile(x):
        if x.shape[0] < 4:
            raise RuntimeError("too few rows")
        return x.exp() * 1.01

    result = reduced(tmp_path, *graph("y = Exp(x)", normal(16, 8)), kernels={"Exp": fragile})
    assert sizes(result) == {"x": [4, 1]}


def test_a_failure_of_the_tapped_run_is_reported_as_that(tmp_path):
    def working_once():
        gains = [1.1]
        return {"Exp": lambda x: x.exp() * gains.pop()}

    model, inputs = graph("s = Tanh(x)\ny = Exp(s)", normal(16, 8))
    found = onnxval.compare(model, "cpu,triton", inputs, kernels=working_once()).comparisons[0]
    assert (found.verdict, found.failure.provider, found.origin) == (
        "drift",
        "triton",
        "unexplained: no node could be compared",
    )
    with pytest.raises(ProviderError, match="pop from empty list"):
        onnxval.reduce(model, "cpu,triton", inputs, kernels=working_once(), output=tmp_path / "out")


def test_wrong_values_do_not_shrink_into_nans(tmp_path):
    kernels = {"Exp": lambda x: x.exp() * (1.01 if x.numel() > 3 else torch.nan)}
    assert sizes(reduced(tmp_path, *graph("y = Exp(x)", normal(16)), kernels=kernels)) == {"x": [4]}


def test_a_harmless_change_in_a_twin_hides_no_wrong_kernel_after_it(tmp_path):
    text = "(float[64] x) => (float[64] y) { a = Mul(x, up) b = Mul(a, down) y = Tanh(b) }"
    model, twin = (parse(text, up=np.float32(gain), down=np.float32(1 / gain)) for gain in (2, 4))
    options = {"against": twin, "kernels": {"Tanh": too_large(torch.tanh)}, "output": tmp_path / "out"}
    found = onnxval.reduce(model, "cpu,triton", {"x": normal(64)}, **options).divergence
    assert (found.node, found.cause, found.provider) == ("Tanh_2", "kernel", "triton")


def test_the_sample_that_fails_is_the_one_reduced(tmp_path):
    model, inputs = graph("y = Exp(x)", np.zeros(8, np.float32))
    samples = iter([inputs, {"given": np.float32([0, 0, 0, 0, 0, -7, 0, 0])}, inputs])
    reduced(tmp_path, model, samples, kernels={"Exp": lambda x: x.clamp(max=5).exp()})
    assert onnx.numpy_helper.to_array(onnx.load_tensor(tmp_path / "test_data_set_0/input_0.pb")).tolist() == [7]


def test_a_node_in_a_loop_gets_the_iteration_that_fails(tmp_path):
    text = """(float[3] x) => (float[3] y) {
        [loop] y = Loop(count, "", x) <body = body (int64 i, bool go, float[3] v) => (bool on, float[3] w) {
            on = Identity(go)
            [step] u = Add(v, one)
            [inner] w = Abs(u)
        }>
    }"""
    model = parse(text, count=np.int64(6), one=np.float32(1))
    result = reduced(tmp_path, model, {"x": np.zeros(3, np.float32)}, kernels={"Abs": lambda x: x.abs().clamp(max=4.5)})
    assert (result.divergence.node, result.nodes) == ("loop/inner", {"inner": "Abs"})
    assert onnx.numpy_helper.to_array(onnx.load_tensor(tmp_path / "test_data_set_0/input_0.pb")).tolist() == [5]


def test_a_node_in_a_branch_keeps_the_weight_that_it_takes_from_outside(tmp_path):
    text = """(float[4,4] x, bool c) => (float[4,4] y) {
        n = Neg(x)
        [choose] y = If(c) <
            then_branch = a () => (float[4,4] p) { [inner] p = MatMul(n, w) },
            else_branch = b () => (float[4,4] q) { q = Relu(n) }>
    }"""
    inputs = {"x": normal(4, 4), "c": np.array(True)}
    result = reduced(tmp_path, parse(text, w=normal(4, 4)), inputs, kernels={"MatMul": too_large(torch.matmul)})
    assert (result.nodes, sizes(result)) == ({"inner": "MatMul"}, {"n": [1, 1], "w": [1, 1]})


def test_bfloat16_crosses_the_edges_as_float32(tmp_path):
    case = graph("h = Cast<to=16>(x)\n[suspect] t = Transpose(h)\ny = Cast<to=1>(t)", normal(4, 4))
    result = reduced(tmp_path, *case, kernels={"Transpose": lambda x: x})
    assert list(result.nodes.values()) == ["Cast", "Transpose", "Cast"]
    assert {array.dtype.name for array in np.load(tmp_path / "arrays.npz").values()} == {"float32"}


def nudged(x):
    return torch.nextafter(x.sqrt(), x.new_tensor(9))


def test_a_flip_brings_the_node_that_tipped_it(tmp_path):
    body = "[root] r = Sqrt(x)\n[cut] g = Greater(r, half)\ny = Cast<to=1>(g)"
    case = graph(body, np.float32([1, 0, 0.25, 1]), half=np.float32(0.5))
    result = reduced(tmp_path, *case, kernels={"Sqrt": nudged})
    assert (list(result.nodes), sizes(result)["x"]) == (["root", "cut"], [1])


def test_a_flip_from_far_back_is_explained_and_nothing_is_written(tmp_path):
    chain = "".join(f"r{index + 1} = Abs(r{index})\n" for index in range(40))
    case = graph(
        f"r0 = Sqrt(x)\n{chain}[cut] g = Greater(r40, half)\ny = Cast<to=1>(g)",
        np.float32([0.25]),
        half=np.float32(0.5),
    )
    with pytest.raises(NotReproduced, match=r"cut .* flipped, but no node is wrong"):
        reduced(tmp_path / "out", *case, kernels={"Sqrt": nudged})
    assert list(tmp_path.iterdir()) == []


def test_rounding_is_reduced_only_with_exact(tmp_path):
    case = graph("[root] y = Sqrt(x)", np.float32([1, 2, 3]))
    with pytest.raises(NothingToReduce, match="rounding"):
        reduced(tmp_path, *case, kernels={"Sqrt": nudged})
    assert reduced(tmp_path, *case, kernels={"Sqrt": nudged}, exact=True).nodes == {"root": "Sqrt"}


def test_a_provider_that_fails_is_no_divergence(tmp_path):
    with pytest.raises(onnxval.ProviderError, match="not a divergence"):
        reduced(tmp_path, *graph("y = Exp(x)", normal(4)), kernels={"Exp": lambda x: 1 / 0})


def test_variation_is_still_variation_when_shrunk(tmp_path):
    noise = torch.Generator().manual_seed(0)
    kernels = {"Exp": lambda x: x.exp() + torch.rand(x.shape, generator=noise).to(x.device)}
    result = reduced(tmp_path, *graph("y = Exp(x)", normal(4)), kernels=kernels, repeat=2)
    assert (result.divergence.cause, sizes(result)) == ("nondeterminism", {"x": [1]})


@pytest.mark.cuda
@pytest.mark.parametrize(
    "case", [reported.reducemin_all_inf, reported.cast_negative_to_uint32, reported.scatternd_duplicate_indices]
)
def test_a_cuda_kernel_is_reduced_and_its_gpu_named(tmp_path, run_script, case):
    require_difference("cpu,cuda", *case())
    result = reduced(tmp_path, *case(), "cpu,cuda")
    assert list(result.nodes) == ["suspect"]
    assert torch.cuda.get_device_name() in (tmp_path / "reproduce.py").read_text()
    assert run_script(tmp_path, without=["onnx", "onnxval"]).returncode == 1
