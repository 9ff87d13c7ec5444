"""An output beside the boxes must not be given a role under which its change, or the boxes', goes unseen."""

import numpy as np
import pytest

from graphs import parse
from onnxval.comparison.gate import Gate
from onnxval.detections import choose_reader
from onnxval.load.model import load_model

f32 = np.float32
BOXES, SCORES = f32([[0, 0, 10, 10], [20, 20, 40, 50]]), f32([0.9, 0.6])
LIST = {"boxes": BOXES, "scores": SCORES}
SECOND_MOVED = {"boxes": BOXES + f32([[0], [100]])}
HEAT = np.full((2, 17, 14, 14), 0.1, f32)

CHANGES = {
    "a second score": ({"boxes": np.c_[BOXES, SCORES], "mask_scores": SCORES}, {"mask_scores": SCORES / 2}),
    "a fraction named valid": (LIST | {"valid_det_prob": f32([0.8])}, SECOND_MOVED),
    "a name that starts like count": (LIST | {"country": np.array([1])}, SECOND_MOVED),
    "a count of something else": (LIST | {"num_people": np.array([7])}, {"num_people": np.array([9])}),
    "boxes beside such a count": (LIST | {"num_people": np.array([0])}, SECOND_MOVED),
    "a count that stops being one": (LIST | {"num_dets": f32([2])}, {"num_dets": f32([1.5])}),
    "an index of something else": (
        LIST | {"labels": np.array([1, 2]), "colour_idx": np.array([1, 2])},
        {"colour_idx": np.array([3, 2])},
    ),
    "image numbers in a batch": (
        {"boxes": np.stack([BOXES] * 2), "scores": np.stack([SCORES] * 2), "image_ids": np.array([[0, 0], [1, 1]])},
        {"image_ids": np.array([[5, 5], [1, 1]])},
    ),
    "heat maps": (LIST | {"keypoints": HEAT}, {"keypoints": HEAT * 3}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(reader_of, name):
    reference, changed = CHANGES[name]
    gate = Gate(reader_of(reference))
    assert gate.compare({}, reference, reference).outcome.report.matched
    assert gate.compare({}, reference, reference | changed).changed


def test_named_scores_replace_a_fifth_column_which_still_faces_the_gate(reader_of):
    reference = {"boxes": np.c_[BOXES, f32([1.5, -3])], "scores": SCORES}
    gate = Gate(reader_of(reference, "boxes:boxes,scores"))
    results = gate.compare({}, reference, reference | {"boxes": np.c_[BOXES, f32([0, -3])]})
    assert [found.score for found in results.outcome.report.reference] == SCORES.tolist()
    assert list(results.failing) == ["boxes (other columns)"]


def test_the_graph_vouches_for_a_count_and_for_row_numbers():
    text = """(float[4,4] b, float[4] s, float[4,3] c) => (boxes, scores, num_faces, face_idx, colour_idx) {
        scores, best = TopK(s, k)
        boxes = Gather(b, best)
        face_idx = Identity(best)
        num_faces = Shape(best)
        colours = ArgMax <axis = 1, keepdims = 0> (c)
        colour_idx = Gather(colours, best)
    }"""
    outputs = LIST | {"num_faces": np.array([2]), "face_idx": np.array([3, 1]), "colour_idx": np.array([0, 2])}
    roles = choose_reader(load_model(parse(text, k=[2])), {}, outputs).format.roles
    assert roles == {"scores": "scores", "count": "num_faces", "anchors": "face_idx", "labels": "colour_idx"}


@pytest.mark.parametrize(
    "name", ["num_dets", "num_detections:0", "numDetections", "valid_outputs", "bbox_num", "graph2_num_predictions"]
)
def test_exporters_names_for_the_count(reader_of, name):
    assert reader_of(LIST | {name: f32([2])}).format.roles["count"] == name
