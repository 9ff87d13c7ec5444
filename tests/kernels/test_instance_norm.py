import numpy as np
import pytest
import torch

from graphs import normal
from on_ort import assert_same_bits, launch, on_ort
from onnxval_ops.instance_norm import LONGEST_WHOLE, instance_norm


def with_weights(x):
    return [x, *normal(2, x.shape[1], seed=1, dtype=x.dtype)]


def assert_no_further_from_float64_than_ort(x, device, epsilon=1e-5):
    inputs = with_weights(x)
    planes, scale, bias = (value.astype(np.float64) for value in (x.reshape(*x.shape[:2], -1), *inputs[1:]))
    standard = (planes - planes.mean(2, keepdims=True)) / np.sqrt(planes.var(2, keepdims=True) + np.float32(epsilon))
    exact = (standard * scale[:, None] + bias[:, None]).reshape(x.shape)
    error = np.abs(launch(instance_norm, inputs, device, epsilon=epsilon) - exact)
    ort_error = np.abs(on_ort("InstanceNormalization", inputs, epsilon=epsilon) - exact)
    assert error.max() <= ort_error.max()
    assert error.mean() <= ort_error.mean()
    assert (error <= np.spacing(np.abs(exact).astype(np.float32)) / 2 + 1e-9).all()


@pytest.mark.parametrize(
    "shape",
    [(2, 3, 1), (2, 3, 7), (3, 5, 9, 11), (1, 2, 3, 4, 5), (1, 2, LONGEST_WHOLE), (1, 2, LONGEST_WHOLE + 1)],
    ids=str,
)
def test_no_further_from_float64_than_ort(device, shape):
    assert_no_further_from_float64_than_ort(normal(*shape), device)


def test_large_mean_does_not_cancel(device):
    assert_no_further_from_float64_than_ort(normal(2, 3, 40, 50) + 1e5, device)


def test_outlier_in_the_first_element(device):
    x = normal(2, 3, 40, 50)
    x[:, :, 0, 0] = 1e6
    assert_no_further_from_float64_than_ort(x, device, epsilon=0.3)


def test_constant_plane_gives_the_bias(device):
    inputs = with_weights(np.full((1, 3, 35), 0.1, np.float32))
    assert (launch(instance_norm, inputs, device) == inputs[2][:, None]).all()


def test_infinity_spoils_only_its_own_plane(device):
    x = normal(1, 3, 35)
    x[0, 1, 4] = np.inf
    assert (np.isnan(launch(instance_norm, with_weights(x), device)) == [[False], [True], [False]]).all()


def test_float16_is_rounded_once(device):
    inputs = with_weights((normal(2, 3, 40, 50) * 300).astype(np.float16))  # its squares overflow float16
    wide = launch(instance_norm, [value.astype(np.float32) for value in inputs], device)
    assert_same_bits(launch(instance_norm, inputs, device), wide.astype(np.float16))


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0)], ids=str)
def test_empty(device, shape):
    assert launch(instance_norm, with_weights(normal(*shape)), device).shape == shape


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 32, 256, 256), (2, 70, 131, 133), (1, 2, 2300, 2301), (64, 300, 7, 7)], ids=str)
def test_large(shape):
    assert_no_further_from_float64_than_ort(normal(*shape) + 3, "cuda")


@pytest.mark.gpu
def test_plane_of_more_than_2_to_the_31_elements():
    x = torch.ones(1, 1, 2**31 + 2**20, dtype=torch.float16, device="cuda")
    x[..., x.numel() // 2 :] = 3
    one = x.new_ones(1)
    assert torch.equal(instance_norm(x, one, one + 1, epsilon=0), x)
