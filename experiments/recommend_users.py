"""The accuracy of `recommend-users` on Ta Feng, beside decayed frequency. See docs/accuracy.md.

python -m experiments.recommend_users WORK_DIRECTORY

The test is the log's last week. The baselines' mean lives are chosen on the week before it. The
trained run stays in WORK_DIRECTORY, and is reused.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from absl import app
from scipy import stats

import ns4ar_tf as ns
from experiments.measure import RESULTS_DIRECTORY, format_markdown_table
from experiments.shop_logs import compute_metrics, load_tafeng
from ns4ar_tf.evaluation.statistics import format_p_value
from ns4ar_tf.persistence import storage

RESULTS_FILE = RESULTS_DIRECTORY / "recommend-users.json"
MODEL, K, ITEM_COUNT, MIN_BUYERS = "recommend-users", 100, 500, 5
MEAN_LIFE_DAYS = (7, 30, 120, 1000)
TASKS = {"all buyers": False, "first-time buyers": True}  # whether earlier buyers are excluded
# What each baseline counts of a user. Later levels, and then all purchases, only break ties.
BASELINES = {
    "decayed frequency": ("item",),
    "decayed frequency, then of the category": ("item", "category"),
    "most active users": (),
}


def find_targets(events, later_events, exclude_clicked):
    """For a seeded sample of the items with MIN_BUYERS, the known users who go on to buy each."""
    pairs = later_events[["user", "item"]].drop_duplicates()
    for column in pairs:
        pairs = pairs[pairs[column].isin(events[column].unique())]
    if exclude_clicked:
        pairs = pairs.merge(events[["user", "item"]], how="left_anti")
    buyers = pairs.groupby("item")["user"].agg(set)
    return buyers[buyers.map(len) >= MIN_BUYERS].sample(ITEM_COUNT, random_state=0).to_dict()


def rank_by_counts(events, categories, items, levels, mean_life_days, exclude_clicked):
    """The best K users for each of `items`, by their decayed purchases at each of `levels`."""
    users, user_ids = pd.factorize(events["user"])
    ages = (events["time"].max() - events["time"]) / pd.Timedelta(days=mean_life_days)
    weights = np.exp(-ages.to_numpy())
    item_codes, item_ids = pd.factorize(events["item"])
    category_codes = pd.factorize(categories[item_ids])[0]
    item_rows = pd.Series(item_codes).groupby(item_codes).indices
    category_rows = pd.Series(item_codes).groupby(category_codes[item_codes]).indices

    def count_rows(rows):
        return np.bincount(users[rows], weights[rows], len(user_ids))

    lists, most_active = {}, np.argsort(-count_rows(slice(None)))
    for item, code in zip(items, item_ids.get_indexer(list(items)), strict=True):
        rows = {"item": item_rows[code], "category": category_rows[category_codes[code]]}
        counts, order = {level: count_rows(rows[level]) for level in rows}, most_active
        for level in reversed(levels):
            order = order[np.argsort(-counts[level][order], kind="stable")]
        if exclude_clicked:
            order = order[counts["item"][order] == 0]
        lists[item] = user_ids[order[:K]].tolist()
    return lists


def evaluate_baseline(periods, categories, levels, exclude_clicked):
    """Each test item's Recall and NDCG under the mean life that validates best, and that life.

    `periods` has the earlier events and the targets of validation, and then those of the test.
    """

    def evaluate(events, targets, days):
        lists = rank_by_counts(events, categories, targets, levels, days, exclude_clicked)
        return compute_metrics(lists, targets, K)

    validation, test = periods
    days = max(MEAN_LIFE_DAYS, key=lambda days: np.mean(evaluate(*validation, days)))
    return evaluate(*test, days), {"mean_life_days": days}


def evaluate_model(model, targets, exclude_clicked):
    """The Recall and NDCG of `model` for each item of `targets`."""
    table = model.recommend_users(list(targets), K, exclude_clicked=exclude_clicked)
    return compute_metrics(table.groupby("item")["user"].agg(list), targets, K)


def format_table(results):
    rows = []
    for task, task_rows in results.items():
        for name, row in task_rows.items():
            p_value = format_p_value(row["p"]) if "p" in row else ""
            rows.append([task, name, f"{row['recall']:.4f} / {row['ndcg']:.4f}", p_value])
    return format_markdown_table(["Buyers", "Method", f"Recall / NDCG@{K}", "p"], rows, (0, 1))


def main(arguments):
    _, work_directory = arguments
    benchmark, run = load_tafeng(), Path(work_directory) / "tafeng"
    if not (run / "metrics.json").exists():
        ns.Recommender(**benchmark.settings).fit(benchmark.events, run, overwrite=True)
    model, results = ns.Recommender.load(run), {}
    categories = benchmark.settings["item_table"].set_index("PRODUCT_ID")["PRODUCT_SUBCLASS"]
    splits = benchmark.hold_out(benchmark.events), (benchmark.events, benchmark.test_clicks)
    for task, exclude_clicked in TASKS.items():
        periods = [(past, find_targets(past, later, exclude_clicked)) for past, later in splits]
        model_recalls, ndcgs = evaluate_model(model, periods[-1][1], exclude_clicked)
        results[task] = {MODEL: {"recall": model_recalls.mean(), "ndcg": ndcgs.mean()}}
        for name, levels in BASELINES.items():
            (recalls, ndcgs), row = evaluate_baseline(periods, categories, levels, exclude_clicked)
            p_value = stats.ttest_rel(model_recalls, recalls).pvalue
            results[task][name] = {
                "recall": recalls.mean(),
                "ndcg": ndcgs.mean(),
                "p": p_value,
            } | row
    storage.write_json(RESULTS_FILE, results)
    print(format_table(results))


if __name__ == "__main__":
    app.run(main)
