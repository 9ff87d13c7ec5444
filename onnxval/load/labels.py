"""The labels of a set of images: one COCO JSON file, or a folder of YOLO text files."""

from __future__ import annotations

import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxval.errors import InputError
from onnxval.load.fit import quoted
from onnxval.load.folders import files_in, read_whole

# Labelling tools let a box reach a little past the image's edge.
_LARGEST_SHARE = 1.5
_CLASS_LIST = "classes.txt"


@dataclass
class ImageLabels:
    """Each row is a class, x1, y1, x2, y2, and 1 for a crowd. `size` is the width and height, where it is stated."""

    rows: NDArray[np.float64]
    # COCO's evaluation breaks ties between images by their id.
    rank: int = 0
    size: tuple[int, int] | None = None


@dataclass
class Labels:
    """`images` go by their file's name without its extension. YOLO's boxes `are_shares` of the image."""

    path: Path
    files: list[Path]
    classes: dict[int, str | None]
    are_shares: bool
    images: dict[str, list[tuple[str, ImageLabels]]] = field(default_factory=lambda: defaultdict(list))

    def check_names(self, names: Sequence[str]) -> list[str]:
        """Returns notes. YOLO gives an image without objects no file, whereas COCO lists every image."""
        missing = [name for name in names if _stem(name) not in self.images]
        if len(missing) == len(names):
            known = (name for found in self.images.values() for name, _ in found)
            raise InputError(
                f"{self.path} labels none of the samples: it has {quoted(known)}; they are {quoted(names)}"
            )
        if missing and not self.are_shares:
            raise InputError(f"{self.path} does not list {quoted(missing)}: label them, or take them out of the inputs")
        if not any(len(self._of(name).rows) for name in names):
            raise InputError(f"{self.path} has no box for any of the samples")
        return [f"{self.path} has no file for {quoted(missing)}: taken to show no objects"] * bool(missing)

    def of(self, name: str, size: tuple[int, int]) -> ImageLabels:
        """In the pixels of an image with this width and height."""
        found = self._of(name)
        if self.are_shares:
            return ImageLabels(found.rows * [1, *size, *size, 1])
        actual = f"{size[0]}×{size[1]}"
        if found.size not in (None, size):
            stated = "×".join(map(str, found.size or ()))
            hint = "before it was turned upright by its EXIF data" if found.size == size[::-1] else "at another size"
            raise InputError(f"{self.path} gives {name} as {stated}, but it is {actual}: it was labelled {hint}")
        if (found.rows[:, 1:3] > size).any() or (found.rows[:, 3:5] > np.multiply(size, _LARGEST_SHARE)).any():
            raise InputError(
                f"{self.path} has a box far outside {name}, which is {actual}: a bbox is x, y, width, height"
            )
        return found

    def _of(self, name: str) -> ImageLabels:
        found = self.images.get(_stem(name), [])
        exact = [each for each in found if _folded(each[0]) == _folded(name)] or found
        if len(exact) > 1:
            raise InputError(
                f"{self.path} has several images that could be {name}: {quoted(each for each, _ in exact)}"
            )
        if not exact and not self.are_shares:
            raise InputError(f"{self.path} does not list {name!r}")
        return exact[0][1] if exact else ImageLabels(_rows([]))


def read_labels(source: str | os.PathLike[str]) -> Labels:
    path = Path(source)
    return _read_yolo(path) if path.is_dir() else _read_coco(path)


def _folded(name: str) -> str:
    """The same for a path that was written on Windows or macOS."""
    return unicodedata.normalize("NFC", PureWindowsPath(name.strip()).name).casefold()


def _stem(name: str) -> str:
    return os.path.splitext(_folded(name))[0]


def _rows(rows: list[list[float]]) -> NDArray[np.float64]:
    return np.array(rows, np.float64).reshape(-1, 6)


def _read_coco(path: Path) -> Labels:
    try:
        document = json.loads(read_whole(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}): give a COCO file, or a folder of YOLO text files") from error
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        raise InputError(f'{path} is no COCO label file: it needs "images" and "annotations"')
    try:
        return _from_coco(path, document)
    except KeyError as error:
        raise InputError(f"{path} has an image, annotation or category without {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} has a value that does not belong in a COCO file: {error}") from error


