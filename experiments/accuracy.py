"""Accuracy with default settings. See docs/accuracy.md.

The next-fortnight checks train on a log that lacks the later events, and score the lists of
`recommend` with pandas, not with the package's own metrics. A stored result is not recomputed.
"""

import logging
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags
from scipy import stats
from sklearn.feature_extraction.text import TfidfVectorizer

import ns4ar_tf as ns
from experiments import baselines
from experiments.baselines import compute_recalls
from experiments.measure import RESULTS_DIRECTORY, format_markdown_table
from ns4ar_tf.evaluation.metrics import compute_user_metrics
from ns4ar_tf.evaluation.statistics import format_p_value
from ns4ar_tf.persistence import storage
from ns4ar_tf.runs.inputs import read_inputs
from ns4ar_tf.runs.protocol import make_test_set
from ns4ar_tf.study.results import evaluate_baseline
from ns4ar_tf.training.config import Config
from ns4ar_tf.utils.progress import logger

RESULTS_FILE = RESULTS_DIRECTORY / "accuracy.json"
FORTNIGHT = pd.Timedelta(days=14)
RETAIL, NOVEMBER = "online-retail", "2011-11-01"
START_DATES = {
    RETAIL: ["2011-06-01", "2011-09-01", NOVEMBER],
    "movietweetings": ["2013-06-01", "2013-07-15", "2013-08-19"],
}
# Each label maps to the arguments of `evaluate_next_fortnight`.
FORTNIGHTS = {
    f"{name}, {date}": (name, date, False) for name, dates in START_DATES.items() for date in dates
} | {f"{RETAIL}, {NOVEMBER}, repeats": (RETAIL, NOVEMBER, True)}
BENCHMARKS = {
    "beauty": {"split": "last"},
    "beauty, refit": {"split": "last", "refit": True},
    "zhihurec": {"min_count": 10, "split": "time", "refit": True},
    "zhihurec-split": {},
    "movietweetings": {},
}


def load_clicks(name):
    frame = ns.load(name).to_frame().astype({"user": str, "item": str})
    return frame.assign(time=pd.to_datetime(frame["time"], unit="s"))[["user", "item", "time"]]


def group_items_by_user(clicks):
    return clicks.groupby("user")["item"].agg(set).to_dict()


def split_at_date(clicks, date, repeats=False):
    """The clicks before `date`, and each of their users' target items in the next fortnight."""
    start = pd.Timestamp(date)
    past = clicks[clicks["time"] < start]
    future = clicks[clicks["time"].between(start, start + FORTNIGHT, inclusive="left")]
    histories = group_items_by_user(past)
    targets = {
        user: items if repeats else items - histories[user]
        for user, items in group_items_by_user(future).items()
        if user in histories
    }
    return past, {user: items for user, items in targets.items() if items}


def evaluate_model(model, targets):
    """Each user's Recall@20, from the lists of `recommend`."""
    return compute_recalls(group_items_by_user(model.recommend(list(targets), 20)), targets)


def tune_baseline(score, clicks, date, repeats):
    """Selects the parameters of `score` on the fortnight before `date`, and tests on the next.

    Returns:
        The parameters, each user's test recall with them, and the best mean test recall of any.
    """
    validation_results, test_results = (
        baselines.evaluate_baseline_grid(score, *split_at_date(clicks, start, repeats), repeats)
        for start in (pd.Timestamp(date) - FORTNIGHT, date)
    )
    best_index = np.argmax([recalls.mean() for _, recalls in validation_results])
    return *test_results[best_index], max(recalls.mean() for _, recalls in test_results)


def evaluate_next_fortnight(name, date, repeats):
    clicks = load_clicks(name)
    past, targets = split_at_date(clicks, date, repeats)
    start = time.process_time()
    model = ns.Recommender(repeats=repeats).fit(past)
    cpu_seconds = time.process_time() - start
    recalls = evaluate_model(model, targets)
    _, popularity_recalls, best_popularity_recall = tune_baseline(
        baselines.score_recent_popularity, clicks, date, repeats
    )
    walk_parameters, walk_recalls, _ = tune_baseline(
        baselines.score_decayed_walk, clicks, date, repeats
    )
    return {
        "users": len(targets),
        "reported": model.metrics["test"]["recall@20"],
        "delivered": recalls.mean(),
        "recent_popular": popularity_recalls.mean(),
        "best_in_hindsight": best_popularity_recall,
        "p": stats.ttest_rel(recalls, popularity_recalls).pvalue,
        "decayed_walk": walk_recalls.mean(),
        "decayed_walk_parameters": walk_parameters,
        "decayed_walk_p": stats.ttest_rel(recalls, walk_recalls).pvalue,
        "cpu_seconds": cpu_seconds,
        "signals": model.metrics["blend"],
    }


