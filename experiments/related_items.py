"""Scores the lists of `similar`, beside plain cosines and best-sellers. See docs/accuracy.md.

The baselines and the metrics use pandas and SciPy only. Finished runs in --work are reused.
"""

import os
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags
from scipy import sparse

import ns4ar_tf as ns
from experiments.measure import RESULTS_DIRECTORY, format_markdown_table
from ns4ar_tf.persistence import storage
from ns4ar_tf.serving.options import SimilarOptions

RESULTS_FILE = RESULTS_DIRECTORY / "related-items.json"
# The column of each item table that tells an item's kind, and the separator of its values.
KIND_COLUMNS = {
    "tafeng": ("PRODUCT_SUBCLASS", "|"),
    "online-retail": ("title", None),
    "beauty": ("attributes", "|"),
    "movietweetings": ("genres", "|"),
}
USER_COUNT_RANGES = {"100 or more": (100, np.inf), "5 to 99": (5, 99)}
MAX_QUERY_COUNT = 1000
# `similar` reads no other signal, and complementary lists do not read the vectors either.
SIMILAR_SETTINGS = {"signals": "embeddings,popularity", "search": False}
COMPLEMENTARY_SETTINGS = {
    "blend": False,
    "epochs": 1,
    "refit": False,
    "sampler": "uniform",
    "loss": "bpr",
    "layers": 1,
    "dim": 8,
}


def get_data_path(name, file_name):
    return Path(os.environ["NS4AR_DATA_DIR"], name, file_name)


def read_log(name):
    if name != "tafeng":
        log = ns.load(name, warn=False).to_frame().astype({"user": str, "item": str})
        return log.loc[log["click"] == 1, ["user", "item", "time"]]
    columns = {"CUSTOMER_ID": "user", "PRODUCT_ID": "item", "TRANSACTION_DT": "time"}
    log = pd.read_csv(get_data_path(name, "log.csv.gz"), dtype=str, usecols=list(columns))
    log = log.rename(columns=columns)
    return log.assign(time=(pd.to_datetime(log["time"]) - pd.Timestamp(0)).dt.total_seconds())


def load_or_train(run, data, settings):
    if (run / "model.npz").exists():
        return ns.Recommender.load(run)
    return ns.Recommender(**settings).fit(data, run, overwrite=True)


