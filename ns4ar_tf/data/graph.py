"""Converts to and from bipartite NetworkX graphs."""

from typing import Any

import networkx as nx

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.errors import InputError

NODE_TYPES = ("user", "item")


def convert_to_graph(interactions: Interactions) -> nx.Graph:
    """Every ("user", row) and ("item", column) as a node, and every click as an edge."""
    users = [("user", row) for row in range(interactions.n_users)]
    items = [("item", column) for column in range(interactions.n_items)]
    graph = nx.Graph()
    graph.add_nodes_from(users, bipartite=0)
    graph.add_nodes_from(items, bipartite=1)
    pairs = zip(get_row_indices(interactions.clicks), interactions.clicks.indices, strict=True)
    graph.add_edges_from((users[row], items[column]) for row, column in pairs)
    return graph


def read_graph(graph: nx.Graph) -> tuple[list[dict[str, Any]], list[Any], list[Any]]:
    """A record per edge with its attributes, all users and all items, in the caller's ids."""
    nodes = {node: _parse_node(node, side) for node, side in graph.nodes(data="bipartite")}
    edges = []
    for first, second, attributes in graph.edges(data=True):
        endpoints = dict([nodes[first], nodes[second]])
        if len(endpoints) < 2:
            raise InputError(
                f"The graph joins {first!r} and {second!r}, which are both {nodes[first][0]}s. "
                "Every edge must join a user and an item."
            )
        edges.append(attributes | endpoints)
    users, items = (
        [name for side, name in nodes.values() if side == node_type] for node_type in NODE_TYPES
    )
    return edges, users, items


def _parse_node(node: Any, bipartite: Any) -> tuple[str, Any]:
    if isinstance(node, tuple) and len(node) == 2 and node[0] in NODE_TYPES:
        return node[0], node[1]
    if bipartite not in (0, 1):
        raise InputError(
            f"The graph's node {node!r} is neither a user nor an item. "
            "Set its attribute `bipartite` to 0 for a user or 1 for an item."
        )
    return NODE_TYPES[int(bipartite)], node
