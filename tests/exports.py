"""Tiny modules, exported by tracing, and comparisons with them that run in the test's own process."""

import io
import warnings

import numpy as np
import onnx
import torch
from torch import nn

import onnxval
from scripted import Scripted


def image(size=8, seed=0):
    return torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(seed))


def exported(module, *arguments, names=True, **options):
    """Without `names`, nothing in the file tells which module a node came from."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, arguments or (image(),), file, dynamo=False, opset_version=17, **options)
    model = onnx.load_from_string(file.getvalue())
    for index, node in enumerate(() if names else model.graph.node):
        node.name = f"n{index}"
    return model


def compared(model, module, *samples, provider=None, **options):
    """Each sample is a tensor, or a tuple of them."""
    names = [each.name for each in model.graph.input]
    rows = [each if isinstance(each, tuple) else (each,) for each in samples or [image()]]
    inputs = [dict(zip(names, map(np.asarray, row), strict=True)) for row in rows]
    return onnxval.compare(model, [provider or Scripted()], inputs, source=module, **options)


def blamed(report):
    return [each.name for each in report.comparisons[0].wrong_modules]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.mix, self.drop, self.gain = nn.Conv2d(4, 4, 1), nn.Dropout(), 1.0
        for each in (self.norm.running_var, self.norm.running_mean, self.norm.weight, self.norm.bias):
            nn.init.uniform_(each, 0.5, 1.5)

    def forward(self, x):
        out = self.drop(self.mix(self.relu(self.norm(self.conv(x)))))
        out += x * self.gain
        return self.relu(out)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(4, 4) for _ in range(3))
        self.act = nn.GELU()

    def forward(self, x):
        tokens = x.flatten(2).transpose(1, 2)
        weights = (self.query(tokens) @ self.key(tokens).transpose(1, 2)).softmax(-1)
        return self.act(weights @ self.value(tokens))


def chain(**modules):
    net = nn.Sequential()
    for name, module in modules.items():
        net.add_module(name, module)
    return net.eval()


def network():
    torch.manual_seed(0)
    blocks = nn.Sequential(Block(), Block())
    return chain(stem=nn.Conv2d(3, 4, 3, padding=1), blocks=blocks, attention=Attention(), head=nn.Linear(4, 2))


def around(part):
    torch.manual_seed(0)
    return chain(first=nn.Conv2d(3, 4, 3, padding=1), relu=nn.ReLU(inplace=True), part=part, last=nn.Conv2d(4, 2, 1))
