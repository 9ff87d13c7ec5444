"""TF32 on the PyTorch side, imitated on the CPU by a convolution that obeys the same switch."""

import pytest
import torch
from torch import nn

from exports import around, blamed, compared, exported
from onnxval.source.user_module import CONVOLUTIONS, UserModule
from scripted import as_tf32


def is_on():
    return torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.fixture
def module(monkeypatch):
    monkeypatch.setattr(UserModule, "tf32_switches", lambda self: [CONVOLUTIONS] * is_on())
    found = around(nn.Tanh())
    found.last.register_forward_pre_hook(lambda _, given: as_tf32(given[0]) if is_on() else None)
    return found


def test_it_is_named_as_the_cause_and_turning_it_off_is_the_fix(module):
    (found,) = compared(exported(around(nn.Tanh())), module, atol=1e-5).comparisons
    cause = found.first_divergent
    assert (found.verdict, cause.cause, cause.provider, cause.confirmed) == ("drift", "tf32", "pytorch", True)
    assert found.cure.session_code == 'torch.backends.cudnn.conv.fp32_precision = "ieee"'
    assert is_on()


def test_it_hides_no_smaller_fault(module):
    module.last.weight.data *= 1.0001
    assert blamed(compared(exported(around(nn.Tanh())), module)) == ["last"]
