import pytest

from onnxval.errors import InputError
from onnxval.load.named_options import parse_ranges, parse_shapes
from onnxval.load.recipe import Recipe, parse_recipe
from onnxval.load.tolerances import parse_tolerances


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["images:[1,3,640,640]"], {"images": (1, 3, 640, 640)}),
        ("images:1x3x640x640", {"images": (1, 3, 640, 640)}),
        ("images:1,3,640,640", {"images": (1, 3, 640, 640)}),
        ("1x3x8x8", {"": (1, 3, 8, 8)}),
        (["input:0:[1, 3]", "onnx::Conv_0:2x4"], {"input:0": (1, 3), "onnx::Conv_0": (2, 4)}),
        ("a:[1,3] b:0:[2]", {"a": (1, 3), "b:0": (2,)}),
        ("a:1x3,b:2", {"a": (1, 3), "b": (2,)}),
        ("'input:0':1x3", {"input:0": (1, 3)}),
        ("my input:[2]", {"my input": (2,)}),
        ("scalar:[]", {"scalar": ()}),
        ({"a": [1, 3], "b": "2x2"}, {"a": (1, 3), "b": (2, 2)}),
    ],
)
def test_shapes(given, expected):
    assert parse_shapes(given) == expected


@pytest.mark.parametrize("given", ["x:[1,-1]", "x:[1,a]", "x:", "images", "x:[1.5]", {"x": 3}, ["x:[1]", "x:[2]"]])
def test_bad_shapes(given):
    with pytest.raises(InputError, match="--input-shapes"):
        parse_shapes(given)


def test_ranges():
    assert parse_ranges(["[-1,1]", "ids:0:[0, 1e3]"]) == {"": (-1, 1), "ids:0": (0, 1000)}
    assert parse_ranges("x:[0,255] [0,1]") == {"x": (0, 255), "": (0, 1)}
    assert parse_ranges((0, 255)) == {"": (0, 255)}


@pytest.mark.parametrize("given", ["[1,0]", "[1]", "[0,inf]", "[nan,1]"])
def test_bad_ranges(given):
    with pytest.raises(InputError, match="--val-range"):
        parse_ranges(given)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, {}),
        (0, {"": 0}),
        (1e-3, {"": 1e-3}),
        ({"boxes": 1}, {"boxes": 1}),
        (["1e-3", "boxes:0.5", "out:0:1e-2"], {"": 1e-3, "boxes": 0.5, "out:0": 1e-2}),
        ("a:1e-3 b:2", {"a": 1e-3, "b": 2}),
        ("1e-3 b:2", {"": 1e-3, "b": 2}),
        ("b:2 1e-3", {"": 1e-3, "b": 2}),
    ],
)
def test_tolerances(given, expected):
    assert parse_tolerances(given) == expected


@pytest.mark.parametrize("given", [-1, "nan", ["boxes"], ["0,001"], ["boxes:0,5"]])
def test_bad_tolerances(given):
    with pytest.raises(InputError, match="cannot use"):
        parse_tolerances(given)


@pytest.mark.parametrize(
    "text",
    [
        "letterbox,bgr,scale=1,mean=104,117,123,std=2,pad=0,size=48x64",
        "resize=Letterbox; channels=BGR; scale = 1; mean=[104, 117, 123]; std=2; pad=0; size=48,64;",
        "letterbox bgr scale=255/255 mean=104/117/123 std=2,2,2 pad=0 size=48x64",
    ],
)
def test_recipe(text):
    recipe = parse_recipe(text)
    assert recipe == Recipe("letterbox", "bgr", 1, (104, 117, 123), (2, 2, 2), 0, (48, 64))
    assert parse_recipe(str(recipe)) == recipe


@pytest.mark.parametrize(
    "text", ["crop", "scale=255", "scale=1/0", "std=0", "mean=1,2", "pad=300", "rgb,bgr", "size=0"]
)
def test_bad_recipe(text):
    with pytest.raises(InputError, match="--preprocess"):
        parse_recipe(text)
