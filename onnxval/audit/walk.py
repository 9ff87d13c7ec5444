"""The audit of one tapped run: a walk through the graph that judges each region as its tensors arrive."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from onnxval.audit import bodies
from onnxval.audit.findings import Audit, Finding, Region, Right, Scope, Unknown, Wrong, severity
from onnxval.audit.float16 import SkippedRoundings
from onnxval.audit.formats import with_formats_shown
from onnxval.audit.graph_index import index_of
from onnxval.audit.own_error import LARGEST_REGION, Judging, main_node, oracle_failure, region_of
from onnxval.audit.steps import Follower, Step, Steps, retapping, share
from onnxval.audit.user_kernels import UserKernels
from onnxval.errors import ProviderError
from onnxval.load.model import subgraphs
from onnxval.numerics.convert import to_torch
from onnxval.numerics.device import judging_device
from onnxval.numerics.difference import is_float, measure
from onnxval.numerics.screening import fetch
from onnxval.ops import Trait, Unsupported, is_random, op_of
from onnxval.report import Failure
from onnxval.runtimes import Arrays, Run
from onnxval.runtimes.session import ORT_CPU, USER_KERNEL

# A subgraph may be fused differently on its own. Two right runs lie within so many times their own errors.
_BODY_SLACK = 16
# A region that waits for its figures holds its inputs and estimates too: about so many times its outputs.
_HELD_PER_OUTPUT = 2


def audit_tapped_run(
    run: Run, scope: Scope, prefix: str = "", follower: Follower | None = None
) -> tuple[Audit, Arrays]:
    """The audit, and the outputs of the tapped run. `prefix` leads the names of a subgraph's nodes."""

    def walk() -> tuple[Audit, Arrays]:
        walker = _Walk(run, scope, prefix)
        return walker.audit(follower), walker.tapped

    return retapping(walk)


