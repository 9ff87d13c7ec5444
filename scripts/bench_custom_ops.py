"""Time the three onnxval operators on a GPU, as Triton kernels and as their ONNX expansions on ONNX Runtime CUDA.

    python scripts/bench_custom_ops.py

Where Resize or GridSample can do a row's job, if not to the bit, that shorter graph is timed as well.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from bench_timing import device_milliseconds, floor_milliseconds, milliseconds, ort_cuda_milliseconds

from onnxval_models.functions import IR_VERSION, OPSET, call_model
from onnxval_ops.instance_norm_infer import instance_norm_infer
from onnxval_ops.preprocess import preprocess
from onnxval_ops.warp_perspective import warp_perspective

LAUNCHERS: dict[str, Callable[..., Any]] = {
    "Preprocess": preprocess,
    "WarpPerspective": warp_perspective,
    "InstanceNormInfer": instance_norm_infer,
}
SIZE = (640, 640)
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

WITH_RESIZE = """(uint8[N, H, W, 3] images) => (float[N, 3, 640, 640] y)
    <int64[2] content = {%d, 640}, int64[8] margins = {0, 0, %d, 0, 0, 0, %d, 0}, float grey = {114}, float by = {255},
     float[3, 1, 1] mean = {0.485, 0.456, 0.406}, float[3, 1, 1] std = {0.229, 0.224, 0.225}> {
    planar = Transpose<perm = [0, 3, 1, 2]>(images)
    levels = Cast<to = 1>(planar)
    shape = Shape<end = 2>(levels)
    sizes = Concat<axis = 0>(shape, content)
    resized = Resize<mode = "linear">(levels, , , sizes)
    padded = Pad(resized, margins, grey)
    scaled = Div(padded, by)
    centred = Sub(scaled, mean)
    y = Div(centred, std)
}"""
WITH_GRID_SAMPLE = """(float[8, 3, 1080, 1920] images, float[8, 3, 3] matrices, float[3, 409600] pixels)
    => (float[8, 3, 640, 640] y)
    <int64[2] first = {0, 1}, int64[1] last = {2}, int64[4] shape = {8, 640, 640, 2},
     float[2, 1] half = {959.5, 539.5}, float one = {1}> {
    upper = Gather<axis = 1>(matrices, first)
    lower = Gather<axis = 1>(matrices, last)
    scaled = Div(upper, half)
    projected = MatMul(scaled, pixels)
    depth = MatMul(lower, pixels)
    divided = Div(projected, depth)
    centred = Sub(divided, one)
    pairs = Transpose<perm = [0, 2, 1]>(centred)
    grid = Reshape(pairs, shape)
    y = GridSample<mode = "%s", align_corners = 1>(images, grid)
}"""


@dataclass
class Row:
    op_type: str
    title: str
    inputs: dict[str, torch.Tensor]
    attributes: dict[str, Any]
    shortcut: str | None = None


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    frames = torch.randint(256, (8, 1080, 1920, 3), dtype=torch.uint8, device="cuda")
    for count, resize, content in ((8, "letterbox", 360), (8, "stretch", 640), (1, "letterbox", 360)):
        margin = (SIZE[0] - content) // 2
        title = f"{resize}, {count}×1080×1920×3"
        attributes = {"size": SIZE, "resize": resize, **IMAGENET}
        yield Row("Preprocess", title, {"images": frames[:count]}, attributes, WITH_RESIZE % (content, margin, margin))

    tilt = torch.eye(3) + 0.2 * (torch.rand(8, 3, 3) - 0.5)
    matrices = (torch.tensor([[1920.0], [1080], [1]]) * tilt / torch.tensor([SIZE[1], SIZE[0], 1])).cuda()
    planar = {"images": frames.permute(0, 3, 1, 2).contiguous().float(), "matrices": matrices}
    for interpolation, mode in (("nearest", "nearest"), ("linear", "bilinear"), ("cubic", "bicubic"), ("lanczos4", "")):
        title = f"{interpolation}, float32 8×3×1080×1920"
        attributes = {"size": SIZE, "interpolation": interpolation}
        yield Row("WarpPerspective", title, planar, attributes, WITH_GRID_SAMPLE % mode if mode else None)
    interleaved = {"images": frames, "matrices": matrices}
    attributes = {"size": SIZE, "layout": "NHWC", "border": "reflect101"}
    yield Row("WarpPerspective", "linear, reflect101, uint8 8×1080×1920×3", interleaved, attributes)

    shapes = {"x": (8, 64, 256, 256), "mean": (8, 64), "variance": (8, 64), "gamma": (64,), "beta": (64,)}
    statistics = {name: torch.rand(shape, device="cuda") for name, shape in shapes.items()}
    yield Row("InstanceNormInfer", "float32 8×64×256×256", statistics, {})


def shortcut_milliseconds(text: str, inputs: dict[str, torch.Tensor], output: torch.Tensor) -> float:
    model = onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}]> shortcut {text}')
    y, x = torch.meshgrid(*(torch.arange(side, device="cuda").float() for side in SIZE), indexing="ij")
    known = inputs | {"pixels": torch.stack([x, y, torch.ones_like(x)]).reshape(3, -1)}
    return ort_cuda_milliseconds(model, {spec.name: known[spec.name] for spec in model.graph.input}, [output])


def measure(row: Row) -> str:
    launcher = LAUNCHERS[row.op_type]
    results = launcher(**row.inputs, **row.attributes)
    results = results if isinstance(results, tuple) else (results,)
    call = functools.partial(launcher, **row.inputs, **row.attributes, out=results[0])
    kernel = milliseconds(call)
    model = call_model(row.op_type, {name: value.cpu().numpy() for name, value in row.inputs.items()}, **row.attributes)
    expected = [torch.empty_like(result) for result in results]
    expansion = ort_cuda_milliseconds(model, row.inputs, expected)
    on_device = ort_cuda_milliseconds(model, row.inputs, expected, device_milliseconds) / device_milliseconds(call)
    difference = (results[0].float() - expected[0].float()).abs().max().item()
    shortcut = f"{shortcut_milliseconds(row.shortcut, row.inputs, expected[0]):.3f}" if row.shortcut else ""
    floor = floor_milliseconds(*row.inputs.values(), *results)
    return (
        f"| {row.op_type}, {row.title} | {kernel:.3f} | {expansion:.3f} | {expansion / kernel:.1f}× "
        f"| {on_device:.1f}× | {shortcut} | {floor:.3f} | {difference:.2g} |"
    )


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU and onnxruntime-gpu")
    print(f"{torch.cuda.get_device_name()}; images go to {SIZE[0]}×{SIZE[1]}\n")
    print(
        "| Operator | Triton ms | Expansion ms | Speed-up | On the device | Shorter graph ms | Floor ms | Difference |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for row in rows():
        print(measure(row), flush=True)


if __name__ == "__main__":
    main()
