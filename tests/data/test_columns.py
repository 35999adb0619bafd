"""Columns, labels, ratings and times mean what the user meant, or the flag to say so is named."""

import pytest

from ns4ar_tf.data import load
from ns4ar_tf.data.readers.times import parse_time
from ns4ar_tf.errors import InputError

EVENTS = "user,item,event\na,1,View\na,2,purchase\n"


def test_three_states(write, states):
    dataset = load(write("user,item,label\na,1,1\na,2,0\na,3,0\na,3,1\na,3,0\nb,1,0\n"))
    assert states(dataset) == ({"a 1", "a 3"}, {"a 2", "b 1"})


@pytest.mark.parametrize(
    ("content", "flag", "setting", "clicks"),
    [
        ("1 7 5\n2 8 3\n", "--layout", {"layout": "lists"}, {"1 7", "1 5", "2 8", "2 3"}),
        ("1 7 5\n2 8 3\n", "--rating_column=3", {"rating_column": 3, "min_rating": "4"}, {"1 7"}),
        ("1 7 5\n2 8 3\n", "--time_column=3", {"time_column": "3"}, {"1 7", "2 8"}),
        ("1\t7 8\n2\t8 9\n", "--layout", {"layout": "lists"}, {"1 7", "1 8", "2 8", "2 9"}),
        ("who,what\n1,7\n2,8\n", "--user_column", {"user_column": "Who", "item_column": 2}, None),
        ("ann,pen\nbob,ink\n", "--header", {"header": False}, {"ann pen", "bob ink"}),
        ("user,movie,book\n1,7,0\n2,8,0\n", "--item_column", {"item_column": "movie"}, None),
        ("user,item,won\n1,7,1\n2,8,0\n", "--label_column", {"label_column": "won"}, {"1 7"}),
        ("user,item,won\n1,7,1\n2,8,0\n", "--label_column=none", {"label_column": "none"}, None),
        ("user,item,weight\n1,7,0\n2,8,2\n", "'weight'", {"rating_column": "none"}, None),
        ("user,item,score\n1,7,3\n2,8,-1\n", "'score'", {"rating_column": "score"}, {"1 7"}),
        ("user,item,score,won\n1,7,.2,1\n2,8,.9,0\n", "'won'", {"label_column": "won"}, {"1 7"}),
        ("user,item,stars,x\n1,7,4,click\n2,8,5,skip\n", "'x'", {"label_column": "x"}, {"1 7"}),
        ("user,item,x\n1,7,buy\n2,8,remove_from_cart\n", "'x'", {"label_column": "none"}, None),
        ("user,item,type\n1,7,kauf\n2,8,storno\n", "'type'", {"label_column": "none"}, None),
        ("user,item,click,returned\n1,7,1,0\n2,8,1,1\n", "'returned'", {"label_column": 3}, None),
        (
            "user,item,a,b\n1,7,2024-01-02,2024-01-03\n2,8,2024-01-04,2024-01-09\n",
            "'a' or 'b'",
            {"time_column": "a"},
            None,
        ),
        ("1,1700000000,7\n2,1700000009,8\n", "--time_column=2", {"time_column": 2}, None),
        ("user,item\n1,7\nNULL,7\nNULL,9\n2,8\n", "--missing_ids", {"missing_ids": "NULL"}, None),
        ("session,user,item\n1,NA,7\n2,NA,8\n", "--user_column=session", {"user_column": 1}, None),
        (EVENTS, "--click_events", {"click_events": "purchase"}, {"a 2"}),
        (EVENTS, "--click_events", {"click_events": ["view", "purchase"]}, {"a 1", "a 2"}),
        (
            "user,item,date\n1,7,01/02/2024\n2,8,03/02/2024\n",
            "--date_order",
            {"date_order": "day_first"},
            None,
        ),
    ],
)
def test_an_ambiguity_names_the_flag_that_resolves_it(
    content, flag, setting, clicks, write, states
):
    path = write(content)
    with pytest.raises(InputError, match=flag):
        load(path)
    assert states(load(path, **setting))[0] == (clicks or {"1 7", "2 8"})


