"""Samples as Ray tasks. Ray places them, and runs again those that a lost worker had."""

from __future__ import annotations

import dataclasses
import logging
import os
import signal
import socket
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from onnxval.comparison.summary import Summary
from onnxval.errors import InputError, OnnxvalError
from onnxval.load.samples import Sample
from onnxval.pipeline.cluster_task import Job, WorkerKilled, packed, run_sample
from onnxval.pipeline.running import OpenSides
from onnxval.runtimes import Arrays
from onnxval.workers.runner import Runner

LOCAL = "local"
# A task runs every side at once, each with several threads.
_CORES_PER_TASK = 4
_RETRIES = 3
# Results are taken in order, so enough must be under way for one slow sample not to idle the others.
_QUEUED_PER_WORKER = 4
_CONNECT_SECONDS = 10


class Cluster(ExitStack):
    """`inputs` and `outputs` are the reference's on the first sample. `capacity` samples may be under way."""

    def __init__(self, sides: OpenSides, inputs: Arrays, outputs: Arrays, audits: bool):
        super().__init__()
        self._sides, self._first, self._audits = sides, (dict(inputs), dict(outputs)), audits
        self.capacity = 1

    def __enter__(self) -> Cluster:
        sides, request = self._sides, self._sides.request
        if recorded := [each.label for each in sides.runners if not each.provider.runtime.can_rerun]:
            raise InputError(f"--cluster spreads runs, and {recorded[0]} has been run already: leave it out")
        request.announce("connecting to the cluster")
        with ExitStack() as stack:
            self._ray = ray = stack.enter_context(_connected(request.cluster or LOCAL))
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            needs, workers = _needs(nodes, any(each.info.get("device", "CPU") != "CPU" for each in sides.runners))
            logging.getLogger("onnxval").info("spreading the samples over %d workers on %d nodes", workers, len(nodes))
            self.capacity = _QUEUED_PER_WORKER * workers
            # Without max_calls=0, Ray ends a GPU's worker after each task, and with it the loaded model.
            self._task = ray.remote(**needs, max_calls=0, max_retries=_RETRIES, retry_exceptions=[WorkerKilled])(
                run_sample
            )
            self._name, self._job = uuid.uuid4().hex, ray.put(self._describe_job())
            self.push(stack.pop_all())
        return self

    def _describe_job(self) -> Job:
        sides, models = self._sides, self._sides.models
        labels = {runner.label for runner in sides.runners}
        runtimes = [each for each in sides.request.runtimes() if str(each) in labels]
        request = dataclasses.replace(sides.request, model="", against=None, providers=None, inputs=None, progress=None)
        files = [packed(model) for model in dict.fromkeys((models.original, models.twin))]
        infos = [runner.info for runner in sides.runners]
        return Job(request, runtimes, infos, files, sides.scope, *self._first, self._audits, os.getcwd())

    def submit(self, index: int, sample: Sample, candidates: Collection[Runner]) -> Callable[[], dict[Runner, Summary]]:
        runners, errors = self._sides.runners, self._ray.exceptions
        # In a list, the job stays in the object store until a worker needs it.
        future = self._task.remote(self._name, [self._job], index, sample, list(map(runners.index, candidates)))

        def result() -> dict[Runner, Summary]:
            try:
                found = self._ray.get(future)
            except errors.RayError as error:
                cause = getattr(error, "cause", error)
                if not isinstance(cause, WorkerKilled):
                    reason = str(cause).strip().partition("\n")[0]
                    raise OnnxvalError(
                        f"the cluster could not run {sample_name}: {type(cause).__name__}: {reason}"
                    ) from error
                found = cause.summaries
            return {runners[position]: summary for position, summary in found.items()}

        sample_name = sample.name
        return result


def _needs(nodes: list[dict[str, float]], uses_gpu: bool) -> tuple[dict[str, float], int]:
    """What each task asks of Ray, and how many can run at once. Every node that can take part gets some."""
    resource = "GPU" if uses_gpu else "CPU"
    able = [node for node in nodes if node.get(resource) and node.get("CPU")]
    if not able:
        raise InputError(f"the cluster has no node with a {resource}, which these providers need")
    if uses_gpu:
        cores = min(node["CPU"] / node["GPU"] for node in able)
        return {"num_gpus": 1, "num_cpus": min(int(cores), _CORES_PER_TASK)}, int(sum(node["GPU"] for node in able))
    cores = min(_CORES_PER_TASK, *(int(node["CPU"]) or 1 for node in able))
    return {"num_cpus": cores}, int(sum(node["CPU"] // cores for node in able))


def keep_ray_private() -> None:
    """Before importing Ray to start it here: it is to listen on loopback only, and report to no one."""
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


@contextmanager
def without_dashboard_process() -> Iterator[None]:
    """Even with the dashboard and usage statistics off, that process asks the cloud's metadata service where it is."""
    from unittest import mock

    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    """Yields the module `ray`. A connection that the caller has made already is used, and left open."""
    if address == LOCAL:
        keep_ray_private()
    try:
        import ray
    except ImportError as error:
        raise InputError("--cluster needs Ray: install onnxval with its extra [ray]") from error
    if ray.is_initialized():
        yield ray
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            if address == LOCAL:
                with without_dashboard_process():
                    ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
            else:
                _check_reachable(address)
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot reach the Ray cluster {address}: {error}") from error
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray takes it over.
        yield ray
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if address != "auto":
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname is None or parts.port is None:
            raise ValueError("give HOST:PORT, auto or local")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
