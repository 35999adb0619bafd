"""The β-amplified choice of a shown item, which RecNS and NS4AR share."""

import numpy as np

from ns4ar_tf.backend import tf
from ns4ar_tf.samplers.step import Step, select_hardest


def compute_amplification(overlap: np.ndarray) -> np.ndarray:
    """Return β [B, M]: the row's count of true values where `overlap` is true, otherwise 1."""
    return np.where(overlap, overlap.sum(axis=1, keepdims=True), 1).astype(np.float32)


def select_shown_item(step: Step) -> tf.Tensor:
    """Return the shown item [B, 1] of `step` that maximises σ(β·score).

    The argmax is taken on the logits, because σ saturates and produces ties.
    """
    shown = step.batch["shown"]
    return select_hardest(shown, step.batch["beta"] * step.peek(shown))