def test_ratings(write, states):
    path = write("userId;movieId;rating\n1;1;4,5\n1;2;3,5\n1;3;0\n")
    assert states(load(path, min_rating=4.5)) == ({"1 1"}, {"1 2", "1 3"})
    assert states(load(path)) == ({"1 1", "1 2"}, {"1 3"})
    assert "--min_rating" in load(path).describe()


def test_a_high_rating_does_not_override_a_label(write, states):
    dataset = load(write("user,item,click,rating\n1,1,1,5\n1,2,0,5\n1,3,1,2\n"), min_rating=4)
    assert states(dataset)[0] == {"1 1"}


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("1706659200", "1706745600"),
        ("1706659200000", "1706745600000"),
        ("2024-01-31", "2024-02-01 00:00"),
        ("2024-01-31T05:30:00+05:30", "2024-02-01T00:00:00Z"),
        ("1706659200000000", "1706745600"),
        ("20240131", "20240201"),
        ("20240131000000", "20240201000000"),
        ("Wed Jan 31 2024 05:30:00 GMT+0530 (India Standard Time)", "31 Jan 2024 21:00 UTC-3"),
        ("2024-01-31 00:00:00 +0000 UTC", "2024-02-01 01:00:00 +0100 CET m=+0.5"),
        ("31/01/2024", "01/02/2024"),
        ("1/31/24 12:00 AM", "2/1/24 12:00 AM"),
        ("31.01.2024", "01.02.2024"),
        ("31 Jan 2024", "February 1 2024"),
    ],
)
def test_times(earlier, later, write):
    dataset = load(write(f"user,item,time\n1,1,{earlier}\n1,2,{later}\n"))
    days = 54 * 365 + 13 + 30  # from 1970, with its leap days, to 31 January 2024
    assert dataset.table.timestamps.tolist() == [days * 86400, (days + 1) * 86400]


@pytest.mark.parametrize("time", ["12:30", "now", "", "2024-02-30", "2024-13-01", "1706659200"])
def test_a_bad_time_is_located(time, write):
    with pytest.raises(InputError, match=r"line 4, column 'time'.*--time_column"):
        load(write(f"user,item,time\n1,1,2024-01-01\n1,2,2024-01-02\n1,3,{time}\n"))


def test_the_finest_time_column_is_used(write):
    path = write("user_id,video_id,date,time_ms,is_click,is_like\n1,2,20220408,1649400000000,1,0\n")
    (reading,) = load(path).summary()["read"]
    assert list(reading["columns"].values()) == ["user_id", "video_id", "is_click", "time_ms"]
    assert reading["unused_columns"] == ["date", "is_like"]


def test_impressions_in_a_second_file(write, states):
    shown = write("item\tuser\n1\ta\n2\ta\n", "shown.tsv")
    dataset = load(write("user,item,stars\na,1,5\n"), impressions=shown, min_rating=4)
    assert states(dataset) == ({"a 1"}, {"a 2"})


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"user_colum": "a"}, "Did you mean 'user_column'"),
        ({"time_column": "when"}, "--time_column=when is not in"),
        ({"user_column": 1, "item_column": "user"}, "another role"),
        ({"min_rating": 4}, "--rating_column"),
        ({"encoding": "klingon"}, "not a text encoding"),
        ({"impressions": "absent.csv"}, "does not exist"),
    ],
)
def test_settings_that_do_not_fit(setting, message, write):
    with pytest.raises(InputError, match=message):
        load(write("user,item\n1,2\n"), **setting)


