"""Conv, MatMul and pooling against torch in float64. On a GPU the sizes span several tiles and end in a partial one."""

import pytest
import torch
import torch.nn.functional as F

from graphs import normal
from onnxval_ops.conv import conv, conv_transpose
from onnxval_ops.matmul import gemm, matmul
from onnxval_ops.pool import pool

UNIT = 2.0**-24
ORT_CPU_UNITS = 10


def randn(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed))


def assert_sums_hold(kernel, reference, device, *operands):
    """The error, in units of 2⁻²⁴·Σ|terms|, is no more than ORT CPU's; a second run gives the same bits."""
    actual = kernel(*(x.to(device) for x in operands)).cpu()
    expected = reference(*(x.double() for x in operands))
    terms = reference(*(x.double().abs() for x in operands))
    assert actual.shape == expected.shape
    assert ((actual - expected).abs() <= ORT_CPU_UNITS * UNIT * terms).all()
    if device == "cuda":
        assert torch.equal(actual, kernel(*(x.to(device) for x in operands)).cpu())


CONVS = {
    "1x1": ((2, 70, 9, 11), (40, 70, 1, 1), {}),
    "3x3 strided": ((2, 3, 21, 18), (33, 3, 3, 3), {"strides": [2, 1], "pads": [1, 0, 2, 1]}),
    "grouped dilated": ((2, 6, 12, 13), (18, 3, 2, 3), {"group": 2, "dilations": [2, 3], "pads": [1, 1, 1, 1]}),
    "depthwise": ((2, 11, 15, 14), (11, 1, 3, 3), {"group": 11, "pads": [1, 1, 1, 1]}),
    "few filters a group": ((1, 6, 7, 9), (6, 2, 2, 2), {"group": 3, "strides": [1, 2]}),
    "1-D": ((3, 4, 150), (9, 4, 5), {"pads": [4, 0]}),
    "3-D": ((1, 2, 5, 6, 7), (8, 2, 2, 1, 3), {"strides": [2, 1, 2], "pads": [0, 1, 1, 1, 0, 1]}),
    "no images": ((0, 2, 4, 4), (8, 2, 3, 3), {}),
}


@pytest.mark.parametrize(("x_shape", "w_shape", "options"), CONVS.values(), ids=CONVS)
def test_conv(device, x_shape, w_shape, options):
    rank = len(x_shape) - 2
    pads = options.get("pads", [0] * 2 * rank)

    def reference(x, w, bias):
        x = F.pad(x, [pads[side + axis] for axis in reversed(range(rank)) for side in (0, rank)])
        function = getattr(F, f"conv{rank}d")
        return function(x, w, bias, options.get("strides", 1), 0, options.get("dilations", 1), options.get("group", 1))

    operands = randn(*x_shape), randn(*w_shape, seed=1), randn(w_shape[0], seed=2)
    assert_sums_hold(lambda *inputs: conv(*inputs, **options), reference, device, *operands)


@pytest.mark.parametrize(("group", "filters"), [(1, 9), (2, 8), (4, 1)])
def test_conv_transpose(device, group, filters):
    options = {"strides": [2, 3], "pads": [1, 0, 1, 0], "dilations": [1, 2], "output_padding": [1, 2], "group": group}
    assert_sums_hold(
        lambda x, w: conv_transpose(x, w, **options),
        lambda x, w: F.conv_transpose2d(x, w, None, (2, 3), (1, 0), (1, 2), group, (1, 2)),
        device,
        randn(2, 4, 6, 5),
        randn(4, filters, 3, 2, seed=1),
    )


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((70, 130), (130, 67)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((7,), (2, 7, 3)),
        ((2, 3, 7), (7,)),
        ((7,), (7,)),
        ((3, 0), (0, 4)),
        ((0, 3, 2), (2, 4)),
    ],
)
def test_matmul(device, a, b):
    assert_sums_hold(matmul, torch.matmul, device, randn(*a), randn(*b, seed=1))


@pytest.mark.parametrize("c", [(), (5,), (4, 1), (4, 5)])
def test_gemm_of_transposed_views(device, c):
    assert_sums_hold(
        lambda a, b, c: gemm(a.T, b.T, c, alpha=0.5, beta=3),
        lambda a, b, c: 0.5 * a.T @ b.T + 3 * c,
        device,
        randn(6, 4),
        randn(5, 6, seed=1),
        randn(*c, seed=2),
    )


