import math

import pytest

from d3gen.evaluation.results import compute_aup


def test_one_point_is_speed_times_accuracy_with_no_weight():
    assert compute_aup([(2, 60)], ymax=80) == 120


def test_flat_curve_at_the_best_accuracy_is_a_rectangle():
    assert compute_aup([(4, 80), (1, 80), (2.5, 80)], ymax=80) == pytest.approx(320)


def test_lost_accuracy_is_weighed_against_the_best_of_all_models():
    expected = 80 + 2 * (80 * math.exp(-3 * 0.2) + 76 * math.exp(-3 * 0.24)) / 2
    assert compute_aup([(3, 76), (1, 80)], ymax=100) == pytest.approx(expected)


def test_points_more_than_five_below_the_slowest_are_dropped():
    assert compute_aup([(1, 80), (2, 74.9), (3, 80), (9, 10)], ymax=80) == pytest.approx(240)
    first, exactly_five_below = 100 * 644 / 1000, 100 * 594 / 1000
    assert first - exactly_five_below > 5  # by rounding
    assert compute_aup([(1, first), (2, exactly_five_below)], ymax=first) > first


def test_order_of_the_thresholds_does_not_matter_at_equal_speeds():
    assert compute_aup([(1, 70), (1, 80), (2, 78)], ymax=80) == compute_aup(
        [(1, 80), (1, 70), (2, 78)], ymax=80
    )


def test_models_with_zero_accuracy_score_zero():
    assert compute_aup([(1, 0), (5, 0)], ymax=0) == 0
