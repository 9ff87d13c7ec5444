import numpy as np
import pytest

from graphs import normal

f32 = np.float32
ANCHORS = 200


def yolo(version, *objects):
    """A head with three classes; each object is (anchor, centre x, class, score), 30 wide and 20 high."""
    random = np.random.default_rng(0)
    table = np.column_stack([random.uniform(10, 400, (ANCHORS, 4)), random.uniform(0, 0.01, (ANCHORS, 3))])
    for anchor, x, label, score in objects:
        table[anchor, :4], table[anchor, 4 + label] = (x, 100, 30, 20), score
    if version == 8:
        return {"output0": table.T[None].astype(f32)}
    objectness = np.full(ANCHORS, 0.001)
    objectness[[anchor for anchor, *_ in objects]] = 1
    table[objectness < 1, 4:] = 0.6
    return {"output0": np.insert(table, 4, objectness, axis=1)[None].astype(f32)}


def detr(softmax, *objects):
    """Twenty queries of four classes; each object is (query, class, logit)."""
    logits = np.full((1, 20, 5), -9, f32)
    logits[..., 4] = 0 if softmax else -8.5 + normal(20)
    for query, label, logit in objects:
        logits[0, query, label] = logit
    boxes = np.column_stack([np.linspace(0.1, 0.9, 20), np.full((20, 3), [0.5, 0.1, 0.25])])[None].astype(f32)
    return {"logits": logits, "pred_boxes": boxes} if softmax else {"dets": boxes, "labels": logits}


@pytest.mark.parametrize("version", [5, 8])
class TestYolo:
    def test_a_score_on_the_cut(self, compared, version):
        strong = 3, 50, 0, 0.9
        outcome = compared(yolo(version, strong, (7, 200, 2, 0.25)), yolo(version, strong, (7, 200, 2, 0.2500001)))
        (change,) = outcome.report.changes
        assert (outcome.report.format, outcome.report.matched, change.kind) == (f"yolov{version}", 1, "added")
        assert change.candidate.box == (185, 90, 215, 110)
        assert (change.decision.kind, change.decision.element, change.decision.margin_ulps) == ("score", [0, 7], 3)

    def test_each_change_gets_the_root_decision(self, compared, version):
        def head(x):
            return yolo(version, (1, 50, 0, 0.9), (2, x, 0, 0.8), (3, 69, 0, 0.7), (4, 50, 1, 0.6))

        outcome = compared(head(60), head(59.999), iou_threshold=0.5)
        assert [change.kind for change in outcome.report.changes] == ["moved"]
        (flip,) = outcome.flips
        assert (flip.node, flip.kind, flip.threshold, flip.reference) == ("NMS", "iou", 0.5, 0.5)

    def test_a_neighbouring_anchor_wins(self, compared, version):
        reference, candidate = (yolo(version, (1, 50, 0, 0.8), (2, 53, 0, score)) for score in (0.7999, 0.8001))
        (change,) = compared(reference, candidate).report.changes
        assert (change.kind, change.decision.kind) == ("moved", "order")

    def test_another_class_wins(self, compared, version):
        reference, candidate = (yolo(version, (1, 50, 0, 0.6), (1, 50, 2, score)) for score in (0.5999, 0.6001))
        (change,) = compared(reference, candidate).report.changes
        assert (change.kind, change.decision.node, change.decision.threshold) == ("relabelled", "top-1", f32(0.6))

    def test_rows_that_are_never_detections_do_not_count(self, compared, version):
        outcome = compared(yolo(version, (1, 50, 0, 0.9)), yolo(version, (1, 50, 0, 0.9), (9, np.nan, 1, 0.2)))
        assert not outcome.changed
        assert all(np.array_equal(*pair) for pair in outcome.aligned.values())

    def test_a_nan_score_is_a_change_but_no_flip(self, compared, version):
        outcome = compared(yolo(version, (1, 50, 0, 0.9)), yolo(version, (1, 50, 0, 0.9), (9, 300, 1, np.nan)))
        assert (outcome.report.added, outcome.flips) == (1, [])

    def test_a_score_within_the_noise_of_the_cut_is_a_near_flip(self, compared, version):
        outcome = compared(yolo(version, (7, 200, 2, 0.2501)), yolo(version, (7, 200, 2, 0.251)))
        assert (outcome.changed, [flip.element for flip in outcome.near_flips]) == (False, [[0, 7]])

    def test_a_guess_that_detects_nothing_hides_nothing(self, compared, version):
        reference = yolo(version)
        outcome = compared(reference, {"output0": reference["output0"] / 2})
        assert outcome.aligned["output0"][0] is reference["output0"]


