"""Histories, session events, the fallback and candidates."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.data.table import InteractionTable
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.queries import QueryBatch


@pytest.fixture(scope="module")
def model(make_random_recommender):
    return make_random_recommender()


def assert_same_lists(actual, expected):
    assert actual["item"].tolist() == expected["item"].tolist()
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-5)


def test_every_shape_of_a_batch_answers_as_its_histories_do_alone(model):
    histories = {"ann": ["i3", "i1", "i3", "i8"], "bob": ["i2"], "cy": ["i8", "i1"]}
    expected = pd.concat([model.recommend(history=items) for items in histories.values()])
    frame = pd.Series(histories).explode().rename_axis("user").reset_index(name="item")
    shuffled = frame.assign(time=np.arange(7) * 5 + 1).sample(frac=1, random_state=0)
    for value in (histories, frame, shuffled, frame.groupby("user")["item"].agg(list)):
        actual = model.recommend(histories=value).sort_values(["user", "rank"])
        assert_same_lists(actual, expected)
        assert actual["user"].unique().tolist() == list(histories)
    for keyword in ("history", "histories"):
        actual = model.recommend(**{keyword: list(histories.values())})
        assert_same_lists(actual, expected)
        assert actual["user"].unique().tolist() == [0, 1, 2]
    assert model.recommend(histories={}).empty and model.recommend(histories=[]).empty


def test_the_order_of_a_history_counts(model):
    forwards, backwards = (model.recommend(history=h) for h in (["i1", "i2"], ["i2", "i1"]))
    assert not np.allclose(forwards["score"], backwards["score"], atol=0.01)


def add_unlearned_click(model, user, item, time):
    """The model as if the click were in its log, and had not been learned."""
    serving_model = model.serving_model
    queries = serving_model.queries.add_session_events(
        InteractionTable.from_pairs([user], [item], [time])
    )
    return type(model)(replace(serving_model, queries=queries))


def test_session_events_extend_a_known_user(model):
    events = model.serving_model.queries.history.events
    click_times = events.times[events.users == 3]
    expected = add_unlearned_click(model, 3, 29, click_times.max() + 1).recommend("u3")
    assert expected["item"].tolist() != model.recommend("u3")["item"].tolist()
    assert_same_lists(model.recommend("u3", history=["i29"]), expected)
    assert_same_lists(model.recommend(histories={"u3": ["i29"]}), expected)
    mixed = model.recommend(["new", "u3", "u4"], histories={"u3": "i29", "new": "i1", "u5": "i2"})
    separate_lists = [model.recommend(history=["i1"]), expected, model.recommend("u4")]
    assert_same_lists(mixed, pd.concat(separate_lists))

    timestamped = pd.DataFrame({"user": ["u3"], "item": ["i29"], "time": [click_times.min() + 5]})
    earlier = add_unlearned_click(model, 3, 29, click_times.min() + 5)
    assert_same_lists(model.recommend(histories=timestamped), earlier.recommend("u3"))
    assert_same_lists(
        earlier.recommend(histories=timestamped), earlier.recommend("u3")
    )  # seen before


def test_a_logs_impressions_count_as_shown(model):
    interactions = pd.DataFrame({"user": "ann", "item": ["i1", "i2"], "click": [1, 0]})
    actual, plain = (
        table.set_index("item")["score"]
        for table in (
            model.recommend(histories=interactions, k=99),
            model.recommend(history="i1", k=99),
        )
    )
    assert (actual - plain).round(4).loc[lambda gap: gap != 0].to_dict() == {
        "i2": pytest.approx(-0.9)
    }
    assert set(model.recommend(histories=interactions, k=99, exclude_shown=True)["item"]) == set(
        plain.index
    ) - {"i2"}


def test_unknown_users_get_a_labelled_list_on_request(model):
    histories = {"ann": ["i1"], "bob": ["gone"]}
    actual = model.recommend(["u1", "nobody", "ann", "bob"], 2, histories=histories, fallback=True)
    assert actual["source"][::2].tolist() == ["user", "trending", "history", "trending"]
    assert_same_lists(actual[:2], model.recommend("u1", 2))
    assert "source" not in model.recommend("u1")
    with pytest.raises(ns.InputError, match=r"history of 'bob'.*--fallback"):
        model.recommend(histories=histories)

    interactions = model.serving_model.queries.history
    is_recent = (
        interactions.events.times == interactions.events.times.max()
    ) & interactions.events.is_first
    recent = np.bincount(interactions.events.items[is_recent], minlength=30)
    assert recent[model.serving_model.items.get_indices(actual["item"][2])] == recent.max()
    model_without_timestamps = replace(
        model.serving_model,
        queries=QueryBatch.from_interactions(
            Interactions.from_matrices(interactions.clicks, interactions.shown)
        ),
    )
    popular = type(model)(model_without_timestamps).recommend("nobody", 1, fallback=True)
    assert popular["source"].item() == "popular"
    assert popular["score"].item() == pytest.approx(np.log(interactions.popularity.max()))


@pytest.fixture(scope="module")
def view_model(model):
    """Scores 2 for an item that the user viewed, and 3 for one in their cart."""
    serving_model = model.serving_model
    history = replace(serving_model.queries.history, event_names=("view", "cart"))
    scorers = {name: ns.ItemToItem(event_name=name) for name in history.event_names}
    pipeline = RankingPipeline(WeightedSumScorer(scorers, {"view": 2.0, "cart": 3.0}))
    queries = replace(serving_model.queries, history=history)
    view_model = type(model)(replace(serving_model, pipeline=pipeline, queries=queries))
    view_model.schema = LogSchema(
        ReadSettings(click_events="click"), event_names=history.event_names
    )
    return view_model


def test_event_types_in_every_form_of_a_history(view_model):
    items, events = ["i4", "i5", "i6", "i7"], ["View", "cart", "click", "impression"]
    frame = pd.DataFrame({"user": "ann", "item": items, "event": events})
    for options in (
        {"history": items, "history_events": events},
        {"histories": [items], "history_events": [events]},
        {"histories": {"ann": items, "u1": []}, "history_events": {"ann": events}, "users": "ann"},
        {"histories": frame},
        {"histories": ns.load(frame[::-1], click_events="click")},  # numbers the types otherwise
    ):
        actual = view_model.recommend(k=99, exclude_shown=True, **options)
        assert actual[["item", "score"]][:2].to_numpy().tolist() == [["i5", 3], ["i4", 2]]
        assert len(actual) == 28 and not {"i6", "i7"} & set(actual["item"])


@pytest.mark.parametrize("users", [None, "u3"])
def test_an_undated_session_event_has_age_zero(make_reranked_recommender, users):
    recommender = make_reranked_recommender(repeats=True)
    model = recommender.serving_model
    recency = model.pipeline.retriever.signals["event_recency[view]"]
    recency = replace(recency, reference_time=recency.reference_time + 100 * recency.mean_life)
    recommender.serving_model = replace(model, pipeline=RankingPipeline.from_scorers(a=recency))
    actual = recommender.recommend(users, 2, history=["i4", "i5"], history_events=["view"] * 2)
    assert actual["item"].tolist() == ["i4", "i5"]
    np.testing.assert_allclose(actual["score"], np.log(1 + 1), rtol=1e-6)


def test_a_new_user_with_only_views_is_not_cold(view_model):
    histories, events = [["i4"], ["i4"]], [["view"], ["impression"]]
    actual = view_model.recommend(k=1, histories=histories, history_events=events, fallback=True)
    assert actual["source"].tolist() == ["history", "trending"] and actual["item"][0] == "i4"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": "i1", "history_events": "veiw"}, "no event type 'veiw'.* view, cart"),
        ({"history": ["i1", "i2"], "history_events": "view"}, "one event type for each item"),
        ({"histories": {"a": ["i1"]}, "history_events": {"b": ["view"]}}, "structure of histories"),
        ({"users": "u1", "history_events": "view"}, "needs a history"),
    ],
)
def test_bad_event_types(view_model, options, message):
    with pytest.raises(ns.InputError, match=message):
        view_model.recommend(**options)


def test_candidates_name_their_users(model):
    actual = model.recommend(candidates={"u2": ["i29", "gone"], "u1": []})
    assert actual[["user", "item"]].to_numpy().tolist() == [["u2", "i29"]]


def test_the_command_takes_logs(run, ns4ar, tmp_path):
    model = ns.Recommender.load(run)
    histories_file, blocked_file, out = (
        tmp_path / f"{name}.csv" for name in ("today", "blocked", "out")
    )
    histories_file.write_text("who,item,time\nann,i5,2\nann,i8,1\nu1,i9,9999\nbob,gone,1\n")
    first = model.recommend(history=["i8", "i5"], k=3)["item"].tolist()
    blocked_file.write_text(f"who,item,click\nann,{first[0]},0\n")
    arguments = [
        "recommend",
        f"--run={run}",
        f"--histories={histories_file}",
        "--user_column=who",
        "--k=2",
    ]
    output = ns4ar(*arguments, f"--block_pairs={blocked_file}", "--fallback")
    actual = pd.read_csv(io.StringIO(output)).groupby("user").agg(list)
    assert actual["item"]["ann"] == first[1:]
    assert actual["source"].str[0].to_dict() == {"ann": "history", "bob": "trending", "u1": "user"}
    for _ in ("written", "replaced"):
        ns4ar(*arguments, "--fallback", f"--out={out}")
    assert "--fallback" in ns4ar(*arguments, status=2)
    before = out.read_text()
    ns4ar("recommend", f"--run={run}", f"--block_pairs={out}", f"--out={out}", status=2)
    assert out.read_text() == before
    ranked = pd.read_csv(
        io.StringIO(ns4ar("recommend", f"--run={run}", f"--candidates={out}", "--fallback"))
    )
    assert len(ranked) == len(ranked.merge(pd.read_csv(out), on=["user", "item"])) >= 4
