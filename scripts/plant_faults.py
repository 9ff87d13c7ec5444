"""Plant seeded faults early, midway and late in models, and count those found and the nodes falsely blamed.

Usage: python scripts/plant_faults.py [MODEL.onnx ...]     (inputs are read from MODEL.npz)
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
import onnx_ir as ir
import torch

import onnxval
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import Model, load_model
from onnxval.ops import evaluate
from onnxval_models.registry import DETECTOR, build_example

ARITHMETIC = (
    "Conv",
    "ConvTranspose",
    "MatMul",
    "Gemm",
    "Resize",
    "RoiAlign",
    "InstanceNormalization",
    "LayerNormalization",
)
NORMALISATIONS = ("InstanceNormalization", "LayerNormalization")
# Below this variance, an epsilon of 1e-3 in place of 1e-5 matters.
LOW_VARIANCE = 1e-2


@dataclass
class Site:
    """A node as the faulty kernel meets it."""

    node: ir.Node
    inputs: list[Any]
    y: torch.Tensor
    seed: int


def gain(site: Site) -> torch.Tensor:
    return site.y * 1.0001


def one_element(site: Site, value: float | None = None) -> torch.Tensor:
    y = site.y.clone(memory_format=torch.contiguous_format)
    index = int(np.random.default_rng(site.seed).integers(y.numel()))
    y.view(-1)[index] += 0.01 * float(y.abs().max()) if value is None else value
    return y


def half_pixel_shift(site: Site) -> torch.Tensor:
    return (site.y + torch.cat([site.y[..., 1:], site.y[..., -1:]], -1)) / 2


def wrong_epsilon(site: Site) -> torch.Tensor:
    attributes = [a for a in site.node.attributes.values() if a.name != "epsilon"] + [ir.AttrFloat32("epsilon", 1e-3)]
    node = ir.Node("", site.node.op_type, [None] * len(site.inputs), attributes, version=site.node.version)
    return evaluate(node, site.inputs)[0]


def swapped_channels(site: Site) -> torch.Tensor:
    return site.y[:, [1, 0, *range(2, site.y.shape[1])]]


def wrong_shape(site: Site) -> torch.Tensor:
    return site.y[..., :-1]


Fault = Callable[[Site], torch.Tensor]
FAULTS: dict[str, tuple[Fault, Callable[[Site], bool]]] = {
    "gain of 1.0001": (gain, lambda site: True),
    "one wrong element": (one_element, lambda site: True),
    "half-pixel shift": (half_pixel_shift, lambda site: site.y.ndim == 4),
    "wrong epsilon": (
        wrong_epsilon,
        lambda site: site.node.op_type in NORMALISATIONS and site.inputs[0].var() < LOW_VARIANCE,
    ),
    "swapped channels": (swapped_channels, lambda site: site.y.ndim > 1 and site.y.shape[1] > 1),
    "NaN": (lambda site: one_element(site, float("nan")), lambda site: True),
    "wrong shape": (wrong_shape, lambda site: site.y.shape[-1] > 1),
}


def ladder(seed: int) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Three stages of Conv, InstanceNormalization on low-variance data, Relu and Resize."""
    rng = np.random.default_rng(seed)
    lines, weights = [], {"scales": np.float32([1, 1, 1.25, 1.25])}
    for stage in range(3):
        weights[f"w{stage}"] = rng.normal(0, 1e-3, (8, 8, 3, 3)).astype(np.float32)
        weights[f"gamma{stage}"], weights[f"beta{stage}"] = rng.uniform(0.5, 1.5, (2, 8)).astype(np.float32)
        lines += [
            f"[conv{stage}] a{stage} = Conv<pads=[1,1,1,1]>(x{stage}, w{stage})",
            f"[norm{stage}] b{stage} = InstanceNormalization(a{stage}, gamma{stage}, beta{stage})",
            f"[relu{stage}] c{stage} = Relu(b{stage})",
            f'[resize{stage}] x{stage + 1} = Resize<mode="linear">(c{stage}, , scales)',
        ]
    header = '<ir_version: 10, opset_import: ["": 18]> ladder (float[1,8,16,16] x0) => (float[1,8,H,W] x3)'
    model = onnx.parser.parse_model(f"{header} {{ {' '.join(lines)} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model, {"x0": rng.standard_normal((1, 8, 16, 16)).astype(np.float32)}


def find_sites(model: Model, inputs: dict[str, np.ndarray], seed: int) -> dict[str, list[ir.Node]]:
    """For each fault, the nodes at which it applies and changes something."""
    sites: dict[str, list[ir.Node]] = {kind: [] for kind in FAULTS}
    read = {value for node in model.graph if node.op_type in ARITHMETIC for value in node.inputs[:1]}
    values = {value: torch.from_numpy(inputs[value.name]) for value in model.graph.inputs if value.name in inputs}
    for node, outputs in Interpreter(model).steps(inputs):
        values |= {value: output for value, output in zip(node.outputs, outputs, strict=True) if value in read}
        if node.op_type in ARITHMETIC and node.inputs[0] in values and outputs[0].any():
            site = Site(node, [values[node.inputs[0]]], outputs[0], seed)
            for kind, (fault, applies) in FAULTS.items():
                if applies(site) and (fault is wrong_epsilon or not torch.equal(fault(site), site.y)):
                    sites[kind].append(node)
    return sites


def blamed(model: Model, inputs: dict[str, np.ndarray], planted: dict[ir.Node, Fault], seed: int) -> list[str]:
    nodes = {node.name: node for node in model.graph}
    op_types = {node.op_type for node in planted} or {next(n.op_type for n in model.graph if n.op_type in ARITHMETIC)}

    def kernel(*given: Any, node_name: str, **attributes: Any) -> torch.Tensor:
        node = nodes[node_name]
        y = evaluate(node, given)[0]
        return planted[node](Site(node, list(given), y, seed)) if node in planted else y

    report = onnxval.compare(model, ["cpu", "triton"], inputs, kernels=dict.fromkeys(op_types, kernel), explain=False)
    return report.comparisons[0].faults


def trials(sites: dict[str, list[ir.Node]], seed: int) -> Iterator[tuple[str, dict[ir.Node, Fault]]]:
    rng = np.random.default_rng(seed)
    yield "none", {}
    for kind, nodes in sites.items():
        for third in np.array_split(np.arange(len(nodes)), 3):
            if third.size:
                yield kind, {nodes[rng.choice(third)]: FAULTS[kind][0]}
    nodes = sites["gain of 1.0001"]
    for _ in range(3):
        first, second = (nodes[index] for index in sorted(rng.choice(len(nodes), 2, replace=False)))
        yield "two at once", {first: one_element, second: gain}


def measure(model: Model, inputs: dict[str, np.ndarray], seed: int) -> Iterator[tuple[str, set[str], set[str]]]:
    """For each trial: the kind of fault, the nodes planted, and the nodes blamed."""
    for kind, planted in trials(find_sites(model, inputs, seed), seed):
        yield kind, {node.name or "" for node in planted}, set(blamed(model, inputs, planted, seed))


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--seed", default=0, show_default=True)
def main(paths: tuple[Path, ...], seed: int) -> None:
    detector = build_example(DETECTOR, seed)
    subjects = {"ladder": ladder(seed), DETECTOR: (detector.model, detector.inputs)}
    subjects |= {path.stem: (path, dict(np.load(path.with_suffix(".npz")))) for path in paths}
    runs, planted, found, alarms = Counter(), Counter(), Counter(), Counter()
    for name, (source, inputs) in subjects.items():
        for kind, expected, actual in measure(load_model(source), inputs, seed):
            runs[kind] += 1
            planted[kind] += len(expected)
            found[kind] += len(expected & actual)
            alarms[kind] += bool(actual - expected)
            if actual != expected:
                click.echo(f"{name}, {kind}: planted at {sorted(expected)}, blamed {sorted(actual)}")
    click.echo(f"{'fault':<20}{'found':>10}{'runs with a false alarm':>26}")
    for kind in runs:
        click.echo(f"{kind:<20}{f'{found[kind]}/{planted[kind]}':>10}{f'{alarms[kind]}/{runs[kind]}':>26}")
    click.echo(f"found {found.total() / planted.total():.1%}, false alarms {alarms.total() / runs.total():.1%}")
    sys.exit(found != +planted or alarms.total() > 0)


if __name__ == "__main__":
    main()
