"""One sample on two providers, and the experiments that can be run on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from onnxval.judge.findings import Findings
from onnxval.judge.gate import Gate, Results
from onnxval.judge.trace import CANDIDATE, REFERENCE, Subject
from onnxval.judge.walk import WalkSettings, walk
from onnxval.load.model import Value
from onnxval.providers import ProviderSpec
from onnxval.providers.base import Arrays


@dataclass
class Trial:
    """`outputs` are those of the untouched runs, by role. `renames` gives the reference's name for a twin's output."""

    subjects: tuple[Subject, Subject]
    outputs: dict[int, dict[str, Value]]
    gate: Gate
    settings: WalkSettings
    renames: Mapping[str, str]
    announce: Callable[[str], None] = lambda activity: None

    @property
    def reference(self) -> Subject:
        return self.subjects[REFERENCE]

    @property
    def candidate(self) -> Subject:
        return self.subjects[CANDIDATE]

    def results(self, replaced: Mapping[int, Arrays] | None = None) -> Results:
        """The results, with the outputs of one side or both from another run."""
        outputs = {**self.outputs, **(replaced or {})}
        renamed = {name: outputs[CANDIDATE][own] for own, name in self.renames.items()}
        return self.gate.compare(self.reference.inputs, outputs[REFERENCE], renamed)

    def walk(self, *replacements: Subject, **settings: object) -> Findings:
        subjects = {subject.role: subject for subject in (*self.subjects, *replacements)}
        return walk(subjects[REFERENCE], subjects[CANDIDATE], dataclasses.replace(self.settings, **settings))  # type: ignore[arg-type]

    def audit(self, subject: Subject, nodes: Iterable[str]) -> Findings:
        """Judge only these nodes, on only this side."""
        return walk(None, subject, dataclasses.replace(self.settings, only=frozenset(nodes), find_non_finite=False))

    @contextmanager
    def variant(self, role: int, spec: ProviderSpec) -> Iterator[Subject]:
        """One side with other options. Its label stays, since findings on it are reported as that side's."""
        subject = self.subjects[role]
        with subject.provider.load(subject.model, spec) as session:
            yield dataclasses.replace(subject, spec=spec, session=session)

    def results_with(self, specs: Mapping[int, ProviderSpec]) -> Results:
        outputs = {}
        for role, spec in specs.items():
            with self.variant(role, spec) as subject:
                outputs[role] = subject.session.run(subject.inputs)
        return self.results(outputs)
