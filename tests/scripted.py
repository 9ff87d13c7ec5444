"""A runtime that misbehaves on cue. It runs in the test's own process, so a comparison takes milliseconds."""

import itertools
from collections import defaultdict

import torch

from onnxval.errors import ProviderError
from onnxval.interpreter.run import Interpreter
from onnxval.numerics.convert import to_numpy
from onnxval.runtimes import Runtime, Session, Tap


def one_ulp_up(value, call=0):
    return torch.nextafter(value, torch.full_like(value, torch.inf))


def gain(factor, calls=None):
    """Scales a tensor: always, or on those of its computations, counted from 0, for which `calls` is true."""
    return lambda value, call: value * factor if calls is None or calls(call) else value


def as_tf32(value, call=0):
    return ((value.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Scripted(Runtime):
    """`changes` maps a tensor to a function of its value and of how often it has been computed.

    `fused` and `tf32` do the same, but only until the optimizers or TF32 are turned off; `hides` are the tensors that
    the optimizers swallow. `refuses` gets "load", "run" or "tap", the runtime and the model, and says whether to fail.
    """

    needs_worker = False

    def __init__(self, name="scripted", changes=None, fused=None, tf32=None, hides=(), refuses=None):
        super().__init__(name, {})
        self.changes, self.fused, self.tf32, self.hides = changes or {}, fused or {}, tf32 or {}, set(hides)
        self.refuses = refuses or (lambda action, runtime, model: False)
        self.calls = defaultdict(itertools.count)

    def attempt(self, action, model):
        if self.refuses(action, self, model):
            raise ProviderError(f"{self}: refuses to {action}", provider=str(self))

    def load(self, model):
        self.attempt("load", model)
        return _Session(self, model)

    @property
    def optimizes(self):
        return "opt" not in self.options and "Fuse" not in self.options.get("disable", "")

    def unoptimized(self):
        return self.with_options({"opt": "none"}) if "opt" not in self.options and (self.fused or self.hides) else None

    def passes(self):
        return ["Fold", "Fuse", "Prune"]

    def without_passes(self, passes):
        return self.with_options({"disable": "+".join(passes)})

    def in_full_precision(self):
        return self.with_options({"tf32": "off"}) if self.tf32 and "tf32" not in self.options else None

    @property
    def precision(self):
        return "tf32" if self.in_full_precision() else "f32"


class _Session(Session):
    def __init__(self, runtime, model):
        self.runtime, self.model = runtime, model
        changes = (runtime.fused if runtime.optimizes else {}) | runtime.changes
        changes |= runtime.tf32 if runtime.in_full_precision() else {}
        made = {node.name: node.outputs[0].name for node in model.graph.all_nodes()}

        def disturb(node, value):
            tensor = made.get(node) or made.get(node.rpartition("/")[2])
            return changes[tensor](value, next(runtime.calls[tensor])) if tensor in changes else value

        self.interpreter = Interpreter(model)
        self.interpreter.disturb = disturb

    def run(self, inputs):
        self.runtime.attempt("run", self.model)
        return self.interpreter.run(inputs)

    def tap(self, inputs, budget):
        hidden = self.runtime.hides if self.runtime.optimizes else set()
        names = frozenset(value.name for node in self.model.graph for value in node.outputs if value.name) - hidden

        def tensors():
            self.runtime.attempt("tap", self.model)
            for node, results in self.interpreter.steps(inputs):
                yield from (
                    (v.name, to_numpy(x)) for v, x in zip(node.outputs, results, strict=True) if v.name in names
                )

        return Tap(names, tensors())
