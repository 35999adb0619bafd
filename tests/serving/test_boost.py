"""`boost`, against the unboosted scores of the whole catalogue."""

import math
from dataclasses import replace

import pandas as pd
import pytest

from ns4ar_tf.errors import InputError


@pytest.fixture(scope="module", params=["signals", "reranker"])
def model(request, make_random_recommender, make_reranked_recommender):
    return make_reranked_recommender() if request.param == "reranker" else make_random_recommender()


@pytest.mark.parametrize("users", [["u1"], ["u1", "u2", "nobody"]])
@pytest.mark.parametrize("max_count", [None, 1])
@pytest.mark.parametrize("candidates", [None, [f"i{index}" for index in range(3, 25)]])
def test_the_logarithm_is_added_before_the_caps(model, users, max_count, candidates):
    table = model.serving_model.item_table
    options = {"fallback": True, "candidates": candidates}
    expected = model.recommend(users, 99, **options).join(
        pd.DataFrame(table.columns, table.ids), on="item"
    )
    expected["score"] += math.log(20) * (expected["brand"] == "x")
    expected["score"] += math.log(0.1) * (expected["price"].astype(int) < 5)
    expected = expected.sort_values("score", ascending=False, kind="stable")
    if max_count:
        expected = expected.groupby(["user", "brand"]).head(max_count)
        options["max_per"] = {"brand": max_count}
    actual = model.recommend(users, 4, boost=["brand=x:20", "price<5: 0.1"], **options)
    for user in users:
        expected_rows = expected[expected["user"] == user].head(4)
        actual_rows = actual[actual["user"] == user]
        assert actual_rows["item"].tolist() == expected_rows["item"].tolist()
        assert actual_rows["score"].tolist() == pytest.approx(
            list(expected_rows["score"]), abs=1e-4
        )


def test_the_last_item_can_be_boosted_to_the_top(model):
    last_item = model.recommend("u1", 99)["item"].iloc[-1]  # far outside the reranker's candidates
    table = model.serving_model.item_table
    table = replace(table, columns={"sku": table.ids})
    model = type(model)(replace(model.serving_model, item_table=table))
    actual = model.recommend("u1", 1, boost={f"sku={last_item}": 1e30})
    assert actual["item"].tolist() == [last_item]


@pytest.mark.parametrize("boost", ["brand=x", "brand=x:0", "brand=x:-1", "brand=x:inf", ":2", "2"])
def test_an_invalid_boost_is_refused(model, boost):
    with pytest.raises(InputError, match="a condition and a factor above 0"):
        model.recommend("u1", boost=boost)
