"""On Ray, started here on loopback. `scripts/check_long_runs.py cluster` has two nodes, and kills one."""

import functools
import os
import socket
import sys

import pytest
import torch
from grid_detector import compare, save_images, scenes

import onnxval
from onnxval.errors import ProviderError
from onnxval.pipeline.cluster import _needs, keep_ray_private

keep_ray_private()
ray = pytest.importorskip("ray")


def test_a_cluster_gives_the_local_report_although_a_provider_is_killed(tmp_path, monkeypatch):
    """One small worker, which lives on: each further one would take seconds to import the libraries."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    # Ray's workers would otherwise give way to the other test processes.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    monkeypatch.setattr(ray, "init", functools.partial(ray.init, num_cpus=1, num_gpus=0, object_store_memory=80 << 20))
    images, driver, died = save_images(tmp_path / "in", scenes(6)), os.getpid(), str(tmp_path / "died")
    (images / "4.png").write_text("unreadable")

    def as_tf32_but_killed_once(scores, call):
        if os.getpid() != driver and not os.path.exists(died):
            os.mkdir(died)
            raise ProviderError("it was killed", kind="memory")
        return ((scores.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    options = {"script": {"tf32": {"all_scores": as_tf32_but_killed_once}}, "inspect": "all", "picture": True}
    assert compare(images, cluster="local", **options).to_json() == compare(images, **options).to_json()
    assert os.path.exists(died)


def test_a_cluster_that_is_not_there_is_named_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(onnxval.InputError, match="cannot reach the Ray cluster 127"):
            compare(cluster=f"127.0.0.1:{unused.getsockname()[1]}")


def test_each_gpu_gets_one_task_at_a_time():
    nodes = [{"CPU": 2}, {"CPU": 16, "GPU": 8}, {"CPU": 32, "GPU": 1}]
    assert _needs(nodes, uses_gpu=True) == ({"num_gpus": 1, "num_cpus": 2}, 9)
    assert _needs(nodes, uses_gpu=False) == ({"num_cpus": 2}, 25)
    with pytest.raises(onnxval.InputError, match="no node with a GPU"):
        _needs(nodes[:1], uses_gpu=True)
