"""Every file of a directory or a glob is read or named."""

import pandas as pd
import pytest

from ns4ar_tf.data import load, split
from ns4ar_tf.errors import InputError


def test_daily_files_are_one_log(write, tmp_path, states):
    files = [
        write("user,item,date\n1,7,01/02/2024\n", "day-1.csv"),
        write("Item,User,Date\n8,1.0,13/02/2024\n9,,13/02/2024\n", "day-2.csv"),
        write("", "day-3.csv"),
    ]
    for source in (tmp_path, str(tmp_path / "day-*.csv")):
        dataset = load(source)
        assert states(dataset)[0] == {"1 7", "1 8"}
        assert dataset.table.timestamps.tolist() == [1706745600, 1706745600 + 12 * 86400]
        assert dataset.files == tuple(path.resolve() for path in files)


def test_partitions_give_columns_and_schemas_may_differ(write, tmp_path, states):
    early = pd.DataFrame({"user": [1], "item": [7]})
    late = pd.DataFrame({"user": ["1", "2"], "item": [8, 8], "click": [False, True]})
    write(early.to_parquet(), "events/date=2024-01-31/a1f.parquet")
    write(late.to_parquet(), "events/date=2024-02-01/000000_0")
    write("", "events/_SUCCESS")
    write("Notes", "events/date=2024-02-01/notes.md")
    assert load(str(tmp_path / "events/*")).summary()["shown"] == 1
    dataset = load(tmp_path / "events")
    assert states(dataset) == ({"1 7", "2 8"}, {"1 8"})
    assert dataset.table.timestamps.tolist() == [1706659200, 1706745600, 1706745600]
    assert "a1f.parquet lacks 'click'" in dataset.describe()
    assert "notes.md" in dataset.describe()


@pytest.mark.parametrize("settings", [{}, {"label_column": "click"}])
def test_a_renamed_label_is_not_lost(settings, write, tmp_path):
    write("user,item,click\n1,7,1\n", "day1.csv")
    write("user,item,event\n1,8,impression\n", "day2.csv")
    with pytest.raises(InputError, match=r"day2\.csv has 'event' where .* has 'click'"):
        load(tmp_path, **settings)


def test_other_files_are_named_and_a_run_is_ignored(write, tmp_path, caplog):
    log = write("user,item\n1,7\n")
    for name in ("items.tsv", "more.xlsx", "old/log.csv"):
        write("item\ttitle\n7\tPen\n", name)
    for name in ("config.json", "metrics.json", "model.npz", "tensorboard/events.1", ".lock"):
        write("{}", name)
    dataset = load(tmp_path, warn=False)
    assert dataset.files == (log.resolve(),)
    assert dataset.reports[0].notes == ["skipped, as no part of the log: items.tsv, more.xlsx, old"]
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("impressions.csv", "user,item\n1,8\n"),
        ("returns.csv", "user,item\n1,8\n"),
        ("tags.csv", "user,item,tag\n1,8,fun\n"),
    ],
)
def test_files_that_mean_different_things_are_not_pooled(name, content, write, tmp_path):
    write("user,item\n1,7\n", "clicks.csv")
    write(content, name)
    with pytest.raises(InputError, match=f"clicks.csv, {name}"):
        load(tmp_path)


def test_recommendations_beside_their_log_are_not_clicks(write, tmp_path, states):
    write("user,item\n1,7\n")
    write("user,rank,item,score\n1,1,8,0.5\n", "lists.csv")
    dataset = load(tmp_path)
    assert states(dataset)[0] == {"1 7"}
    assert "no part of the log: lists.csv" in dataset.describe()


def test_every_file_of_a_split_is_read_or_named(write, tmp_path, pairs):
    for item, part in enumerate(["train", "validate", "test", "holdout"]):
        write(f"user,item\n1,{item}\n", f"films_{part}.txt")
    dataset = load(tmp_path)
    result = split(dataset)
    assert pairs(result, result.valid) == {"1 1"}
    assert "films_holdout.txt" in dataset.describe()


@pytest.mark.parametrize("pattern", ["", "*.csv", "*.tsv"])
def test_no_log_is_refused(pattern, write, tmp_path):
    write("item,title\n7,Pen\n", "items.csv")
    with pytest.raises(InputError, match=r"holds no log|no file or directory"):
        load(str(tmp_path / pattern))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("user,item\n007,1\n", "user,item\n7,2\n", "leading zeros were lost"),
        ("user,item\n1,7\n", "user,item\n2,007\n", "leading zeros were lost"),
        ("user,item,date\n1,7,2024-01-31\n", "user,item,date\n1,8,45323\n", "has dates where"),
        ("1 7 8 9\n2 7\n3 4 5\n", "1 3\n", "--layout=lists"),
    ],
)
def test_days_written_in_different_ways_are_refused(first, second, message, write, tmp_path):
    write(first, "day1.txt")
    write(second, "day2.txt")
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_ids_with_and_without_zeros_may_both_exist(write, tmp_path):
    write("user,item\n007,1\n7,1\n", "day1.csv")
    write("user,item\n7,2\n", "day2.csv")
    write("junk", "~$day2.csv")
    write('{"files": 2}', "manifest.json")
    assert list(load(tmp_path).user_ids) == ["7", "007"]


def test_without_headers_only_a_glob_joins_different_names(write, tmp_path, states):
    write("1 7\n", "web.txt")
    write("2 8\n", "shop.txt")
    with pytest.raises(InputError, match="not one log"):
        load(tmp_path)
    assert states(load(str(tmp_path / "*.txt")))[0] == {"1 7", "2 8"}
