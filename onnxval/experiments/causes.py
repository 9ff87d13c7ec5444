"""What parted two sides on which no node is wrong. A cause is named only as far as the evidence reaches."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass

from onnxval.arithmetic import FORMATS
from onnxval.comparison.gate import GATE, Results
from onnxval.comparison.nodes import NodeTable
from onnxval.comparison.wording import count
from onnxval.experiments.edits import using
from onnxval.experiments.narrowing import blame_narrowing, is_conversion
from onnxval.experiments.noise import noise_opens_gap
from onnxval.experiments.trial import Trial
from onnxval.ops.core.choices import BY_INDEX
from onnxval.pairing.trace import CANDIDATE, REFERENCE, lasting_gaps
from onnxval.report import Divergence, OwnError

# A gap opens at a node if it is this many times larger behind it than before it, and above float32's rounding.
_OPENS = 10
_ROUNDING = 2.0**-20


@dataclass(frozen=True)
class Cause:
    """`origin` is a sentence on the kind of error that the difference grew from."""

    divergence: Divergence | None
    origin: str | None


@dataclass(frozen=True)
class CauseSearch:
    """Looks at the nodes `among` these. With `is_float32_right`, those in `_formats` were Right in float32."""

    trial: Trial
    table: NodeTable
    among: set[str]
    is_float32_right: bool
    experiment: bool

    def of_drift(self, results: Results) -> Cause:
        if found := self.overflow(results):
            return self._with_damage(found, results)
        # Float32 also cures a fault that only a coarse format's kernel has.
        if suspect := self._first_suspect():
            return self._unexplained(suspect)
        float32_cures = self._float32_cures() if self._formats else False
        if float32_cures:
            is_tf32 = all(own.format == "tf32" for own, _ in self._formats.values())
            return self._most_error("tf32" if is_tf32 else "low-precision", confirmed=True)
        if found := self._other_reading():
            return found
        narrowing = self._narrowing(results)
        if narrowing and narrowing.divergence and narrowing.divergence.confirmed:
            return narrowing
        if opening := self._opening(self._unjudged):
            return self._unexplained(opening)
        if narrowing:
            return narrowing
        if self.table.trace.narrowed & self.among:
            return self._most_error("low-precision", confirmed=False)
        self.trial.announce("testing whether rounding explains it")
        by_noise = noise_opens_gap(self.trial, self.table, results) if self.experiment else None
        if by_noise or (by_noise is None and not self._unjudged and not self._opening(self._tied)):
            # A format is ruled out if the gap stays without it, and only that experiment can confirm it.
            kinds = {k for name, (k, _) in self._reduced.items() if float32_cures is None or name not in self._formats}
            kind = next((each for each in ("low-precision", "tf32") if each in kinds), "amplified")
            if (found := self._most_error(kind, confirmed=bool(by_noise))).divergence:
                found.divergence.confirmed &= found.divergence.format is None
                return found
        return self._unexplained(self._opening(self._tied) or self._widest_jump(), tested=by_noise is False)

    def of_agreement(self) -> Cause:
        """For results that hold."""
        for name, (kind, role) in self._reduced.items():
            confirmed = self.is_float32_right if name in self._formats else self.trial.runs[role].runtime.can_rerun
            return Cause(self._at(name, role, kind, confirmed, ""), self._origin(None))
        return Cause(None, self._origin_of_opening())

    def origin_of_flip(self, results: Results) -> str | None:
        if (found := self._narrowing(results)) and (blamed := found.divergence):
            return f"{found.origin}; {blamed.description}{'' if blamed.confirmed else ' (unconfirmed)'}"
        return self._origin_of_opening() or self._origin(None)

    def _narrowing(self, results: Results) -> Cause | None:
        is_traced = self._is_conversion and self.table.trace.gaps
        return Cause(*found) if is_traced and (found := blame_narrowing(self.trial, results, self.experiment)) else None

    def _with_damage(self, overflow: Cause, results: Results) -> Cause:
        """The first infinity may come from a tensor before it, as when a divisor has become zero."""
        found, first = self._narrowing(results), overflow.divergence
        if found is None or found.divergence is None or first is None or not found.divergence.confirmed:
            return overflow
        blamed = found.divergence
        first.description += f"; {blamed.description}"
        first.tensor, first.damage = blamed.tensor, blamed.damage
        return Cause(first, found.origin)

    @functools.cached_property
    def _is_conversion(self) -> bool:
        return is_conversion(self.trial)

    def _origin_of_opening(self) -> str | None:
        if found := self._other_reading():
            return found.origin
        return self._unexplained(opening).origin if (opening := self._opening(self._unjudged)) else None

    @functools.cached_property
    def _reduced(self) -> dict[str, tuple[str, int]]:
        """TF32 is as fine as float16 and finer than int8, so it is not what parts such a twin from its original."""
        found = {name: each for name, each in self.table.reduced.items() if name in self.among}
        return {name: each for name, each in found.items() if each[0] != "tf32" or not self._is_conversion}

    @functools.cached_property
    def _formats(self) -> dict[str, tuple[OwnError, int]]:
        return {name: each for name, each in self.table.formats.items() if name in self._reduced}

    @functools.cached_property
    def _counted(self) -> list[str]:
        return [name for name in self.table.rows if name in self.among and not self.table.index.nodes[name].uncounted]

    @functools.cached_property
    def _unjudged(self) -> list[str]:
        """A node with the same bits on both sides has parted nothing, judged or not."""
        return [name for name in self._counted if self.table.unknown(name) and name not in self.table.trace.same]

    @functools.cached_property
    def _tied(self) -> list[str]:
        """The nodes that are right only by some latitude other than rounding. A tie in the usual order needs none."""
        return [
            name
            for name in self._counted
            if any(own.note or own.reading not in (None, BY_INDEX) for own in self.table.own_errors(name).values())
        ]

    @functools.cached_property
    def _lasting(self) -> dict[str, float]:
        return lasting_gaps(self.table.trace, self.trial.candidate)

    @functools.cached_property
    def _jumps(self) -> dict[str, float]:
        """For each compared node, how many times the gap that lasts from it exceeds the one that reaches it."""
        gaps, reaching, jumps = self.table.trace.gaps, dict[str, float](), {}
        for name, indexed in self.table.index.nodes.items():
            before = max((reaching[source] for source in indexed.sources), default=0.0)
            reaching[name] = gaps[name].size if name in gaps else before
            if name in gaps:
                jumps[name] = self._lasting[name] / max(before, _ROUNDING)
        return jumps

    def _opening(self, suspects: list[str]) -> str | None:
        return next((name for name in suspects if self._jumps.get(name, 0.0) > _OPENS), None)

    def _first_suspect(self) -> str | None:
        unknowns = ((name, self.table.unknown(name)) for name in self._unjudged if name in self.table.trace.gaps)
        return next((name for name, unknown in unknowns if unknown and unknown.suspect), None)

    def _widest_jump(self) -> str | None:
        compared = [name for name in self._counted if self._jumps.get(name)]
        return max(compared, key=self._jumps.__getitem__, default=None)

    def _other_reading(self) -> Cause | None:
        def readings(name: str) -> list[str | None]:
            own = self.table.own_errors(name)
            return [own[role].reading if role in own else None for role in (REFERENCE, CANDIDATE)]

        name = self._opening([name for name in self._tied if len(set(readings(name))) > 1])
        if name is None:
            return None
        labels = ("the first model", "the second") if self.table.twins else [run.side.label for run in self.trial.runs]
        taken = [
            f"on {label}, {each or 'it gives the usual result'}"
            for label, each in zip(labels, readings(name), strict=True)
        ]
        found = self._at(name, CANDIDATE, "specification", True, "; ".join(taken))
        return Cause(
            found,
            f"the sides read the specification of {found.op_type} differently at {name}; both readings are permitted",
        )

    def _unexplained(self, name: str | None, tested: bool = False) -> Cause:
        if name is None:
            return Cause(None, "unexplained: no node could be compared")
        unknown, size = self.table.unknown(name), self.table.trace.gaps[name].size
        why = f"it was not judged: {unknown.reason}" if unknown else "it is right, but for rounding, on both sides"
        found = self._at(name, CANDIDATE, "unexplained", False, f"the gap opens here, to {size:.2g} relative; {why}")
        beyond = "; errors of the size measured at the nodes do not open such a gap" * tested
        return Cause(found, f"unexplained: the gap opens at {name}{beyond}")

    def _most_error(self, kind: str, confirmed: bool) -> Cause:
        of_kind = {name: role for name, (each, role) in self._reduced.items() if each == kind}
        # A fused region's error is measured at its last node.
        ends = {self.table.findings(name)[role].region.last: name for name, role in reversed(of_kind.items())}
        for name in self.table.largest_contributors(of_kind.keys() | ends.keys() or self.among, 1) or list(of_kind)[:1]:
            description = f"adds the most error, {self.table.rows[name].added_error:.2g} relative"
            description += ", of the nodes in reduced precision" * bool(of_kind)
            name = name if name in of_kind else ends.get(name, name)
            return Cause(self._at(name, of_kind.get(name, CANDIDATE), kind, confirmed, description), self._origin(kind))
        return Cause(None, None)

    def _origin(self, kind: str | None) -> str | None:
        """The sentence for errors of this kind or, without one, of the coarsest kind that there is."""
        rows, largest = self.table.rows, ", ".join(self.table.largest_contributors(self.among, 3))
        low, tf32 = (
            [name for name, (each, _) in self._reduced.items() if each == k] for k in ("low-precision", "tf32")
        )
        cleared = "" if any(map(self.table.unknown, self._counted)) else "; no kernel is wrong"
        if low and kind in (None, "low-precision"):
            return self._of_format(
                low, f"{count(len(low), 'node')}{f', most error from {largest}' * bool(largest)}", cleared
            )
        if tf32 and kind in (None, "tf32"):
            types = Counter(rows[name].op_type for name in tf32)
            noun = f"{next(iter(types))} node" if len(types) == 1 else "node"
            return self._of_format(tf32, f"{count(len(tf32), noun)}, starting at {tf32[0]}", cleared)
        if not largest or (kind is None and (self._unjudged or self._opening(self._tied))):
            return None
        return f"{'the second model differs' if self.table.twins else 'float32 rounding'}, most at {largest}{cleared}"

    def _of_format(self, nodes: list[str], where: str, cleared: str) -> str:
        chosen = [self._formats[name][0] for name in nodes if name in self._formats]
        used = [name for name in FORMATS if any(own.format == name for own in chosen)]
        what = " and ".join(map(FORMATS.__getitem__, used)) if len(chosen) == len(nodes) else "low precision"
        if not any(own.undeclared for own in chosen):
            return f"{what} in {where}{cleared}"
        return f"errors like those of {what} in {where}; declare precision={used[-1]} if that is meant, or f32 if not"

    def _float32_cures(self) -> bool | None:
        """Whether the results hold in float32; None if that cannot be tried."""
        roles = sorted({role for _, role in self._formats.values()})
        full = self.trial.runs[roles[-1]].runtime.in_full_precision()
        if full is None or len(roles) > 1 or not self.experiment:
            return None
        results = self.trial.results_with(roles[0], using(full))
        return None if results is None else not results.changed

    def overflow(self, results: Results) -> Cause | None:
        """The first node whose output is NaN or infinite on one side only, unless that dies away, as a mask's does."""
        trace, nodes = self.table.trace, self.table.index.nodes
        harmless = min(results.severity or GATE, GATE) / 2
        for name, role in trace.overflows.items():
            gap = trace.gaps[name]
            if (gap.nan_mismatches or gap.inf_mismatches) and self._lasting[nodes[name].top] >= harmless:
                # Rows that an earlier decision has changed are no overflow.
                first = trace.decisions.flips[:1]
                is_after_flip = any(f.kind != "round" and nodes[f.node].position < nodes[name].position for f in first)
                # Nor is a NaN that one side passes on and the other, as permitted, does not.
                is_passed_on = name in self._tied and not gap.inf_mismatches
                if is_after_flip or is_passed_on or self.table.rows[name].status == "flip":
                    return None
                description = f"the first node to make a NaN or infinity on {self.trial.runs[role].side.label} alone"
                return Cause(self._at(name, role, "overflow", True, description), self._origin(None))
        return None

    def _at(self, name: str, role: int, cause: str, confirmed: bool, description: str) -> Divergence:
        row = self.table.rows[name]
        label = self.trial.runs[role].side.label
        found = Divergence(name, row.op_type, row.region or [name], label, cause, [], confirmed, description)
        if cause in ("tf32", "low-precision") and name in self._formats:
            found.format = self._formats[name][0].format
        return found
