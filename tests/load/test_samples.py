import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest

from graphs import normal, parse
from onnxval.errors import InputError
from onnxval.load.data_sets import write_test_data_set
from onnxval.load.model import load_model
from onnxval.load.samples import open_samples

X, IDS = normal(2, 3), np.array([4, 5])


def taking(inputs, **weights):
    return load_model(parse(f"({inputs}) => (float y) {{ y = Constant<value_float=1.0>() }}", **weights))


def only(model, inputs=None, **options):
    (sample,) = open_samples(model, inputs, **options)
    return sample


@pytest.fixture
def model():
    return taking("float[N,3] x, int64[N] ids")


def assert_is_x_and_ids(sample):
    assert list(sample.arrays) == ["x", "ids"]
    np.testing.assert_array_equal(sample.arrays["x"], X, strict=True)
    np.testing.assert_array_equal(sample.arrays["ids"], IDS, strict=True)
    assert sample.arrays["x"].flags.c_contiguous


@pytest.mark.parametrize(
    ("arrays", "note"),
    [
        ({"ids": IDS, "x": X}, None),
        ({"x": np.asfortranarray(X), "ids": IDS.astype(">i8")}, None),
        ({"x": X.astype(">f8"), "ids": IDS}, "from float64 to float32"),
        ({"x": X, "ids": IDS.astype(np.int32)}, "from int32 to int64"),
        ({"arr_0": X, "arr_1": IDS}, "in the order"),
        ({"x": X, "ids": IDS, "labels": IDS}, "ignored 'labels'"),
    ],
)
def test_npz(model, tmp_path, arrays, note):
    np.savez_compressed(tmp_path / "é a.npz", **arrays)
    sample = only(model, tmp_path / "é a.npz")
    assert_is_x_and_ids(sample)
    assert [note in text for text in sample.notes] == ([True] if note else [])


@pytest.mark.parametrize(
    ("inputs", "given", "message"),
    [
        ("float[2,3] x", {"image": X}, "lacks the input 'x': it holds 'image'"),
        ("float[2,3] x", {"arr_0": X, "arr_1": X}, "2 unnamed"),
        ("float[3,N] x", {"x": X}, r"shape \[2,3\], but the model takes \[3,N\]"),
        ("float[1,2,3] x", {"x": X}, "add the batch axis"),
        ("float[1,3,H,W] x", {"x": normal(1, 4, 4, 3)}, "channels first"),
        ("float[2] x", {"x": np.uint8([1, 2])}, "type uint8, but the model takes float32"),
        ("int64[2,3] x", {"x": X}, "type float32, but the model takes int64"),
        ("float[1] x", {"x": np.array(["a"])}, "type string"),
        ("int32[1] x", {"x": np.array([2**31])}, "2147483648"),
        ("uint64[1] x", {"x": np.array([-1])}, "-1"),
        ("int64[1] x", {"x": np.uint64([2**63])}, "cannot hold"),
        ("bool[1] x", {"x": np.array([2])}, "cannot hold"),
        ("float16[1] x", {"x": np.array([1e6])}, "cannot hold"),
        ("float[2,2] x", {"x": [[1, 2], [3]]}, "rows differ"),
        ("float[1] x", {"x": None}, "not an array"),
        ("float[1] x", [], "no samples"),
        ("float[1] x", [3], "not a mapping"),
    ],
)
def test_misfits_are_named(inputs, given, message):
    with pytest.raises(InputError, match=message):
        only(taking(inputs), given)


def test_special_types_survive_npz(tmp_path):
    halves = X.astype(ml_dtypes.bfloat16)
    np.savez(tmp_path / "a.npz", b=halves, s=np.array(["é", "cat"]), m=np.array([0, 1]), k=np.float32(2))
    arrays = only(taking("bfloat16[2,3] b, string[2] s, bool[2] m, float k"), tmp_path / "a.npz").arrays
    assert arrays["b"].dtype == halves.dtype and arrays["b"].tobytes() == halves.tobytes()
    assert arrays["s"].dtype == object and arrays["s"].tolist() == ["é", "cat"]
    assert arrays["m"].dtype == bool and arrays["m"].tolist() == [False, True]
    assert arrays["k"].shape == ()


