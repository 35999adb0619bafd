"""`recommend_users`, against SciPy's log-softmax of the scores of `recommend`."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import InteractionTable
from ns4ar_tf.errors import InputError
from ns4ar_tf.serving import user_ranking
from ns4ar_tf.serving.activity import compute_log_activity

DAY, NEW_YEAR = 86_400.0, 1_704_067_200.0


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("exclude_clicked", [None, False, True])
def test_a_score_is_the_log_probability_of_the_pair(
    make_reranked_recommender, repeats, exclude_clicked, monkeypatch
):
    monkeypatch.setattr(user_ranking, "_MAX_SHARD_USERS", 5)
    model = make_reranked_recommender(repeats)
    users, is_excluded = model.serving_model.users.ids, not repeats and exclude_clicked is not False
    expected = model.recommend(k=99, exclude_clicked=is_excluded)
    expected["score"] = expected.groupby("user")["score"].transform(log_softmax)
    expected["score"] += expected["user"].map(pd.Series(model.serving_model.log_activity, users))
    eligible = model.recommend(k=99, exclude_clicked=exclude_clicked)[["user", "item"]]
    expected = expected.merge(eligible).sort_values("score", ascending=False)

    actual = model.recommend_users(["i3", 7], 8, exclude_clicked=exclude_clicked)
    assert list(actual) == ["item", "rank", "user", "score"]
    for item in ("i3", "7"):
        actual_rows, expected_rows = (t[t["item"] == item].head(8) for t in (actual, expected))
        assert actual_rows["user"].tolist() == expected_rows["user"].tolist()
        np.testing.assert_allclose(actual_rows["score"], expected_rows["score"], atol=1e-4)


def test_a_shortlist_has_the_users_of_co_clicked_items(monkeypatch):
    # Users 0 and 1 click items 0 and 1 together. User 2 has item 1, and users 3 to 5 have item 2.
    table = InteractionTable.from_pairs([0, 0, 1, 1, 2, 3, 4, 5], [0, 1, 0, 1, 1, 2, 2, 2])
    data = Interactions(table, (6, 3))
    model = Mock(sampled_history=data, queries=Mock(known=data), log_activity=np.zeros(6))
    monkeypatch.setattr(user_ranking, "_PRIOR_USERS", 2)
    # The prior is 2 × 3/6 = 1 user, so the rates are (2 + 1)/4, (2 + 1)/5 and (0 + 1)/5.
    estimates = user_ranking._estimate_scores(model, 0, exclude_clicked=False)
    np.testing.assert_allclose(estimates, [0.675, 0.675, 0.6, 0.2, 0.2, 0.2], rtol=1e-6)
    assert user_ranking._estimate_scores(model, 0, exclude_clicked=True).argmax() == 2


def test_many_users_are_shortlisted_and_keep_their_exact_scores(
    make_reranked_recommender, monkeypatch
):
    model = make_reranked_recommender(False)
    expected = model.recommend_users(["i3", 7], 99).set_index(["item", "user"])["score"]
    limits = {"_MAX_EXACT_USERS": 1, "_SHORTLIST_USERS_PER_RANK": 1, "_MIN_SHORTLIST_USERS": 3}
    for name, value in limits.items():
        monkeypatch.setattr(user_ranking, name, value)
    monkeypatch.setattr(user_ranking, "_score_users", spy := Mock(wraps=user_ranking._score_users))

    actual = model.recommend_users(["i3", 7], 2).set_index(["item", "user"])["score"]
    assert [len(call.args[2]) for call in spy.call_args_list] == [3, 3]
    assert actual.index.get_level_values("item").tolist() == ["i3", "i3", "7", "7"]
    np.testing.assert_allclose(actual, expected[actual.index], atol=1e-5)
    model.recommend_users("i3", 2, approximate=False)
    assert len(spy.call_args.args[2]) == len(model.serving_model.users)


def test_inactive_users_are_not_scored_once_the_lists_are_full(
    make_random_recommender, monkeypatch
):
    model = make_random_recommender()
    user_count = len(model.serving_model.users)
    vars(model.serving_model)["log_activity"] = -100 * np.arange(user_count, dtype=np.float32)[::-1]
    expected = model.recommend_users("i29", 2)
    monkeypatch.setattr(user_ranking, "_MAX_SHARD_USERS", 1)
    monkeypatch.setattr(user_ranking, "_score_users", spy := Mock(wraps=user_ranking._score_users))
    pd.testing.assert_frame_equal(model.recommend_users("i29", 2), expected)
    assert spy.call_count < user_count / 2


def test_allow_and_block_name_users(make_random_recommender, caplog):
    model = make_random_recommender()
    actual = model.recommend_users("i29", allow=["u1", "u2", 17850, "gone"], block="u2")
    assert set(actual["user"]) == {"u1", "17850"} and "'gone' in allow" in caplog.text
    assert model.recommend_users("i29", allow=[]).empty and model.recommend_users([]).empty
    with pytest.raises(InputError, match="one list of user ids"):
        model.recommend_users("i29", block={"i29": ["u1"]})
    with pytest.raises(InputError, match="Unknown item 'gone'"):
        model.recommend_users("gone")


def test_activity_without_dates_follows_the_click_counts():
    table = InteractionTable.from_pairs([0, 0, 0, 1], [0, 1, 2, 0])
    data = Interactions(table, (3, 3))
    actual = np.exp(compute_log_activity(data, data))
    np.testing.assert_allclose(actual, 0.9 * np.array([3, 1, 0]) / 4 + 0.1 / 3, rtol=1e-6)


def test_a_user_who_left_counts_less_than_a_recent_one():
    """Each of 50 users clicks on 10 consecutive days, and then never again."""
    users = np.arange(50).repeat(10)
    days = 2 * users + np.tile(np.arange(10), 50)
    table = InteractionTable.from_pairs(users, days, NEW_YEAR + DAY * days)
    data = Interactions(table, (50, 110))
    shares = np.exp(compute_log_activity(data, data))
    assert shares.sum() == pytest.approx(1) and shares[-1] > 10 * shares[:25].max()


def test_the_command_replaces_its_own_output(run, ns4ar, tmp_path):
    out = tmp_path / "users.csv"
    for k in (5, 2):
        ns4ar("recommend-users", f"--run={run}", "--items=i1,i2", f"--k={k}", f"--out={out}")
    assert pd.read_csv(out)["item"].tolist() == ["i1", "i1", "i2", "i2"]
    assert "--items" in ns4ar("recommend-users", f"--run={run}", status=2)
