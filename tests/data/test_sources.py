"""Frames, matrices, graphs, directories, names and the simulator."""

import json
import os
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from ns4ar_tf.data import load, simulate, split
from ns4ar_tf.data.graph import convert_to_graph
from ns4ar_tf.data.ids import normalize_ids, resolve_ids
from ns4ar_tf.errors import InputError


def test_normalize_ids():
    values = [7, 7.0, np.int64(7), " 7", "007", 2**63 + 1]
    assert list(normalize_ids(values)) == ["7", "7", "7", "7", "007", "9223372036854775809"]
    assert list(normalize_ids("ann")) == ["ann"]


def test_ids_are_found_as_they_stand_in_the_log(write):
    known = set(load(write("user,item\n417.0,a\n9.0,a\n")).user_ids)
    assert list(resolve_ids(["417.0", 417, "5.0"], known)) == ["417", "417", "5.0"]
    known = set(load(write("user,item\n7,a\n7.0,a\nZoë,a\n")).user_ids)
    assert list(resolve_ids(["7.0", "7", "Zoe\u0308"], known)) == ["7.0", "7", "Zoë"]


@pytest.mark.parametrize("value", [1.5, float("nan"), None, 2.0**60, np.float32(2**24)])
def test_a_float_that_may_be_another_id_is_refused(value):
    with pytest.raises(InputError):
        normalize_ids([value])


def test_frame(states):
    times = pd.to_datetime(["1970-01-02", "1970-01-03", "1970-01-04"])
    frame = pd.DataFrame({"user": [10, 9, None], "item": ["007", "7", "8"], "time": times})
    before = frame.copy()
    dataset = load(frame)
    assert states(dataset)[0] == {"10 007", "9 7"}
    assert list(dataset.user_ids) == ["9", "10"]
    assert dataset.table.timestamps.tolist() == [86400, 2 * 86400]
    assert (dataset.integer_users, dataset.integer_items) == (True, False)
    assert frame.equals(before)
    assert states(load(frame.set_index("user"))) == states(dataset)
    assert load(dataset) is dataset


def test_matrix_keeps_its_shape(states):
    matrix = sparse.coo_array(([2, -1, 0], ([0, 0, 1], [1, 2, 0])), shape=(3, 12))
    dataset = load(matrix)
    assert states(dataset) == ({"0 1"}, {"0 2"})
    assert list(dataset.item_ids) == [str(column) for column in range(12)]
    assert dataset.shape == (3, 12) and dataset.integer_users and dataset.integer_items


def test_repeated_entries_are_summed_and_nan_is_unseen(states):
    matrix = sparse.coo_array(([2, 2, 3, np.nan], ([0, 0, 1, 1], [0, 0, 0, 1])))
    assert states(load(matrix, min_rating=4)) == ({"0 0"}, {"1 0"})
    assert matrix.nnz == 4


def test_an_edge_weight_is_a_rating(states):
    graph = nx.Graph()
    graph.add_weighted_edges_from([(("user", 1), ("item", 1), 2), (("user", 1), ("item", 2), 0)])
    assert states(load(graph)) == ({"1 1"}, {"1 2"})


def test_graph_in(states):
    graph = nx.Graph()
    graph.add_nodes_from([1, 2], bipartite=1)
    graph.add_nodes_from(["ann", "bob"], bipartite=0)
    graph.add_edges_from([(1, "ann", {"click": True}), ("ann", 2, {"click": False})])
    dataset = load(graph)
    assert states(dataset) == ({"ann 1"}, {"ann 2"})
    assert list(dataset.user_ids) == ["ann", "bob"] and dataset.integer_items
    graph.add_edge("ann", "bob")
    with pytest.raises(InputError, match="both users"):
        load(graph)
    with pytest.raises(InputError, match="bipartite"):
        load(nx.path_graph(2))


def test_graph_out_and_back():
    log = load(sparse.csr_array([[1, 0, 0], [0, 1, -1]])).interactions()
    graph = convert_to_graph(log)
    assert len(graph) == 5
    assert set(graph.edges) == {(("user", 0), ("item", 0)), (("user", 1), ("item", 1))}
    assert load(graph).interactions().clicks.toarray().tolist() == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    "source", [None, [(1, 2)], "", "absent.csv", pd.DataFrame(), pd.DataFrame([[1, [2]]])]
)
def test_what_is_no_log_is_refused(source):
    with pytest.raises(InputError):
        load(source)


def test_a_subdirectory_of_the_data_directory_is_a_name(write, tmp_path, monkeypatch):
    monkeypatch.setenv("NS4AR_DATA_DIR", str(tmp_path))
    write("user,item\n1,2\n", "shop/clicks.csv")
    write("About", "shop/README.txt")
    assert load("shop").name == "shop"
    with pytest.raises(InputError, match="Did you mean 'shop'"):
        load("shops")


def test_held_out_lists_follow_the_train_file(write, tmp_path, pairs):
    write("0 5 6 7\n1 5\n2 6 7\n", "train.txt")
    write("0 8 1\n1 9 0\n", "valid.txt")  # alone, a table with labels
    result = split(load(tmp_path))
    assert pairs(result, result.valid) == {"0 8", "0 1", "1 9", "1 0"}


def test_simulator_is_seeded_and_survives_a_round_trip():
    dataset = simulate(users=200, items=300, clicks_per_user=10, seed=3)
    assert dataset.name == "simulated"
    assert json.loads(json.dumps(dataset.summary()))["clicks"] == pytest.approx(2000, rel=0.05)
    assert list(dataset.to_frame()) == ["user", "item", "click", "time"]
    assert split(load(dataset.to_frame())).fingerprint == split(dataset).fingerprint
    assert simulate(200, 300, 10, seed=3).to_frame().equals(dataset.to_frame())
    assert not simulate(200, 300, 10, seed=4).to_frame().equals(dataset.to_frame())


def test_simulated_tastes_beat_popularity():
    result = split(load("simulated"))
    train, test = result.train.clicks.toarray(), result.test.toarray()

    def count_hits(scores):
        best = np.argpartition(np.where(train, np.inf, -scores), 20)[:, :20]
        return np.take_along_axis(test, best, axis=1).sum()

    popularity = result.train.popularity
    together = (result.train.clickers @ result.train.clicks).toarray() / np.sqrt(popularity + 1)[
        :, None
    ]
    assert count_hits(result.train.clicks @ together) > 2 * count_hits(popularity)
    assert popularity.max() > 5 * np.median(popularity)


def test_importing_is_light():
    heavy = "{'pandas', 'networkx', 'pooch', 'numba', 'tensorflow'}"
    code = f"import sys, ns4ar_tf.data; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("gowalla", [29_858, 40_981, 810_128 + 217_242, 0]),
        ("amazon-tools", [16_638, 10_217, 134_476, 0]),
        ("beauty", [22_363, 12_101, 198_502, 0]),
        ("lastfm", [1_880, 4_489, 52_668, 0]),
        ("zhihurec", [7_963, 57_261, 262_560, 690_402]),
        ("zhihurec-split", [6_749, 5_597, 154_724 + 19_269 + 22_799, 301_739]),
    ],
)
def test_real_data(name, counts):
    if not Path(os.environ.get("NS4AR_DATA_DIR", "data"), name).is_dir():
        pytest.skip(f"NS4AR_DATA_DIR does not hold {name}")
    summary = load(name).summary()
    assert [summary[key] for key in ("users", "items", "clicks", "shown")] == counts