def test_long_sums_of_one_sign_do_not_drift(device):
    length = 1 << 16 if device == "cuda" else 1 << 12
    assert_sums_hold(matmul, torch.matmul, device, randn(3, length).abs(), torch.full((length, 2), 0.1))
    assert_sums_hold(conv, F.conv1d, device, torch.full((1, 200, 3), 0.1), torch.ones(1, 200, 1))


def test_products_keep_every_bit_of_float32(device):
    x = randn(40, 40).to(device)
    assert torch.equal(matmul(x, torch.eye(40, device=device)), x)
    assert torch.equal(conv(x[None], torch.eye(40, device=device)[..., None]), x[None])


def test_infinity_survives_the_compensation(device):
    a = torch.ones(3, 200, device=device)
    a[0, 0], a[1, 0], a[1, 199] = torch.inf, torch.inf, -torch.inf
    expected = torch.tensor([torch.inf, torch.nan, 200], device=device)
    torch.testing.assert_close(matmul(a, torch.ones(200, device=device)), expected, rtol=0, atol=0, equal_nan=True)


def test_float16_is_rounded_once(device):
    x, w = (randn(2, 20, 9, 9).to(device).half(), randn(10, 20, 2, 2).to(device).half())
    assert torch.equal(conv(x, w), conv(x.float(), w.float()).half())
    assert torch.equal(matmul(x, x), matmul(x.float(), x.float()).half())
    assert torch.equal(pool("average", x, [2, 2]), pool("average", x.float(), [2, 2]).half())


def test_strided_inputs_give_the_same_bits(device):
    x = randn(2, 9, 14, 4).to(device).permute(0, 3, 1, 2)[..., ::2]
    w = randn(2, 2, 4, 8).to(device).permute(3, 2, 0, 1)
    assert torch.equal(conv(x, w), conv(x.contiguous(), w.contiguous()))
    assert torch.equal(pool("max", x, [2, 2]), F.max_pool2d(x, 2, 1))


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pools(device, ceil_mode):
    x = randn(2, 11, 24, 27)
    options = {"strides": [2, 3], "pads": [1, 1, 1, 1], "ceil_mode": ceil_mode}
    for counted in (False, True):
        assert_sums_hold(
            lambda x, counted=counted: pool("average", x, [3, 2], count_include_pad=counted, **options),
            lambda x, counted=counted: F.avg_pool2d(x, (3, 2), (2, 3), 1, ceil_mode, counted),
            device,
            x,
        )
    x[0, 0, 4, 5] = torch.nan
    actual = pool("max", x.to(device), [3, 2], dilations=[2, 1], **options).cpu()
    expected = F.max_pool2d(x, (3, 2), (2, 3), 1, (2, 1), ceil_mode)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: conv(x.double(), x), TypeError, "x must be torch.float32 or torch.float16"),
        (lambda x: conv(x, x.half()), TypeError, "w must be torch.float32"),
        (lambda x: conv(x, x[:, :2]), ValueError, "x has 4 channels"),
        (lambda x: conv(x, x[0]), ValueError, "as many axes"),
        (lambda x: conv(x, x, group=3), ValueError, "group must be a divisor"),
        (lambda x: conv(x, x, x[0, 0, 0]), ValueError, r"bias must have shape \[2\]"),
        (lambda x: conv(x, x, strides=[0, 1]), ValueError, "strides must be at least 1"),
        (lambda x: conv(x, x, pads=[1, 1]), ValueError, "pads must hold 4"),
        (lambda x: conv_transpose(x, x), ValueError, "x has 4 channels"),
        (lambda x: pool("max", x, [9, 9]), ValueError, "does not fit"),
        (lambda x: pool("median", x, [1, 1]), ValueError, "mode must be one of"),
        (lambda x: matmul(x, x[..., :3, :]), ValueError, "inner lengths differ"),
        (lambda x: matmul(x, x[:, :3]), ValueError, "do not broadcast"),
        (lambda x: gemm(x[0, 0], x[0, 0], x[0, 0, :2]), ValueError, "c of shape"),
        (lambda x: matmul(x, x.to("meta")), ValueError, "b is on meta"),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 4, 5, 5, device=device))
