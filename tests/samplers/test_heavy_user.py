import numpy as np
import pytest

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import make_binary_matrix
from ns4ar_tf.samplers import SAMPLERS
from ns4ar_tf.samplers.base import Context


@pytest.mark.parametrize(
    ("name", "settings"),
    [("ns4ar", {}), ("ns4ar", {"pool": 0, "core_share": 0.5}), ("recns", {}), ("in_batch", {})],
)
def test_a_user_with_100_000_clicks_gets_unclicked_negatives(name, settings):
    rng = np.random.default_rng(0)
    users = np.append(np.zeros(100_000, int), rng.integers(1, 50, 2000))
    items = np.append(np.arange(100_000), rng.integers(90_000, 110_000, 2000))
    data = Interactions.from_matrices(make_binary_matrix(users, items, (50, 110_000)))
    sampler_class = SAMPLERS.load(name)
    sampler = sampler_class(data, sampler_class.Settings(**settings), Context(3000, dim=1))
    proposal = sampler.draw(users[-3000:], items[-3000:], rng)
    if sampler.shares_negatives:
        drawn = np.append(proposal["pool"], proposal["own"][0])[proposal["weights"][0] > 0]
    else:
        drawn = proposal["candidates"][:1000]
    assert drawn.size and drawn.min() >= 100_000
