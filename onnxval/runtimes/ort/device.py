"""Running an ORT session on torch's CUDA tensors, so that a tapped tensor is judged where it was made."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from onnxval.load.values import Value
from onnxval.numerics.convert import numpy_type
from onnxval.runtimes.ort import sessions
from onnxval.runtimes.session import Arrays, as_array

# The large tensors have these types. The others are mostly shapes and indices, which ORT keeps on the host.
_ON_DEVICE = ("tensor(float)", "tensor(float16)")
_BINDABLE = (*_ON_DEVICE, *(f"tensor({name})" for name in ("double", "bool", "int8", "uint8", "int32", "int64")))


def run_on_device(session: Any, inputs: Arrays) -> dict[str, Value]:
    declared, outputs = session.get_inputs(), session.get_outputs()
    if any(info.type not in _BINDABLE for info in (*declared, *outputs)):
        return sessions.run(session, {name: as_array(value) for name, value in inputs.items()})
    binding = session.io_binding()
    alive: list[Any] = []
    with sessions.explained_errors():
        for info in declared:
            value = inputs[info.name]
            if isinstance(value, torch.Tensor) and value.is_cuda and value.numel() and info.type in _ON_DEVICE:
                alive.append(value := value.contiguous())
                binding.bind_input(
                    info.name, "cuda", value.device.index, numpy_type(value), value.shape, value.data_ptr()
                )
            else:
                alive.append(value := np.asarray(as_array(value), order="C"))
                binding.bind_cpu_input(info.name, value)
        for info in outputs:
            binding.bind_output(info.name, "cuda" if info.type in _ON_DEVICE else "cpu")
        # ORT has a stream of its own, and may reuse the memory of tensors that torch is still reading.
        torch.cuda.synchronize()
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return {
            info.name: _value_of(made, info.type) for info, made in zip(outputs, binding.get_outputs(), strict=True)
        }


def _value_of(made: Any, declared_type: str) -> Value:
    if declared_type in _ON_DEVICE and 0 not in made.shape():
        return torch.from_dlpack(made)
    return np.array(made.numpy())
