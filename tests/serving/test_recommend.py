import inspect
import io
import json
import pydoc
import shutil
import subprocess
import sys

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ns4ar_tf as ns
from ns4ar_tf.persistence import archives
from ns4ar_tf.persistence.model_files import MODEL_FORMAT
from ns4ar_tf.related.cooccurrence import Cooccurrence


@pytest.fixture(scope="module")
def model(run):
    return ns.Recommender.load(run)


@pytest.fixture(scope="module")
def clicks(log_file):
    interactions = pd.read_csv(log_file)
    return interactions[interactions["click"] == 1].groupby("user")["item"].agg(set)


def test_no_click_anywhere_in_the_log_is_recommended(model, clicks):
    catalogue = set(model.serving_model.items.ids)
    for user, rows in model.recommend(k=10**9).groupby("user"):
        assert sorted(rows["item"]) == sorted(catalogue - clicks.get(user, set()))
        assert rows["rank"].tolist() == list(range(1, len(rows) + 1))
        assert rows["score"].is_monotonic_decreasing
    assert set(model.recommend("u1", 999, exclude_clicked=False)["item"]) == catalogue


@pytest.mark.parametrize("method", [ns.Recommender.recommend, ns.Recommender.stream])
def test_the_signature_and_the_help_show_the_options(method):
    parameters = inspect.signature(method).parameters
    positional = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    assert positional == ["self", "users", "k"] and parameters["k"].default == 10
    assert {"block", "histories", "max_repeats"} < parameters.keys()
    text = pydoc.render_doc(method, renderer=pydoc.plaintext)
    assert all(f"    {name}: " in text for name in list(parameters)[1:])


def test_allow_and_block_lists(model, clicks):
    first, second, third = model.recommend(["u1"], 3)["item"]
    assert model.recommend("u1", 2, block=[first, "gone"])["item"].tolist() == [second, third]
    allowed = [third, first, min(clicks["u1"])]
    assert model.recommend("u1", 5, allow=allowed)["item"].tolist() == [first, third]
    assert model.recommend("u1", allow=[]).empty and model.recommend([]).empty


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"users": ["u1", "nobody"]}, "Unknown user 'nobody'"),
        ({"history": ["nothing"]}, "No item in the history"),
        ({"users": ["u1", "u2"], "history": "i1"}, "one for each"),
        ({"history": "i1", "histories": [["i1"]]}, "not both"),
        ({"k": 0}, "at least 1"),
        ({"k": "5"}, "whole number"),
    ],
)
def test_bad_requests(model, arguments, message):
    with pytest.raises(ns.InputError, match=message):
        model.recommend(**arguments)


def test_a_history_is_served_much_as_its_user(model):
    events, overlaps = model.serving_model.queries.history.events, []
    for row, user in enumerate(model.serving_model.users.ids[:40]):
        history = model.serving_model.items.ids[events.items[events.users == row]]
        items = set(model.recommend(history=[*history, "unheard of"], k=20)["item"])
        assert len(items) == 20 and not items & set(history)
        overlaps.append(len(items & set(model.recommend(user, 20)["item"])))
    assert np.mean(overlaps) > 14


def test_similar_items_add_shared_users_to_the_shrunk_cosine(model, clicks):
    items, vectors = (
        model.serving_model.items,
        model.serving_model.pipeline.retriever.embeddings.items,
    )
    counts = clicks.explode().value_counts().reindex(items.ids, fill_value=0).to_numpy()
    cosines = vectors @ vectors[5] / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vectors[5])
    cosines, trained = cosines * counts / (counts + 10), counts > 0
    query = sparse.csr_array(np.eye(1, len(items), 5, np.float32))
    cosines += 10 * Cooccurrence(model.serving_model.clicked).score_items(query).toarray()[0]
    order = [row for row in np.argsort(-cosines) if row != 5 and trained[row]][:4]
    actual = model.similar_items(items.ids[5], 4)
    assert actual["item"].tolist() == items.ids[order].tolist()
    np.testing.assert_allclose(actual["score"], cosines[order], 1e-5)


def test_an_explanation_matches_the_recommendation_and_the_graph(model, clicks):
    expected = model.recommend("u1", 3).iloc[2]
    actual = model.explain("u1", expected["item"])
    assert (actual.rank, actual.score) == (3, pytest.approx(expected["score"], rel=1e-5))
    assert "of 100" in actual.region and actual.score == pytest.approx(sum(actual.signals.values()))
    assert set(actual.clicks["click"]) <= clicks["u1"]
    paths = list(nx.all_shortest_paths(actual.graph, ("user", "u1"), ("item", expected["item"])))
    assert len(paths) == actual.clicks["paths"].sum() > 0
    for _, (_, click), (_, other), (_, item) in paths:
        assert {click, item} <= clicks[other]
    clicked_explanation = model.explain("u1", actual.clicks["click"][0])
    assert clicked_explanation.rank is None and "hop 1" in clicked_explanation.describe()


