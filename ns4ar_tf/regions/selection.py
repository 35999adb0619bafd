"""Algorithm 3: selects the regions that are enriched in held-out clicks.

Both methods regress the held-out clicks, pooled over users, on region indicators. Unselected
regions share one click rate, and each selected region has a separate, higher one.
"""

import numpy as np
from scipy.special import xlog1py, xlogy

_SIGNIFICANCE_LEVEL = 0.05
_STEP_SIZE = 0.25  # the fraction of its residual by which a coefficient moves in one iteration
_MIN_BIC_DECREASE = 0.01


def is_enriched(
    clicks: np.ndarray,
    pairs: np.ndarray,
    other_clicks: np.ndarray,
    other_pairs: np.ndarray,
    min_ratio: float,
) -> np.ndarray:
    """Return a mask of the regions that reach `min_ratio` and pass Fisher's one-sided test.

    Args:
        clicks: [n] held-out clicks per region.
        pairs: [n] (user, item) pairs per region.
        other_clicks: The clicks that each region is compared with.
        other_pairs: The pairs that each region is compared with.
        min_ratio: The minimum ratio of a region's click rate to that of the other regions.
    """
    from scipy.stats import hypergeom  # a slow import, which serving does not need

    clicks, pairs, other_clicks, other_pairs = np.broadcast_arrays(
        clicks, pairs, other_clicks, other_pairs
    )
    enriched = (
        (clicks > 0)
        & (other_pairs > 0)
        & (clicks * other_pairs >= min_ratio * other_clicks * pairs)
    )
    total_pairs, total_clicks = (pairs + other_pairs)[enriched], (clicks + other_clicks)[enriched]
    p_values = hypergeom.sf(clicks[enriched] - 1, total_pairs, total_clicks, pairs[enriched])
    enriched[enriched] = p_values < _SIGNIFICANCE_LEVEL
    return enriched


def _compute_deviance(
    clicks: np.ndarray, pairs: np.ndarray, rate: np.ndarray | None = None
) -> np.ndarray:
    """Return −2 × the binomial log-likelihood at `rate`, by default the observed rate."""
    rate = clicks / np.maximum(pairs, 1) if rate is None else rate
    return -2 * (xlogy(clicks, rate) + xlog1py(pairs - clicks, -rate))


def select_forward_stagewise(clicks: np.ndarray, pairs: np.ndarray, min_ratio: float) -> np.ndarray:
    """Return a mask of the regions that forward stagewise regression on BIC selects.

    Args:
        clicks: [n] held-out clicks per region.
        pairs: [n] (user, item) pairs per region.
        min_ratio: The minimum ratio of a region's click rate to that of the other regions.
    """
    penalty = np.log(max(pairs.sum(), 1))
    observed_rates = clicks / np.maximum(pairs, 1)
    selected = np.zeros(len(clicks), bool)
    fitted_rates = np.zeros(len(clicks))
    eligible = None
    while True:
        pooled_clicks, pooled_pairs = clicks[~selected].sum(), pairs[~selected].sum()
        fitted_rates[~selected] = pooled_clicks / max(pooled_pairs, 1)
        updated_rates = fitted_rates + _STEP_SIZE * (observed_rates - fitted_rates)
        other_clicks = pooled_clicks - clicks * ~selected
        other_pairs = pooled_pairs - pairs * ~selected
        if eligible is None:
            eligible = selected | is_enriched(clicks, pairs, other_clicks, other_pairs, min_ratio)
        pooled_deviance = _compute_deviance(pooled_clicks, pooled_pairs)
        deviance_before = pooled_deviance + selected * _compute_deviance(
            clicks, pairs, fitted_rates
        )
        deviance_after = _compute_deviance(other_clicks, other_pairs)
        deviance_after += _compute_deviance(clicks, pairs, updated_rates)
        bic_decrease = np.where(eligible, deviance_before - deviance_after - penalty * ~selected, 0)
        best_region = bic_decrease.argmax()
        if bic_decrease[best_region] < _MIN_BIC_DECREASE:
            return selected
        fitted_rates[best_region] = updated_rates[best_region]
        if not selected[best_region]:
            selected[best_region] = True
            eligible = None  # the unselected set changed: repeat the test


def select_by_backward_elimination(
    clicks: np.ndarray, pairs: np.ndarray, min_ratio: float
) -> np.ndarray:
    """Return a mask of regions, dropping the lowest click rates until one passes test and BIC.

    Args:
        clicks: [n] held-out clicks per region.
        pairs: [n] (user, item) pairs per region.
        min_ratio: The minimum ratio of a region's click rate to that of the other regions.
    """
    penalty = np.log(max(pairs.sum(), 1))
    order = np.argsort(clicks / np.maximum(pairs, 1), kind="stable")
    clicks, pairs = clicks[order], pairs[order]
    other_clicks, other_pairs = np.cumsum(clicks) - clicks, np.cumsum(pairs) - pairs
    separate_bic = (
        _compute_deviance(clicks, pairs) + _compute_deviance(other_clicks, other_pairs) + penalty
    )
    lowers_bic = separate_bic < _compute_deviance(clicks + other_clicks, pairs + other_pairs)
    is_retained = lowers_bic & is_enriched(clicks, pairs, other_clicks, other_pairs, min_ratio)
    selected = np.empty(len(clicks), bool)
    selected[order] = np.logical_or.accumulate(is_retained)
    return selected
