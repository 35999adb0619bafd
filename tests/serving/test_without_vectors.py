"""A run without a graph model or a next-click model."""

from dataclasses import replace

import pandas as pd
import pytest

from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.serving.options import RELATIONS


@pytest.fixture(scope="module")
def model(make_random_recommender):
    model = make_random_recommender()
    signals = model.serving_model.pipeline.retriever.signals
    retriever = WeightedSumScorer.from_scorers(**{n: signals[n] for n in ("popularity", "near")})
    return type(model)(replace(model.serving_model, pipeline=RankingPipeline(retriever)))


@pytest.mark.parametrize("relation", RELATIONS)
def test_related_items_are_ranked_by_cooccurrence(model, relation):
    actual = model.similar_items(["i1", "i29"], 3, relation=relation)
    assert len(actual) == 6 and (actual["query"] != actual["item"]).all()
    assert actual["score"].max() > 1e-3  # the tie-breaker is at most 1e-6


def test_an_explanation_has_the_remaining_signals(model):
    expected = model.recommend("u1", 1).iloc[0]
    actual = model.explain("u1", expected["item"])
    assert set(actual.signals) == {"popularity", "near"}
    assert (actual.rank, actual.score) == (1, pytest.approx(expected["score"], abs=1e-4))


def test_the_export_gives_the_same_lists_and_warns_of_the_embeddings(model, tmp_path, caplog):
    from ns4ar_tf.backend import tf

    model.export(tmp_path)
    assert "only each item's bias" in caplog.text
    actual = tf.saved_model.load(str(tmp_path))(["u1", "u2"], 5)["item"].numpy().astype(str)
    assert actual.tolist() == model.recommend(["u1", "u2"], 5)["item"].tolist()
    bias = model.serving_model.pipeline.retriever.signals["popularity"].scores
    vectors = pd.read_parquet(tmp_path / "embeddings/items.parquet")["vector"]
    assert vectors.explode().tolist() == bias.tolist()
