"""One query is ranked in NumPy, and a batch by SciPy and the kernels."""

import pandas as pd
import pytest

from ns4ar_tf.ranking import single_query


@pytest.mark.parametrize("max_comparisons", [0, 10**6])
@pytest.mark.parametrize(("repeats", "has_timestamps"), [(False, False), (True, True)])
def test_one_query_gets_the_list_that_it_gets_in_a_batch(
    make_reranked_recommender, repeats, has_timestamps, max_comparisons, monkeypatch
):
    monkeypatch.setattr(single_query, "_MAX_COMPARISONS", max_comparisons)
    model = make_reranked_recommender(repeats, has_timestamps)
    users, histories = ["u1", "u2", "new", "viewer"], {"u2": ["i3"], "new": ["i4", "i5", "i4"]}
    histories["viewer"] = ["i6"]
    events = {"u2": ["buy"], "new": ["buy", "view", "buy"], "viewer": ["view"]}
    for rules in ({}, {"max_per": "genres:3"}, {"candidates": ["i7", "i8", "i9"]}):
        options = {"k": 20, "histories": histories, "history_events": events, **rules}
        actual = pd.concat([model.recommend(user, **options) for user in users], ignore_index=True)
        pd.testing.assert_frame_equal(actual, model.recommend(users, **options), atol=1e-4)
