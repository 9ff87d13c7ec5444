"""Flips: which decision changed a result, and that harmless ones are not blamed."""

import numpy as np
import onnx
import pytest
import torch

import onnxval
from graphs import normal, parse
from scripted import Scripted, one_ulp_up

BOXES = np.float32([[[0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50], [60, 60, 70, 70]]])
TWO_STAGES = """(float[4] first, float[4] second, float[4,4] all_boxes) => (float[N,4] boxes, float[N] scores) {
    [rank_scores] ranked = Exp(first)
    [proposals] top, order = TopK(ranked, four)
    [rescore] rescored = Sqrt(second)
    [pick_scores] picked = Gather(rescored, order)
    [pick_boxes] proposed = Gather(all_boxes, order)
    [cut] passes = Greater(picked, half)
    [keep_boxes] boxes = Compress<axis=0>(proposed, passes)
    [keep_scores] scores = Compress<axis=0>(picked, passes)
}"""


def nudged(function, index):
    """A kernel that is one ULP high at one element: right, within its allowance."""

    def kernel(x):
        y = function(x)
        y.view(-1)[index] = torch.nextafter(y.view(-1)[index], torch.tensor(9.0, device=x.device))
        return y

    return kernel


def two_stages():
    return parse(TWO_STAGES, four=np.int64([4]), half=np.float32(0.5))


def compare_two_stages(second, **options):
    inputs = {"first": np.float32([0, 0, -1, -2]), "second": np.float32(second), "all_boxes": BOXES[0]}
    kernels = {"Exp": nudged(torch.exp, 1), "Sqrt": nudged(torch.sqrt, 2)}
    return onnxval.compare(two_stages(), ["cpu", "triton"], inputs, kernels=kernels, **options).comparisons[0]


def test_a_swap_of_proposals_that_changes_nothing_passes():
    found = compare_two_stages([0.81, 0.04, 0.64, 0.01])
    assert found.verdict == "rounding"
    assert [(flip.node, flip.kind, flip.changed_results) for flip in found.flips] == [("proposals", "order", False)]


def test_rows_are_realigned_after_a_swap():
    nodes = {node.name: node for node in compare_two_stages([0.81, 0.04, 0.64, 0.01]).nodes}
    assert nodes["pick_boxes"].accumulated.differing == 0
    assert nodes["pick_scores"].accumulated.max_ulps == 1


def test_a_later_loss_is_not_blamed_on_a_harmless_earlier_flip():
    found = compare_two_stages([0.81, 0.04, 0.25, 0.01])
    assert (found.verdict, found.first_divergent.node, found.first_divergent.confirmed) == ("flip", "cut", True)
    (change,) = found.detections.changes
    assert (change.kind, change.decision.threshold, change.decision.reference) == ("added", 0.5, 0.5)
    assert change.decision.margin_ulps == 1
    assert "rescore" in change.sources
    assert {flip.node: flip.changed_results for flip in found.flips} == {"proposals": False, "cut": True}


def test_an_early_flip_is_blamed_when_it_is_the_one_that_loses_the_detection():
    model = two_stages()
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.int64([1]), "four"))
    inputs = {"first": np.float32([0, 0, -1, -2]), "second": np.float32([0.81, 0.04, 0, 0]), "all_boxes": BOXES[0]}
    report = onnxval.compare(model, ["cpu", "triton"], inputs, kernels={"Exp": nudged(torch.exp, 1)})
    found = report.comparisons[0]
    assert (found.verdict, found.first_divergent.node, found.detections.dropped) == ("flip", "proposals", 1)
    assert report.exit_code == 1


def test_without_experiments_the_deciding_node_is_unconfirmed():
    found = compare_two_stages([0.81, 0.04, 0.25, 0.01], explain=False)
    assert (found.verdict, found.first_divergent.node, found.first_divergent.confirmed) == ("flip", "cut", False)


NMS_IN_A_BRANCH = """(float[1,4,4] all_boxes, float[1,1,4] raw, bool go) => (float[N,4] boxes, float[N] scores) {
    [root] all_scores = Sqrt(raw)
    [branch] kept = If(go) <
        then_branch = then () => (int64[N] index) {
            [nms] selected = NonMaxSuppression(all_boxes, all_scores, ten, half, half)
            [column] index = Gather<axis=1>(selected, two)
        },
        else_branch = else () => (int64[N] none) { none = Constant<value=int64[0] {}>() }>
    flat_boxes = Reshape(all_boxes, rows)
    flat_scores = Reshape(all_scores, flat)
    boxes = Gather(flat_boxes, kept)
    scores = Gather(flat_scores, kept)
}"""


