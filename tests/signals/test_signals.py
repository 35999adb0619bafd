"""Each scorer, signal and feature by hand arithmetic."""

from dataclasses import replace
from math import e, log

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import CLICK, FIRST_CUSTOM_EVENT_TYPE, IMPRESSION, InteractionTable
from ns4ar_tf.errors import InputError
from ns4ar_tf.ranking.features import fit_features
from ns4ar_tf.ranking.scorer_batch import ScorerBatch
from ns4ar_tf.runs.signals import make_signal
from ns4ar_tf.scorers.fold_in import add_fold_in
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.scorers.validation import validate_scorer
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.signals.base import Signal
from ns4ar_tf.signals.time_scales import Timeline

NOW, DAY, VIEW = 1.7e9, 86_400, FIRST_CUSTOM_EVENT_TYPE


def make_interactions(*events, repeats=False, **columns):
    """Over 4 items, from (user, item, time) and the table's other `columns`."""
    users, items, times = map(np.array, zip(*events, strict=True))
    dtypes = {"weights": np.float32, "event_types": np.uint8, "partitions": np.uint8}
    columns = {name: cells and np.array(cells, dtypes[name]) for name, cells in columns.items()}
    table = replace(InteractionTable.from_pairs(users, items, times), **columns)
    event_names = ("view",) if VIEW in table.event_types else ()
    return Interactions(
        table.sort(), (users.max() + 1, 4), repeats=repeats, event_names=event_names
    )


def score_first_user(scorer, data):
    batch = ScorerBatch({"scorer": scorer}, QueryBatch.from_interactions(data))
    return batch.score_candidates(["scorer"], np.tile(np.int32(range(4)), (data.n_users, 1)))[
        0, :, 0
    ]


def test_clicks_of_one_timestamp_share_their_position_weights():
    data = make_interactions((0, 0, 1), (0, 1, 2), (0, 2, 2), (0, 3, 3))
    assert score_first_user(ItemToItem(places=np.float32([8, 4, 2])), data).tolist() == [0, 3, 3, 8]


@pytest.mark.parametrize(("reference_time", "factor"), [(None, 1), (30, 1 / e)])
def test_a_click_decays_with_its_age_and_repeats_add_up(reference_time, factor):
    data = make_interactions((0, 0, 0), (0, 0, 10), (0, 1, 20))
    actual = score_first_user(ItemToItem(mean_life=10, reference_time=reference_time), data)
    np.testing.assert_allclose(actual / factor, [e**-2 + e**-1, 1, 0, 0], 1e-6)


def test_vectors_pool_by_position_and_their_contributions_add_up():
    items = np.float32([[1, 0], [0, 1], [1, 1], [2, 0]])
    scorer = Vectors(items, places=np.float32([[4, 4], [3, 3]]), length=10)
    data = make_interactions((0, 2, 0), (0, 0, 1), (0, 1, 2))
    np.testing.assert_allclose(scorer.encode_histories(data), [[6, 8]], 1e-6)
    np.testing.assert_allclose(scorer.compute_click_contributions(data, 2), [6, 8, 0, 0], 1e-6)


def test_unlearned_clicks_move_a_trained_user_and_an_unknown_user_is_pooled():
    scorer = Vectors(np.eye(4, 2, dtype=np.float32) * np.float32([3, 4]), np.float32([[5, 5]] * 2))
    history = make_interactions((0, 0, 1), (1, 0, 1), (1, 1, 2), (2, 1, 2), partitions=[0, 0, 1, 1])
    training_data = replace(history, max_partition=0, shape=(2, 4))
    actual = scorer.encode_queries(QueryBatch.from_interactions(training_data, history))
    np.testing.assert_allclose(actual, [[5, 5], [5 + 0.6 - 1, 5 + 0.8], [0, 1]], 1e-6)


def test_an_unclicked_item_gets_the_vector_of_its_features():
    features = sparse.csr_array(np.float32([[1, 0], [0, 1], [0, 1], [1, 0]]))
    data = replace(make_interactions((0, 0, 1), (0, 1, 1), (1, 2, 1)), features=features)
    items = np.float32([[4, 0], [0, 2], [0, 4], [9, 9]])
    actual = add_fold_in(Vectors(items, np.float32([[1, 2], [3, 4]])), data).items
    expected = Ridge(1).fit(features[:3].toarray(), items[:3]).predict([[1, 0]])
    np.testing.assert_allclose(actual, np.vstack([items[:3], expected]), atol=1e-3)


def test_follows():
    data = make_interactions((0, 0, 1), (0, 1, 2), (0, 2, 3), (1, 1, 1))
    matrix = make_signal("follows", data).fit().matrix.toarray()
    expected = [[0, 2**-0.3, 1 / 2], [0.4 * 2**-0.5, 0, 2**-0.5], [0.4 / 2, 0.4 * 2**-0.3, 0]]
    np.testing.assert_allclose(matrix[:3, :3], expected, 1e-6)


