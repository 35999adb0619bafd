"""The rules, against a greedy selection from the full ranking in plain Python."""

import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ns4ar_tf as ns
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.serving.options import RELATIONS, RecommendOptions
from ns4ar_tf.serving.output import write_table

USERS = st.sampled_from(["u1", "u2", "u3", "nobody"])
ITEM = st.sampled_from([f"i{row}" for row in range(1, 30)])
ITEMS = st.lists(ITEM, max_size=25)
PREDICATES = {
    "price<7": lambda row: int(row["price"]) < 7,
    "genres=a|c": lambda row: bool({"a", "c"} & set(row["genres"].split("|"))),
    "brand!=x": lambda row: row["brand"] != "x",
}


def make_rule_strategy(query_ids, **extra_rules):
    lists = ITEMS | st.dictionaries(query_ids, ITEMS, max_size=3)
    return st.fixed_dictionaries(
        {},
        optional={
            "allow": lists,
            "block": lists,
            "where": st.lists(st.sampled_from(list(PREDICATES)), max_size=2),
            "max_per": st.dictionaries(st.sampled_from(["genres", "brand"]), st.integers(1, 3)),
            **extra_rules,
        },
    )


def select_greedily(
    ranking,
    query_id,
    k,
    table,
    excluded,
    allow=None,
    block=(),
    where=(),
    max_per=(),
    repeats=(),
    max_repeats=1,
):
    cells = pd.DataFrame(table.columns, table.ids).to_dict("index")
    allow = allow.get(query_id) if isinstance(allow, dict) else allow
    block = block.get(query_id, []) if isinstance(block, dict) else block
    selected, counts = [], Counter()
    for item in ranking:
        groups = [(c, tag) for c in max_per for tag in cells[item][c].split("|") if tag]
        if (
            item not in {*excluded, *block}
            and (allow is None or item in allow)
            and all(PREDICATES[condition](cells[item]) for condition in where)
            and all(counts[group] < max_per[group[0]] for group in groups)
            and (item not in repeats or sum(i in repeats for i in selected) < max_repeats)
        ):
            selected.append(item)
            counts.update(groups)
    return selected[:k]


@pytest.fixture(scope="module", params=["signals", "ties"])
def model(make_random_recommender, request):
    model = make_random_recommender()
    if request.param == "ties":
        tied_scorer = PerItem(np.arange(30, dtype=np.float32) % 3)
        scorer = WeightedSumScorer(
            model.serving_model.pipeline.retriever.signals | {"few": tied_scorer}, {"few": 1.0}
        )
        model.serving_model = replace(model.serving_model, pipeline=RankingPipeline(scorer))
    return model


@settings(max_examples=100)
@given(
    users=st.lists(USERS, min_size=1, max_size=4),
    k=st.integers(1, 35),
    clicked=st.booleans(),
    shown=st.booleans(),
    rules=make_rule_strategy(USERS, candidates=ITEMS | st.dictionaries(USERS, ITEMS, max_size=3)),
)
def test_recommendations_obey_every_rule(model, users, k, clicked, shown, rules):
    options = {"exclude_clicked": clicked, "exclude_shown": shown, "fallback": True}
    actual = model.recommend(users, k, **options, **rules)
    serving_model, expected, rules = model.serving_model, [], dict(rules)
    interactions, candidates = (
        serving_model.queries.history,
        rules.pop("candidates", serving_model.items.ids),
    )
    for user in users:
        ranking = model.recommend(user, 99, exclude_clicked=False, fallback=True)
        user_candidates = candidates.get(user, []) if isinstance(candidates, dict) else candidates
        excluded = set(serving_model.items.ids) - set(user_candidates)
        for matrix in (
            [interactions.clicks] * clicked + [interactions.shown] * shown
            if user != "nobody"
            else []
        ):
            excluded |= set(serving_model.items.ids[matrix[[int(user[1])]].indices])
        items = select_greedily(
            ranking["item"], user, k, serving_model.item_table, excluded, **rules
        )
        scores = dict(zip(ranking["item"], ranking["score"], strict=True))
        expected += [
            [user, rank, item, pytest.approx(scores[item], abs=1e-4)]
            for rank, item in enumerate(items, 1)
        ]
    assert actual[["user", "rank", "item", "score"]].to_numpy().tolist() == expected


@given(
    items=st.lists(ITEM, min_size=1, max_size=3),
    k=st.integers(1, 12),
    rules=make_rule_strategy(ITEM),
    relation=st.sampled_from(RELATIONS),
)
def test_similar_items_obey_them_too(model, items, k, rules, relation):
    table, expected = model.serving_model.item_table, []
    for item in items:
        expected += select_greedily(
            model.similar_items(item, 99, relation=relation)["item"],
            item,
            k,
            table,
            [item],
            **rules,
        )
    assert model.similar_items(items, k, relation=relation, **rules)["item"].tolist() == expected


@given(
    k=st.integers(1, 30),
    max_repeats=st.integers(0, 5),
    rules=make_rule_strategy(USERS),
    history=st.lists(ITEM, max_size=3),
)
def test_max_repeats_skips_clicked_items_beyond_the_limit(model, k, max_repeats, rules, history):
    serving_model, expected = model.serving_model, []
    options = {"histories": {"u2": history}, "fallback": True}
    users = ["u1", "nobody", "u2"]
    for user in users:
        ranking = model.recommend(user, 99, exclude_clicked=False, **options)["item"].tolist()
        new_items = model.recommend(user, 99, exclude_clicked=True, **options)["item"]
        repeats = set(ranking) - set(new_items)
        expected += select_greedily(
            ranking,
            user,
            k,
            serving_model.item_table,
            (),
            **rules,
            repeats=repeats,
            max_repeats=max_repeats,
        )
    actual = model.recommend(users, k, max_repeats=max_repeats, **options, **rules)
    assert actual["item"].tolist() == expected


