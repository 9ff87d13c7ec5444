"""Time the exact kernels on a GPU beside ONNX Runtime CUDA, torch and the memory floor, and check them against ORT CPU.

    python scripts/bench_kernels.py [--standard-only]

Needs onnxruntime-gpu and torchvision. Exits with 1 if a kernel is not as exact as docs/kernels.md says.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import bench_custom_ops
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from bench_timing import bandwidth, device_milliseconds, floor_milliseconds, milliseconds, ort_cuda_milliseconds

from onnxval_ops.grid_sample import grid_sample
from onnxval_ops.instance_norm import instance_norm
from onnxval_ops.resize import resize
from onnxval_ops.roi_align import roi_align

randn = functools.partial(torch.randn, device="cuda")
rand = functools.partial(torch.rand, device="cuda")


@dataclass
class Row:
    title: str
    op_type: str
    launcher: Callable[..., torch.Tensor]
    inputs: list[torch.Tensor | None]  # one on the host is a constant of the model
    attributes: dict[str, Any]
    peer: Callable[..., torch.Tensor]  # torch's version, which takes the same inputs
    opset: int = 18

    def run(self) -> torch.Tensor:
        return self.launcher(*self.inputs, **self.attributes)

    def feeds(self) -> dict[str, torch.Tensor]:
        return {f"x{i}": value for i, value in enumerate(self.inputs) if value is not None and value.is_cuda}

    def model(self) -> onnx.ModelProto:
        names = ["" if value is None else f"x{i}" for i, value in enumerate(self.inputs)]
        types = {torch.float32: onnx.TensorProto.FLOAT, torch.int64: onnx.TensorProto.INT64}
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(self.op_type, names, ["y"], **self.attributes)],
            self.op_type,
            [onnx.helper.make_tensor_value_info(name, types[x.dtype], x.shape) for name, x in self.feeds().items()],
            [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
            [
                onnx.numpy_helper.from_array(value.numpy(), name)
                for name, value in zip(names, self.inputs, strict=True)
                if value is not None and value.is_cpu
            ],
        )
        return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", self.opset)])


def roi_align_row() -> Row:
    import torchvision

    sides = rand(1000, 2) * 160
    corners = rand(1000, 2) * (torch.tensor([1216, 800], device="cuda") - sides)
    rois = torch.cat([corners, corners + sides], dim=1)
    indexed = F.pad(rois, (1, 0))
    return Row(
        "RoiAlign, 1×256×200×304, 1,000 ROIs, 7×7",
        "RoiAlign",
        roi_align,
        [randn(1, 256, 200, 304), rois, torch.zeros(1000, dtype=torch.int64, device="cuda")],
        {"output_height": 7, "output_width": 7, "sampling_ratio": 2, "spatial_scale": 0.25},
        lambda x, *_: torchvision.ops.roi_align(x, indexed, 7, spatial_scale=0.25, sampling_ratio=2, aligned=True),
    )


def resize_row(mode: str, shape: tuple[int, ...], size: tuple[int, int]) -> Row:
    torch_mode = {"nearest": "nearest-exact", "linear": "bilinear", "cubic": "bicubic"}[mode]
    return Row(
        f"Resize {mode}, {_times(shape)} → {_times(size)}",
        "Resize",
        resize,
        [randn(shape), None, None, torch.tensor([*shape[:2], *size])],
        {"mode": mode},
        lambda x, *_: F.interpolate(x, size, mode=torch_mode),
    )


def instance_norm_row(shape: tuple[int, ...]) -> Row:
    return Row(
        f"InstanceNormalization, {_times(shape)}",
        "InstanceNormalization",
        instance_norm,
        [randn(shape), randn(shape[1]), randn(shape[1])],
        {},
        lambda x, scale, bias: F.instance_norm(x, weight=scale, bias=bias),
    )


def grid_sample_row() -> Row:
    return Row(
        "GridSample bilinear, 8×64×256×256, random grid",
        "GridSample",
        grid_sample,
        [randn(8, 64, 256, 256), rand(8, 256, 256, 2) * 2 - 1],
        {"mode": "bilinear"},
        functools.partial(F.grid_sample, align_corners=False),
    )


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    yield roi_align_row()
    yield resize_row("linear", (8, 256, 100, 152), (200, 304))
    yield resize_row("linear", (8, 3, 1080, 1920), (640, 640))
    yield resize_row("nearest", (8, 256, 100, 152), (200, 304))
    yield resize_row("cubic", (8, 64, 100, 152), (200, 304))
    yield instance_norm_row((8, 64, 256, 256))
    yield instance_norm_row((1, 32, 1024, 1024))
    yield grid_sample_row()


def _times(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def exactness(row: Row, result: torch.Tensor) -> tuple[bool, str]:
    """Whether the result keeps the kernel's contract with ORT CPU, and the evidence."""
    session = onnxruntime.InferenceSession(row.model().SerializeToString(), providers=["CPUExecutionProvider"])
    feeds = {name: value.cpu().numpy() for name, value in row.feeds().items()}
    on_cpu = torch.from_numpy(session.run(None, feeds)[0]).cuda()
    if row.op_type == "InstanceNormalization":
        exact = row.peer(*(value.double() for value in row.feeds().values()))
        ours, theirs = ((y - exact).abs().max().item() for y in (result, on_cpu))
        return ours <= theirs, f"{ours:.1e} from float64; ORT CPU {theirs:.1e}"
    differing = int((result.view(torch.int32) != on_cpu.view(torch.int32)).sum())
    return not differing, f"{differing:,} elements differ" if differing else "same bits"


def measure(row: Row) -> tuple[float, float, bool]:
    """Prints the row; returns its speed-up over ORT CUDA by each timer, and whether it is exact."""
    result = row.run()
    exact, evidence = exactness(row, result)
    timers = (milliseconds, device_milliseconds)
    kernel = [timer(row.run) for timer in timers]
    ort = [ort_cuda_milliseconds(row.model(), row.feeds(), [result], timer) for timer in timers]
    peer = [timer(lambda: row.peer(*row.inputs)) for timer in timers]
    times = " | ".join(f"{first:.3f} ({second:.3f})" for first, second in (kernel, ort, peer))
    floor = floor_milliseconds(*row.feeds().values(), result)
    speedup, on_device = ort[0] / kernel[0], ort[1] / kernel[1]
    print(f"| {row.title} | {times} | {floor:.3f} | {speedup:.2f}× ({on_device:.2f}×) | {evidence} |", flush=True)
    return speedup, on_device, exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--standard-only", action="store_true", help="leave out the onnxval-domain operators")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU, onnxruntime-gpu and torchvision")
    print(f"{torch.cuda.get_device_name()}; onnxruntime {onnxruntime.__version__}, torch {torch.__version__}")
    print("Medians of do_bench; in brackets, with the host kept ahead of the GPU.")
    print(f"The floor moves every input and output once, at the {bandwidth() / 1e12:.1f} TB/s of a copy.\n")
    print("| Operator, float32 | Triton ms | ORT CUDA ms | torch ms | Floor ms | Over ORT CUDA | Against ORT CPU |")
    print("|---|---|---|---|---|---|---|")
    speedups, on_device, exact = zip(*map(measure, rows()), strict=True)
    print(f"\nGeometric mean: {geometric_mean(speedups):.2f}× ({geometric_mean(on_device):.2f}×) ORT CUDA\n")
    if not arguments.standard_only:
        bench_custom_ops.main()
    if not all(exact):
        raise SystemExit("a kernel is not exact: see the last column")


if __name__ == "__main__":
    main()
