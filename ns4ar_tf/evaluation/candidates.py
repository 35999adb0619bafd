"""Evaluates scores on fixed candidates, which costs far less than ranking the catalogue."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from ns4ar_tf.evaluation.metrics import (
    EvaluationSet,
    compute_mean_metrics,
    compute_validation_score,
)
from ns4ar_tf.ranking.examples import RankingExamples, collect_examples
from ns4ar_tf.ranking.scorer_batch import ScorerBatch
from ns4ar_tf.ranking.weight_fitting import CANDIDATE_COUNT, SoftmaxRegression
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.queries import QueryBatch

# In log-likelihood. A signal that adds less changes Recall by no more than noise.
_MIN_GAIN, _LARGE_CLICK_COUNT = 0.025, 750_000
MAJOR_GAIN = 0.05  # a model that adds less is not worth a search, or a training for the test alone
# Training also stops when an epoch adds less than this. On a smaller log that would save only
# seconds, and cost about 1% of Recall.
_MIN_RISE, _MIN_CLICKS_FOR_MIN_RISE = 0.0015, 250_000


def evaluate_candidate_scores(examples: RankingExamples, scores: np.ndarray, k: int) -> float:
    """Recall + NDCG at `k` of the users of `examples`, if their candidates have `scores`."""
    if not len(examples):
        return 0.0
    order = np.argsort(np.where(examples.is_candidate, -scores, np.inf), axis=1)
    hits = np.take_along_axis(examples.is_clicked, order, axis=1)
    ranks = sparse.csr_array(hits * np.arange(1, hits.shape[1] + 1))
    return compute_validation_score(compute_mean_metrics(ranks, [k], examples.click_counts), k)


@dataclass(frozen=True, eq=False)
class PipelineValidation:
    """Measures what one more signal adds to a weighted sum, on validation.

    It goes by the likelihood, which the weights maximise too. Recall varies by more between epochs
    than the gains that it would have to detect.

    Args:
        examples: The sum's signals at its own best candidates.
        queries: One for each row of `examples`.
        click_count: The number of clicks that a further signal would be trained on.
    """

    examples: RankingExamples
    queries: QueryBatch
    click_count: int

    @classmethod
    def from_retriever(
        cls, retriever: WeightedSumScorer, users: EvaluationSet, click_count: int
    ) -> PipelineValidation:
        """For the signals of `retriever` that have a weight, on `users`, with `click_count`."""
        retriever = replace(retriever, signals=retriever.get_used_scorers())
        examples = collect_examples(
            retriever, {}, users.queries, users.held_out, users.excluded_items, CANDIDATE_COUNT
        )
        return cls(examples, users.queries[examples.query_indices], click_count)

    @property
    def min_gain(self) -> float:
        """The gain that justifies a neural model. It is higher where training takes minutes."""
        return _MIN_GAIN * float(np.clip(self.click_count / _LARGE_CLICK_COUNT, 1, 2))

    @cached_property
    def log_likelihood(self) -> float:
        """Of a validation click, on average, under the weights that maximise it."""
        if not len(self.examples):
            return 0.0
        return SoftmaxRegression(self.examples).compute_max_log_likelihood()

    def add_signal(self, scorer: Scorer) -> PipelineValidation:
        """The validation of the sum with `scorer` too."""
        batch = ScorerBatch({"added": scorer}, self.queries)
        values = batch.score_candidates(batch.scorers, self.examples.items)
        inputs = np.concatenate([self.examples.inputs, values], axis=2)
        return replace(self, examples=replace(self.examples, inputs=inputs))

    def compute_gain(self, scorer: Scorer) -> float:
        """What `scorer` adds to the log-likelihood: 0.01 makes the clicks 1% more probable."""
        return self.add_signal(scorer).log_likelihood - self.log_likelihood

    def should_stop(self, gains: list[float]) -> bool:
        """Whether the `gains` of the epochs so far have levelled off, or will not reach `min_gain`.

        A gain rises fastest at first, so its last rise is assumed to repeat only once.
        """
        rise = gains[-1] - max(gains[:-1], default=0)
        has_levelled_off = rise < _MIN_RISE and self.click_count >= _MIN_CLICKS_FOR_MIN_RISE
        return has_levelled_off or max(*gains, gains[-1] + rise) < self.min_gain
