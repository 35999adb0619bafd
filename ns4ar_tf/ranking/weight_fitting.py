"""Fits the signals' weights: a softmax regression over each validation user's candidates."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ns4ar_tf.ranking.examples import RankingExamples, collect_examples
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.queries import QueryBatch

CANDIDATE_COUNT = 200
_FIRST_ROUND_USERS = 2000
_RIDGE = 1.0  # in users, for signals of unit deviation: it matters only on a tiny log
# A signal stays if dropping it would cost this much log-likelihood a user, and more than chance.
_MIN_GAIN_PER_USER = 0.002
_MIN_SIGNIFICANT_GAIN = 3.84 / 2  # the 95% point of a likelihood-ratio test


def fit_weights(
    initial: WeightedSumScorer,
    queries: QueryBatch,
    held_out: sparse.csr_array,
    excluded_items: sparse.csr_array,
    required: Collection[str] = (),
) -> dict[str, float]:
    """The weights of the signals that help. The score is then a log-probability, up to a constant.

    Args:
        initial: The signals, with weights that are good enough to find the first candidates.
        queries: The validation users.
        held_out: [B, items], the clicks to predict.
        excluded_items: [B, items], what each user cannot be given.
        required: The signals that are kept whatever they add.
    """
    names = list(initial.signals)
    prior = np.array([initial.weights.get(name, 0) * (name in required) for name in names])
    is_optional = np.array([name not in required for name in names])

    def collect(retriever: WeightedSumScorer, users: np.ndarray, share: float) -> RankingExamples:
        examples = collect_examples(
            retriever, {}, queries[users], held_out[users], excluded_items[users], CANDIDATE_COUNT
        )
        return replace(examples, click_counts=examples.click_counts / share)

    def fit(examples: RankingExamples, may_drop: np.ndarray) -> WeightedSumScorer:
        if not len(examples):
            return initial
        weights = SoftmaxRegression(examples).select_weights(prior, may_drop)
        return replace(
            initial, weights={n: float(w) for n, w in zip(names, weights, strict=True) if w}
        )

    # The candidates depend on the weights, so a first round on some users finds better ones. Its
    # examples stay: they alone show what a signal is worth that keeps items out of the second's.
    # A user who is in both rounds counts half in each.
    is_in_both = np.arange(len(queries)) % (len(queries) // _FIRST_ROUND_USERS + 1) == 0
    rounds = [collect(initial, np.flatnonzero(is_in_both), 0.5)]
    retriever = fit(rounds[0], np.zeros_like(is_optional))
    rounds.append(collect(retriever, np.flatnonzero(is_in_both), 0.5))
    if not is_in_both.all():
        rounds.append(collect(retriever, np.flatnonzero(~is_in_both), 1))
    return fit(RankingExamples.concatenate(rounds), is_optional).weights


class _Solution(NamedTuple):
    weights: np.ndarray
    loss: float
    hessian: np.ndarray  # among the active signals


class SoftmaxRegression:
    """Fits a weight for each input of `examples`, by the likelihood of their clicks."""

    def __init__(self, examples: RankingExamples) -> None:
        inputs, targets = (
            examples.inputs - examples.inputs.mean(axis=1, keepdims=True),
            examples.targets,
        )
        self._scale = np.sqrt(np.einsum("bms,bms->s", inputs, inputs) / targets.size)
        self._scale[self._scale < 1e-6] = np.inf  # it is constant, and so gets no weight
        self._inputs = inputs / self._scale
        self._mask = np.where(examples.is_candidate, 0, -np.inf).astype(np.float32)
        self._user_weights = targets.sum(axis=1, keepdims=True)
        self._target_sums = np.einsum("bm,bms->s", targets, self._inputs, dtype=np.float64)

    def compute_max_log_likelihood(self) -> float:
        """The mean log-likelihood of a click, with the best weights for all inputs."""
        zeros = np.zeros(len(self._scale))
        return float(-self._fit(zeros, zeros, zeros == 0).loss / self._user_weights.sum())

    def select_weights(self, prior: np.ndarray, is_optional: np.ndarray) -> np.ndarray:
        """The best weights, after backward elimination among the signals that are optional."""
        prior = prior * np.nan_to_num(self._scale, posinf=0)
        is_active, is_optional = np.ones(len(prior), bool), is_optional.copy()
        min_gain = max(_MIN_SIGNIFICANT_GAIN, _MIN_GAIN_PER_USER * float(self._user_weights.sum()))
        best = self._fit(prior, prior, is_active)
        while is_optional.any() and is_active.sum() > 1:
            # Wald's estimate of each gain is cheap, but far too low for a signal that all but rules
            # an item out. So it only picks the signal to test, and a fit without that one decides.
            gains = np.full(len(prior), np.inf)
            gains[is_active] = (
                best.weights[is_active] ** 2 / np.diag(np.linalg.inv(best.hessian)) / 2
            )
            weakest = np.where(is_optional, gains, np.inf).argmin()
            if gains[weakest] > 3 * min_gain:
                break
            is_optional[weakest] = False
            is_remaining = is_active & (np.arange(len(prior)) != weakest)
            reduced = self._fit(best.weights, prior, is_remaining)
            if reduced.loss - best.loss < min_gain:
                best, is_active = reduced, is_remaining
        return best.weights / self._scale

    def _fit(self, initial: np.ndarray, prior: np.ndarray, is_active: np.ndarray) -> _Solution:
        from scipy import optimize  # slow to import, and serving imports this module

        inputs = np.ascontiguousarray(self._inputs[:, :, is_active])
        rows = inputs.reshape(-1, inputs.shape[2])
        target_sums, prior, user_weights = (
            self._target_sums[is_active],
            prior[is_active],
            self._user_weights,
        )

        def compute_softmax(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scores = (rows @ weights.astype(np.float32)).reshape(self._mask.shape) + self._mask
            max_scores = scores.max(axis=1, keepdims=True)
            terms = np.exp(scores - max_scores)
            totals = terms.sum(axis=1, keepdims=True)
            return terms / totals, max_scores + np.log(totals, dtype=np.float64)

        def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            probabilities, log_totals = compute_softmax(weights)
            ridge_gradient = _RIDGE * (weights - prior)
            loss = (user_weights * log_totals).sum() - target_sums @ weights
            gradient = (probabilities * user_weights).ravel() @ rows - target_sums
            return loss + ridge_gradient @ (weights - prior) / 2, gradient + ridge_gradient

        def compute_hessian(weights: np.ndarray) -> np.ndarray:
            probabilities, _ = compute_softmax(weights)
            means = (probabilities[:, None] @ inputs)[:, 0]
            second_moments = (rows.T * (probabilities * user_weights).ravel()) @ rows
            return second_moments - (means * user_weights).T @ means + _RIDGE * np.eye(len(weights))

        result = optimize.minimize(
            compute_loss,
            initial[is_active],
            jac=True,
            hess=compute_hessian,
            method="trust-exact",
            options={"gtol": 1e-3 * float(user_weights.sum())},
        )
        weights = np.zeros(len(is_active))
        weights[is_active] = result.x
        return _Solution(weights, result.fun, result.hess)
