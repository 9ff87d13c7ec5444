import numpy as np
import pytest
import torch
from expansions import expand, launch

from graphs import normal
from onnxval_models.functions import call_model
from onnxval_ops.instance_norm_infer import instance_norm_infer


def statistics(shape, dtype=np.float32, affine=True):
    inputs = {
        "x": normal(*shape, dtype=dtype),
        "mean": normal(*shape[:2], seed=1),
        "variance": normal(*shape[:2], seed=2) ** 2,
    }
    return inputs | ({"gamma": normal(shape[1], seed=3), "beta": normal(shape[1], seed=4)} if affine else {})


def assert_matches_expansion(inputs, device, **options):
    expected = expand("InstanceNormInfer", inputs, **options)
    options.pop("provider", None)
    for actual, wanted in zip(launch(instance_norm_infer, inputs, device, **options), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "shape",
    [(3, 5), (2, 3, 4, 5, 3), (2, 1, 70_001), pytest.param((8, 64, 129, 127), marks=pytest.mark.gpu)],
    ids=str,
)
def test_has_the_bits_of_the_expansion(device, shape, dtype, affine):
    assert_matches_expansion(statistics(shape, dtype, affine), device)


@pytest.mark.cuda
@pytest.mark.parametrize("affine", [True, False])
def test_has_the_bits_of_the_expansion_on_cuda(device, affine):
    assert_matches_expansion(statistics((4, 32, 65, 63), affine=affine), device, provider="CUDAExecutionProvider")


def test_follows_the_formula(device):
    inputs = statistics((2, 3, 7))
    x, mean, variance, gamma, beta = (array.astype(float) for array in inputs.values())
    expected = (x - mean[..., None]) * (gamma / np.sqrt(variance + 0.01))[..., None] + beta[:, None]
    np.testing.assert_allclose(launch(instance_norm_infer, inputs, device, epsilon=0.01)[0], expected, atol=1e-5)


def test_epsilon_too_small_for_float16_still_counts(device):
    inputs = {name: array.astype(np.float16) for name, array in statistics((2, 3, 7), affine=False).items()}
    inputs["variance"][:] = 0
    assert np.isfinite(launch(instance_norm_infer, inputs, device, epsilon=1e-8)[0]).all()
    assert_matches_expansion(inputs, device, epsilon=1e-8)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0)])
def test_an_empty_tensor_still_returns_copies_of_the_statistics(device, shape):
    x, mean, variance = (torch.from_numpy(a).to(device) for a in statistics(shape, affine=False).values())
    y, mean_out, variance_out = instance_norm_infer(x, mean, variance)
    assert y.shape == shape
    assert torch.equal(mean_out, mean) and torch.equal(variance_out, variance)
    assert not mean.numel() or mean_out.data_ptr() != mean.data_ptr()


def test_strided_inputs_and_out(device):
    dense = [torch.from_numpy(array).to(device) for array in statistics((2, 3, 4, 5)).values()]
    strided = [torch.stack([tensor, -tensor], -1)[..., 0] for tensor in dense]
    out = torch.empty_like(dense[0])
    assert instance_norm_infer(*strided, out=out)[0] is out
    assert torch.equal(out, instance_norm_infer(*dense)[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"beta": None}, ValueError, "together"),
        ({"gamma": None}, ValueError, "together"),
        ({"x": normal(3)}, ValueError, r"\[N, C, ...\]"),
        ({"x": normal(2, 3, dtype=np.float64)}, TypeError, "x must be"),
        ({"mean": normal(3)}, ValueError, r"mean must have shape \[2, 3\]"),
        ({"gamma": normal(2)}, ValueError, r"gamma must have shape \[3\]"),
        ({"out": normal(2, 3)}, ValueError, "out must have shape"),
    ],
)
def test_rejects(device, change, error, message):
    inputs = {name: array for name, array in (statistics((2, 3, 4)) | change).items() if array is not None}
    with pytest.raises(error, match=message):
        launch(instance_norm_infer, inputs, device)


def test_a_model_with_gamma_alone_is_refused():
    inputs = statistics((2, 3, 4), affine=False) | {"gamma": normal(3)}
    with pytest.raises(ValueError, match="together"):
        call_model("InstanceNormInfer", inputs)


@pytest.mark.gpu
def test_past_two_to_the_31_elements(device):
    x = torch.zeros(1, 3, 2**30 + 1, dtype=torch.float16, device=device)
    x[0, 2, -1] = 7
    mean = torch.tensor([[1.0, 2, 3]], device=device)
    y = instance_norm_infer(x, mean, torch.full_like(mean, 4), epsilon=0)[0]
    assert y[0, :, -2:].tolist() == [[-0.5, -0.5], [-1, -1], [-1.5, 2]]