def _from_coco(path: Path, document: dict[str, Any]) -> Labels:
    classes = {int(each["id"]): each.get("name") for each in document.get("categories") or ()}
    images = {_identity(each["id"]): each for each in document["images"]}
    if len(images) < len(document["images"]):
        raise InputError(f"{path} gives two images the same id")
    rows = defaultdict(list)
    for each in document["annotations"]:
        image, box = _identity(each["image_id"]), _numbers(each["bbox"])
        if image not in images:
            raise InputError(f"{path} has an annotation for the image id {image!r}, which it does not list")
        if len(box) != 4 or not np.isfinite(box).all() or min(box[2:]) < 0:
            raise InputError(
                f"{path} gives {images[image]['file_name']} the bbox {each['bbox']}, which is not x, y, width, height"
            )
        x, y, width, height = box
        rows[image].append([int(each["category_id"]), x, y, x + width, y + height, int(each.get("iscrowd") or 0)])
        classes.setdefault(int(each["category_id"]), None)
    if rows and all(max(row[1:5]) <= _LARGEST_SHARE for found in rows.values() for row in found):
        raise InputError(f"{path} gives its boxes as shares of the image, but a COCO bbox is in pixels")
    labels = Labels(path, [path], classes, are_shares=False)
    for rank, image in enumerate(sorted(images, key=lambda each: (isinstance(each, str), each))):
        name, width, height = images[image]["file_name"], images[image].get("width"), images[image].get("height")
        size = (int(width), int(height)) if width and height else None
        labels.images[_stem(name)].append((name, ImageLabels(_rows(rows[image]), rank, size)))
    return labels


def _numbers(values: Any) -> list[float]:
    """None of them, unless all are numbers."""
    try:
        return [float(value) for value in values]
    except (TypeError, ValueError):
        return []


def _identity(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    return int(value) if not isinstance(value, str) or value.strip().isdecimal() else value


def _read_yolo(folder: Path) -> Labels:
    files = files_in(folder, (".txt",))
    if not files:
        raise InputError(f"{folder} holds no .txt files: give the folder that has one for each image, or a COCO file")
    labels = Labels(folder, files, {}, are_shares=True)
    for file in files:
        try:
            lines = read_whole(file).decode("utf-8-sig").splitlines()
        except UnicodeError as error:
            raise InputError(f"{file} is not UTF-8 text: save it as that") from error
        if file.name.lower() == _CLASS_LIST:
            labels.classes |= dict(enumerate(filter(None, map(str.strip, lines))))
            continue
        numbered = ((number, line.partition("#")[0].split()) for number, line in enumerate(lines, 1))
        rows = [_yolo_row(words, f"{file}, line {number}") for number, words in numbered if words]
        labels.images[_stem(file.name)].append((file.name, ImageLabels(_rows(rows))))
        labels.classes = dict.fromkeys(int(row[0]) for row in rows) | labels.classes
    return labels


def _yolo_row(words: list[str], where: str) -> list[float]:
    """A box may be followed by a confidence or by keypoints. An outline has an odd count of numbers, over five."""
    try:
        label, *numbers = map(float, words)
    except ValueError:
        label, numbers = -1, []
    if len(numbers) < 4 or label < 0 or not label.is_integer() or not np.isfinite(numbers).all():
        raise InputError(
            f"{where} is not a class number, centre x, centre y, width and height: {' '.join(words)[:60]!r}"
        )
    if len(numbers) > 4 and len(numbers) % 2 == 0:
        xs, ys = numbers[::2], numbers[1::2]
        box = [min(xs), min(ys), max(xs), max(ys)]
    else:
        x, y, width, height = numbers[:4]
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if max(map(abs, box)) > _LARGEST_SHARE or box[2] < box[0] or box[3] < box[1]:
        raise InputError(
            f"{where} has a box that does not fit the image: YOLO's numbers are shares, 0 to 1, not pixels"
        )
    return [label, *box, 0]
