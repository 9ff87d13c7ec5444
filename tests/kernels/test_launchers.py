"""What every launcher promises, whatever it computes."""

import functools

import numpy as np
import pytest
import torch

from graphs import normal
from on_ort import uniform
from onnxval_ops import channels_last
from onnxval_ops.grid_sample import grid_sample
from onnxval_ops.instance_norm import instance_norm
from onnxval_ops.nms import non_max_suppression
from onnxval_ops.resize import resize
from onnxval_ops.roi_align import roi_align

IMAGES = normal(2, 8, 6, 5)
CALLS = {
    "roi_align": (
        functools.partial(roi_align, output_height=3, output_width=2, sampling_ratio=2),
        [IMAGES, np.sort(uniform(0, 6, 7, 4)), np.arange(7) % 2],
    ),
    "resize": (functools.partial(resize, sizes=[2, 8, 4, 7], mode="linear"), [IMAGES]),
    "grid_sample": (grid_sample, [IMAGES, uniform(-1, 1, 2, 4, 5, 2)]),
    "instance_norm": (instance_norm, [IMAGES, *normal(2, 8)]),
    "nms": (
        functools.partial(non_max_suppression, max_output_boxes_per_class=4, iou_threshold=0.1),
        [normal(2, 9, 4), normal(2, 3, 9)],
    ),
}
every_launcher = pytest.mark.parametrize("name", CALLS)
every_out = pytest.mark.parametrize("name", [name for name in CALLS if name != "nms"])


@pytest.fixture
def call(name, device):
    launcher, arrays = CALLS[name]
    return launcher, [torch.tensor(array, device=device) for array in arrays]


def replacing_each(inputs, change):
    return [[*inputs[:i], change(tensor), *inputs[i + 1 :]] for i, tensor in enumerate(inputs)]


def scattered(tensor):
    """The same values with gaps between them, and the axes reversed in memory."""
    backwards = list(range(tensor.ndim))[::-1]
    return torch.stack([tensor.permute(backwards)] * 2, dim=-1)[..., 1].permute(backwards)


@every_launcher
def test_strided_inputs_and_repeats_give_the_same_bits(call):
    launcher, inputs = call
    expected = launcher(*inputs)
    assert torch.equal(launcher(*inputs), expected)
    assert torch.equal(launcher(*map(scattered, inputs)), expected)


@every_launcher
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda tensor: tensor.to("meta"), ValueError, "is on meta"),
        (lambda tensor: tensor.to(torch.complex64), TypeError, "not torch.complex64"),
        (lambda tensor: tensor.cpu().numpy(), TypeError, "must be a torch.Tensor, not ndarray"),
        (lambda tensor: tensor.flatten()[:3], ValueError, "must have shape|must hold"),
    ],
    ids=["device", "type", "array", "shape"],
)
def test_wrong_input_is_rejected(call, change, error, message):
    launcher, inputs = call
    for wrong in replacing_each(inputs, change):
        with pytest.raises(error, match=message):
            launcher(*wrong)


@pytest.mark.gpu
@every_launcher
def test_tensor_left_on_the_host_is_rejected(call):
    launcher, inputs = call
    for wrong in replacing_each(inputs, torch.Tensor.cpu):
        with pytest.raises(ValueError, match="is on cpu"):
            launcher(*wrong)


@every_out
def test_out_is_filled_and_nothing_beside_it(call):
    launcher, inputs = call
    expected = launcher(*inputs)
    buffer = expected.new_full((3, *expected.shape), 77)
    assert launcher(*inputs, out=buffer[1]).data_ptr() == buffer[1].data_ptr()
    assert torch.equal(buffer[1], expected)
    assert (buffer[::2] == 77).all()


@every_out
def test_wrong_out_is_rejected(call):
    launcher, inputs = call
    y = launcher(*inputs)
    for out, error, message in [
        (y[1:], ValueError, "out must have shape"),
        (y.half(), TypeError, "out must be torch.float32"),
        (y.to("meta"), ValueError, "out is on meta"),
        (scattered(y), ValueError, "out must be contiguous"),
        (inputs[0].flatten()[: y.numel()].view(y.shape), ValueError, "share memory"),
    ]:
        with pytest.raises(error, match=message):
            launcher(*inputs, out=out)


