import numpy as np
import onnx
import onnxruntime
import pytest

from onnxval_models.detector import SCORE_CUT, build_detector, draw_scene


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


@pytest.fixture(scope="module")
def session():
    return open_session(build_detector())


def test_it_is_a_valid_two_stage_model_with_named_nodes():
    model = build_detector()
    onnx.checker.check_model(model, full_check=True)
    stages = {"Conv", "InstanceNormalization", "Resize", "TopK", "NonMaxSuppression", "RoiAlign", "Greater"}
    assert stages <= {node.op_type for node in model.graph.node}
    assert len({node.name for node in model.graph.node} - {""}) == len(model.graph.node)


def test_it_finds_and_classifies_exactly_what_was_drawn(session):
    for seed in range(100):
        scene = draw_scene(seed)
        boxes, scores, labels = session.run(["boxes", "scores", "labels"], scene.inputs)
        assert len(boxes) == len(scene.boxes) >= 2, seed
        worst_edge = np.abs(scene.boxes[:, None] - boxes).max(axis=2)
        assert worst_edge.min(axis=1).max() < 4, seed
        assert labels[worst_edge.argmin(axis=1)].tolist() == scene.labels.tolist(), seed
        assert scores.min() > 0.9, seed


def test_the_decoy_is_proposed_and_then_cut():
    model = build_detector()
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("proposals", "proposal_scores"))
    scene = draw_scene(0)
    proposals, scores = open_session(model).run(["proposals", "proposal_scores"], scene.inputs)
    is_decoy = np.abs(proposals - scene.decoys).max(axis=1) < 6
    assert is_decoy.sum() == 1
    assert scores[is_decoy] < SCORE_CUT


def test_an_empty_scene_has_no_detections(session):
    noise = np.random.default_rng(0).normal(110, 3, (1, 192, 256, 3))
    boxes, scores, labels = session.run(None, {"image": noise.astype(np.uint8)})
    assert (boxes.shape, scores.shape, labels.shape) == ((0, 4), (0,), (0,))


def test_a_scene_depends_only_on_its_seed():
    assert np.array_equal(draw_scene(3).image, draw_scene(3).image)
    assert not np.array_equal(draw_scene(3).image, draw_scene(4).image)
