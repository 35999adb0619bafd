import pickle
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ns4ar_tf.data.table import InteractionTable, concatenate_tables, encode_rows
from ns4ar_tf.data.vocabulary import Vocabulary

INDICES = st.integers(0, 3)
TIMESTAMPS = st.sampled_from([-1.5, 0.0, 2.0, 1.7e9, 1.7e9 + 0.001])
EVENTS = st.lists(st.tuples(INDICES, TIMESTAMPS, INDICES))


def make_table(events):
    users, timestamps, items = np.array(events).reshape(-1, 3).T
    return InteractionTable.from_pairs(users, items, timestamps)


def get_events(table):
    return list(zip(table.users, table.timestamps, table.items, strict=True))


@given(EVENTS, st.sampled_from([1, 3, 1000]))
def test_sort_orders_by_user_time_and_item_and_adds_the_weights_of_equal_rows(events, batch_rows):
    with patch("ns4ar_tf.data.table.BATCH_ROWS", batch_rows):
        table = replace(make_table(events), weights=np.full(len(events), 2, np.float32)).sort()
    counts = Counter(events)
    assert get_events(table) == sorted(counts)
    assert table.weights.tolist() == [2 * counts[event] for event in sorted(counts)]


@given(EVENTS, EVENTS)
def test_merge_sorts_later_rows_in_and_fills_a_column_that_only_they_have(events, later_events):
    later = replace(make_table(later_events), weights=np.full(len(later_events), 3, np.float32))
    table = make_table(events).sort().merge(later)
    weights = Counter(set(events)) + Counter(3 * later_events)
    assert get_events(table) == sorted(weights)
    assert table.weights.tolist() == [weights[event] for event in sorted(weights)]


@given(EVENTS, st.lists(st.integers(-1, 4)))
def test_select_users_renumbers_them_by_position(events, users):
    table = make_table(events).sort().select_users(np.array(users, int))
    assert get_events(table) == [
        (position, timestamp, item)
        for position, selected_user in enumerate(users)
        for user, timestamp, item in sorted(set(events))
        if user == selected_user
    ]


@given(EVENTS, EVENTS)
def test_find_events_in(events, other_events):
    actual = make_table(events).find_events_in(make_table(other_events))
    assert actual.tolist() == [event in other_events for event in events]


def test_row_keys_keep_their_order_beyond_64_bits():
    columns = np.random.default_rng(0).choice([0, 1, 2**31 - 1], (4, 200)).astype(np.int32)
    assert np.array_equal(np.argsort(encode_rows(*columns), stable=True), np.lexsort(columns[::-1]))


def test_concatenated_tables_share_no_basket():
    table = replace(make_table([(0, 0, 0), (0, 0, 1)]), baskets=np.array([0, 1], np.int32))
    actual = concatenate_tables([table, make_table([(1, 0, 0)]), table])
    assert actual.baskets.tolist() == [0, 1, -1, 2, 3]


def test_a_vocabulary_gives_the_same_indices_before_and_after_it_builds_its_hash_table():
    vocabulary = Vocabulary(
        "user", np.array(["7", "8.0", "a", "8", *map(str, range(10, 99))], object)
    )
    for _ in range(5):
        assert vocabulary.find_indices(["7.0", "8.0", "a\0"]).tolist() == [0, 1, -1]
        vocabulary = pickle.loads(pickle.dumps(vocabulary))
