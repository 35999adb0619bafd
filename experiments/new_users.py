"""Recall of users who are served from their history, beside that when they are trained on."""

from dataclasses import replace

import numpy as np

from experiments.measure import format_markdown_table
from ns4ar_tf.data import load
from ns4ar_tf.data import split as split_dataset
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.vocabulary import UNKNOWN
from ns4ar_tf.evaluation.metrics import EvaluationSet, compute_user_metrics
from ns4ar_tf.runs.ensemble_trainer import EnsembleTrainer
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.options import TrainingOptions


def evaluate_new_users(data, folds, **settings):
    """Leaves out each fold of the users in turn, so that every user is measured both ways."""
    split, config = split_dataset(load(data)), Config.of(settings)
    user_folds = np.random.default_rng(0).permutation(split.train.n_users) % folds
    test_set = EvaluationSet.from_held_out(
        split.test, QueryBatch.from_interactions(split.train), split.before_test
    )
    unknown_indices = np.full(len(test_set.users), UNKNOWN)
    unknown_user_set = replace(
        test_set, queries=replace(test_set.queries, user_indices=unknown_indices)
    )

    def fit_and_evaluate(test_set, split):
        pipeline = EnsembleTrainer(config, TrainingOptions(quiet=True)).fit(split).pipeline
        return compute_user_metrics(test_set.compute_ranks(pipeline), [20])["recall@20"]

    trained_recalls = fit_and_evaluate(test_set, split)
    fold_in_recalls = np.empty(len(trained_recalls))
    for fold in range(folds):
        keep_mask = (user_folds != fold)[:, None]
        clicks, shown, valid = (
            (matrix.multiply(keep_mask) > 0).tocsr().astype(np.float32)
            for matrix in (split.train.clicks, split.train.shown, split.valid)
        )
        fold_split = replace(split, train=Interactions.from_matrices(clicks, shown), valid=valid)
        fold_recalls = fit_and_evaluate(unknown_user_set, fold_split)
        is_in_fold = user_folds[test_set.users] == fold
        fold_in_recalls[is_in_fold] = fold_recalls[is_in_fold]
    return {
        "trained": trained_recalls.mean(),
        "from_history": fold_in_recalls.mean(),
        "folds": folds,
    }


def format_table(results):
    ratio = results["from_history"] / results["trained"]
    header = ["Recall@20 when trained on", "From the history alone", "Share"]
    cells = [f"{results['trained']:.4f}", f"{results['from_history']:.4f}", f"{ratio:.1%}"]
    return format_markdown_table(header, [cells], text_columns=())
