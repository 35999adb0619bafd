"""Chooses the users, the initial values and the required signals for fitting a run's weights."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.evaluation.metrics import (
    EvaluationSet,
    compute_mean_metrics,
    compute_validation_score,
)
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weight_fitting import fit_weights
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.signals import EMBEDDINGS, POPULARITY
from ns4ar_tf.signals.popularity import Popularity

# The sample that the weights are fitted on: this many held-out clicks, within a range of users.
_SAMPLE_CLICKS, _SAMPLE_USER_RANGE = 20_000, (4000, 20_000)
_INITIAL_POPULARITY_WEIGHT = 0.25
_MIN_SHARE_OF_GRAPH_SCORE = 0.9  # a sound fit may be a few percent below, by noise


def sample_users(held_out: sparse.csr_array, queries: QueryBatch) -> EvaluationSet:
    """The users of `queries` to fit weights on, with their clicks in `held_out`."""
    clicks_per_user = held_out.nnz / np.count_nonzero(np.diff(held_out.indptr))
    user_count = int(np.clip(_SAMPLE_CLICKS / clicks_per_user, *_SAMPLE_USER_RANGE))
    return EvaluationSet.from_held_out(held_out, queries, max_users=user_count)


def make_initial_retriever(scorers: dict[str, Scorer]) -> WeightedSumScorer:
    """The untrained `scorers`, with weights that suffice to retrieve the first candidates."""
    weights = {
        name: 1.0
        for name, scorer in scorers.items()
        if isinstance(scorer, ItemToItem) or name == "fitted_trend"
    }
    return WeightedSumScorer(scorers, weights | {POPULARITY: _INITIAL_POPULARITY_WEIGHT})


def compute_graph_weights(scorers: dict[str, Scorer], data: Interactions) -> dict[str, float]:
    """The weights of the graph model's `scorers`. Its bias is regressed on `data`'s popularity."""
    bias = WeightedSumScorer.from_scorers(**scorers).compute_bias(data.n_items)
    popularity = Popularity(data).fit().scores
    centred = popularity - popularity.mean()
    return {EMBEDDINGS: 1.0, POPULARITY: float(centred @ bias / (centred @ centred or 1))}


def fit_retriever(
    initial: WeightedSumScorer, users: EvaluationSet, required: Collection[str] = ()
) -> WeightedSumScorer:
    """`initial` with the weights that fit `users`. The `required` signals keep one in any case."""
    # The trend is kept even without a gain in this period, since it may have one in the next.
    required = {*required, POPULARITY, "trend"}
    weights = fit_weights(initial, users.queries, users.held_out, users.excluded_items, required)
    return replace(initial, weights=weights)


def replace_failed_weights(
    retriever: WeightedSumScorer, graph_weights: dict[str, float], users: EvaluationSet, k: int
) -> WeightedSumScorer:
    """`retriever`, but with `graph_weights` if those rank far better for `users` at `k`.

    A few vectors with huge norms, as MixGCF can produce, dominate the likelihood. The embeddings
    then get a weight at which they no longer affect the other users' lists.
    """
    fitted_score, graph_score = (
        compute_validation_score(compute_mean_metrics(ranks, [k]), k)
        for ranks in users.compare_ranks(RankingPipeline(retriever), {}, [graph_weights])
    )
    has_failed = fitted_score < _MIN_SHARE_OF_GRAPH_SCORE * graph_score
    return replace(retriever, weights=graph_weights) if has_failed else retriever


def average_weights(retriever: WeightedSumScorer, users: EvaluationSet) -> WeightedSumScorer:
    """`retriever` with the mean of its weights and of those that fit `users`."""
    first, initial = retriever.weights, replace(retriever, signals=retriever.get_used_scorers())
    second = first | fit_retriever(initial, users, first).weights
    return replace(retriever, weights={name: (first[name] + second[name]) / 2 for name in first})