def test_a_transposed_yolov8_head_has_no_objectness(reader_of):
    head = yolo(8, (1, 50, 2, 0.9))["output0"].swapaxes(1, 2)
    assert reader_of({"output0": head}).format.name == "yolov8"


def test_mask_coefficients_follow_their_detection_to_the_gate(compared):
    head = np.concatenate([yolo(8, (1, 50, 2, 0.9))["output0"], normal(1, 32, ANCHORS)], axis=1)
    outcome = compared({"output0": head, "output1": normal(1, 32, 8, 8)}, {})
    np.testing.assert_array_equal(outcome.aligned["output0 (other columns)"][0], head[:, 7:, 1])
    assert "output1" not in outcome.aligned


@pytest.mark.parametrize(("softmax", "name"), [(True, "detr"), (False, "rf-detr")])
def test_a_query_falls_below_the_cut(compared, softmax, name):
    outcome = compared(detr(softmax, (0, 1, 5), (19, 2, 0.01)), detr(softmax, (0, 1, 5), (19, 2, -0.01)))
    (change,) = outcome.report.changes
    assert (outcome.report.format, change.kind, change.decision.threshold) == (name, "dropped", 0.5)
    assert change.description.startswith("class 2 at (544, 180, 608, 300): score 0.502")


def test_a_sigmoid_query_may_detect_two_classes(compared):
    outcome = compared(detr(False, (0, 1, 5)), detr(False, (0, 1, 5), (0, 2, 1)))
    assert (outcome.report.matched, outcome.report.added) == (1, 1)


def test_dense_anchors_with_a_background_class(compared):
    boxes = np.tile(np.array([0.1, 0.1, 0.3, 0.4], f32), (1, ANCHORS, 1))

    def scores(face):
        faces = np.concatenate([[face, face - 0.01], np.full(ANCHORS - 2, 0.001)])
        return {"scores": np.stack([1 - faces, faces], axis=1)[None].astype(f32)}

    outcome = compared({"boxes": boxes} | scores(0.71), scores(0.69), score_threshold=0.7)
    (change,) = outcome.report.changes
    assert (outcome.report.format, change.reference.label, change.decision.kind) == ("anchors", 1, "score")


@pytest.mark.parametrize(("score", "close"), [(0.2499, True), (0.002, False)])
def test_a_cut_outside_the_graph_knows_a_close_call(compared, score, close):
    (flip,) = compared(yolo(8, (7, 200, 2, 0.2501)), yolo(8, (7, 200, 2, score))).flips
    assert (flip.node, flip.close) == ("score cut", close)


def test_a_far_score_is_no_near_flip(compared):
    assert compared(yolo(8, (7, 200, 2, 0.2501)), yolo(8, (7, 200, 2, 0.8))).near_flips == []


def test_a_map_shows_a_far_pixel_before_a_close_one(compared):
    def flips(*pixels):
        reference, candidate = (np.pad(f32([[row]]), ((0, 0), (0, 3), (0, 2))) for row in ([0.501, 0.501], pixels))
        outcome = compared({"y": reference}, {"y": candidate}, "map")
        return [(flip.element, flip.close) for flip in outcome.flips], len(outcome.near_flips)

    assert flips(0.499, 0.499) == ([([0, 0, 0], True)], 0)
    assert flips(0.499, 0.1) == ([([0, 0, 1], False)], 0)
    assert (flips(0.51, 0.501), flips(0.9, 0.9)) == (([], 1), ([], 0))
