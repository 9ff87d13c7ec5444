import base64
import io

import numpy as np
import pytest
from PIL import Image

from graphs import parse
from onnxval.errors import InputError
from onnxval.load import images
from onnxval.load.images import apply_recipe, picture, read_image
from onnxval.load.model import load_model
from onnxval.load.recipe import Recipe
from onnxval.load.samples import open_samples

RGB = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.fixture
def fed(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "photo.PNG")
    (tmp_path / "Thumbs.db").write_text("stray")
    (tmp_path / "._photo.PNG").write_text("stray")

    def feed(inputs, **options):
        model = load_model(parse(f"({inputs}) => (float[] y) {{ y = Identity(x) }}"))
        (sample,) = open_samples(model, tmp_path, **options)
        return sample

    return feed


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.fromarray(GREY), "grey.BMP", np.dstack([GREY] * 3)),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "deep.png", np.dstack([GREY] * 3)),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "deep.tiff", np.dstack([GREY] * 3)),
        (Image.fromarray(np.dstack([RGB, GREY])), "alpha.png", RGB),
        (Image.fromarray(RGB // 128 * 255).quantize(8), "palette.png", RGB // 128 * 255),
    ],
)
def test_modes_become_rgb(tmp_path, image, name, expected):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), expected, strict=True)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (RGB, RGB),
        (np.dstack([RGB, GREY]), RGB),
        (GREY, np.dstack([GREY] * 3)),
        (GREY.astype(np.uint16) * 257, np.dstack([GREY] * 3)),
    ],
    ids=["rgb", "rgba", "grey", "16-bit"],
)
def test_exif_rotation_is_applied(tmp_path, name, pixels, expected):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / name), expected)


def test_bad_images_are_named(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(tmp_path / "a.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:900])
    with pytest.raises(InputError, match=r"cut\.jpg: it is truncated"):
        read_image(tmp_path / "cut.jpg")
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="over the limit"):
        read_image(tmp_path / "a.jpg")


def test_letterbox_order_and_normalisation():
    recipe = Recipe("letterbox", "bgr", 0.5, (1, 2, 3), (2, 4, 8), pad=10)
    padded = np.pad(RGB[..., ::-1], ((16, 16), (0, 0), (0, 0)), constant_values=10)
    expected = ((padded * 0.5 - [1, 2, 3]) / [2, 4, 8]).transpose(2, 0, 1).astype(np.float32)
    np.testing.assert_array_equal(apply_recipe(RGB, recipe, 64, 64), expected, strict=True)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("float[N,3,H,W]", RGB.transpose(2, 0, 1)[None].astype(np.float32)),
        ("float[N,C,H,W]", RGB.transpose(2, 0, 1)[None].astype(np.float32)),
        ("float16[3,H,W]", RGB.transpose(2, 0, 1).astype(np.float16)),
        ("uint8[2,32,64,3]", np.stack([RGB, RGB])),
        ("uint8[H,W,3]", RGB),
        ("uint8[1,1,H,W]", np.rint(RGB @ np.float32([0.299, 0.587, 0.114])).astype(np.uint8)[None, None]),
    ],
)
def test_layouts(fed, declared, expected):
    np.testing.assert_array_equal(fed(f"{declared} x", preprocess="scale=1").arrays["x"], expected, strict=True)


def test_default_recipe_is_stated_and_suits_the_type(fed):
    sample = fed("float[1,32,64,3] x")
    np.testing.assert_allclose(sample.arrays["x"][0], RGB / 255, rtol=2e-7)
    assert "stretch,rgb,scale=1/255" in sample.notes[0]
    np.testing.assert_array_equal(fed("uint8[1,32,64,3] x").arrays["x"][0], RGB)


def test_open_sizes(fed):
    assert fed("float[N,3,H,W] x", preprocess="size=20x30").arrays["x"].shape == (1, 3, 20, 30)
    assert fed("float[N,3,H,W] x", input_shapes="x:2x3x8x9").arrays["x"].shape == (2, 3, 8, 9)
    assert fed("float[N,3,64,W] x").arrays["x"].shape == (1, 3, 64, 128)


def test_masks_and_sizes_are_filled(fed):
    arrays = fed("int64[B,?,?] pixel_mask, float[B,3,H,W] x, int64[B,2] orig_target_sizes").arrays
    assert arrays["pixel_mask"].shape == (1, 32, 64) and arrays["pixel_mask"].all()
    assert arrays["orig_target_sizes"].tolist() == [[64, 32]]


@pytest.mark.parametrize(
    ("inputs", "recipe", "message"),
    [
        ("float[1,10] x", None, "looks like an image"),
        ("float[1,3,8,8] x, float[4] prompt", None, "also takes 'prompt'"),
        ("uint8[1,3,8,8] x", "mean=0.5", "whole pixels"),
        ("float[1,3,8,8] x", "size=9", "does not fit"),
        ("float[1,3,H,W] x", "size=100000", "over the limit"),
    ],
)
def test_misfits(fed, inputs, recipe, message):
    with pytest.raises(InputError, match=message):
        fed(inputs, preprocess=recipe)


@pytest.mark.parametrize(
    ("recipe", "known"),
    [(Recipe(), False), (Recipe(scale=1), False), (Recipe(channels="bgr", mean=(0.4, 0.5, 0.6), std=(0.2,) * 3), True)],
)
def test_picture_undoes_the_recipe(recipe, known):
    arrays = {"ids": np.arange(4), "x": apply_recipe(RGB, recipe, 32, 64)[None]}
    png = base64.b64decode(picture(arrays, recipe if known else None))
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), RGB)
    assert picture({"tokens": np.zeros((1, 16, 384)), "many": [RGB]}) is None


@pytest.mark.parametrize(("stated", "size"), [("64", (64, 192)), ("0", (96, 160)), ("[8, 16]", (96, 160))])
def test_an_open_size_is_a_multiple_of_the_stated_stride(tmp_path, stated, size):
    Image.new("RGB", (170, 90)).save(tmp_path / "photo.png")
    model = parse("(float[1,3,h,w] x) => (float[] y) { y = Identity(x) }")
    model.metadata_props.add(key="stride", value=stated)
    (sample,) = open_samples(load_model(model), tmp_path)
    assert sample.arrays["x"].shape[2:] == size
