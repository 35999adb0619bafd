"""`update` and `evaluate --data` on a simulated shop with dates."""

import json

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.signals.trainable.warm_start import WarmStartState

HEADER = "item,user,time,event,units,order\n"


def count_added_events(model, events, **options):
    return model.update(events, **options).metrics["update"]["added"]["events"]


def test_evaluate_scores_only_the_new_events(
    run_directory, compute_recall, interactions, past, future, ns4ar, tmp_path
):
    expected = compute_recall(ns.Recommender.load(run_directory), past, future)
    arguments = ["evaluate", f"--run={run_directory}", f"--data={tmp_path / 'later.csv'}"]
    for events in (future, interactions):
        events.to_csv(tmp_path / "later.csv", index=False)
        assert json.loads(ns4ar(*arguments, "--json"))["test"]["recall@3"] == pytest.approx(
            expected
        )
    output = ns4ar(*arguments)
    assert f"{expected:.4f}" in output and "and are not scored" in output
    with pytest.raises(ns.InputError, match="no click that is new"):
        ns.Recommender.load(run_directory).evaluate(data=past)


def test_update_adds_ids_and_reports_on_the_previous_model(
    make_recommender, run_directory, compute_recall, past, future, tmp_path, ns4ar
):
    future.to_csv(tmp_path / "new.csv", index=False)
    previous = ns.Recommender.load(run_directory)
    previous.save(run := tmp_path / "run")
    arguments = ["update", f"--run={run}", f"--data={tmp_path / 'new.csv'}", f"--out={run}"]
    assert f"{compute_recall(previous, past, future):.4f}" in ns4ar(*arguments)
    model = ns.Recommender.load(run)
    users, items = (set(future[column]) - set(past[column]) for column in ("user", "item"))
    expected = {"events": len(future), "users": len(users), "items": len(items)}
    assert model.metrics["update"]["added"] == expected and users and items
    lists = model.recommend(k=1000)
    assert users <= set(lists["user"]) and items <= set(lists["item"])
    assert lists.merge(future, on=["user", "item"]).empty

    assert "Added 0 events" in ns4ar(*arguments)
    assert ns.Recommender.load(run).recommend(k=1000).equals(lists)
    with pytest.raises(ns.InputError, match="replaced after it was loaded"):
        model.update(future, run)
    with pytest.raises(ns.InputError, match="updated since"):
        make_recommender().fit(past, run, resume=True)
    with pytest.raises(ns.InputError, match="--overwrite"):
        model.update(future, run_directory)


def test_update_learns_the_events_that_an_unserved_model_withheld(
    unserved_model, interactions, future, tmp_path
):
    unserved_model.save(tmp_path)
    event = pd.DataFrame({"user": ["new"], "item": ["i1"], "time": [pd.Timestamp("2024-05-01")]})
    model = ns.Recommender.load(tmp_path).update(event)
    assert model.serving_model.queries.history.click_count == len(interactions) + 1
    model = ns.Recommender.load(tmp_path)
    assert model.evaluate(data=future)["test"] == pytest.approx(unserved_model.metrics["test"])
    assert model.update(future).serving_model.queries.history.click_count == len(interactions)


def test_update_takes_a_day_of_impressions(run_directory, split_date):
    shown = pd.DataFrame({"user": ["u1"], "item": "new", "click": 0, "time": split_date})
    model = ns.Recommender.load(run_directory).update(shown)
    assert model.metrics["update"]["added"] == {"events": 1, "users": 0, "items": 1}


def test_empty_day_succeeds(run_directory, ns4ar, tmp_path):
    (tmp_path / "day.csv").write_text("user,item,time\n")
    arguments = [f"--run={run_directory}", f"--data={tmp_path / 'day.csv'}"]
    assert "Added 0 events" in ns4ar("update", *arguments, f"--out={tmp_path / 'run'}")
    assert "nothing to score" in ns4ar("evaluate", *arguments)


def test_clicks_below_min_count_add_up_over_updates(make_recommender, past, tmp_path):
    def make_clicks(*items):
        return pd.DataFrame({"user": "rare", "item": items, "time": past["time"].max()})

    events = pd.concat([past, make_clicks("i20")])
    make_recommender(min_count=3, blend=False).fit(events, tmp_path)
    model = ns.Recommender.load(tmp_path)
    with pytest.raises(ns.InputError, match="no click that is new"):
        model.evaluate(data=events)
    for repeated in (events, make_clicks("i21"), make_clicks("i21")):
        assert count_added_events(ns.Recommender.load(tmp_path), repeated, out=tmp_path) == 0
    model = ns.Recommender.load(tmp_path).update(make_clicks("i22"))
    assert model.metrics["update"]["added"] == {"events": 3, "users": 1, "items": 0}
    assert model.recommend("rare", allow=["i20", "i21", "i22", "i23"])["item"].tolist() == ["i23"]


def test_warm_start_keeps_the_stored_weights():
    table, other = np.float32(np.random.default_rng(0).random((50, 4))), np.eye(2)
    state = WarmStartState([5 * table, other], 10, [table.std(), 1])
    resized, unchanged = state.resize_embeddings([60])
    assert resized.shape == (60, 4) and unchanged is other
    np.testing.assert_allclose(resized[:50], 0.8 * table, 1e-5)