def evaluate_updates(run_directory):
    """Trains without the last 14 trading days before 1 November, then adds them with `update`."""
    past, targets = split_at_date(load_clicks(RETAIL), NOVEMBER)
    first_day = past["time"].dt.normalize().drop_duplicates().nlargest(14).min()
    old_clicks, new_clicks = past[past["time"] < first_day], past[past["time"] >= first_day]
    ns.Recommender().fit(old_clicks, run_directory, resume=True)
    known_targets = {user: targets[user] for user in targets.keys() & set(old_clicks["user"])}
    stale_recall = evaluate_model(ns.Recommender.load(run_directory), known_targets).mean()
    results = {"stale, on the users it knows": {"recall": stale_recall}}
    daily_clicks = [clicks for _, clicks in new_clicks.groupby(new_clicks["time"].dt.date)]
    for label, batches in (("one update", [new_clicks]), ("14 daily updates", daily_clicks)):
        model, start = ns.Recommender.load(run_directory), time.process_time()
        for clicks in batches:
            model.update(clicks)
        seconds = (time.process_time() - start) / len(batches)
        results[label] = {"recall": evaluate_model(model, targets).mean(), "cpu_seconds": seconds}
    return results


def evaluate_benchmark(label):
    """The package's own test, and a paired t-test against the baseline that validates best."""
    name, settings = label.partition(",")[0], {"serve": False} | BENCHMARKS[label]
    model, config = ns.Recommender(**settings).fit(name), Config.of(settings)
    metrics, split = model.metrics, read_inputs(name, config).split
    recall_key = next(iter(metrics["test"]))
    validation_metrics = metrics["baselines"]["valid"]
    baseline = max(validation_metrics, key=lambda name: validation_metrics[name][recall_key])
    ranks = make_test_set(split, model.serving_model.queries, config).compute_ranks(
        model.serving_model.pipeline
    )
    recalls = compute_user_metrics(ranks, config.training.cutoffs)[recall_key]
    baseline_recalls = evaluate_baseline(split, baseline, config)["user_recalls"]
    return {
        "test": metrics["test"],
        "baseline": baseline,
        "its_recall": metrics["baselines"]["test"][baseline][recall_key],
        "p": stats.ttest_rel(recalls, baseline_recalls).pvalue,
        "signals": metrics["blend"],
    }


def evaluate_cold_items():
    """Removes every click on a tenth of the items, then ranks that tenth for those users."""
    clicks = ns.load("beauty").to_frame().astype({"user": str, "item": str})
    path = Path(os.environ.get("NS4AR_DATA_DIR", "data"), "beauty", "items.tsv.gz")
    item_table = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)
    is_cold = np.random.default_rng(0).random(len(item_table)) < 0.1
    cold_items = item_table["item"][is_cold].to_numpy()
    is_held_out = clicks["item"].isin(cold_items)
    training_clicks = clicks[~is_held_out]
    histories = group_items_by_user(training_clicks)
    held_out_items = group_items_by_user(clicks[is_held_out])
    targets = {user: items for user, items in held_out_items.items() if user in histories}

    model = ns.Recommender(item_table=item_table, split="last").fit(training_clicks)
    recommended = group_items_by_user(model.recommend(list(targets), 10, allow=cold_items))
    model_without_table = ns.Recommender(split="last", serve=False).fit(training_clicks)

    features = TfidfVectorizer(token_pattern=r"[^|]+").fit_transform(item_table["attributes"])
    item_indices = {item: index for index, item in enumerate(item_table["item"])}
    similarity = (features @ features[is_cold].T).toarray()
    tie_breaker = 1e-9 * np.random.default_rng(1).random(len(cold_items))
    tf_idf_recommended = {}
    for user in targets:
        scores = similarity[[item_indices[item] for item in histories[user]]].sum(axis=0)
        tf_idf_recommended[user] = set(cold_items[np.argsort(tie_breaker - scores)[:10]])
    return {
        "ours": compute_recalls(recommended, targets).mean(),
        "tf_idf": compute_recalls(tf_idf_recommended, targets).mean(),
        "known_with_table": model.metrics["test"]["recall@10"],
        "known_without": model_without_table.metrics["test"]["recall@10"],
    }