def test_a_short_year_is_not_taken_for_a_day(write):
    with pytest.raises(InputError, match="--date_order"):
        load(write("user,item,date\n1,1,24-01-31\n"))


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("user,item,time,day\n1,1,75,2024-01-31\n1,2,9,2024-02-01\n", "day"),
        ("user,item,seen\n1,1,1706659200\n1,2,1706745600\n", "seen"),
        ("user,item,seen,born\n1,1,20240131,1990-05-01\n1,2,20240201,1990-05-01\n", "seen"),
        ("1 1 1706659200\n1 2 1706745600\n", "3"),
        ("1,2024-01-31,1\n1,2024-02-01,2\n", "2"),
    ],
)
def test_the_cells_say_which_column_is_the_time(content, column, write, states):
    dataset = load(write(content))
    assert dataset.reports[0].columns["time"] == column
    assert dataset.table.timestamps.tolist() == [1706659200, 1706745600]
    assert states(dataset)[0] == {"1 1", "1 2"}


def test_a_rating_flag_does_not_hide_the_time(write):
    path = write("1::7::4::1706659200\n")
    with pytest.raises(InputError, match="--rating_column=3") as error:
        load(path)
    assert "--time_column" not in str(error.value) and "--layout" not in str(error.value)
    assert load(path, rating_column=3).table.timestamps.tolist() == [1706659200]


def test_large_positions_keep_their_order(write):
    times = load(
        write("user,item,time\n1,1,5\n1,2,90000000000\n1,3,200000000000\n")
    ).table.timestamps
    assert times.tolist() == [5, 9e10, 2e11]


@pytest.mark.parametrize("text", ["2024-01-31", "31/01/2024", "20240131", "1706659200000"])
def test_a_typed_time_is_read_like_a_cell(text):
    assert parse_time(text) == 1706659200


def test_a_typed_time_that_is_no_clear_date():
    assert parse_time("17") == 17
    for text in ("01/02/2024", "soon", ""):
        with pytest.raises(InputError, match=r"not a time.*2024-01-31"):
            parse_time(text)


@pytest.mark.parametrize(
    "content",
    [
        "user,item,reaction\n1,7,like\n1,8,read\n2,7,read\n",
        "user,item,type\n1,7,film\n1,8,series\n2,7,film\n",
        "user,item,device\n1,7,phone\n1,8,tv\n2,7,tv\n",
        "user,item,rating,verified\n1,7,5,true\n1,8,4,false\n2,7,3,false\n",
    ],
)
def test_a_column_that_cannot_change_a_meaning_is_left_unused(content, write, states):
    assert states(load(write(content)))[0] == {"1 7", "1 8", "2 7"}


def test_one_rare_removal_is_noticed(write):
    with pytest.raises(InputError, match="'what'"):
        load(write("user,item,what\n1,1,buy\n1,2,removed\n" + "1,3,buy\n" * 20_000))


@pytest.mark.parametrize("returned", ["-1", "\u22121", "(1)", "1-", '"-1,200"'])
def test_returns_are_dropped_and_counted(returned, write, states):
    dataset = load(write(f"Stock Code,Qty,Customer No\n7,3,1\n8,{returned},1\n8,2,2\n"))
    assert states(dataset) == ({"1 7", "2 8"}, set())
    assert dataset.summary()["dropped"] == {"a row with a negative quantity": 1}


def test_a_column_of_undo_events_is_not_inverted(write, states):
    path = write("user,item,is_skipped\n1,7,0\n1,8,1\n")
    with pytest.raises(InputError, match="--click_events"):
        load(path, label_column="is_skipped")
    assert states(load(path, label_column="is_skipped", click_events="0")) == ({"1 7"}, {"1 8"})


@pytest.mark.parametrize(
    ("content", "flag"),
    [("bill,thing,customer\n1,7,5\n", "--header"), ("user,item\n1,7\n1,8\n1,9,0\n", "--layout")],
)
def test_a_flag_that_would_misread_is_not_offered(content, flag, write):
    with pytest.raises(InputError) as error:
        load(write(content))
    assert flag not in str(error.value)


