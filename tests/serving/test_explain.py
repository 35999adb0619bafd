"""Explanations with a reranker and event types, and the reranker's line of the summary."""

from dataclasses import replace

import numpy as np
import pytest

from ns4ar_tf.cli.summary import format_run_summary
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.data.table import CLICK, FIRST_CUSTOM_EVENT_TYPE, InteractionTable
from ns4ar_tf.scorers.queries import QueryBatch

HOUR, DAY, NOW = 3_600, 86_400, 1_704_067_200


@pytest.mark.parametrize("rank", [1, 8, 9, 15])  # the reranker has 8 candidates
def test_a_reranked_explanation_matches_the_recommendation(make_reranked_recommender, rank):
    model = make_reranked_recommender()
    expected = model.recommend("u1", 15).iloc[rank - 1]
    actual = model.explain("u1", expected["item"])
    assert (actual.rank, actual.score) == (rank, pytest.approx(expected["score"], abs=1e-4))
    assert "reranker" in actual.signals
    assert actual.score == pytest.approx(sum(actual.signals.values()))


def test_the_history_table_covers_other_event_types(make_reranked_recommender):
    model = make_reranked_recommender(repeats=True)
    history = model.serving_model.queries.history
    viewed_items = history.get_matrix(FIRST_CUSTOM_EVENT_TYPE)[[1]].indices
    item = model.serving_model.items.ids[np.setdiff1d(viewed_items, history.clicks[[1]].indices)[0]]
    actual = model.explain("u1", item)
    table = actual.clicks.set_index("click")
    assert table.loc[item, ["events", "paths"]].tolist() == ["view", 0]
    assert table["events"].str.contains("view").sum() == len(viewed_items)
    for name in ("event_recency[view]", "event_affinity[view]"):
        assert table[name].sum() == pytest.approx(actual.signals[name], rel=1e-5)
    assert table["event_recency[view]"].loc[lambda parts: parts > 0].index.tolist() == [item]


@pytest.mark.parametrize(
    ("click_events", "changes", "expected"),
    [
        (None, {}, ["bought 2 times, last 9 days ago", "view: 3 times, last 2 hours ago"]),
        ("buy,rent", {"timestamps": np.arange(6.0)}, ["bought 2 times", "view: 3 times"]),
        ("Buy", {"timestamps": None}, ["buy: at least once", "view: at least once"]),
        (
            "buy",
            {"weights": np.float32([2, 1.5, 1, 1, 1, 7])},
            [
                "buy: 2 times, total weight 3.5, last 9 days ago",
                "view: 3 times, total weight 3, last 2 hours ago",
            ],
        ),
    ],
)
def test_facts_state_the_users_events(make_reranked_recommender, click_events, changes, expected):
    model = make_reranked_recommender(repeats=True)
    ages = np.array([20 * DAY, 9.5 * DAY, 3 * DAY, DAY, 2 * HOUR, 0])
    table = replace(
        InteractionTable.from_pairs([1, 1, 1, 1, 1, 2], [4, 4, 4, 4, 4, 5], NOW - ages),
        event_types=np.uint8([CLICK] * 2 + [FIRST_CUSTOM_EVENT_TYPE] * 3 + [CLICK]),
        **changes,
    )
    data = Interactions(table.sort(), (12, 30), repeats=True, event_names=("view",))
    model.serving_model = replace(model.serving_model, queries=QueryBatch.from_interactions(data))
    model.schema = LogSchema(ReadSettings(click_events=click_events))
    actual = model.explain("u1", "i4")
    assert actual.facts == expected
    assert actual.describe().splitlines()[1:3] == [f"History: {fact}" for fact in expected]
    assert model.explain("u1", "i5").facts == []


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (None, []),
        ({"tested": False, "saved": False}, ["not tried."]),
        ({"tested": False, "saved": False, "valid": {}}, ["tried and not kept."]),
        ({"tested": True, "saved": True, "valid": {}}, ["tried and kept."]),
        (
            {"tested": True, "saved": False, "valid": {}},
            ["in the tested model, and not in the saved one."],
        ),
    ],
)
def test_the_summary_reports_the_reranker(report, expected):
    scores = {"valid": {"recall@20": 0.5}}
    metrics = scores | {"most_popular": scores, "blend": {}, "left_out": {}, "seconds": {}}
    summary = format_run_summary(metrics | ({"reranker": report} if report else {}), "run")
    parts = [line.partition(": ") for line in summary.splitlines()]
    assert [text for label, _, text in parts if label == "Reranker"] == expected
