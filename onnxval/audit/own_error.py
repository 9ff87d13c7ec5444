"""Own error: is a node, or a fused region, right on the inputs that its runtime really gave it?"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import onnx_ir as ir

from onnxval.arithmetic import FORMATS, PLAIN, Arithmetic
from onnxval.audit.departures import known_departure
from onnxval.audit.findings import Finding, Region, Right, Unknown, Wrong
from onnxval.audit.formats import beyond_format, shows_format
from onnxval.audit.steps import Slot, Step
from onnxval.errors import ProviderError
from onnxval.interpreter.replay import replay
from onnxval.load.model import Value, subgraphs
from onnxval.numerics.convert import to_numpy, to_torch
from onnxval.numerics.difference import heat_map
from onnxval.ops import Trait, Unsupported, is_random, op_of, oracle
from onnxval.ops.oracle import HALF_TYPES, Estimate
from onnxval.report import OwnError
from onnxval.runtimes import Runtime
from onnxval.runtimes.session import FOLDED, ORT_CPU, UNRECORDED, USER_KERNEL

# ORT's largest fusion, attention, has five products. Through many more, an allowance would admit anything.
_MOST_PRODUCTS = 8
LARGEST_REGION = 400
# A widened allowance is within this factor of the plain one times its widening.
_CLEAR = 2.5
# As relative L2: more than any format's rounding adds in one region.
_BEYOND_FORMATS = 0.05
_FORMAT_OF: dict[ir.DataType | None, str] = {ir.DataType.FLOAT16: "f16", ir.DataType.BFLOAT16: "bf16"}
_MAYBE_ORT_CPU = {ORT_CPU, FOLDED, UNRECORDED}
_TOO_LARGE = "the runtime shows too few of the tensors before it"


def main_node(nodes: Sequence[ir.Node]) -> ir.Node:
    """The node by which a fused region is known: its first that does more than convert or move data."""
    if len(nodes) == 1:
        return nodes[0]
    routine = Trait.CONVERTS | Trait.MOVES_DATA | Trait.READS_SHAPE
    working = (node for node in nodes if not op_of(node).has(routine))
    quantizers = (node for node in nodes if op_of(node).has(Trait.QUANTIZES))
    return next(working, None) or next(quantizers, nodes[-1])


def region_of(nodes: Sequence[ir.Node], prefix: str = "") -> Region:
    main, tensors = main_node(nodes), tuple(value.name or "" for value in nodes[-1].outputs)
    return Region(tuple(f"{prefix}{node.name}" for node in nodes), f"{prefix}{main.name}", main.op_type, tensors)


class Judging:
    """The judgement of one region. `members` ends with the step whose outputs were seen.

    On a GPU the work is only started here, so that the `screens` of many regions can be fetched with one wait.
    Nothing that goes wrong can come out as Right.
    """

    def __init__(self, members: list[Step], region: Region, runtime: Runtime, ran_on: Callable[[Step], str]):
        self._members, self._region, self._runtime, self._ran_on = members, region, runtime, ran_on
        self._products = sum(op_of(step.node).has(Trait.PRODUCT) and not step.constant for step in members)
        self._is_too_large = len(members) > LARGEST_REGION or self._products > _MOST_PRODUCTS
        # Where TF32 is in use, float32's allowance would nearly always be computed in vain.
        reduced = runtime.reduced_arithmetic(False, False) if self._products else []
        self._likeliest = reduced[0] if reduced and reduced[0].storage is None else PLAIN
        self._first: oracle.Check | Exception | None = None
        try:
            self._first = None if self._is_too_large else _check(members, self._likeliest)
        except Exception as error:
            self._first = error
        self.screens = self._first.screens if isinstance(self._first, oracle.Check) else []

    def finding(self) -> Finding:
        if self._is_too_large:
            return Unknown(self._region, _TOO_LARGE)
        try:
            own = self._own_error()
            if own.outside or own.format:
                fitting, is_shown = self._undeclared_format(own)
                own = fitting if fitting and is_shown else own
                if own.outside:
                    return dataclasses.replace(_wrong(self._members, self._region, own, self._ran_on), fitting=fitting)
            if doubt := self._beyond_format(own):
                return Unknown(self._region, doubt, suspect=own)
        except Unsupported as error:
            return Unknown(self._region, str(error))
        except Exception as error:
            return Unknown(self._region, oracle_failure(error), failed=True)
        for step in self._members:
            if step.replayed and not step.constant and _MAYBE_ORT_CPU & {*self._ran_on(step).split(" or ")}:
                return Unknown(self._region, f"{step.replayed}, and ORT CPU cannot vouch for itself")
        return Right(self._region, own)

    def _own_error(self) -> OwnError:
        """The graph's own arithmetic counts if it is met, and else the finest reduced one that the runtime may use."""
        members, first, label = self._members, self._first, str(self._runtime)
        if self._likeliest == PLAIN:
            if not isinstance(first, oracle.Check):
                raise first or AssertionError
            own = first.result(label)
        elif isinstance(first, oracle.Check) and _settles(first, own := first.result(label)):
            return dataclasses.replace(own, format="tf32") if own.precision == "tf32" else own
        else:
            own = _check(members, PLAIN).result(label)
        if not own.outside:
            return own
        quantized = any(op_of(step.node).has(Trait.QUANTIZED) for step in members)
        halves = any(estimate.dtype in HALF_TYPES for estimate in members[-1].estimates[PLAIN])
        for arithmetic in self._runtime.reduced_arithmetic(quantized, halves):
            wider = _check(members, arithmetic).result(label)
            if not wider.outside:
                return _under(arithmetic, wider)
            # A fault is described against the allowance of the format that the side declares.
            own = wider if arithmetic.storage and not arithmetic.low_precision else own
        return own

    def _undeclared_format(self, own: OwnError) -> tuple[OwnError | None, bool]:
        """The error under a format whose allowance it meets, and whether that format has left its mark."""
        members, finest = self._members, None
        if self._runtime.precision or own.difference.mismatch or own.difference.relative_l2 > _BEYOND_FORMATS:
            return None, False
        for name in [*["tf32"] * bool(self._products), "f16", "bf16"]:
            # Where a format cannot be tried, the region stays wrong.
            with suppress(Unsupported):
                wider = _check(members, Arithmetic.of(name)).result(own.provider)
                if not wider.outside:
                    fitting = dataclasses.replace(_under(Arithmetic.of(name), wider), undeclared=True)
                    if shows_format(members, estimates_of(members[-1]), name):
                        return fitting, True
                    finest = finest or (None if self._beyond_format(fitting) else fitting)
        return finest, False

    def _beyond_format(self, own: OwnError) -> str | None:
        """Not where more is at work than can be imitated: float16 sums, int8, or a library's Winograd in TF32."""
        members, name = self._members, own.format
        if self._runtime.kernels is not None and self._ran_on(members[-1]) == USER_KERNEL:
            # A kernel is also held to the half type that the graph itself has.
            made = (each.dtype for each in estimates_of(members[-1]))
            name = name or next(filter(None, map(_FORMAT_OF.get, made)), None)
        elif name == "tf32" or not (self._products or len(members) > 1):
            return None
        if name is None:
            return None
        quantized = any(op_of(step.node).has(Trait.QUANTIZED) for step in members)
        if any(each.low_precision for each in self._runtime.reduced_arithmetic(quantized, False)):
            return None
        return beyond_format(members, estimates_of(members[-1]), own, name)


