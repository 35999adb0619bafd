"""The share of real days that pass the update's gate, and of corrupted days that it rejects.

    python -m experiments.gate

Each day is checked against the days before it. Nothing is trained. The corruptions are simulated.
"""

from dataclasses import replace

import numpy as np

import ns4ar_tf as ns
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import concatenate_tables
from ns4ar_tf.data.validation import DAY_SECONDS
from ns4ar_tf.runs.updates.gate import check_events

LOGS = ("online-retail", "tafeng/log.csv.gz", "globo")
MIN_HISTORY_DAYS = 4  # with fewer, the gate has no limits
CORRUPTION_STRIDE = 3  # every third day is also corrupted


def corrupt_day(day, shape):
    """Faulty exports of `day` by name. New ids follow the `shape` of the log."""
    return {
        "10 times the events": concatenate_tables([day] * 10),
        "other user ids": replace(day, users=day.users + shape[0]),
        "other item ids": replace(day, items=day.items + shape[1]),
        "one user id": replace(day, users=np.zeros_like(day.users)),
    }


def measure_log(name):
    """Prints the days of the log `name` that are rejected, and the rates."""
    dataset = ns.load(name, warn=False)
    table = dataset.table.select_rows(dataset.table.is_click).sort()
    shape, days = tuple(2 * size for size in dataset.shape), table.timestamps // DAY_SECONDS
    rejections = {}
    for index, day in enumerate(np.unique(days)[MIN_HISTORY_DAYS:]):
        before, events = (
            Interactions(table.select_rows(days < day), shape),
            table.select_rows(days == day),
        )
        variants = corrupt_day(events, dataset.shape) if index % CORRUPTION_STRIDE == 0 else {}
        for label, variant in ({"real": events} | variants).items():
            violations = check_events(variant, before, before.events.current_time, [])["violations"]
            rejections.setdefault(label, []).append(bool(violations))
            if violations and label == "real":
                print(f"{name}, {np.datetime64(int(day), 'D')}: {' '.join(violations)}")
    for label, outcomes in rejections.items():
        print(f"{name}, {label}: {sum(outcomes)} of {len(outcomes)} days are rejected")


if __name__ == "__main__":
    for log_name in LOGS:
        measure_log(log_name)
