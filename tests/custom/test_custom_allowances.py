import numpy as np
import pytest
from expansions import expand, homographies, noise

from graphs import normal
from onnxval.load.model import load_model
from onnxval.ops import oracle
from onnxval_models.functions import BORDERS, INTERPOLATIONS, call_model

STATISTICS = {"x": normal(2, 3, 50) + 1000, "mean": normal(2, 3) + 1000, "variance": normal(2, 3, seed=2) ** 2}
AFFINE = STATISTICS | {"gamma": normal(3, seed=3), "beta": normal(3, seed=4)}
WARPED = {"images": noise(2, 2, 30, 40, dtype=np.float32), "matrices": homographies(2, (30, 40), (20, 21))}
LETTERBOX = {"size": (32, 32), "resize": "letterbox", "mean": (0.5, 0.4, 0.3), "std": (0.2, 0.25, 0.3)}
CALLS = [
    ("InstanceNormInfer", STATISTICS, {}),
    ("InstanceNormInfer", AFFINE, {}),
    *(
        ("WarpPerspective", WARPED, {"size": (20, 21), "interpolation": interpolation, "border": border})
        for interpolation, border in zip([*INTERPOLATIONS, "linear"], BORDERS, strict=True)
    ),
    ("Preprocess", {"images": noise(1, 108, 192, 3)}, LETTERBOX),
]


def judge(op_type, inputs, attributes, observed, spread=None):
    *_, node = load_model(call_model(op_type, inputs, **attributes)).graph
    given = [oracle.Estimate.exactly(inputs.get(value.name, np.empty(0, np.float32))) for value in node.inputs]
    given[0].floor = spread or 0.0
    return oracle.check(node, given, oracle.estimate(node, given), observed, "cpu")


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CALLS, ids=[call[0] for call in CALLS])
def test_the_expansion_is_right_and_a_gain_of_one_in_ten_thousand_is_not(op_type, inputs, attributes):
    y, *copies = expand(op_type, inputs, **attributes)
    assert judge(op_type, inputs, attributes, [y, *copies]).allowance_used <= 0.5
    assert judge(op_type, inputs, attributes, [y * np.float32(1.0001), *copies]).outside > y.size / 4


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CALLS[:-1], ids=[call[0] for call in CALLS[:-1]])
def test_an_inputs_allowance_is_carried(op_type, inputs, attributes):
    name, first = next(iter(inputs.items()))
    observed = expand(op_type, inputs | {name: first + np.sign(normal(*first.shape)) / 8}, **attributes)
    assert judge(op_type, inputs, attributes, observed).outside
    assert not judge(op_type, inputs, attributes, observed, spread=0.13).outside


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_coordinates_may_be_rounded_another_way(interpolation):
    attributes = {"size": (20, 21), "interpolation": interpolation}
    same_warp = WARPED | {"matrices": WARPED["matrices"] * np.float32(3)}
    assert not judge("WarpPerspective", WARPED, attributes, expand("WarpPerspective", same_warp, **attributes)).outside


def test_an_integer_warp_must_round():
    inputs, attributes = WARPED | {"images": WARPED["images"].astype(np.uint8)}, {"size": (20, 21)}
    truncated = expand("WarpPerspective", WARPED, **attributes)[0].astype(np.uint8)
    assert not judge("WarpPerspective", inputs, attributes, expand("WarpPerspective", inputs, **attributes)).outside
    assert judge("WarpPerspective", inputs, attributes, [truncated]).outside


def test_either_side_of_a_nearest_tie_is_right():
    inputs = {"images": normal(1, 1, 4, 4), "matrices": np.diag(np.float32([0.5, 0.5, 1]))[None]}
    attributes = {"size": (7, 7), "interpolation": "nearest"}
    halves_down = inputs["images"].repeat(2, 2).repeat(2, 3)[..., :7, :7].copy()
    error = judge("WarpPerspective", inputs, attributes, [halves_down])
    assert not error.outside and oracle.OTHER_SIDE in error.note


def test_a_mean_folded_into_the_bias_is_wrong_where_it_cancels():
    gain = (1 / np.sqrt(STATISTICS["variance"] + np.float32(1e-5)))[..., None]
    folded = STATISTICS["x"] * gain - STATISTICS["mean"][..., None] * gain
    assert judge("InstanceNormInfer", STATISTICS, {}, [folded, None, None]).outside


def test_a_wrong_copy_of_the_statistics_is_wrong():
    y, mean, variance = expand("InstanceNormInfer", STATISTICS)
    assert judge("InstanceNormInfer", STATISTICS, {}, [y, mean, np.nextafter(variance, 9)]).outside