def _under(arithmetic: Arithmetic, own: OwnError) -> OwnError:
    precision = "tf32" if arithmetic.format == "tf32" else "low-precision"
    return dataclasses.replace(own, precision=precision, format=arithmetic.format)


def _settles(check: oracle.Check, own: OwnError) -> bool:
    """Whether an error within a widened allowance is clearly inside the plain one, or clearly needs the wider."""
    widening = max(estimate.widening for estimate in check.estimates)
    plain_share = own.allowance_used * widening
    needs_it = plain_share > _CLEAR and own.precision is not None
    return not own.outside and (widening == 1 or plain_share < 1 / _CLEAR or needs_it)


def oracle_failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"recomputing it in float64 failed ({type(error).__name__}{': ' * bool(first_line)}{first_line})"


def _check(members: list[Step], arithmetic: Arithmetic) -> oracle.Check:
    _fill(members, arithmetic)
    step = members[-1]
    observed = [step.observed.get(index) for index in range(len(step.node.outputs))]
    inputs = input_estimates(step, arithmetic) if op_of(step.node).choice else []
    return oracle.Check(step.node, inputs, step.estimates[arithmetic], observed)


def _wrong(members: list[Step], region: Region, own: OwnError, ran_on: Callable[[Step], str]) -> Wrong:
    step, position = members[-1], region.tensors.index(own.difference.tensor)
    cases = (oracle.undefined(member.node, input_estimates(member)) for member in members)
    drawn = heat_map(own.difference.tensor, step.estimates[PLAIN][position].held, step.observed[position])
    witness = next((f"; {each.replayed}, so ORT CPU stood in for it" for each in members if each.replayed), "")
    departures = (known_departure(member, input_estimates(member), ran_on(member)) for member in members)
    undefined, diagnosis = next(filter(None, cases), None), next(filter(None, departures), None)
    return Wrong(region, describe_wrong(own) + witness, own, undefined=undefined, heat_map=drawn, diagnosis=diagnosis)


