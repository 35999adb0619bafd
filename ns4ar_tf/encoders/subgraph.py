"""The paper's neighbour sample S(·): a subgraph for one step.

With neighbour sampling, a step's cost depends on the batch size and not on the graph's size.
"""

import numpy as np
from scipy import sparse

from ns4ar_tf.backend import tf
from ns4ar_tf.encoders.propagation import Edges, Graph, Operator, make_csr_with_transpose

SIDES = ("user", "item")
BATCH_KEYS = tuple(
    f"{name}_{part}" for name in SIDES for part in ("nodes", "edges", "edge_weights")
)


def sample_subgraph(
    edges: Edges,
    seeds: tuple[np.ndarray, np.ndarray],
    hops: int,
    fanout: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Return the sorted nodes, the edges and the edge weights of each side of a sampled graph.

    Edges are [E, 2] indices into the sampled nodes.

    Args:
        edges: The whole graph.
        seeds: The user indices and the item indices to start from.
        hops: The number of hops to expand.
        fanout: The maximum number of neighbours per node.
        rng: The random number generator.
    """
    matrices = (edges.to_users, edges.to_items)
    frontiers = nodes = [np.unique(side).astype(np.int32) for side in seeds]
    sampled_edges: list[list[tuple[np.ndarray, ...]]] = [[], []]
    for _ in range(hops):
        hop_edges = [
            _sample_neighbours(matrices[side], frontiers[side], fanout, rng) for side in (0, 1)
        ]
        frontiers = [np.setdiff1d(hop_edges[1 - side][1], nodes[side]) for side in (0, 1)]
        nodes = [np.sort(np.append(nodes[side], frontiers[side])) for side in (0, 1)]
        for side in (0, 1):
            sampled_edges[side].append(hop_edges[side])

    local_indices = [np.empty(matrix.shape[0], np.int32) for matrix in matrices]
    for side in (0, 1):
        local_indices[side][nodes[side]] = np.arange(len(nodes[side]))
    sample = {}
    for side, name in enumerate(SIDES):
        edge_batches = sampled_edges[side] or [
            _sample_neighbours(matrices[side], nodes[side][:0], fanout, rng)
        ]
        rows, columns, weights = map(np.concatenate, zip(*edge_batches, strict=True))
        order = np.argsort(rows, kind="stable")
        pairs = [local_indices[side][rows[order]], local_indices[1 - side][columns[order]]]
        sample[f"{name}_nodes"] = nodes[side]
        sample[f"{name}_edges"] = np.stack(pairs, axis=1)
        sample[f"{name}_edge_weights"] = weights[order]
    return sample


def _sample_neighbours(
    matrix: sparse.csr_array, nodes: np.ndarray, fanout: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample one edge from each of `fanout` strata of a row, scaled to keep the sum unbiased."""
    degrees = matrix.indptr[nodes + 1] - matrix.indptr[nodes]
    sample_counts = np.minimum(degrees, fanout)
    node_indices = np.repeat(np.arange(len(nodes)), sample_counts)
    strata = np.arange(len(node_indices)) - (np.cumsum(sample_counts) - sample_counts)[node_indices]
    strides = (degrees / np.maximum(sample_counts, 1))[node_indices]
    offsets = ((strata + rng.random(len(node_indices), np.float32)) * strides).astype(np.int64)
    edge_indices = matrix.indptr[nodes][node_indices] + offsets
    weights = (matrix.data[edge_indices] * strides).astype(np.float32)
    return nodes[node_indices], matrix.indices[edge_indices].astype(np.int32), weights


def build_sampled_graph(sample: dict[str, tf.Tensor]) -> Graph:
    """Build the graph from `sample`, the result of `sample_subgraph` as tensors."""
    users, items = (tf.size(sample[f"{side}_nodes"]) for side in SIDES)
    return Graph(_build_operator(sample, "user", items), _build_operator(sample, "item", users))


def _build_operator(batch: dict[str, tf.Tensor], name: str, width: tf.Tensor) -> Operator:
    edges, weights = batch[f"{name}_edges"], batch[f"{name}_edge_weights"]
    shape = tf.stack([tf.size(batch[f"{name}_nodes"]), width])
    return Operator(*make_csr_with_transpose(edges[:, 0], edges[:, 1], weights, shape))
