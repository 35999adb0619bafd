"""The baselines that `train` reports, and the guarantee that it never validates below one."""

from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.evaluation.metrics import (
    EvaluationSet,
    Metrics,
    compute_mean_metrics,
    compute_validation_score,
)
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.runs.signals import get_custom_signals
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.training.config import Config

# Of the model's score to a baseline's, whose scale is unknown. The last is the baseline alone.
_WEIGHT_RATIOS = (*(10 ** (-step / 2) for step in range(-2, 9)), 0.0)


def get_baseline_names(split: Split, config: Config) -> list[str]:
    """The baselines that `train` reports for `split` and `config`, where the data allows."""
    neighbours = "item-knn" if split.train.has_timestamps else "item-affinity"
    return ["most-popular", "recent-popular", neighbours, "buy-again", *get_custom_signals(config)]


def find_better_baseline(model: Metrics, baselines: dict[str, Metrics], k: int) -> str | None:
    """The best of `baselines`, if its validation score or its Recall at `k` exceeds `model`'s."""
    best = max(baselines, key=lambda name: compute_validation_score(baselines[name], k))
    return None if all(_is_at_least(model, each, k) for each in baselines.values()) else best


def blend_with_baseline(
    pipeline: RankingPipeline,
    name: str,
    baselines: dict[str, Scorer],
    validation_set: EvaluationSet,
    k: int,
) -> RankingPipeline:
    """The mixture of `pipeline`'s signals and the baseline `name` that validates best.

    That baseline alone is among the mixtures, so the result is never below it.

    Args:
        pipeline: Has no reranker.
        name: The best of `baselines`.
        baselines: A mixture that is below none of them is preferred.
        validation_set: The users to compare on.
        k: The length of a list.
    """
    retriever = pipeline.retriever
    mixtures = [
        {signal: min(ratio, 1.0) * weight for signal, weight in retriever.weights.items()}
        | {name: 1 / max(ratio, 1.0)}
        for ratio in _WEIGHT_RATIOS
    ]
    _, *ranks = validation_set.compare_ranks(pipeline, baselines, mixtures)
    metrics = [compute_mean_metrics(each, [k]) for each in ranks]
    baseline_metrics, metrics = metrics[: len(baselines)], metrics[len(baselines) :]
    preferences = [
        (
            _is_at_least(each, metrics[-1], k),
            all(_is_at_least(each, other, k) for other in baseline_metrics),
            compute_validation_score(each, k),
        )
        for each in metrics
    ]
    weights = mixtures[preferences.index(max(preferences))]
    weights = {signal: weight for signal, weight in weights.items() if weight}
    return RankingPipeline(WeightedSumScorer(retriever.signals | {name: baselines[name]}, weights))


def _is_at_least(metrics: Metrics, other: Metrics, k: int) -> bool:
    has_recall = metrics[f"recall@{k}"] >= other[f"recall@{k}"]
    return has_recall and compute_validation_score(metrics, k) >= compute_validation_score(other, k)
