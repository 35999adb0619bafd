"""Plots accuracy on Gowalla against the number of negatives, from the result files."""

import pandas as pd

from experiments.measure import RESULTS_DIRECTORY
from ns4ar_tf.persistence import storage

STUDIES = ("few-gowalla", "many-gowalla", "curve-gowalla")
_CLICKS_PER_USER = 0.9 * 810_128 / 29_858  # a tenth of the training file is for validation
_LINE_STYLES = {
    "ns4ar": ("NS4AR", "o"),
    "popularity_per_user": ("By popularity, for each user", "s"),
    "popularity": ("By popularity, shared by the batch", "D"),
    "dns_mn": ("Hardest of M for each click (DNS)", "^"),
}


def read_points():
    """Each trained row's sampler, the negatives that it scores, and its mean test Recall@20."""
    rows = []
    for study in STUDIES:
        results = pd.read_csv(RESULTS_DIRECTORY / study / "results.csv")
        recalls = results.groupby("sampler")["recall@20"].mean()
        for name, settings in storage.read_json(
            RESULTS_DIRECTORY / study / "settings.json"
        ).items():
            label = name.removeprefix("gowalla lightgcn ")
            candidates = None if settings.get("pool") else settings["candidates"]
            negative_count = settings.get("pool") or candidates * _CLICKS_PER_USER
            rows.append((settings["sampler"], negative_count, candidates, 100 * recalls[label]))
    return pd.DataFrame(rows, columns=["sampler", "negatives", "candidates", "recall"])


def plot_recall_by_negatives(path):
    from matplotlib.figure import Figure

    points = read_points().sort_values("negatives")
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for sampler, (label, marker) in _LINE_STYLES.items():
        line = points[points["sampler"] == sampler]
        axes.semilogx(line["negatives"], line["recall"], marker=marker, label=label)
    full_softmax_recall = points.loc[points["sampler"] == "full", "recall"].item()
    for point in points.dropna().itertuples():
        coordinates = (point.negatives, point.recall)
        offset = (7, -14 if point.recall < full_softmax_recall else 0)  # avoids the lines
        axes.annotate(
            f"M = {point.candidates:.0f}", coordinates, offset, textcoords="offset points"
        )
    axes.axhline(
        full_softmax_recall, color="black", linestyle=":", label="Full softmax: all 40,981 items"
    )
    axes.set(
        title="Gowalla, LightGCN with 64 dimensions",
        xlabel="negatives scored for each user in an epoch",
        ylabel="test Recall@20, percent",
    )
    ticks = [8, 32, 256, 1024, 4096]
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.xaxis.minorticks_off()
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