def test_bytes_of_a_narrow_type_are_not_taken_for_another():
    with pytest.raises(InputError, match="the model takes float16"):
        only(taking("float16[2,3] x"), {"x": X.astype(ml_dtypes.bfloat16).view("V2")})


def test_initializer_listed_as_input_is_optional():
    model = taking("float[2,3] x, float[2,3] w", w=X)
    assert list(only(model).arrays) == list(only(model, X).arrays) == ["x"]
    sample = only(model, {"x": X, "w": X + 1})
    np.testing.assert_array_equal(sample.arrays["w"], X + 1)
    assert "initializer" in sample.notes[0]


def test_sequence_and_optional_inputs():
    model = taking("seq(float[N,3]) many, optional(float[2]) maybe")
    arrays = only(model, {"many": [X, X[:1].astype(np.float64)]}).arrays
    assert [(item.shape, item.dtype) for item in arrays["many"]] == [((2, 3), np.float32), ((1, 3), np.float32)]
    assert arrays["maybe"] is None
    assert [item.shape for item in only(model).arrays["many"]] == [(1, 3), (1, 3)]


def test_folder_is_read_lazily_in_natural_order_among_strays(tmp_path):
    for name in ("s10.npy", "s2.npy", "._s1.npy"):
        np.save(tmp_path / name, X)
    for name in ("notes.txt", "preview.png", "s11.NPY"):
        (tmp_path / name).write_text("stray")
    source = open_samples(taking("float[2,3] x"), tmp_path)
    samples = iter(source)
    first = next(samples)
    assert (source.count, first.name, next(samples).name) == (3, "s2.npy", "s10.npy")
    assert "ignored 1 image" in first.notes[0]
    with pytest.raises(InputError, match=r"s11\.NPY is truncated or is not"):
        next(samples)
    assert len(list(open_samples(taking("float[2,3] x"), tmp_path, iterations=2))) == 2


def test_folder_with_a_file_for_each_input(model, tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "ids.npy", IDS)
    assert_is_x_and_ids(only(model, tmp_path))


@pytest.mark.parametrize("inputs", [{"ids": IDS, "x": X}, {"": X, "other": IDS}])
def test_data_sets_by_name_or_position(model, tmp_path, inputs):
    for index in (10, 2):
        write_test_data_set(tmp_path / f"test_data_set_{index}", inputs, {})
    assert [sample.name for sample in open_samples(model, tmp_path)] == ["test_data_set_2", "test_data_set_10"]
    assert_is_x_and_ids(only(model, tmp_path / "test_data_set_2"))


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "input_0.pb"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.95])
def test_cut_off_files(tmp_path, name, kept):
    np.save(tmp_path / "a.npy", X)
    np.savez(tmp_path / "a.npz", x=X)
    onnx.save_tensor(onnx.numpy_helper.from_array(X, "x"), tmp_path / "input_0.pb")
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(InputError, match="truncated"):
        only(taking("float[2,3] x"), tmp_path / name)


def test_pickle_is_refused(model, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], dtype=object))
    with pytest.raises(InputError, match="pickled"):
        only(model, tmp_path / "a.npz")


def test_size_limit_is_checked_before_reading(model, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 3)})
    with pytest.raises(InputError, match="over the limit of 4 GiB"):
        only(model, tmp_path / "a.npz")
    with pytest.raises(InputError, match="over the limit of 4 GiB"):
        open_samples(model, input_shapes="x:[1000000000000,3]")


