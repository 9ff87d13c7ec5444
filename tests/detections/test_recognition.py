import numpy as np
import onnxruntime
import pytest

from graphs import normal, parse
from onnxval.detections import choose_reader, locate
from onnxval.errors import InputError
from onnxval.load.model import load_model
from onnxval.ops.flips import Observed

f32 = np.float32
BOXES = np.array([[10, 20, 110, 140], [200, 50, 300, 250], [400, 300, 440, 350]], f32)
SCORES = np.array([0.9, 0.8, 0.6], f32)
LABELS = np.array([1, 2, 3], f32)
ROWS = np.column_stack([BOXES, SCORES, LABELS])
IMAGES = np.zeros(3, f32)


def uniform(*shape):
    return np.random.default_rng(0).random(shape, f32)


@pytest.mark.parametrize(
    "outputs",
    [
        {"a": LABELS.astype(int), "b": BOXES, "c": SCORES},
        {"labels": LABELS[None], "boxes": BOXES[None], "scores": SCORES[None]},
        {"dets": ROWS[None, :, :5], "labels": LABELS[None].astype(int)},
        {
            "detection_boxes": BOXES[None, :, [1, 0, 3, 2]],
            "detection_classes": LABELS[None],
            "detection_scores": SCORES[None],
        },
        {"y": ROWS},
        {"y": ROWS[None].astype(np.float16)},
        {"y": np.column_stack([LABELS, SCORES, BOXES])},
        {"y": np.column_stack([IMAGES, BOXES, LABELS, SCORES])},
        {"y": np.column_stack([IMAGES, LABELS, SCORES, BOXES])[None, None]},
    ],
)
def test_the_usual_lists_are_read_unasked(reader_of, outputs):
    reader = reader_of(outputs)
    second = reader.compare({}, outputs, outputs).report.reference[1]
    assert (second.box, round(second.score, 2), second.label) == ((200, 50, 300, 250), 0.8, 2)
    assert sorted(reader.outputs) == sorted(outputs)


@pytest.mark.parametrize(
    "outputs",
    [
        {"y": normal(20, 6)},
        {"y": uniform(20, 6)},
        {"y": uniform(1, 300, 6)},
        {"y": np.zeros((5, 6), f32)},
        {"y": np.zeros((0, 6), f32)},
        {"y": np.array([[0, 0, 1.2, 0.4, 0.3, 0]], f32)},
        {"y": np.arange(24, dtype=f32).reshape(4, 6)},
        {"y": normal(1, 1000)},
        {"y": uniform(1, 10)},
        {"embedding": normal(1, 384), "last_hidden_state": normal(1, 12, 384)},
        {"y": uniform(1, 84, 400)},
        {"y": np.abs(normal(1, 84, 400)) * 100},
        {"a": uniform(1, 100, 4), "b": normal(1, 100, 92)},
        {"a": uniform(30, 4), "b": uniform(30)},
        {"boxes": normal(1, 500, 4), "scores": normal(1, 500, 2)},
        {"y": uniform(1, 1, 32, 32)},
        {"y": np.array([[0, 0, 3]])},
        {"y": np.array(["text"], object), "z": [uniform(3, 4)], "w": np.array(1.0, f32)},
    ],
)
def test_other_tensors_are_not_taken_for_results(reader_of, outputs):
    assert reader_of(outputs) is None


@pytest.mark.parametrize(
    ("outputs", "spec"),
    [
        ({"a:0": BOXES[:, [1, 0, 3, 2]], "b": 1 - SCORES, "c": SCORES}, "boxes:boxes=a:0,scores=c,order=yxyx"),
        ({"a": BOXES * 2, "b": BOXES, "c": SCORES}, "boxes:b,c"),
        (
            {"y": np.column_stack([SCORES, BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]])},
            "rows:columns=score+box,order=xywh",
        ),
    ],
)
def test_a_spec_settles_what_is_ambiguous(reader_of, outputs, spec):
    first = reader_of(outputs, spec).compare({}, outputs, outputs).report.reference[0]
    assert (first.box, first.score) == ((10, 20, 110, 140), f32(0.9))


def test_none_turns_recognition_off(reader_of):
    assert reader_of({"y": ROWS}, "none") is None


@pytest.mark.parametrize(
    ("spec", "thresholds", "message"),
    [
        ("yolo9", {}, "is unknown: use boxes, rows"),
        ("detr", {}, r"needs boxes \[B, N, 4\].*'y' \[3, 6\]"),
        ("rows:z", {}, "no output 'z'"),
        ("rows:colour=red", {}, "takes output, order, columns, not 'colour'"),
        ("rows:order=abcd", {}, "order must be one of"),
        ("rows:columns=box", {}, "columns joins"),
        ("rows:columns=box+label+score", {}, "labels in 'y' are not whole"),
        ("missing.py:read", {}, "no such file"),
        ("none", {"score_threshold": 0.5}, "nothing to apply to"),
        (None, {"iou_threshold": 45}, "from 0 to 1"),
        (None, {"score_threshold": float("nan")}, "finite"),
    ],
)
def test_a_bad_request_names_its_cause(reader_of, spec, thresholds, message):
    with pytest.raises(InputError, match=message):
        reader_of({"y": ROWS}, spec, **thresholds)


