"""Preprocessing as people write it, with the usual mistakes to switch on."""

import cv2
import numpy as np
import torch
from PIL import Image

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SIZE = (48, 64)
NORMALISED = "mean=0.485,0.456,0.406,std=0.229,0.224,0.225"
LETTERBOX = f"letterbox,{NORMALISED},size=48x64"


def with_pillow(image, size):
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


def with_aligned_corners(image, size):
    planes = torch.from_numpy(image.copy()).permute(2, 0, 1)[None].float()
    return torch.nn.functional.interpolate(planes, size[::-1], mode="bilinear", align_corners=True)[0].permute(1, 2, 0)


def letterbox(
    image,
    size=SIZE,
    resize=cv2.resize,
    swapped=False,
    bgr_data=False,
    raw_padding=False,
    half_pixel=False,
    divisor=255,
    pad=114,
    mean=MEAN,
    std=STD,
    split=lambda spare: spare // 2,
    whole=round,
):
    ratio = min(size[0] / image.shape[0], size[1] / image.shape[1])
    rows, columns = whole(image.shape[0] * ratio), whole(image.shape[1] * ratio)
    top, left = split(size[0] - rows), split(size[1] - columns)
    inside = np.zeros(size, bool)
    inside[top : top + rows, left : left + columns] = True
    canvas = np.full((*size, 3), pad, np.float32)
    if half_pixel:
        # A GPU kernel that keeps the padding as a float.
        y = (np.arange(size[0]) - (size[0] - rows) / 2 + 0.5) * image.shape[0] / rows - 0.5
        x = (np.arange(size[1]) - (size[1] - columns) / 2 + 0.5) * image.shape[1] / columns - 0.5
        maps = np.float32(np.meshgrid(x, y))
        canvas[inside] = cv2.remap(image, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)[inside]
    else:
        canvas[inside] = np.asarray(resize(image, (columns, rows))).reshape(-1, 3)
    order = -1 if bgr_data else 1
    values = ((canvas[..., ::order] / divisor - mean) / std)[..., ::order]
    if raw_padding:
        values[~inside] = pad
    return values.transpose(2, 0, 1)[:: -1 if swapped else 1]
