"""Graphs that ONNX Runtime's CPU optimizers rewrite, some rightly and some wrongly."""

import ml_dtypes
import numpy as np

from graphs import normal, parse


def graph(body, x, opset=19, **weights):
    """`body` makes `y` of `x`. The negations round it keep the rewritten tensors off the model's edges."""
    kind = "float16" if x.dtype == np.float16 else "float"
    text = f"({kind}{list(x.shape)} given) => ({kind}[] result) {{ x = Neg(given)\n{body}\nresult = Neg(y) }}"
    return parse(text, opset, **weights), {"given": -x}


def qdq(source, result, grid):
    quantize = f"{result}_q = QuantizeLinear({source}, {grid}, {grid}_zero)\n"
    return f"{quantize}{result} = DequantizeLinear({result}_q, {grid}, {grid}_zero)\n"


def grids(kind, **given):
    """Each keyword is a scale and a zero point, the latter counted from the type's lowest value."""
    zeros = {f"{name}_zero": kind(np.iinfo(kind).min + zero) for name, (_, zero) in given.items()}
    return {name: np.float32(scale) for name, (scale, _) in given.items()} | zeros


IMAGE = normal(1, 16, 8, 8)
ROWS = normal(2, 6, 32)
PADS = np.int64([0, 0, 1, 1, 0, 0, 1, 1])
KERNEL = normal(16, 16, 3, 3, seed=1) / 12
NORM = {
    "g": normal(16, seed=2) / 4 + 1,
    "b": normal(16, seed=3),
    "m": normal(16, seed=4),
    "v": normal(16, seed=5) ** 2 + 0.5,
}
CHANNELS = normal(16, 1, 1, seed=6)
SQUARE = normal(32, 32, seed=7) / 6
AFFINE = {"g": normal(32, seed=8) / 4 + 1, "b": normal(32, seed=9)}


def floats(dtype=np.float32, **values):
    return {name: np.asarray(value, dtype) for name, value in values.items()}


def padded(pool, **weights):
    return graph(f"p = Pad(x, pads)\ny = {pool}", IMAGE - 2, pads=PADS, **weights)


def layer_norm(axis=-1, power=2, x=ROWS, **affine):
    body = f"""mean = ReduceMean<axes=[{axis}]>(x)
        d = Sub(x, mean)
        s = Pow(d, power)
        variance = ReduceMean<axes=[{axis}]>(s)
        e = Add(variance, epsilon)
        r = Sqrt(e)
        n = Div(d, r)
        t = Mul(n, g)
        y = Add(t, b)"""
    return graph(body, x, 17, **floats(x.dtype, power=power, epsilon=1e-5, **(affine or AFFINE)))


def gelu(root=2**0.5, x=ROWS * 3):
    body = "a = Div(x, root)\ne = Erf(a)\np = Add(e, one)\nm = Mul(x, p)\ny = Mul(m, half)"
    return graph(body, x, **floats(x.dtype, root=root, one=1, half=0.5))


def tanh_gelu():
    body = """c = Pow(x, three)
        k = Mul(c, cubic)
        s = Add(x, k)
        u = Mul(s, gain)
        t = Tanh(u)
        p = Add(t, one)
        h = Mul(x, half)
        y = Mul(h, p)"""
    return graph(body, ROWS * 3, **floats(three=3, cubic=0.044715, gain=(2 / np.pi) ** 0.5, one=1, half=0.5))


def attention(x=ROWS):
    body = """q = MatMul(x, wq)
        k = MatMul(x, wk)
        kt = Transpose<perm=[0,2,1]>(k)
        s = MatMul(q, kt)
        d = Div(s, root)
        p = Softmax(d)
        o = MatMul(p, x)
        r = Add(o, x)
        y = LayerNormalization(r, g, b)"""
    return graph(body, x, **floats(x.dtype, wq=SQUARE, wk=SQUARE.T, root=32**0.5, **AFFINE))


