"""Compose a labelled set of images from the public-domain and CC0 photos in scikit-image, which it needs.

FOLDER gets images/, objects.json and faces.json (COCO), and faces/ (YOLO). The labels are model-labelled: float32 DETR
and CenterFace found each box once, on the whole photo, and it follows the photo to wherever that is pasted.
"""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from pathlib import Path

import click
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from skimage import data

# COCO's numbers for its classes. It has none for a face.
CLASSES = {"face": 0, "person": 1, "cat": 17, "cup": 47, "spoon": 50, "dining table": 67}
SUBJECTS = {
    "astronaut": {"person": (17, 15, 362, 508), "face": (182, 58, 270, 178)},
    "camera": {"person": (1, 63, 329, 508), "face": (202, 119, 258, 197)},
    "chelsea": {"cat": (0, 0, 416, 300)},
    "coffee": {"dining table": (0, 1, 600, 396), "cup": (173, 18, 413, 288), "spoon": (327, 65, 424, 327)},
}
BACKGROUNDS = "brick", "grass", "gravel", "rocket"
SIZES = (640, 480), (480, 640), (640, 360), (512, 512)
PHOTOS = {name: Image.fromarray(getattr(data, name)()).convert("RGB") for name in (*SUBJECTS, *BACKGROUNDS)}
Label = tuple[str, list[float]]


def paste(scene: Image.Image, cell: tuple[int, int, int, int], draw: random.Random) -> Iterator[Label]:
    """One photo inside the cell. Cells and boxes are x, y, width and height."""
    name = draw.choices(list(SUBJECTS), weights=(4, 2, 1, 1))[0]
    photo, mirrored = PHOTOS[name], draw.random() < 0.5
    scale = min(cell[2] / photo.width, cell[3] / photo.height) * draw.uniform(0.55, 1)
    small = photo.resize((round(photo.width * scale), round(photo.height * scale)))
    small = ImageEnhance.Brightness(small).enhance(draw.uniform(0.5, 1.3))
    small = small.filter(ImageFilter.GaussianBlur(draw.uniform(0, 1.2)))
    left, top = cell[0] + draw.randint(0, cell[2] - small.width), cell[1] + draw.randint(0, cell[3] - small.height)
    scene.paste(ImageOps.mirror(small) if mirrored else small, (left, top))
    for kind, (x1, y1, x2, y2) in SUBJECTS[name].items():
        x = photo.width - x2 if mirrored else x1
        yield kind, [left + x * scale, top + y1 * scale, (x2 - x1) * scale, (y2 - y1) * scale]


def compose(seed: int) -> tuple[Image.Image, list[Label]]:
    draw = random.Random(seed)
    scene = ImageOps.fit(PHOTOS[draw.choice(BACKGROUNDS)], draw.choice(SIZES))
    columns, rows = draw.randint(1, 3), draw.randint(1, 2)
    width, height = scene.width // columns, scene.height // rows
    cells = [(x * width, y * height, width, height) for x in range(columns) for y in range(rows)]
    return scene, [label for cell in cells for label in paste(scene, cell, draw)]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--count", default=500, show_default=True)
def main(folder: Path, count: int) -> None:
    for name in ("images", "faces"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for index in range(count):
        scene, labels = compose(index)
        scene.save(folder / "images" / f"{index:04}.jpg", quality=88)
        images.append({"id": index, "file_name": f"{index:04}.jpg", "width": scene.width, "height": scene.height})
        lines = []
        for kind, (x, y, w, h) in labels:
            box = {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0, "category_id": CLASSES[kind]}
            annotations.append({"id": len(annotations) + 1, "image_id": index, **box})
            shares = (x + w / 2) / scene.width, (y + h / 2) / scene.height, w / scene.width, h / scene.height
            lines += [" ".join(["0", *(f"{share:.6f}" for share in shares)]) + "\n"] * (kind == "face")
        (folder / "faces" / f"{index:04}.txt").write_text("".join(lines))
    for file, kinds in (("faces.json", ["face"]), ("objects.json", list(CLASSES)[1:])):
        categories = [{"id": CLASSES[kind], "name": kind} for kind in kinds]
        chosen = [each for each in annotations if each["category_id"] in map(CLASSES.get, kinds)]
        (folder / file).write_text(json.dumps({"images": images, "annotations": chosen, "categories": categories}))


if __name__ == "__main__":
    main()
