"""Accuracy on logs with event types, baskets or short-lived items. See docs/accuracy.md.

The lists of `recommend` are scored here with NumPy, not with the package's own metrics. Each
baseline's parameters are chosen on the end of the training log. A stored result is not recomputed.
"""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app
from scipy import stats

import ns4ar_tf as ns
from experiments import shop_baselines
from experiments.accuracy import group_items_by_user, load_clicks
from experiments.measure import RESULTS_DIRECTORY, format_markdown_table
from ns4ar_tf.evaluation.statistics import format_p_value
from ns4ar_tf.persistence import storage
from ns4ar_tf.utils.progress import logger

RESULTS_FILE = RESULTS_DIRECTORY / "shop-logs.json"
DATA_DIRECTORY = Path(os.environ.get("NS4AR_DATA_DIR", "data"))
MODEL = "ns4ar_tf"
_TUNING_USERS, _USER_BATCH_SIZE = 3000, 1000


@dataclass(frozen=True)
class Benchmark:
    """`hold_out` maps events to earlier events and later clicks, as the test was made."""

    events: pd.DataFrame
    test_clicks: pd.DataFrame
    hold_out: Callable
    k: int
    baselines: dict[str, Callable]
    settings: dict = field(default_factory=dict)


def read_table(name, file):
    return pd.read_csv(DATA_DIRECTORY / name / f"{file}.tsv.gz", sep="\t", dtype=str)


def split_by_mask(events, is_later):
    return events[~is_later], events[is_later]


def load_taobao():
    def hold_out(events):
        buys = events[events["event"] == "buy"].sample(frac=1, random_state=0)
        held_out = buys[buys.duplicated("user")].drop_duplicates("user")
        return events.drop(held_out.index), held_out

    baselines = {"viewed first": shop_baselines.score_viewed_first}
    tables = read_table("taobao", "log"), read_table("taobao", "answers")
    return Benchmark(*tables, hold_out, 10, baselines, {"click_events": "buy"})


def load_tafeng_baskets():
    def hold_out(events):
        return split_by_mask(
            events, events["time"] == events.groupby("user")["time"].transform("max")
        )

    events = read_table("tafeng-baskets", "log").astype({"time": int})
    baselines = {"TIFU-KNN": shop_baselines.score_tifu_knn}
    answers = read_table("tafeng-baskets", "answers")
    return Benchmark(events, answers, hold_out, 10, baselines, {"repeats": True})


def load_tafeng():
    def hold_out(events):
        return split_by_mask(events, events["time"] > events["time"].max() - pd.Timedelta(days=7))

    items, users = read_table("tafeng", "items"), read_table("tafeng", "users")
    score_lightgbm = partial(
        shop_baselines.score_lightgbm,
        categories=items.set_index("PRODUCT_ID")["PRODUCT_SUBCLASS"],
        age_groups=users.set_index("CUSTOMER_ID")["AGE_GROUP"],
    )
    baselines = {"TIFU-KNN": shop_baselines.score_tifu_knn, "LightGBM": score_lightgbm}
    settings = {"repeats": True, "item_table": items, "user_table": users}
    return Benchmark(*hold_out(load_clicks("tafeng/log.csv.gz")), hold_out, 20, baselines, settings)


def load_globo():
    def hold_out(events):
        return split_by_mask(events, events["time"] > events["time"].quantile(8 / 9))

    clicks = load_clicks("globo")
    tables = split_by_mask(clicks, clicks["time"] >= "2017-10-15 00:48")
    baselines = {"decayed popularity": shop_baselines.score_decayed_popularity}
    return Benchmark(*tables, hold_out, 20, baselines)


BENCHMARKS = {
    "taobao": load_taobao,
    "tafeng-baskets": load_tafeng_baskets,
    "tafeng": load_tafeng,
    "globo": load_globo,
}


def get_clicks(events):
    return events[events["event"] == "buy"] if "event" in events else events


def find_targets(events, later_clicks, repeats):
    """The items that each user of `events` goes on to click, if there are any."""
    histories = group_items_by_user(get_clicks(events[events["user"].isin(later_clicks["user"])]))
    targets = {
        user: items if repeats else items - histories[user]
        for user, items in group_items_by_user(later_clicks).items()
        if user in histories
    }
    return {user: items for user, items in targets.items() if items}


def compute_metrics(lists, targets, k):
    """Recall and NDCG at `k` of `lists`, which hold items by user, for each user of `targets`."""
    hits = np.array([[item in items for item in lists[user]] for user, items in targets.items()])
    counts, discounts = np.array([*map(len, targets.values())]), 1 / np.log2(np.arange(k) + 2)
    return hits.sum(axis=1) / counts, hits @ discounts / np.cumsum(discounts)[
        np.minimum(counts, k) - 1
    ]


