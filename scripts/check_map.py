"""The mAP of CenterFace or DETR from ONNX Runtime and pycocotools alone, to hold onnxval's against.

CenterFace is letterboxed with scale=1. DETR is stretched, with ImageNet's mean and std, and cut at 0.5.
"""

from __future__ import annotations

import contextlib
import io
from pathlib import Path

import click
import cv2
import numpy as np
import onnxruntime as ort
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def faces(session: ort.InferenceSession, image: np.ndarray, side: int) -> zip:
    size = np.array(image.shape[1::-1])
    width, height = fitted = np.round(size * side / size.max()).astype(int)
    left, top = corner = (side - fitted) // 2
    canvas = np.full((side, side, 3), 114, np.float32)
    canvas[top : top + height, left : left + width] = cv2.resize(image, (width, height))
    boxes, scores = session.run(None, {session.get_inputs()[0].name: canvas.transpose(2, 0, 1)[None].copy()})
    corners = (boxes[0][:, [1, 0, 3, 2]] - np.tile(corner, 2)) * np.tile(size / fitted, 2)
    return zip(corners, scores.ravel(), [0] * len(corners), strict=True)


def objects(session: ort.InferenceSession, image: np.ndarray, side: int) -> zip:
    pixels = cv2.resize(image, (side, side)).astype(np.float32) * np.float32(1 / 255)
    pixels = (pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    (logits,), (boxes,) = session.run(None, {"pixel_values": pixels.transpose(2, 0, 1)[None].copy()})
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    scores = (powers / powers.sum(axis=1, keepdims=True))[:, :-1]
    kept = scores.max(axis=1) > 0.5
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    return zip(corners[kept] * np.tile(image.shape[1::-1], 2), scores.max(1)[kept], scores.argmax(1)[kept], strict=True)


@click.command(help=__doc__)
@click.argument("model")
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.argument("labels")
def main(model: str, images: Path, labels: str) -> None:
    ort.set_default_logger_severity(3)
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    detect = objects if session.get_outputs()[0].name == "logits" else faces
    with contextlib.redirect_stdout(io.StringIO()):
        truth, found = COCO(labels), []
        for number, entry in truth.imgs.items():
            image = np.array(Image.open(images / entry["file_name"]).convert("RGB"))
            for (x1, y1, x2, y2), score, label in detect(session, image, session.get_inputs()[0].shape[-1]):
                box = [x1, y1, x2 - x1, y2 - y1]
                found.append({"image_id": number, "category_id": int(label), "bbox": box, "score": float(score)})
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    click.echo(f"{model}: mAP {evaluation.stats[0]:.12f} of {len(found):,} detections")


if __name__ == "__main__":
    main()
