import numpy as np

from graphs import normal
from onnxval.ops.flips import Observed, find_flips

f32 = np.float32
CROP = """(float[1,1,224,8] x, float[8] roi, int64[4] sizes) => (y) {
    y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, , sizes)
}"""
ROI_ALIGN = """(float[1,1,16,16] x, float[N,4] rois, int64[N] images) => (y) {
    y = RoiAlign<output_height=2, output_width=2, sampling_ratio=RATIO>(x, rois, images)
}"""


def crop(top, bottom):
    return {
        "x": normal(1, 1, 224, 8),
        "roi": np.array([0, 0, top, 0, 1, 1, bottom, 1], f32),
        "sizes": np.array([1, 1, 2, 8]),
    }


def rois(*boxes):
    return {"x": normal(1, 1, 16, 16), "rois": np.array(boxes, f32), "images": np.zeros(len(boxes), np.int64)}


def test_a_crops_last_row_leaves_the_image(sides):
    (flip,) = find_flips(*sides(CROP, crop(0.2, 1), crop(0.2, 0.999999)))
    assert (flip.kind, flip.element, flip.threshold, flip.margin_ulps) == ("bounds", [1], 223, 14)
    assert flip.reference > 223 > flip.candidate


def test_a_provider_may_round_the_same_crop_the_other_way(sides):
    node, seen, _ = sides(CROP, crop(0.2, 1), {})
    inputs, (output,) = seen.inputs, seen.outputs
    assert not output[0, 0, 1].any()
    inside = np.concatenate([output[:, :, :1], inputs[0][:, :, -1:]], axis=2)
    (flip,) = find_flips(node, seen, Observed(inputs, [inside]))
    assert (flip.kind, flip.margin_ulps) == ("bounds", 1)
    assert "order of float32 operations" in flip.description


def test_a_nearest_tie_is_told_from_noise_in_the_image(sides):
    text = "(float[1,1,6,6] x, int64[4] sizes) => (y) { y = Resize(x, , , sizes) }"
    x = normal(1, 1, 6, 6)
    values = sides(text, {"x": x, "sizes": np.array([1, 1, 3, 4])}, {"x": x + f32(1e-4)})
    assert find_flips(*values) == []
    values[2].outputs[0][0, 0, 1] = x[0, 0, 3, [0, 2, 3, 5]]
    (flip,) = find_flips(*values)
    assert (flip.kind, flip.element, flip.threshold) == ("round", [1], 2.5)
    assert "axis 2" in flip.description


def test_a_nearest_grid_point_takes_another_pixel(sides):
    text = '(float[1,1,4,4] x, float[1,1,2,2] grid) => (y) { y = GridSample<mode="nearest">(x, grid) }'
    reference, candidate = (np.array([[[[0.3, 0.3], [x, 0.3]]]], f32) for x in (-1e-5, 1e-5))
    (flip,) = find_flips(*sides(text, {"x": normal(1, 1, 4, 4), "grid": reference}, {"grid": candidate}))
    assert (flip.element, flip.threshold) == ([0, 0, 1], 1.5)


def test_roi_aligns_adaptive_grid_gains_a_sample(sides):
    text = ROI_ALIGN.replace("RATIO", "0")
    (flip,) = find_flips(*sides(text, rois([1, 1, 4, 4], [2, 2, 6, 5]), rois([1, 1, 4, 4], [2, 2, 6.0001, 5])))
    assert (flip.kind, flip.element, flip.threshold, flip.reference) == ("round", [1], 2, 2)


def test_rois_in_another_order_are_no_flip_of_roi_align(sides):
    text = ROI_ALIGN.replace("RATIO", "0")
    assert find_flips(*sides(text, rois([1, 1, 4, 4], [2, 2, 12, 12]), rois([2, 2, 12, 12], [1, 1, 4, 4]))) == []


def test_a_sample_of_roi_align_leaves_the_image(sides):
    text = ROI_ALIGN.replace("RATIO", "1")
    (flip,) = find_flips(*sides(text, rois([10.5, 2, 18.5, 6]), rois([10.5, 2, 18.501, 6])))
    assert (flip.kind, flip.threshold, flip.reference) == ("bounds", 16, 16)
