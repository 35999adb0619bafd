"""Related items, on small logs whose baskets and scores can be computed by hand."""

from dataclasses import replace
from math import sqrt

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ns4ar_tf as ns
from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import IMPRESSION, InteractionTable
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.persistence import model_files
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.related.baskets import make_basket_matrix
from ns4ar_tf.related.cooccurrence import Cooccurrence
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.serving.options import RELATIONS

ITEMS = ["milk", "spaghetti", "penne", "sauce", "tea", "honey", "fusilli"]


def get_baskets(users, items, timestamps=None, **columns):
    table = InteractionTable.from_pairs(users, items, timestamps)
    table = replace(table, **{name: np.array(cells) for name, cells in columns.items()})
    matrix = make_basket_matrix(Interactions(table.sort(), (2, 6)))
    return sorted(row.nonzero()[0].tolist() for row in matrix.toarray())


def test_basket_is_a_users_clicks_at_one_timestamp():
    event_types = [0, 0, IMPRESSION, 0, 0]
    actual = get_baskets([0, 0, 0, 0, 1], range(5), [1, 1, 1, 2, 2], event_types=event_types)
    assert actual == [[0, 1], [3], [4]]


def test_basket_codes_override_timestamps_and_belong_to_one_user():
    users, timestamps, codes = [0, 0, 0, 1, 1, 1], [1, 1, 2, 2, 3, 4], [0, 1, 0, 0, -1, -1]
    assert get_baskets(users, range(6), timestamps, baskets=codes) == [[0, 2], [1], [3], [4], [5]]


def test_basket_without_timestamps_is_a_user():
    assert get_baskets([0, 0, 1], [0, 1, 2]) == [[0, 1], [2]]


def test_baskets_of_a_click_stream_are_windows_within_a_user():
    actual = get_baskets([0, 0, 0, 0, 1, 1], range(6), range(6))
    assert actual == [[0], [0, 1], [0, 1, 2], [1, 2, 3], [4], [4, 5]]


def test_cooccurrence_subtracts_the_expected_count_and_shrinks():
    groups = sparse.csr_array(np.float32([[1, 1, 0, 0]] * 7 + [[0, 0, 1, 1]] * 2 + [[1, 0, 1, 0]]))
    actual = Cooccurrence(groups).score_items(sparse.csr_array(np.float32([[1, 0, 0, 0]])))
    # The counts are 8, 7, 3 and 2 of 10. Item 2 shares 1 group, where 8 × 3 / 10 are expected.
    expected = [(7 - 8 * 7 / 10) / sqrt(38 * 37), 0, 0]
    np.testing.assert_allclose(actual.toarray()[0, 1:], expected, rtol=1e-5)


def test_cooccurrence_expects_more_pairs_in_large_groups():
    groups = sparse.csr_array(np.float32([[1, 1, 1, 1, 0]] * 2 + [[0, 0, 0, 0, 1]] * 4))
    actual = Cooccurrence(groups).score_items(sparse.csr_array(np.float32([[1, 0, 0, 0, 0]])))
    # Groups weigh 3/4 and 3/2. Items 0 to 3 each have a count of 1.5, and 1/4 of the pairs.
    assert actual[0, 1] == pytest.approx((1.5 - 1.5 * 3 / 4) / 31.5)


@pytest.fixture
def grocery_recommender(make_random_recommender):
    """No graph model. Pasta buyers alternate between two kinds, and every basket has milk."""
    baskets = []
    for user in range(20):
        has_sauce = user < 14
        for pasta in ("spaghetti", "penne"):
            baskets.append((user, ["milk", pasta, "sauce"] if has_sauce else ["milk", pasta]))
    baskets += [(user, ["milk", "tea", "honey"]) for user in range(20, 40)]
    baskets += [(user, ["milk"]) for user in range(40, 100)]
    rows = [
        (user, ITEMS.index(item), timestamp)
        for timestamp, (user, items) in enumerate(baskets)
        for item in items
    ]
    data = Interactions(InteractionTable.from_pairs(*np.transpose(rows)).sort(), (100, len(ITEMS)))
    model = make_random_recommender()
    model.serving_model = ServingModel(
        Vocabulary("user", np.array([f"u{user}" for user in range(100)], object)),
        Vocabulary("item", np.array(ITEMS, object)),
        RankingPipeline.from_scorers(popularity=PerItem(np.zeros(len(ITEMS), np.float32))),
        QueryBatch.from_interactions(data).make_serving_queries(data),
    )
    return model


def get_items(model, *arguments, **options):
    return model.similar_items(*arguments, **options)["item"].tolist()


def test_relations_differ_and_neither_starts_with_the_best_seller(grocery_recommender):
    assert get_items(grocery_recommender, "spaghetti", 1) == ["penne"]
    assert get_items(grocery_recommender, "spaghetti", 1, relation="complementary") == ["sauce"]
    assert get_items(grocery_recommender, "tea", 1, relation="complementary") == ["honey"]


def test_cart_gets_one_list_without_its_own_items(grocery_recommender):
    cart = ["spaghetti", "tea", "tea", "gone"]
    frame = grocery_recommender.similar_items(cart=cart, k=9, relation="complementary")
    assert set(frame["query"]) == {""}
    assert set(frame["item"][:2]) == {"sauce", "honey"}
    assert set(frame["item"][2:]) == {"milk", "penne"}


@pytest.mark.parametrize("relation", RELATIONS)
def test_item_without_clicks_gets_neighbours_through_the_item_table(grocery_recommender, relation):
    kinds = ["dairy", "pasta", "pasta", "jar", "drink", "jar", "pasta"]
    table = AttributeTable.read(pd.DataFrame({"item": ITEMS, "kind": kinds}))
    grocery_recommender.serving_model = replace(
        grocery_recommender.serving_model, item_table=table.reindex(np.array(ITEMS, object))
    )
    actual = get_items(grocery_recommender, "fusilli", 1, relation=relation, block=["penne"])
    assert actual == ["spaghetti" if relation == "similar" else "sauce"]


@pytest.mark.parametrize("relation", RELATIONS)
def test_catalogue_lists_equal_single_lists(make_random_recommender, relation):
    model = make_random_recommender(n_users=40, n_items=150)  # more than one batch
    actual = model.similar_items(k=3, relation=relation)
    assert actual["query"].tolist() == model.serving_model.items.ids.repeat(3).tolist()
    for item in ("7", "i140", "i149"):
        expected = model.similar_items(item, 3, relation=relation)
        np.testing.assert_allclose(
            actual["score"][actual["query"] == item], expected["score"], 1e-4
        )


def test_stored_model_keeps_its_method(grocery_recommender, tmp_path):
    model_files.write_model(tmp_path / "model.npz", grocery_recommender.serving_model, "run")
    grocery_recommender.serving_model = model_files.read_model(
        tmp_path / "model.npz", None, memory_map=True
    )
    assert get_items(grocery_recommender, "spaghetti", 1) == ["penne"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relation": "same"}, "relation should be similar or complementary, not 'same'"),
        ({"items": "tea", "cart": ["tea"]}, "either items or a cart"),
        ({"cart": []}, "at least one item"),
        ({"cart": [["tea"], ["milk"]]}, "one list"),
        ({"cart": ["gone"]}, "Unknown item 'gone'"),
    ],
)
def test_invalid_options_are_rejected(grocery_recommender, options, message):
    with pytest.raises(ns.InputError, match=message):
        grocery_recommender.similar_items(**options)
