"""Fits the ranking of users who have attributes and no history: the fallback list plus a lift."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from ns4ar_tf.data.attributes.encoding import EncodedTable
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import make_binary_matrix
from ns4ar_tf.evaluation.metrics import EvaluationSet, compute_user_metrics
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.attributes import AttributeVectors
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.serving.model import ServingModel, fit_fallback
from ns4ar_tf.signals.user_attributes import UserAttributes
from ns4ar_tf.utils.progress import logger

_SMOOTHINGS, _WEIGHTS = (100, 10, 1), (0.0, 0.25, 0.5, 1.0)  # a tie goes to the first
_RECENT_SHARE = 0.2  # of the clicks, in which the new users for validation are sought
_MIN_NEW_USERS, _MAX_VALIDATION_USERS = 300, 5000
_HOLD_OUT_STRIDE = 3  # with too few new users, every third recent user is held out too


def add_user_table(model: ServingModel, user_table: EncodedTable | None, k: int) -> ServingModel:
    """`model` with `user_table`, and with a `cold_start_scorer` that is validated at `k`."""
    if user_table is None:
        return model
    scorer = fit_cold_start_scorer(model.queries.history, k)
    if scorer is None:
        logger.warning(
            "The user table does not improve the lists of held-out users without a history, "
            "so such users get the %s list.",
            model.fallback[0],
        )
    return replace(model, user_table=user_table, cold_start_scorer=scorer)


def fit_cold_start_scorer(data: Interactions, k: int) -> AttributeVectors | None:
    """What to add to the fallback scores of `data`, or None if nothing is better at `k`.

    A gain counts less its standard error, so that noise does not replace the fallback list.
    """
    training_data, evaluation_set = _hold_out_users(data)
    if not (len(evaluation_set.users) and training_data.click_count):
        return None
    fallback = fit_fallback(training_data)[1]
    weights = [{"fallback": 1.0, "lift": weight} for weight in _WEIGHTS]
    gains = {}
    for smoothing in _SMOOTHINGS:
        scorers = {"fallback": fallback, "lift": UserAttributes(training_data).fit(smoothing)}
        pipeline = RankingPipeline(WeightedSumScorer(scorers, weights[-1]))
        last_ranks, *ranks = evaluation_set.compare_ranks(pipeline, {}, weights[:-1])
        scores = [_compute_user_scores(each, k) for each in (*ranks, last_ranks)]
        for weight, user_scores in zip(_WEIGHTS, scores, strict=True):
            differences = user_scores - scores[0]
            standard_error = differences.std() / np.sqrt(len(differences))
            gains[smoothing, weight] = differences.mean() - standard_error
    smoothing, weight = max(gains, key=gains.__getitem__)
    if not weight:
        return None
    scorer = UserAttributes(data).fit(smoothing)
    return replace(scorer, feature_vectors=weight * scorer.feature_vectors)


def _compute_user_scores(ranks: sparse.csr_array, k: int) -> np.ndarray:
    metrics = compute_user_metrics(ranks, [k])
    return metrics[f"recall@{k}"] + metrics[f"ndcg@{k}"]


def _hold_out_users(data: Interactions) -> tuple[Interactions, EvaluationSet]:
    """The earlier events of the other users, and the recent clicks of the held-out ones."""
    assert data.user_features is not None
    table = data.table.select_rows(data.row_mask & data.table.is_click)
    is_recent = is_earlier = np.ones(len(table), bool)
    if (clicks := data.events) is not None and clicks.has_unix_timestamps:
        start_time = np.quantile(clicks.times, 1 - _RECENT_SHARE, method="lower")
        if start_time > clicks.times.min():
            is_recent, is_earlier = table.timestamps >= start_time, table.timestamps < start_time
    users = np.unique(table.users[is_recent])
    users = users[np.diff(data.user_features.indptr)[users] > 0]
    held_out_users = np.setdiff1d(users, table.users[is_earlier])
    if len(held_out_users) < _MIN_NEW_USERS:
        held_out_users = np.union1d(held_out_users, users[::_HOLD_OUT_STRIDE])
    is_held_out = np.isin(table.users, held_out_users)
    training_data = replace(data, table=table.select_rows(is_earlier & ~is_held_out))
    targets = table.select_rows(is_recent & is_held_out)
    return training_data, EvaluationSet.from_held_out(
        make_binary_matrix(targets.users, targets.items, data.shape),
        QueryBatch.from_interactions(training_data),
        max_users=_MAX_VALIDATION_USERS,
    )
