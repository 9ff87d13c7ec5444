import numpy as np
import pytest

from graphs import normal

f32 = np.float32
CAT, DOG, CUP = [10, 20, 110, 140, 0.9, 1], [200, 50, 300, 250, 0.8, 2], [400, 300, 440, 350, 0.6, 3]


def lists(*rows, dtype=f32):
    table = np.array(rows, np.float64).reshape(-1, 6)
    return {"boxes": table[:, :4].astype(dtype), "scores": table[:, 4].astype(dtype), "labels": table[:, 5].astype(int)}


def counts(outcome):
    found = {kind: getattr(outcome.report, kind) for kind in ("matched", "dropped", "added", "relabelled", "moved")}
    return {kind: count for kind, count in found.items() if count}


def shifted(row, pixels):
    return [row[0] + pixels, row[1], row[2] + pixels, *row[3:]]


def test_another_order_is_no_change_and_the_rows_are_realigned(compared):
    outcome = compared(lists(CAT, DOG, CUP), lists(CUP, CAT, DOG))
    assert (counts(outcome), outcome.report.reordered, outcome.changed) == ({"matched": 3}, True, False)
    assert set(outcome.aligned) == {"boxes", "scores"}
    for reference, candidate in outcome.aligned.values():
        np.testing.assert_array_equal(reference, candidate)


def test_every_kind_of_change_is_named(compared):
    outcome = compared(lists(CAT, DOG, CUP), lists([*CAT[:5], 7], shifted(DOG, 6), [0, 0, 9, 9, 0.5, 3]))
    assert counts(outcome) == {"dropped": 1, "added": 1, "relabelled": 1, "moved": 1}
    assert [change.description for change in outcome.report.changes] == [
        "class 3 at (400, 300, 440, 350): score 0.6 on reference only",
        "class 3 at (0, 0, 9, 9): score 0.5 on candidate only",
        "class 1 at (10, 20, 110, 140): class 7 on candidate; score 0.9 on reference, 0.9 on candidate",
        "class 2 at (200, 50, 300, 250): 6 px to (206, 50, 306, 250); score 0.8 on reference, 0.8 on candidate",
    ]


def test_the_assignment_is_optimal_where_greedy_pairing_loses_a_box(compared):
    outcome = compared(lists(CAT, shifted(CAT, 40)), lists(shifted(CAT, 15), shifted(CAT, -25)))
    assert counts(outcome) == {"moved": 2}


def test_an_unchanged_box_is_not_traded_for_two_moved_ones(compared):
    outcome = compared(lists(CAT, shifted(CAT, 30)), lists(CAT, shifted(CAT, -30)))
    assert counts(outcome) == {"matched": 1, "dropped": 1, "added": 1}


def test_one_box_with_two_labels_keeps_both(compared):
    twin = [*CAT[:5], 5]
    assert counts(compared(lists(CAT, twin), lists(twin, CAT))) == {"matched": 2}


@pytest.mark.parametrize(
    ("row", "pixels", "moved"),
    [(CAT, 0.9, False), (CAT, 1.5, True), ([0, 0, 600, 400, 0.9, 1], 2.5, False), ([5, 5, 7, 7, 0.9, 1], 0.2, True)],
)
def test_a_move_is_a_pixel_within_bounds_set_by_the_box(compared, row, pixels, moved):
    assert compared(lists(row), lists(shifted(row, pixels))).changed == moved


def test_float16_cannot_be_blamed_for_coordinates_that_it_cannot_hold(compared):
    far = [4101.9, 20, 4141.9, 60, 0.9, 1]
    assert not compared(lists(far), lists(far, dtype=np.float16)).changed


def test_a_box_without_area_matches_itself(compared):
    point = [5, 5, 5, 5, 0.7, 1]
    assert counts(compared(lists(point, CAT), lists(CAT, point))) == {"matched": 2}


def test_a_changed_score_reaches_the_gate_apart_from_the_coordinates(compared):
    outcome = compared({"out": np.array([CAT], f32)}, {"out": np.array([[*CAT[:4], 0.5, 1]], f32)})
    assert [side.tolist() for side in outcome.aligned["out (scores)"]] == [[f32(0.9)], [0.5]]


@pytest.mark.parametrize("column", [0, 4])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_broken_number_on_one_side_is_a_change(compared, column, value):
    broken = [*DOG[:column], value, *DOG[column + 1 :]]
    assert counts(compared(lists(CAT, DOG), lists(CAT, broken))) == {"matched": 1, "dropped": 1, "added": 1}
    assert not compared(lists(CAT, broken), lists(broken, CAT)).changed


