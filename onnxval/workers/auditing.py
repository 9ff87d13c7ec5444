"""Where an audit runs: beside the tensors, unless that would cost a worker the import of torch for nothing."""

from __future__ import annotations

import threading

from onnxval.audit.findings import Audit, Scope
from onnxval.audit.side import audit
from onnxval.audit.steps import Follower
from onnxval.environment import start_gpu_meanwhile
from onnxval.errors import ProviderError
from onnxval.numerics.device import judging_device
from onnxval.report import Failure
from onnxval.runtimes import Arrays, Run, Session
from onnxval.workers.remote import RemoteSession

# Two audits in one process would only contend for Python's lock, and hold twice the memory.
_ONE_AT_A_TIME = threading.Lock()


class SelfAuditing(Session):
    """A side that does not run the graph's nodes, and so knows best how it is held against them."""

    def audit(self, inputs: Arrays, outputs: Arrays | None, scope: Scope) -> Audit:
        raise NotImplementedError


def audit_run(run: Run, scope: Scope, follower: Follower | None = None) -> Audit:
    """A provider that fails on the way is in the audit. The `follower` gets each run that is tapped in this process."""
    start_gpu_meanwhile()
    session = run.session
    is_worthwhile = run.runtime.uses_torch or judging_device() != "cpu"
    try:
        # A worker that is about to crash would take its findings along, and a timeout is not meant for the oracle.
        if isinstance(session, RemoteSession) and is_worthwhile and run.outputs is not None and not session.has_timeout:
            return session.audit(run.inputs, run.outputs, scope)
        with _ONE_AT_A_TIME:
            if isinstance(session, SelfAuditing):
                return session.audit(run.inputs, run.outputs, scope)
            return audit(run, scope, follower)
    except ProviderError as error:
        ran_on = {node.name or "": run.runtime.name for node in run.model.graph}
        return Audit(ran_on, unreached="reading the inner tensors failed", failure=Failure.of(error, run.side.label))
