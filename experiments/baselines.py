"""Baselines for the next-fortnight checks, independent of the package's own scorers."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import normalize

DAY = pd.Timedelta(days=1)


def score_recent_popularity(clicks, users):
    """Yields (parameters, scores [users, items]): items ranked by their recent distinct users.

    Args:
        clicks: A DataFrame of time and the categorical columns user and item.
        users: The category codes of the users to score.
    """
    for window_days in (1, 3, 7, 14, 28):
        recent = clicks[clicks["time"] > clicks["time"].max() - window_days * DAY]
        ranking = recent.drop_duplicates(["user", "item"])["item"].cat.codes.value_counts().index
        scores = np.zeros(len(clicks["item"].cat.categories))
        scores[ranking] = np.arange(len(ranking), 0, -1)  # ranks have no ties
        yield {"window_days": window_days}, np.broadcast_to(scores, (len(users), len(scores)))


def score_decayed_walk(clicks, users):
    """Yields (parameters, scores [users, items]) of a random walk user → item → user → item.

    The last hop is weighted by exp(-age / mean_life_days), by the age of the pair's latest click.
    As in RP3β, the result is divided by the item's degree to the power `popularity_power`.

    Args:
        clicks: A DataFrame of time and the categorical columns user and item.
        users: The category codes of the users to score.
    """
    latest = clicks.sort_values("time").drop_duplicates(["user", "item"], keep="last")
    edges = latest["user"].cat.codes, latest["item"].cat.codes
    age_days = ((latest["time"].max() - latest["time"]) / DAY).to_numpy()
    adjacency = sparse.csr_array((np.ones(len(latest)), edges))
    two_hops = normalize(adjacency, "l1")[users] @ normalize(adjacency.T.tocsr(), "l1")
    two_hops = two_hops.toarray() / adjacency.sum(axis=1)
    for mean_life_days in (3.5, 7, 14, 28, 56):
        three_hops = two_hops @ sparse.csr_array((np.exp(-age_days / mean_life_days), edges))
        for power in (0, 0.2, 0.4, 0.6):
            parameters = {"mean_life_days": mean_life_days, "popularity_power": power}
            yield parameters, three_hops / adjacency.sum(axis=0) ** power


def evaluate_baseline_grid(score, clicks, targets, repeats, k=20):
    """A list of (parameters, Recall@k of each user in `targets`), one per parameter combination.

    Args:
        score: `score_recent_popularity` or `score_decayed_walk`.
        clicks: The training clicks: a DataFrame of user, item and time.
        targets: The set of relevant items of each user.
        repeats: Whether an item that the user has clicked may be recommended.
        k: The length of each list.
    """
    clicks = clicks.astype({"user": "category", "item": "category"})
    users = clicks["user"].cat.categories.get_indexer(list(targets))
    item_ids = clicks["item"].cat.categories.to_numpy()
    edges = clicks["user"].cat.codes, clicks["item"].cat.codes
    is_clicked = sparse.csr_array((np.ones(len(clicks), bool), edges))[users].toarray()
    results = []
    for parameters, scores in score(clicks, users):
        eligible_scores = scores if repeats else np.where(is_clicked, -np.inf, scores)
        top_items = item_ids[np.argpartition(-eligible_scores, k - 1)[:, :k]]
        recommended = dict(zip(targets, map(set, top_items), strict=True))
        results.append((parameters, compute_recalls(recommended, targets)))
    return results


def compute_recalls(recommended, targets):
    """Each user's recall, in the order of `targets`. Both map a user to a set of items."""
    return np.array(
        [len(items & recommended[user]) / len(items) for user, items in targets.items()]
    )
