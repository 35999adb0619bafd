"""Baselines for logs with event types, baskets or short-lived items, independent of the package.

Each takes the events as a DataFrame of the categorical columns user and item, and time or event.
It yields pairs of parameters and a function from user codes to scores [users, items].
"""

from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
from scipy import sparse
from threadpoolctl import threadpool_limits

DAY = pd.Timedelta(days=1)
_ALS_CONFIDENCE = 40  # of a click of age 0, as in Hu, Koren and Volinsky (2008)


def make_matrix(events, weights=1.0):
    """Users × items: the sum of `weights` over the `events` of each pair."""
    shape = len(events["user"].cat.categories), len(events["item"].cat.categories)
    values = np.broadcast_to(np.asarray(weights, np.float32), len(events))
    return sparse.csr_array((values, (events["user"].cat.codes, events["item"].cat.codes)), shape)


def get_age_days(events):
    return ((events["time"].max() - events["time"]) / DAY).to_numpy()


def score_decayed_popularity(events):
    """Each item's clicks, decayed by age."""
    for mean_life_hours in (0.1, 0.25, 0.5, 1, 2, 4, 8, 24):
        counts = make_matrix(events, np.exp(-24 * get_age_days(events) / mean_life_hours)).sum(
            axis=0
        )
        yield (
            {"mean_life_hours": mean_life_hours},
            lambda users, c=counts: np.tile(c, (len(users), 1)),
        )


def fit_als(confidences):
    """implicit's ALS of the users × items `confidences`: 64 factors, for 15 iterations."""
    from implicit.cpu.als import AlternatingLeastSquares

    with threadpool_limits(1, "blas"):  # as implicit advises, since it has threads of its own
        model = AlternatingLeastSquares(64, iterations=15, random_state=0)
        model.fit(sparse.csr_matrix(confidences), show_progress=False)
    return model


def score_decayed_als(events):
    """ALS, with each click's confidence decayed by its age. It is fitted when first scored."""

    @cache
    def fit_model(mean_life_hours):
        decays = np.exp(-24 * get_age_days(events) / mean_life_hours)
        return fit_als(make_matrix(events, _ALS_CONFIDENCE * decays))

    def score(users, mean_life_hours):
        model = fit_model(mean_life_hours)
        return model.user_factors[users] @ model.item_factors.T

    for hours in (6, 24, 96):
        yield {"mean_life_hours": hours}, partial(score, mean_life_hours=hours)


def score_viewed_first(events):
    """The user's viewed and carted items, in order of their smoothed purchases per viewer."""
    views, carts, buys = (
        make_matrix(events, events["event"] == e) for e in ("view", "cart", "buy")
    )
    for cart_weight, view_power in product((0, 1, 4), (0, 0.5, 1)):
        rates = (buys.sum(axis=0) + 1) / (views.sum(axis=0) + 10) ** view_power
        history = views + cart_weight * carts
        parameters = {"cart_weight": cart_weight, "view_power": view_power}
        yield parameters, lambda users, h=history, r=rates: (h[users].toarray() + 1e-4) * r


def score_tifu_knn(events):
    """TIFU-KNN (Hu et al., 2020): decayed item frequencies, mixed with the nearest users' mean."""
    by_user = events.groupby("user", observed=True)["time"]
    later_baskets = by_user.rank(method="dense", ascending=False).to_numpy() - 1
    basket_counts = by_user.transform("nunique").to_numpy()
    group_counts = np.minimum(basket_counts, 7)
    group_sizes = basket_counts / group_counts
    later_groups, later_in_group = np.divmod(later_baskets, group_sizes)

    def score(users, vectors, neighbour_count, own_share):
        similarities = 2 * (vectors[users] @ vectors.T).toarray() - (vectors**2).sum(axis=1)
        similarities[np.arange(len(users)), users] = -np.inf
        neighbours = np.argpartition(-similarities, neighbour_count)[:, :neighbour_count]
        weights = np.zeros(similarities.shape, np.float32)
        np.put_along_axis(weights, neighbours, (1 - own_share) / neighbour_count, axis=1)
        weights[np.arange(len(users)), users] = own_share
        return (sparse.csr_array(weights) @ vectors).toarray()

    for group_decay in (0.7, 1):
        decays = group_decay**later_groups * 0.9 ** np.floor(later_in_group)
        vectors = make_matrix(events, decays / basket_counts)
        for neighbour_count, own_share in product((300, 900), (0.1, 0.3, 0.7)):
            options = {"neighbour_count": neighbour_count, "own_share": own_share}
            yield {"group_decay": group_decay} | options, partial(score, vectors=vectors, **options)