def evaluate_scores(score, events, targets, k, repeats):
    """`compute_metrics` for a baseline's function `score`, which was fitted on `events`."""
    users, lists = events["user"].cat.categories.get_indexer(list(targets)), []
    clicked = shop_baselines.make_matrix(get_clicks(events))
    for batch in np.array_split(users, len(users) // _USER_BATCH_SIZE + 1):
        scores = score(batch)
        if not repeats:
            scores[clicked[batch].nonzero()] = -np.inf
        top_items = np.argpartition(-scores, k)[:, :k]
        order = np.argsort(-np.take_along_axis(scores, top_items, 1))
        lists += (
            events["item"]
            .cat.categories.to_numpy()[np.take_along_axis(top_items, order, 1)]
            .tolist()
        )
    return compute_metrics(dict(zip(targets, lists, strict=True)), targets, k)


def evaluate_baseline(baseline, benchmark, targets):
    """Each user's metrics under the parameters that validate best, and those parameters."""
    k, repeats = benchmark.k, benchmark.settings.get("repeats", False)
    earlier, later = benchmark.hold_out(benchmark.events)
    validation = list(find_targets(earlier, later, repeats).items())
    validation = dict(validation[:: len(validation) // _TUNING_USERS + 1])
    earlier, events = (
        e.astype({"user": "category", "item": "category"}) for e in (earlier, benchmark.events)
    )
    best_index = np.argmax(
        [
            np.mean(evaluate_scores(score, earlier, validation, k, repeats))
            for _, score in baseline(earlier)
        ]
    )
    parameters, score = list(baseline(events))[best_index]
    return evaluate_scores(score, events, targets, k, repeats), {"parameters": parameters}


def evaluate_model(benchmark, targets):
    """Each user's metrics under the settings of `benchmark`, and what the run chose."""
    start = time.process_time()
    model = ns.Recommender(**benchmark.settings).fit(benchmark.events)
    details = {"cpu_seconds": time.process_time() - start}
    details |= {name: model.metrics[name] for name in ("saved_blend", "reranker", "pipeline_gains")}
    return evaluate_recommender(model, targets, benchmark.k), details


def evaluate_recommender(model, targets, k):
    """`compute_metrics` for the lists of the `Recommender` `model`."""
    lists = model.recommend(list(targets), k).groupby("user")["item"].agg(list)
    return compute_metrics(lists.to_dict(), targets, k)


def evaluate_benchmark(name, results, user_recalls):
    """Adds what `results` lack of the benchmark `name`. `user_recalls` is a directory of arrays."""
    benchmark = BENCHMARKS[name]()
    repeats = benchmark.settings.get("repeats", False)
    targets = find_targets(benchmark.events, benchmark.test_clicks, repeats)
    rows = results.setdefault(name, {"k": benchmark.k, "users": len(targets), "rows": {}})["rows"]
    methods = {
        label: partial(evaluate_baseline, each) for label, each in benchmark.baselines.items()
    }
    for label, evaluate in (methods | {MODEL: evaluate_model}).items():
        if label not in rows or not (user_recalls / f"{name} {label}.npy").exists():
            (recalls, ndcgs), details = evaluate(benchmark, targets)
            np.save(user_recalls / f"{name} {label}.npy", recalls)
            rows[label] = {"recall": recalls.mean(), "ndcg": ndcgs.mean()} | details
            print(name, label, rows[label], flush=True)
            storage.write_json(RESULTS_FILE, results)
    for label in methods:
        recalls = (np.load(user_recalls / f"{name} {each}.npy") for each in (MODEL, label))
        rows[label]["p"] = stats.ttest_rel(*recalls).pvalue
    storage.write_json(RESULTS_FILE, results)


def format_table(results):
    """The Markdown table of `results`, with a row for each baseline."""
    rows = []
    for name, result in results.items():
        model = result["rows"][MODEL]
        for label, row in result["rows"].items():
            if label != MODEL:
                cells = [f"{each['recall']:.4f} / {each['ndcg']:.4f}" for each in (model, row)]
                counts = f"{result['users']:,}", str(result["k"])
                rows.append([name, *counts, cells[0], label, cells[1], format_p_value(row["p"])])
    header = ["Data", "Users", "K", "Recall / NDCG", "Baseline", "Its Recall / NDCG", "p"]
    return format_markdown_table(header, rows, text_columns=(0, 4))


def main(arguments):
    """`arguments` are a work directory and then the benchmarks to run, by default all."""
    logger.setLevel(logging.INFO)
    _, work_directory, *names = arguments
    Path(work_directory).mkdir(parents=True, exist_ok=True)
    for name in names or BENCHMARKS:
        results = storage.read_json(RESULTS_FILE) if RESULTS_FILE.exists() else {}
        evaluate_benchmark(name, results, Path(work_directory))


if __name__ == "__main__":
    app.run(main)
