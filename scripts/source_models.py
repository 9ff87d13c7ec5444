"""Real PyTorch modules for `--source`, and their exports. Needs torchvision, timm, transformers and scikit-image.

python scripts/source_models.py FOLDER [NAME ...]
onnxval compare FOLDER/detr.dynamo.onnx --source scripts/source_models.py:detr --inputs FOLDER/detr.npy
"""

from pathlib import Path

import click
import numpy as np
import torch
from real_models.vision import coffee
from torch import nn

EXPORTERS = ("torchscript", "dynamo")


def resnet50():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision import models

    module = models.resnet50()
    module.load_state_dict(load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")))
    return module.eval()


def vit():
    """ViT-S/14, trained as DINOv2."""
    from transformers import Dinov2Model

    return Dinov2Model.from_pretrained("facebook/dinov2-small").eval()


def detr():
    from transformers import DetrForObjectDetection

    return DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()


def faster_rcnn():
    """Untrained. Its activations would die away, so the BatchNorm statistics are taken from the photo."""
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    torch.manual_seed(0)
    limits = {"box_score_thresh": 0, "rpn_post_nms_top_n_test": 30, "box_detections_per_img": 20}
    module = fasterrcnn_mobilenet_v3_large_320_fpn(weights=None, weights_backbone=None, num_classes=5, **limits)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    with torch.no_grad():
        module.backbone.train()(module.transform([torch.from_numpy(photo("faster_rcnn"))])[0].tensors)
    return module.eval()


def tiny():
    """Untrained, and small enough for PyTorch's verification to finish."""
    torch.manual_seed(0)
    blocks = (each for width in (3, 8) for each in (nn.Conv2d(width, 8, 3), nn.BatchNorm2d(8), nn.ReLU()))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)).eval()


MODULES = {each.__name__: each for each in (tiny, resnet50, vit, detr, faster_rcnn)}
OUTPUTS = {"vit": ["last_hidden_state", "pooler_output"], "detr": ["logits", "pred_boxes"]}


def photo(name):
    if name == "faster_rcnn":
        pixels = coffee(320)["pixel_values"][0]
        return (pixels - pixels.min()) / np.ptp(pixels)
    return coffee({"tiny": 32, "resnet50": 224, "vit": 112, "detr": 256}[name])["pixel_values"]


class Picked(nn.Module):
    """The usual wrapper for an export. `--source` gets the bare module."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, pixel_values):
        result = self.model(pixel_values=pixel_values)
        return tuple(result[name] for name in self.names)


def export(name, module, exporter, path=None):
    pixels = torch.from_numpy(photo(name))
    arguments = ([pixels],) if name == "faster_rcnn" else (pixels,)
    wrapped = Picked(module, OUTPUTS[name]).eval() if name in OUTPUTS else module
    options = {"opset_version": 18, "external_data": False, "output_names": OUTPUTS.get(name), "verbose": False}
    return torch.onnx.export(wrapped, arguments, path, dynamo=exporter == "dynamo", **options)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(MODULES)))
def main(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for exporter in EXPORTERS:
        for name in names or MODULES:
            np.save(folder / f"{name}.npy", photo(name))
            try:
                export(name, MODULES[name](), exporter, folder / f"{name}.{exporter}.onnx")
            except torch.onnx.OnnxExporterError as error:
                click.echo(f"{name} does not export with {exporter}: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main()
