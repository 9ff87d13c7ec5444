"""A run that replays stretches of nodes gives the bits of one that goes node by node."""

import numpy as np
import pytest

from graphs import normal, parse
from onnxval.interpreter import cuda_graphs
from onnxval.interpreter.cuda_graphs import Stretch, in_stretches
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import load_model
from onnxval.numerics.convert import to_numpy
from onnxval.ops import OPERATORS
from onnxval.runtimes import Provider, parse_provider
from onnxval_models.operators import OPERATORS as CASES

DENSE = sorted({op.op_type for op in OPERATORS if op.triton and not op.triton.always})

NETWORK = """(float[N,8,H,6] x, bool flag) => (float[] b, float[] y) {
    [conv] a = Conv<pads=[1,1,1,1]>(x, w)
    [six] six = Constant<value_float=6.0>()
    [clip] b = Clip(a, "", six)
    [pool] c = MaxPool<kernel_shape=[2,2]>(b)
    [tanh] d = Tanh(c)
    [branch] e = If(flag) <then_branch = g() => (float[] t) { t = Neg(c) },
                           else_branch = h() => (float[] u) { u = Abs(d) }>
    [sum] f = ReduceSum(e, axes)
    [exp] g = Sigmoid(f)
    [softmax] h = Softmax(g)
    [add] y = Add(h, d)
}"""


def network():
    return load_model(parse(NETWORK, w=normal(8, 8, 3, 3), axes=[1]))


def samples():
    """The shapes repeat, change and come back, and the values never repeat."""
    return [
        {"x": normal(2, 8, rows, 6, seed=i), "flag": np.array(i % 2 == 0)}
        for i, rows in enumerate([5] * 4 + [7] * 3 + [5])
    ]


def is_dense(node):
    return node.name not in ("six", "branch", "sum")


def test_stretches_end_where_another_node_needs_them():
    six, first, branch, total, second = in_stretches(network().graph, is_dense)
    assert [six.name, branch.name, total.name] == ["six", "branch", "sum"]
    assert isinstance(first, Stretch) and [node.name for node in first.nodes] == ["conv", "clip", "pool", "tanh"]
    assert [value.name for value in first.outputs] == ["b", "c", "d"]
    assert [value.name for value in second.reads] == ["f", "d"]


def test_stretches_give_the_results_of_single_nodes():
    interpreter = Interpreter(network())
    interpreter.only_launches = is_dense
    for inputs in samples()[:2]:
        found = {name: to_numpy(value) for name, value in interpreter.results(inputs).items()}
        np.testing.assert_equal(found, interpreter.run(inputs))


@pytest.mark.gpu
def test_a_replay_has_the_bits_of_the_tapped_run():
    with Provider(parse_provider("triton")) as provider, provider.load(network()) as session:
        runs = [session.run(inputs) for inputs in samples()]
        assert session._interpreter.cuda_graphs.replays == 2 * 3
        for inputs, outputs in zip(samples(), runs, strict=True):
            tapped = dict(session.tap(inputs, 1 << 30).tensors)
            np.testing.assert_equal(outputs, {name: to_numpy(tapped[name]) for name in outputs})


@pytest.mark.gpu
@pytest.mark.parametrize("name", DENSE)
def test_every_dense_kernel_can_be_replayed(name, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_FEWEST_NODES", 1)
    with Provider(parse_provider("triton")) as provider:
        for case in CASES[name].cases:
            with provider.load(load_model(case.model)) as session:
                first, *_, replayed = (session.run(case.inputs) for _ in range(4))
                np.testing.assert_equal(replayed, first, err_msg=case.id)