def test_item_without_clicks_is_ranked_by_its_attributes(make_recommender, past, future, tmp_path):
    def rank_items(model, *items):
        return model.recommend(history=["i16", "i17", "i18"], allow=items)["item"].tolist()

    shelves = {f"i{n}": f"s{n // 8}" for n in range(80)} | {"near": "s2", "far": "s6"}
    table = pd.DataFrame(shelves.items(), columns=["item", "shelf"])
    model = make_recommender(item_table=table).fit(past, tmp_path)
    assert rank_items(model, "far", "near") == ["near", "far"]
    new_rows = pd.DataFrame({"item": ["a", "b", "c"], "shelf": ["s7", "s2", "s99"]})
    updated = ns.Recommender.load(tmp_path).update(future, item_table=new_rows)
    assert rank_items(updated, "a", "b") == ["b", "a"]
    with pytest.raises(ns.InputError, match="no two items of the table would share a value"):
        model.update(future, item_table=table.assign(shelf=table["item"]))
    with pytest.raises(ns.InputError, match="has none of the log's"):
        ns.Recommender(item_table=table[-2:]).fit(past)


@pytest.fixture(scope="module")
def run(make_recommender, past, tmp_path_factory):
    """On a log with the item first, padded ids, day-first dates, types, weights and baskets."""
    directory = tmp_path_factory.mktemp("schema")
    events = past.assign(
        item=past["item"].str[1:].str.zfill(4),
        time=past["time"].dt.strftime("%d/%m/%Y 10:20:30"),
        event=np.resize(["buy", "buy", "cart"], len(past)),
        units=1,
        order=np.arange(len(past)),
    )
    events.to_csv(directory / "log.csv", index=False, columns=HEADER.strip().split(","))
    table = pd.DataFrame({"item": events["item"].unique(), "brand": "any"})
    columns = {"weight_column": "units", "basket_column": "order", "click_events": "buy"}
    model = make_recommender(blend=False, item_table=table, **columns)
    model.fit(directory / "log.csv", directory / "run")
    return directory / "run"


def test_day_without_a_header_keeps_types_weights_and_baskets(run, tmp_path):
    rows = ["0001,new,01/04/2024 09:00,buy,3,0", "0002,new,01/04/2024 09:05,cart,2,0"]
    (tmp_path / "day.csv").write_text("\n".join(rows))
    ns.Recommender.load(run).update(tmp_path / "day.csv", tmp_path / "run")
    model = ns.Recommender.load(tmp_path / "run").serving_model
    history = model.queries.history
    is_added = history.table.users == model.users.get_indices(["new"])
    added = history.table.select_rows(is_added)
    assert model.items.ids[added.items].tolist() == ["0001", "0002"]
    assert added.timestamps[0] == pd.Timestamp("2024-04-01 09:00").timestamp()
    assert added.event_types.tolist() == [0, history.event_types["cart"]]
    assert added.weights.tolist() == [3, 2]
    assert added.baskets[0] == added.baskets[1] not in history.table.baskets[~is_added]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "1,u1,25/03/2024,buy,1,a", "leading zeros"),
        (HEADER + "0001,u1,25/03/2052,buy,1,a", "Correct their times"),
        (HEADER + "0001,u1,3,buy,1,a", "those of the run are dates"),
        (HEADER + "0001,u1,25/03/2024,wish,1,a", "no event type 'wish'"),
        ("item,user,time,units,order\n0001,u1,25/03/2024,1,a", "label column 'event'"),
        ("item,user,event,units,order\n0001,u1,buy,1,a", "time column 'time'"),
    ],
)
def test_file_that_does_not_fit_is_refused(run, ns4ar, tmp_path, text, message):
    (tmp_path / "day.csv").write_text(text)
    arguments = [f"--run={run}", f"--data={tmp_path / 'day.csv'}"]
    assert message in ns4ar("update", *arguments, f"--out={tmp_path / 'run'}", status=2)
    assert message in ns4ar("evaluate", *arguments, status=2)
    assert not (tmp_path / "run").exists()


def test_item_table_without_leading_zeros_is_refused(run):
    table = pd.DataFrame({"item": [1], "brand": "other"})
    with pytest.raises(ns.InputError, match="leading zeros"):
        ns.Recommender.load(run).update(run.parent / "log.csv", item_table=table)


@pytest.mark.parametrize("time", [" 10:20:30", " 10:20", ""])
def test_repeated_log_adds_nothing_at_any_resolution(run, tmp_path, time):
    text = (run.parent / "log.csv").read_text().replace(" 10:20:30", time)
    (tmp_path / "log.csv").write_text(text)
    assert count_added_events(ns.Recommender.load(run), tmp_path / "log.csv") == 0


def test_histories_are_read_by_the_schema(run, tmp_path):
    (tmp_path / "history.csv").write_text("0005,new,01/04/2024,buy,1,a\n")
    lists = ns.Recommender.load(run).recommend(histories=tmp_path / "history.csv", k=1000)
    assert set(lists["user"]) == {"new"} and "0005" not in set(lists["item"])
