"""Decides when an update only folds its clicks into the trained signals.

A warm start passes over the whole log at least once, and builds every user's regions. On a large
log it therefore waits until a share of the clicks is new, so its cost per new click is bounded.
"""

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.persistence.schema import UpdateState
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.signals import POPULARITY

MIN_CLICKS = 1_000_000  # a smaller log trains in seconds, and so at each update
MAX_UNTRAINED_SHARE = 0.01


def should_defer_training(model: ServingModel, state: UpdateState, data: Interactions) -> bool:
    """Whether the trained signals of `model` and `state` lack only a few clicks of `data`."""
    return (
        bool(state.warm_start_states)
        and POPULARITY in state.signal_options  # with --noblend, nothing else learns the clicks
        and model.queries.history.table.partitions is None
        and data.click_count >= MIN_CLICKS
        and count_untrained_clicks(model, state, data) < MAX_UNTRAINED_SHARE * data.click_count
    )


def count_untrained_clicks(model: ServingModel, state: UpdateState, data: Interactions) -> int:
    """The clicks of `data` that the weights in `state`, which belongs to `model`, have not seen."""
    return state.untrained_click_count + data.click_count - model.sampled_history.click_count
