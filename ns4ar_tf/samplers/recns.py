"""RecNS (Yang et al., 2022): 3-hop negatives, assisted by the positive and by shown items."""

from functools import cached_property

import numpy as np
from numba import uint32

from ns4ar_tf.backend import tf
from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.samplers.base import Proposal, Sampler
from ns4ar_tf.samplers.exposure import compute_amplification, select_shown_item
from ns4ar_tf.samplers.settings import RecNSSettings
from ns4ar_tf.samplers.step import Choice, Step
from ns4ar_tf.sparse_rows import CsrStructure, draw_present, get_csr_structure
from ns4ar_tf.utils.kernels import compile_kernel

_FREQUENCY_SAMPLE_SIZE = 2**16
_DRAW_COST = 8  # in edges visited


class RecNS(Sampler):
    Settings = RecNSSettings

    @cached_property
    def item_weights(self) -> np.ndarray:
        """Estimated from a sample of draws: in sparse data, 3-hop items tend to be popular."""
        data, rng = self.data, np.random.default_rng([self.context.seed, 1])
        users = get_row_indices(data.clicks)
        users = rng.permutation(users[data.activity[users] < data.n_items])[:_FREQUENCY_SAMPLE_SIZE]
        drawn = self.draw(users, users, rng)["candidates"]
        return 1.0 + np.bincount(drawn.ravel(), minlength=data.n_items)

    @cached_property
    def _clickers(self) -> CsrStructure:
        """Each item's users, most active first, so that a search for a peer usually ends early."""
        clickers = self.data.clickers
        order = np.lexsort((-self.data.activity[clickers.indices], get_row_indices(clickers)))
        return clickers.indptr, clickers.indices[order]

    def propose(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        edges = get_csr_structure(self.data.clicks), self._clickers
        order = np.argsort(users, kind="stable")
        return {"candidates": _draw_three_hop(users, order, self.settings.candidates, *edges, rng)}

    def draw(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        # The overlap is with the final candidates: users with no 3-hop item get uniform ones.
        candidates = super().draw(users, items, rng)["candidates"]
        shown = draw_present(self.data.shown, users, candidates.shape[1], rng)
        shown = np.where(shown < 0, candidates, shown)
        beta = compute_amplification(_find_overlap(shown, candidates))
        return {"candidates": candidates, "shown": shown, "beta": beta}

    def select(self, step: Step) -> Choice:
        candidates, k = step.batch["candidates"], self.settings.negatives
        positives = step.item_vectors(step.items) * step.embeddings.scale
        queries = tf.stack([step.user_vectors, positives], axis=1)
        similarities = tf.matmul(queries, step.item_vectors(candidates), transpose_b=True)
        user_scores, positive_scores = tf.unstack(tf.stop_gradient(similarities), axis=1)
        mixing_weight = step.uniform([tf.shape(candidates)[0], 1])
        logits = tf.sigmoid(mixing_weight * user_scores + (1 - mixing_weight) * positive_scores)
        logits += step.gumbel(tf.shape(logits))
        slots = tf.math.top_k(logits, candidates.shape[1]).indices[:, :k]  # sorting all is faster
        negatives, negative_scores = (
            tf.gather(x, slots, batch_dims=1) for x in (candidates, user_scores)
        )
        scores, shown = step.score(negatives, negative_scores), step.score(select_shown_item(step))
        merged = (1 - 1 / k) * scores[:, :1] + shown / k
        return Choice(negatives, (1 - 1 / k) * scores + merged / k)


@compile_kernel
def _find_overlap(shown: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    overlap = np.zeros(shown.shape, np.bool_)
    for example in range(len(shown)):
        for slot in range(shown.shape[1]):
            matches = 0
            for other in range(candidates.shape[1]):
                matches += candidates[example, other] == shown[example, slot]
            overlap[example, slot] = matches > 0
    return overlap


@compile_kernel
def _draw_three_hop(
    users: np.ndarray,
    order: np.ndarray,
    count: int,
    clicks: CsrStructure,
    clickers: CsrStructure,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw [B, count] items uniformly from each user's 3-hop items; -1 if there are none.

    Storing these items would take users × items memory, so the kernel uses rejection sampling: an
    item is accepted if a peer (a user with a click in common) clicked it. Once that has cost as
    much as enumerating the 3-hop items would, it enumerates them, which bounds the run time.
    """
    n_users, n_items = len(clicks[0]) - 1, len(clickers[0]) - 1
    drawn = np.full((len(users), count), -1, np.int32)
    peer_visited_by, peers = np.full(n_users, -1, np.int32), np.empty(n_users + 1, np.int32)
    item_visited_by = np.full(n_items, -1, np.int32)
    three_hop_items = np.empty(n_items + 1, np.int32)
    previous_user = n_peers = n_three_hop = edge_budget = -1
    for example in order:
        user = users[example]
        if user != previous_user:
            previous_user, n_peers, n_three_hop = user, 0, -1
            for item in clicks[1][clicks[0][user] : clicks[0][user + 1]]:
                item_visited_by[item] = user
                for peer in clickers[1][clickers[0][item] : clickers[0][item + 1]]:
                    peers[uint32(n_peers)] = peer
                    n_peers += peer_visited_by[uint32(peer)] != user
                    peer_visited_by[uint32(peer)] = user
            edge_budget = n_peers * len(clicks[1]) // n_users
        slot = 0
        while slot < count and edge_budget > 0:
            item, edge_budget = uint32(rng.random() * n_items), edge_budget - _DRAW_COST
            if item_visited_by[item] != user:
                for index in range(clickers[0][item], clickers[0][item + 1]):
                    edge_budget -= 1
                    if peer_visited_by[uint32(clickers[1][uint32(index)])] == user:
                        drawn[example, slot] = item
                        slot += 1
                        break
        if slot < count and n_three_hop < 0:
            n_three_hop = 0
            for peer in peers[:n_peers]:
                for item in clicks[1][clicks[0][peer] : clicks[0][peer + 1]]:
                    three_hop_items[uint32(n_three_hop)] = item
                    n_three_hop += item_visited_by[uint32(item)] != user
                    item_visited_by[uint32(item)] = user
        while slot < count and n_three_hop > 0:
            drawn[example, slot] = three_hop_items[int(rng.random() * n_three_hop)]
            slot += 1
    return drawn
