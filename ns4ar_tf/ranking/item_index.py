"""An index of the weighted sum's item vectors. It is stored as arrays, and searched by faiss."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from scipy import linalg

from ns4ar_tf.utils.extras import require_extra

FORMAT = 1  # covers the layout of `flattening.py`
_TRAINING_ITEMS_PER_CLUSTER = 64


def import_faiss() -> Any:
    """The module. Raises `InputError` if the extra is not installed."""
    with require_extra("approximate", "Approximate search"):
        return import_module("faiss")


@dataclass(frozen=True, eq=False)
class ItemIndex:
    """Finds the items whose inner products with a query are about the largest.

    Args:
        content: A serialised faiss index, whose ids are item indices.
        query_map: [d, the index's dimension], which multiplies a query.
        format: The version of `content` and `query_map`.
    """

    content: np.ndarray
    query_map: np.ndarray
    format: int = FORMAT

    @classmethod
    def build(cls, vectors: np.ndarray, items: np.ndarray, queries: np.ndarray) -> ItemIndex:
        """An index of the rows `items` of `vectors` [items, d], for queries like `queries`."""
        faiss = import_faiss()
        query_map, item_map = _compute_whitening_maps(queries)
        vectors = (vectors @ item_map)[items]
        vectors -= vectors.mean(axis=0)  # shifts all of a query's scores alike
        dim, cluster_count = vectors.shape[1], int(np.sqrt(len(vectors)))
        description = f"IVF{cluster_count},PQ{dim // 2}x4fs"  # 4 bits for each pair of axes
        index = faiss.index_factory(dim, description, faiss.METRIC_INNER_PRODUCT)
        index.cp.max_points_per_centroid = _TRAINING_ITEMS_PER_CLUSTER
        index.cp.min_points_per_centroid = index.pq.cp.min_points_per_centroid = 1  # no warnings
        index.train(vectors)
        index.add_with_ids(vectors, items)
        return cls(faiss.serialize_index(index), query_map)

    def is_readable(self) -> bool:
        """Whether this release and the installed faiss can search it."""
        try:
            return self.format == FORMAT and self._deserialize() is not None
        except RuntimeError:
            return False

    def search(self, queries: np.ndarray, count: int, cluster_share: float) -> np.ndarray:
        """[B, `count`] items for `queries`, padded with -1, in `cluster_share` of the clusters."""
        index = self._deserialize()  # takes milliseconds, and then no threads share `nprobe`
        index.nprobe = max(1, round(cluster_share * index.nlist))
        return index.search(queries @ self.query_map, count)[1]

    def _deserialize(self) -> Any:
        return import_faiss().deserialize_index(np.asarray(self.content))


def _compute_whitening_maps(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maps for queries and for items that keep their products, onto an even number of axes.

    After them an error in any axis of an item harms the scores of such `queries` about equally.
    """
    eigenvalues, axes = linalg.eigh(queries.T.astype(float) @ queries / len(queries))
    roots = np.sqrt(eigenvalues + 1e-4 * eigenvalues.mean())
    dim = len(roots) + len(roots) % 2
    rotation = linalg.qr(np.random.default_rng(0).standard_normal((dim, dim)))[0][: len(roots)]
    query_map, item_map = axes / roots @ rotation, axes * roots @ rotation
    return query_map.astype(np.float32), item_map.astype(np.float32)