@pytest.mark.parametrize("name", ["roi_align", "resize", "grid_sample"])
def test_unknown_mode_is_rejected(call):
    launcher, inputs = call
    with pytest.raises(ValueError, match=r"mode must be one of .*, not 'area'"):
        launcher(*inputs, mode="area")


@pytest.mark.parametrize("name", ["roi_align", "grid_sample"])
def test_sampling_a_channels_last_copy_gives_the_same_bits(name, device, monkeypatch):
    """With several slices, images and tiles, each ending in a partial one. Only a GPU makes the copy by itself."""
    others = [np.sort(uniform(0, 9, 7, 4)), np.arange(7) % 2] if name == "roi_align" else [uniform(-1, 1, 2, 5, 7, 2)]
    launcher, inputs = CALLS[name][0], [torch.tensor(a, device=device) for a in (normal(2, 70, 9, 8), *others)]
    monkeypatch.setattr(channels_last, "FEWEST_CHANNELS", 71)
    expected = launcher(*inputs)
    monkeypatch.setattr(channels_last, "FEWEST_CHANNELS", 8)
    if device == "cpu":
        monkeypatch.setattr(f"onnxval_ops.{name}.tile", lambda *_: (32, 64))
    assert torch.equal(launcher(*inputs), expected)


def two_stage_call(name):
    """Many groups, each of many programs."""
    torch.manual_seed(0)
    x = torch.randn(3, 200, 150, 131, device="cuda")
    if name == "roi_align":
        rois = torch.rand(2000, 4, device="cuda").sort().values * 130
        return functools.partial(CALLS[name][0], x, rois, torch.arange(2000, device="cuda") % 3)
    others = [torch.rand(3, 140, 141, 2, device="cuda") * 2 - 1] if name == "grid_sample" else x[0, :, 0, :2].T
    return functools.partial(CALLS[name][0], x, *others)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["roi_align", "grid_sample"])
def test_no_part_of_the_copy_is_read_before_it_is_written(name, monkeypatch):
    """The values change, since the last call's copy may lie in the same memory."""
    call = two_stage_call(name)
    for _ in range(100):
        call.args[0].normal_()
        monkeypatch.setattr(channels_last, "FEWEST_CHANNELS", 2**31)
        expected = call()
        monkeypatch.setattr(channels_last, "FEWEST_CHANNELS", 8)
        assert torch.equal(call(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["grid_sample", "instance_norm"])
def test_two_stages_have_fresh_counters_on_any_stream_and_in_every_replay(name):
    call, graph = two_stage_call(name), torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        replayed = call()
    streams = [torch.cuda.Stream() for _ in range(2)]
    for _ in range(60):
        call.args[0].normal_()
        graph.replay()
        torch.cuda.synchronize()
        results = []
        for stream in streams:
            with stream:
                results.append(call())
        torch.cuda.synchronize()
        assert all(torch.equal(each, replayed) for each in results)


@pytest.mark.parametrize("name", ["roi_align", "grid_sample"])
@pytest.mark.parametrize("fewest_channels", [8, 2**31])
def test_more_turns_than_a_grid_has_rows(name, device, fewest_channels, monkeypatch):
    others = CALLS[name][1][1:]
    launcher, inputs = CALLS[name][0], [torch.tensor(a, device=device) for a in (normal(2, 150, 6, 5), *others)]
    expected = launcher(*inputs)
    monkeypatch.setattr(channels_last, "FEWEST_CHANNELS", fewest_channels)
    monkeypatch.setattr("onnxval_ops.stages._MOST_GRID_ROWS", 4)
    monkeypatch.setattr(f"onnxval_ops.{name}.tile", lambda *_: (64, 32))
    assert torch.equal(launcher(*inputs), expected)
