"""The evaluation protocol: the interactions that are visible to each stage of a run."""

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.evaluation.metrics import EvaluationSet
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.training.config import Config

# Stored runs and comparisons whose `test_users` is null rely on these.
_MAX_TEST_SCORES, _MIN_TEST_USERS, _MAX_TEST_USERS = 3 * 10**9, 10_000, 50_000


def get_test_training_data(split: Split, config: Config) -> Interactions:
    """The training interactions of the model that is tested.

    After a global time split they include the validation period by default, because a deployed
    model is also trained on the latest clicks.
    """
    refit = split.method == "global_time" if config.run.refit is None else config.run.refit
    return split.before_test if refit else split.train


def make_test_queries(split: Split, data: Interactions) -> QueryBatch:
    """The test queries of `split`, for a model that was trained on `data`.

    If `split` is chronological, a history includes its validation clicks.
    """
    return QueryBatch.from_interactions(data, split.before_test if split.is_chronological else None)


def make_test_set(split: Split, queries: QueryBatch, config: Config) -> EvaluationSet:
    """The test clicks of `split` for `queries`, on at most the `test_users` of `config`."""
    max_users = get_max_test_users(config.run.test_users, split.test.shape[1])
    return EvaluationSet.from_held_out(split.test, queries, split.before_test, max_users)


def get_max_test_users(test_users: int | None, item_count: int) -> int:
    """`test_users`, or as many users as are ranked over `item_count` items in about an epoch."""
    return test_users or min(max(_MAX_TEST_SCORES // item_count, _MIN_TEST_USERS), _MAX_TEST_USERS)


def get_storable_data(split: Split, config: Config) -> Interactions:
    """The interactions that a run may store. A given test file is withheld unless `serve`."""
    is_test_withheld = split.method == "given" and not config.run.serve
    return split.before_test if is_test_withheld else split.everything


def get_serving_data(split: Split, config: Config) -> Interactions | None:
    """The training interactions of the saved model, or None if the tested model is saved."""
    return None if config.run.serve is False else get_storable_data(split, config)