@pytest.mark.parametrize(
    "result", ["t", "t[:, :4], t[:, 4], t[:, 5]", "[{'boxes': t[:, :4].tolist(), 'labels': t[:, 5]}]"]
)
def test_a_users_function_accounts_for_the_outputs_that_it_reads(reader_of, tmp_path, result):
    (tmp_path / "read.py").write_text(f"def read(outputs):\n t = outputs['y'].T\n t[:, :4] *= 2\n return {result}")
    outputs = {"y": ROWS.T.copy(), "other": normal(4)}
    reader = reader_of(outputs, f"{tmp_path}/read.py:read")
    (change,) = reader.compare({}, outputs, {"y": ROWS[:0:-1].T}).report.changes
    assert (reader.outputs, change.kind, change.reference.box) == (["y"], "dropped", (20, 40, 220, 280))


@pytest.mark.parametrize(("body", "message"), [("return outputs['z']", "line 2: KeyError"), ("pass", "must return")])
def test_a_users_function_that_fails_is_named(reader_of, tmp_path, body, message):
    (tmp_path / "read.py").write_text(f"def read(outputs, inputs):\n {body}")
    with pytest.raises(InputError, match=message):
        reader_of({"y": ROWS}, f"{tmp_path}/read.py:read")


def test_a_changed_top_1_is_a_result(reader_of):
    reference = {"logits": np.array([[0, 3, 1], [2.001, 0, 2]], f32)}
    reader = reader_of(reference)
    outcome = reader.compare({}, reference, {"logits": np.array([[0, 3, 1], [2, 0, 2.001]], f32)})
    (change,) = outcome.report.changes
    assert (reader.outputs, outcome.report.matched, change.reference.label, change.candidate.label) == ([], 1, 0, 2)
    outcome = reader.compare({}, reference, {"logits": np.array([[0, 3, 1], [2.011, 0, 2.01]], f32)})
    assert (outcome.changed, [flip.element for flip in outcome.near_flips]) == (False, [[1, 0]])


def test_a_maps_pixels_are_results_at_a_given_threshold(compared):
    reference = np.full((1, 1, 20, 20), 0.9, f32)
    candidate = reference.copy()
    reference[0, 0, 3, 5], candidate[0, 0, 3, 5] = 0.3001, 0.2999
    outcome = compared({"y": reference}, {"y": candidate}, score_threshold=0.3)
    (change,) = outcome.report.changes
    assert (outcome.report.matched, outcome.report.dropped, change.reference.box) == (399, 1, (5, 3, 6, 4))
    assert (change.decision.element, change.decision.threshold) == ([0, 0, 3, 5], 0.3)


def run(text, inputs):
    model = parse(text, limit=[10], iou=f32([0.5]), cut=f32([0.25]), column=np.array(2), half=f32(0.5))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return load_model(model), dict(zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True))


@pytest.mark.parametrize(("pixels", "changed"), [(1, False), (20, True)])
def test_at_a_guessed_threshold_a_stray_pixel_is_only_a_flip(pixels, changed):
    text = "(float[1,1,20,20] x) => (y) { y = Sigmoid(x) }"
    x = np.ones((1, 1, 20, 20), f32)
    model, reference = run(text, {"x": x})
    x[0, 0, 0, :pixels] = -1
    outcome = choose_reader(model, {}, reference).compare({}, reference, run(text, {"x": x})[1])
    assert (outcome.changed, outcome.flips[0].count, outcome.flips[0].changed_results) == (changed, pixels, changed)


GATHERED = """(float[1,N,4] b, float[1,1,N] s, float[N,5] p) => (first, second, third) {
    keep = NonMaxSuppression(b, s, limit, iou, cut)
    rows = Gather<axis=1>(keep, column)
    first = Gather<axis=1>(b, rows)
    second = Gather<axis=2>(s, rows)
    third = Gather(p, rows)
}"""
INDICES = "(float[1,N,4] b, float[1,1,N] s, float[N,5] p) => (keep) { keep = NonMaxSuppression(b, s, limit, iou, cut) }"
HIDDEN = INDICES.replace("keep = NonMaxSuppression(b, s,", "c = Abs(b) t = Abs(s) keep = NonMaxSuppression(c, t,")


def feed(*scores):
    return {"b": BOXES[None], "s": np.array([[scores]], f32), "p": normal(3, 5)}


