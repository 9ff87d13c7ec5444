"""Edits of a side, and audits under them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from onnxval.audit.findings import Audit, Scope
from onnxval.errors import ProviderError
from onnxval.report import Failure
from onnxval.runtimes import Edit, Run, Runtime
from onnxval.workers.auditing import audit_run


def using(runtime: Runtime) -> Edit:
    return lambda side: dataclasses.replace(side, runtime=runtime)


def audit_with(run: Run, edit: Edit, nodes: Iterable[str], scope: Scope) -> Audit:
    """These nodes on the edited side. If the runtime refuses the edit, they are Unknown."""
    try:
        return audit_run(run.edited(edit), scope.limited_to(nodes))
    except ProviderError as error:
        return Audit(unreached=str(error), failure=Failure.of(error, run.side.label))
