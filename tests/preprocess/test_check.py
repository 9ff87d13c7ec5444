import functools
import json

import cv2
import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from pipelines import LETTERBOX, NORMALISED, SIZE, letterbox, with_pillow

from graphs import parse
from onnxval.cli import main
from onnxval.errors import InputError
from onnxval.preprocess import check_preprocessing
from onnxval.views.preprocess import render_preprocess
from onnxval_models.detector import build_detector, draw_scene
from onnxval_models.preprocessing import build_preprocessing


def names(report):
    return [mistake.name for mistake in report.diagnosis.mistakes]


def saved(folder, *images):
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{index}.png")
    return folder


def test_a_correct_opencv_pipeline_passes_against_every_implementation_with_its_filter():
    report = check_preprocessing(letterbox, LETTERBOX)
    rows = {row.implementation: row for row in report.agreements}
    assert (report.verdict, report.exit_code, report.untested, names(report)) == ("match", 0, [], [])
    for name in ("recipe", "OpenCV", "torch", "ONNX subgraph", "Triton kernel"):
        assert rows[name].content.values and rows[name].content.worst < 1 and rows[name].padding.worst < 1e-3
    assert rows["Pillow"].content.worst > 2 and rows["Pillow"].note == "always antialiases"


def test_the_command_names_the_three_mistakes_of_a_production_pipeline(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import pipelines\n"
        "def prepare(image): return pipelines.letterbox(image, bgr_data=True, raw_padding=True, half_pixel=True)"
    )
    arguments = ["preprocess", f"{file}:prepare", "--recipe", LETTERBOX, "--json", str(tmp_path / "report.json")]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1
    for words in ("MISMATCH", "BGR data is normalised with RGB mean and std", "raw 114", "half-pixel shift", "checked"):
        assert words in result.output
    report = json.loads((tmp_path / "report.json").read_text())
    found = [mistake["name"] for mistake in report["diagnosis"]["mistakes"]]
    assert (report["verdict"], found) == ("mismatch", ["bgr-mean-std", "raw-padding", "half-pixel-shift"])


def test_content_and_padding_are_measured_apart():
    recipe = check_preprocessing(functools.partial(letterbox, pad=111), LETTERBOX).agreements[0]
    assert recipe.content.worst < 1
    assert (recipe.padding.worst, recipe.padding.mean) == pytest.approx((3, 3), abs=1e-3)


def test_a_recipe_that_antialiases():
    assert not check_preprocessing(
        functools.partial(letterbox, resize=with_pillow), LETTERBOX, antialias=True
    ).mismatched
    assert names(check_preprocessing(letterbox, LETTERBOX, antialias=True)) == ["antialias"]


@pytest.mark.parametrize(
    ("takes", "pipeline"),
    [
        ("bgr", lambda image: (torch.from_numpy(letterbox(cv2.cvtColor(image, cv2.COLOR_BGR2RGB)))[None], 0.5)),
        ("pil", lambda image: {"pixel_values": [letterbox(np.asarray(image))]}),
        ("path", lambda path: letterbox(cv2.imread(path, cv2.IMREAD_COLOR_RGB)).transpose(1, 2, 0).astype(np.float16)),
    ],
)
def test_ways_to_take_an_image_and_return_a_tensor(takes, pipeline):
    report = check_preprocessing(pipeline, f"letterbox,{NORMALISED}", takes=takes)
    assert report.verdict == "match" and "size was taken from the output" in report.notes[0]


def test_an_onnx_subgraph(tmp_path):
    example = build_preprocessing(np.zeros((1, 50, 90, 3), np.uint8), SIZE, letterbox=True)
    onnx.save(example.model, tmp_path / "graph.onnx")
    assert check_preprocessing(tmp_path / "graph.onnx", LETTERBOX).verdict == "match"
    assert "channels-swapped" in names(check_preprocessing(tmp_path / "graph.onnx", LETTERBOX, takes="bgr"))
    with pytest.raises(InputError, match=r"takes \[1,50,90,3\], but .* is 8×8"):
        check_preprocessing(tmp_path / "graph.onnx", LETTERBOX, saved(tmp_path, np.zeros((8, 8, 3), np.uint8)))


def test_a_pass_says_what_the_images_could_not_show(tmp_path):
    report = check_preprocessing(letterbox, LETTERBOX, saved(tmp_path, np.full((96, 128, 3), 90, np.uint8)))
    assert report.verdict == "match"
    assert {"channels-swapped", "half-pixel-shift", "raw-padding"} <= set(report.untested)


@pytest.mark.parametrize(
    ("pipeline", "name"),
    [(functools.partial(letterbox, size=SIZE[::-1]), "size"), (lambda image: letterbox(image) * np.nan, "non-finite")],
)
def test_an_output_that_cannot_be_compared_fails(pipeline, name):
    report = check_preprocessing(pipeline, LETTERBOX)
    assert (report.exit_code, names(report)) == (1, [name])
    assert name in render_preprocess(report)


def test_the_effect_on_detections(tmp_path):
    def shifted(image):
        return np.roll(image, 40, axis=1)

    images = saved(tmp_path, draw_scene(0).image[0])
    same, moved = (check_preprocessing(each, "stretch", images, model=build_detector()) for each in (np.copy, shifted))
    count = len(draw_scene(0).boxes)
    assert (same.verdict, same.effects[0].changed, same.effects[0].detections.matched) == ("match", False, count)
    assert moved.effects[0].changed and moved.effects[0].detections.matched < count
    assert "its results change in 1 of 1" in render_preprocess(moved)


def test_the_effect_on_a_model_without_detections(tmp_path):
    model = parse("(float[1, 3, 48, 64] x) => (float[1, 3, 48, 64] y) { y = Neg(x) }")
    images = saved(tmp_path, draw_scene(0).image[0])
    report = check_preprocessing(
        lambda image: 1.5 * letterbox(image), LETTERBOX, images, model=model, detections="none"
    )
    assert report.effects[0].outputs == {"y": pytest.approx(0.5, abs=0.01)}


@pytest.mark.parametrize(
    ("pipeline", "options", "message"),
    [
        (lambda image: image.missing, {}, r"given as --takes rgb: .*test_check.py, line \d+: AttributeError"),
        (lambda image: None, {}, "returned NoneType"),
        (lambda image: image[..., 0], {}, "returned the shape"),
        (letterbox, {"model": "model.onnx"}, "give --images"),
        (letterbox, {"detections": "detr"}, "give --model"),
        (letterbox, {"takes": "BGR"}, "choose from rgb, bgr"),
        ("missing.py:function", {}, "no such file"),
    ],
)
def test_bad_input(pipeline, options, message):
    with pytest.raises(InputError, match=message):
        check_preprocessing(pipeline, LETTERBOX, **options)
