"""Changes of the catalogue without training."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.ranking.features import fit_features
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.reranker import NeuralReranker
from ns4ar_tf.serving.http.reloader import RunReloader, ServedRun
from ns4ar_tf.signals.affinity import Affinity

FORMATS = Path(__file__).parents[1] / "formats"
SHOP = FORMATS / "3" / "item_table"
ROWS = pd.DataFrame(
    {
        "item": ["i1", "i2", "twin", "odd"],
        "title": ["blue sofa", "red lamp", "red lamp", "unheard of"],
        "category": ["category3", "category0", "category0", "category99"],
        "price": [99, 1, 5, 7],
        "stock": [0, 1, 1, 1],
    }
)


def get_scores(frame):
    return frame.set_index([frame.columns[0], "item"])["score"].sort_index()


def assert_same_scores(before, after):
    before = get_scores(before)
    np.testing.assert_allclose(get_scores(after)[before.index], before, atol=2e-5, rtol=1e-5)


@pytest.fixture
def model():
    """The shop's run, with a standardized signal and a random reranker that reads categories."""
    model, rng = ns.Recommender.load(SHOP / "run"), np.random.default_rng(0)
    serving, retriever = model.serving_model, model.serving_model.pipeline.retriever
    data = replace(serving.queries.history, categories=serving.item_table.get_category_codes())
    retriever.signals["affinity"], retriever.weights["affinity"] = Affinity(data).fit(), 1.0
    features = fit_features(data, 86_400)
    shapes = [(len(features),), (len(features), 2), (2,), (2,)]
    reranker = NeuralReranker(
        *(features, list(features), 0, 86_400),
        *(np.zeros(len(features), np.float32), np.ones(len(features), np.float32)),
        *(rng.standard_normal(shape, np.float32) / 10 for shape in shapes),
    )
    pipeline = replace(serving.pipeline, reranker=reranker)
    model._run = replace(model._run, model=replace(serving, pipeline=pipeline))
    return model


def test_changed_and_new_rows_move_no_score(model, tmp_path):
    def get_all_lists(model):
        return [
            model.recommend(k=1000),
            model.recommend(histories={"a": ["i1", "i2"], "b": []}, fallback=True, k=1000),
            model.similar_items(k=1000),
            model.similar_items(k=1000, relation="complementary"),
        ]

    expected = get_all_lists(model)
    model.update(item_table=ROWS[:3]).update(out=tmp_path, item_table=ROWS[3:])
    assert model.metrics["update"]["added"] == {"events": 0, "users": 0, "items": 1}
    loaded = ns.Recommender.load(tmp_path)
    for before, after in zip(expected, get_all_lists(loaded), strict=True):
        assert_same_scores(before, after)
    lists = loaded.recommend(history=["i5"], where="stock=1", titles=True)
    assert set(lists["item"]) == {"i2", "twin", "odd"} and "unheard of" in set(lists["title"])


def test_new_item_is_placed_by_its_attributes(model):
    serving = model.update(item_table=ROWS).serving_model
    first, twin, odd = serving.items.get_indices(["i0", "twin", "odd"])  # i0 has the twin's cells
    assert (serving.item_features[[first]] != serving.item_features[[twin]]).nnz == 0
    vectors = serving.pipeline.retriever.signals["content"].items
    assert vectors[first] @ vectors[twin] > 0.95
    feature = serving.pipeline.reranker.features["category(category)_count_distinct"]
    assert feature.groups[twin] == feature.groups[first]
    assert feature.groups[odd] == feature.matrix.shape[1] - 1
    assert "i0" in set(model.similar_items("twin", k=3)["item"])


