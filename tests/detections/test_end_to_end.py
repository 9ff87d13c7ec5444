import numpy as np
import pytest

import onnxval
from graphs import parse
from onnxval_models.detector import SCORE_CUT, build_detector, draw_scene

f32 = np.float32
PPM = f32(1 + 1e-6)

INDICES = """(float[1,N,4] raw_boxes, float[1,1,N] raw_scores) => (int64[n,3] keep) {
    all_boxes = Mul(raw_boxes, box_gain)
    all_scores = Mul(raw_scores, score_gain)
    [nms] keep = NonMaxSuppression(all_boxes, all_scores, limit, iou, cut)
}"""
GATHERED = INDICES.replace("int64[n,3] keep", "float[1,n,4] boxes, float[1,1,n] scores").replace(
    "}",
    """rows = Gather<axis=1>(keep, two)
    boxes = Gather<axis=1>(all_boxes, rows)
    scores = Gather<axis=2>(all_scores, rows) }""",
)


def against_twin(text, starts, scores, *, box_gain=(1, 1, 1), score_gain=(1, 1, 1)):
    """Three boxes 30 long in a line (IoU 0.5 when they start 10 apart), through two models that differ in gains."""

    def model(box_gain, score_gain):
        gains = {"box_gain": f32(box_gain)[:, None], "score_gain": f32(score_gain)}
        return parse(text, limit=[10], iou=f32([0.5]), cut=f32([0.25]), two=np.array(2), **gains)

    inputs = {"raw_boxes": f32([[[0, start, 10, start + 30] for start in starts]]), "raw_scores": f32([[scores]])}
    report = onnxval.compare(
        model([1] * 3, [1] * 3), providers=["cpu"], against=model(box_gain, score_gain), inputs=inputs
    )
    return report.exit_code, report.comparisons[0]


@pytest.mark.parametrize("text", [INDICES, GATHERED], ids=["indices", "gathered"])
class TestTwinsOnePartInAMillionApart:
    def test_tied_scores_only_reorder(self, text):
        exit_code, found = against_twin(text, [0, 100, 200], [0.9, 0.5, 0.5], score_gain=[1, 1, PPM])
        assert (exit_code, found.detections.matched, found.detections.reordered) == (0, 3, True)

    def test_a_score_on_the_cut(self, text):
        exit_code, found = against_twin(text, [0, 100, 200], [0.9, 0.5, 0.25], score_gain=[1, 1, PPM])
        assert (exit_code, found.verdict, found.first_divergent.node) == (1, "flip", "nms")
        (change,) = found.detections.changes
        flip = change.decision
        assert (change.kind, flip.kind, change.confirmed) == ("added", "score", True)
        assert (flip.reference, flip.candidate, flip.threshold) == (0.25, f32(0.25) * PPM, 0.25)
        assert "score 0.25 on reference, 0.2500002 on candidate, cut 0.25" in change.description

    def test_an_iou_on_the_cut(self, text):
        exit_code, found = against_twin(text, [0, 10, 200], [0.9, 0.8, 0.7], box_gain=[PPM, 1, 1])
        assert (exit_code, found.verdict, found.first_divergent.node) == (1, "flip", "nms")
        (change,) = found.detections.changes
        assert (change.kind, change.decision.kind, change.decision.reference) == ("dropped", "iou", 0.5)
        assert change.decision.candidate > 0.5
        assert change.reference.box == (10, 0, 40, 10)

    def test_two_changes_each_get_their_own_figures(self, text):
        _, found = against_twin(text, [0, 10, 200], [0.9, 0.8, 0.25], box_gain=[PPM, 1, 1], score_gain=[1, 1, PPM])
        assert [(c.kind, c.decision.kind) for c in found.detections.changes] == [("dropped", "iou"), ("added", "score")]


def compare_heads(text, inputs, gain, **options):
    reference, candidate = (parse(text, gain=f32(value)) for value in (1, gain))
    return onnxval.compare(reference, providers=["cpu"], against=candidate, inputs=inputs, **options).comparisons[0]


@pytest.mark.parametrize(("score", "verdict"), [(0.25, "flip"), (0.3, "rounding")])
def test_a_yolo_head_is_cut_outside_the_graph(score, verdict):
    head = np.zeros((1, 7, 50), f32)
    head[0, :4] = np.random.default_rng(0).uniform(20, 400, (4, 50))
    head[0, 4, 3], head[0, 6, 8] = 0.9, score
    found = compare_heads("(float[1,7,50] x) => (float[1,7,50] output0) { output0 = Mul(x, gain) }", {"x": head}, PPM)
    assert (found.verdict, found.detections.format, found.detections.added) == (verdict, "yolov8", verdict == "flip")
    assert [(flip.kind, flip.threshold) for flip in found.flips] == [("score", 0.25)] * (verdict == "flip")


def test_a_detr_query_crosses_the_given_cut():
    text = """(float[1,10,3] x, float[1,10,4] b) => (float[1,10,3] logits, float[1,10,4] pred_boxes) {
        logits = Mul(x, gain)
        pred_boxes = Sigmoid(b)
    }"""
    logits = np.tile(f32([-20, -20, 0]), (1, 10, 1))
    logits[0, 4] = -20, 8, 6
    cut = 1 / (1 + np.exp(-2.000001))
    inputs = {"x": logits, "b": np.zeros((1, 10, 4), f32)}
    found = compare_heads(text, inputs, PPM, score_threshold=cut)
    (change,) = found.detections.changes
    assert (found.verdict, change.kind, change.candidate.label, change.decision.kind) == ("flip", "added", 1, "score")


def test_the_built_in_detector_is_read_with_its_scores_and_labels():
    scene = draw_scene(0)
    inputs = {"image": scene.image.reshape(1, *scene.image.shape[-3:])}
    (found,) = onnxval.compare(build_detector(), providers=["cpu:opt=none", "cpu"], inputs=inputs).comparisons
    assert sorted(detection.label for detection in found.detections.candidate) == sorted(scene.labels)
    assert all(detection.score > SCORE_CUT for detection in found.detections.candidate)
