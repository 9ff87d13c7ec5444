import cv2
import numpy as np
import pytest
import torch
from expansions import expand, launch, noise

from onnxval_ops.preprocess import preprocess

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@pytest.mark.parametrize(("resize", "channels"), [("stretch", "rgb"), ("letterbox", "bgr")])
@pytest.mark.parametrize(
    ("source", "size"),
    [
        ((37, 50), (24, 24)),
        ((9, 5), (32, 21)),
        ((1, 100), (8, 8)),
        ((5, 8), (4, 4)),  # a content height of 2.5 rounds to even
        pytest.param((1080, 1920), (641, 640), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_has_the_bits_of_the_expansion(device, source, size, resize, channels):
    inputs = {"images": noise(2, *source, 3)}
    attributes = {"size": size, "resize": resize, "channels": channels, "pad": (1, 114, 250), **IMAGENET}
    (expected,) = expand("Preprocess", inputs, **attributes)
    np.testing.assert_array_equal(launch(preprocess, inputs, device, **attributes)[0], expected, strict=True)


@pytest.mark.cuda
def test_has_the_bits_of_the_expansion_on_cuda(device):
    inputs = {"images": noise(2, 1080, 1920, 3)}
    attributes = {"size": (641, 640), "resize": "letterbox", "channels": "bgr", **IMAGENET}
    (expected,) = expand("Preprocess", inputs, "CUDAExecutionProvider", **attributes)
    np.testing.assert_array_equal(launch(preprocess, inputs, device, **attributes)[0], expected)


def test_a_numpy_scalar_counts_as_one_number(device):
    inputs = {"images": noise(1, 5, 7, 3)}
    given, plain = (launch(preprocess, inputs, device, size=(4, 4), mean=mean)[0] for mean in (np.float32(0.5), 0.5))
    np.testing.assert_array_equal(given, plain)


def test_every_solid_colour_is_exact(device):
    colours = np.arange(256, dtype=np.uint8)[:, None] + np.uint8([0, 85, 170])
    images = np.tile(colours[:, None, None], (1, 7, 5, 1))
    (actual,) = launch(preprocess, {"images": images}, device, size=(11, 3), **IMAGENET)
    expected = (colours.astype(np.float32) / 255 - np.float32(IMAGENET["mean"])) / np.float32(IMAGENET["std"])
    np.testing.assert_array_equal(actual, np.broadcast_to(expected[..., None, None], actual.shape))


def test_letterbox_is_within_opencvs_fixed_point(device):
    image = noise(37, 50, 3)
    content = cv2.resize(image[..., ::-1], (31, 23))
    expected = cv2.copyMakeBorder(content, 4, 5, 0, 0, cv2.BORDER_CONSTANT, value=(1, 2, 3))
    attributes = {"size": (32, 31), "resize": "letterbox", "channels": "bgr", "divisor": 1, "pad": (1, 2, 3)}
    (actual,) = launch(preprocess, {"images": image}, device, **attributes)
    np.testing.assert_allclose(actual, expected.transpose(2, 0, 1), rtol=0, atol=1)


def test_strided_images_out_and_no_images(device):
    crop = torch.from_numpy(noise(2, 3, 12, 14)).to(device).permute(0, 2, 3, 1)[:, 2:9, ::2]
    out = torch.empty(2, 3, 5, 6, device=device)
    assert preprocess(crop, size=(5, 6), out=out) is out
    assert torch.equal(out, preprocess(crop.contiguous(), size=(5, 6)))
    assert preprocess(crop[:0], size=(5, 6)).shape == (0, 3, 5, 6)


@pytest.mark.gpu
def test_allocates_nothing_when_given_out(device):
    images, out = torch.from_numpy(noise(2, 90, 70, 3)).to(device), torch.empty(2, 3, 64, 64, device=device)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    preprocess(images[:, 5:], size=(64, 64), resize="letterbox", out=out, **IMAGENET)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.parametrize(
    ("change", "attributes", "error", "message"),
    [
        ({"images": noise(4, 4, 3, dtype=np.float32)}, {}, TypeError, "must be torch.uint8"),
        ({"images": noise(3, 4, 4)}, {}, ValueError, r"\[H, W, 3\]"),
        ({"images": noise(0, 4, 3)}, {}, ValueError, "images' size"),
        ({"out": np.empty((3, 2, 3), np.float32)}, {}, ValueError, "out must have shape"),
        ({}, {"resize": "crop"}, ValueError, "resize must be one of"),
        ({}, {"mean": (1, 2)}, ValueError, "one number or three"),
        ({}, {"std": (1, 0, 1)}, ValueError, "must not be 0"),
    ],
)
def test_rejects(device, change, attributes, error, message):
    with pytest.raises(error, match=message):
        launch(preprocess, {"images": noise(4, 4, 3)} | change, device, size=(2, 2), **attributes)


@pytest.mark.gpu
def test_past_two_to_the_31_elements(device):
    images = torch.zeros(3, 2**14, 2**14, 3, dtype=torch.uint8, device=device)
    images[-1, -1, -1] = torch.tensor([1, 2, 3], device=device)
    assert preprocess(images, size=images.shape[1:3], divisor=1)[-1, :, -1, -1].tolist() == [1, 2, 3]
