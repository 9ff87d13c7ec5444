"""A detector whose detections are drawn by hand: each cell of a 4 by 4 grid scores its red, and green is its class."""

import numpy as np
from PIL import Image

import onnxval
from graphs import parse
from scripted import Scripted, as_tf32

SIDE, CELL = 64, 16
# A cell of this red passes the cut in float32, but not in TF32.
ON_THE_CUT = 128
CORNERS = np.float32([[x, y] for y in range(0, SIDE, CELL) for x in range(0, SIDE, CELL)])
ANCHORS = np.hstack([CORNERS, CORNERS + CELL])
TEXT = """(float[1,3,64,64] x) => (float[N,4] boxes, float[N] scores, float[N] labels) {
    [pool] pooled = MaxPool<kernel_shape=[16,16], strides=[16,16]>(x)
    cells = Reshape(pooled, planes)
    red = Gather(cells, zero)
    green = Gather(cells, one)
    [score] all_scores = MatMul(red, identity)
    [place] all_boxes = Abs(anchors)
    all_labels = Round(green)
    [cut] keep = Greater(all_scores, threshold)
    boxes = Compress<axis=0>(all_boxes, keep)
    scores = Compress<axis=0>(all_scores, keep)
    labels = Compress<axis=0>(all_labels, keep)
}"""


def detector():
    numbers = {"planes": [3, 16], "zero": np.int64(0), "one": np.int64(1), "threshold": np.float32(0.501957)}
    return parse(TEXT, anchors=ANCHORS, identity=np.eye(16, dtype=np.float32), **numbers)


def pixels(cells):
    """`cells` gives some cells their red, or their red and their class."""
    image = np.zeros((SIDE, SIDE, 3), np.uint8)
    for cell, value in cells.items():
        red, label = value if isinstance(value, tuple) else (value, 0)
        x1, y1, x2, y2 = ANCHORS[cell].astype(int)
        image[y1:y2, x1:x2, :2] = red, 255 * label
    return image


def sample(cells):
    return {"x": pixels(cells).transpose(2, 0, 1)[None] * np.float32(1 / 255)}


def scenes(count=10, close=(3, 7)):
    """Two sure detections in each, one of either class, and in the `close` ones a third on the cut."""
    return [{0: 200 + index % 50, 5: (250, 1)} | ({10: ON_THE_CUT} if index in close else {}) for index in range(count)]


def save_images(folder, all_cells):
    folder.mkdir()
    for index, cells in enumerate(all_cells):
        Image.fromarray(pixels(cells)).save(folder / f"{index}.png")
    return folder


def sides(**script):
    return [Scripted("healthy"), Scripted("gpu", **(script or {"tf32": {"all_scores": as_tf32}}))]


def compare(inputs=None, script=None, **options):
    """By default on `scenes`, with TF32 on the candidate."""
    inputs = list(map(sample, scenes())) if inputs is None else inputs
    return onnxval.compare(detector(), sides(**(script or {})), inputs, **{"inspect": 1} | options)
