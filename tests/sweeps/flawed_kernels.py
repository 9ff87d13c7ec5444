"""Plain kernels as a user might write them. Each is right, until `flaw` names one of its typical mistakes."""

import itertools
import math

import numpy as np
import torch
from torch.nn import functional


def _taps(position, length, flaw):
    """The two pixels and their weights along one axis."""
    if flaw == "clamp before the bounds test":
        position = min(max(position, 0), length - 1)
    if position < -1 or position > length:
        return [(0, 0.0)] * 2
    position = min(max(position, 0), length - 1)
    low = int(position)
    return [(low, 1 - (position - low)), (min(low + 1, length - 1), position - low)]


def roi_align(x, rois, batch_indices, *, flaw=None, output_height, output_width, sampling_ratio, **attributes):
    half_pixel = attributes.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    corners = rois.cpu().numpy() * np.float32(attributes.get("spatial_scale", 1)) - np.float32(0.5 * half_pixel)
    maps = x.cpu().numpy()
    y = np.zeros((len(rois), x.shape[1], output_height, output_width), maps.dtype)

    def samples(start, end, bins, index, length):
        size = end - start if half_pixel else max(end - start, np.float32(1e-6 if flaw == "epsilon clamp" else 1))
        step = size / bins
        count = sampling_ratio or math.ceil(step)
        return [_taps(start + index * step + (i + 0.5) * step / count, length, flaw) for i in range(count)]

    for roi, row, column in np.ndindex(len(rois), output_height, output_width):
        image = maps[0 if flaw == "ignored batch index" else int(batch_indices[roi])]
        x1, y1, x2, y2 = corners[roi]
        rows, columns = (
            samples(y1, y2, output_height, row, x.shape[2]),
            samples(x1, x2, output_width, column, x.shape[3]),
        )
        for vertical, horizontal in itertools.product(rows, columns):
            value = sum(wy * wx * image[:, i, j] for (i, wy), (j, wx) in itertools.product(vertical, horizontal))
            y[roi, :, row, column] += value / (len(rows) * len(columns))
    return torch.from_numpy(y)


def resize(x, roi=None, scales=None, sizes=None, *, flaw=None, **attributes):
    size = sizes[2:].tolist() if sizes is not None else (scales[2:] * scales.new_tensor(x.shape[2:])).int().tolist()
    return functional.interpolate(x, size, mode="bilinear", align_corners=flaw == "aligned corners")


def crop_and_resize(x, roi, scales, sizes, *, flaw=None, extrapolation_value, **attributes):
    """Its coordinates are exact, where ONNX Runtime's are rounded to float32 at every step."""
    y1, x1, y2, x2 = roi.reshape(2, 4)[:, 2:].flatten().tolist()
    axes = (torch.linspace(a, b, int(n), dtype=torch.float64) for a, b, n in ((y1, y2, sizes[2]), (x1, x2, sizes[3])))
    grid = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], dim=-1)[None].to(x.device)
    y = functional.grid_sample(x.double(), 2 * grid - 1, padding_mode="border", align_corners=True).float()
    if flaw == "clamp before the bounds test":
        grid = grid.clamp(0, 1)
    return y.masked_fill(((grid < 0) | (grid > 1)).any(dim=-1), extrapolation_value)


def grid_sample(x, grid, *, flaw=None, mode, padding_mode, align_corners):
    if flaw == "border for reflection":
        padding_mode = padding_mode.replace("reflection", "border")
    return functional.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def warp_perspective(images, matrices, index, *, flaw=None, border, **attributes):
    from onnxval_ops.warp_perspective import warp_perspective

    if flaw == "reflect for reflect-101":
        border = border.removesuffix("101")
    return warp_perspective(images, matrices, index if index.numel() else None, border=border, **attributes)


def instance_norm(x, gamma, beta, *, flaw=None, epsilon=1e-5):
    planes = x.flatten(2).float()
    mean = planes.mean(dim=2, keepdim=True)
    variance = planes.var(dim=2, keepdim=True, correction=flaw == "unbiased variance")
    if flaw == "mean of squares":
        variance = planes.square().mean(dim=2, keepdim=True) - mean.square()
    deviation = variance.sqrt() + epsilon if flaw == "epsilon outside the root" else (variance + epsilon).sqrt()
    return ((planes - mean) / deviation * gamma[:, None] + beta[:, None]).reshape(x.shape).to(x.dtype)


def instance_norm_infer(x, mean, variance, gamma, beta, *, flaw=None, epsilon):
    planes, centre = x.reshape(*x.shape[:2], -1).float(), mean.float()[..., None]
    gain = (variance.float()[..., None] + epsilon).rsqrt() * (gamma[:, None] if gamma.numel() else 1)
    shift = beta[:, None] if beta.numel() else 0
    y = planes * gain + (shift - centre * gain) if flaw == "folded mean" else (planes - centre) * gain + shift
    return y.reshape(x.shape).to(x.dtype), mean, variance


def _iou(a, b):
    overlap = np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None).prod()
    return overlap / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - overlap)


def non_max_suppression(boxes, scores, limit, iou_threshold, score_threshold, *, flaw=None):
    too_close = np.greater_equal if flaw == ">= on the IoU" else np.greater
    high_enough = np.greater_equal if flaw == ">= on the score" else np.greater
    boxes, scores, rows = boxes.cpu().numpy(), scores.cpu().numpy(), []
    for image, label in np.ndindex(scores.shape[:2]):
        kept = []
        for box in np.argsort(-scores[image, label], kind="stable"):
            suppressed = any(too_close(_iou(*boxes[image, [box, other]]), iou_threshold.item()) for other in kept)
            if high_enough(scores[image, label, box], score_threshold.item()) and not suppressed:
                kept.append(box)
        rows += [(image, label, box) for box in kept[: limit.item()]]
    return torch.tensor(rows, dtype=torch.int64).reshape(-1, 3)


def top_k(x, k, *, flaw=None, axis=-1, largest=1):
    keys = x.float() if flaw == "keys in float32" else x
    indices = keys.argsort(dim=axis, descending=bool(largest), stable=True).narrow(axis, 0, k.item())
    return x.gather(axis, indices), indices


def preprocess(images, *, flaw=None, **attributes):
    from onnxval_ops.preprocess import preprocess

    if flaw == "ignored channel order":
        attributes["channels"] = "rgb"
    return preprocess(images, **attributes)
