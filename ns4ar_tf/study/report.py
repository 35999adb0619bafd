"""A comparison as a self-contained HTML page."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ns4ar_tf.data import Split
from ns4ar_tf.evaluation.diagnostics import ITEM_GROUPS, USER_GROUPS
from ns4ar_tf.persistence import storage
from ns4ar_tf.study.results import ExperimentResult
from ns4ar_tf.study.tables import Table

_DIAGNOSTIC_TITLES = {
    "hardness": "Hardness",
    "valid_clicks": "Validation clicks",
    **{group: group.capitalize() for group in (*USER_GROUPS, *ITEM_GROUPS)},
    "coverage": "Coverage",
    "shown_auc": "AUC against shown",
}


def write_report(
    path: Path, tables: list[Table], failures: dict[str, str], splits: dict[str, Split]
) -> None:
    """Writes the report.

    Args:
        path: The HTML file.
        tables: One table for each section.
        failures: The error message of each run that failed.
        splits: The data sets, by name.
    """
    loader = jinja2.PackageLoader("ns4ar_tf", "study")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    sections = [
        {
            "table": table,
            "split": splits[table.data],
            "curves": _plot_learning_curves(table),
            "diagnostics": _make_diagnostics_table(table),
            "settings": {
                label: runs[0]["settings"]
                for label, runs in table.results.items()
                if "settings" in runs[0]
            },
        }
        for table in tables
    ]
    template = environment.get_template("report.html.jinja")
    storage.write_text(path, template.render(sections=sections, failures=failures))


def _make_diagnostics_table(table: Table) -> dict[str, Any]:
    available_names = {name for runs in table.results.values() for name in runs[0]["diagnostics"]}
    names = [name for name in _DIAGNOSTIC_TITLES if name in available_names]

    def format_cell(runs: list[ExperimentResult], name: str) -> str:
        values = [run["diagnostics"][name] for run in runs if name in run["diagnostics"]]
        return f"{100 * np.mean(values):.2f}" if values else ""

    return {
        "header": ["Sampler", *(_DIAGNOSTIC_TITLES[name] for name in names)],
        "rows": [
            [label, *(format_cell(runs, name) for name in names)]
            for label, runs in table.results.items()
        ],
    }


def _plot_learning_curves(table: Table) -> str:
    """A Base64-encoded PNG. Each row's first seed is opaque, and the others are translucent."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    epoch_axes, time_axes = figure.subplots(1, 2, sharey=True)
    metric = next(iter(next(iter(table.results.values()))[0]["valid"]))
    trained = [run for runs in table.results.values() for run in runs if "curve" in run]
    time_key, time_label = "curve_cpu_seconds", "CPU seconds, with precomputation and validation"
    if not all(time_key in run for run in trained):
        time_key, time_label = "curve_seconds", "seconds of precomputation and training"
    lines = []
    for row_index, runs in enumerate(table.results.values()):
        style = {"color": colormaps["tab10"](row_index % 10), "ls": "-" if row_index < 10 else "--"}
        if "curve" not in runs[0]:
            style["ls"] = ":"
            for axes in (epoch_axes, time_axes):
                line = axes.axhline(100 * runs[0]["valid"][metric], lw=1, **style)
        else:
            for run in reversed(runs):
                curve, alpha = 100 * run["curve"], 1 if run is runs[0] else 0.2
                run_style = style | {"alpha": alpha, "marker": "." * (len(curve) == 1)}
                epoch_axes.plot(np.arange(1, len(curve) + 1), curve, **run_style)
                (line,) = time_axes.plot(run[time_key], curve, **run_style)
        lines.append(line)
    epoch_axes.set(xlabel="epoch", ylabel=f"validation {table.header[1]}, %")
    time_axes.set(xlabel=time_label, xscale="log")
    time_axes.xaxis.set_major_formatter("{x:g}")
    time_axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
    epoch_axes.xaxis.get_major_locator().set_params(integer=True)
    legend = figure.legend(lines, list(table.results), loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return base64.b64encode(buffer.getvalue()).decode()