def describe_fitting(wrong: Wrong) -> str | None:
    if wrong.fitting is None or (name := wrong.fitting.format) is None:
        return None
    return (
        f"the error is within the allowance of {FORMATS[name]}, but lacks the marks of its rounding; "
        f"if this side does use it, add the option precision={name}"
    )


def describe_wrong(own: OwnError) -> str:
    """The tensor, the count, the worst index, both values and the allowance."""
    difference = own.difference
    if difference.mismatch:
        return f"{difference.tensor}: the float64 result and {own.provider} have {difference.mismatch}"
    count = f"{own.outside:,} of {difference.elements:,} elements of {difference.tensor}"
    if difference.worst_index is None or difference.actual is None or difference.expected is None:
        return f"{count} differ from the float64 result"
    allowed = f"±{own.allowance:.2g} allowed" if own.allowance > 0 else "no error allowed"
    return (
        f"{count} {'is' if own.outside == 1 else 'are'} wrong; at {difference.worst_index}, "
        f"{difference.actual:.9g} on {own.provider} should be {difference.expected:.9g} ({allowed})"
    )


def estimates_of(step: Step, arithmetic: Arithmetic = PLAIN) -> list[Estimate]:
    if arithmetic not in step.estimates:
        members = step.region(LARGEST_REGION)
        if len(members) > LARGEST_REGION:
            raise Unsupported(_TOO_LARGE)
        _fill(members, arithmetic)
    return step.estimates[arithmetic]


def input_estimates(step: Step, arithmetic: Arithmetic = PLAIN) -> list[Estimate | None]:
    return [slot_estimate(slot, step.device, arithmetic) if slot else None for slot in step.inputs]


def slot_estimate(slot: Slot, device: str, arithmetic: Arithmetic = PLAIN) -> Estimate:
    if slot.source is not None:
        estimate = estimates_of(slot.source, arithmetic)[slot.position]
        return estimate if slot.source.device == device else estimate.on(device)
    return Estimate.exactly(slot.known(device), device, ir.DataType.FLOAT16 if slot.widened else None)


def slot_tensor(slot: Slot, device: str) -> Any:
    """What a node read or, inside a fused region, the oracle's value for it."""
    if slot.source is None:
        return slot.known(device)
    estimate = slot_estimate(slot, device)
    return estimate.held.to(HALF_TYPES[estimate.dtype]) if estimate.dtype in HALF_TYPES else estimate.held


def slot_value(slot: Slot | None, device: str) -> Value:
    return None if slot is None else to_numpy(slot_tensor(slot, device))


def _fill(members: list[Step], arithmetic: Arithmetic) -> None:
    for step in members:
        if arithmetic not in step.estimates:
            step.estimates[arithmetic] = _estimate(step, arithmetic)


def _estimate(step: Step, arithmetic: Arithmetic) -> list[Estimate]:
    inputs = input_estimates(step, arithmetic)
    try:
        if subgraphs(step.node):
            raise Unsupported(f"{step.node.op_type} lies inside a fused region")
        estimates = oracle.estimate(step.node, inputs, arithmetic)
    except Unsupported as lacking:
        given = [slot_estimate(slot, step.device, arithmetic) for slot in step.slots.values()]
        if is_random(step.node) or not all(estimate.is_exact for estimate in given):
            raise
        case = f" ({lacking})" if op_of(step.node).semantics else ""
        step.replayed = f"onnxval has no definition of {step.node.op_type}{case}"
        return oracle.replayed(_replay(step, lacking), arithmetic, step.device)
    for estimate in estimates:
        # A node without inputs, such as Constant, does not know the device.
        estimate.held = estimate.held if step.slots else to_torch(estimate.held, step.device)
    return estimates


def _replay(step: Step, lacking: Unsupported) -> Sequence[Any]:
    values = {value: slot_value(slot, step.device) for value, slot in step.slots.items()}
    captured = {value.name or "": array for value, array in values.items() if subgraphs(step.node)}
    inputs = [values.get(value) if value else None for value in step.node.inputs]
    try:
        return replay(step.node, inputs, captured, libraries=step.libraries)
    except (ProviderError, ImportError):
        raise lacking from None
