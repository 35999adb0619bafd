import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from ns4ar_tf.data import SplitSettings, load, split
from ns4ar_tf.data.splitters.by_user import hold_out_clicks
from ns4ar_tf.errors import InputError

TEN_CLICKS = [("a", item, 1, 10 * item) for item in range(1, 11)]  # at times 10 to 100


def split_rows(rows, **settings):
    frame = pd.DataFrame(rows, columns=["user", "item", "click", "time"])
    return split(load(frame), SplitSettings(**settings))


def test_by_time_with_impressions(pairs):
    shown = [("a", "early", 0, 5), ("a", "tied", 0, 80), ("a", "mid", 0, 85), ("a", "late", 0, 91)]
    result = split_rows(
        [*TEN_CLICKS, *shown, ("a", 1, 1, 200)]
    )  # a repeat counts at its first time
    assert result.method == "time"
    assert pairs(result, result.train.clicks) == {f"a {item}" for item in range(1, 9)}
    assert (pairs(result, result.valid), pairs(result, result.test)) == ({"a 9"}, {"a 10"})
    assert pairs(result, result.train.shown) == {"a early", "a tied"}
    assert pairs(result, result.before_test.shown) == {"a early", "a tied", "a mid"}
    assert pairs(result, result.test_shown) == {"a late"}


def test_a_future_click_does_not_rewrite_an_earlier_impression():
    rows = [*TEN_CLICKS[:9], ("a", "x", 0, 5), ("a", "y", 0, 5), ("a", "z", 0, 500)]
    first, second = (split_rows([*rows, ("a", item, 1, 100)]) for item in "xz")
    assert first.train.fingerprint == second.train.fingerprint


@pytest.mark.parametrize("method", ["time", "last", "global_time"])
def test_the_impression_logged_with_a_click_does_not_reveal_it(method):
    result = split_rows(
        [("a", item, click, item) for item in range(10) for click in (0, 1)], split=method
    )
    assert result.train.shown.nnz == result.before_test.shown.nnz == 0


@given(st.integers(0, 99), st.sampled_from([{}, {"click_events": "1", "label_column": "label"}]))
def test_without_times_the_other_events_in_training_ignore_the_held_out_clicks(seed, reading):
    rng = np.random.default_rng(seed)
    others = [
        (*pair, label)
        for label in ("0", "view")[: 1 + bool(reading)]
        for pair in rng.integers(20, size=(150, 2))
    ]
    visible_rows = []
    for _ in range(2):
        clicks = [(*pair, "1") for pair in rng.integers(20, size=(200, 2))]
        result = split(
            load(pd.DataFrame(others + clicks, columns=["user", "item", "label"]), **reading)
        )
        table = result.train.table.select_rows(result.train.row_mask & ~result.train.table.is_click)
        users, items = result.user_ids[table.users], result.item_ids[table.items]
        visible_rows.append(set(zip(users, items, table.event_types, strict=True)))
        assert not result.has_past_impressions
    assert visible_rows[0] == visible_rows[1] and len(visible_rows[0]) > 70


def test_untimed_impressions_stay_in_training_even_if_they_are_clicked_later(tmp_path, pairs):
    pd.DataFrame({"user": "a", "item": [10, 11]}).to_csv(tmp_path / "shown.csv", index=False)
    frame = pd.DataFrame(TEN_CLICKS, columns=["user", "item", "click", "time"])
    result = split(load(frame, impressions=tmp_path / "shown.csv"))
    assert pairs(result, result.train.shown) == {"a 10", "a 11"} and not result.has_past_impressions


def test_ties_in_time_favour_no_item():
    result = split_rows(
        [(user, item, 1, 0) for user in range(1000) for item in range(10)],
        split="time",
        keep_moments=False,
    )
    assert np.abs(result.test.sum(axis=0) - 100).max() < 40  # four standard deviations


def test_sparse_logs_are_rounded_at_random():
    result = split_rows([(user, item, 1, item) for user in range(2000) for item in range(2)])
    assert result.valid.nnz == pytest.approx(400, abs=70)
    assert result.test.nnz == pytest.approx(400, abs=70)
    assert result.train.activity.min() == 1


def test_global_time(pairs):
    rows = [*TEN_CLICKS[:9], ("new", 1, 1, 100), ("a", "early", 0, 80), ("a", "late", 0, 81)]
    result = split_rows(rows, split="global_time")
    assert (
        result.train.clicks.nnz == 8
        and pairs(result, result.valid) == {"a 9"}
        and result.test.nnz == 0
    )
    assert pairs(result, result.train.shown) == {"a early"}
    assert result.summary["test"] == {"new_users": 1, "new_items": 0, "from": "100"}
    assert list(result.user_ids) == ["a", "new"] and result.train.clicks.shape == (1, 9)


