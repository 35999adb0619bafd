"""Impressions that say nothing about clicks must not raise the reported accuracy."""

import numpy as np
import pandas as pd
import pytest

USER_COUNT, ITEM_COUNT, CLICK_COUNT, K = 600, 60, 10, 10


@pytest.mark.parametrize(("seed", "shows_clicked_pairs"), [(0, False), (1, True)])
def test_random_impressions_leave_random_clicks_unpredictable(
    make_recommender, seed, shows_clicked_pairs
):
    rng = np.random.default_rng(seed)
    is_clicked = rng.random((USER_COUNT, ITEM_COUNT)).argsort(axis=1) < CLICK_COUNT
    is_shown = (rng.random(is_clicked.shape) < 0.7) & (shows_clicked_pairs | ~is_clicked)
    log = pd.concat(
        pd.DataFrame(np.argwhere(mask), columns=["user", "item"]).assign(click=label)
        for label, mask in ((1, is_clicked), (0, is_shown))
    )
    model = make_recommender(cutoffs=K, serve=False).fit(log)
    # One test click among 51 ranked items. The standard error over 600 users is 0.016. A model
    # that could tell that no test click was shown would rank 16 items, and score above 0.6.
    assert model.metrics["test"][f"recall@{K}"] == pytest.approx(K / 51, abs=0.05)