def test_loader_script_may_reuse_its_buffer(tmp_path):
    script = tmp_path / "loader.py"
    script.write_text(
        "import numpy as np\ndef load_data():\n  x = np.zeros(1, 'f')\n"
        "  while True:\n    x += 1\n    yield {'x': x}\n    assert x < 3\n"
    )
    source = open_samples(taking("float[1] x"), loader_script=script, iterations=3)
    for _ in range(2):
        assert [sample.arrays["x"][0] for sample in list(source)] == [1, 2, 3]
    with pytest.raises(InputError, match=r"loader\.py, line 7: AssertionError"):
        list(open_samples(taking("float[1] x"), loader_script=f"{script}:load_data"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": "missing.npz"}, "cannot read missing.npz"),
        ({"inputs": {}, "loader_script": "a.py"}, "not both"),
        ({"inputs": {}, "val_range": "[0,1]"}, "for random inputs"),
        ({"inputs": {"x": X, "ids": IDS}, "input_shapes": "x:[5,3]"}, "--input-shapes says"),
        ({"preprocess": "bgr"}, "for images"),
        ({"iterations": 0}, "at least 1"),
        ({"input_shapes": "z:[1]"}, "names 'z'"),
        ({"input_shapes": "[1]"}, "NAME:SHAPE"),
        ({"input_shapes": "x:[1,4]"}, r"takes \[N,3\]"),
        ({"val_range": "z:[0,1]"}, "names 'z'"),
        ({"val_range": "ids:[0.2,0.8]"}, "holds no value"),
    ],
)
def test_options_that_cannot_apply(model, options, message):
    with pytest.raises(InputError, match=message):
        only(model, **options)


def test_random_values_follow_seed_shape_and_range(model):
    def draw(seed):
        options = {"input_shapes": "x:200x3", "val_range": ["[-2,-1]", "ids:[3,5]"]}
        return [sample.arrays for sample in open_samples(model, iterations=2, seed=seed, **options)]

    first, second = draw(1)
    assert first["ids"].shape == (200,) and set(first["ids"]) == {3, 4, 5}
    assert -2 <= first["x"].min() < -1.9 and -1.1 < first["x"].max() <= -1
    np.testing.assert_array_equal(draw(1)[1]["x"], second["x"])
    assert not np.array_equal(first["x"], second["x"]) and not np.array_equal(first["x"], draw(2)[0]["x"])


def test_random_token_ids_stay_in_their_table():
    text = """(int64[B,T] ids, int64[B,T] attention_mask, int64[B,T] token_type_ids, int64[B,T] position_ids)
        => (float[B,T,2] y) { same = Identity(ids) y = Gather(table, same) }"""
    arrays = only(load_model(parse(text, table=normal(7, 2))), input_shapes="ids:2x100").arrays
    assert set(arrays["ids"].flat) == set(range(7))
    assert arrays["attention_mask"].shape == (2, 100) and arrays["attention_mask"].all()
    assert not arrays["token_type_ids"].any()
    assert arrays["position_ids"][1].tolist() == list(range(100))


@pytest.mark.parametrize(
    ("declared", "shape", "distinct"),
    [
        ("uint8[?,?,?,3]", (1, 256, 256, 3), 256),
        ("int8[3,H,W]", (3, 256, 256), 256),
        ("bool[N,C,H,W]", (1, 3, 256, 256), 2),
        ("int32[-1,-1]", (1, 16), 2),
        ("float[B,P,3]", (1, 16, 3), 48),
        ("bfloat16", (), 1),
        ("uint4[500]", (500,), 16),
        ("string[200]", (200,), 6),
        ("float16[0,4]", (0, 4), 0),
    ],
)
def test_random_values_suit_the_type(declared, shape, distinct):
    model = taking(f"{declared} x")
    array = only(model).arrays["x"]
    assert (array.shape, array.dtype, len(set(array.flat))) == (shape, model.inputs[0].dtype, distinct)


def test_open_channels_follow_the_weights():
    model = load_model(parse("(float[N,C,H,W] x) => (float[N,2,H,W] y) { y = Conv(x, w) }", w=normal(2, 5, 1, 1)))
    assert only(model).arrays["x"].shape == (1, 5, 256, 256)


def test_unknown_rank_asks_for_a_shape():
    with pytest.raises(InputError, match="give --input-shapes x:"):
        open_samples(taking("float[] x"))
    assert only(taking("float[] x"), input_shapes="2x5").arrays["x"].shape == (2, 5)