def test_no_id_decides_the_order_within_a_basket():
    data = make_interactions(*[(user, item, 1) for user in range(2000) for item in (0, 1)])
    matrix = make_signal("follows", data).fit().matrix
    assert matrix[0, 1] == pytest.approx(matrix[1, 0], rel=0.08)


def test_a_sequence_holds_the_clicks_before_its_target_latest_first():
    from ns4ar_tf.samplers.base import Context
    from ns4ar_tf.samplers.uniform import Uniform
    from ns4ar_tf.training.sequence_batches import SequenceBatches

    data = make_interactions((0, 2, 1), (0, 0, 2), (0, 1, 3), (0, 2, 4), (1, 3, 1))
    batches = SequenceBatches(Uniform(data, Uniform.Settings(), Context(1, 1)), 20)
    batch = batches.draw_batches(0, slice(0, 1))
    sequences = zip(batch["items"][0].tolist(), batch["sequences"][0, :, :3].tolist(), strict=True)
    assert dict(sequences) == {0: [2, -1, -1], 1: [0, 2, -1]}  # no first click, and no repeat


def test_trend():
    # The latest tenth of the 11 clicks spans 30 seconds, so the mean lives are 10 and 60.
    old_clicks = [(user, 2, NOW - 60) for user in range(9)]
    data = make_interactions((0, 0, NOW), (1, 1, NOW - 30), *old_clicks)
    for name, life in (("trend", 10), ("slow_trend", 60)):
        expected = [log(0.3 + count) for count in (1, e ** (-30 / life), 9 * e ** (-60 / life), 0)]
        np.testing.assert_allclose(make_signal(name, data).fit().scores, expected, 1e-5)


def test_mean_lives_run_from_a_minute_to_beyond_the_length_of_the_log():
    lives = Timeline(make_interactions(*[(0, 0, NOW - day * DAY) for day in range(101)])).mean_lives
    assert sorted(lives) == [60 * 3**step for step in range(12)]  # the last is 123 days
    assert lives[0] == 60 * 3**8  # 4.6 days is nearest to a third of the latest 10


def test_a_few_faulty_timestamps_do_not_flatten_the_trend():
    clicks = [(user, user // 1000, NOW + user) for user in range(2000)]
    expected, actual = (
        make_signal("trend", make_interactions(*clicks, *outliers)).fit().scores
        for outliers in ([], [(0, 2, 0), (1, 3, 2 * NOW)])
    )
    np.testing.assert_allclose(actual[:2], expected[:2], atol=0.02)


def test_a_repeat_counts_only_with_repeats():
    clicks = (0, 0, NOW - 1), (0, 0, NOW), (1, 1, NOW - 1)
    distinct, repeated = (make_interactions(*clicks, repeats=repeats) for repeats in (False, True))
    assert not make_signal("bought_before", distinct).applies()
    scorer = make_signal("bought_before", repeated).fit()
    assert score_first_user(scorer, repeated).tolist() == [1, 0, 0, 0]
    first, second = (make_signal("trend", data).fit().scores for data in (distinct, repeated))
    assert first[0] == first[1] and second[0] > second[1]


def test_skipped_marks_what_was_shown_and_not_clicked():
    assert not make_signal("skipped", make_interactions((0, 0, 1))).applies()
    data = make_interactions(
        (0, 0, 1), (0, 0, 0), (0, 2, 0), event_types=[CLICK, *[IMPRESSION] * 2]
    )
    assert score_first_user(make_signal("skipped", data).fit(), data).tolist() == [0, 0, 1, 0]


VIEWS_AND_CLICKS = make_interactions(
    *[(0, 0, NOW - DAY), (0, 1, NOW - DAY), (0, 1, NOW), (1, 1, NOW), (1, 2, NOW)],
    *[(0, 0, NOW), (0, 0, NOW - DAY), (0, 3, NOW)],
    event_types=[VIEW] * 5 + [CLICK] * 3,
    repeats=True,
)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("event_history[view]", {}, [1, 1, 0, 0]),
        ("event_recency[view]", {"mean_life": DAY}, np.log1p([1 / e, 1 + 1 / e, 0, 0])),
        ("event_popularity[view]", {}, np.log([1, 2, 1, 0.5])),
        ("event_trend[view]", {"mean_life": DAY}, np.log(0.3 + np.array([1 / e, 2 + 1 / e, 1, 0]))),
        # Each pair of the view graph weighs the same, and a one-hot row's deviation is √3 / 4.
        ("click_affinity[view]", {}, [0, log(1 + 0.4 / 3**0.5), 0, 0]),
        # Items 0 and 1 reach items 0, 1 and 2 alike, with the same deviation.
        ("event_affinity[view]", {}, [log(1 + 0.4 / 3**0.5)] * 3 + [0]),
    ],
)
def test_event_type_signals(name, options, expected):
    scorer = make_signal(name, VIEWS_AND_CLICKS).fit(**options)
    np.testing.assert_allclose(score_first_user(scorer, VIEWS_AND_CLICKS), expected, 1e-5)