class CosineBaseline:
    """The plain cosine of the items' sets of groups, where `keys` of `log` identify a group."""

    def __init__(self, log, keys):
        item_indices, self.items = pd.factorize(log["item"])
        pairs = log.groupby(keys).ngroup().to_numpy(), item_indices
        matrix = sparse.csr_array((np.ones(len(log)), pairs)).sign()
        self.counts = pd.Series(matrix.sum(axis=0), self.items).sort_values(ascending=False)
        self.best_sellers = set(self.counts.index[: len(self.items) // 100])
        self.matrix = (matrix * matrix.sum(axis=0) ** -0.5).tocsr()
        self.transposed = self.matrix.T.tocsr()

    def rank(self, cart, k):
        indices = self.items.get_indexer(cart)
        scores = (self.transposed[indices] @ self.matrix).sum(axis=0)
        scores[indices] = -1
        return self.items[np.argsort(-scores, kind="stable")[:k]].tolist()

    def rank_best_sellers(self, cart, k):
        return [item for item in self.counts.index[: k + len(cart)] if item not in cart][:k]

    def compute_best_seller_share(self, lists):
        return np.mean([item in self.best_sellers for items in lists for item in items])


def find_similar(handler, items, k):
    records = handler.find_similar(SimilarOptions(items, k)).iter_records()
    return [[str(entry["item"]) for entry in record["items"]] for record in records]


def measure_similar(name, work_directory):
    """The Jaccard index of the attributes of an item and each of its five neighbours."""
    log = read_log(name)
    data, settings = (log, {}) if name == "tafeng" else (name, SIMILAR_SETTINGS)
    handler = load_or_train(work_directory / name, data, settings).handler
    vectors_only = replace(handler, model=replace(handler.model, cooccurrence_weight=0))
    column, separator = KIND_COLUMNS[name]
    cells = pd.read_csv(get_data_path(name, "items.tsv.gz"), sep="\t", dtype=str).dropna()
    kinds = dict(zip(cells.iloc[:, 0], cells[column].str.split(separator).map(set), strict=True))
    baseline, results = CosineBaseline(log, "user"), {}

    def compute_jaccard(item, other):
        return len(kinds[item] & kinds[other]) / len(kinds[item] | kinds[other])

    for label, user_count_range in USER_COUNT_RANGES.items():
        candidates = baseline.counts.index[baseline.counts.between(*user_count_range)]
        # The method was chosen on the items with an even checksum.
        items = sorted(
            item for item in candidates if item in kinds and zlib.crc32(item.encode()) % 2
        )
        items = np.random.default_rng(0).permutation(items)[:MAX_QUERY_COUNT].tolist()
        lists_by_method = {
            "similar": find_similar(handler, items, 5),
            "vectors": find_similar(vectors_only, items, 5),
            "cosine": [baseline.rank([item], 5) for item in items],
        }
        results[label] = {"queries": len(items)}
        for method, lists in lists_by_method.items():
            pairs = [(item, b) for item, others in zip(items, lists, strict=True) for b in others]
            results[label][method] = {
                "score": np.mean([compute_jaccard(*pair) for pair in pairs if pair[1] in kinds]),
                "best_sellers": baseline.compute_best_seller_share(lists),
            }
    return results


def measure_complementary(name, work_directory):
    """Recall@10 of the rest of each basket in the last 14 days. The method was chosen earlier."""
    log = read_log(name)
    is_later = log["time"] > log["time"].max() - 14 * 86_400
    model = load_or_train(
        work_directory / f"{name}-earlier", log[~is_later], COMPLEMENTARY_SETTINGS
    )
    baseline, rng = CosineBaseline(log[~is_later], ["user", "time"]), np.random.default_rng(0)
    later = log[is_later & log["item"].isin(baseline.items)].drop_duplicates()
    baskets = [items for items in later.groupby(["user", "time"])["item"].agg(list) if items[1:]]
    sample = rng.permutation(len(baskets))[:MAX_QUERY_COUNT]
    baskets = [rng.permutation(baskets[index]).tolist() for index in sample]

    def rank_complements(cart, k):
        frame = model.similar_items(cart=cart, k=k, relation="complementary")
        return frame["item"].astype(str).tolist()

    rank_functions = {
        "complementary": rank_complements,
        "cosine": baseline.rank,
        "best_sellers": baseline.rank_best_sellers,
    }
    results = {}
    for label, share in {"one item": 0, "half of the basket": 0.5}.items():
        carts = [basket[: max(1, round(share * len(basket)))] for basket in baskets]
        targets = [set(basket) - set(cart) for basket, cart in zip(baskets, carts, strict=True)]
        results[label] = {"queries": len(carts)}
        for method, rank in rank_functions.items():
            lists = [rank(cart, 10) for cart in carts]
            recalls = [
                len(t & set(items)) / len(t) for t, items in zip(targets, lists, strict=True)
            ]
            results[label][method] = {
                "score": np.mean(recalls),
                "best_sellers": baseline.compute_best_seller_share(lists),
            }
    return results


def format_table(results, relation):
    headers = {
        "similar": ["Users of the item", "Items", "`similar`", "Vectors alone", "Cosine of users"],
        "complementary": [
            "Given",
            "Baskets",
            "`complementary`",
            "Cosine of baskets",
            "Best-sellers",
        ],
    }
    rows = []
    for name, results_by_label in results[relation].items():
        for label, result in results_by_label.items():
            query_count, *methods = result.values()
            cells = ["{score:.3f} ({best_sellers:.0%})".format(**method) for method in methods]
            rows.append([name, label, f"{query_count:,}", *cells])
    return format_markdown_table(["Data", *headers[relation]], rows, text_columns=(0, 1))


def main(_):
    directory = Path(flags.FLAGS.work)
    basket_logs = ["tafeng", "online-retail"]
    results = {
        "similar": {name: measure_similar(name, directory) for name in KIND_COLUMNS},
        "complementary": {name: measure_complementary(name, directory) for name in basket_logs},
    }
    storage.write_json(RESULTS_FILE, results)


if __name__ == "__main__":
    flags.DEFINE_string("work", "runs/related-items", "The directory for the runs.")
    app.run(main)