def int4_matmul(block):
    weights = np.random.default_rng(0).integers(-8, 8, (64, 32)).astype(ml_dtypes.int4)
    scales = np.abs(normal(64 // block, 32)) / 20 + np.float32(0.01)
    body = f"w = DequantizeLinear<axis=0, block_size={block}>(w4, scales)\ny = MatMul(x, w)"
    return graph(body, normal(8, 64), 21, w4=weights, scales=scales)


def conv_layer(i):
    conv = f"k{i} = DequantizeLinear(w8, ws, wz)\nc{i} = Conv<pads=[1,1,1,1]>(a{i}, k{i})\n"
    return conv + qdq(f"c{i}", f"a{i + 1}", "s")


def quantized(kind):
    def between(node, first=(0.031, 120), second=(0.043, 131), x=IMAGE, **weights):
        body = f"{qdq('x', 'a', 's')}{node}\n{qdq('z', 'y', 't')}"
        return graph(body, x, **grids(kind, s=first, t=second), **weights)

    def before(node, grid, **weights):
        return graph(f"{node}\n{qdq('z', 'y', 't')}", IMAGE * 3, **grids(kind, t=grid), **weights)

    def after(node, **weights):
        return graph(f"{qdq('x', 'a', 's')}{node}", IMAGE, **grids(kind, s=(0.031, 120)), **weights)

    def stored(array):
        # Larger weights saturate ORT's uint8 by int8 products on a CPU without VNNI.
        return {"w8": np.round(array / 0.01).clip(-60, 60).astype(np.int8), "ws": np.float32(0.01), "wz": np.int8(0)}

    weight = "w = DequantizeLinear(w8, ws, wz)\n"
    limits = floats(low=0, high=6)
    pool = "MaxPool<kernel_shape=[2,2], strides=[2,2]>"
    shape = np.int64([16, 64])
    return {
        "two grids, fine first": between("z = Identity(a)", (0.02, 128), (0.25, 128)),
        "one grid twice": between("z = Identity(a)", (0.03, 128), (0.03, 128)),
        "Conv": between(f"{weight}z = Conv<pads=[1,1,1,1]>(a, w)", **stored(KERNEL)),
        "Conv, Relu": between(f"{weight}c = Conv(a, w)\nz = Relu(c)", second=(0.02, 0), **stored(KERNEL)),
        "MatMul": between(f"{weight}z = MatMul(a, w)", x=ROWS, **stored(SQUARE)),
        "Add": between("z = Add(a, a)"),
        "Add on ties": between(
            "t2 = Transpose<perm=[0,1,3,2]>(a)\n" + qdq("t2", "b", "s") + "z = Add(a, b)", (0.03, 127), (0.06, 127)
        ),
        "AveragePool on ties": between(
            "z = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)", (0.03, 127), (0.03, 127)
        ),
        "AveragePool on ties, then Conv": between(
            f"p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)\n{qdq('p', 'b', 's')}{weight}z = Conv(b, w)",
            (0.03, 127),
            **stored(KERNEL),
        ),
        "GlobalAveragePool on ties": between(
            "z = GlobalAveragePool(a)", (0.03, 127), (0.03, 127), normal(1, 256, 2, 1)
        ),
        "Conv with a float bias": between(f"{weight}z = Conv(a, w, b)", b=NORM["b"], **stored(KERNEL)),
        "Conv with float weights": between("z = Conv(a, w, b)", b=NORM["b"], w=KERNEL),
        "ten Convs": graph(
            qdq("x", "a0", "s") + "".join(map(conv_layer, range(10))) + "y = Abs(a10)",
            IMAGE,
            **grids(kind, s=(0.031, 120)),
            **stored(KERNEL),
        ),
        "MatMul to float": graph(
            f"{qdq('x', 'a', 's')}{weight}y = MatMul(a, w)", ROWS, **grids(kind, s=(0.031, 120)), **stored(SQUARE)
        ),
        "two grids in a row": graph(
            qdq("x", "a", "s") + qdq("a", "y", "t"), IMAGE, **grids(kind, s=(0.25, 128), t=(0.02, 128))
        ),
        "Concat": between("z = Concat<axis=1>(a, a)"),
        "Sigmoid": between("z = Sigmoid(a)", second=(1 / 256, 0)),
        "LeakyRelu": between("z = LeakyRelu<alpha=0.1>(a)"),
        "Softmax": between("z = Softmax(a)", second=(1 / 256, 0)),
        "Softmax on a coarse grid": between("z = Softmax(a)", second=(0.013, 10)),
        "Softmax on the quantizer's grid": between("z = Softmax(a)", second=(1 / 255, 0)),
        "attention": graph(
            f"{qdq('x', 'a', 's')}l = Add(a, a)\n{qdq('l', 'b', 's')}p = Softmax(b)\n{qdq('p', 'c', 'u')}"
            f"{weight}z = MatMul(c, w)\n{qdq('z', 'y', 't')}",
            ROWS,
            **grids(kind, s=(0.062, 120), u=(1 / 255, 0), t=(0.004, 128)),
            **stored(SQUARE),
        ),
        "GlobalAveragePool": between("z = GlobalAveragePool(a)", second=(0.003, 128)),
        "AveragePool with pads": between("z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)"),
        "AveragePool, ceil_mode": between(
            "z = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>(a)"
        ),
        "MaxPool": between(f"z = {pool}(a)", second=(0.031, 120)),
        "Relu before": before("z = Relu(x)", (0.05, 0)),
        "Relu before, zero point inside": before("z = Relu(x)", (0.05, 100)),
        "Clip before": before("z = Clip(x, low, high)", (6 / 255, 0), **limits),
        "Clip before, wider grid": before("z = Clip(x, low, high)", (0.05, 20), **limits),
        "three moves before": before(
            f"p = {pool}(x)\nu = Transpose(p)\nz = Reshape(u, flat)", (0.05, 128), flat=np.int64([-1])
        ),
        "MaxPool after": after(f"y = {pool}(a)"),
        "Reshape, Transpose after": after("r = Reshape(a, shape)\ny = Transpose(r)", shape=shape),
    }


HALF = IMAGE.astype(np.float16)
CONV_CHAIN = "c = Conv<pads=[1,1,1,1]>(x, w)\nn = BatchNormalization(c, g, b, m, v)\nr = Relu(n)\ny = Add(r, x)"
GRAPHS = {
    "Pad, MaxPool 2x2": padded("MaxPool<kernel_shape=[2,2]>(p)"),
    "Pad, MaxPool with ceil_mode": padded("MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(p)"),
    "Pad, AveragePool": padded("AveragePool<kernel_shape=[3,3]>(p)"),
    "Pad, AveragePool that counts pads": padded(
        "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(p)"
    ),
    "Pad, Conv": padded("Conv(p, w)", w=KERNEL),
    "Pad, Cast, MaxPool": graph(
        "p = Pad(x, pads)\nc = Cast<to=1>(p)\ny = MaxPool<kernel_shape=[3,3]>(c)", IMAGE - 2, pads=PADS
    ),
    "Conv, BatchNormalization, Relu, Add": graph(CONV_CHAIN, IMAGE, w=KERNEL, **NORM),
    "Conv, Mul, Add": graph("c = Conv(x, w)\nm = Mul(c, k)\ny = Add(m, k)", IMAGE, w=KERNEL, k=CHANNELS),
    "Conv, Add that cancels its bias": graph(
        "c = Conv(x, w, b)\ny = Add(c, k)", IMAGE, w=KERNEL, b=CHANNELS.ravel() * 1e3, k=CHANNELS * -1e3
    ),
    "Conv, HardSigmoid, Mul": graph("c = Conv(x, w)\nh = HardSigmoid(c)\ny = Mul(c, h)", IMAGE, w=KERNEL),
    "Conv, Sigmoid, Mul": graph("c = Conv(x, w)\nh = Sigmoid(c)\ny = Mul(c, h)", IMAGE * 9, w=KERNEL),
    "Conv, Resize": graph(
        'c = Conv(x, w)\ny = Resize<mode="linear">(c, "", up)', IMAGE, w=KERNEL, up=np.float32([1, 1, 2, 2])
    ),
    "Relu, Clip": graph("r = Relu(x)\ny = Clip(r, low, high)", IMAGE, **floats(low=-1, high=1)),
    "Div, Mul": graph("e = Exp(x)\nr = Div(one, e)\ny = Mul(r, x)", IMAGE, **floats(one=1)),
    "MatMul, Add, Relu": graph("m = MatMul(x, w)\na = Add(m, b)\ny = Relu(a)", ROWS, w=SQUARE, b=AFFINE["b"]),
    "MatMul, scaled": graph("s = Mul(x, k)\nm = MatMul(s, w)\ny = Div(m, k)", ROWS, w=SQUARE, **floats(k=0.3)),
    "MatMul, BatchNormalization": graph(
        "p = MatMul(x, w)\ny = BatchNormalization(p, g, b, m, v)", ROWS[0], w=SQUARE[:, :16], **NORM
    ),
    "Transpose, Gemm": graph("t = Transpose(x)\ny = Gemm<transA=1>(t, w)", ROWS[0], w=SQUARE),
    "idle Transpose, Gemm": graph("t = Transpose<perm=[0,1]>(x)\ny = Gemm(t, w)", normal(32, 32), w=SQUARE),
    "Transpose, MatMul of a vector": graph("t = Transpose(x)\ny = MatMul(t, w)", normal(32, 32), w=SQUARE[0]),
    "Transposes round Add and Relu": graph(
        "t = Transpose<perm=[0,1,3,2]>(x)\na = Add(t, k)\nr = Relu(a)\ny = Transpose<perm=[0,1,3,2]>(r)",
        IMAGE,
        k=normal(8),
    ),
    "Casts through float16": graph("h = Cast<to=10>(x)\ny = Cast<to=1>(h)", IMAGE),
    "Casts through int32 and bool": graph("h = Cast<to=6>(x)\nb = Cast<to=9>(h)\ny = Cast<to=1>(b)", IMAGE),
    "LayerNorm": layer_norm(),
    "LayerNorm far from zero": layer_norm(x=ROWS + 100),
    "LayerNorm of a fourth power": layer_norm(power=4),
    "LayerNorm over a middle axis": layer_norm(axis=1),
    "Gelu": gelu(),
    "Gelu with a rounded root": gelu(root=1.4142099618911743),
    "Gelu by tanh": tanh_gelu(),
    "attention": attention(),
    "Add, LayerNormalization far from zero": graph(
        "e = Abs(x)\ns = Add(x, e)\ny = LayerNormalization(s, g, b)", ROWS + 30, **AFFINE
    ),
    "float16 Conv chain": graph(CONV_CHAIN, HALF, **floats(np.float16, w=KERNEL, **NORM)),
    "float16 Conv, Mul, Add": graph(
        "c = Conv(x, w)\nm = Mul(c, k)\ny = Add(m, k)", HALF, **floats(np.float16, w=KERNEL, k=CHANNELS)
    ),
    "float16 Gelu": gelu(x=ROWS.astype(np.float16)),
    "float16 LayerNorm": layer_norm(x=ROWS.astype(np.float16)),
    "float16 attention": attention(ROWS.astype(np.float16)),
    "int4 MatMul": int4_matmul(32),
    "dynamically quantized MatMul": graph(
        "q, s, z = DynamicQuantizeLinear(x)\ni = MatMulInteger(q, w, z)\n"
        "f = Cast<to=1>(i)\nk = Mul(s, ws)\ny = Mul(f, k)",
        ROWS,
        w=(SQUARE * 90).astype(np.int8),
        ws=np.float32(0.01),
    ),
    **{f"{kind.__name__} {name}": case for kind in (np.uint8, np.int8) for name, case in quantized(kind).items()},
}
