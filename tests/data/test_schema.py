"""A later file is read by the training log's schema, and checked against the run."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from ns4ar_tf.data import ReadSettings, load
from ns4ar_tf.data.loading import load_with_schema
from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.errors import InputError

DAY = 86_400
START = 1_704_067_200  # 2024-01-01
LOG = "day,shopper,thing,won\n13/01/2024,ann,007,1\n14/01/2024,bob,012,0\n15/01/2024,ann,012,1\n"
FLAGS = {"user_column": "shopper", "item_column": "thing", "label_column": "won"}


@pytest.fixture
def read_later(write):
    """Loads a training log, stores its schema as JSON, and reads a later file by it."""

    def read_later(content, kind="events", log=LOG, flags=None, **overrides):
        source = write(log) if isinstance(log, str) else log
        run = load(source, **(FLAGS if log is LOG else flags or {}))
        schema = LogSchema.from_json(json.loads(json.dumps(run.schema.to_json())))
        assert schema == run.schema
        times = run.table.timestamps
        time_range = None if times is None else (times.min(), times.max())
        later = write(content, "later.csv") if isinstance(content, str) else content
        ids = run.user_ids, run.item_ids
        return load_with_schema(later, schema, kind, *ids, time_range, **overrides)

    return read_later


def make_daily_log(days, rows_per_day=50):
    times = np.repeat(START + np.asarray(days) * DAY, rows_per_day)
    rows = np.arange(len(times))
    frame = pd.DataFrame({"user": rows % 97 + 1, "item": rows % 31 + 1})
    return frame.assign(time=times + rows % rows_per_day * (DAY // rows_per_day))


@pytest.mark.parametrize(
    "content",
    [
        "day,shopper,thing,won\n01/02/2024,bob,007,1\n",
        "Won;Thing;Shopper;Day\n1;007;bob;01/02/2024\n",
        "01/02/2024,bob,007,1\n",
        "user,item,click,time\nbob,007,1,2024-02-01\n",
    ],
)
def test_one_row_is_read_with_the_runs_columns_and_date_order(content, read_later, states):
    dataset = read_later(content)
    assert states(dataset) == ({"bob 007"}, set())
    assert dataset.table.timestamps.tolist() == [START + 31 * DAY]


@pytest.mark.parametrize("kind", ["events", "histories", "pairs"])
@pytest.mark.parametrize("content", ["", "\n", "day,shopper,thing,won\n", "user,item\n"])
def test_a_file_without_rows_has_no_events(content, kind, read_later):
    assert len(read_later(content, kind).table) == 0


@pytest.mark.parametrize(
    ("content", "column", "flag"),
    [
        ("day,shopper,thing\n01/02/2024,bob,007\n", "won", "label_column"),
        ("shopper,thing,won\nbob,007,1\n", "day", "time_column"),
        ("shopper,thing,won,born\nbob,007,1,1990-05-01\n", "day", "time_column"),
    ],
)
def test_only_events_need_every_column(content, column, flag, read_later):
    with pytest.raises(InputError, match=f"'{column}' is not among.*--{flag}=none"):
        read_later(content)
    assert len(read_later(content, **{flag: "none"}).table) == 1
    assert len(read_later(content, "histories").table) == 1


def test_pairs_ignore_other_columns(read_later, states):
    dataset = read_later("shopper,thing,won,day,qty\nbob,007,maybe,soon,-1\n", "pairs")
    assert states(dataset) == ({"bob 007"}, set())


def test_a_column_that_the_run_did_not_use_gets_no_role(read_later):
    log, flags = "user_id,cookie,item\n1,a,7\n2,b,8\n", {"user_column": "cookie"}
    with pytest.raises(InputError, match="no user column"):
        read_later("user_id,item\n1,7\n", log=log, flags=flags)


@pytest.mark.parametrize(
    ("log", "flags"),
    [
        ("item,user\n1,2\n2,1\n", {}),
        ("item,user,colour\n1,2,red\n2,1,blue\n", {}),
        ("1,2\n2,1\n", {"item_column": 1, "user_column": 2}),
    ],
)
def test_a_file_without_a_header_has_the_runs_column_order(log, flags, read_later, states):
    assert states(read_later("1,3\n", log=log, flags=flags))[0] == {"3 1"}


def test_a_single_row_of_names_is_not_taken_for_a_header(read_later, states):
    assert states(read_later("cy,pen\n", log="ann,pen\nann,ink\n"))[0] == {"cy pen"}
    with pytest.raises(InputError, match="--header=no"):
        read_later("cy,pen\n", log="user,item\nann,pen\n")


def test_short_lists_follow_a_log_of_lists(read_later, states):
    dataset = read_later("0 8 1\n", log="0 5 6 7\n1 5\n2 6 7\n")
    assert states(dataset)[0] == {"0 8", "0 1"}


@pytest.mark.parametrize("items", [["7"], ["007", "7"], ["012", "99"], ["0007"]])
def test_lost_zeros_are_refused(items, read_later):
    with pytest.raises(InputError, match="leading zeros"):
        read_later("user,item\n" + "".join(f"ann,{item}\n" for item in items), "histories")


def test_a_run_with_7_and_007_accepts_both(read_later):
    log = "user,item\na,7\na,007\na,008\n"
    assert list(read_later("user,item\na,8\n", log=log).item_ids) == ["8"]


def test_swapped_columns_are_refused(read_later):
    with pytest.raises(InputError, match="run's items in its user column"):
        read_later("user,item\n007,ann\n", "pairs")
    log = make_daily_log(range(10))
    swapped = make_daily_log([10], 97).rename(columns={"user": "item", "item": "user"})
    with pytest.raises(InputError, match="run's items in its user column"):
        read_later(swapped, log=log)
    new_item = pd.DataFrame({"user": [5], "item": [32], "time": [START + 10 * DAY]})
    assert len(read_later(new_item, log=log).table) == 1


def test_other_codes_in_another_item_column_are_refused(read_later):
    log = "user,product_id\na,7\n"
    day = "user,sku\n" + "".join(f"a,s{index}\n" for index in range(20))
    with pytest.raises(InputError, match="lacks the run's item column 'product_id'"):
        read_later(day, log=log)
    assert read_later(day, log=log, item_column="sku").shape == (1, 20)


def test_day_numbers_do_not_follow_dates(read_later):
    with pytest.raises(InputError, match="numbers that are no dates"):
        read_later("day,shopper,thing,won\n45323,bob,007,1\n")


@pytest.mark.parametrize("offset_days", [40, 365, 10_000])
def test_a_few_late_rows_are_dropped_and_counted(offset_days, read_later):
    log, day = make_daily_log(range(60)), make_daily_log([60])
    late = pd.DataFrame({"user": [500] * 4, "item": 1, "time": START + (60 + offset_days) * DAY})
    for dataset in (load(pd.concat([late, log, day])), read_later(pd.concat([late, day]), log=log)):
        assert dataset.table.timestamps.max() < START + 61 * DAY
        assert list(dataset.summary()["dropped"].values()) == [4]
        assert "500" not in dataset.user_ids


def test_a_pause_in_trade_and_a_late_update_pass(read_later):
    log = make_daily_log(range(60))
    assert len(load(make_daily_log([*range(60), 150])).table) == 61 * 50
    for days in ([60, 80], [150], [500]):
        assert len(read_later(make_daily_log(days), log=log).table) == 50 * len(days)


@pytest.mark.parametrize(("day", "row_count"), [(425, 2), (40_000, 5000)])
def test_a_whole_file_far_after_the_run_is_refused(day, row_count, read_later):
    with pytest.raises(InputError, match="the run's events end on 2024-02-29"):
        read_later(make_daily_log([day], row_count), log=make_daily_log(range(60)))


def test_event_types_keep_the_runs_numbering(read_later):
    run = {
        "log": "user,item,event\na,1,buy\na,2,view\na,3,cart\n",
        "flags": {"click_events": "buy"},
    }
    dataset = read_later("user,item,event\nb,1,View\nb,2,shown\n", **run)
    assert dataset.event_names == ("cart", "view")
    assert dataset.table.event_types.tolist() == [3, 1]
    with pytest.raises(InputError, match=r"no event type 'wish'.*buy, impression, cart, view"):
        read_later("user,item,event\nb,1,wish\n", **run)
    dataset = read_later("user,item,event\nb,1,wish\n", impression_events="wish", **run)
    assert dataset.table.event_types.tolist() == [1]


def test_a_table_can_follow_a_matrix_and_a_matrix_a_table(read_later, states):
    matrix = sparse.csr_array([[1, -1], [0, 1]])
    assert states(read_later("user,item,click\n1,0,0\n", log=matrix)) == (set(), {"1 0"})
    assert states(read_later(matrix, log="user,item,click\n0,0,1\n"))[1] == {"0 1"}


def test_a_schema_is_derived_for_a_run_without_one(write):
    schema = LogSchema.from_run(ReadSettings(), ["ann"], ["007"], np.array([START]), True)
    day = "when,user,item{}\n2024-01-02,ann,007{}\n2024-01-02,ann,008{}\n"
    dataset = load_with_schema(write(day.format(",click", ",1", ",0")), schema, "events")
    assert dataset.table.timestamps.tolist() == [START + DAY] * 2
    with pytest.raises(InputError, match="the run's label column"):
        load_with_schema(write(day.format("", "", "")), schema, "events")


def test_a_newer_format_is_refused():
    with pytest.raises(InputError, match="Upgrade"):
        LogSchema.from_json(LogSchema().to_json() | {"format": 99})