START_TIME = 1_700_000_000
DAILY = [(user, day, 1, START_TIME + 86400 * day) for user in range(30) for day in range(20)]


@pytest.mark.parametrize(
    ("rows", "method", "reason"),
    [
        (DAILY, "global_time", ""),
        ([(user, day, 1, day) for user, day, _, _ in DAILY], "time", "positions"),
        (
            [(user, day, 1, START_TIME + 99 * user + day) for user, day, _, _ in DAILY],
            "time",
            "return",
        ),
        ([(user, day, 1, START_TIME + user) for user, day, _, _ in DAILY], "random", "one time"),
    ],
)
def test_the_default_is_the_split_most_like_real_use(rows, method, reason):
    result = split_rows(rows)
    assert result.method == method and reason in result.summary.get("reason", "")


def test_the_test_begins_at_the_named_time():
    result = split_rows(DAILY, test_from="2023-12-01 22:13:20")  # day 17, to the second
    assert sorted(set(result.item_ids[result.test.indices])) == ["17", "18", "19"]
    assert result.before_test.n_items == 17 and result.summary["test"]["new_items"] == 1
    with pytest.raises(InputError, match="runs from 2023-11-14 22:13 UTC to 2023-12-03 22:13"):
        split_rows(DAILY, test_from="2024-06-01")


@pytest.mark.parametrize(
    ("settings", "valid_days", "test_days"),
    [
        ({"horizon": "3d"}, [14, 15, 16], [17, 18, 19]),
        ({"horizon": "24 hours"}, [18], [19]),
        ({"horizon": "2d", "test_from": "2023-11-24 22:13:20"}, [8, 9], [10, 11]),
    ],
)
def test_the_horizon_is_the_length_of_both_periods(settings, valid_days, test_days):
    result = split_rows(DAILY, **settings)
    actual = [
        sorted(set(map(int, result.item_ids[part.indices]))) for part in (result.valid, result.test)
    ]
    assert actual == [valid_days, test_days] and result.everything.clicks.nnz == len(DAILY)


@pytest.mark.parametrize(
    ("rows", "horizon", "message"),
    [
        (DAILY, "2w", "leaves nothing to train on"),
        (TEN_CLICKS, "10s", "needs dates"),
        *[(DAILY, text, "a positive number and a unit") for text in ("14", "0d", "3m", "-1d")],
    ],
)
def test_an_unusable_horizon_is_refused(rows, horizon, message):
    with pytest.raises(InputError, match=message):
        split_rows(rows, horizon=horizon)


def test_a_named_basket_is_never_divided(pairs):
    frame = pd.DataFrame({"user": "a", "item": range(6), "time": range(6), "order": list("ppqqrr")})
    result = split(load(frame, basket_column="order"), SplitSettings(split="last"))
    assert (pairs(result, result.valid), pairs(result, result.test)) == (
        {"a 2", "a 3"},
        {"a 4", "a 5"},
    )


@pytest.mark.parametrize("settings", [{}, {"test_from": "2023-11-17"}])
def test_a_few_whole_days_still_give_every_part_one(settings):
    rows = [(user, day, 1, START_TIME + 86400 * day) for user in range(30) for day in range(4)]
    result = split_rows(rows, **settings)
    assert result.method == "global_time" and (result.valid.nnz, result.test.nnz) == (30, 30)


def test_a_test_file_without_times_follows_the_timed_train_file(write, tmp_path, pairs):
    write("user,item,time\n" + "".join(f"1,{item},{item}\n" for item in range(10)), "train.csv")
    write("user,item\n1,20\n", "test.csv")
    result = split(load(tmp_path))
    assert pairs(result, result.valid) == {"1 9"} and result.train.events.times.tolist() == [
        *range(9)
    ]
    with pytest.raises(InputError, match="already split"):
        split(load(tmp_path), SplitSettings(test_from="5"))


def test_last_holds_out_one_timestamp_group_each(pairs):
    rows = [*TEN_CLICKS, ("a", "with 10", 1, 100), ("b", 1, 1, 1), ("b", 2, 1, 2), ("c", 1, 1, 1)]
    result = split_rows(rows, split="last")
    assert (pairs(result, result.valid), pairs(result, result.test)) == (
        {"a 9"},
        {"a 10", "a with 10", "b 2"},
    )