def test_either_side_may_be_empty(compared):
    assert counts(compared(lists(), lists(CAT))) == {"added": 1}
    assert counts(compared(lists(CAT), lists())) == {"dropped": 1}
    assert counts(compared(lists(), lists())) == {}


def test_images_of_a_batch_are_kept_apart_and_padding_is_no_detection(compared):
    padding = [0] * 6
    reference, candidate = np.array([[CAT, DOG], [CUP, padding]], f32), np.array([[CAT, padding], [CUP, DOG]], f32)
    outcome = compared({"out": reference}, {"out": candidate})
    assert counts(outcome) == {"matched": 2, "dropped": 1, "added": 1}
    assert (outcome.report.changes[0].reference.image, outcome.report.changes[1].candidate.image) == (0, 1)


def test_rows_past_the_count_are_ignored(compared):
    def padded(*rows):
        return {f"det_{name}": array[None] for name, array in lists(*rows).items()} | {"num_dets": np.array([[1]])}

    assert counts(compared(padded(CAT, DOG), padded(CAT, CUP))) == {"matched": 1}


def test_a_batch_exported_as_groups_of_outputs(compared):
    def two(first, second):
        return first | {f"{name}_1": array for name, array in second.items()}

    outcome = compared(two(lists(CAT), lists(DOG, CUP)), two(lists(CAT), lists(CUP)))
    assert counts(outcome) == {"matched": 2, "dropped": 1}
    assert outcome.report.changes[0].reference.image == 1


def test_masks_are_compared_by_iou(compared):
    masks = np.zeros((2, 1, 20, 20), f32)
    masks[0, 0, :10], masks[1, 0, 10:] = 0.9, 0.8
    reference = lists(CAT, DOG) | {"masks": masks}
    assert not compared(reference, lists(DOG, CAT) | {"masks": masks[::-1] + f32(0.01)}).changed
    (change,) = compared(reference, {"masks": np.stack([np.roll(masks[0], 2, axis=1), masks[1]])}).report.changes
    assert (change.kind, "masks have IoU 0.667" in change.description) == ("moved", True)


def test_outputs_that_stop_fitting_go_to_the_gate_whole(compared):
    outcome = compared(lists(CAT, DOG), {"scores": np.ones(3, f32)})
    assert "compared as tensors" in outcome.report.assumed
    assert [len(side) for side in outcome.aligned["scores"]] == [2, 3]


def test_a_fixed_list_is_cut_outside_the_graph_and_its_flip_is_explained(compared):
    background = np.column_stack([np.abs(normal(298, 4)).cumsum(axis=1) * 50, np.full(298, 0.01), np.zeros(298)])
    reference = np.vstack([CAT, [*DOG[:4], 0.2501, 2], background])[None].astype(f32)
    candidate = np.vstack([CAT, background[:9] * [2, 2, 2, 2, 1, 1], [*DOG[:4], 0.2499, 2], background[9:]])[None]
    outcome = compared({"output0": reference}, {"output0": candidate.astype(f32)})
    (change,) = outcome.report.changes
    assert (
        change.description == "class 2 at (200, 50, 300, 250): score 0.2501 on reference, 0.2499 on candidate, cut 0.25"
    )
    assert outcome.flips == [change.decision]


def test_a_row_that_vanished_is_no_flip_of_the_cut(compared):
    (change,) = compared(lists(CAT, DOG), lists(CAT), score_threshold=0.5).report.changes
    assert change.decision is None


def test_a_change_persists_until_that_detection_is_back(compared):
    reference = lists(CAT, DOG)
    dropped, added = compared(reference, lists(CAT, CUP)).report.changes
    outcome = compared(reference, lists(DOG, shifted(CUP, 3)))
    assert (outcome.persists(dropped), outcome.persists(added)) == (False, True)
    outcome = compared(reference, lists())
    assert (outcome.persists(dropped), outcome.persists(added)) == (True, False)


def test_thousands_of_boxes_in_another_order(compared):
    rows = [[*shifted(CAT, 200 * (index // 30))[:5], index % 30] for index in range(2400)]
    reference, candidate = lists(*rows), lists(*rows[:0:-1], [*rows[0][:5], 99])
    del reference["scores"], candidate["scores"]
    outcome = compared(reference, candidate, "boxes")
    assert counts(outcome) == {"matched": 2399, "relabelled": 1}
