"""Each encoder against its formula in dense NumPy, and each custom gradient against autodiff."""

import numpy as np
import pytest
from scipy import sparse

from ns4ar_tf.backend import tf
from ns4ar_tf.encoders import ENCODERS, column_blocks, products, propagation
from ns4ar_tf.encoders.subgraph import sample_subgraph
from ns4ar_tf.testing import make_interactions

CLICKS = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0], [0, 1, 0, 0]])
ADJACENCY = np.block([[np.zeros((5, 5)), CLICKS], [CLICKS.T, np.zeros((4, 4))]])
DEGREES = np.maximum(ADJACENCY.sum(axis=1), 1)
A = ADJACENCY / np.sqrt(np.outer(DEGREES, DEGREES))


def make_encoder(name, **settings):
    encoder_class = ENCODERS.load(name)
    encoder = encoder_class(make_interactions(CLICKS), encoder_class.Settings(dim=3, **settings))
    rng = np.random.default_rng(0)
    encoder.set_weights([w + rng.normal(0, w.std(), w.shape) for w in encoder.get_weights()])
    return encoder, np.vstack([encoder.user_table.numpy(), encoder.item_table.numpy()])


def assert_scores(encoder, nodes, scale=1):
    users, items = (side.numpy() for side in encoder.call())
    np.testing.assert_allclose(users @ items.T, scale * nodes[:5] @ nodes[5:].T, atol=1e-5)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_mf():
    assert_scores(*make_encoder("mf"))


def test_lightgcn():
    encoder, x = make_encoder("lightgcn", layers=2)
    assert_scores(encoder, (x + A @ x + A @ A @ x) / 3)
    encoder, x = make_encoder("lightgcn", layers=2, skip_layer_0=True)
    assert_scores(encoder, (A @ x + A @ A @ x) / 2)


def test_ngcf():
    encoder, x = make_encoder("ngcf", layers=2)
    layers = [x]
    for first, second in zip(encoder.sum_maps, encoder.product_maps, strict=True):
        x = (x + A @ x) @ first.matrix.numpy() + (x * (A @ x)) @ second.matrix.numpy()
        x = np.where(x > 0, x, 0.2 * x)
        layers.append(normalize_rows(x))
    assert_scores(encoder, np.hstack(layers))


def test_pinsage_pools_by_random_walk_visits():
    encoder, x = make_encoder("pinsage", walks=10_000, score_scale=2)
    pooling = np.zeros((9, 9))
    pooling[:5, 5:], pooling[5:, :5] = (
        encoder.pooling.to_users.toarray(),
        encoder.pooling.to_items.toarray(),
    )
    walk = ADJACENCY / DEGREES[:, None]
    np.testing.assert_allclose(pooling, (walk + walk @ walk @ walk) / 2, atol=0.015)
    halves = zip(encoder.own_maps, encoder.pooled_maps, strict=True)
    maps = [
        np.vstack([self_map.matrix, neighbour_map.matrix]) for self_map, neighbour_map in halves
    ]
    x = np.maximum(np.hstack([x, pooling @ x]) @ maps[0], 0)
    x = np.hstack([x, pooling @ x]) @ maps[1]
    assert_scores(encoder, x / np.sqrt((x**2).sum(axis=1, keepdims=True) + 1e-12), scale=2)
    pruned = make_encoder("pinsage", walk_neighbours=1)[0].pooling.to_users
    assert pruned.toarray()[4].tolist() == [0, 1, 0, 0]


ROWS = tf.constant([[3, 0, 3], [1, 1, 2], [0, 2, 0], [2, 3, 1], [0, 0, 0]])


def make_operator_pairs():
    for name in ("lightgcn", "pinsage"):
        encoder = make_encoder(name)[0]
        dense = tf.constant(encoder.pooling.to_users.toarray())
        yield lambda q, t, e=encoder: q * e.graph.to_users(t), lambda q, t, d=dense: q * (d @ t)
    yield (
        lambda q, t: products.compute_trainable_products(q, t, ROWS),
        lambda q, t: tf.reduce_sum(q[:, None] * tf.gather(t, ROWS), axis=2),
    )
    yield (
        lambda q, t: q * products.take_rows(t, ROWS[:, 0]),
        lambda q, t: q * tf.gather(t, ROWS[:, 0]),
    )
    yield (
        lambda q, t: products.normalize_rows(q) * t[0],
        lambda q, t: tf.math.l2_normalize(q, 1) * t[0],
    )


