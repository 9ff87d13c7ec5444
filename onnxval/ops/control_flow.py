"""If, Loop and Scan, in terms of a function that runs a subgraph."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxval.numerics.convert import Device, to_numpy, to_torch
from onnxval.ops.core.element_types import require
from onnxval.ops.core.evaluation import attributes
from onnxval.ops.core.record import Op, RunGraph


def run_if(node: ir.Node, inputs: Sequence[Any], run: RunGraph, device: Device) -> list[Any]:
    return run(node.attributes["then_branch" if inputs[0].item() else "else_branch"].as_graph(), [])


def run_loop(node: ir.Node, inputs: Sequence[Any], run: RunGraph, device: Device) -> list[Any]:
    body = node.attributes["body"].as_graph()
    trips, condition = [*inputs, None, None][:2]
    carried = list(inputs[2:])
    if condition is None:
        condition = _bookkeeping(True, body.inputs[1], device)
    rounds = []
    for iteration in itertools.count() if trips is None else range(trips.item()):
        # Like ONNX Runtime, obey the body's condition even where the node was given none.
        if not condition.item():
            break
        condition, *results = run(body, [_bookkeeping(iteration, body.inputs[0], device), condition, *carried])
        carried, scanned = results[: len(carried)], results[len(carried) :]
        rounds.append(scanned)
    declared = list(body.outputs)[1 + len(carried) :]
    return [*carried, *(_stack([row[i] for row in rounds], 0, value, device) for i, value in enumerate(declared))]


def run_scan(node: ir.Node, inputs: Sequence[Any], run: RunGraph, device: Device) -> list[Any]:
    require(node.version != 8, "Scan with a batch axis")
    given = attributes(node)
    body, count = given["body"], given["num_scan_inputs"]
    state, sources = list(inputs[:-count]), inputs[-count:]
    require(all(isinstance(source, torch.Tensor) for source in sources), "Scan over strings or 4-bit values")
    declared = list(body.outputs)[len(state) :]

    def layouts(side: str, length: int) -> list[tuple[int, int]]:
        axes, backwards = (given.get(f"scan_{side}_{name}", [0] * length) for name in ("axes", "directions"))
        return [(axis, -1 if backward else 1) for axis, backward in zip(axes, backwards, strict=True)]

    slices = [x.unbind(axis)[::step] for x, (axis, step) in zip(sources, layouts("input", count), strict=True)]
    rounds = []
    for elements in zip(*slices, strict=True):
        results = run(body, [*state, *elements])
        state, scanned = results[: len(state)], results[len(state) :]
        rounds.append(scanned)
    return state + [
        _stack([row[index] for row in rounds[::step]], axis, declared[index], device)
        for index, (axis, step) in enumerate(layouts("output", len(declared)))
    ]


def _bookkeeping(number: int | bool, declared: ir.Value, device: Device) -> torch.Tensor:
    """The iteration number or condition: a scalar, unless the body declares a vector of one."""
    is_vector = declared.shape is not None and len(declared.shape) == 1
    return torch.tensor([number] if is_vector else number, device=device)


def _stack(items: list[Any], axis: int, declared: ir.Value, device: Device) -> Any:
    if items:
        return torch.stack(items, axis) if isinstance(items[0], torch.Tensor) else np.stack(to_numpy(items), axis)
    require(declared.dtype is not None, "no iteration, and a scan output of unknown type")
    assert declared.dtype is not None
    shape = [dim if isinstance(dim, int) else 0 for dim in declared.shape or ()]
    shape.insert(axis % (len(shape) + 1), 0)
    return to_torch(np.empty(shape, declared.dtype.numpy()), device)


OPS = [Op("If", control_flow=run_if), Op("Loop", control_flow=run_loop), Op("Scan", control_flow=run_scan)]