def test_a_flip_in_a_branch_is_blamed_on_the_inner_node():
    constants = {"ten": np.int64([10]), "half": np.float32([0.5]), "two": np.int64(2)}
    model = parse(NMS_IN_A_BRANCH, **constants, rows=np.int64([-1, 4]), flat=np.int64([-1]))
    inputs = {"all_boxes": BOXES, "raw": np.float32([[[0.81, 0.64, 0.25, 0.01]]]), "go": np.array(True)}
    found = onnxval.compare(model, ["cpu", "triton"], inputs, kernels={"Sqrt": nudged(torch.sqrt, 2)}).comparisons[0]
    assert (found.verdict, found.first_divergent.node, found.first_divergent.confirmed) == ("flip", "branch/nms", True)
    assert (found.detections.added, found.detections.changes[0].decision.kind) == (1, "score")
    assert found.not_inspected == []


LOOP = """(float[8] x) => (float[8] y) {
    [loop] y = Loop(trips, yes, x) <body = body (int64 i, bool go, float[8] state) => (bool more, float[8] next) {
        more = Identity(go)
        [squash] squashed = Tanh(state)
        [step] next = Add(squashed, x)
    }>
}"""


def test_a_fault_in_a_loop_is_blamed_on_the_inner_node():
    model = parse(LOOP, trips=np.int64(3), yes=np.array(True))
    found = onnxval.compare(model, ["cpu", "triton"], kernels={"Tanh": lambda x: x.tanh() * 1.0001}).comparisons[0]
    assert (found.verdict, found.faults, found.first_divergent.provider) == ("fault", ["loop/squash"], "triton")


@pytest.mark.parametrize("cap", [1, 5])
def test_many_samples_give_the_flip_rate_and_name_those_that_changed(cap):
    def sample(score):
        return {"first": np.float32([0, 1, 2, 3]), "second": np.float32([0.81, 0.04, score, 0]), "all_boxes": BOXES[0]}

    samples = [sample(0.25 if index in (3, 6) else 0.36) for index in range(8)]
    kernels = {"Sqrt": nudged(torch.sqrt, 2)}
    found = onnxval.compare(two_stages(), ["cpu", "triton"], samples, kernels=kernels, inspect=cap).comparisons[0]
    assert (found.verdict, found.samples.total, found.samples.flip_rate) == ("flip", 8, 0.25)
    assert found.samples.shown == found.samples.changed[0]
    assert len(found.samples.inspected) <= cap


def test_a_run_without_any_detection_is_flagged():
    found = compare_two_stages([0.01] * 4, detections="boxes")
    assert any("no sample had any detection" in note for note in found.notes)


def test_rounding_inside_a_fused_region_is_not_taken_for_another_pixel():
    text = """(float[1,64,8,8] x) => (float[1,16,16,16] y) {
        a = Conv(x, w)
        y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(a, , scales)
    }"""
    model = parse(text, w=normal(16, 64, 1, 1), scales=np.float32([1, 1, 2, 2]))
    providers = [Scripted(hides={"a"}), Scripted(hides={"a"}, changes={"a": one_ulp_up})]
    found = onnxval.compare(model, providers, {"x": normal(1, 64, 8, 8, seed=1)}).comparisons[0]
    assert found.nodes[1].accumulated.differing and (found.verdict, found.flips) == ("rounding", [])


def two_added_boxes(explain=True):
    text = """(float[4] logits, float[4,4] all_boxes, float[4] rescored) => (float[N,4] boxes, float[N] scores) {
        first = Sqrt(logits)
        [cut] passes = Greater(first, half)
        boxes = Compress<axis=0>(all_boxes, passes)
        scores = Compress<axis=0>(rescored, passes)
    }"""
    inputs = {
        "logits": np.float32([1, 0.25, 0.25, 0]),
        "all_boxes": BOXES[0],
        "rescored": np.float32([0.9, 0.8, 0.7, 0]),
    }
    kernels = {"Sqrt": nudged(torch.sqrt, slice(1, 3))}
    return onnxval.compare(
        parse(text, half=np.float32(0.5)), "cpu,triton", inputs, kernels=kernels, explain=explain
    ).comparisons[0]


