"""Each maker's format, with a scene written into it. scripts/check_detectors.py holds them against the makers' code."""

import numpy as np
import pytest

f32 = np.float32
WIDTH, HEIGHT, CLASSES = 128, 96, 3
IMAGE = {"images": np.zeros((1, 3, HEIGHT, WIDTH), f32)}
NAMES = "{0: 'cat', 1: 'dog', 2: 'cow'}"
# Centre x, centre y, width, height, score and class.
DOG, COW = (36, 28, 32, 24, 0.9, 1), (92, 60, 24, 40, 0.8, 2)
CORNERS = {1: (20, 16, 52, 40), 2: (80, 40, 104, 80)}


def cells(strides=(8, 16, 32)):
    """Column, row and stride."""
    return f32([(x, y, s) for s in strides for y, x in np.ndindex(-(-HEIGHT // s), -(-WIDTH // s))])


def dense(objects, grid=None):
    """Centres and sizes, and class scores, for each cell. An object lies in its cell at stride 8."""
    grid = cells() if grid is None else grid
    boxes = np.column_stack([(grid[:, :2] + 0.5) * grid[:, 2:], np.tile(2 * grid[:, 2:], 2)])
    scores = np.random.default_rng(0).uniform(0.001, 0.01, (len(grid), CLASSES))
    for *box, score, label in objects:
        at = int(box[1]) // 8 * (WIDTH // 8) + int(box[0]) // 8
        boxes[at], scores[at, label] = box, score
    return boxes, scores


def corners(boxes):
    return np.column_stack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def batch(*columns):
    return f32(np.column_stack(columns))[None]


def best_rows(objects):
    """The objects in their order, and then background, as a TopK of 100 gives them."""
    boxes, scores = (part[-100:] for part in dense([]))
    rest = np.column_stack([boxes, scores.max(axis=1), scores.argmax(axis=1)])
    return np.concatenate([np.reshape(objects, (-1, 6)), rest])[:100]


def yolov8(objects):
    return {"output0": batch(*dense(objects)).swapaxes(1, 2)}


def yolov6(objects):
    boxes, scores = dense(objects)
    return {"outputs": batch(boxes, np.ones(len(boxes)), scores)}


def yolox(objects):
    (boxes, scores), grid = dense(objects), cells()
    boxes, objectness = boxes / grid[:, 2:], scores.max(axis=1, keepdims=True)
    return {"output": batch(boxes[:, :2] - grid[:, :2], np.log(boxes[:, 2:]), objectness, scores / objectness)}


def yolo_nas(objects):
    boxes, scores = dense(objects)
    return {"911": batch(corners(boxes)), "904": batch(scores)}


def picodet(objects):
    grid = cells((8, 16, 32, 64))
    boxes, scores = dense(objects, grid)
    distances = np.tile(boxes[:, 2:] / 2 / grid[:, 2:], 2)
    logits = np.log(np.clip(1 - np.abs(distances[..., None] - np.arange(8)), 1e-9, 1)).reshape(-1, 32)
    parts = {"scores": scores, "sides": logits}
    return {f"{name}_{s}": batch(part[grid[:, 2] == s]) for name, part in parts.items() for s in (8, 16, 32, 64)}


def yolo26(objects, more=None):
    rows = best_rows(objects)
    return {"output0": batch(corners(rows[:, :4]), rows[:, 4:], *([] if more is None else [np.tile(more, (100, 1))]))}


def rt_detr(objects):
    return {"output0": batch(best_rows(objects) / [WIDTH, HEIGHT, WIDTH, HEIGHT, 1, 1])}


def paddle(objects, empty_images=0):
    rows = np.reshape(objects, (-1, 6))
    return {
        "multiclass_nms3_0.tmp_0": batch(rows[:, 5], rows[:, 4], corners(rows[:, :4]))[0],
        "multiclass_nms3_0.tmp_2": np.int32([0] * empty_images + [len(rows)]),
    }


def finished(task):
    return {"names": NAMES, "task": task, "end2end": "True"}


FORMATS = {
    "yolov8": (yolov8, {}),
    "yolov6": (yolov6, {}),
    "yolox": (yolox, {}),
    "yolo-nas": (yolo_nas, {}),
    "picodet": (picodet, {}),
    "yolo26": (yolo26, finished("detect")),
    "rt-detr": (rt_detr, {"task": "detect", "description": "Ultralytics rtdetr-l model"}),
    "paddle": (paddle, {}),
}


@pytest.fixture
def outcome_of(reader_of):
    def compare(reference, candidate, metadata=None, spec=None):
        return reader_of(reference, spec, IMAGE, metadata).compare(IMAGE, reference, candidate)

    return compare


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_a_lost_box_is_caught_where_it_lay(outcome_of, name, asked):
    write, metadata = FORMATS[name]
    report = outcome_of(write([DOG, COW]), write([DOG]), metadata, name if asked else None).report
    assert (report.format, report.matched) == (name, 1)
    assert [(change.kind, change.reference.label) for change in report.changes] == [("dropped", 2)]
    for found in report.reference:
        np.testing.assert_allclose(found.box, CORNERS[found.label], atol=1e-3)
    assert sorted(found.score for found in report.reference) == pytest.approx([0.8, 0.9])


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize("name", ["yolo26", "rt-detr", "paddle"])
def test_another_order_is_no_change(outcome_of, name, stated):
    write, metadata = FORMATS[name]
    outcome = outcome_of(write([DOG, COW]), write([COW, DOG]), metadata if stated else None)
    assert (outcome.changed, outcome.report.reordered) == (False, True)
    assert all(np.array_equal(*pair) for pair in outcome.aligned.values())


def test_yolov8_keeps_a_box_that_overlaps_another_by_less_than_0_7(outcome_of):
    beside = (44, 28, 32, 24, 0.6, 1)
    assert outcome_of(yolov8([DOG, beside]), yolov8([DOG])).report.dropped == 1


def test_paddle_is_read_rightly_after_an_empty_first_sample(reader_of):
    reader = reader_of(paddle([]), inputs=IMAGE)
    (change,) = reader.compare(IMAGE, paddle([DOG, COW], 1), paddle([DOG], 1)).report.changes
    assert (change.kind, change.reference.box, change.reference.image) == ("dropped", CORNERS[2], 1)


def test_unnamed_rows_are_not_locked_by_an_empty_first_sample(reader_of):
    def rows(objects):
        return {"dets": paddle(objects)["multiclass_nms3_0.tmp_0"]}

    (change,) = reader_of(rows([]), inputs=IMAGE).compare(IMAGE, rows([DOG, COW]), rows([DOG])).report.changes
    assert (change.kind, change.reference.box) == ("dropped", CORNERS[2])


def test_class_names_come_from_the_metadata_and_stay_text(outcome_of):
    metadata = {"names": NAMES.replace("cow", "c\\x1bow"), "task": "detect"}
    (change,) = outcome_of(yolov8([DOG, COW]), yolov8([DOG]), metadata).report.changes
    assert change.description.startswith("c ow (class 2) at (80, 40, 104, 80)")


def test_rival_readings_are_all_checked_and_the_flags_named(outcome_of):
    def head(score):
        boxes, scores = dense([DOG, (*COW[:4], score, 2)])
        # The dog's first column may be its objectness or another class's score. The cow's is too low for a box.
        return {"output": batch(boxes, np.where(scores[:, 1] > 0.5, 0.9, 0.002), scores)}

    report = outcome_of(head(0.8), head(0.1)).report
    assert report.dropped == 1
    assert "3 readings fit" in report.assumed and "--detections yolov8 (shown) or yolov5 or yolox" in report.assumed


def test_a_decoded_yolox_is_not_taken_for_yolov5_in_silence(outcome_of):
    def head(score):
        boxes, scores = dense([DOG, (*COW[:4], score, 2)])
        objectness = scores.max(axis=1, keepdims=True)
        return {"output": batch(boxes, objectness, scores / objectness)}

    report = outcome_of(head(0.301), head(0.299)).report
    assert report.dropped == 1
    assert "--detections yolox (shown) or yolov5" in report.assumed


@pytest.mark.parametrize("metadata", [finished("pose"), None])
def test_a_keypoint_moves_with_its_box(outcome_of, metadata):
    reference, candidate = (yolo26([DOG], [30, 20, 0.9, x, 30, 0.8]) for x in (40, 45))
    (change,) = outcome_of(reference, candidate, metadata).report.changes
    assert change.kind == "moved" and "keypoint 1 moved 5 px" in change.description


@pytest.mark.parametrize("metadata", [finished("segment"), None])
@pytest.mark.parametrize(("columns", "changed"), [(slice(5, 9), True), (slice(20, 24), False)])
def test_a_mask_counts_inside_its_box(outcome_of, metadata, columns, changed):
    planes = np.ones((1, 4, HEIGHT // 4, WIDTH // 4), f32)
    reference, holed = yolo26([DOG], [2, -1, 0.5, 0.5]) | {"output1": planes}, planes.copy()
    holed[..., columns] = -1
    changes = outcome_of(reference, reference | {"output1": holed}, metadata).report.changes
    assert ["its masks have IoU 0.500" in change.description for change in changes] == [True] * changed


@pytest.mark.parametrize(("turn", "changed"), [(0.3, True), (np.pi, False)])
def test_a_rotated_box_may_turn_by_a_half_circle_only(outcome_of, turn, changed):
    reference, candidate = ({"output0": batch(best_rows([DOG]), np.full(100, angle))} for angle in (-0.5, turn - 0.5))
    changes = outcome_of(reference, candidate, finished("obb")).report.changes
    assert ["angle -28.6° to -11.5°" in change.description for change in changes] == [True] * changed


def test_rotated_rows_need_no_metadata_though_an_angle_strays(outcome_of):
    def rows(objects):
        return {"output0": batch(best_rows(objects), [0.4] * 99 + [-9.0])}

    report = outcome_of(rows([DOG, COW]), rows([DOG])).report
    assert (report.dropped, report.assumed.partition(";")[0][-5:]) == (1, "angle")
