"""Every pool is an unbiased estimate of its target, at the stated cost."""

import numpy as np
import pytest

from ns4ar_tf.backend import tf
from ns4ar_tf.encoders.base import Embeddings
from ns4ar_tf.errors import InputError
from ns4ar_tf.regions import build
from ns4ar_tf.samplers import SAMPLERS, full, ns4ar
from ns4ar_tf.samplers.base import Context
from ns4ar_tf.samplers.pool import POOL_MASS
from ns4ar_tf.samplers.step import Step
from ns4ar_tf.testing import make_interactions

# The items have 2, 1, 2, 1, 1 and 1 clicks. User 0's queue is 1, 2, 3, user 1's is 3, and user 3
# has none.
DATA = make_interactions(
    [[1, 0, 0, 0, 0, 0], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1]]
)
USERS = np.int32([0, 1, 3])
POPULARITY_WEIGHTS = np.array([[0, 1, 4, 1, 1, 1], [0, 0, 0, 1, 1, 1], [4, 1, 4, 1, 0, 0]])
DAMPING = np.array([[1, 1 / 2, 2 / 3, 3 / 4, 1, 1], [1, 1, 1, 1 / 2, 1, 1], [1] * 6])  # r / (r + 1)


def make_sampler(name, data=DATA, batch_size=1, **settings):
    sampler_class = SAMPLERS.load(name)
    return sampler_class(
        data,
        sampler_class.Settings(**{"popularity_power": 2} | settings),
        Context(batch_size, dim=1),
    )


def sum_item_weights(proposal):
    """Return the total weights [users, items], in units of clicks², which sum to 12."""
    totals = np.zeros((len(proposal["first"]), 6))
    for row, per_user, weights in zip(totals, proposal["own"], proposal["weights"], strict=True):
        np.add.at(row, np.concatenate([proposal["pool"], per_user]), weights)
    return totals * 12 / POOL_MASS


def assert_unbiased(sampler, target):
    rng = np.random.default_rng(0)
    drawn = np.array([sum_item_weights(sampler.draw(USERS, USERS, rng)) for _ in range(1200)])
    standard_error = drawn.std(axis=0) / np.sqrt(len(drawn))
    assert (abs(drawn.mean(axis=0) - target) <= 4 * standard_error + 1e-5).all()
    assert (standard_error <= 0.1 * target).all(), "too few draws to detect a bias"


@pytest.mark.parametrize("name", ["popularity", "popularity_per_user"])
@pytest.mark.parametrize("pool", [3, 6])
def test_pool_weights_items_by_popularity(name, pool):
    assert_unbiased(make_sampler(name, pool=pool), POPULARITY_WEIGHTS)


@pytest.mark.parametrize(("pool", "share"), [(4, 0.25), (5, 0.4), (6, 0.5)])
@pytest.mark.parametrize("max_unshared_size", [0, 32])  # the remainder is shared, or per user
def test_the_stratified_draw_is_unbiased_for_long_short_and_empty_queues(
    pool, share, max_unshared_size, monkeypatch
):
    monkeypatch.setattr(ns4ar, "_MAX_UNSHARED_POOL_SIZE", max_unshared_size)
    sampler = make_sampler("ns4ar", pool=pool, region_share=share, regions=3, half_rank=1)
    assert_unbiased(sampler, POPULARITY_WEIGHTS * DAMPING)


def test_one_negative_is_left_for_the_distant_region():
    assert make_sampler("ns4ar", pool=2, region_share=0.9).strata.count == 1


def test_draw_density_decreases_with_rank():
    strata = make_sampler("ns4ar", pool=4, region_share=0.5, regions=3, half_rank=1).strata
    drawn = strata.draw(np.zeros(20_000, np.int32), np.random.default_rng(0))
    density = np.array([0, 1 / 2 / 51, 2 / 3 / 52, 3 / 4 / 53])  # r / (r + 1) / (r + 50)
    shares = np.bincount(drawn.ravel()) / drawn.size
    np.testing.assert_allclose(shares, density / density.sum(), rtol=0.02)


def test_core_share_changes_the_draws_and_not_the_target():
    settings = {"regions": 3, "half_rank": 1, "core_share": 0.5, "selection": "none"}
    sampler = make_sampler("ns4ar", pool=4, region_share=0.25, **settings)  # the core is one item
    drawn = sampler.strata.draw(np.zeros(20_000, np.int32), np.random.default_rng(0))
    nearest = (1 / 2 / 51) / (1 / 2 / 51 + 2 / 3 / 52 + 3 / 4 / 53)
    assert np.mean(drawn == 1) == pytest.approx(0.5 + 0.5 * nearest, abs=0.01)
    assert_unbiased(sampler, POPULARITY_WEIGHTS * DAMPING)


