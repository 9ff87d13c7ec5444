"""What an audit is asked and what it finds. This is plain data, which a worker can send."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxval.report import Failure, HeatMap, OwnError, WrongModule


@dataclass(frozen=True)
class Scope:
    """`budget` is the size of the runtime's window of tensors, in bytes.

    `only` limits the audit to regions with one of these nodes. `hidden` tensors count as not exposed.
    """

    budget: int
    repeat: int = 1
    only: frozenset[str] | None = None
    hidden: frozenset[str] = frozenset()

    def limited_to(self, nodes: Iterable[str]) -> Scope:
        return dataclasses.replace(self, only=frozenset(nodes), repeat=1)


@dataclass(frozen=True)
class Region:
    """A node, or nodes that a runtime fused and that are judged as one. The last makes `tensors`.

    It is known by `main`, its first node that does more than convert or move data.
    """

    nodes: tuple[str, ...]
    main: str
    op_type: str
    tensors: tuple[str, ...] = ()

    @property
    def last(self) -> str:
        return self.nodes[-1]


@dataclass(frozen=True)
class Right:
    """An oracle that is independent of the runtime checked it. An If, Loop or Scan has no error of its own."""

    region: Region
    own: OwnError | None = None


@dataclass(frozen=True)
class Wrong:
    """It is outside the allowance of the side's arithmetic. Only an experiment makes the `cause` `confirmed`."""

    region: Region
    description: str
    own: OwnError | None = None
    cause: str = "kernel"
    confirmed: bool = False
    undefined: str | None = None
    heat_map: HeatMap | None = None
    # The operator's known departure, or what a runtime's workaround with which the region is right says of the fault.
    diagnosis: str | None = None
    # For the cause `export`.
    module: WrongModule | None = None
    # On a side that declares no precision: the error under the finest format whose allowance it meets.
    fitting: OwnError | None = None


@dataclass(frozen=True)
class Unknown:
    """It supports no claim. With `failed` it could have been judged, but judging went wrong.

    `suspect` is an error that is within its allowance, but that the side's arithmetic does not account for.
    """

    region: Region
    reason: str
    failed: bool = False
    suspect: OwnError | None = None


Finding: TypeAlias = Right | Wrong | Unknown


def severity(finding: Finding) -> tuple[int, bool, float]:
    """Orders findings on one node, so that the one that supports least stands for it."""
    if isinstance(finding, Right):
        own = finding.own
        return 0, bool(own and own.precision), own.allowance_used if own else 0.0
    return (2, False, 0.0) if isinstance(finding, Wrong) else (1, finding.failed, 0.0)


@dataclass(frozen=True)
class Audit:
    """`ran_on` has every node that ran, inner ones as `<outer>/<inner>`. One without a finding is Unknown."""

    ran_on: Mapping[str, str] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    # Why a node without a finding has none.
    unreached: str = "the runtime does not show its output"
    first_non_finite: str | None = None
    notes: tuple[str, ...] = ()
    # Set if the tapped run did not end.
    failure: Failure | None = None
    # The float16 nodes that were computed in float32, to a largest magnitude that float16 cannot hold.
    unfit: Mapping[str, float] = field(default_factory=dict)

    @property
    def wrong(self) -> list[Wrong]:
        return [finding for finding in self.findings if isinstance(finding, Wrong)]

    def of(self, node: str) -> Finding:
        return self._by_node.get(node) or Unknown(Region((node,), node, ""), self.unreached, self.failure is not None)

    def own_error(self, node: str) -> OwnError | None:
        """That of the region which ends at this node."""
        return self._own_errors.get(node)

    def clears(self, nodes: Iterable[str]) -> bool:
        return self.failure is None and all(isinstance(self.of(node), Right) for node in nodes)

    def with_findings(self, added: Iterable[Finding], instead_of: Iterable[Finding] = ()) -> Audit:
        dropped = set(map(id, instead_of))
        kept = [finding for finding in self.findings if id(finding) not in dropped]
        position = {name: index for index, name in enumerate(self.ran_on)}
        merged = sorted([*kept, *added], key=lambda finding: position.get(finding.region.last, len(position)))
        return dataclasses.replace(self, findings=tuple(merged))

    @functools.cached_property
    def _by_node(self) -> dict[str, Finding]:
        return {node: finding for finding in sorted(self.findings, key=severity) for node in finding.region.nodes}

    @functools.cached_property
    def _own_errors(self) -> dict[str, OwnError]:
        measured = (each for each in sorted(self.findings, key=severity) if not isinstance(each, Unknown))
        return {finding.region.last: finding.own for finding in measured if finding.own is not None}
