"""Export torchvision's Mask R-CNN, untrained, with a photo as its input. Needs torchvision and scikit-image.

Usage: python scripts/export_mask_rcnn.py FOLDER [SIZE]
"""

import sys
from pathlib import Path

import numpy as np
import torch
from skimage import data
from torchvision.models.detection import maskrcnn_resnet50_fpn


def export(folder: Path, size: int) -> None:
    torch.manual_seed(0)
    photo = torch.from_numpy(data.astronaut()).permute(2, 0, 1) / 255
    image = torch.nn.functional.interpolate(photo[None], (size, size), mode="bilinear", antialias=True)[0]
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, box_score_thresh=0, min_size=size, max_size=size)
    # Untrained statistics let the activations overflow, so they are taken from the photo.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.backbone.train()(model.transform([image])[0].tensors)
    folder.mkdir(parents=True, exist_ok=True)
    names = {"input_names": ["image"], "output_names": ["boxes", "labels", "scores", "masks"]}
    torch.onnx.export(model.eval(), ([image],), folder / "mask_rcnn.onnx", dynamo=False, opset_version=17, **names)
    np.savez(folder / "mask_rcnn.npz", image=image.numpy())


if __name__ == "__main__":
    export(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 512)
