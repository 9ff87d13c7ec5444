"""One sample on two sides."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from onnxval.audit.findings import Scope
from onnxval.comparison.gate import Changes, Gate, Results
from onnxval.errors import ProviderError
from onnxval.load.names import match_names
from onnxval.pairing.graphs import Pairing
from onnxval.pairing.trace import CANDIDATE, REFERENCE
from onnxval.runtimes import Arrays, Edit, Run


@dataclass(frozen=True)
class Trial:
    """`runs` are by role: the reference, then the candidate."""

    runs: tuple[Run, Run]
    gate: Gate
    pairing: Pairing
    scope: Scope
    announce: Callable[[str], None] = lambda activity: None

    @property
    def reference(self) -> Run:
        return self.runs[REFERENCE]

    @property
    def candidate(self) -> Run:
        return self.runs[CANDIDATE]

    @property
    def output_names(self) -> dict[str, str]:
        """The reference's name for each output that both models have."""
        return match_names(*([value.name or "" for value in run.model.graph.outputs] for run in self.runs[::-1]))

    def own_outputs(self, names: list[str]) -> list[str]:
        """The candidate's names for these outputs of the reference."""
        return [own for own, name in self.output_names.items() if name in names]

    def results(self, replaced: Mapping[int, Arrays] | None = None) -> Results:
        """The results, with the outputs of a side from another run."""
        reference, candidate = ((replaced or {}).get(role, run.outputs) for role, run in enumerate(self.runs))
        assert reference is not None and candidate is not None
        return self.gate.compare(self.reference.inputs, reference, self.renamed(candidate))

    def changes(self, outputs: Arrays) -> Changes:
        """What has changed, with these outputs for the candidate's."""
        assert self.reference.outputs is not None
        return self.gate.changes(self.reference.inputs, self.reference.outputs, self.renamed(outputs))

    def renamed(self, outputs: Arrays) -> Arrays:
        return {name: outputs[own] for own, name in self.output_names.items()}

    def results_with(self, role: int, edit: Edit) -> Results | None:
        """None if the runtime refuses the edit."""
        try:
            return self.results({role: self.runs[role].edited(edit).outputs or {}})
        except ProviderError:
            return None