@pytest.mark.parametrize("traced", [False, True])
def test_custom_gradients_equal_autodiff(traced):
    inputs = [tf.random.stateless_normal([rows, 3], [rows, 0]) for rows in (5, 4)]

    def compute_value_and_gradients(function):
        def compute(*inputs):
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                value = tf.sin(function(*inputs))
            return [value, *map(tf.convert_to_tensor, tape.gradient(value, inputs))]

        return (tf.function(compute, autograph=False) if traced else compute)(*inputs)

    for custom, reference in make_operator_pairs():
        for actual, expected in zip(
            compute_value_and_gradients(custom), compute_value_and_gradients(reference), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_sampled_neighbours_are_capped_and_unbiased():
    edges, rng, total = make_encoder("lightgcn")[0].pooling, np.random.default_rng(0), np.zeros(5)
    for _ in range(2000):
        sample = sample_subgraph(edges, (np.array([], int), np.array([1])), 1, 3, rng)
        assert len(sample["item_edges"]) == 3
        users = sample["user_nodes"][sample["item_edges"][:, 1]]
        np.add.at(total, users, sample["item_edge_weights"])
    np.testing.assert_allclose(total / 2000, A[6, :5], atol=0.03)


def get_csr_components(matrix):
    components = tf.raw_ops.CSRSparseMatrixComponents(
        csr_sparse_matrix=matrix, index=0, type=tf.float32
    )
    return [component.numpy().tolist() for component in components]


def test_csr_tensors_are_canonical_on_a_gpu(monkeypatch):
    monkeypatch.setattr(propagation, "uses_gpu", lambda: True)
    columns, values = [2, 0, 2, 1, 0], [1.0, 2.0, 4.0, 8.0, 16.0]
    entries = ([0, 0, 0, 2, 2], columns, values, [3, 3])
    matrix, transpose = propagation.make_csr_with_transpose(*map(tf.constant, entries))
    assert get_csr_components(matrix) == [[0, 2, 2, 4], [0, 2, 0, 1], [2, 5, 16, 8]]
    assert get_csr_components(transpose) == [[0, 2, 3, 4], [0, 2, 2, 0], [2, 16, 8, 5]]
    constant = propagation.make_constant_csr(sparse.csr_array((values, columns, [0, 3, 3, 5])))
    assert get_csr_components(constant) == get_csr_components(matrix)


@pytest.mark.parametrize(
    ("initializer", "std", "bound"),
    [("normal", 0.1, None), ("xavier", (2 / 600) ** 0.5, 0.1)],
)
def test_initializer_sets_the_distribution_of_the_tables(initializer, std, bound):
    encoder_class = ENCODERS.load("mf")
    encoder = encoder_class(
        make_interactions(np.eye(500, 2)), encoder_class.Settings(dim=100, initializer=initializer)
    )
    table = encoder.user_table.numpy()
    assert (table.mean(), table.std()) == pytest.approx((0, std), abs=0.002)
    assert bound is None or np.abs(table).max() == pytest.approx(bound, rel=1e-3)


def test_ngcf_drops_messages_in_training_and_keeps_its_weights():
    encoder = make_encoder("ngcf", layers=1, dropout=0.5)[0]
    dropped = [encoder.embed(training=True).users[:, 3:] == 0 for _ in range(40)]
    assert np.mean(dropped) == pytest.approx(0.5, abs=0.08)
    assert len(encoder.get_weights()) == 4


@pytest.mark.parametrize("dim", [2, 6])
def test_svd_initializer_uses_singular_vectors_with_a_random_fallback(dim):
    clicks = np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0], [1, 1, 1], [0, 0, 1]])
    encoder_class, rank, clicked = ENCODERS.load("pinsage"), min(dim, 3), [0, 1, 3, 4]
    svd, normal = (
        encoder_class(make_interactions(clicks), encoder_class.Settings(dim=dim, initializer=name))
        for name in ("svd", "normal")
    )
    degrees = np.outer(clicks[clicked].sum(axis=1), clicks.sum(axis=0))
    left, _, right = np.linalg.svd(clicks[clicked] / np.sqrt(degrees))
    expected = 0.01 * rank * normalize_rows(left[:, :rank]) @ normalize_rows(right[:rank].T).T
    users, items = svd.get_weights()[:2]
    np.testing.assert_allclose(users[clicked, :rank] @ items[:, :rank].T, expected, atol=1e-6)
    np.testing.assert_array_equal(users[2], normal.user_table[2])
    np.testing.assert_array_equal(items[:, rank:], normal.item_table[:, rank:])
    # A resumed run is built with "normal", and must take the same random walks.
    assert (svd.pooling.to_users != normal.pooling.to_users).nnz == 0


def test_lightgcn_in_column_blocks(monkeypatch):
    monkeypatch.setattr(column_blocks, "BLOCK_WIDTH", 1)
    monkeypatch.setattr(column_blocks, "MIN_TABLE_VALUES", 0)
    encoder, x = make_encoder("lightgcn", layers=2)
    upstream = np.random.default_rng(1).standard_normal(x.shape, np.float32)

    @tf.function(autograph=False)
    def propagate():
        with tf.GradientTape() as tape:
            embeddings = encoder.embed()
            nodes = tf.concat([embeddings.users, embeddings.items], axis=0)
        gradients = tape.gradient(nodes, [encoder.user_table, encoder.item_table], upstream)
        return nodes, tf.concat(gradients, axis=0), embeddings.layers()[1]

    expected = x + A @ x + A @ A @ x, upstream + A @ upstream + A @ A @ upstream, (A @ x)[5:]
    for actual_values, expected_values in zip(propagate(), expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values, atol=1e-5)
    operations = propagate.get_concrete_function().graph.get_operations()
    assert "Split" in {operation.type for operation in operations}
