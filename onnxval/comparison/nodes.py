"""The table of nodes for one sample: what the audits and the trace say of each."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

from onnxval.arithmetic import FORMATS
from onnxval.audit.findings import Audit, Finding, Right, Unknown, Wrong
from onnxval.audit.graph_index import CONSTANT, UNUSED, GraphIndex
from onnxval.ops import Trait, is_random, op_of
from onnxval.pairing.trace import CANDIDATE, REFERENCE, Trace
from onnxval.report import NodeReport, OwnError

# An error of this size is one in a number that stands for infinity, such as the lowest float32.
_AS_GOOD_AS_INFINITE = 1e30


@dataclass(frozen=True)
class NodeTable:
    """Nodes go by the candidate's names. Its `index` is the reference's too, unless they are `twins`."""

    index: GraphIndex
    audits: tuple[Audit, Audit]
    trace: Trace
    twins: bool

    def findings(self, name: str) -> dict[int, Finding]:
        """By role, for the sides that ran the node."""
        names = self._names(name)
        return {role: self.audits[role].of(names[role]) for role in names}

    def own_errors(self, name: str) -> dict[int, OwnError]:
        names = self._names(name)
        return {role: own for role in names if (own := self.audits[role].own_error(names[role]))}

    def _names(self, name: str) -> dict[int, str]:
        theirs = self.trace.counterparts.get(name, "") if self.twins else name
        return {
            role: each for role, each in ((CANDIDATE, name), (REFERENCE, theirs)) if each in self.audits[role].ran_on
        }

    def unknown(self, name: str) -> Unknown | None:
        return next((each for each in self.findings(name).values() if isinstance(each, Unknown)), None)

    @functools.cached_property
    def reduced(self) -> dict[str, tuple[str, int]]:
        """The nodes at which reduced precision parts the sides, each with its kind and the side that used it."""
        found: dict[str, tuple[str, int]] = {}
        for name in self.rows_in_order:
            node = self.index.nodes[name].node
            for role, finding in self.findings(name).items() if self._differs[name] is not False else ():
                kind = finding.own.precision if isinstance(finding, Right) and finding.own else None
                # TF32 is in a region's products, if it has any.
                is_place = op_of(node).has(Trait.PRODUCT) or finding.region.main == name
                if kind and (kind != "tf32" or is_place):
                    found.setdefault(name, (kind, role))
            if name in self.trace.narrowed and self._differs[name] is not False:
                found[name] = "low-precision", CANDIDATE
        return found

    @functools.cached_property
    def formats(self) -> dict[str, tuple[OwnError, int]]:
        """Those of `reduced` whose format was the runtime's choice, not the graph's, each with its error and side."""
        found = ((name, self.findings(name).get(role), role) for name, (_, role) in self.reduced.items())
        return {
            name: (each.own, role)
            for name, each, role in found
            if isinstance(each, Right) and each.own and each.own.format
        }

    def format_of(self, role: int) -> str | None:
        """The coarsest format that this side chose."""
        used = {own.format for own, side in self.formats.values() if side == role}
        return next((name for name in reversed(FORMATS) if name in used), None)

    @functools.cached_property
    def rows_in_order(self) -> list[str]:
        ran = [name for name in self.index.nodes if self._names(name)]
        return sorted(ran, key=lambda name: self.index.nodes[name].position)

    @functools.cached_property
    def _differs(self) -> dict[str, bool | None]:
        """Whether each node's output differs. One not compared goes by its readers; None if they cannot tell."""
        differs: dict[str, bool | None] = {}
        readers: dict[str, list[bool | None]] = {}
        for name, indexed in reversed(self.index.nodes.items()):
            after = readers.get(name, [None])
            if name in self.trace.gaps:
                differs[name] = self.trace.gaps[name].differing > 0
            elif indexed.uncounted == CONSTANT or indexed.top in self.trace.same:
                differs[name] = False
            else:
                differs[name] = None if None in after else any(after)
            for source in indexed.sources:
                readers.setdefault(source, []).append(differs[name])
        return differs

    @functools.cached_property
    def rows(self) -> dict[str, NodeReport]:
        flipped = {flip.node for flip in self.trace.decisions.flips}
        rows: dict[str, NodeReport] = {}
        off: set[str] = set()
        errors: dict[str, float] = {}
        for name, indexed in self.index.nodes.items():
            if not self._names(name):
                continue
            row = rows[name] = self._row(name)
            inherits = not off.isdisjoint(indexed.sources)
            self._set_status(row, name in flipped, inherits)
            if (
                row.status in ("fault", "flip", "precision")
                or is_random(indexed.node)
                or (inherits and self._differs[name] is not False)
            ):
                off.add(name)
            arriving = max((errors.get(source, 0.0) for source in indexed.sources), default=0.0)
            errors[name] = arriving if row.accumulated is None else row.accumulated.relative_l2
            if self.twins and row.accumulated is not None:
                # Independent errors add in quadrature.
                row.added_error = math.sqrt(max(errors[name] ** 2 - arriving**2, 0.0))
            else:
                row.added_error = max(
                    (own.difference.relative_l2 for own in (row.own, row.reference_own) if own), default=0.0
                )
        return {name: rows[name] for name in self.rows_in_order}

    def _row(self, name: str) -> NodeReport:
        names, findings = self._names(name), self.findings(name)
        places = {role: self.audits[role].ran_on[each] for role, each in names.items()}
        row = NodeReport(name, self.index.nodes[name].node.op_type, places.get(CANDIDATE, ""), "identical")
        row.counted = not self.index.nodes[name].uncounted
        row.beyond_float16 = next(filter(None, (self.audits[role].unfit.get(names[role]) for role in names)), None)
        row.reference_ran_on, row.accumulated = places.get(REFERENCE), self.trace.gaps.get(name)
        if CANDIDATE in findings and len(nodes := findings[CANDIDATE].region.nodes) > 1:
            row.region = list(nodes)
        # With the same bits on both sides, their own errors cancel.
        if name not in self.trace.same or any(isinstance(each, Wrong) for each in findings.values()):
            own = self.own_errors(name)
            row.own, row.reference_own = own.get(CANDIDATE), own.get(REFERENCE)
        return row

    def _set_status(self, row: NodeReport, flipped: bool, inherits: bool) -> None:
        findings, uncounted = self.findings(row.name), self.index.nodes[row.name].uncounted
        unknown = findings.get(CANDIDATE) if self.twins else self.unknown(row.name)
        if any(isinstance(each, Wrong) for each in findings.values()):
            row.status = "fault"
        elif isinstance(unknown, Unknown) and uncounted in (None, UNUSED):
            agreed = "; it has the same bits on both sides" * (row.name in self.trace.same)
            row.status, row.note = "unjudged", uncounted or unknown.reason + agreed
        elif flipped:
            row.status = "flip"
        elif self._differs[row.name] is False or (uncounted and row.accumulated is None):
            row.status = "identical"
        elif row.name in self.reduced:
            row.status = "precision"
        else:
            row.status = "inherited" if inherits else "rounding"

    def first_difference(self) -> str | None:
        """Inside a fused region nothing is compared, so its first node that is not plainly the same stands for it."""
        for name, row in self.rows.items():
            if row.status == "fault" or (row.accumulated is not None and row.accumulated.differing):
                regions = [each.region.nodes for role, each in self.findings(name).items() if role or not self.twins]
                members = (each for each in max(regions, key=len) if each in self.rows)
                return next((each for each in members if self.rows[each].status != "identical"), name)
        return None

    def largest_contributors(self, among: Collection[str] | None, most: int) -> list[str]:
        """The nodes that add the most error. An If, Loop or Scan leaves that to its inner nodes."""
        rows = [
            row
            for name, row in self.rows.items()
            if row.added_error and row.status != "flip" and (among is None or name in among)
            if op_of(self.index.nodes[name].node).control_flow is None and not _rounds_a_mask(row)
            # Among a twin's narrowed nodes, a float32 one only magnifies their errors.
            if not self.trace.narrowed or name in self.reduced or row.status == "fault"
        ]
        return [row.name for row in sorted(rows, key=lambda row: -row.added_error)[:most]]


def _rounds_a_mask(row: NodeReport) -> bool:
    """However an attention mask's number is rounded, it masks as before."""
    errors = (own.difference.max_abs for own in (row.own, row.reference_own) if own)
    return row.status != "fault" and any(error > _AS_GOOD_AS_INFINITE for error in errors)
