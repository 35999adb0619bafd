"""Plots each row's test Recall against the CPU time of its training, from the result files."""

import pandas as pd

from experiments.measure import RESULTS_DIRECTORY

_LOSS_MARKERS = {"rank_bpr": "o", "softmax": "s", "bpr": "^"}


def read_points(studies):
    """The mean Recall@20 and CPU seconds of each trained row of each of `studies`."""
    frames = []
    for study in studies:
        results, diagnostics = (
            pd.read_csv(RESULTS_DIRECTORY / study / name)
            for name in ("results.csv", "diagnostics.csv")
        )
        frames.append(results.merge(diagnostics).query("encoder != 'none'").assign(study=study))
    runs = pd.concat(frames).groupby(["data", "sampler", "study"], sort=False)
    return runs[["cpu_seconds", "recall@20"]].mean().reset_index()


def plot_recall_by_cpu_time(path, studies):
    """A panel for each data set. A line joins the rows of `studies` with one "sampler, loss"."""
    from matplotlib.figure import Figure

    points = read_points(studies)
    samplers = points["sampler"].str.partition(", ")[0].unique()
    colors = {sampler: f"C{index}" for index, sampler in enumerate(samplers)}
    panels = points.sort_values("cpu_seconds").groupby("data")
    figure = Figure(figsize=(3 + 4.5 * len(panels), 4), layout="constrained")
    all_axes, lines = figure.subplots(1, len(panels), squeeze=False)[0], {}
    for axes, (data, panel) in zip(all_axes, panels, strict=True):
        for label, rows in panel.groupby("sampler"):
            sampler, loss = label.split(", ")
            style = {"color": colors[sampler], "marker": _LOSS_MARKERS[loss]}
            (lines[label],) = axes.plot(rows["cpu_seconds"], 100 * rows["recall@20"], **style)
        axes.set(title=data, xlabel="CPU seconds of training", ylabel="test Recall@20, percent")
        axes.set_xlim(0, 1.1 * panel["cpu_seconds"].max())
    figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)
