import functools
import os

import pytest

from onnxval.environment import tune_torch

tune_torch()

import torch  # noqa: E402

# Triton reads this when a kernel is defined, so before any test module is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@functools.cache
def _ort_has_cuda():
    import onnxruntime

    return torch.cuda.is_available() and "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("cuda") and not _ort_has_cuda():
        pytest.skip("needs an NVIDIA GPU and onnxruntime-gpu")


@pytest.fixture
def device():
    """Where Triton kernels run: compiled on a GPU, else in Triton's interpreter."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _free_gpu_memory():
    """Some tests take tens of gigabytes, which torch would keep from the other test processes."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