def test_a_later_repeat_is_a_target_or_else_unseen(pairs):
    rows = [*TEN_CLICKS, ("a", 1, 1, 200)]
    assert split_rows(rows).before_test.events.times.max() == 90
    result = split_rows(rows, split="last", repeats=True)
    assert (pairs(result, result.valid), pairs(result, result.test)) == ({"a 10"}, {"a 1"})


def test_given_split_removes_and_counts_overlaps(write, tmp_path, pairs):
    write("1 1 1\n1 2 1\n1 2 0\n1 5 0\n", "train.txt")
    write("1 2\n1 3\n", "valid.txt")
    write("1 1\n1 3\n1 4\n", "test.txt")
    write("1 1\n1 6\n", "train_exposed.txt")
    result = split(load(tmp_path))
    assert (pairs(result, result.valid), pairs(result, result.test)) == ({"1 3"}, {"1 4"})
    assert pairs(result, result.train.shown) == {"1 5", "1 6"}
    assert result.removed == {
        "validation clicks also in training": 1,
        "test clicks also in training or validation": 2,
    }


def test_validation_is_carved_from_train_alone(write, tmp_path, pairs):
    write("user,item\n" + "".join(f"1,{item}\n" for item in range(20)), "train.csv")
    without_test = split(load(tmp_path))
    assert (without_test.train.clicks.nnz, without_test.valid.nnz, without_test.test.nnz) == (
        18,
        2,
        0,
    )
    write("user,item\n1,20\n", "test.csv")
    result = split(load(tmp_path))
    assert pairs(result, result.before_test.clicks) == {f"1 {item}" for item in range(20)}
    assert pairs(result, result.valid) == pairs(without_test, without_test.valid)


def test_k_core_cascades():
    core = [(user, item, 1, item) for user in "ab" for item in range(10)]
    # Item 98 falls, then user c, then item 99.
    result = split_rows([*core, ("c", 98, 1, 0), ("c", 99, 1, 0), ("a", 99, 1, 0)], min_count=2)
    assert list(result.user_ids) == ["a", "b"] and result.everything.clicks.shape == (2, 10)
    assert result.removed == {"clicks below min_count": 3}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({}, "too sparse"),
        ({"min_count": 2}, "--min_count=2"),
        ({"split": "time"}, "--time_column"),
        ({"split": "given"}, "train file"),
        ({"repeats": True}, "--repeats needs times"),
        ({"test_from": "2024-01-01", "split": "last"}, "one date"),
    ],
)
def test_impossible_splits(setting, message):
    with pytest.raises(InputError, match=message):
        split(load(sparse.eye_array(3)), SplitSettings(**setting))


def test_hold_out():
    clicks = sparse.csr_array(np.array([[1] * 10, [1] + [0] * 9, [0] * 10], np.float32))
    remaining, held_out = hold_out_clicks(clicks, 0.9, np.random.default_rng(0))
    assert held_out.sum(axis=1).tolist() == [9, 0, 0]
    assert (remaining + held_out != clicks).nnz == 0


ROW = st.tuples(st.sampled_from("bcd"), st.integers(0, 12), st.integers(0, 1), st.integers(0, 9))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(ROW, max_size=60), st.sampled_from(["time", "last", "random"]))
def test_any_split_is_a_partition_whatever_the_row_order(rows, method):
    rows = TEN_CLICKS + rows
    result = split_rows(rows, split=method)
    assert result.fingerprint == split_rows(rows[::-1], split=method).fingerprint
    assert (result.train.clicks + result.valid + result.test != result.everything.clicks).nnz == 0
    assert (result.train.clicks + result.valid != result.before_test.clicks).nnz == 0
    assert ((result.train.activity > 0) == (result.everything.activity > 0)).all()
    for view in (result.train, result.before_test, result.everything):
        assert view.clicks.multiply(view.shown).nnz == 0
    if method != "random":  # no timestamp group is divided
        earlier, whole = result.before_test.events, result.everything.events
        for user in np.flatnonzero(result.train.activity):
            times = earlier.times[earlier.users == user]
            assert np.count_nonzero(whole.times[whole.users == user] <= times.max()) == len(times)


def test_only_the_train_file_needs_labels(write, tmp_path, pairs):
    write("0\t5\tPos\n0\t6\tNeg\n", "train.txt")
    write("0\t7\n", "valid.txt")
    result = split(load(tmp_path, label_column=3))
    assert (pairs(result, result.train.shown), pairs(result, result.valid)) == ({"0 6"}, {"0 7"})
