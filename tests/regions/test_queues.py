from math import log, log1p, sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ns4ar_tf.regions.queues import SparseEngine
from ns4ar_tf.regions.reference import NetworkXEngine
from ns4ar_tf.regions.settings import QueueSettings, SimilaritySettings
from ns4ar_tf.regions.similarity import (
    compute_graph_similarity,
    compute_item_similarity,
    limit_neighbours,
)
from ns4ar_tf.testing import make_interactions


@st.composite
def draw_interactions(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    shape = draw(st.integers(1, 25)), draw(st.integers(1, 25))
    density = draw(st.sampled_from([0.05, 0.1, 0.3, 0.8]))
    return make_interactions(
        rng.random(shape) < density, rng.random(shape) < draw(st.floats(0, 0.3))
    )


@pytest.mark.parametrize("similarity", ["normalized", "paper", "adasim"])
@given(
    data=draw_interactions(),
    size=st.sampled_from([1, 4, 9, "all"]),
    neighbours=st.sampled_from([1, 3, 500]),
)
def test_sparse_engine_equals_networkx(similarity, data, size, neighbours):
    settings = QueueSettings(similarity=similarity, queue_size=size, neighbours=neighbours)
    users = np.arange(data.n_users)
    items, affinities, lengths = SparseEngine(data, settings).compute_queues(users)
    expected_items, expected_affinities, expected_lengths = NetworkXEngine(
        data, settings
    ).compute_queues(users)
    np.testing.assert_array_equal(lengths, expected_lengths)
    in_queue = np.arange(items.shape[1]) < lengths[:, None]
    np.testing.assert_array_equal(items[in_queue], expected_items[in_queue])
    np.testing.assert_allclose(affinities, expected_affinities, rtol=1e-6)


@pytest.mark.parametrize("size", [12, 40])
def test_a_large_last_layer_gives_its_most_popular_items(size):
    data = make_interactions(np.random.default_rng(0).random((150, 120)) < 0.03)
    settings, users = QueueSettings(queue_size=size, neighbours=2), np.arange(150)
    items, _, lengths = SparseEngine(data, settings).compute_queues(users)
    expected = NetworkXEngine(data, settings).compute_queues(users)[0]
    assert (lengths == size).sum() > 130
    np.testing.assert_array_equal(items[lengths == size], expected[lengths == size])


@pytest.mark.parametrize("engine", [SparseEngine, NetworkXEngine])
def test_order_is_hop_then_affinity_then_popularity_then_index(engine):
    clicked = [[0], [0, 2], [0, 1, 7], [2, 3, 4, 5], [5, 8], [6]]
    clicks = np.zeros((6, 9))
    for user, items in enumerate(clicked):
        clicks[user, items] = 1
    items, _, lengths = engine(
        make_interactions(clicks), QueueSettings(similarity_power=0.5)
    ).compute_queues(np.array([0]))
    # Hop 3: item 2 at 1/ln 2/√6 = 0.59, then 1 and 7 at 1/ln 3/√3 = 0.53. Hop 5: 5 has two clicks.
    assert items[0, : lengths[0]].tolist() == [2, 1, 7, 5, 3, 4, 8]


CLICKS = [[1, 1, 0], [1, 1, 1], [1, 0, 0]]
SHOWN = [[0, 0, 0], [0, 0, 0], [0, 1, 0]]


def compute_similarity(similarity, **settings):
    settings = SimilaritySettings(similarity=similarity, **settings)
    return compute_item_similarity(make_interactions(CLICKS, SHOWN), settings).toarray()


def test_paper_similarity_counts_impressions_in_rate_only():
    ratio = 1 / log(2) + 1 / log(3)
    rate = ratio + 1 / log(2)
    assert compute_similarity("paper")[0, 1] == pytest.approx(
        rate * log1p(ratio) + ratio * log1p(rate)
    )
    assert not compute_similarity("paper").diagonal().any()


@pytest.mark.parametrize(("power", "divisor"), [(0.5, sqrt(2 * 3)), (0, sqrt(2)), (1, sqrt(2) * 3)])
def test_normalized_similarity(power, divisor):
    actual = compute_similarity("normalized", similarity_power=power)[1, 0]
    assert actual == pytest.approx((1 / log(2) + 1 / log(3)) / divisor)


def test_graph_similarity():
    actual = compute_graph_similarity(make_interactions(CLICKS), neighbours=10)[1, 0]
    assert actual == pytest.approx((1 / 2 + 1 / 3) / sqrt(3 * 2))


@pytest.mark.parametrize("iterations", [1, 2, 3, 4])
def test_adasim_equals_the_dense_recursion_on_the_whole_graph(iterations):
    clicks = np.random.default_rng(1).random((7, 6)) < 0.4
    adjacency = np.block([[np.zeros((7, 7)), clicks], [clicks.T, np.zeros((6, 6))]])
    weighted = adjacency / np.log(adjacency.sum(axis=0) + np.e)
    off_diagonal = 1 - np.eye(13)
    ada = weighted @ adjacency * off_diagonal
    walk = weighted / np.maximum(weighted.sum(axis=1, keepdims=True), 1e-9)
    dense = np.zeros((13, 13))
    for _ in range(iterations):
        dense = 0.6 * (0.7 * ada / ada.max() + 0.3 * walk @ dense @ walk.T) * off_diagonal
    settings = SimilaritySettings(similarity="adasim", adasim_iterations=iterations)
    actual = compute_item_similarity(make_interactions(clicks), settings).toarray()
    np.testing.assert_allclose(actual, dense[7:, 7:], rtol=1e-5)


def test_a_hub_forms_pairs_among_a_capped_number_of_its_items():
    similarity = compute_item_similarity(
        make_interactions(np.ones((1, 100))), SimilaritySettings(hub_cap=10)
    )
    assert similarity.nnz == 10 * 9
    np.testing.assert_allclose(similarity.data, 1 / log(100), rtol=1e-6)


@pytest.mark.parametrize(("item_count", "expected"), [(80_000, 500), (400_000, 100), (10**7, 50)])
def test_a_large_catalogue_keeps_fewer_neighbours(item_count, expected):
    assert limit_neighbours(500, item_count) == expected
