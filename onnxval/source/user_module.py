"""The user's module, which every run leaves as it found it."""

from __future__ import annotations

import copy
import hashlib
import operator
import os
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from onnxval.errors import InputError
from onnxval.load.folders import file_of
from onnxval.load.user_code import describe_failure, load_function

# Under torch.backends.
CONVOLUTIONS, PRODUCTS = "cudnn.conv", "cuda.matmul"
_FIRST_WITH_TF32 = 8
_CONTAINERS = list, dict, set, OrderedDict, defaultdict
_TABLES = frozenset(vars(nn.Module()))


class UserModule:
    def __init__(self, root: nn.Module):
        # torch.compile's wrapper would compile the hooks in.
        self.root: nn.Module = getattr(root, "_orig_mod", root)
        self.modules = dict(self.root.named_modules())
        state = [*self.root.parameters(), *self.root.buffers()]
        self.device = state[0].device if state else torch.device("cpu")
        float_types = {each.dtype for each in self.root.parameters() if each.is_floating_point()}
        self.float_type = float_types.pop() if len(float_types) == 1 else None

    @classmethod
    def load(cls, source: Any) -> UserModule:
        if isinstance(source, nn.Module):
            return cls(source)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"source is a torch.nn.Module or 'FILE.py:FUNCTION', not {type(source).__name__}")
        found = load_function(source)
        try:
            module = found if isinstance(found, nn.Module) else found()
        except (Exception, SystemExit) as error:
            raise InputError(f"--source failed: {describe_failure(error, file_of(source))}") from error
        if not isinstance(module, nn.Module):
            raise InputError(f"{source} must return a torch.nn.Module, not {type(module).__name__}")
        return cls(module)

    def info(self) -> dict[str, str]:
        device = torch.cuda.get_device_name(self.device) if self._is_on_gpu else self.device.type.upper()
        return {"device": device, "torch": str(torch.__version__)}

    @property
    def _is_on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def judging_device(self) -> torch.device:
        return self.device if self._is_on_gpu else torch.device("cpu")

    @property
    def in_training(self) -> list[str]:
        return [name for name, module in self.modules.items() if module.training]

    def digest(self) -> str:
        """Of the structure, the mode and the weights."""
        whole = hashlib.sha256(f"{self.root}{self.in_training}".encode())
        for tensor in (*self.root.parameters(), *self.root.buffers()):
            whole.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return whole.hexdigest()

    def tf32_switches(self) -> list[str]:
        """Those that let this module use TF32 now."""
        if not self._is_on_gpu or torch.cuda.get_device_capability(self.device)[0] < _FIRST_WITH_TF32:
            return []
        if not hasattr(torch.backends.cuda.matmul, "fp32_precision"):
            raise InputError(f"a module on a GPU needs torch 2.9 or later, not {torch.__version__}: move it to the CPU")
        return [name for name in (CONVOLUTIONS, "cudnn.rnn", PRODUCTS) if _switch(name).fp32_precision == "tf32"]

    @contextmanager
    def without_tf32(self, applies: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            for switch in map(_switch, self.tf32_switches() if applies else ()):
                stack.callback(setattr, switch, "fp32_precision", "tf32")
                switch.fp32_precision = "ieee"
            yield

    @contextmanager
    def borrowed(self, in_eval_mode: bool = False) -> Iterator[nn.Module]:
        """Afterwards its buffers, attributes and mode, and the random generators, are as before."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.random.fork_rng([self.device] if self._is_on_gpu else []))
            for module in self.modules.values():
                stack.enter_context(_state_kept(module))
            yield self.root.eval() if in_eval_mode else self.root

    def random_state(self) -> torch.Tensor:
        return torch.cat(
            [torch.get_rng_state(), *[torch.cuda.get_rng_state(self.device) for _ in range(self._is_on_gpu)]]
        )


def _switch(name: str) -> Any:
    return operator.attrgetter(name)(torch.backends)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


@contextmanager
def _state_kept(module: nn.Module) -> Iterator[None]:
    """The run works on copies of the buffers, which BatchNorm would update in training mode."""
    attributes, buffers, was_training = dict(vars(module)), dict(module._buffers.items()), module.training
    # A cache or a list of features is filled in place. PyTorch's own tables are left out, since the hooks are in them.
    own = (each for name, each in attributes.items() if name not in _TABLES and type(each) in _CONTAINERS)
    contents = [(each, copy.copy(each)) for each in own]
    for name, buffer in buffers.items():
        if buffer is not None and not nn.parameter.is_lazy(buffer):
            module._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for name in [name for name, _ in module._buffers.items() if name not in buffers]:
            del module._buffers[name]
        for name, buffer in buffers.items():
            module._buffers[name] = buffer
        for name in vars(module).keys() - attributes.keys():
            del vars(module)[name]
        for container, content in contents:
            _refill(container, content)
        vars(module).update(attributes)
        module.training = was_training
