"""Intervals over seeds, and paired tests between two methods."""

from dataclasses import dataclass

import numpy as np
from scipy import stats


def compute_confidence_interval(values: np.ndarray) -> float:
    """Half the width of the mean's 95% Student interval; NaN for a single value."""
    if len(values) < 2:
        return float("nan")
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


@dataclass(frozen=True)
class PairedDifference:
    mean: float
    half_width: float  # of the 95% interval
    p_value: float


def compute_paired_difference(first: np.ndarray, second: np.ndarray) -> PairedDifference:
    """first − second, from two metric arrays [seeds, users] over the same seeds and users.

    Both the users and the seeds are samples. A test over users alone ignores the variance between
    seeds, and one over seeds alone that between users. So this is a two-way random-effects test,
    with Satterthwaite's degrees of freedom. With one seed it is the paired t-test over users.
    """
    differences = np.asarray(first, float) - second
    seed_count, user_count = differences.shape
    mean = float(differences.mean())
    if user_count < 2:
        return PairedDifference(mean, float("nan"), float("nan"))
    user_variance = differences.mean(axis=0).var(ddof=1) / user_count
    variance, degrees_of_freedom = user_variance, user_count - 1.0
    if seed_count > 1:
        seed_variance = differences.mean(axis=1).var(ddof=1) / seed_count
        residuals = (
            differences - differences.mean(axis=0) - differences.mean(axis=1, keepdims=True) + mean
        )
        residual_variance = (residuals**2).sum() / (
            (seed_count - 1) * (user_count - 1) * differences.size
        )
        if seed_variance > residual_variance:
            variance = user_variance + seed_variance - residual_variance
            degrees_of_freedom = variance**2 / (
                user_variance**2 / (user_count - 1) + seed_variance**2 / (seed_count - 1)
            )
    if not variance:
        return PairedDifference(mean, 0.0, float(mean == 0))
    standard_error = float(np.sqrt(variance))
    p_value = 2 * stats.t.sf(abs(mean) / standard_error, degrees_of_freedom)
    half_width = float(stats.t.ppf(0.975, degrees_of_freedom)) * standard_error
    return PairedDifference(mean, half_width, float(p_value))


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Holm's step-down correction for several comparisons."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    corrected = np.empty(len(order))
    corrected[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return corrected


def format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 1e-3 else f"{p_value:.3f}"
