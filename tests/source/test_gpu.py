"""A module on the GPU, where PyTorch uses TF32 for convolutions unless told otherwise."""

import pytest
import torch
from torch import nn

from exports import blamed, chain, compared, exported

pytestmark = pytest.mark.gpu


def wide():
    torch.manual_seed(0)
    return chain(first=nn.Conv2d(64, 128, 3), relu=nn.ReLU(), last=nn.Conv2d(128, 64, 3))


@pytest.fixture
def sample():
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs a GPU with TF32")
    return torch.randn(4, 64, 32, 32, generator=torch.Generator().manual_seed(0))


def test_tf32_in_pytorch_is_named_and_is_no_fault(sample):
    model, module = exported(wide(), sample), wide().cuda()
    (found,) = compared(model, module, sample, provider="cpu").comparisons
    assert (found.verdict, found.first_divergent.cause, found.first_divergent.provider) == (
        "precision",
        "tf32",
        "pytorch",
    )
    (found,) = compared(model, module, sample, provider="cpu", atol=1e-5).comparisons
    assert (found.verdict, found.cure.provider) == ("drift", "pytorch:tf32=off")
    assert torch.backends.cudnn.conv.fp32_precision == "tf32" and torch.backends.cudnn.allow_tf32


def test_tf32_hides_no_small_fault(sample):
    module = wide().cuda()
    module.first.weight.data *= 1.0001
    assert blamed(compared(exported(wide(), sample), module, sample, provider="cpu")) == ["first"]
