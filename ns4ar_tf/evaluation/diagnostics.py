"""Metrics that explain a result: for which users and items a model is accurate."""

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import resize_matrix
from ns4ar_tf.evaluation.metrics import EvaluationSet
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.sparse_rows import contains_pairs

USER_GROUPS = ("quiet users", "middle users", "active users")  # terciles of the tested users
ITEM_GROUPS = ("rare items", "middle items", "popular items")  # terciles of the held-out clicks


def compute_breakdown(
    evaluation_set: EvaluationSet, top_items: np.ndarray, train: Interactions
) -> dict[str, float]:
    """Recall by user activity, the share of held-out clicks found by popularity, and coverage.

    Args:
        evaluation_set: The users and their held-out clicks.
        top_items: [users, k], each one's list.
        train: Gives activity and popularity. It spans every user and item.
    """
    held_out = evaluation_set.held_out
    is_hit = contains_pairs(held_out, np.arange(len(top_items)), top_items)
    recalls = is_hit.sum(axis=1) / np.diff(held_out.indptr)
    activity, popularity = train.activity[evaluation_set.users], train.popularity[held_out.indices]
    user_groups = _assign_terciles(activity, activity)
    click_groups = _assign_terciles(popularity, popularity)
    hit_groups = _assign_terciles(train.popularity[top_items[is_hit]], popularity)
    metrics = {"coverage": len(np.unique(top_items[top_items >= 0])) / train.n_items}
    for group, name in enumerate(USER_GROUPS):
        if (user_groups == group).any():
            metrics[name] = float(recalls[user_groups == group].mean())
    for group, name in enumerate(ITEM_GROUPS):
        if (click_groups == group).any():
            metrics[name] = float((hit_groups == group).sum() / (click_groups == group).sum())
    return metrics


def _assign_terciles(values: np.ndarray, population: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.quantile(population, [1 / 3, 2 / 3]), values)


def compute_shown_auc(
    pipeline: RankingPipeline,
    queries: QueryBatch,
    clicks: sparse.csr_array,
    shown: sparse.csr_array,
) -> float | None:
    """The probability that a user's held-out click outscores one of their held-out impressions.

    A tie counts half. It is averaged over the users who have both; None if nobody has.

    Args:
        pipeline: The model.
        queries: One for each user.
        clicks: [users, items], the held-out clicks.
        shown: [users, items], the held-out impressions.
    """
    from scipy.stats import rankdata

    clicks, shown = (resize_matrix(pairs, queries.history.shape) for pairs in (clicks, shown))
    users = np.flatnonzero((np.diff(clicks.indptr) > 0) & (np.diff(shown.indptr) > 0))
    if not len(users):
        return None
    queries, pairs = queries[users], (clicks[users] - shown[users]).tocsr()  # 1 clicked, −1 shown
    terms = pipeline.attribute_scores(queries, pairs, queries.history.excluded_items)
    scores, areas = np.sum(list(terms.values()), axis=0), []
    for start, end in zip(pairs.indptr[:-1], pairs.indptr[1:], strict=True):
        is_click = pairs.data[start:end] > 0
        click_count = is_click.sum()
        wins = rankdata(scores[start:end])[is_click].sum() - click_count * (click_count + 1) / 2
        areas.append(wins / (click_count * (end - start - click_count)))
    return float(np.mean(areas))