def test_labels_in_scientific_notation(write, states):
    assert states(load(write("user,item,click\n1,7,1E+00\n1,8,0.0e0\n"))) == ({"1 7"}, {"1 8"})


def test_a_recurring_na_among_names_is_an_id(write):
    assert list(load(write("user,item\nNA,1\nNA,2\nann,1\n")).user_ids) == ["NA", "ann"]


def test_the_order_assumed_without_a_header_is_stated(write):
    path = write("1,7\n2,8\n")
    assert "column 1 is taken for the user" in load(path).describe()
    assert "taken for" not in load(path, user_column=2, item_column=1).describe()


@pytest.mark.parametrize(
    "setting",
    [{}, {"label_column": "none"}, {"time_column": 3}, {"layout": "lists"}, {"layout": "table"}],
)
def test_packed_cells_are_refused_under_any_flag(setting, write):
    rows = [f"{n}\tU{n}\t1/20/2020 9:00:0{n} AM\tA{n}-1 A9-0\n" for n in range(3)]
    with pytest.raises(InputError, match=r"packs several ids|holds dates"):
        load(write("".join(rows), "feed.tsv"), **setting)


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("type", ["impression"] * 3),
        ("what", ["remove"] * 3),
        ("returned", [1, 1, 1]),
        ("was_clicked", [0, 0, 0]),
        ("evt", ["item_impression", "item_click", "item_click"]),
        ("name", ["productAdded", "productRemoved", "productRemoved"]),
        ("vote", ["up", "down", "down"]),
        ("num_clicks", [0, 3, 2]),
        ("clicked_at", ["", "2024-01-31", "2024-02-01"]),
    ],
)
def test_other_events_are_not_taken_for_clicks(column, cells, write):
    path = write("user,item,{}\n1,7,{}\n1,8,{}\n2,7,{}\n".format(column, *cells))
    with pytest.raises(InputError, match=f"--label_column='{column}'"):
        load(path)


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("type", ["click"] * 3),
        ("type", ["film"] * 3),
        ("returned", [0, 0, 0]),
        ("promoted", [0, 0, 0]),
        ("title", ["The Return", "Up", "The Return"]),
    ],
)
def test_a_harmless_column_needs_no_flag(column, cells, write):
    path = write("user,item,{}\n1,7,{}\n1,8,{}\n2,7,{}\n".format(column, *cells))
    assert load(path).table.is_click.tolist() == [True] * 3


def test_a_log_of_impressions_loads_on_request(write, states):
    path = write("user,item,click\n1,7,0\n")
    dataset = load(path, require_clicks=False)
    assert states(dataset) == (set(), {"1 7"})
    assert "shown" in dataset.describe()


def test_every_quantity_can_mark_a_return(write, states):
    assert states(load(write("user,item,amount,qty\n1,7,5,-1\n1,8,3,2\n")))[0] == {"1 8"}


def test_when_an_item_was_created_does_not_outrank_the_event(write):
    rows = "1,7,2020-01-02,2024-01-02\n2,7,2020-01-02,2024-01-03\n2,8,2020-05-02,2024-01-05\n"
    with pytest.raises(InputError, match="'created_at' or 'seen'"):
        load(write("user,item,created_at,seen\n" + rows))


def test_digits_that_end_in_the_year_are_no_rising_number(write):
    with pytest.raises(InputError, match="'31012024' is not a time"):
        load(write("user,item,date\n1,7,31012024\n1,8,01022024\n"))


@pytest.mark.parametrize("cell", ["[7, 8]", "['a', 'b']"])
def test_a_list_in_a_cell_is_refused_without_the_offer_of_lists(cell, write):
    with pytest.raises(InputError, match="packs several ids") as error:
        load(write(f'user,item\n1,"{cell}"\n'))
    assert "--layout=lists" not in str(error.value)
