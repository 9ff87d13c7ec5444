import functools

import cv2
import numpy as np
import pytest
from pipelines import LETTERBOX, MEAN, NORMALISED, SIZE, STD, letterbox, with_aligned_corners, with_pillow

from onnxval.load.recipe import parse_recipe
from onnxval.preprocess.diagnosis import diagnose
from onnxval.preprocess.geometry import Geometry
from onnxval.preprocess.pictures import picture, probe_sizes

PROBES = [picture(size).pixels for size in probe_sizes(SIZE)]


def diagnosed(pipeline, recipe=LETTERBOX, images=PROBES):
    recipe = parse_recipe(recipe)
    pairs = [(image, np.float32(pipeline(image)).transpose(1, 2, 0)) for image in images]
    return diagnose(pairs, recipe, Geometry(recipe.resize))


def names(diagnosis):
    return [mistake.name for mistake in diagnosis.mistakes]


@pytest.mark.parametrize(
    ("mistakes", "expected"),
    [
        ({"swapped": True}, ["channels-swapped"]),
        ({"bgr_data": True}, ["bgr-mean-std"]),
        ({"raw_padding": True}, ["raw-padding"]),
        ({"half_pixel": True}, ["half-pixel-shift"]),
        ({"split": lambda spare: (spare + 1) // 2}, ["half-pixel-shift"]),
        ({"resize": with_pillow}, ["antialias"]),
        ({"resize": with_aligned_corners}, ["align-corners"]),
        ({"divisor": 1}, ["missing-255"]),
        (
            {"bgr_data": True, "raw_padding": True, "half_pixel": True},
            ["bgr-mean-std", "raw-padding", "half-pixel-shift"],
        ),
        ({"swapped": True, "divisor": 1, "resize": with_pillow}, ["channels-swapped", "missing-255", "antialias"]),
        ({"divisor": 255**2}, ["extra-255"]),
        ({"mean": 0, "std": 1}, ["not-normalised"]),
        ({"pad": 0}, ["pad-level"]),
        ({"split": lambda spare: 0}, ["not-centred"]),
        ({"whole": int}, ["content-size"]),
        ({"resize": functools.partial(cv2.resize, interpolation=cv2.INTER_CUBIC)}, ["interpolation"]),
    ],
    ids=lambda value: "+".join(value),
)
def test_mistakes_are_named_alone_and_together(mistakes, expected):
    diagnosis = diagnosed(functools.partial(letterbox, **mistakes))
    assert (names(diagnosis), diagnosis.confirmed, diagnosis.alternatives) == (expected, True, [])


def test_a_forgotten_conversion_swaps_the_channels_and_crosses_the_statistics():
    diagnosis = diagnosed(lambda image: letterbox(image[..., ::-1].copy()))
    assert names(diagnosis) == ["channels-swapped", "bgr-mean-std"]
    assert diagnosis.mistakes[1].description == "BGR data is normalised with RGB mean and std"


def test_rgb_statistics_in_a_bgr_recipe():
    recipe = "letterbox,bgr,mean=0.406,0.456,0.485,std=0.225,0.224,0.229"
    assert names(diagnosed(lambda image: letterbox(image[..., ::-1].copy()), recipe)) == ["bgr-mean-std"]


def test_a_half_pixel_shift_by_warp_affine():
    def warped(image):
        ratio = min(SIZE[0] / image.shape[0], SIZE[1] / image.shape[1])
        rows, columns = (round(side * ratio) for side in image.shape[:2])
        shift = np.float32([[1, 0, (SIZE[1] - columns) / 2], [0, 1, (SIZE[0] - rows) / 2]])
        canvas = cv2.warpAffine(cv2.resize(image, (columns, rows)), shift, SIZE[::-1], borderValue=(114,) * 3)
        return ((canvas / 255 - MEAN) / STD).transpose(2, 0, 1)

    assert names(diagnosed(warped)) == ["half-pixel-shift"]


def test_a_wrong_edge_is_not_taken_for_a_shift():
    def darkened(image, size):
        return cv2.copyMakeBorder(cv2.resize(image, size)[1:-1], 1, 1, 0, 0, cv2.BORDER_CONSTANT)

    assert names(diagnosed(functools.partial(letterbox, resize=darkened), images=PROBES[2:])) == ["edge"]


def test_a_letterbox_for_a_stretch():
    assert names(diagnosed(letterbox, f"stretch,{NORMALISED}")) == ["resize-mode"]


def test_other_statistics_are_fitted():
    (mistake,) = diagnosed(functools.partial(letterbox, mean=0.5, std=0.25)).mistakes
    mean, std = (np.float32(word.partition("=")[2].split(",")) for word in mistake.description.split() if "=" in word)
    assert mistake.name == "other-mean-std"
    np.testing.assert_allclose([mean, std], [[0.5] * 3, [0.25] * 3], atol=0.002)


def test_an_unknown_mistake_gets_no_name():
    diagnosis = diagnosed(lambda image: letterbox(cv2.medianBlur(image, 7)[::-1].copy()))
    assert not diagnosis.confirmed and not diagnosis.mistakes


def test_a_known_mistake_beside_an_unknown_one_is_only_suspected():
    def marked(image):
        values = letterbox(image, swapped=True)
        values[:, 20:24, 30:34] = 0
        return values

    diagnosis = diagnosed(marked)
    assert (names(diagnosis), diagnosis.confirmed) == (["channels-swapped"], False)


def test_mistakes_that_the_images_cannot_tell_apart_are_all_given():
    # When halving, leaving out the half-pixel offset reads the very pixels that INTER_NEAREST does.
    nearest = functools.partial(cv2.resize, interpolation=cv2.INTER_NEAREST)
    diagnosis = diagnosed(functools.partial(letterbox, resize=nearest), images=[picture((96, 128)).pixels])
    assert [names(diagnosis), *diagnosis.alternatives] == [["asymmetric"], ["interpolation"]]
