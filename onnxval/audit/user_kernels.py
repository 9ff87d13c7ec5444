"""Judging a user's kernels. They are the thing under test, so one that cannot be judged rules out a pass."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxval.audit.findings import Finding, Region, Right, Unknown, Wrong, severity
from onnxval.audit.fused_allowance import admit_folding, sampled_estimates
from onnxval.audit.graph_index import index_of
from onnxval.audit.own_error import Judging, describe_wrong, input_estimates, oracle_failure, region_of
from onnxval.audit.steps import Slot, Step
from onnxval.load.model import output_names
from onnxval.numerics.difference import is_float
from onnxval.numerics.screening import fetch
from onnxval.ops import Trait, Unsupported, op_of, oracle
from onnxval.runtimes import Run, Runtime
from onnxval.runtimes.session import USER_KERNEL

# As relative L2. A fused kernel that is further from the oracle does not pass, however much its allowance admits.
_LARGEST_PASSED = 2.0**-10
_LARGEST_PASSED_IF_REDUCED = 2.0**-5


class UserKernels:
    """Follows a walk through a graph. `fused` has the nodes of each call that replaces several."""

    def __init__(self, run: Run, fused: Sequence[Sequence[str]], placement: Mapping[str, str], prefix: str):
        self._run, self._prefix, self._index = run, prefix, index_of(run.model).nodes
        alone = {name: (name,) for name, place in placement.items() if place == USER_KERNEL}
        self._calls = alone | {name: tuple(names) for names in fused for name in names if name in alone}
        self._steps: dict[tuple[str, ...], dict[ir.Node | None, Step]] = {}

    def ran(self, step: Step) -> bool:
        return step.name in self._calls

    def visit(self, step: Step, only: frozenset[str] | None) -> Finding | None:
        """Takes each step that `ran`, and at the last of a call gives the finding on all of them."""
        names = self._calls[step.name]
        steps = self._steps.setdefault(names, {})
        for value, slot in step.slots.items():
            # The kernel need not have computed one output from another as it was stored.
            if (source := steps.get(value.producer())) and is_float(slot.value):
                step.slots[value] = Slot(source=source, position=value.index() or 0, constant=slot.constant)
        steps[step.node] = step
        if step.name != names[-1]:
            return None
        members = list(self._steps.pop(names).values())
        counted = [each.node for each in members if not self._index[each.name].uncounted] or [step.node]
        region = dataclasses.replace(region_of(counted, self._prefix), nodes=tuple(self._prefix + n for n in names))
        if only is not None and only.isdisjoint(region.nodes):
            return None
        ends = [each for each in members if each.observed]
        if not ends:
            is_live = self._run.runtime.can_rerun
            return _doubt(region, "its output was not seen") if is_live else Unknown(region, "it was not recorded")
        worst = max(_judge_outputs(ends, region, self._run.runtime, len(members) > 1), key=severity)
        if isinstance(worst, Unknown):
            return dataclasses.replace(_doubt(region, worst.reason), suspect=worst.suspect)
        return worst

    def missed(self, ran_on: Mapping[str, str], findings: Iterable[Finding]) -> list[Unknown]:
        """The kernels that ran inside an If, Loop or Scan, but that the audit of its subgraph did not meet."""
        unknown = {each.region.last: each.reason for each in findings if isinstance(each, Unknown)}
        doubts = []
        for name in self._calls:
            indexed, place = self._index.get(name), ran_on.get(self._prefix + name)
            if indexed is None or indexed.top == name or place == USER_KERNEL:
                continue
            outer = self._prefix + indexed.top
            if place is not None or outer in unknown:
                reason = unknown.get(outer, f"it was not called when the subgraph of {outer} ran on its own")
                doubts.append(_doubt(region_of([self._index[indexed.top].node], self._prefix), reason))
        return doubts


def _doubt(region: Region, reason: str) -> Unknown:
    return Unknown(region, f"your kernel at {region.main} could not be judged: {reason}", failed=True)


def _judge_outputs(ends: Sequence[Step], region: Region, runtime: Runtime, is_fused: bool) -> list[Finding]:
    """A finding for each step that makes an output of the call."""
    try:
        # Where the oracle lacks a node, the judgement meets that again and says so.
        with contextlib.suppress(Unsupported):
            for step in ends if is_fused else ():
                admit_folding(step.region())
        found = [_judge(step, region, runtime) for step in ends]
        return list(map(_look_closer, ends, found)) if is_fused else found
    except Unsupported as error:
        return [Unknown(region, str(error))]
    except Exception as error:
        return [Unknown(region, oracle_failure(error))]


def _judge(step: Step, region: Region, runtime: Runtime) -> Finding:
    region = dataclasses.replace(region, tensors=tuple(output_names(step.node)))
    judging = Judging(step.region(), region, runtime, lambda each: USER_KERNEL)
    fetch(judging.screens)
    return judging.finding()


def _look_closer(step: Step, found: Finding) -> Finding:
    """An allowance that has been carried through many nodes may be too wide for meeting it to prove much."""
    members, region = step.region(), found.region
    own = found.suspect if isinstance(found, Unknown) else found.own
    if own is None or isinstance(found, Wrong):
        return found
    arithmetic = max(step.estimates, key=lambda each: (each.low_precision, each.tf32))
    estimates = (estimate for each in members for estimate in each.estimates[arithmetic])
    has_jumps = any(not each.is_exact and (each.ties is not None or not is_float(each.held)) for each in estimates)
    error, largest = own.difference.relative_l2, _LARGEST_PASSED_IF_REDUCED if own.precision else _LARGEST_PASSED
    too_wide = Unknown(region, f"it is {error:.1e} (relative) from the float64 result, which may be rounding or a bug")
    passed = too_wide if isinstance(found, Right) and error > largest and not has_jumps else found
    if not error or sum(op_of(each.node).has(Trait.PRODUCT) and not each.constant for each in members) < 2:
        return passed
    observed = [step.observed.get(position) for position in range(len(step.node.outputs))]
    for narrowed in sampled_estimates(members, arithmetic):
        own = oracle.check(step.node, input_estimates(step, arithmetic), narrowed, observed, own.provider)
        if not own.outside:
            return passed
    # A few draws may miss a rounding tie that the kernel took the other way.
    return too_wide if has_jumps else Wrong(region, describe_wrong(own), own)
