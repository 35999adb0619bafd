"""Matching, counting and dating later events, without training."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.data.events import Events
from ns4ar_tf.data.repeated_events import find_repeated_events
from ns4ar_tf.data.table import IMPRESSION, InteractionTable
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.runs.updates.incremental import IncrementalData

DAY = 86_400


def make_event(time):
    timestamp = pd.Timestamp(f"2024-05-{time}").timestamp() if time else np.nan
    return InteractionTable.from_pairs([0], [0], [timestamp])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("01 10:20:45.7", "01 10:20:45", True),
        ("01 10:20:45.7", "01 10:20:46", True),
        ("01 10:20:45", "01 10:20", True),
        ("01 10:20:45", "01 10:21", True),
        ("01 10:20:45", "01 10:00", True),
        ("01 23:20:45", "01", True),
        ("01 10:20:45", None, True),
        ("01 10:20:45", "01 10:20:46", False),
        ("01 10:20", "01 10:21", False),
        ("01 23:20:45", "02", False),
        ("01", "02", False),
    ],
)
def test_event_is_recognised_at_another_resolution(first, second, expected):
    first, second = make_event(first), make_event(second)
    assert find_repeated_events(first, second) == find_repeated_events(second, first) == [expected]
    impression = replace(first, event_types=np.array([IMPRESSION], np.uint8))
    assert not find_repeated_events(impression, second).any()


def test_positions_in_a_history_are_matched_exactly():
    known, table = (InteractionTable.from_pairs([0, 0], [0, 0], t) for t in ([0, 60], [1, 60]))
    assert find_repeated_events(table, known).tolist() == [False, True]


def test_pending_event_rejoins_its_basket():
    def load_events(*rows):
        frame = pd.DataFrame(rows, columns=["user", "item", "order"])
        return ns.load(frame, basket_column="order")

    known = load_events(("a", "x", 1), ("b", "x", 2))
    users, items = Vocabulary("user", known.user_ids), Vocabulary("item", known.item_ids)
    data, pending_events = known.interactions(), None
    for events in (load_events(("c", "x", 3), ("c", "y", 3)), load_events(("a", "y", 4))):
        result = IncrementalData.from_dataset(users, items, data, events, pending_events, 2)
        users, items, data = result.users, result.items, result.after
        pending_events = result.pending_events
    assert len(pending_events.table) == 0 and result.is_new.sum() == 1
    assert users.ids[data.table.users].tolist() == ["a", "a", "b", "c", "c"]
    assert len(set(data.table.baskets)) == 4 and data.table.baskets[3] == data.table.baskets[4]


@pytest.mark.parametrize(
    ("event_count", "gap_days", "moves_clock"),
    [(5, 10_000, False), (5, 20, False), (30, 30, False), (100, 10, True), (1, 0.1, True)],
)
def test_only_enough_events_move_the_clock(event_count, gap_days, moves_clock):
    times = 1.7e9 + np.linspace(0, 60 * DAY, 6000)  # 100 a day
    later_time = times[-1] + gap_days * DAY
    all_times = np.append(times, np.full(event_count, later_time))
    indices = np.zeros(len(all_times), np.int32)
    expected = later_time if moves_clock else times[-1]
    assert Events(indices, indices, all_times, 1).current_time == expected
