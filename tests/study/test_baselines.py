"""The baselines of experiments/accuracy.py, against hand calculations."""

import math

import pandas as pd
import pytest

from experiments import baselines

CLICKS = pd.DataFrame(
    [("a", "x", 0), ("b", "x", 0), ("b", "y", 0), ("b", "y", 7), ("b", "z", 14), ("c", "y", 14)],
    columns=["user", "item", "time"],
).assign(time=lambda frame: pd.to_datetime(frame["time"], unit="D"))


def test_decayed_walk_matches_hand_calculation():
    clicks = CLICKS.astype({"user": "category", "item": "category"})
    parameters = {"mean_life_days": 7, "popularity_power": 0.4}
    (scores,) = [
        row for grid, row in baselines.score_decayed_walk(clicks, [0]) if grid == parameters
    ]
    # From a, two hops reach a and b with 1/2 each. b has three items, aged 14, 7 and 0 days.
    expected = [(1 / 2 + 1 / 6) * math.exp(-2) / 2**0.4, math.exp(-1) / 6 / 2**0.4, 1 / 6]
    assert scores[0] == pytest.approx(expected)


@pytest.mark.parametrize(("repeats", "expected_recall"), [(False, 1), (True, 0)])
def test_clicked_items_are_excluded_unless_repeats(repeats, expected_recall):
    # Over 14 days, y has two users and z has one. c has clicked y.
    score = baselines.score_recent_popularity
    results = baselines.evaluate_baseline_grid(score, CLICKS, {"c": {"z"}}, repeats, k=1)
    (recalls,) = [recalls for grid, recalls in results if grid == {"window_days": 14}]
    assert recalls.tolist() == [expected_recall]