@pytest.mark.parametrize("first_sample", [feed(0, 0, 0), feed(0.9, 0, 0), feed(0.9, 0.8, 0.7)])
def test_what_follows_suppression_is_read_whatever_the_first_sample_holds(first_sample):
    model, outputs = run(GATHERED, first_sample)
    reader = choose_reader(model, first_sample, outputs)
    outcome = reader.compare({}, run(GATHERED, feed(0.9, 0.9001, 0))[1], run(GATHERED, feed(0.9001, 0.9, 0))[1])
    assert (outcome.changed, outcome.report.reordered) == (False, True)
    assert outcome.report.reference[0].box == (50, 200, 250, 300)
    np.testing.assert_array_equal(*outcome.aligned["third"])


@pytest.mark.parametrize("text", [GATHERED, INDICES, HIDDEN])
def test_each_changed_detection_is_traced_to_its_own_flip(text):
    feeds = feed(0.9, 0.2501, 0.2499), feed(0.9, 0.2498, 0.2502)
    (model, reference), (_, candidate) = (run(text, inputs) for inputs in feeds)
    outcome = choose_reader(model, feeds[0], reference).compare(feeds[0], reference, candidate)
    node = next(node for node in model.graph if node.op_type == "NonMaxSuppression")
    sides = [Observed([x["b"], x["s"], [10], f32(0.5), f32(0.25)], [run(INDICES, x)[1]["keep"]]) for x in feeds]
    dropped, added = outcome.report.changes
    for change in dropped, added:
        outcome.attach(change, locate(change, node, *sides))
    assert dropped.description.endswith(": score 0.2501 on reference, 0.2498 on candidate, cut 0.25")
    assert added.description.endswith(": score 0.2499 on reference, 0.2502 on candidate, cut 0.25")


@pytest.mark.parametrize(
    ("node", "operand", "kind"), [("m = Greater(s, t)", f32(0.7), "compare"), ("v, m = TopK(s, t)", [2], "order")]
)
def test_a_detection_is_traced_by_its_score(compared, node, operand, kind):
    text = f"(float[3] s, {'float' if kind == 'compare' else 'int64[1]'} t) => ({node.split(' = ')[0]}) {{ {node} }}"
    sides = []
    for scores in SCORES, f32([0.9, 0.6, 0.75]):
        model, outputs = run(text, {"s": scores, "t": np.array(operand)})
        sides.append(Observed([scores, operand], list(outputs.values())))
    lost_first, lost_second = compared({"y": ROWS}, {"y": ROWS[2:]}).report.changes
    assert locate(lost_first, model.graph[0], *sides) is None
    flip = locate(lost_second, model.graph[0], *sides)
    assert (flip.kind, flip.element, flip.reference, flip.candidate) == (kind, [1], f32(0.8), f32(0.6))


def test_indices_outrank_the_raw_rows_beside_them_and_realign_what_they_gather():
    text = """(float[1,N,4] b, float[1,1,N] s, float[N,5] p) => (boxes, scores, keep, points) {
        boxes = Abs(b)
        scores = Abs(s)
        keep = NonMaxSuppression(boxes, scores, limit, iou, cut)
        rows = Gather<axis=1>(keep, column)
        points = Gather(p, rows)
    }"""
    (model, reference), (_, candidate) = run(text, feed(0.9, 0.9001, 0)), run(text, feed(0.9001, 0.9, 0.1))
    outcome = choose_reader(model, {}, reference).compare({}, reference, candidate)
    assert (outcome.report.format, outcome.changed, outcome.report.reordered) == ("nms", False, True)
    np.testing.assert_array_equal(*outcome.aligned["points"])
    assert outcome.aligned["scores"][1].tolist() == [f32(0.9), f32(0.9001)]


def test_queries_chosen_by_top_k_are_followed_to_their_new_rows():
    text = """(float[3] s, float[1,3,4] b, float[1,3,2] z) => (pred_boxes, logits) {
        k = Shape(s)
        v, i = TopK(s, k)
        pred_boxes = Gather<axis=1>(b, i)
        logits = Gather<axis=1>(z, i)
    }"""
    logits = np.full((1, 3, 2), -5, f32)
    logits[0, 0, 1] = 0.01
    inputs = {"s": SCORES, "b": BOXES[None] / 500, "z": logits}
    model, reference = run(text, inputs)
    candidate = run(text, inputs | {"s": -SCORES, "z": logits - f32(0.02)})[1]
    (change,) = choose_reader(model, {}, reference).compare({}, reference, candidate).report.changes
    assert (change.decision.reference, change.decision.candidate) == pytest.approx((0.5025, 0.4975), abs=1e-5)


def test_outputs_that_each_apply_the_same_mask_belong_together():
    text = """(float[3,4] b, float[3] s, int64[3] c) => (first, second, third) {
        mask = Greater(s, half)
        first = Compress<axis=0>(b, mask)
        second = Compress<axis=0>(s, mask)
        third = Compress<axis=0>(c, mask)
    }"""
    model, outputs = run(text, {"b": BOXES, "s": SCORES, "c": LABELS.astype(np.int64)})
    assert choose_reader(model, {}, outputs).assumed.endswith("scores 'second', labels 'third'")
