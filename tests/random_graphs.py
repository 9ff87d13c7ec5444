"""Seeded random models: a convolutional trunk, then a stack of token layers, with side outputs along the way."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

# ORT's NCHWc rewrite takes multiples of 8 or 16 as they are, pads 12 and 20, and leaves 3 and 6 alone.
CHANNELS = (3, 6, 8, 12, 16, 16, 20, 32, 32)


class RandomGraph:
    """A tensor is a pair of its name and shape. `weights` maps each trained weight to the node that reads it."""

    def __init__(self, seed, decisions=True):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.weights = [], {}, {}
        shape = (self.pick(1, 1, 2), self.pick(*CHANNELS), self.pick(6, 8, 9), self.pick(6, 8))
        self.inputs = {"x": self.rng.standard_normal(shape).astype(np.float32)}
        self.seen = [("x", shape)]
        trunk = [self.conv] * 5 + [self.residual, self.residual, self.pool, self.resize, self.gate, self.concat]
        trunk += [self.split, self.broadcast, self.activation, self.batch_norm, self.pad]
        tokens = [self.dense, self.dense, self.layer_norm, self.gelu, self.attention, self.softmax, self.transpose]
        tokens += [self.broadcast, self.centre, self.residual, *[self.where, self.top_k] * decisions]
        self.grow(trunk, self.pick(1, 3, 5, 7))
        if self.pick(True, True, False):
            self.seen.append(self.flatten(*self.seen[-1]))
            self.grow(tokens, self.pick(1, 3, 5))
        outputs = [self.seen[-1], *[self.pick(*self.seen[1:])] * self.pick(0, 1)]
        if head := self.pick(None, self.gemm, *[self.arg_max] * decisions):
            outputs.append(head(*self.seen[-1]))
        self.outputs = dict(outputs)

    def model(self, **changed_weights):
        def declare(name, shape):
            kind = TensorProto.INT64 if name.startswith("ArgMax") else TensorProto.FLOAT
            return helper.make_tensor_value_info(name, kind, [int(size) for size in shape])

        graph = helper.make_graph(
            self.nodes,
            "random",
            [declare(*self.seen[0])],
            [declare(*output) for output in self.outputs.items()],
            [numpy_helper.from_array(array, name) for name, array in (self.constants | changed_weights).items()],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def grow(self, layers, count):
        for _ in range(count):
            self.seen.append(self.pick(*layers)(*self.seen[-1]))

    def node(self, op_type, *inputs, outputs=1, **attributes):
        name = f"{op_type}_{len(self.nodes)}"
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        self.weights |= {given: name for given in names if given.startswith("weight")}
        results = [f"{name}.{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def constant(self, value, kind="constant"):
        array = np.asarray(value)
        name = f"{kind}_{len(self.constants)}"
        self.constants[name] = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return name

    def weight(self, *shape, scale=0.3, mean=0.0):
        return self.constant(self.rng.standard_normal(shape) * scale + mean, "weight")

    def conv(self, x, shape, filters=None):
        stride = 1 if filters or min(shape[2:]) < 5 else self.pick(1, 1, 2)
        filters, size = filters or self.pick(*CHANNELS), self.pick(1, 3)
        group = self.pick(1, filters) if filters == shape[1] else 1
        depth = shape[1] // group
        weights = [self.weight(filters, depth, size, size, scale=(depth * size * size) ** -0.5)]
        weights += [self.weight(filters)] if self.pick(True, False) else []
        y = self.node("Conv", x, *weights, group=group, pads=[size // 2] * 4, strides=[stride] * 2)
        result = y, (shape[0], filters, *(-(-side // stride) for side in shape[2:]))
        for layer in (self.batch_norm, self.activation):
            result = layer(*result) if self.pick(True, False) else result
        return result

    def batch_norm(self, x, shape):
        gain, variance = (self.weight(shape[1], scale=0.1, mean=1) for _ in range(2))
        return self.node("BatchNormalization", x, gain, self.weight(shape[1]), self.weight(shape[1]), variance), shape

    def activation(self, x, shape):
        kind = self.pick("Relu", "Relu", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Clip", "")
        if not kind:
            return self.node("Mul", x, self.node("Sigmoid", x)), shape
        return self.node(kind, x, *[0.0, 6.0] * (kind == "Clip")), shape

    def residual(self, x, shape):
        skip = self.pick(*(name for name, other in self.seen if other == shape))
        y, _ = self.conv(x, shape, shape[1]) if len(shape) == 4 else self.dense(x, shape, shape[-1])
        result = self.node("Add", *self.pick((y, skip), (skip, y))), shape
        return self.activation(*result) if self.pick(True, False) else result

    def pool(self, x, shape):
        stride = self.pick(1, 2)
        y = self.node(self.pick("MaxPool", "AveragePool"), x, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2)
        return y, (*shape[:2], *(-(-side // stride) for side in shape[2:]))

    def resize(self, x, shape):
        if max(shape[2:]) > 9:
            return self.pool(x, shape)
        mode, coordinates = self.pick("nearest", "linear"), self.pick("asymmetric", "half_pixel", "align_corners")
        options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
        return self.node("Resize", x, "", [1.0, 1.0, 2.0, 2.0], **options), (*shape[:2], shape[2] * 2, shape[3] * 2)

    def pad(self, x, shape):
        padded = self.node("Pad", x, [0, 0, 1, 1, 0, 0, 1, 1])
        return self.conv(padded, (*shape[:2], shape[2] + 2, shape[3] + 2))

    def gate(self, x, shape):
        squeezed, _ = self.conv(self.node("GlobalAveragePool", x), (*shape[:2], 1, 1), shape[1])
        return self.node("Mul", x, self.node("Sigmoid", squeezed)), shape

    def concat(self, x, shape):
        other, its_shape = self.pick(*(each for each in self.seen if each[1][2:] == shape[2:]))
        y, _ = self.conv(x, shape, filters := self.pick(*CHANNELS))
        return self.node("Concat", y, other, axis=1), (shape[0], filters + its_shape[1], *shape[2:])

    def split(self, x, shape):
        half = shape[1] // 2
        first, second = self.node("Split", x, [half, shape[1] - half], axis=1, outputs=2)
        y, _ = self.conv(first, (shape[0], half, *shape[2:]), half)
        return self.node("Concat", second, y, axis=1), shape

    def broadcast(self, x, shape):
        sizes = self.pick((1,), shape[-1:], (shape[1], *[1] * (len(shape) - 2)))
        return self.node(self.pick("Add", "Sub", "Mul", "Div"), x, self.weight(*sizes, scale=0.1, mean=1)), shape

    def flatten(self, x, shape):
        flat = self.node("Reshape", x, [0, 0, -1])
        return self.transpose(flat, (*shape[:2], shape[2] * shape[3]))

    def transpose(self, x, shape):
        return self.node("Transpose", x, perm=[0, 2, 1]), (shape[0], shape[2], shape[1])

    def dense(self, x, shape, width=None):
        width = width or self.pick(*CHANNELS)
        y = self.node("MatMul", x, self.weight(shape[-1], width, scale=shape[-1] ** -0.5))
        return self.node("Add", y, self.weight(width)) if self.pick(True, False) else y, (*shape[:-1], width)

    def centre(self, x, shape):
        reduction = self.pick("ReduceMean", "ReduceMax", "ReduceSum", "ReduceL2")
        return self.node("Sub", x, self.node("Mul", self.node(reduction, x, [self.pick(1, 2)]), 0.125)), shape

    def layer_norm(self, x, shape):
        centred = self.node("Sub", x, self.node("ReduceMean", x, [-1]))
        variance = self.node("ReduceMean", self.node("Pow", centred, 2.0), [-1])
        y = self.node("Div", centred, self.node("Sqrt", self.node("Add", variance, 1e-5)))
        return self.node("Add", self.node("Mul", y, self.weight(shape[-1], mean=1)), self.weight(shape[-1])), shape

    def gelu(self, x, shape):
        gate = self.node("Add", self.node("Erf", self.node("Div", x, 2**0.5)), 1.0)
        return self.node("Mul", self.node("Mul", x, gate), 0.5), shape

    def softmax(self, x, shape):
        return self.node("Softmax", x, axis=self.pick(1, -1)), shape

    def attention(self, x, shape):
        query, keys = self.dense(x, shape, 8), self.transpose(*self.dense(x, shape, 8))
        scores = self.node("Div", self.node("MatMul", query[0], keys[0]), 8**0.5)
        return self.node("MatMul", self.node("Softmax", scores, axis=-1), x), shape

    def where(self, x, shape):
        return self.node("Where", self.node(self.pick("Greater", "Less"), x, 0.1), x, self.node("Neg", x)), shape

    def top_k(self, x, shape):
        count = min(shape[-1], 3)
        values, indices = self.node("TopK", x, [count], outputs=2)
        return self.pick(values, self.node("GatherElements", x, indices, axis=-1)), (*shape[:-1], count)

    def gemm(self, x, shape):
        depth = int(np.prod(shape[1:]))
        y = self.node(
            "Gemm", self.node("Flatten", x), self.weight(5, depth, scale=depth**-0.5), self.weight(5), transB=1
        )
        return self.activation(y, (shape[0], 5))

    def arg_max(self, x, shape):
        return self.node("ArgMax", x, axis=1, keepdims=0), (shape[0], *shape[2:])
