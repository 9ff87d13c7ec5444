"""A two-stage detector whose weights are constructed, not trained.

The backbone turns colourfulness into a foreground mask. The first stage measures, from every pixel, how far the mask
reaches in four directions, and proposes a box where those distances balance. The second stage pools the mask in each
proposal and picks the nearest template.
"""

from __future__ import annotations

import itertools

import numpy as np
import onnx

from onnxval_models.graph import GraphBuilder, floats, ints
from onnxval_models.preprocessing import add_preprocessing
from onnxval_models.scenes import DECOY, HEIGHT, LABELS, LARGEST, WIDTH, Scene, draw_scene, shape_mask

__all__ = ["LABELS", "SCORE_CUT", "Scene", "build_detector", "draw_scene"]

SCORE_CUT = 0.5
_STRIDE = 2
_MAP = (HEIGHT // _STRIDE, WIDTH // _STRIDE)
_REACH = LARGEST // _STRIDE // 2 + 1
_CANDIDATES = 96
_PROPOSALS = 16
_POOLED = 7


def build_detector() -> onnx.ModelProto:
    """From `image` (uint8 RGB, [1, 192, 256, 3]) to `boxes` ([N, 4]: x1, y1, x2, y2 in pixels), `scores`, `labels`."""
    graph = GraphBuilder("detector")
    image = graph.input("image", np.uint8, [1, HEIGHT, WIDTH, 3])
    normalised = add_preprocessing(graph, image, (HEIGHT, WIDTH), _MAP, mean=[0.5] * 3, std=[0.25] * 3)
    mask = _add_backbone(graph, normalised)
    proposals, objectness = _add_selection(graph, *_add_proposal_head(graph, mask))
    _add_score_cut(graph, proposals, objectness, _add_classifier(graph, mask, proposals))
    graph.output("boxes", np.float32, ["detections", 4])
    graph.output("scores", np.float32, ["detections"])
    graph.output("labels", np.int64, ["detections"])
    return graph.model()


def _add_backbone(graph: GraphBuilder, image: str) -> str:
    # The rectified differences of all pairs of channels add up to twice (largest channel − smallest).
    channels = np.eye(3)
    differences = floats([channels[a] - channels[b] for a, b in itertools.permutations(range(3), 2)])
    x = graph.add("Conv", "opponent_conv", image, differences.reshape(6, 3, 1, 1))
    x = graph.add("Relu", "opponent_relu", x)
    blur = np.outer([0.1, 0.8, 0.1], [0.1, 0.8, 0.1])
    x = graph.add("Conv", "chroma_conv", x, floats(np.broadcast_to(blur, (1, 6, 3, 3))), pads=[1] * 4)
    # The mask is one half at 1.25 deviations above the mean. The large epsilon keeps an empty scene empty.
    x = graph.add("InstanceNormalization", "contrast_norm", x, floats([4]), floats([-5]), epsilon=0.1)
    return graph.add("Sigmoid", "mask", x)


def _add_proposal_head(graph: GraphBuilder, mask: str) -> tuple[str, str]:
    """Return a box and an objectness for every pixel of the map."""
    ray = np.array([1.0] * _REACH + [0.5] + [0.0] * _REACH)
    rays = floats([ray, ray[::-1]])
    across = graph.add("Conv", "reach_x_conv", mask, rays.reshape(2, 1, 1, -1), pads=[0, _REACH] * 2)
    down = graph.add("Conv", "reach_y_conv", mask, rays.reshape(2, 1, -1, 1), pads=[_REACH, 0] * 2)
    features = graph.add("Concat", "reaches", across, down, mask, axis=1)
    left, right, up, below, inside = np.eye(5)

    imbalances = floats([left - right, right - left, up - below, below - up, inside])
    x = graph.add("Conv", "balance_conv", features, imbalances.reshape(5, 5, 1, 1))
    x = graph.add("Relu", "balance_relu", x)
    x = graph.add("Conv", "objectness_conv", x, floats([-0.6] * 4 + [16]).reshape(1, 5, 1, 1), floats([-11.5]))
    x = graph.add("Sigmoid", "objectness", x)
    objectness = graph.add("Reshape", "objectness_rows", x, ints([-1]))

    offsets = _STRIDE * floats([-left, -up, right, below])
    centre_y, centre_x = (np.mgrid[: _MAP[0], : _MAP[1]] + 0.5) * _STRIDE
    x = graph.add("Conv", "box_conv", features, offsets.reshape(4, 5, 1, 1))
    x = graph.add("Add", "decode_boxes", x, floats([centre_x, centre_y] * 2))
    x = graph.add("Reshape", "box_columns", x, ints([4, -1]))
    return graph.add("Transpose", "box_rows", x), objectness


def _add_selection(graph: GraphBuilder, boxes: str, objectness: str) -> tuple[str, str]:
    graph.add_node("TopK", "topk", [objectness, ints([_CANDIDATES])], ["top_objectness", "top_indices"], {})
    top_boxes = graph.add("Gather", "top_boxes", boxes, "top_indices")
    nms_boxes = graph.add("Unsqueeze", "nms_boxes", top_boxes, ints([0]))
    nms_scores = graph.add("Unsqueeze", "nms_scores", "top_objectness", ints([0, 1]))
    limits = ints([_PROPOSALS]), floats([0.15]), floats([0.3])
    selected = graph.add("NonMaxSuppression", "nms", nms_boxes, nms_scores, *limits)
    kept = graph.add("Gather", "nms_rows", selected, ints(2), axis=1)
    proposals = graph.add("Gather", "proposals", top_boxes, kept)
    return proposals, graph.add("Gather", "proposal_objectness", "top_objectness", kept)


def _add_classifier(graph: GraphBuilder, mask: str, proposals: str) -> str:
    """Return each proposal's probability of each label."""
    image_index = graph.add("Gather", "nms_images", "nms", ints(0), axis=1)
    pooling = {"output_height": _POOLED, "output_width": _POOLED, "sampling_ratio": 2, "spatial_scale": 1 / _STRIDE}
    x = graph.add("RoiAlign", "roi_align", mask, proposals, image_index, **pooling)
    x = graph.add("Flatten", "roi_features", x)
    # Up to a term that all classes share, 2·t·x − t·t is minus the squared distance from x to the template t.
    templates = floats([shape_mask(shape, _POOLED, _POOLED).ravel() for shape in (*LABELS, DECOY)])
    x = graph.add(
        "Gemm", "class_logits", x, 2 * templates, -np.square(templates).sum(axis=1), transB=1, alpha=2.0, beta=2.0
    )
    x = graph.add("Softmax", "class_softmax", x)
    return graph.add("Slice", "drop_decoy_class", x, ints([0]), ints([len(LABELS)]), ints([1]))


def _add_score_cut(graph: GraphBuilder, proposals: str, objectness: str, probabilities: str) -> None:
    labels = graph.add("ArgMax", "best_label", probabilities, axis=1, keepdims=0)
    best = graph.add("ReduceMax", "best_probability", probabilities, axes=[1], keepdims=0)
    scores = graph.add("Mul", "proposal_scores", best, objectness)
    keep = graph.add("Greater", "score_cut", scores, floats(SCORE_CUT))
    for name, rows in {"boxes": proposals, "scores": scores, "labels": labels}.items():
        graph.add_node("Compress", f"keep_{name}", [rows, keep], [name], {"axis": 0})