class _Walk:
    def __init__(self, run: Run, scope: Scope, prefix: str):
        self._run, self._scope, self._prefix = run, scope, prefix
        self._waiting: list[Judging] = []
        self._waiting_bytes = 0
        self._index = index_of(run.model).nodes
        self._ran_on: dict[str, str] = {}
        self._findings: dict[tuple[str, ...], Finding] = {}
        self._notes: list[str] = []
        self._seeks_non_finite = not _all_finite(map(to_torch, (run.outputs or {}).values()))
        self._first_non_finite: str | None = None
        self._failure: Failure | None = None
        self._skipped = SkippedRoundings()
        self.tapped: Arrays = {}

    def audit(self, follower: Follower | None) -> Audit:
        try:
            try:
                share(self._visit_all(), follower)
            finally:
                self._settle()
            self._blame_misconduct()
        except ProviderError as error:
            if error.kind == "retap":
                raise
            self._failure = Failure.of(error, self._run.side.label)
        self._notes += self._skipped.notes(self._run.runtime)
        findings = with_formats_shown(self._findings.values(), self._is_users)
        found = Audit(self._ran_on, tuple(findings), notes=tuple(dict.fromkeys(self._notes)))
        reason = "reading the inner tensors failed before it" if self._failure else found.unreached
        return dataclasses.replace(
            found,
            unreached=reason,
            first_non_finite=self._first_non_finite,
            failure=self._failure,
            unfit=self._skipped.unfit,
        )

    def _visit_all(self) -> Iterator[Step]:
        run, only = self._run, self._scope.only
        placement, default = run.session.placement(), run.runtime.executed_by.name
        self._ran_on = {f"{self._prefix}{n.name}": placement.get(n.name or "", default) for n in run.model.graph}
        steps = Steps(run, self._scope.budget, self._scope.hidden, shapes_on_host=True)
        self.tapped, self._notes = steps.outputs, list(steps.notes)
        remaining, user = set(only or ()), UserKernels(run, steps.fused, placement, self._prefix)
        for step in steps:
            run.provider.require_open()
            if user.ran(step):
                if self._seeks_non_finite and step.observed and not step.constant:
                    self._note_non_finite(step.region())
                if finding := user.visit(step, only):
                    self._settle()
                    self._add(finding)
                    remaining -= set(finding.region.nodes)
            elif step.observed and not op_of(step.node).has(Trait.CONSTANT):
                remaining -= set(self._visit(step))
                if self._place_of(step) == ORT_CPU:
                    self._skipped.visit(step.region(LARGEST_REGION), steps.tap, self._prefix)
            if not self._prefix:
                run.provider.on_step(step.index + 1, len(run.model.graph))
            yield step
            if only is not None and not remaining:
                return
        for doubt in user.missed(self._ran_on, self._findings.values()):
            self._add(doubt)

    def _visit(self, step: Step) -> tuple[str, ...]:
        """Returns the nodes that it has judged."""
        members = step.region(LARGEST_REGION)
        named = [each.node for each in members if each is step or not self._index[each.name].uncounted]
        region, only = region_of(named, self._prefix), self._scope.only
        if self._seeks_non_finite and not step.constant:
            self._note_non_finite(members)
        if bodies.has_bodies(step.node):
            inner = () if only is None else tuple(name for name in only if name.startswith(f"{region.last}/"))
            if only is None or inner or region.last in only:
                self._settle()
                self._add(self._judge_bodies(step, region_of([step.node], self._prefix)))
            return (region.last, *inner)
        if only is not None and only.isdisjoint(region.nodes):
            return ()
        if is_random(step.node):
            self._add(Unknown(region, "random"))
        else:
            self._waiting.append(Judging(members, region, self._run.runtime, self._place_of))
            self._waiting_bytes += _HELD_PER_OUTPUT * sum(getattr(each, "nbytes", 0) for each in step.observed.values())
            if judging_device() == "cpu" or self._waiting_bytes > self._scope.budget:
                self._settle()
        return region.nodes

    def _is_users(self, finding: Finding) -> bool:
        return self._ran_on.get(finding.region.main) == USER_KERNEL

    def _place_of(self, step: Step) -> str:
        return self._ran_on[self._prefix + step.name]

    def _settle(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        fetch([screen for judging in waiting for screen in judging.screens])
        for judging in waiting:
            self._add(judging.finding())

    def _add(self, finding: Finding) -> None:
        """Of a region that runs many times, the finding that supports least is kept."""
        known = self._findings.get(finding.region.nodes)
        if known is None or severity(finding) > severity(known):
            self._findings[finding.region.nodes] = finding

    def _judge_bodies(self, step: Step, region: Region) -> Finding:
        if not self._run.runtime.can_rerun:
            return Unknown(region, "a recording does not hold the tensors of subgraphs")
        errors: list[float] = []
        runs = 0
        # A runtime folds the outputs that are constant, and so does not show them in a tapped run.
        constants: dict[str, Arrays] = {}
        # Where the outer node is asked for, so is all that it rests on.
        only = None if self._scope.only is None or region.last in self._scope.only else self._scope.only
        scope = Scope(self._scope.budget, only=only)

        def audit_run(branch: str, body: Run) -> Arrays:
            """The loop goes on from the tapped run's outputs. Whether they are the real ones shows at its end."""
            nonlocal runs
            inner, outputs = audit_tapped_run(body, scope, f"{region.last}/")
            self._absorb(inner, f" in iteration {runs}" if runs else "")
            errors.extend(f.own.difference.relative_l2 for f in inner.findings if isinstance(f, Right) and f.own)
            runs += 1
            if inner.failure is not None:
                raise ProviderError(inner.failure.message, inner.failure.kind)
            outputs = {**constants.get(branch, {}), **outputs}
            if all(value.name in outputs for value in body.model.graph.outputs):
                return outputs
            rest = bodies.untouched(body).outputs or {}
            constants[branch] = {name: rest[name] for name in filter(index_of(body.model).is_constant, rest)}
            return {**rest, **outputs}

        try:
            with ExitStack() as sessions:
                outputs = bodies.unroll(step, self._run, sessions, audit_run)
        except Unsupported as error:
            return Unknown(region, str(error))
        except ProviderError as error:
            self._run.provider.require_open()
            return Unknown(region, f"its subgraph could not be run on its own ({error})", failed=True)
        except Exception as error:
            return Unknown(region, oracle_failure(error), failed=True)
        if any(is_random(node) for node in (each for body in subgraphs(step.node) for each in body.all_nodes())):
            return Unknown(region, "random")
        gaps = (measure("", outputs[position], seen) for position, seen in step.observed.items())
        slack = _BODY_SLACK * math.hypot(*filter(math.isfinite, errors))
        if all(not gap.differing or 0 < gap.size <= slack for gap in gaps):
            return Right(region)
        return Unknown(region, "its subgraph, run on its own, did not give the node's outputs", failed=True)

    def _absorb(self, inner: Audit, when: str) -> None:
        self._ran_on |= inner.ran_on
        self._notes += inner.notes
        self._skipped.unfit |= inner.unfit
        self._first_non_finite = self._first_non_finite or inner.first_non_finite
        for finding in inner.findings:
            if isinstance(finding, Wrong):
                finding = dataclasses.replace(finding, description=finding.description + when)
            self._add(finding)

    def _blame_misconduct(self) -> None:
        for name, deed in self._run.session.misconduct().items():
            if name in self._index:
                node = self._index[name].node
                region = region_of([node], (self._prefix + name).removesuffix(node.name or ""))
                region = next((f.region for f in self._findings.values() if f.region.last == region.last), region)
                self._ran_on.setdefault(region.last, self._run.session.placement().get(name, ""))
                self._findings[region.nodes] = Wrong(region, deed, confirmed=True)

    def _note_non_finite(self, members: list[Step]) -> None:
        read = (slot.value for member in members for slot in member.slots.values())
        if not _all_finite(members[-1].observed.values()) and _all_finite(read):
            maker = main_node([member.node for member in members if not member.constant])
            self._first_non_finite = self._first_non_finite or f"{self._prefix}{maker.name}"
            self._seeks_non_finite = False


def _all_finite(values: Iterable[Any]) -> bool:
    return all(value.isfinite().all() for value in values if is_float(value))