def test_large_results_cut_the_search_for_a_flip_short_but_not_that_for_its_node(monkeypatch):
    monkeypatch.setattr("onnxval.experiments.flips._MOST_RESULT_BYTES", 1)
    found = two_added_boxes()
    assert (found.verdict, found.first_divergent.node, found.first_divergent.confirmed) == ("flip", "cut", True)
    assert sorted("such as" in each.description for each in found.detections.changes) == [False, True]


@pytest.mark.parametrize("explain", [True, False])
def test_each_change_gets_its_own_flip_or_else_an_example(explain):
    found = two_added_boxes(explain)
    assert (found.verdict, found.first_divergent.node, found.detections.added) == ("flip", "cut", 2)
    assert all(("one of 2 flips, such as" in each.description) != explain for each in found.detections.changes)
    assert not explain or [each.decision.element for each in found.detections.changes] == [[1], [2]]


SUPPRESSES = """picks = NonMaxSuppression(image_boxes, first, most, overlap)
    column = Gather<axis=1>(picks, two)"""
CHOOSERS = {
    "top k": "[choose] best, rows = TopK<axis=2>(first, six)  order = Reshape(rows, flat)",
    "suppression": f"[choose] {SUPPRESSES}  order = Identity(column)",
    "in a branch": f"""total = ReduceSum<keepdims=0>(logits)  is_any = Greater(total, half)
        order = If(is_any) <then_branch = some () => (int64[M] column) {{ [choose] {SUPPRESSES} }},
                            else_branch = none () => (int64[M] nothing) {{ nothing = Identity(flat) }}>""",
}


@pytest.mark.parametrize(
    ("chooser", "most"), [("top k", 6), ("suppression", 6), ("in a branch", 6), ("suppression", 1)]
)
def test_the_proposal_that_mattered_is_found_among_many_flips(chooser, most):
    """Boxes 3 to 5 lose their places to 6 to 8 by one ULP. A second stage moves all, and accepts only box 4."""
    text = f"""(float[1,1,9] logits, float[9,4] all_boxes, float[9] rescored) => (float[N,4] boxes, float[N] scores) {{
        first = Sqrt(logits)  image_boxes = Unsqueeze(all_boxes, zero)
        {CHOOSERS[chooser]}
        taken = Slice(order, zero, taken_count)
        proposed = Gather(all_boxes, taken)  refined = Add(proposed, shift)  second = Gather(rescored, taken)
        passes = Greater(second, half)
        boxes = Compress<axis=0>(refined, passes)  scores = Compress<axis=0>(second, passes)
    }}"""
    numbers = {"six": [6], "most": [6], "zero": [0], "flat": [-1], "two": np.int64(2), "taken_count": [most]}
    model = parse(text, overlap=np.float32([0.5]), half=np.float32(0.5), shift=np.float32(500), **numbers)
    # With one place only, what matters is the order: box 1 overtakes box 0, and box 6 is a decoy.
    accepted, raised = (4, [6, 7, 8]) if most == 6 else (0, [1, 6])
    inputs = {
        "logits": np.float32([[[1, 1, 0.9, *[0.25] * 6]]]),
        "all_boxes": np.float32([[20 * at, 0, 20 * at + 10, 10] for at in range(9)]),
        "rescored": np.float32(np.arange(9) == accepted) * np.float32(0.9),
    }
    sides = ["cpu", Scripted(changes={"first": lambda y, call: nudged(torch.clone, raised)(y)})]
    (found,) = onnxval.compare(model, sides, inputs, detections="boxes").comparisons
    (change,) = found.detections.changes
    assert (found.verdict, change.decision.node[-6:], change.confirmed) == ("flip", "choose", True)
    assert change.decision.element[-1] == accepted and "such as" not in change.description


def test_each_moved_box_gets_the_rounding_that_moved_it():
    text = """(float[4,4] squares, float[4] given) => (float[4,4] boxes, float[4] scores) {
        edges = Sqrt(squares)  [up] whole = Ceil(edges)  boxes = Mul(whole, eight)  scores = Abs(given) }"""
    inputs = {"squares": BOXES[0] ** 2, "given": np.float32([0.9, 0.8, 0.7, 0.6])}
    sides = ["cpu", Scripted(changes={"edges": lambda y, call: one_ulp_up(y).where(torch.arange(4) == 2, y)})]
    model = parse(text, eight=np.float32(8))
    (found,) = onnxval.compare(model, sides, inputs, detections="boxes").comparisons
    assert found.verdict == "flip"
    assert [each.decision.element for each in found.detections.changes] == [[row, 2] for row in range(4)]
