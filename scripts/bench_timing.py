"""How the benchmarks time a call on the GPU: the median of `triton.testing.do_bench`, which flushes L2 between runs."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence

import onnx
import onnxruntime
import torch
import triton.testing

Timer = Callable[[Callable[[], object]], float]


def milliseconds(call: Callable[[], object]) -> float:
    return triton.testing.do_bench(call, return_mode="median")


def device_milliseconds(call: Callable[[], object], repeats: int = 25) -> float:
    """As `milliseconds`, but with the host kept ahead. Under do_bench, a slow host leaves the GPU idle mid-call."""
    flush = torch.empty(2**29, dtype=torch.int32, device="cuda")  # 2 GiB: about half a millisecond
    call()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


@functools.cache
def bandwidth() -> float:
    """Bytes read and written a second in a large copy on this GPU: about 3.0e12 on an H100."""
    source, target = torch.empty(2, 2**28, device="cuda")
    return 2 * source.nbytes / milliseconds(lambda: target.copy_(source)) * 1e3


def floor_milliseconds(*tensors: torch.Tensor) -> float:
    """The time to move every byte of `tensors` once."""
    return sum(tensor.nbytes for tensor in tensors) / bandwidth() * 1e3


def ort_cuda_milliseconds(
    model: onnx.ModelProto,
    inputs: Mapping[str, torch.Tensor],
    outputs: Sequence[torch.Tensor],
    timer: Timer = milliseconds,
) -> float:
    """Time ONNX Runtime's CUDA provider with nothing copied, allocated or waited for; it fills `outputs`.

    The tensors are contiguous and on the GPU. Both ORT and the timer use one stream, which is not the default one: ORT
    takes that stream's null handle to mean a stream of its own.
    """
    stream = torch.cuda.Stream()
    provider = ("CUDAExecutionProvider", {"user_compute_stream": str(stream.cuda_stream)})
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider], enable_fallback=False)
    if provider[0] not in session.get_providers():
        raise RuntimeError("ONNX Runtime has no CUDA provider here: install onnxruntime-gpu")
    binding = session.io_binding()
    for name, tensor in inputs.items():
        binding.bind_ortvalue_input(name, onnxruntime.OrtValue.from_dlpack(tensor))
    for spec, tensor in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(spec.name, onnxruntime.OrtValue.from_dlpack(tensor))
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        return timer(lambda: session.run_with_iobinding(binding, options))