def test_a_log_of_pairs_blocks_as_a_dict_does(make_random_recommender, caplog):
    model = make_random_recommender()
    first = model.recommend(["u1", "u2"], 2)
    expected = model.recommend(["u1", "u2"], 4).query("rank > 2")["item"].tolist()
    for keyword in ("block", "block_pairs"):
        assert model.recommend(["u1", "u2"], 2, **{keyword: first})["item"].tolist() == expected
    model.recommend("u1", block={"U1": ["i1"]})
    assert "matches 'U1' in block" in caplog.text
    with pytest.raises(ns.InputError, match="takes a log"):
        model.recommend(["u1", "u2"], block_pairs=[("u2", "i1"), ("u1", "i2")])


def test_exclude_shown_warns_on_a_run_without_impressions(make_random_recommender, caplog):
    model = make_random_recommender()
    model.recommend("u1", exclude_shown=True)
    assert not caplog.text
    history = model.serving_model.queries.history
    history = replace(history, table=history.table.select_rows(history.table.is_click))
    queries = replace(model.serving_model.queries, history=history)
    model.serving_model = replace(model.serving_model, queries=queries)
    model.recommend("u1", exclude_shown=True)
    assert "'impression' in exclude_shown" in caplog.text


def test_a_stream_takes_no_memory_for_the_users_still_to_come(make_random_recommender, monkeypatch):
    monkeypatch.setattr("ns4ar_tf.serving.handler.MAX_BATCH_ROWS", 10)
    model, candidates = (
        make_random_recommender(n_users=4000, n_items=1000),
        [f"i{row}" for row in range(1, 1000)],
    )
    model.recommend(["u1", "u2"], 5, candidates=candidates)  # loads the kernels
    tracemalloc.start()
    first = next(model.stream(k=5, candidates=candidates))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(first) == 10 and peak < 8e6  # a copy of the list for each user would be 32 MB


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_per": "brand"}, "as in genres:2"),
        ({"max_per": {"brand": 0}}, "at least 1"),
        ({"max_per": 3}, "as in genres:2"),
        ({"max_per": 0}, "as in genres:2"),
        ({"max_repeats": -1}, "at least 0"),
        ({"max_repeats": 1, "exclude_clicked": True}, "one of the two"),
        ({"reading": {"user_column": "who"}}, "none is given"),
        ({"max_per": "brnd:1"}, "Did you mean 'brand'"),
        ({"where": "cheap"}, "not a condition"),
        ({"block": [["i1"], ["i2"]]}, "2 lists in block, for 1 users"),
        ({"allow": {"u1": [["i1"]]}}, "list of item ids"),
        ({"block": {"u1": None}}, "list of item ids"),
    ],
)
def test_bad_rules(make_random_recommender, arguments, message):
    with pytest.raises(ns.InputError, match=message):
        make_random_recommender().recommend("u1", **arguments)


@pytest.mark.parametrize("flag", ["--titles", "--where=a=b", "--max_per=a:1"])
def test_a_run_without_an_item_table_says_so(run, ns4ar, flag):
    assert "--item_table" in ns4ar("recommend", f"--run={run}", flag, status=2)


def test_titles_are_listed_explained_and_stay_text(make_random_recommender, tmp_path, capsys):
    model = make_random_recommender()
    actual = model.recommend("u1", 3, titles=True)
    assert actual["title"].tolist() == ("=Title " + actual["item"]).tolist()
    explained = model.explain("u1", actual["item"][0])
    assert actual["title"][0] in explained.describe().splitlines()[0]
    assert (explained.clicks["title"] == "=Title " + explained.clicks["click"]).all()
    for out in (None, str(tmp_path / "out.csv")):
        write_table(lambda: model.handler.recommend(RecommendOptions("u1", 3, titles=True)), out)
    output = capsys.readouterr().out
    assert output == (tmp_path / "out.csv").read_text() and output.count(",'=Title") == 3


def test_explain_does_not_list_the_user_among_the_other_users(make_random_recommender):
    model = make_random_recommender(repeats=True)
    clicks = model.serving_model.clicked.toarray()
    user_items = np.flatnonzero(clicks[1])
    item_ids = model.serving_model.items.ids
    explanation = model.explain("u1", item_ids[user_items[0]])
    other_clicks = np.delete(clicks, 1, axis=0)
    expected = other_clicks[:, user_items[0]] @ other_clicks[:, user_items]
    assert explanation.clicks.set_index("click")["paths"][item_ids[user_items]].tolist() == list(
        expected
    )
    assert "u1" not in set(explanation.clicks["through"].explode())


def test_an_item_without_clicks_is_similar_to_its_duplicate(make_random_recommender):
    model = make_random_recommender()
    columns = {name: cells.copy() for name, cells in model.serving_model.item_table.columns.items()}
    columns["series"] = np.array([""] * 30, object)
    columns["series"][5] = "saga"
    for cells in columns.values():
        cells[29] = cells[5]
    model.serving_model = replace(
        model.serving_model, item_table=replace(model.serving_model.item_table, columns=columns)
    )
    assert model.similar_items("i29", 1)["item"].tolist() == ["i5"]
    assert "i29" in model.similar_items("i5", 3)["item"].tolist()
    model.serving_model = replace(model.serving_model, item_table=None)
    assert "i29" not in model.similar_items("i5", 99)["item"].tolist()