@pytest.mark.parametrize(("viewed_item", "expected"), [(0, True), (1, False)])
def test_untimed_events_that_never_meet_a_click_get_no_pair_signal(viewed_item, expected):
    data = make_interactions(
        (0, 0, 0), (0, viewed_item, 0), event_types=[CLICK, VIEW], timestamps=None
    )
    assert make_signal("event_history[view]", data).applies() == expected
    assert ("pair_count_distinct[view]" in fit_features(data, None)) == expected


def test_a_weight_counts_by_its_square_root():
    data = make_interactions((0, 0, 1), (0, 0, 2), (0, 1, 2), weights=[1, 4, 9], repeats=True)
    actual = score_first_user(make_signal("weighted_history", data).fit(), data)
    np.testing.assert_allclose(actual, np.log1p([3 / 2, 3 / 2, 0, 0]), 1e-6)  # the mean root is 2
    actual = make_signal("mean_weight", data).fit().scores
    np.testing.assert_allclose(actual, np.log([6.5 / 7, 6.5 / 6, 1, 1]), atol=1e-6)
    assert not make_signal("weighted_affinity", make_interactions((0, 0, 1), weights=[2])).applies()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pair_count_medium", np.log1p([10 + 10 / e, 0, 0, 10])),
        ("user_count_distinct[view]", [log(3)] * 4),
        ("category(brand)_count_distinct", [log(2), log(2), 0, 0]),
        # 1 repeat for 2 clicking users gives a mean rate of 2/3.
        ("item_repurchase_rate", np.log([(1 + 10 / 3) / 6 * 1.5, 1, 1, 5 / 6])),
        # 1 of 4 viewed pairs was clicked, which gives a mean rate of 2/5.
        ("item_conversion_rate[view]", np.log([3 / 6 * 2.5, 5 / 7, 5 / 6, 1])),
    ],
)
def test_reranker_features(name, expected):
    data = replace(VIEWS_AND_CLICKS, categories={"brand": np.int32([0, 0, 1, -1])})
    np.testing.assert_allclose(
        score_first_user(fit_features(data, DAY)[name], data), expected, atol=1e-5
    )


CLICKS = np.float32(np.random.default_rng(0).random((12, 5)) < 0.5)
DATA = Interactions.from_matrices(sparse.csr_array(CLICKS))


def test_affinity_and_item_knn():
    counts, off_diagonal = CLICKS.sum(axis=0), 1 - np.eye(5)
    normalized = CLICKS / np.sqrt(np.outer(np.maximum(CLICKS.sum(axis=1), 1), counts))
    actual = make_signal("affinity", DATA).fit().matrix.toarray()
    np.testing.assert_allclose(actual, normalized.T @ normalized * off_diagonal, 1e-5)
    actual = make_signal("item-knn", DATA).fit(target_power=0.25, source_power=1).matrix.toarray()
    expected = CLICKS.T @ CLICKS * off_diagonal / np.outer(counts, counts**0.25)
    np.testing.assert_allclose(actual, expected, 1e-5)


def test_ease_is_a_ridge_regression_of_each_item_on_the_others():
    actual = make_signal("ease", DATA).fit(ridge=3).matrix.toarray()
    for item in range(5):
        others = np.delete(CLICKS, item, axis=1)
        expected = Ridge(3, fit_intercept=False).fit(others, CLICKS[:, item]).coef_
        np.testing.assert_allclose(actual[:, item], np.insert(expected, item, 0), atol=1e-5)


def test_validation_chooses_one_option_at_a_time():
    class Sum(Signal):
        choices = {"a": (0, 5, 2), "b": (0, 1, 9)}  # noqa: RUF012

        def fit(self, a, b):
            return PerItem(np.float32([a + b]))

    assert Sum(DATA).tuned(lambda scorer: -abs(scorer.scores[0] - 3))[1] == {"a": 2, "b": 1}


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (np.ones(5), "should fit a PerItem"),
        (PerItem(np.ones(4)), "4 rows of scores, not 5"),
        (PerItem([1, 2, 3, 4, -np.inf]), "not finite"),
        (ItemToItem(np.ones((5, 4))), "4 columns"),
        (ItemToItem(event_name="view"), "event type"),
    ],
)
def test_an_invalid_scorer_names_its_signal(scorer, message):
    with pytest.raises(InputError, match=f"mine.*{message}"):
        validate_scorer("mine", scorer, DATA)
