"""Initial values of the embedding tables."""

import numpy as np
from threadpoolctl import threadpool_limits

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.encoders.propagation import normalize_edges

_NORMAL_STD = np.float32(0.1)


def make_initial_tables(
    initializer: str, data: Interactions, dim: int, rng: np.random.Generator, seed: int
) -> list[np.ndarray]:
    """Return the initial user table and item table.

    Args:
        initializer: "normal", "xavier" or "svd". "svd" advances `rng` exactly as "normal" does.
        data: The training interactions.
        dim: The embedding dimension.
        rng: The random number generator.
        seed: Seeds the randomized SVD.
    """
    shapes = [(data.n_users, dim), (data.n_items, dim)]
    if initializer == "xavier":
        return [_draw_xavier(shape, rng) for shape in shapes]
    tables = [rng.standard_normal(shape, np.float32) * _NORMAL_STD for shape in shapes]
    if initializer == "svd":
        _write_singular_vectors(data, seed, tables)
    return tables


def _draw_xavier(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    bound = np.float32(np.sqrt(6 / sum(shape)))
    return (2 * rng.random(shape, np.float32) - 1) * bound


def _write_singular_vectors(data: Interactions, seed: int, tables: list[np.ndarray]) -> None:
    """Overwrite `tables` with the normalised graph's singular vectors, at a random row's norm.

    Nodes without clicks, and columns beyond the rank, stay random: zeros would get no gradient.
    """
    from sklearn.utils.extmath import randomized_svd

    users, items = tables
    rank = min(users.shape[1], data.n_users, data.n_items)
    graph = normalize_edges(data).to_users
    with threadpool_limits(1):  # otherwise rounding depends on the thread count
        left, _, right = randomized_svd(graph, rank, n_iter=4, random_state=seed)
    sides = (users, left, data.activity), (items, right.T, data.popularity)
    for table, vectors, degrees in sides:
        norms = np.linalg.norm(vectors, axis=1)
        rows = (degrees > 0) & (norms > 0)
        table[rows, :rank] = vectors[rows] / norms[rows, None] * (_NORMAL_STD * np.sqrt(rank))
