"""Event types, weights and baskets."""

import pytest

from ns4ar_tf.data import load
from ns4ar_tf.errors import InputError

EVENTS = "user,item,event\na,1,Buy\na,2,view\na,3,Remove from cart\na,4,shown\na,5,VIEW\n"


@pytest.mark.parametrize(
    ("impression_events", "names", "event_types"),
    [
        (None, ("removefromcart", "view"), [0, 3, 2, 1, 3]),
        ("view", ("removefromcart",), [0, 1, 2, 1, 1]),
        ("all", (), [0, 1, 1, 1, 1]),
    ],
)
def test_other_labels_are_event_types(impression_events, names, event_types, write):
    dataset = load(write(EVENTS), click_events="buy", impression_events=impression_events)
    assert dataset.event_names == dataset.schema.event_names == names
    assert dataset.table.event_types.tolist() == event_types


def test_an_absent_click_event_is_named_with_the_labels(write, caplog):
    message = "no row has the label 'order' of --click_events (labels: buy, removefromcart, shown"
    with pytest.raises(InputError) as error:
        load(write(EVENTS), click_events="order")
    assert message in str(error.value)
    load(write(EVENTS), click_events="buy,order")
    assert message in caplog.text


def test_event_types_are_limited(write):
    rows = "".join(f"a,{index},type{index}\n" for index in range(18))
    with pytest.raises(InputError, match="17 other event types; the limit is 16"):
        load(write("user,item,event\n" + rows), click_events="type0")


@pytest.mark.parametrize("name", ["rating", "count", "quantity", "spend"])
def test_a_weight_is_never_a_label(name, write):
    dataset = load(write(f"user,item,{name}\na,1,2.5\na,2,0\na,3,-1\n"), weight_column=name)
    assert dataset.table.weights.tolist() == [2.5, 0]
    assert dataset.table.is_click.all()
    assert dataset.summary()["dropped"] == {"a row with a negative weight": 1}


@pytest.mark.parametrize("cell", ["two", "", "inf", "1e60", '"1,234"'])
def test_an_invalid_weight_is_located(cell, write):
    with pytest.raises(InputError, match=r"log.csv, line 3, column 'qty'"):
        load(write(f"user,item,qty\na,1,2\na,2,{cell}\n"), weight_column="qty")


def test_only_a_click_needs_a_weight(write):
    path = write("user,item,event,qty\na,1,buy,3\na,2,view,\n")
    assert load(path, click_events="buy", weight_column="qty").table.weights.tolist() == [3, 1]


def test_zero_ratings_are_reported(write, caplog):
    load(write("user,item,spend\na,1,4\na,2,0\n"), rating_column="spend")
    assert "1 rows are impressions because 'spend' is 0 or less" in caplog.text


def test_a_basket_belongs_to_one_user_and_may_span_files(write, tmp_path):
    write("user,item,order\na,1,x\nb,1,x\na,2,\n", "part1.csv")
    write("user,item,order\na,3,y\na,4,x\n", "part2.csv")
    assert load(tmp_path, basket_column="order").table.baskets.tolist() == [0, 1, -1, 2, 0]
    assert load(tmp_path).table.baskets is None


def test_the_basket_column_may_also_be_the_time(write):
    table = load(write("user,item,time\na,1,5\na,2,5\na,3,6\n"), basket_column="time").table
    assert (table.baskets.tolist(), table.timestamps.tolist()) == ([0, 0, 1], [5, 5, 6])


def test_an_orders_first_line_labels_its_other_lines(write, states):
    path = write("order,user,item,state\n1,a,7,paid\n1,a,8,\n2,a,9,void\n2,a,6,\n")
    flags = {"label_column": "state", "click_events": "paid"}
    with pytest.raises(InputError, match=r"line 3.*--basket_column"):
        load(path, **flags)
    assert states(load(path, basket_column="order", **flags))[0] == {"a 7", "a 8"}
