"""A simulated shop with dates, and runs on it."""

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns


@pytest.fixture(scope="session")
def interactions():
    """100 days of clicks. Each user moves one or two items along a catalogue that grows daily."""
    rng, rows = np.random.default_rng(0), []
    for user in range(150):
        item, first_day = rng.integers(60), user * 2 // 3 if user % 5 == 0 else 0
        for day in np.unique(rng.integers(first_day, 100, 16)).tolist():
            item = (item + rng.integers(1, 3)) % (60 + day // 5)
            date = pd.Timestamp("2024-01-01") + pd.Timedelta(days=day)
            rows.append((f"u{user}", f"i{item}", date))
    return pd.DataFrame(rows, columns=["user", "item", "time"])


@pytest.fixture(scope="session")
def split_date():
    return "2024-03-25"


@pytest.fixture(scope="session")
def past(interactions, split_date):
    return interactions[interactions["time"] < split_date]


@pytest.fixture(scope="session")
def future(interactions, split_date):
    return interactions[interactions["time"] >= split_date]


@pytest.fixture(scope="session")
def make_recommender():
    """Returns a `Recommender` with the given settings that trains quickly."""
    return lambda **settings: ns.Recommender(**{"epochs": 3, "dim": 8, "cutoffs": 3} | settings)


@pytest.fixture(scope="session")
def unserved_model(make_recommender, interactions, split_date):
    """Tested on `future`, which it has not learned."""
    return make_recommender(test_from=split_date, serve=False).fit(interactions)


@pytest.fixture(scope="session")
def run_directory(make_recommender, past, tmp_path_factory):
    """A stored run on `past`."""
    directory = tmp_path_factory.mktemp("past")
    make_recommender().fit(past, directory)
    return directory


@pytest.fixture(scope="session")
def compute_recall():
    """Returns Recall@3 of `recommend` for the known users, without the package's metrics."""

    def compute(model, past, future, repeats=False):
        lists = model.recommend(k=3).groupby("user")["item"].agg(set)
        known, later = (events.groupby("user")["item"].agg(set) for events in (past, future))
        targets = {
            u: later[u] - (set() if repeats else known[u]) for u in later.index if u in known
        }
        return np.mean(
            [len(items & lists[u]) / len(items) for u, items in targets.items() if items]
        )

    return compute
