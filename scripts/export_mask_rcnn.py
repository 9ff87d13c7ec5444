"""Export torchvision's Mask R-CNN, untrained, with a photo as its input. Needs torchvision."""

from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image
from torchvision.models.detection import maskrcnn_resnet50_fpn


@click.command(help=__doc__)
@click.argument("photo", type=click.Path(exists=True, dir_okay=False))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--size", default=512, show_default=True)
@click.option("--proposals", default=1000, show_default=True, help="Each becomes 90 boxes in the last NMS.")
def export(photo: str, folder: Path, size: int, proposals: int) -> None:
    torch.manual_seed(0)
    image = torch.from_numpy(np.array(Image.open(photo).convert("RGB").resize((size, size)))).permute(2, 0, 1) / 255
    limits = {"min_size": size, "max_size": size, "box_score_thresh": 0, "rpn_post_nms_top_n_test": proposals}
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, **limits)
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
    export()
