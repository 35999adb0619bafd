"""How an epoch is evaluated, and when training stops early."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.evaluation.candidates import PipelineValidation
from ns4ar_tf.evaluation.metrics import EvaluationSet, compute_validation_score
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.training.settings import TrainSettings

SCORE_KEY = "valid/merit"  # the validation score in an epoch's logs, checkpoints and metrics.json
GAIN_KEY = "valid/pipeline_gain"  # what the model adds to the log-likelihood of the earlier signals
MIN_RELATIVE_GAIN = 0.002  # over `patience` epochs; a smaller one is noise


@dataclass(frozen=True)
class Validation:
    """Evaluates each epoch.

    Args:
        clicks: The validation clicks.
        compute_metrics: From user and item vectors to the metrics by name. The one named "merit"
            is the validation score, which is maximised.
        should_prune: From the validation score of each epoch so far, to whether to stop.
        pipeline: If given, it decides from the metric "pipeline_gain" whether to stop.
    """

    clicks: sparse.csr_array
    compute_metrics: Callable[[np.ndarray, np.ndarray], dict[str, float]]
    should_prune: Callable[[list[float]], bool] | None = None
    pipeline: PipelineValidation | None = None

    @classmethod
    def from_split(
        cls, split: Split, settings: TrainSettings, pipeline: PipelineValidation | None = None
    ) -> Validation:
        """Evaluates on `split.valid`.

        Args:
            split: The data.
            settings: Gives the `cutoffs` and the `valid_users`.
            pipeline: With it, training also stops once the pipeline no longer gains.
        """
        queries, cutoffs = QueryBatch.from_interactions(split.train), settings.cutoffs
        evaluation_set = EvaluationSet.from_held_out(
            split.valid, queries, max_users=settings.valid_users
        )

        def compute_metrics(users: np.ndarray, items: np.ndarray) -> dict[str, float]:
            scorer = WeightedSumScorer.from_embeddings(users, items)
            metrics = evaluation_set.evaluate(RankingPipeline(scorer), cutoffs)
            if pipeline:
                metrics["pipeline_gain"] = pipeline.compute_gain(scorer.embeddings)
            return metrics | {"merit": compute_validation_score(metrics, cutoffs[0])}

        return cls(split.valid, compute_metrics, pipeline=pipeline)

    def should_stop(self, history: list[dict[str, float]], patience: int) -> bool:
        """Whether the last `patience` epochs of `history` gained too little, or to prune."""
        scores = [epoch[SCORE_KEY] for epoch in history]
        earlier = scores[:-patience]
        if earlier and max(scores) <= max(earlier) * (1 + MIN_RELATIVE_GAIN):
            return True
        gains = [epoch[GAIN_KEY] for epoch in history if GAIN_KEY in epoch]
        if self.pipeline and self.pipeline.should_stop(gains):
            return True
        return self.should_prune is not None and self.should_prune(scores)