def score_lightgbm(events, categories, age_groups):
    """A LambdaRank model of 200 candidates for each user, trained on three earlier weeks.

    Args:
        events: The purchases.
        categories: Each item's category, by item id.
        age_groups: Each user's age group, by user id.
    """
    import lightgbm

    categories = pd.factorize(categories.reindex(events["item"].cat.categories).fillna(""))[0]
    age_groups = pd.factorize(age_groups.reindex(events["user"].cat.categories).fillna(""))[0]
    inputs, labels = [], []
    for weeks in (1, 2, 3):
        days_before = get_age_days(events) - 7 * weeks
        past, future = events[days_before >= 0], events[(days_before < 0) & (days_before >= -7)]
        targets = make_matrix(future)
        users = np.flatnonzero(targets.sum(axis=1) * make_matrix(past).sum(axis=1))
        compute_inputs = _prepare_features(past, categories, age_groups)
        for batch in np.array_split(users, len(users) // 1000 + 1):
            candidates, values = compute_inputs(batch)
            is_bought = np.take_along_axis(targets[batch].toarray(), candidates, 1) > 0
            inputs.append(values[is_bought.any(axis=1)])
            labels.append(is_bought[is_bought.any(axis=1)])
    inputs, labels = np.concatenate(inputs), np.concatenate(labels)
    dataset = lightgbm.Dataset(
        inputs.reshape(labels.size, -1), labels.ravel(), group=[labels.shape[1]] * len(labels)
    )
    options = {"objective": "lambdarank", "learning_rate": 0.05, "min_data_in_leaf": 200}
    model = lightgbm.train(options | {"verbose": -1, "deterministic": True}, dataset, 200)
    compute_inputs = _prepare_features(events, categories, age_groups)

    def score(users, tree_count):
        candidates, values = compute_inputs(users)
        predictions = model.predict(values.reshape(candidates.size, -1), num_iteration=tree_count)
        scores = np.full((len(users), len(categories)), -np.inf, np.float32)
        np.put_along_axis(scores, candidates, predictions.reshape(candidates.shape), 1)
        return scores

    for tree_count in (50, 100, 200):
        yield {"tree_count": tree_count}, partial(score, tree_count=tree_count)


def _prepare_features(events, categories, age_groups):
    """A function from user codes to their candidates [B, 200] and features [B, 200, features]."""
    ages = get_age_days(events)
    counts = [make_matrix(events, np.exp(-ages / life)) for life in (2, 7, 28, np.inf)]
    totals, buyer_counts = counts[-1], (counts[-1] > 0).sum(axis=0)
    item_features = [matrix.sum(axis=0) for matrix in counts]
    item_features += [
        totals.sum(axis=0) / (buyer_counts + 3),
        make_matrix(events, ages < 1).sum(axis=0),
    ]
    basket_counts = events.groupby("user", observed=False)["time"].nunique().to_numpy()
    user_features = np.column_stack([*(matrix.sum(axis=1) for matrix in counts), basket_counts])
    category_counts = totals @ sparse.csr_array(
        np.eye(categories.max() + 1, dtype="f4")[categories]
    )
    by_age = np.eye(age_groups.max() + 1)[age_groups].T @ totals + 1
    age_lifts = by_age / by_age.sum(axis=1, keepdims=True) / by_age.sum(axis=0)

    def compute_inputs(users):
        pair_features = [matrix[users].toarray() for matrix in counts]
        retrieval_scores = pair_features[2] + 5 * item_features[1] / item_features[1].max()
        candidates = np.argpartition(-retrieval_scores, 200)[:, :200]
        rows = users[:, None]
        values = [
            *(np.take_along_axis(feature, candidates, 1) for feature in pair_features),
            *(feature[candidates] for feature in item_features),
            *(np.broadcast_to(feature[rows], candidates.shape) for feature in user_features.T),
            np.take_along_axis(category_counts[users].toarray(), categories[candidates], 1),
            age_lifts[age_groups[rows], candidates],
        ]
        return candidates, np.stack(values, axis=2, dtype=np.float32)

    return compute_inputs
