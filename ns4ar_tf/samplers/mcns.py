"""MCNS (Yang et al., 2020): Metropolis-Hastings towards p(item) ∝ σ(score)^α."""

import numpy as np

from ns4ar_tf.backend import tf
from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.samplers.base import Proposal, Sampler
from ns4ar_tf.samplers.settings import MCNSSettings
from ns4ar_tf.samplers.step import Choice, Step
from ns4ar_tf.sparse_rows import CsrStructure, get_csr_structure
from ns4ar_tf.utils.kernels import compile_kernel


class MCNS(Sampler):
    """Runs one Markov chain per batch slot, and continues it in the next batch."""

    Settings = MCNSSettings
    remembers_items = True

    def setup(self) -> None:
        clicks = self.data.clicks
        edges = get_csr_structure(clicks), get_csr_structure(self.data.clickers)
        self._neighbours = tf.constant(find_depth_first_items(*edges, self.settings.search_size))
        keys = get_row_indices(clicks).astype(np.int64) * self.data.n_items + clicks.indices
        self._click_keys = tf.constant(np.append(keys, np.iinfo(np.int64).max))
        self._activity = tf.constant(self.data.activity, tf.float32)
        self.states = self.add_state("states", (self.context.batch_size,), "int32")

    def propose(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        return {"candidates": self.unclicked(users, self.settings.chain_steps + 1, rng)}

    def select(self, step: Step) -> Choice:
        uniform_items, search_size = step.batch["candidates"], self.settings.search_size
        chain_steps = self.settings.chain_steps
        noise = step.uniform([chain_steps, 3, tf.shape(uniform_items)[0]])
        uniform_probability = 1 / (self.data.n_items - tf.gather(self._activity, step.users))

        def compute_log_density(items: tf.Tensor) -> tf.Tensor:
            return self.settings.target_power * tf.math.log_sigmoid(step.peek(items[:, None])[:, 0])

        def compute_proposal_probability(origin: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
            """Twice the probability that `origin` proposes `target`."""
            matches = tf.gather(self._neighbours, origin) == target[:, None]
            return uniform_probability + tf.reduce_mean(tf.cast(matches, tf.float32), axis=1)

        def advance_chains(iteration: tf.Tensor, state: tf.Tensor, log_density: tf.Tensor) -> tuple:
            mixture_noise, neighbour_noise, threshold = tf.unstack(noise[iteration])
            neighbour = tf.gather_nd(
                self._neighbours,
                tf.stack([state, tf.cast(neighbour_noise * search_size, tf.int32)], 1),
            )
            proposed = tf.where(mixture_noise < 0.5, uniform_items[:, iteration + 1], neighbour)
            proposed_log_density = compute_log_density(proposed)
            acceptance_ratio = (
                tf.exp(proposed_log_density - log_density)
                * compute_proposal_probability(proposed, state)
                / compute_proposal_probability(state, proposed)
            )
            accept = (threshold < acceptance_ratio) & ~self._is_clicked(step.users, proposed)
            return (
                iteration + 1,
                tf.where(accept, proposed, state),
                tf.where(accept, proposed_log_density, log_density),
            )

        # The chain's state may be an item that the slot's new user clicked.
        previous_states = tf.convert_to_tensor(self.states)
        initial_states = tf.where(
            self._is_clicked(step.users, previous_states), uniform_items[:, 0], previous_states
        )
        _, state, _ = tf.while_loop(
            lambda iteration, *_: iteration < chain_steps,
            advance_chains,
            (0, initial_states, compute_log_density(initial_states)),
        )
        self.states.assign(state)
        return step.choose(state[:, None])

    def _is_clicked(self, users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
        keys = tf.cast(users, tf.int64) * self.data.n_items + tf.cast(items, tf.int64)
        return tf.gather(self._click_keys, tf.searchsorted(self._click_keys, keys)) == keys


@compile_kernel
def find_depth_first_items(
    clicks: CsrStructure, clickers: CsrStructure, search_size: int
) -> np.ndarray:
    """Return the first [items, search_size] items of a depth-first search from each item.

    Args:
        clicks: The CSR structure of the users × items clicks.
        clickers: The CSR structure of their transpose.
        search_size: The number of items per row. A shorter result is repeated cyclically.
    """
    n_users, n_items = len(clicks[0]) - 1, len(clickers[0]) - 1
    neighbours = np.empty((n_items, search_size), np.int32)
    visited_by = np.full((2, max(n_users, n_items)), -1, np.int32)  # items, then users
    path, cursors = np.empty(2 * search_size + 2, np.int32), np.empty(2 * search_size + 2, np.int64)
    for origin in range(n_items):
        visited_by[0, origin], path[0], cursors[0] = origin, origin, clickers[0][origin]
        neighbours[origin, 0] = origin
        depth = count = 0
        while depth >= 0 and count < search_size:
            side = 1 - depth % 2  # of the next node
            edges = clickers if side else clicks
            if cursors[depth] == edges[0][path[depth] + 1]:
                depth -= 1
                continue
            node = edges[1][cursors[depth]]
            cursors[depth] += 1
            if visited_by[side, node] != origin:
                visited_by[side, node] = origin
                depth += 1
                path[depth], cursors[depth] = node, (clicks if side else clickers)[0][node]
                if not side:
                    neighbours[origin, count] = node
                    count += 1
        for slot in range(max(count, 1), search_size):
            neighbours[origin, slot] = neighbours[origin, slot - max(count, 1)]
    return neighbours