def test_a_run_learns_every_click_and_still_reports_a_held_out_test(log_file, model):
    assert model.serving_model.queries.learned_clicks.nnz == ns.load(log_file).summary()["clicks"]
    unserved_model = ns.Recommender(epochs=2, dim=16, serve=False).fit(log_file)
    assert (
        unserved_model.serving_model.queries.learned_clicks.nnz
        < model.serving_model.queries.learned_clicks.nnz
    )
    assert unserved_model.metrics["test"] == model.metrics["test"]


def test_evaluate_repeats_the_recorded_metrics(model):
    assert model.evaluate() == {part: model.metrics[part] for part in ("valid", "test")}
    assert model.evaluate([5, 50])["test"]["recall@5"] < model.metrics["test"]["recall@20"]


@pytest.mark.parametrize(
    "ids",
    [["007", "7", "NA", "a,b", '=1+"x"', "é", "9223372036854775807"], [7, 1, 2, 3, 4, 5, 2**62]],
)
def test_ids_come_back_as_they_went_in(ids, tmp_path, ns4ar):
    rng = np.random.default_rng(0)
    interactions = pd.DataFrame(
        [(user, item) for user in ids for item in rng.permutation(ids)[:5].tolist()]
    )
    interactions.columns = ["user", "item"]
    fitted = ns.Recommender(epochs=1, dim=4).fit(interactions)
    fitted.save(tmp_path)
    table = ns.Recommender.load(tmp_path).recommend()
    assert table.equals(fitted.recommend())
    assert set(table["user"]) == set(ids) >= set(table["item"])
    assert len(pd.concat([interactions, table[["user", "item"]]]).drop_duplicates()) == 7 * 7
    output = pd.read_csv(
        io.StringIO(ns4ar("recommend", f"--run={tmp_path}")), dtype=str, na_filter=False
    )
    assert output["item"].tolist() == table["item"].astype(str).tolist()
    ns4ar("recommend", f"--run={tmp_path}", f"--out={tmp_path / 'all.csv'}")
    written = pd.read_csv(tmp_path / "all.csv", dtype=str, na_filter=False)
    assert written.equals(output.replace('=1+"x"', '\'=1+"x"'))


def test_a_fresh_process_serves_without_tensorflow(run, model):
    script = (
        "import sys, ns4ar_tf as ns; m = ns.Recommender.load(sys.argv[1]);"
        "print(*m.recommend('u1')['item']); m.explain('u1', 'i1'); m.evaluate();"
        "assert 'tensorflow' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", script, run], text=True)
    assert output.split() == model.recommend("u1")["item"].tolist()


class TestSavedRun:
    @pytest.fixture
    def run_copy(self, run, tmp_path):
        return shutil.copytree(run, tmp_path / "copy")

    @pytest.mark.parametrize("name", ["model.npz", "held_out.npz", "config.json", "metrics.json"])
    @pytest.mark.parametrize("kept_share", [0, 0.5, None])
    def test_damage_is_a_clear_error(self, run_copy, name, kept_share):
        content = (run_copy / name).read_bytes()
        (run_copy / name).unlink()
        if kept_share is not None:
            (run_copy / name).write_bytes(content[: int(kept_share * len(content))])
        with pytest.raises(ns.InputError, match=f"{name}|unfinished"):
            ns.Recommender.load(run_copy).evaluate()

    def test_one_flipped_bit_is_noticed(self, run_copy):
        content = bytearray((run_copy / "model.npz").read_bytes())
        content[len(content) // 2] ^= 1
        (run_copy / "model.npz").write_bytes(content)
        with pytest.raises(ns.InputError, match="damaged"):
            ns.Recommender.load(run_copy)

    def test_a_newer_format_asks_for_an_upgrade(self, run_copy):
        archives.write_archive(run_copy / "model.npz", MODEL_FORMAT + 1, {})
        with pytest.raises(ns.InputError, match="Upgrade"):
            ns.Recommender.load(run_copy)

    def test_is_not_overwritten_unasked(self, run_copy, model):
        with pytest.raises(ns.InputError, match="finished run"):
            model.save(run_copy)
        model.save(run_copy, overwrite=True)

    def test_opens_without_the_class_that_trained_it(self, run_copy, model):
        config = json.loads((run_copy / "config.json").read_text()) | {"sampler": "lost.Sampler"}
        (run_copy / "config.json").write_text(json.dumps(config))
        assert ns.Recommender.load(run_copy).recommend().equals(model.recommend())


def test_the_command_prints_the_same_table_without_pandas(run, model):
    script = (
        "import sys; from ns4ar_tf.cli.main import main; main(); assert 'pandas' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "recommend", f"--run={run}", "--users=u1"]
    output = subprocess.check_output(command, text=True)
    assert output == model.recommend("u1").to_csv(index=False, lineterminator="\n")
