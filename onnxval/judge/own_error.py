"""Own error: is a node, or a fused region, right on the inputs that its provider really gave it?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxval.arithmetic import Arithmetic
from onnxval.errors import ProviderError
from onnxval.interpreter.replay import replay
from onnxval.judge.trace import Slot, Step, Subject
from onnxval.load.model import Value, subgraphs
from onnxval.numerics.convert import to_numpy, to_torch
from onnxval.ops import Unsupported, is_random, oracle
from onnxval.ops.oracle import HALF_TYPES, Estimate
from onnxval.report import OwnError

PLAIN = Arithmetic()
PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"}
# ORT's largest fusion, attention, has five products. Through many more, an allowance would admit anything.
_MOST_PRODUCTS = 8
_LARGEST_REGION = 400
_ROUTINE = ("DequantizeLinear", "Cast", "Identity", "Shape", "Gather", "Unsqueeze", "Concat", "Reshape", "Transpose")


@dataclass
class Judgement:
    """`own` is None where the node could not be judged, and `note` then says why."""

    region: list[ir.Node] = field(default_factory=list)
    own: OwnError | None = None
    note: str | None = None
    undefined: str | None = None

    @property
    def is_wrong(self) -> bool:
        return self.own is not None and self.own.outside > 0

    @property
    def is_coarse(self) -> bool:
        """Whether low precision before a quantization moved its output, as no rounding tie could."""
        reduced = self.own is not None and self.own.precision == "low-precision"
        return reduced and self.region[-1].op_type == "QuantizeLinear"


def is_quantized(node: ir.Node) -> bool:
    return any(
        mark in node.op_type for mark in ("QuantizeLinear", "quantizeLinear", "QLinear", "Integer", "NBits", "QGemm")
    )


def main_node(region: list[ir.Node]) -> ir.Node:
    """The node by which a fused region is known: its first that does more than convert or move data."""
    working = [node for node in region if node.op_type not in _ROUTINE]
    return next((node for node in working if node.op_type != "QuantizeLinear"), (working or region[-1:])[0])


def judge(step: Step, subject: Subject, ran_on: str | None) -> Judgement:
    """Try the graph's own arithmetic first, then each reduced one that this provider is known to use here."""
    region = step.region(_LARGEST_REGION)
    nodes = [member.node for member in region if not member.constant or member is step]
    if len(region) > _LARGEST_REGION or sum(node.op_type in PRODUCTS for node in nodes) > _MOST_PRODUCTS:
        return Judgement([step.node], note="too few of the tensors before it were exposed")
    try:
        own = _check(step, region, PLAIN, subject.label)
        for arithmetic in _reduced(region, subject) if own.outside else ():
            wider = _check(step, region, arithmetic, subject.label)
            if not wider.outside:
                wider.precision = "low-precision" if arithmetic.low_precision else "tf32"
                return Judgement(nodes, wider)
    except Unsupported as error:
        return Judgement(nodes, note=str(error))
    if own.outside:
        cases = (oracle.undefined(member.node, input_estimates(member, PLAIN)) for member in region)
        return Judgement(nodes, own, undefined=next(filter(None, cases), None))
    if step.replayed and ran_on == "cpu":
        return Judgement(nodes, note=f"the oracle lacks {step.node.op_type}, and ORT CPU cannot vouch for itself")
    return Judgement(nodes, own)


def estimates_of(step: Step, arithmetic: Arithmetic = PLAIN) -> list[Estimate]:
    if arithmetic not in step.estimates:
        region = step.region(_LARGEST_REGION)
        if len(region) > _LARGEST_REGION:
            raise Unsupported("too few tensors were exposed")
        _fill(region, arithmetic)
    return step.estimates[arithmetic]


def input_estimates(step: Step, arithmetic: Arithmetic = PLAIN) -> list[Estimate | None]:
    return [slot_estimate(slot, step.device, arithmetic) if slot else None for slot in step.inputs]


def slot_estimate(slot: Slot, device: str, arithmetic: Arithmetic = PLAIN) -> Estimate:
    if slot.source is not None:
        return estimates_of(slot.source, arithmetic)[slot.position]
    return Estimate.exactly(slot.known(device), device, ir.DataType.FLOAT16 if slot.widened else None)


def slot_value(slot: Slot | None, device: str) -> Value:
    """The array that a node read or, inside a fused region, the oracle's value for it."""
    if slot is None:
        return None
    return to_numpy(slot.known(device)) if slot.source is None else _in_own_type(slot_estimate(slot, device))


def _in_own_type(estimate: Estimate) -> Value:
    held = estimate.held
    return to_numpy(held.to(HALF_TYPES[estimate.dtype]) if estimate.dtype in HALF_TYPES else held)


def _check(step: Step, region: list[Step], arithmetic: Arithmetic, label: str) -> OwnError:
    _fill(region, arithmetic)
    observed = [step.observed.get(index) for index in range(len(step.node.outputs))]
    return oracle.check(step.node, input_estimates(step, arithmetic), step.estimates[arithmetic], observed, label)


def _fill(region: list[Step], arithmetic: Arithmetic) -> None:
    for step in region:
        if arithmetic not in step.estimates:
            step.estimates[arithmetic] = _estimate(step, arithmetic)


def _estimate(step: Step, arithmetic: Arithmetic) -> list[Estimate]:
    inputs = input_estimates(step, arithmetic)
    try:
        if subgraphs(step.node):
            raise Unsupported(f"{step.node.op_type} lies inside a fused region")
        try:
            estimates = oracle.estimate(step.node, inputs, arithmetic)
        except (RuntimeError, ValueError, IndexError) as error:
            raise Unsupported(f"{step.node.op_type} cannot be computed on these inputs: {error}") from error
    except Unsupported as unsupported:
        given = [slot_estimate(slot, step.device, arithmetic) for slot in step.slots.values()]
        if is_random(step.node) or not all(estimate.is_exact for estimate in given):
            raise
        step.replayed = True
        return oracle.replayed(_replay(step, unsupported), arithmetic, step.device)
    for estimate in estimates:
        # A node without inputs, such as Constant, does not know the device.
        estimate.held = estimate.held if step.slots else to_torch(estimate.held, step.device)
    return estimates


def _replay(step: Step, cause: Unsupported) -> Sequence[Any]:
    values = {value: slot_value(slot, step.device) for value, slot in step.slots.items()}
    captured = {value.name or "": array for value, array in values.items() if subgraphs(step.node)}
    inputs = [values.get(value) if value else None for value in step.node.inputs]
    try:
        return replay(step.node, inputs, captured, libraries=step.libraries)
    except (ProviderError, ImportError):
        raise cause from None


def _reduced(region: list[Step], subject: Subject) -> list[Arithmetic]:
    spec = subject.behaves_as
    # Nothing is known of the settings behind another tool's recording.
    foreign = spec.name == "recorded"
    tf32 = spec.uses_tf32 or spec.name == "tensorrt" or foreign
    halves = any(estimate.dtype in HALF_TYPES for estimate in region[-1].estimates[PLAIN])
    quantized = spec.is_ort and any(is_quantized(step.node) for step in region)
    low = quantized or (halves and (foreign or (spec.is_ort and spec.name != "cpu")))
    return [Arithmetic(tf32=True)] * tf32 + [Arithmetic(tf32, low_precision=True)] * low
