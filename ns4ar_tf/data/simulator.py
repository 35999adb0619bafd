"""A simulated feed with latent user interests and a popularity bias.

The latent space is a circle of length 1. Each item has an arc proportional to its popularity, and
each user's interests are points. An impression is drawn near an interest, or uniformly on the
circle. Its click probability decreases with the distance to the nearest interest.
"""

import numpy as np

from ns4ar_tf.data.dataset import Dataset, ReadReport
from ns4ar_tf.data.table import CLICK, IMPRESSION, InteractionTable
from ns4ar_tf.errors import InputError

INTERESTS_PER_USER = 2
INTEREST_WIDTH = 25  # in items of average popularity; an active user's is wider
PERSONALIZED_SHARE = 0.5  # of the impressions; the others are drawn by popularity alone
MAX_CLICK_RATE, MIN_CLICK_RATE = 0.8, 0.03
DRAWS_PER_CLICK = 6  # enough for most users to reach their number of clicks
USER_BATCH_SIZE = 4096


def simulate(
    users: int = 2000, items: int = 1500, clicks_per_user: float = 25, seed: int = 0
) -> Dataset:
    """A seeded log of clicks and impressions with times; `.to_frame()` gives it as a table.

    `clicks_per_user` is the target mean; a small catalogue yields fewer. The cost is linear in
    the rows. Items that the feed never showed are not in the log.
    """
    if min(users, items, clicks_per_user) < 1 or seed < 0:
        raise InputError("simulate needs users, items and clicks_per_user ≥ 1, and seed ≥ 0.")
    rng = np.random.default_rng(seed)
    arc_ends = np.cumsum(_draw_zipf_weights(items, 0.7, rng))
    arc_ends /= arc_ends[-1]
    activity = np.clip(
        np.rint(_draw_zipf_weights(users, 0.5, rng) * clicks_per_user), 1, items
    ).astype(int)
    batches = [
        _simulate_feeds(start, activity[start : start + USER_BATCH_SIZE], arc_ends, rng)
        for start in range(0, users, USER_BATCH_SIZE)
    ]
    user, item, is_clicked, times = (
        np.concatenate(column) for column in zip(*batches, strict=True)
    )
    # An item's id must not reveal its latent position.
    item = rng.permutation(items).astype(np.int32)[item]
    is_in_log = np.bincount(item, minlength=items) > 0
    return Dataset(
        "simulated",
        user_ids=np.array([f"u{index}" for index in range(users)], dtype=object),
        item_ids=np.array([f"i{index}" for index in np.flatnonzero(is_in_log)], dtype=object),
        table=InteractionTable(
            user,
            (np.cumsum(is_in_log, dtype=np.int32) - 1)[item],
            np.where(is_clicked, CLICK, IMPRESSION).astype(np.uint8),
            times,
        ),
        reports=(ReadReport(f"simulated with seed {seed}", len(user)),),
    )


def _draw_zipf_weights(size: int, exponent: float, rng: np.random.Generator) -> np.ndarray:
    """Zipf weights with mean 1, in random order. The offset keeps the first few from dominating."""
    weights = (rng.permutation(size) + 10.0) ** -exponent
    return weights / weights.mean()


def _simulate_feeds(
    first_user: int, activity: np.ndarray, arc_ends: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """The columns user, item, is_clicked and feed position, for the users from `first_user` on."""
    item_count = len(arc_ends)
    user = np.repeat(np.arange(len(activity)), activity * DRAWS_PER_CLICK)
    interests = rng.random((len(activity), INTERESTS_PER_USER))[user]
    width = np.maximum(INTEREST_WIDTH, activity)[user] / item_count
    center = interests[np.arange(len(user)), rng.integers(INTERESTS_PER_USER, size=len(user))]
    is_personalized = rng.random(len(user)) < PERSONALIZED_SHARE
    point = np.where(is_personalized, rng.normal(center, width) % 1, rng.random(len(user)))
    item = np.searchsorted(arc_ends, point)

    distance = np.abs((point[:, None] - interests + 0.5) % 1 - 0.5).min(axis=1)
    click_rate = MAX_CLICK_RATE * np.exp(-0.5 * (distance / width) ** 2)
    is_clicked = rng.random(len(user)) < np.maximum(click_rate, MIN_CLICK_RATE)

    # A feed shows an item once, and ends with the user's last click.
    first_rows = np.sort(np.unique(user * item_count + item, return_index=True)[1])
    user, item, is_clicked = user[first_rows], item[first_rows], is_clicked[first_rows]
    feed_start = np.searchsorted(user, np.arange(len(activity)))[user]
    earlier_clicks = np.cumsum(is_clicked) - is_clicked
    keep_mask = earlier_clicks - earlier_clicks[feed_start] < activity[user]
    position = (np.arange(len(user)) - feed_start).astype(np.float64)
    return (
        (user[keep_mask] + first_user).astype(np.int32),
        item[keep_mask],
        is_clicked[keep_mask],
        position[keep_mask],
    )
