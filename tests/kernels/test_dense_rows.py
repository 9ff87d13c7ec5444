"""Reductions, Softmax and the normalisations against torch in float64."""

import pytest
import torch
import torch.nn.functional as F

from graphs import normal
from onnxval_ops.batch_norm import batch_norm
from onnxval_ops.layer_norm import layer_norm
from onnxval_ops.reduce import KINDS, reduce
from onnxval_ops.softmax import softmax

INF, NAN = torch.inf, torch.nan
REFERENCES = {
    "sum": torch.sum,
    "mean": torch.mean,
    "sum_square": lambda x, axis: x.square().sum(axis),
    "l1": lambda x, axis: x.abs().sum(axis),
    "l2": lambda x, axis: x.square().sum(axis).sqrt(),
    "log_sum": lambda x, axis: x.sum(axis).log(),
    "log_sum_exp": torch.logsumexp,
    "max": torch.amax,
    "min": torch.amin,
    "prod": torch.prod,
}
SPECIAL_ROWS = [[1, NAN, 2], [INF, 1, 2], [-INF, 1, 2], [-INF, -INF, -INF], [INF, -INF, 0], [1e4, 1e4, -1e4]]
# Short rows share a program; 5,000 takes several passes of one.
LENGTHS = [1, 37, 5000]


def randn(device, *shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed)).to(device)


def assert_rounded_once(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=1.001 * 2**-24, atol=2**-149, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_reduce(device, kind):
    rows = [1 + randn(device, 35, length) / 50 for length in LENGTHS]
    for x in [*rows, torch.tensor(SPECIAL_ROWS, device=device)]:
        assert_rounded_once(reduce(kind, x, [1], keepdims=False), REFERENCES[kind](x.double(), 1))


@pytest.mark.parametrize("axes", [[0], [-1, 1], [0, 2, 3], None])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reduce_any_axes_of_a_view(device, axes, keepdims):
    x = randn(device, 3, 4, 10, 6)[:, :, ::2]
    assert_rounded_once(reduce("sum", x, axes, keepdims=keepdims), x.double().sum(axes, keepdims))


def test_reducing_nothing_gives_the_identity(device):
    identities = {"sum": 0, "mean": 0, "prod": 1, "max": -INF, "min": INF, "log_sum": -INF, "log_sum_exp": -INF}
    for kind, identity in identities.items():
        assert reduce(kind, torch.ones(2, 0, device=device), [1]).tolist() == [[identity]] * 2
    assert reduce("sum", torch.ones(2, 0, device=device), [0]).shape == (1, 0)
    assert reduce("l1", torch.tensor(-2.0, device=device)).item() == 2


@pytest.mark.parametrize(("log", "reference"), [(False, torch.softmax), (True, torch.log_softmax)])
def test_softmax(device, log, reference):
    cases = [(randn(device, 35, length) * 3, -1) for length in LENGTHS]
    cases += [(randn(device, 3, 5, 4), 1), (torch.tensor(SPECIAL_ROWS, device=device), 1), (randn(device, 2, 0), 1)]
    for x, axis in cases:
        assert_rounded_once(softmax(x, axis, log=log), reference(x.double(), axis))


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("mean", [0, 1e4])
def test_layer_norm_does_not_cancel(device, length, mean):
    x, scale, bias = randn(device, 35, length) + mean, randn(device, length, seed=1), randn(device, length, seed=2)
    y, means, inverse = layer_norm(x, scale, bias, epsilon=2**-10)
    scaled = F.layer_norm(x.double(), [length], scale.double(), eps=2**-10)
    # Five roundings: the centred value, the inverse, two products and the sum.
    assert ((y - (scaled + bias)).abs() <= 5 * 2**-24 * (scaled.abs() + bias.abs())).all()
    assert_rounded_once(means, x.double().mean(1, keepdim=True))
    assert_rounded_once(inverse, (x.double().var(1, correction=0, keepdim=True) + 2**-10).rsqrt())


@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (2, 1, 4)])
def test_layer_norm_broadcasts_its_weights(device, shape):
    x, scale = randn(device, 2, 3, 4), randn(device, *shape, seed=1)
    torch.testing.assert_close(layer_norm(x, scale, axis=1)[0], F.layer_norm(x, [3, 4]) * scale)


@pytest.mark.parametrize("shape", [(2, 5, 13, 11), (3, 5), (0, 5, 2)])
def test_batch_norm(device, shape):
    x = randn(device, *shape).transpose(0, -1).contiguous().transpose(0, -1)
    scale, bias, mean, variance = randn(device, 5, 4, seed=1).abs().T
    torch.testing.assert_close(batch_norm(x, scale, bias, mean, variance), F.batch_norm(x, mean, variance, scale, bias))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: reduce("mean", x, [1]),
        softmax,
        lambda x: layer_norm(x, x[0], x[1])[0],
        lambda x: batch_norm(x, x[0], x[1], x[2], x[3].abs()),
    ],
)
def test_float16_is_rounded_once(device, call):
    x = (randn(device, 4, 300) * 5).half()
    assert torch.equal(call(x), call(x.float()).half())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: reduce("median", x), ValueError, "kind must be one of"),
        (lambda x: reduce("sum", x, [2]), IndexError, "axis 2 is outside"),
        (lambda x: softmax(x.long()), TypeError, "x must be"),
        (lambda x: softmax(x, -3), IndexError, "axis -3 is outside"),
        (lambda x: layer_norm(x, x[:, 0]), ValueError, "scale of shape"),
        (lambda x: batch_norm(x, x[0], x[0], x[0], x[:, 0]), ValueError, r"variance must have shape \[3\]"),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3, device=device))
