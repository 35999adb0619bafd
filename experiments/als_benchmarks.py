"""The groups of `bench.py` that compare whole runs with implicit's ALS.

Each returns its measurements by label. implicit runs in a subprocess that has the peers.
"""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import ns4ar_tf as ns
from experiments import benchmark_cases, shop_baselines, shop_logs
from experiments.measure import (
    get_peak_memory_gb,
    run_in_subprocess,
    run_with_peers,
    time_call,
    time_training,
)
from experiments.scaling import write_simulated_log
from ns4ar_tf.data import split as split_dataset
from ns4ar_tf.runs.signals import SignalTuner, refit_signals
from ns4ar_tf.training.config import Config

# Each log's file in the data directory, and its columns of users and items.
LOGS = {
    "tafeng": ("tafeng/log.csv.gz", ["CUSTOMER_ID", "PRODUCT_ID"]),
    "globo": ("globo/log.parquet", ["user", "item"]),
}
TOP_K = 10
_TEST_USERS, _IMPLICIT_USERS, _EXACT_USERS = 10_000, 10_000, 2000


def _time_als(path, columns):
    def read_and_fit():
        if path.suffix == ".parquet":
            frame = pd.read_parquet(path, columns=columns)
        else:
            frame = pd.read_csv(path, usecols=columns)[columns]
        events = frame.set_axis(["user", "item"], axis=1).astype("category")
        shop_baselines.fit_als(shop_baselines.make_matrix(events))

    import implicit  # noqa: F401  # so that its import is not timed

    return {"seconds": time_call(read_and_fit)[0], "peak_gb": get_peak_memory_gb()}


@cache
def time_als(name, peers):
    """ALS reading the log `name` and fitting. It is timed once for all the groups of a run."""
    file, columns = LOGS[name]
    return run_with_peers(peers, _time_als, shop_logs.DATA_DIRECTORY / file, columns)


def time_default_run(name, peers, *arguments):
    """`train` on the log `name` with `arguments`, the size of its run, and ALS."""
    with tempfile.TemporaryDirectory() as directory:
        run, usage = time_training(directory, shop_logs.DATA_DIRECTORY / LOGS[name][0], *arguments)
        size = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    return {"als": time_als(name, peers), "train": usage | {"run_mb": size / 1e6}}


@cache
def _load_globo_test():
    """The benchmark of `shop_logs.py`, and the targets of a sample of its test users."""
    benchmark = shop_logs.load_globo()
    targets = shop_logs.find_targets(benchmark.events, benchmark.test_clicks, repeats=False)
    return benchmark, dict(list(targets.items())[:: len(targets) // _TEST_USERS + 1])


def time_limited_run(peers):
    """`train` on the earlier clicks of `globo` within the time that ALS takes on them."""
    benchmark, targets = _load_globo_test()
    with tempfile.TemporaryDirectory() as directory:
        benchmark.events.to_parquet(path := Path(directory, "earlier.parquet"), index=False)
        als = run_with_peers(peers, _time_als, path, ["user", "item"])
        run, usage = time_training(directory, path, f"--time_limit={als['seconds']}")
        recalls, _ = shop_logs.evaluate_recommender(ns.Recommender.load(run), targets, benchmark.k)
    return {"als": als, "train": usage | {"recall": recalls.mean()}}


def _score_recent_popular(events):
    """The package's baseline `recent-popular`, in the form of `shop_baselines.py`."""
    split = split_dataset(ns.load(events))
    _, options = SignalTuner(split, Config.of({})).tune_signals(["recent-popular"])
    [scorer] = refit_signals(options, split.everything).values()
    scores = pd.Series(scorer.scores, split.item_ids)[events["item"].cat.categories].to_numpy()
    yield options["recent-popular"], lambda users: np.tile(scores, (len(users), 1))


def _evaluate_baselines():
    benchmark, targets = _load_globo_test()
    baselines = {
        "ALS with time decay": shop_baselines.score_decayed_als,
        "`recent-popular`": _score_recent_popular,
    }
    results = {}
    for label, baseline in baselines.items():
        (recalls, _), details = shop_logs.evaluate_baseline(baseline, benchmark, targets)
        results[label] = details | {"recall": recalls.mean()}
    return results


def evaluate_time_limit_baselines(peers):
    """The Recall of two tuned baselines on the test of `time_limited_run`. Nothing is timed."""
    return run_with_peers(peers, _evaluate_baselines)


def _time_recommend(run):
    seconds, lists = time_call(lambda: ns.Recommender.load(run).recommend(k=TOP_K))
    usage = {"seconds": seconds, "peak_gb": get_peak_memory_gb()}
    users = lists["user"].drop_duplicates().sample(frac=1, random_state=0)[:_EXACT_USERS]
    exact = ns.Recommender.load(run).recommend(list(users), TOP_K, approximate=False)
    return usage | {"kept": len(exact.merge(lists, on=["user", "item"])) / len(exact)}


def _time_implicit_recommend(run):
    clicks = ns.Recommender.load(run).serving_model.clicked
    users = np.random.default_rng(0).permutation(clicks.shape[0])[:_IMPLICIT_USERS]
    seconds = benchmark_cases.time_implicit_ranking(clicks[users], TOP_K)
    return {"seconds": seconds * clicks.shape[0] / len(users), "peak_gb": get_peak_memory_gb()}


def time_all_lists(size, run, peers):
    """The top 10 of all users of a simulated log, and implicit's, extrapolated from a sample.

    Args:
        size: Of the log, as `scaling.py` names it.
        run: A run on that log. With None, one is trained for an epoch.
        peers: The directory that holds implicit.
    """
    with tempfile.TemporaryDirectory() as directory:
        if run is None:
            run_in_subprocess(write_simulated_log, size, path := Path(directory, "simulated.csv"))
            run, _ = time_training(directory, path, "--epochs=1")
        return {
            "implicit": run_with_peers(peers, _time_implicit_recommend, run),
            "ours": run_in_subprocess(_time_recommend, run),
        }
