"""Detects training failures that make a row's metrics understate its sampler."""

import numpy as np

from ns4ar_tf.study.results import ExperimentResult
from ns4ar_tf.training.validation import MIN_RELATIVE_GAIN

MOST_POPULAR = "most-popular"


def compute_flags(
    results: list[ExperimentResult], most_popular: ExperimentResult | None
) -> list[str]:
    """The warning flags of one row. A training failure in any one seed raises its flag.

    Args:
        results: The row's results, one per seed.
        most_popular: The result of the popularity baseline on the same split, if there is one.
    """
    metric = next(iter(results[0]["test"]))
    baseline_recall = most_popular["valid"][metric] if most_popular else 0
    trained = [run for run in results if "curve" in run]
    checks = {
        "not converged": any(map(_is_unconverged, trained)),
        "peaked at epoch 1": any(run["best_epoch"] == 1 < len(run["curve"]) for run in trained),
        "collapsed": any(_has_collapsed(run["curve"], baseline_recall) for run in trained),
    }
    if most_popular and results[0]["sampler"] != MOST_POPULAR:
        # A tie counts: with uninformative embeddings, the popularity term equals the baseline.
        checks[f"below {MOST_POPULAR}"] = any(
            np.mean([run[partition][metric] - most_popular[partition][metric] for run in results])
            <= 0
            for partition in ("valid", "test")
        )
    return [flag for flag, is_raised in checks.items() if is_raised]


def _is_unconverged(result: ExperimentResult) -> bool:
    """Whether `epochs` stopped a training whose validation score was still improving."""
    scores = result["scores"]
    max_epochs = result["settings"]["epochs"]
    if len(scores) < max_epochs:
        return False
    # With a large `patience`, an early peak would count as a recent improvement.
    window = min(result["settings"]["patience"], max(4, max_epochs // 10))
    return bool(scores.max() > scores[:-window].max(initial=0) * (1 + MIN_RELATIVE_GAIN))


def _has_collapsed(recalls: np.ndarray, baseline_recall: float) -> bool:
    return bool(recalls[-1] < recalls.max() / 2 or recalls.max() < baseline_recall / 10)
