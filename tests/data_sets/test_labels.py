"""mAP against labels: equal to pycocotools' own, however the labels were saved."""

import contextlib
import io
import json

import numpy as np
import pytest
from grid_detector import ANCHORS, ON_THE_CUT, compare, pixels
from PIL import Image

from onnxval import InputError
from onnxval.load.images import read_image, upright_size
from onnxval.load.labels import read_labels

COUNT = 8
# The letterbox halves an image of this size, and puts it one row of cells down.
WIDTH, HEIGHT = 128, 64


def in_image(cell):
    x1, y1, x2, y2 = ((ANCHORS[cell] - [0, 16, 0, 16]) * 2).tolist()
    return [x1, y1, x2 - x1, y2 - y1]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Returns the folder, its COCO labels, and the reference's detections with their red."""
    folder, draw = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    document = {"images": [], "annotations": [], "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]}
    detections = []
    for index in range(COUNT):
        chosen = draw.choice(range(4, 12), 4, replace=False).tolist()
        cells = {cell: (int(draw.choice([ON_THE_CUT, 170, 204, 255])), int(draw.integers(2))) for cell in chosen}
        Image.fromarray(pixels(cells)[16:48].repeat(2, 0).repeat(2, 1)).save(folder / f"{index}.png")
        document["images"].append({"id": 90 - index, "file_name": f"{index}.png", "width": WIDTH, "height": HEIGHT})
        for cell, (red, label) in sorted(cells.items()):
            common = {"image_id": 90 - index, "category_id": label}
            detections.append(common | {"bbox": in_image(cell), "score": red})
            box = (in_image(cell) + draw.uniform([0, 0, -6, -6], [3, 3, -3, -3])).tolist()
            if draw.random() < 0.8:
                number = len(document["annotations"]) + 1
                document["annotations"].append(common | {"id": number, "bbox": box, "area": 900, "iscrowd": 0})
    return folder, document, detections


def scored(photos, labels, **options):
    return compare(photos[0], labels=labels, inspect=0, preprocess="letterbox", **options)


def as_json(document, tmp_path, encoding="utf-8"):
    (tmp_path / "labels.json").write_text(json.dumps(document), encoding)
    return tmp_path / "labels.json"


def as_yolo(document, tmp_path, line="{} {} {} {} {}\n", encoding="utf-8"):
    for image in document["images"]:
        own = (each for each in document["annotations"] if each["image_id"] == image["id"])
        rows = [(each["category_id"], *np.divide(each["bbox"], [WIDTH, HEIGHT] * 2)) for each in own]
        text = "".join(line.format(label, x + w / 2, y + h / 2, w, h) for label, x, y, w, h in rows)
        (tmp_path / image["file_name"]).with_suffix(".txt").write_bytes(text.encode(encoding))
    return tmp_path


def edited(document, kind, **edits):
    rows = [each | {key: edit(each.get(key)) for key, edit in edits.items()} for each in document[kind]]
    return document | {kind: rows}


def by_pycocotools(path, detections):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(path))
        evaluation = COCOeval(truth, truth.loadRes([dict(each) for each in detections]), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


def test_map_is_that_of_pycocotools_through_the_letterbox(photos, tmp_path):
    _, document, detections = photos
    crowded = document | {"annotations": [document["annotations"][0] | {"iscrowd": 1}, *document["annotations"][1:]]}
    path = as_json(crowded, tmp_path)
    expected = [by_pycocotools(path, [each for each in detections if each["score"] > cut]) for cut in (0, ON_THE_CUT)]
    drop = expected[0] - expected[1]
    reports = [scored(photos, path, max_map_drop=drop + slack) for slack in (1e-6, -1e-6)]
    found = reports[0].comparisons[0]
    assert 0.1 < expected[1] < expected[0] < 0.9
    assert [found.map.reference, found.map.candidate] == pytest.approx(expected, abs=1e-12)
    assert [report.exit_code for report in reports] == [0, 1]
    assert {each.label: each.name for each in found.totals.classes} == {0: "cat", 1: "dog"}


def with_ids(document, ids):
    return edited(edited(document, "annotations", category_id=ids.__getitem__), "categories", id=ids.__getitem__)


@pytest.mark.parametrize(
    "save",
    [
        lambda d, at: as_json(d, at, "utf-8-sig"),
        lambda d, at: as_json(d, at, "utf-16"),
        lambda d, at: as_json(edited(d, "images", file_name=lambda name: f"C:\\val\\{name.upper()}"), at),
        lambda d, at: as_json(edited(d, "annotations", image_id=str, id=lambda _: 0, iscrowd=lambda _: None), at),
        lambda d, at: as_json(with_ids(d, [1, 2]), at),
        lambda d, at: as_json(with_ids(d, [17, 44]), at),
    ],
    ids=["BOM", "PowerShell", "Windows paths", "loose ids", "classes from 1", "classes with gaps"],
)
def test_coco_as_people_save_it(photos, tmp_path, save):
    found = scored(photos, save(photos[1], tmp_path)).comparisons[0].map
    assert found.reference == pytest.approx(by_pycocotools(as_json(photos[1], tmp_path), photos[2]))


@pytest.mark.parametrize(
    "options",
    [{}, {"line": "\r\n{}.0\t{} {}  {} {} 0.9 \r\n", "encoding": "utf-8-sig"}],
    ids=["plain", "Windows, with a confidence"],
)
def test_yolo_gives_what_coco_gives(photos, tmp_path, options):
    # YOLO has no ids, so the images rank by name.
    document = edited(edited(photos[1], "images", id=int.__neg__), "annotations", image_id=int.__neg__)
    expected = scored(photos, as_json(document, tmp_path)).comparisons[0].map
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    (found,) = scored(photos, as_yolo(document, tmp_path, **options)).comparisons
    assert (found.map.reference, found.map.candidate) == pytest.approx((expected.reference, expected.candidate))
    assert {each.name for each in found.totals.classes} == {"cat", "dog"}


def test_a_yolo_outline_gives_its_box(tmp_path):
    (tmp_path / "a.txt").write_text("3 0.1 0.2 0.5 0.25 0.3 0.8\n")
    assert read_labels(tmp_path).of("a.jpg", (100, 10)).rows.tolist() == [[3, 10, 2, 50, 8, 0]]


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda d, at: as_json(edited(d, "images", file_name="other{}".format), at), "labels none of the samples"),
        (lambda d, at: as_json(d | {"images": d["images"][:1], "annotations": []}, at), "does not list '1.png'"),
        (lambda d, at: as_json(edited(d, "images", width=lambda _: 640), at), "as 640×64, but it is 128×64"),
        (lambda d, at: as_json(edited(d, "annotations", bbox=lambda _: [0.1] * 4), at), "shares of the image"),
        (lambda d, at: as_json(edited(d, "annotations", bbox=lambda _: [500] * 4), at), "far outside 0.png"),
        (lambda d, at: as_json(edited(d, "annotations", image_id=lambda _: 7), at), "image id 7"),
        (lambda d, at: as_json(edited(d, "annotations", bbox=lambda _: [None] * 4), at), "gives 0.png the bbox"),
        (lambda d, at: as_json(d | {"annotations": []}, at), "no box for any"),
        (lambda d, at: as_json(d["annotations"], at), "no COCO label file"),
        (lambda d, at: as_yolo(d, at, "{} 40 30 20 20\n"), "0.txt, line 1 .* not pixels"),
        (lambda d, at: as_yolo(d, at, "cat 0.5 0.5 0.1 0.1\n"), "0.txt, line 1 is not a class number"),
        (lambda d, at: at, "holds no .txt files"),
    ],
)
def test_labels_that_do_not_fit_are_refused_with_the_cause(photos, tmp_path, save, cause):
    with pytest.raises(InputError, match=cause):
        scored(photos, save(photos[1], tmp_path))


def test_labels_that_nothing_matches_gate_nothing(photos, tmp_path):
    path = as_json(edited(photos[1], "annotations", bbox=lambda _: [0, 0, 3, 3]), tmp_path)
    report = scored(photos, path, max_map_drop=0.5, script={"changes": {}})
    assert report.exit_code == 3 and "no detection of the reference matches" in report.comparisons[0].notes[0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_labels_are_for_the_upright_image(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert upright_size(path) == read_image(path).shape[1::-1] == (20, 30)