@pytest.mark.parametrize("name", ["1/finished", "2/finished", "3/noserve/run", "3/repeats/run"])
def test_first_tables_of_an_old_run_move_no_score(name, tmp_path):
    model = ns.Recommender.load(FORMATS / name)
    expected = model.recommend(k=1000), model.similar_items(k=1000)
    users = pd.DataFrame({"user": [f"u{n}" for n in range(90)], "city": ["a", "b"] * 45})
    model.update(out=tmp_path, item_table=ROWS, user_table=users)
    model = ns.Recommender.load(tmp_path)
    assert_same_scores(expected[0], model.recommend(k=1000))
    assert_same_scores(expected[1], model.similar_items(k=1000))
    assert set(model.recommend(where="stock=1")["item"]) == {"i2", "twin", "odd"}


def test_item_table_applies_to_one_call(ns4ar, tmp_path):
    ROWS.to_csv(tmp_path / "stock.csv", columns=["item", "stock"], index=False)
    arguments = [f"--run={SHOP / 'run'}", "--where=stock=1"]
    for command, query in (("recommend", "--history=i5"), ("similar", "--items=i5")):
        output = ns4ar(command, *arguments, query, f"--item_table={tmp_path / 'stock.csv'}")
        assert [line.split(",")[2] for line in output.splitlines()[1:]] == ["i2"]
    model = ns.Recommender.load(SHOP / "run")
    assert_same_scores(model.recommend(item_table=ROWS, where="price>90"), model.recommend(k=99))
    assert model.recommend(where="price>90").empty


def test_removed_item_is_in_no_list_and_no_export(model, tmp_path):
    from ns4ar_tf.backend import tf

    expected = model.recommend(block=["i1", "i2"], k=1000)
    model.update(remove_items=["i1", "i2", "twin"])
    pd.testing.assert_frame_equal(model.recommend(k=1000), expected)
    first = expected.iloc[-1]
    assert model.explain(first["user"], first["item"]).rank == first["rank"]
    with pytest.raises(ns.InputError, match="was removed"):
        model.explain("u1", "i1")
    with pytest.raises(ns.InputError, match="was removed"):
        model.recommend_users("i1")

    serving = model.update(item_table=ROWS).serving_model
    signals = {
        name: serving.pipeline.retriever.signals[name] for name in ("popularity", "affinity")
    }
    serving = replace(serving, pipeline=RankingPipeline.from_scorers(**signals))  # quick to export
    model._run = replace(model._run, model=serving)
    model.export(tmp_path)
    exported = tf.saved_model.load(str(tmp_path))
    related = pd.concat(
        [model.similar_items(k=99, relation=r) for r in ("similar", "complementary")]
    )
    for item_ids in (
        related["item"],
        related["query"],
        model.recommend("new", k=99, fallback=True)["item"],
        model.recommend("u9", candidates=["i1", "twin", "odd"])["item"],
        pd.read_parquet(tmp_path / "embeddings" / "items.parquet")["id"],
        exported.for_users(["u9", "new"], 99)["items"].numpy().astype(str).ravel(),
    ):
        assert set(item_ids) & {"i1", "i2", "twin", "odd"} == {"odd"}
    scores = model.recommend("u9", k=99)["score"]
    np.testing.assert_allclose(exported(["u9"], 99)["score"], scores, atol=1e-4)


def test_service_loads_a_run_whose_first_item_was_removed(model):
    model.update(remove_items=model.serving_model.items.ids[:1])
    assert RunReloader(lambda: ServedRun(model.handler, 1), lambda: None).run.version == 1


def test_changes_without_events_load_no_tensorflow(tmp_path):
    run = shutil.copytree(SHOP / "run", tmp_path / "run")
    ROWS.to_csv(tmp_path / "items.csv", index=False)
    (tmp_path / "users.csv").write_text("user,city\n" + "".join(f"u{n},c\n" for n in range(99)))
    (tmp_path / "ids.txt").write_text("u1\ni1\n")
    flags = "--item_table=items.csv --user_table=users.csv --remove_users=ids.txt"
    arguments = f"update --run={run} {flags} --remove_items=ids.txt".split()
    script = "import sys; from ns4ar_tf.cli.main import main; "
    script += f"assert main({arguments}) == 0 and 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
