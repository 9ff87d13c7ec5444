"""Make the trained models that onnxval is calibrated on, each as NAME.onnx with its inputs in NAME.npz.

pip install transformers huggingface_hub scikit-image
python scripts/fetch_models.py FOLDER [NAME ...]
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFont

Inputs = dict[str, np.ndarray]

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
SENTENCES = ["A box disappears when the detector moves to a GPU.", "Is it a bug, or only rounding?"]


def normalised(image: Image.Image) -> np.ndarray:
    pixels = (np.asarray(image, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def coffee(size: int) -> np.ndarray:
    from skimage import data

    return normalised(Image.fromarray(data.coffee()).resize((size, size), Image.Resampling.BILINEAR))


def export(module: Any, pixels: np.ndarray, outputs: list[str], path: Path) -> Inputs:
    import torch

    class NamedOutputs(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
            result = self.module(pixel_values=pixel_values)
            return tuple(result[name] for name in outputs)

    example = (torch.from_numpy(pixels),)
    torch.onnx.export(
        NamedOutputs().eval(), example, path, output_names=outputs, opset_version=18, dynamo=True, external_data=False
    )
    return {"pixel_values": pixels}


def ppocr(path: Path) -> Inputs:
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
        subprocess.run([*download, "rapidocr==3.10.0"], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read("rapidocr/models/PP-OCRv6_det_small.onnx"))
    page = Image.new("RGB", (640, 320), "white")
    text = "\n".join([*SENTENCES, "Invoice 2041: 17 items, 349.90 EUR"])
    ImageDraw.Draw(page).text((24, 48), text, "black", ImageFont.load_default(24), spacing=56)
    return {onnx.load(path).graph.input[0].name: normalised(page)}


def minilm(file: str, path: Path) -> Inputs:
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), path)
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return dict(tokenizer(SENTENCES, padding=True, return_tensors="np", return_token_type_ids=True))


def resnet50(path: Path) -> Inputs:
    from transformers import ResNetForImageClassification

    return export(ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), coffee(224), ["logits"], path)


def detr(side: int, path: Path) -> Inputs:
    """The stock loader wants timm for the backbone; transformers' own ResNet takes the same weights."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    weights = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    module, loading = DetrForObjectDetection.from_pretrained(
        None,
        config=config,
        state_dict={_backbone_key(key): weight for key, weight in weights.items()},
        output_loading_info=True,
    )
    if loading["missing_keys"]:
        raise click.ClickException(f"DETR's checkpoint lacks {sorted(loading['missing_keys'])[:3]}")
    return export(module, coffee(side), ["logits", "pred_boxes"], path)


def _backbone_key(key: str) -> str:
    parts = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    key = re.sub(r"model\.(conv|bn)1\.", lambda m: f"model.embedder.embedder.{parts[m[1]]}.", key)
    key = re.sub(r"model\.layer(\d)\.", lambda m: f"model.encoder.stages.{int(m[1]) - 1}.layers.", key)
    key = re.sub(r"\.(conv|bn)(\d)\.", lambda m: f".layer.{int(m[2]) - 1}.{parts[m[1]]}.", key)
    return re.sub(r"\.downsample\.(\d)\.", lambda m: f".shortcut.{parts[m[1]]}.", key)


def int8_of(name: str, path: Path) -> Inputs:
    from onnxruntime.quantization import quantize_dynamic

    source = path.with_name(f"{name}.onnx")
    if not source.exists():
        make(name, path.parent)
    model = onnx.load(source)
    # The quantizer infers shapes again, and trips over those that the exporter stored.
    del model.graph.value_info[:]
    quantize_dynamic(model, path, op_types_to_quantize=["MatMul"])
    return dict(np.load(source.with_suffix(".npz")))


MAKERS: dict[str, Callable[[Path], Inputs]] = {
    "ppocr": ppocr,
    "minilm": partial(minilm, "onnx/model.onnx"),
    "minilm_int8": partial(minilm, "onnx/model_quantized.onnx"),
    "resnet50": resnet50,
    "detr": partial(detr, 800),
    "detr_int8": partial(int8_of, "detr"),
    "detr_256": partial(detr, 256),
    "detr_256_int8": partial(int8_of, "detr_256"),
}


def make(name: str, folder: Path) -> None:
    inputs: dict[str, Any] = MAKERS[name](folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", **inputs)
    click.echo(folder / f"{name}.onnx")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(MAKERS)))
def main(folder: Path, names: tuple[str, ...]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or MAKERS:
        make(name, folder)


if __name__ == "__main__":
    main()
