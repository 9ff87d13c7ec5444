"""Running the onnxval operators' ONNX expansions and Triton kernels on the same NumPy inputs."""

import numpy as np
import onnxruntime
import torch

from onnxval_models.functions import call_model


def expand(op_type, inputs, provider="CPUExecutionProvider", optimize=True, **attributes):
    options = onnxruntime.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = call_model(op_type, inputs, **attributes).SerializeToString()
    return onnxruntime.InferenceSession(model, options, providers=[provider]).run(None, inputs)


def launch(launcher, inputs, device, **attributes):
    results = launcher(**{name: torch.from_numpy(array).to(device) for name, array in inputs.items()}, **attributes)
    return [result.cpu().numpy() for result in (results if isinstance(results, tuple) else [results])]


def noise(*shape, dtype=np.uint8, seed=0):
    """Levels over the whole range of an 8-bit type; 0 to 255 for a float."""
    lowest = -128 if dtype == np.int8 else 0
    return np.random.default_rng(seed).integers(lowest, lowest + 256, shape).astype(dtype)


def homographies(count, source, size, seed=0):
    """Tilted views that take in the image and a margin round it."""
    rng = np.random.default_rng(seed)
    unit = np.array([[1.5, 0, -0.25], [0, 1.5, -0.25], [0, 0, 1]]) + rng.uniform(-0.15, 0.15, (count, 3, 3))
    return (np.diag([source[1], source[0], 1]) @ unit @ np.diag([1 / size[1], 1 / size[0], 1])).astype(np.float32)
