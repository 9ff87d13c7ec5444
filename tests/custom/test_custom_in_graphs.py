import numpy as np
import onnx
import pytest
from expansions import expand, homographies, noise

import onnxval
from graphs import normal, parse
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import load_model
from onnxval.ops import OPERATORS, triton_operators
from onnxval_models.functions import attach_functions, call_model, call_nodes
from onnxval_ops.warp_perspective import warp_perspective

STATISTICS = {"x": normal(2, 3, 5), "mean": normal(2, 3, seed=1), "variance": normal(2, 3, seed=2) ** 2}
WARPED = {"images": noise(2, 2, 9, 8, dtype=np.float32), "matrices": homographies(2, (9, 8), (6, 7))}
CALLS = [
    ("InstanceNormInfer", STATISTICS, {}),
    ("InstanceNormInfer", STATISTICS | {"gamma": normal(3, seed=3), "beta": normal(3, seed=4)}, {"epsilon": 0.5}),
    ("WarpPerspective", WARPED, {"size": (6, 7), "interpolation": "lanczos4", "border": "reflect"}),
    ("WarpPerspective", WARPED | {"index": np.array([1, 1])}, {"size": (6, 7), "border_value": 9}),
    ("WarpPerspective", WARPED, {"size": (6, 7), "interpolation": "cubic", "border": "reflect101"}),
    (
        "WarpPerspective",
        WARPED | {"images": noise(2, 9, 8, 3)},
        {"size": (6, 7), "interpolation": "nearest", "border": "wrap", "layout": "NHWC", "zero_point": 5},
    ),
    ("Preprocess", {"images": noise(2, 9, 14, 3)}, {"size": (11, 9), "resize": "letterbox", "channels": "bgr"}),
]
each_call = pytest.mark.parametrize(("op_type", "inputs", "attributes"), CALLS, ids=[call[0] for call in CALLS])


@each_call
@pytest.mark.parametrize("label", ["torch", "triton"])
def test_a_call_is_one_step_that_agrees_with_the_expansion(device, label, op_type, inputs, attributes):
    table = OPERATORS if label == "torch" else triton_operators(all_kernels=False)
    model = load_model(call_model(op_type, inputs, **attributes))
    interpreter = Interpreter(model, device, [(label, table), ("rest", OPERATORS)])
    results = interpreter.run(inputs)
    assert interpreter.ran_on[op_type] == label
    for actual, expected in zip(results.values(), expand(op_type, inputs, **attributes), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=16 * 2.0**-24 * abs(expected).max(), strict=True)


@each_call
def test_the_model_is_valid_and_needs_no_optimizer(op_type, inputs, attributes):
    onnx.checker.check_model(call_model(op_type, inputs, **attributes), full_check=True)
    plain, optimized = (expand(op_type, inputs, optimize=optimize, **attributes)[0] for optimize in (False, True))
    np.testing.assert_array_equal(plain, optimized)


def test_a_function_is_attached_once_to_a_graph_of_ones_own():
    model = parse("(uint8[N, H, W, 3] images) => (float[N, 3, 4, 4] a, float[N, 3, 2, 2] b) {}")
    for name, side in (("a", 4), ("b", 2)):
        model.graph.node.extend(call_nodes("Preprocess", ["images"], [name], name, size=(side, side)))
    onnx.checker.check_model(attach_functions(attach_functions(model)), full_check=True)
    assert [function.name for function in model.functions] == ["Preprocess"]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Warp", WARPED, {}, "not an onnxval operator"),
        ("WarpPerspective", WARPED, {}, "size must be"),
        ("WarpPerspective", WARPED, {"size": (2, 2), "border": "mirror"}, "choose from constant"),
        ("WarpPerspective", WARPED, {"size": (2, 2), "mode": "linear"}, "no attribute 'mode'"),
        ("WarpPerspective", {"images": WARPED["images"]}, {"size": (2, 2)}, "takes the inputs"),
        ("Preprocess", WARPED, {"size": (2, 2)}, "no input 'matrices'"),
    ],
)
def test_a_wrong_call_is_refused(op_type, inputs, attributes, message):
    with pytest.raises(ValueError, match=message):
        call_model(op_type, inputs, **attributes)


@pytest.mark.parametrize("candidate", ["triton", pytest.param("cuda", marks=pytest.mark.cuda)])
@each_call
def test_compare_judges_the_call_as_one_node(candidate, op_type, inputs, attributes):
    report = onnxval.compare(call_model(op_type, inputs, **attributes), providers=["cpu", candidate], inputs=inputs)
    (node,) = (node for node in report.comparisons[0].nodes if node.op_type == op_type)
    assert report.verdict in ("identical", "rounding")
    assert node.status in ("identical", "rounding") and node.ran_on == candidate


def test_compare_blames_a_kernel_that_reflects_the_wrong_way():
    def warp(images, matrices, index, **attributes):
        return warp_perspective(images, matrices, **attributes | {"border": "reflect"})

    model = call_model("WarpPerspective", WARPED, size=(6, 7), border="reflect101")
    report = onnxval.compare(
        model, providers=["cpu", "triton"], inputs=WARPED, kernels={"onnxval.WarpPerspective": warp}
    )
    blamed = report.comparisons[0].first_divergent
    assert (report.verdict, blamed.node, blamed.provider) == ("fault", "WarpPerspective", "triton")
