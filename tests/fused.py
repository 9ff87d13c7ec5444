"""Comparisons of a user's kernels that stay in the test's own process."""

from functools import partial

import onnxval
from scripted import Scripted


def between(inputs, outputs, function, **keywords):
    """A fused kernel of its own, since marking one function twice would make it replace both regions."""
    return onnxval.kernel(inputs=inputs.split(), outputs=outputs.split())(partial(function, **keywords))


def matching(pattern, function, **keywords):
    return onnxval.kernel(pattern=pattern)(partial(function, **keywords))


def compare(model, inputs, kernels, provider="triton", **options):
    options.setdefault("explain", False)
    return onnxval.compare(model, [Scripted(), provider], inputs, kernels=kernels, **options).comparisons[0]


def replaced(comparison):
    return [node.name for node in comparison.nodes if node.ran_on == "user"]