def format_table(results, section):
    return {
        "future": _format_fortnight_table,
        "benchmarks": _format_benchmark_table,
        "updates": _format_update_table,
        "items": _format_cold_item_table,
    }[section](results)


def _format_fortnight_table(results):
    header = ["Log, first day", "Users", "Reported", "Delivered", "Reported is off by"]
    header += ["Decayed walk", "Lead over it", "Recent popularity", "p", "In hindsight"]
    rows = []
    for label in sorted(FORTNIGHTS):
        result = results[label]
        lead = f"{result['delivered'] / result['decayed_walk'] - 1:+.0%}"
        if "decayed_walk_p" in result:
            lead += f" (p {format_p_value(result['decayed_walk_p'])})"
        rows.append(
            [
                label,
                f"{result['users']:,}",
                f"{result['reported']:.3f}",
                f"{result['delivered']:.3f}",
                f"{result['reported'] / result['delivered'] - 1:+.0%}",
                f"{result['decayed_walk']:.3f}",
                lead,
                f"{result['recent_popular']:.3f}",
                format_p_value(result["p"]),
                f"{result['best_in_hindsight']:.3f}",
            ]
        )
    return format_markdown_table(header, rows)


def _format_benchmark_table(results):
    rows = []
    for label in BENCHMARKS:
        result = results[label]
        (recall_key, recall), (_, ndcg), *_ = result["test"].items()
        cells = [f"{recall:.4f}", f"{ndcg:.4f}", result["baseline"], f"{result['its_recall']:.4f}"]
        rows.append([label, recall_key.partition("@")[2], *cells, format_p_value(result["p"])])
    header = ["Data", "K", "Recall", "NDCG", "Best baseline", "Its Recall", "p"]
    return format_markdown_table(header, rows, text_columns=(0, 4))


def _format_update_table(results):
    full = results[f"{RETAIL}, {NOVEMBER}"]
    rows = [["A full training", f"{full['delivered']:.3f}", "", f"{full['cpu_seconds']:.1f}"]]
    for label, result in results["updates"].items():
        seconds = f"{result['cpu_seconds']:.1f}" if "cpu_seconds" in result else ""
        ratio = f"{result['recall'] / full['delivered']:.1%}"
        rows.append([label.capitalize(), f"{result['recall']:.3f}", ratio, seconds])
    header = ["Model", "Recall@20", "Of the full training's", "CPU seconds each"]
    return format_markdown_table(header, rows)


def _format_cold_item_table(results):
    header = ["Hidden items", "The same by TF-IDF", "Known items, with the table", "Without it"]
    cells = [f"{value:.4f}" for value in results["unclicked items"].values()]
    return format_markdown_table(header, [cells], text_columns=())


def main(argv):
    """Runs the studies that `argv` names. By default, those that have no result yet."""
    logger.setLevel(logging.INFO)
    studies = {label: partial(evaluate_next_fortnight, *FORTNIGHTS[label]) for label in FORTNIGHTS}
    studies |= {label: partial(evaluate_benchmark, label) for label in BENCHMARKS}
    studies["updates"] = partial(evaluate_updates, Path(flags.FLAGS.work))
    studies["unclicked items"] = evaluate_cold_items

    def read_results():
        return storage.read_json(RESULTS_FILE) if RESULTS_FILE.exists() else {}

    for label in argv[1:] or [label for label in studies if label not in read_results()]:
        result = studies[label]()
        print(label, result, flush=True)
        storage.write_json(RESULTS_FILE, read_results() | {label: result})


if __name__ == "__main__":
    flags.DEFINE_string("work", "runs/accuracy", "A directory for the run that is updated.")
    app.run(main)
