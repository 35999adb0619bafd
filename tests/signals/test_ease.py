"""The block solver of EASE, against a ridge regression of each item."""

import numpy as np
import pytest
from scipy import linalg, sparse
from sklearn.linear_model import Ridge

from ns4ar_tf.data import Interactions
from ns4ar_tf.signals import ease


@pytest.fixture
def clicks(monkeypatch):
    """Four disjoint communities of six items, and one item without clicks, in random order."""
    monkeypatch.setattr(ease, "MAX_EXACT_ITEMS", 10)
    monkeypatch.setattr(ease, "MAX_BLOCK_TARGETS", 2)
    monkeypatch.setattr(ease, "MAX_BLOCK_ITEMS", 6)
    monkeypatch.setattr(ease, "POPULAR_ITEM_COUNT", 5)
    rng = np.random.default_rng(0)
    communities = [rng.random((20, 6)) < 0.6 for _ in range(4)]
    return rng.permutation(linalg.block_diag(*communities, [[0]]), axis=1).astype(np.float32)


def fit_weights(clicks):
    data = Interactions.from_matrices(sparse.csr_array(clicks))
    return ease.EASE(data).fit(ridge=3).matrix.toarray()


def test_blocks_that_cover_each_community_give_the_exact_weights(clicks):
    actual = fit_weights(clicks)
    for item in range(clicks.shape[1]):
        others = np.delete(clicks, item, axis=1)
        expected = Ridge(3, fit_intercept=False).fit(others, clicks[:, item]).coef_
        np.testing.assert_allclose(actual[:, item], np.insert(expected, item, 0), atol=1e-5)


def test_each_item_keeps_its_largest_absolute_weights(clicks, monkeypatch):
    exact = fit_weights(clicks)
    monkeypatch.setattr(ease, "MAX_WEIGHTS_PER_ITEM", 2)
    monkeypatch.setattr(ease, "MAX_WEIGHTS_PER_POPULAR_ITEM", 2)
    is_largest = np.abs(exact) >= np.sort(np.abs(exact), axis=0)[-2]
    np.testing.assert_allclose(fit_weights(clicks), exact * is_largest, atol=1e-6)


def test_popular_items_get_weights_from_outside_their_block(clicks, monkeypatch):
    monkeypatch.setattr(ease, "MAX_BLOCK_ITEMS", 5)  # one item of each community is outside
    monkeypatch.setattr(ease, "POPULAR_ITEM_COUNT", 0)
    block_weights = fit_weights(clicks)
    monkeypatch.setattr(ease, "POPULAR_ITEM_COUNT", 25)
    added = fit_weights(clicks) - block_weights
    sources, targets = np.nonzero(np.abs(added) > 1e-6)
    assert len(targets) == len(set(targets)) == 24
    residuals = clicks - clicks @ block_weights
    for source, target in zip(sources, targets, strict=True):
        expected = Ridge(3, fit_intercept=False).fit(clicks[:, [source]], residuals[:, target])
        assert added[source, target] == pytest.approx(expected.coef_.item(), abs=1e-5)
