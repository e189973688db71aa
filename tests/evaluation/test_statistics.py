from itertools import combinations

import numpy as np
import pytest

from d3gen.evaluation.statistics import (
    compute_accuracy_interval,
    compute_difference_interval,
    compute_pass_at_k,
)


@pytest.mark.parametrize(
    ("correct", "count", "expected"), [(8, 10, (49.02, 94.33)), (0, 20, (0, 16.11)), (20, 20, (83.89, 100))]
)
def test_accuracy_interval_is_wilsons(correct, count, expected):
    scores = (np.arange(count) < correct).astype(float)
    assert compute_accuracy_interval(scores) == pytest.approx(expected, abs=0.01)


def test_paired_interval_covers_the_true_difference_95_times_in_100():
    samples = np.random.default_rng(0).choice([-1.0, 0.0, 1.0], (2000, 200), p=[0.04, 0.88, 0.08])
    coverage = np.mean([low <= 4 <= high for low, high in map(compute_difference_interval, samples)])
    assert 0.94 < coverage < 0.97


def test_identical_results_have_an_interval_around_zero():
    low, high = compute_difference_interval(np.zeros(100))
    assert low == -high and 1 < high < 3


def test_pass_at_k_is_the_mean_over_every_subset_of_k_samples():
    is_correct = np.random.default_rng(0).random((7, 5)) < 0.3
    expected = {
        k: 100 * np.mean([is_correct[:, subset].any(1) for subset in combinations(range(5), k)])
        for k in (1, 2, 4, 5)
    }
    assert compute_pass_at_k(is_correct) == pytest.approx(expected)
