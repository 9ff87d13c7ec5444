import numpy as np
import pytest

from on_ort import floats, launch, on_ort, uniform
from onnxval_ops.nms import BLOCK, non_max_suppression


def agree(boxes, scores, device, limit=10**6, iou=0.5, score=None, **attributes):
    inputs = [boxes, scores, np.array([limit]), floats(iou), None if score is None else floats(score)]
    selected = launch(non_max_suppression, inputs, device, **attributes)
    np.testing.assert_array_equal(selected, on_ort("NonMaxSuppression", inputs, **attributes), strict=True)
    return selected[:, 2].tolist()


def random_boxes(images, count, field, centered=0):
    """Half of the sides are negative: corners come in any order."""
    corners, sides = uniform(0, field, images, count, 2), uniform(-10, 10, images, count, 2, seed=1)
    return np.concatenate([corners, sides + 6 if centered else corners + sides], axis=2)


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize(("limit", "iou", "score"), [(10**6, 0.3, None), (7, 0.1, 0.5), (2**62, 0, 0.9), (50, 1, 0)])
def test_same_indices_as_ort(device, centered, limit, iou, score):
    scores = np.round(uniform(-0.1, 1, 2, 3, 60, seed=2), 1)  # many ties, and zeros of both signs
    agree(random_boxes(2, 60, 15, centered), scores, device, limit, iou, score, center_point_box=centered)


def test_more_boxes_kept_than_a_block_holds(device):
    count = 3 * BLOCK + 5
    assert len(agree(random_boxes(1, count, 60), uniform(0, 1, 1, 1, count, seed=2), device, iou=0.2)) > BLOCK


def test_chain_in_which_each_box_overlaps_only_its_neighbours(device):
    boxes = floats(*([0, i, 1, i + 2] for i in range(21)))[None]
    assert agree(boxes, -np.arange(21, dtype=np.float32)[None, None], device, iou=0.2) == list(range(0, 21, 2))


def test_thresholds_are_strict(device):
    boxes, scores = floats([0, 0, 1, 2], [0, 0, 1, 1], [5, 5, 6, 6])[None], floats(0.9, 0.8, 0.3)[None, None]
    assert agree(boxes, scores, device, iou=0.5, score=0.3) == [0, 1]
    assert agree(boxes, scores, device, iou=np.nextafter(np.float32(0.5), 0), score=0.29) == [0, 2]


def test_boxes_without_area_and_scores_that_are_not_finite(device):
    boxes = floats([0, 0, 0, 2], [0, 0, 0, 2], [0, 0, 2, 2], [0, 0, 2, 2], [0, 0, np.inf, 2])[None]
    assert agree(boxes, floats(np.inf, 1, np.nan, 0.5, 0.1)[None, None], device, iou=0, score=0) == [0, 1, 3, 4]


@pytest.mark.parametrize(("count", "limit", "score"), [(0, 5, 0), (4, 0, 0), (4, -1, 0), (4, 5, 2)])
def test_nothing_selected(device, count, limit, score):
    assert agree(random_boxes(1, count, 9), uniform(0, 1, 1, 2, count), device, limit, score=score) == []


def test_iou_threshold_out_of_range(device):
    with pytest.raises(ValueError, match="iou_threshold must be from 0 to 1"):
        launch(non_max_suppression, [random_boxes(1, 2, 9), uniform(0, 1, 1, 1, 2)], device, iou_threshold=1.5)


@pytest.mark.gpu
@pytest.mark.parametrize("centered", [0, 1])
def test_large(centered):
    scores = np.round(uniform(0, 1, 2, 5, 8400, seed=2), 3)
    agree(random_boxes(2, 8400, 100, centered), scores, "cuda", iou=0.3, score=0.1, center_point_box=centered)
