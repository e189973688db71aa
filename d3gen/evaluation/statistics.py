"""95% intervals and pass@k, in percent. The unit of sampling is the problem, however many samples it has."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Z_95 = NormalDist().inv_cdf(0.975)


def compute_accuracy_interval(scores: NDArray[np.float64]) -> tuple[float, float]:
    """Wilson's interval for the mean of per-problem `scores` in [0, 1]; conservative for fractional ones."""
    count, mean = len(scores), float(scores.mean())
    center = mean * count + Z_95**2 / 2
    margin = Z_95 * math.sqrt(count * mean * (1 - mean) + Z_95**2 / 4)
    low, high = ((center + sign * margin) / (count + Z_95**2) for sign in (-1, 1))
    return 100 * min(mean, max(0.0, low)), 100 * max(mean, min(1.0, high))  # the bounds absorb rounding


def compute_difference_interval(differences: NDArray[np.float64]) -> tuple[float, float]:
    """Agresti and Min's interval for paired `differences` in [-1, 1].

    It adds half an observation to each cell of the 2 x 2 table, so that it has a width where all pairs agree.
    """
    count = len(differences) + 2
    mean = float(differences.sum()) / count
    margin = Z_95 * math.sqrt(((float(np.square(differences).sum()) + 1) / count - mean**2) / count)
    return 100 * max(-1.0, mean - margin), 100 * min(1.0, mean + margin)


def compute_pass_at_k(is_correct: NDArray[np.bool_]) -> dict[int, float]:
    """The unbiased estimate from [problems, samples], for each power of two and for all samples."""
    num_samples = is_correct.shape[1]
    failure_counts = (~is_correct).sum(1).tolist()
    estimates = {}
    for k in sorted({num_samples, *(2**exponent for exponent in range(num_samples.bit_length()))}):
        num_all_wrong = sum(math.comb(count, k) for count in failure_counts)
        estimates[k] = 100 * (1 - num_all_wrong / (math.comb(num_samples, k) * len(is_correct)))
    return estimates