def test_clicks_are_held_out_only_if_the_core_set_is_used(monkeypatch):
    monkeypatch.setattr(build, "hold_out_clicks", lambda *_: 1 / 0)
    make_sampler("ns4ar", neighbours=7)
    with pytest.raises(ZeroDivisionError):
        make_sampler("ns4ar", neighbours=7, core_share=0.1)


@pytest.mark.parametrize(
    ("name", "settings", "shared", "per_user"),
    [
        ("ns4ar", {"pool": 32}, 0, 32),
        ("ns4ar", {"pool": 256}, 224, 32),
        ("ns4ar", {"pool": 512}, 492, 20),  # as many as a user's clicks
        ("ns4ar", {"pool": 256, "region_share": 0.25}, 192, 64),
        ("ns4ar", {"pool": 256, "region_share": 0}, 256, 0),
        ("ns4ar", {"pool": 700, "region_share": 0.9}, 444, 256),
        ("ns4ar", {"pool": 4096, "region_share": 0.5}, 800, 0),
        ("popularity_per_user", {"pool": 32}, 0, 32),
        ("popularity_per_user", {"pool": 700}, 444, 256),
    ],
)
def test_pool_splits_into_shared_and_per_user_negatives(name, settings, shared, per_user):
    data = make_interactions(np.arange(800) % 40 == np.arange(20)[:, None])
    users = np.int32([5, 5, 2, 5])
    proposal = make_sampler(name, data, **settings).draw(users, users, np.random.default_rng(0))
    assert (proposal["pool"].shape, proposal["own"].shape) == ((shared,), (2, per_user))
    assert proposal["weights"].shape == (2, shared + per_user)


def test_users_are_scored_against_shared_and_per_user_negatives():
    batch = {"users": [3, 3, 1], "items": [4, 5, 0], "epoch": 0, "first": [2, 0], "rows": [1, 1, 0]}
    batch |= {"pool": [1], "own": [[3, 4], [0, 2]], "weights": np.ones((2, 3), np.float32)}
    embeddings = Embeddings(tf.range(4.0)[:, None], 10 * tf.range(6.0)[:, None])
    step = Step({name: tf.constant(value) for name, value in batch.items()}, embeddings)
    choice = make_sampler("ns4ar").select(step)
    assert choice.items.numpy().tolist() == [[1, 3, 4], [1, 0, 2]]
    assert choice.scores.numpy().tolist() == [[10, 30, 40], [30, 0, 60]]


def test_in_batch_divides_by_each_items_frequency():
    users, items = np.int32([0, 2, 2, 3]), np.int32([0, 2, 3, 4])
    proposal = make_sampler("in_batch", popularity_power=0).draw(
        users, items, np.random.default_rng(0)
    )
    # Of 8 clicks, a batch of 4 holds items 0 and 2 once on average, and the others half a time.
    expected = np.array([[0, 0, 1, 2, 2, 0], [1, 0, 0, 0, 2, 0], [1, 0, 1, 2, 0, 0]])
    np.testing.assert_allclose(sum_item_weights(proposal), expected * 12 / 6, rtol=1e-6)


def test_full_is_exact_for_any_pool_size():
    proposal = make_sampler("full", pool=2).draw(USERS, USERS, np.random.default_rng(0))
    np.testing.assert_allclose(sum_item_weights(proposal), POPULARITY_WEIGHTS, rtol=1e-6)


def test_full_refuses_a_step_that_is_too_large(monkeypatch):
    monkeypatch.setattr(full, "MAX_SCORES_PER_STEP", 12)
    with pytest.raises(InputError, match=r"4 × 6 items.*--batch_size=3 "):
        make_sampler("full", batch_size=8)
    make_sampler("full", batch_size=3)


@pytest.mark.parametrize("name", SAMPLERS.built_in)
def test_search_space_is_non_empty_with_valid_bounds(name):
    settings = SAMPLERS.get_settings_class(name)
    assert settings().space()
    for key, values in settings().space().items():
        for value in values if isinstance(values, list) else (values.low, values.high):
            settings(**{key: value})
