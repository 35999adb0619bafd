"""GRU4Rec's query encoder (Hidasi et al., 2016) as a signal: `--signals=all,examples.gru.GRU`."""

import numpy as np

import ns4ar_tf as ns


class GRU(ns.SequenceSignal):
    """A gated recurrent unit over the latest clicks. Its last state is the query."""

    label = "GRU"

    def make_parameters(self, dim, rng):
        return {
            "gate_kernel": rng.normal(0, dim**-0.5, (2 * dim, 2 * dim)),
            "gate_bias": np.zeros(2 * dim),
            # The identity makes the initial state a moving average of the clicks' vectors.
            "input_kernel": np.eye(dim),
            "recurrent_kernel": np.zeros((dim, dim)),
        }

    @staticmethod
    def encode_sequences(xp, parameters, vectors, mask):
        _, length, dim = vectors.shape
        state = xp.zeros_like(vectors[:, 0])
        for position in reversed(range(length)):  # from the oldest click to the latest
            inputs = vectors[:, position]
            logits = xp.concatenate([inputs, state], axis=1) @ parameters["gate_kernel"]
            gates = 0.5 + 0.5 * xp.tanh(0.5 * (logits + parameters["gate_bias"]))  # the sigmoid
            update, reset = gates[:, :dim], gates[:, dim:]
            recurrent = reset * (state @ parameters["recurrent_kernel"])
            candidate = xp.tanh(inputs @ parameters["input_kernel"] + recurrent)
            state = state + mask[:, position, None] * update * (candidate - state)
        return state
