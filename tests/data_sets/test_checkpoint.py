"""A run that was stopped goes on from its checkpoint, and gives the report of a plain run."""

import itertools

import numpy as np
import onnx
import pytest
from grid_detector import compare, detector, sample, save_images, scenes, sides

import onnxval
from scripted import Scripted, as_tf32, gain

SCENES = scenes(close=(1, 3, 7))


def stop_after(count):
    def progress(activity, done, total):
        if activity == "running samples" and done == count:
            raise KeyboardInterrupt

    return progress


def stopped(inputs, folder, count=6, **options):
    with pytest.raises(KeyboardInterrupt):
        compare(inputs, checkpoint=folder, progress=stop_after(count), **options)


@pytest.fixture
def images(tmp_path):
    return save_images(tmp_path / "in", SCENES)


@pytest.mark.parametrize("inspect", [0, 2, "all"])
def test_a_resumed_run_gives_the_report_of_a_plain_one(images, tmp_path, inspect):
    options = {"inspect": inspect, "max_map_drop": 0.5, "picture": True}
    stopped(images, tmp_path / "state", **options)
    plain = compare(images, **options).to_json()
    assert [compare(images, checkpoint=tmp_path / "state", **options).to_json() for _ in range(2)] == [plain] * 2


def test_saved_samples_are_not_run_again(images, tmp_path):
    runs = itertools.count()
    script = {"refuses": lambda action, *_: action == "run" and next(runs) < 0}
    stopped(images, tmp_path / "state", inspect=0)
    compare(images, script, checkpoint=tmp_path / "state", inspect=0)
    # The first sample, the four that were left, and the one that is shown.
    assert next(runs) in (5, 6)


def test_a_stream_resumes_and_is_compared_as_it_comes(tmp_path):
    stopped(map(sample, SCENES), tmp_path)
    assert compare(map(sample, SCENES), checkpoint=tmp_path).to_json() == compare(map(sample, SCENES)).to_json()
    with pytest.raises(onnxval.InputError, match=r"differs in the inputs \(sample 1\)"):
        compare(map(sample, scenes(close=())), checkpoint=tmp_path)
    with pytest.raises(onnxval.InputError, match="there are fewer"):
        compare(map(sample, SCENES[:4]), checkpoint=tmp_path)


def test_a_fault_that_does_not_show_again_is_not_forgotten(images, tmp_path):
    def in_third_image(scores, call):
        return scores * 1.001 if round(float(scores[0]) * 255) == 202 else scores

    stopped(images, tmp_path / "state", script={"changes": {"all_scores": in_third_image}}, inspect="all")
    (found,) = compare(images, {"changes": {}}, checkpoint=tmp_path / "state", inspect="all").comparisons
    assert (found.verdict, found.first_divergent.node, found.first_divergent.sample) == ("fault", "score", "2.png")
    assert "did not show" in found.notes[0]


def test_a_sample_on_which_a_provider_failed_is_tried_again(images, tmp_path):
    runs = itertools.count()
    script = {"tf32": {"all_scores": as_tf32}, "refuses": lambda action, *_: action == "run" and next(runs) == 5}
    assert compare(images, script, checkpoint=tmp_path / "state").comparisons[0].failure
    assert compare(images, checkpoint=tmp_path / "state").to_json() == compare(images).to_json()


@pytest.mark.parametrize(
    "change", ["the model", "the inputs", "the providers", "--preprocess", "--inspect", "--box-iou", "--atol"]
)
def test_another_run_is_refused(images, tmp_path, change):
    stopped(images, tmp_path / "state")
    model, providers = detector(), sides()
    options = {"--preprocess": {"preprocess": "bgr"}, "--inspect": {"inspect": 2}, "--box-iou": {"box_iou": 0.9}}
    if change == "the model":
        model.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(np.float32(0.4), "threshold"))
    elif change == "the inputs":
        (images / "9.png").write_bytes((images / "8.png").read_bytes())
    elif change == "the providers":
        providers[1] = Scripted("other", changes={"all_scores": gain(2)})
    given = {"inspect": 1} | (options | {"--atol": {"atol": 1}}).get(change, {})
    with pytest.raises(onnxval.InputError, match=f"differs in {change}: delete it"):
        onnxval.compare(model, providers, images, checkpoint=tmp_path / "state", **given)


def test_a_damaged_checkpoint_is_named(images, tmp_path):
    (tmp_path / "onnxval-checkpoint.sqlite").write_text("not a database, whatever its name")
    with pytest.raises(onnxval.InputError, match="cannot use the checkpoint"):
        compare(images, checkpoint=tmp_path)
