"""Write CenterFace at some size as OUTPUT.onnx, and as OUTPUT_int8.onnx, calibrated on the first 20 of IMAGES."""

from __future__ import annotations

import click
import onnx
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from onnxval.load.model import load_model
from onnxval.load.samples import open_samples


class Images(CalibrationDataReader):
    def __init__(self, model: onnx.ModelProto, folder: str, preprocess: str):
        self._entries = open_samples(load_model(model), folder, iterations=20, preprocess=preprocess).entries()

    def get_next(self) -> dict | None:
        return next((entry.read().arrays for entry in self._entries), None)


def resized(model: onnx.ModelProto, side: int) -> onnx.ModelProto:
    for dimension in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dimension.dim_value = side
    grid = next(each for each in model.graph.initializer if each.name == "grid")
    grid.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(grid)[..., : side // 4, : side // 4], grid.name))
    del model.graph.value_info[:]
    return model


@click.command(help=__doc__)
@click.argument("model")
@click.argument("images")
@click.argument("output")
@click.option("--preprocess", default="letterbox,scale=1", show_default=True, help="Without scale=1 the twin is dead.")
@click.option("--side", default=512, show_default=True, help="A multiple of 32, up to 512.")
def main(model: str, images: str, output: str, preprocess: str, side: int) -> None:
    small = resized(onnx.load(model), side)
    onnx.save(small, f"{output}.onnx")
    quantize_static(
        small,
        f"{output}_int8.onnx",
        Images(small, images, preprocess),
        op_types_to_quantize=["Conv"],
        per_channel=True,
        reduce_range=True,
        activation_type=QuantType.QUInt8,
    )


if __name__ == "__main__":
    main()
