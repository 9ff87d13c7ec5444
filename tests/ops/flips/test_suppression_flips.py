import numpy as np
import pytest

from onnxval.ops.flips import Observed, find_flips, find_near_flips
from onnxval.ops.nms import selection_pairs

NMS = """(float[B,N,4] boxes, float[B,C,N] scores, int64[1] limit, float[1] iou, float[1] cut) => (y) {
    y = NonMaxSuppression(boxes, scores, limit, iou, cut)
}"""


def strips(starts, scores, limit=10):
    """Boxes 30 long in a line: two that start 10 apart have IoU 0.5, exactly the threshold."""
    return {
        "boxes": np.array([[[0, start, 10, start + 30] for start in starts]], np.float32),
        "scores": np.array([[scores]], np.float32),
        "limit": np.array([limit]),
        "iou": np.array([0.5], np.float32),
        "cut": np.array([0.25], np.float32),
    }


def test_a_score_on_the_cut(sides):
    (flip,) = find_flips(*sides(NMS, strips([0, 50], [0.9, 0.25]), strips([0, 50], [0.9, 0.25000025])))
    assert (flip.kind, flip.element, flip.threshold, flip.margin_ulps) == ("score", [0, 0, 1], 0.25, 8)
    assert flip.description == "box 1 scores 0.25 on reference, 0.2500002 on candidate, cut 0.25"


def test_an_iou_on_the_cut_is_the_root_of_its_knock_on_changes(sides):
    # Box 1 falls to box 0, which frees box 2, which removes box 3.
    scores = [0.9, 0.8, 0.7, 0.6]
    values = sides(NMS, strips([0, 10, 15, 23], scores), strips([0, 9.9999, 15, 23], scores))
    assert (values[1].outputs[0][:, 2].tolist(), values[2].outputs[0][:, 2].tolist()) == ([0, 1, 3], [0, 2])
    (flip,) = find_flips(*values)
    assert (flip.kind, flip.element, flip.threshold, flip.reference, flip.count) == ("iou", [0, 0, 1], 0.5, 0.5, 1)
    assert flip.candidate > 0.5


def test_a_neighbour_that_wins_is_one_order_flip(sides):
    (flip,) = find_flips(*sides(NMS, strips([0, 2], [0.9, 0.89]), strips([0, 2], [0.89, 0.9])))
    assert (flip.kind, flip.tie) == ("order", False)
    assert "overlap" in flip.description


def test_the_output_limit(sides):
    starts = [0, 50, 100]
    (flip,) = find_flips(*sides(NMS, strips(starts, [0.9, 0.6, 0.59], 2), strips(starts, [0.9, 0.59, 0.6], 2)))
    assert flip.kind == "order"
    assert "last of 2 places" in flip.description


def test_a_box_let_in_by_the_limit_is_a_knock_on(sides):
    scores = [0.9, 0.8, 0.7]
    (flip,) = find_flips(*sides(NMS, strips([0, 10, 90], scores, 2), strips([0, 9.99, 90], scores, 2)))
    assert flip.kind == "iou"


def test_tied_scores_in_another_order_are_a_tie(sides):
    (flip,) = find_flips(*sides(NMS, strips([0, 50], [0.5, 0.5]), strips([0, 50], [0.5, 0.5000005])))
    assert (flip.kind, flip.tie) == ("order", True)


def test_a_providers_own_last_bit_of_the_iou_is_an_iou_flip(sides):
    node, seen, _ = sides(NMS, strips([0, 10], [0.9, 0.8]), {})
    (flip,) = find_flips(node, seen, Observed(seen.inputs, [seen.outputs[0][:1]]))
    assert (flip.kind, flip.margin_ulps) == ("iou", 0)


def test_boxes_given_by_their_centres(sides):
    text = NMS.replace("NonMaxSuppression", "NonMaxSuppression<center_point_box=1>")
    reference = strips([0, 0], [0.9, 0.8]) | {"boxes": np.array([[[15, 5, 30, 10], [25, 5, 30, 10]]], np.float32)}
    candidate = {"boxes": np.array([[[15, 5, 30, 10], [24.99, 5, 30, 10]]], np.float32)}
    assert find_flips(*sides(text, reference, candidate))[0].reference == 0.5


@pytest.mark.parametrize("seed", range(12))
def test_every_disputed_box_leads_to_a_decision_that_really_crossed(sides, seed):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 40, (2, 120, 2))
    boxes = np.concatenate([corners, corners + random.uniform(15, 25, corners.shape)], axis=-1)
    scores = random.uniform(0.2, 0.4, (2, 3, 120))
    reference, candidate = (
        strips([0], [0], limit=[8, 200][seed % 2])
        | {"boxes": (boxes + random.normal(0, 0.2, boxes.shape)).astype(np.float32)}
        | {"scores": (scores + random.normal(0, 0.005, scores.shape)).astype(np.float32)}
        for _ in range(2)
    )
    node, *values = sides(NMS, reference, candidate)
    disputes = 0
    for pair in selection_pairs(node, *values):
        assert pair.reference.run().kept.tolist() == pair.reference.kept.tolist()
        for index in pair.disputed().tolist():
            flip = pair.flip(pair.root_cause(index))
            assert min(flip.reference, flip.candidate) <= flip.threshold <= max(flip.reference, flip.candidate)
            disputes += 1
    assert disputes


@pytest.mark.parametrize(
    ("reference", "candidate", "kinds"),
    [
        (strips([0, 50], [0.9, 0.2501]), strips([0, 50], [0.9, 0.251]), ["score"]),
        (strips([0, 50], [0.9, 0.2499]), strips([0, 50], [0.9, 0.249]), ["score"]),
        # Box 0 would suppress it anyway.
        (strips([0, 2], [0.9, 0.2499]), strips([0, 2], [0.9, 0.249]), []),
        (strips([0, 10.001], [0.9, 0.8]), strips([0, 10.01], [0.9, 0.8]), ["iou"]),
        (strips([0, 2], [0.9, 0.8999]), strips([0, 2], [0.901, 0.9009]), ["order"]),
        (strips([0, 50], [0.9, 0.8999]), strips([0, 50], [0.901, 0.9009]), []),
        (strips([0, 10], [0.9, 0.25]), strips([0, 10], [0.9, 0.25]), []),
    ],
)
def test_near_flips_are_those_that_would_change_the_result(sides, reference, candidate, kinds):
    assert [flip.kind for flip in find_near_flips(*sides(NMS, reference, candidate))] == kinds


@pytest.mark.parametrize("limit", [30, 1000])
def test_suppression_outside_the_graph_keeps_what_onnx_runtime_keeps(sides, limit):
    random = np.random.default_rng(0)
    node, seen, _ = sides(NMS, strips(random.uniform(0, 3000, 900), random.random(900), limit), {})
    (pair,) = selection_pairs(node, seen, seen)
    assert pair.reference.run().kept.tolist() == seen.outputs[0][:, 2].tolist()
