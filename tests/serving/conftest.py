from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ns4ar_tf as ns
from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.data.table import (
    FIRST_CUSTOM_EVENT_TYPE,
    IMPRESSION,
    InteractionTable,
    concatenate_tables,
)
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.ranking.features import fit_features
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.reranker import NeuralReranker
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.serving.handler import RequestHandler
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.signals.event_types import EventAffinity, EventRecency

DAY, NEW_YEAR = 86_400.0, 1_704_067_200.0


class InMemoryRecommender(ns.Recommender):
    """Serves `serving_model` without a run."""

    serving_model = settings = None
    schema = LogSchema()

    def __init__(self, serving_model):
        self.serving_model, self.settings = serving_model, {}

    @property
    def handler(self):
        return RequestHandler(self.serving_model, self.schema)


def _make_random_recommender(repeats=False, n_users=12, n_items=30):
    """Random scorers that use every field, on a log with baskets and impressions."""
    rng, shape = np.random.default_rng(0), (n_users, n_items)

    def draw_normal(*size):
        return rng.standard_normal(size).astype(np.float32)

    def draw_similarities():
        options = {"density": min(0.3, 20 / n_items), "dtype": np.float32, "random_state": rng}
        return sparse.random_array((n_items, n_items), format="csr", **options)

    def draw_pairs():  # nobody clicks the last item
        return rng.integers(n_users, size=8 * n_users), rng.integers(n_items - 1, size=8 * n_users)

    users, items = draw_pairs()
    times = NEW_YEAR + DAY * rng.integers(6, size=len(users))
    clicks = InteractionTable.from_pairs(users, items, times)
    impressions = InteractionTable.from_pairs(*draw_pairs(), event_type=IMPRESSION)
    data = Interactions(concatenate_tables([clicks, impressions]).sort(), shape, repeats=repeats)
    signals = {
        "embeddings": Vectors(
            draw_normal(n_items, 4),
            draw_normal(n_users, 4),
            pooling_weights=draw_normal(n_items) ** 2,
            mapping=draw_normal(4, 4),
            typical=draw_normal(4),
        ),
        "next": Vectors(
            draw_normal(n_items, 3), places=draw_normal(4, 3), mapping=draw_normal(3, 3), length=2.0
        ),
        "content": Vectors(draw_normal(n_items, 2), places=draw_normal(5, 1)),
        "popularity": PerItem(draw_normal(n_items)),
        "near": ItemToItem(draw_similarities(), standardized=True, spread_of="embeddings"),
        "after": ItemToItem(
            draw_similarities(),
            places=draw_normal(3) ** 2,
            item_scale=draw_normal(n_items) ** 2,
            gain=20,
        ),
        "lately": ItemToItem(mean_life=2 * DAY, gain=1),
        "just_now": ItemToItem(draw_similarities(), mean_life=3.0),
        "skipped": ItemToItem(source="shown"),
    }
    weights = dict(zip(signals, [1.0, 0.7, 0.5, 0.3, 0.4, 0.6, 0.8, 0.2, -0.9], strict=True))
    user_ids = np.array([*(f"u{row}" for row in range(n_users - 2)), "17850", "é"], object)
    item_ids = np.array(["7", *(f"i{row}" for row in range(1, n_items))], object)
    table = {
        "item": item_ids,
        "title": [f"=Title {item}" for item in item_ids],
        "genres": rng.choice(["a", "b", "c", "a|b", "b|c", ""], n_items),
        "brand": rng.choice(list("wxyz"), n_items),
        "price": rng.integers(10, size=n_items),
    }
    serving_model = ServingModel(
        Vocabulary("user", user_ids),
        Vocabulary("item", item_ids),
        RankingPipeline(WeightedSumScorer(signals, weights)),
        QueryBatch.from_interactions(data).make_serving_queries(data),
        AttributeTable.read(pd.DataFrame(table)).reindex(item_ids),
    )
    return InMemoryRecommender(serving_model)


def _make_reranked_recommender(repeats=False, has_timestamps=True):
    """The random recommender with views, weights, categories and a random reranker."""
    model, rng = _make_random_recommender(repeats).serving_model, np.random.default_rng(1)
    data = model.queries.history
    times = NEW_YEAR + DAY * rng.integers(6, size=90)
    times[:3] = np.nan
    pairs = (rng.integers(count, size=90) for count in data.shape)
    views = InteractionTable.from_pairs(*pairs, times, FIRST_CUSTOM_EVENT_TYPE)
    table = concatenate_tables([data.table, views])
    table = replace(
        table,
        timestamps=table.timestamps if has_timestamps else None,
        weights=rng.integers(1, 5, len(table)).astype(np.float32),
    )
    categories = {"brand": rng.integers(-1, 4, data.n_items)}
    data = replace(data, table=table.sort(), event_names=("view",), categories=categories)
    retriever = model.pipeline.retriever
    signals = retriever.signals | {
        "weighted": ItemToItem(retriever.signals["near"].matrix, uses_weights=True),
        "event_affinity[view]": EventAffinity(data, "view").fit(),
        "latest_views": ItemToItem(event_name="view", mean_life=3.0, places=np.float32([1, 0.5])),
    }
    if has_timestamps:
        signals["event_recency[view]"] = EventRecency(data, "view").fit(DAY)
    # Only the reranker reads these three signals.
    weights = dict.fromkeys(signals, 0.5) | retriever.weights | {"next": 0, "near": 0, "after": 0}
    features = fit_features(data, DAY if has_timestamps else None)
    names = [*signals, *features]

    def draw_normal(*size):
        return 0.3 * rng.standard_normal(size).astype(np.float32)

    reranker = NeuralReranker(
        features,
        names,
        len(signals),
        input_means=draw_normal(len(names)),
        input_deviations=0.5 + draw_normal(len(names)) ** 2,
        linear=draw_normal(len(names)),
        hidden=draw_normal(len(names), 4),
        hidden_bias=draw_normal(4),
        output=draw_normal(4),
        candidate_count=8,
    )
    pipeline = RankingPipeline(WeightedSumScorer(signals, weights), reranker)
    queries = QueryBatch.from_interactions(data).make_serving_queries(data)
    recommender = InMemoryRecommender(replace(model, pipeline=pipeline, queries=queries))
    recommender.schema = LogSchema(ReadSettings(click_events="buy"), event_names=("view",))
    return recommender


@pytest.fixture(scope="session")
def make_reranked_recommender():
    return _make_reranked_recommender


@pytest.fixture(scope="session")
def make_random_recommender():
    return _make_random_recommender
