"""Ranks users for an item, by the probability that the next click is theirs and on that item."""

from functools import partial

import numpy as np
from scipy import sparse

from ns4ar_tf.ranking.constraints import CandidateConstraints
from ns4ar_tf.ranking.retrieval import RankedLists
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.serving.rules import exclude_for_all
from ns4ar_tf.utils.parallel import split_into_index_batches

_MAX_SHARD_USERS, _MAX_SHARD_SCORES = 16_384, 4_000_000
_MAX_EXACT_USERS = 200_000  # by default; scoring them takes about a minute
# A shortlist of this size holds 99% of an exact list: see docs/signals.md.
_SHORTLIST_USERS_PER_RANK, _MIN_SHORTLIST_USERS = 200, 10_000
_PRIOR_USERS = 20  # the weight of an item's popularity in its co-click rate with another item


def rank_users(
    model: ServingModel,
    items: np.ndarray,
    users: np.ndarray,
    k: int,
    exclude_clicked: bool,
    approximate: bool | None = None,
) -> RankedLists:
    """The best `k` of `users` for each of `items`. The lists' `items` are user indices.

    A score is ln P(user) + ln P(item | user): the user's expected share of the clicks, and the
    softmax of their scores over the catalogue. Memory holds one shard of users beside the lists.

    Args:
        model: The trained model.
        items: Item indices.
        users: User indices.
        k: The most users for each item.
        exclude_clicked: Whether to leave out the users who clicked the item.
        approximate: Whether each item may score only a shortlist of `users`, where that is less
            work. By default, it may if they are many.
    """
    shortlist_size = max(_SHORTLIST_USERS_PER_RANK * k, _MIN_SHORTLIST_USERS)
    if approximate is None:
        approximate = len(users) > _MAX_EXACT_USERS
    if not (approximate and 0 < len(items) * shortlist_size < len(users)):
        return _rank_exactly(model, items, users, k, exclude_clicked)
    lists = []
    for item in items:
        estimates = _estimate_scores(model, item, exclude_clicked)[users]
        shortlist = np.sort(users[np.argpartition(estimates, -shortlist_size)[-shortlist_size:]])
        lists.append(_rank_exactly(model, np.array([item]), shortlist, k, exclude_clicked))
    return RankedLists.concatenate(lists)


def _estimate_scores(model: ServingModel, item: int, exclude_clicked: bool) -> np.ndarray:
    """[users]: P(user) times the mean share of each clicked item's users who also click `item`."""
    sample, known = model.sampled_history, model.queries.known
    is_item = (np.arange(sample.n_items) == item).astype(np.float32)
    prior = _PRIOR_USERS * (sample.popularity[item] + 1) / sample.n_users
    rates = ((sample.clicks @ is_item) @ sample.clicks + prior) / (sample.popularity + _PRIOR_USERS)
    mean_rates = known.clicks @ rates.astype(np.float32) / np.maximum(known.activity, 1)
    estimates = np.exp(model.log_activity) * mean_rates
    return np.where(known.clicks @ is_item, -1, estimates) if exclude_clicked else estimates


def _rank_exactly(
    model: ServingModel, items: np.ndarray, users: np.ndarray, k: int, exclude_clicked: bool
) -> RankedLists:
    best = RankedLists.allocate(len(items), 0)
    shard_size = min(_MAX_SHARD_USERS, _MAX_SHARD_SCORES // max(len(items), 1))
    users = users[np.argsort(-model.log_activity[users], kind="stable")]
    for positions in split_into_index_batches(len(users), shard_size):
        shard = users[positions].astype(np.int32)
        # No score exceeds ln P(user), so the less active users cannot enter a full list.
        if best.scores.shape[1] == k and (best.scores > model.log_activity[shard[0]]).all():
            break
        scores = _score_users(model, items, shard, exclude_clicked).T
        indices = np.where(scores > -np.inf, shard, -1)
        best = RankedLists(np.hstack([best.items, indices]), np.hstack([best.scores, scores])).sort(
            k
        )
    return best


def _score_users(
    model: ServingModel, items: np.ndarray, users: np.ndarray, exclude_clicked: bool
) -> np.ndarray:
    """[users, items], with -inf for an excluded pair."""
    queries = model.queries[users]
    # A repeat that the run predicts keeps its probability, even if its user is not listed.
    excluded = queries.known.excluded_items
    constraints = CandidateConstraints.from_excluded_items(
        excluded if exclude_clicked else sparse.csr_array(excluded.shape, dtype=np.float32)
    )
    constraints = exclude_for_all(constraints, model.removed_item_mask)
    batches = model.pipeline.map_scores(partial(_compute_log_softmax, items), queries, constraints)
    scores = np.concatenate(batches) + model.log_activity[users, None]
    if exclude_clicked:
        scores[queries.known.clicks[:, items].nonzero()] = -np.inf
    return scores


def _compute_log_softmax(items: np.ndarray, scores: np.ndarray, _: slice) -> np.ndarray:
    """The columns `items` of the log-softmax of `scores` [B, catalogue], which it overwrites."""
    scores -= scores.max(axis=1, keepdims=True, initial=np.finfo(np.float32).min)
    selected = scores[:, items]
    totals = np.exp(scores, out=scores).sum(axis=1, keepdims=True)
    return selected - np.log(np.maximum(totals, 1))  # below 1 only if every item is excluded
