"""Aggregates the results of a comparison into tables with intervals, flags and paired tests."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ns4ar_tf.evaluation.statistics import (
    apply_holm_correction,
    compute_confidence_interval,
    compute_paired_difference,
    format_p_value,
)
from ns4ar_tf.study.convergence_checks import MOST_POPULAR, compute_flags
from ns4ar_tf.study.results import ExperimentResult

_LEGEND = (
    "Test metrics in percent: the mean and its 95% interval over seeds. The last two columns "
    "compare Recall with that of {}, paired over users and seeds. p is corrected by Holm's method."
)
FLAGS_LEGEND = (
    "A flagged row may understate its sampler: nothing is tested for it or against it, and it is "
    "the best baseline only if every baseline is flagged."
)
EDGE_COLUMN = "At the grid's edge"
_NON_BASELINE_SAMPLERS = ("ns4ar", "full")  # the sampler under test, and its upper bound

type Flags = dict[str, list[str]]  # by row label
type RowResults = dict[str, list[ExperimentResult]]  # by row label, one result per seed


@dataclass(frozen=True)
class Table:
    """The results of one data set and encoder, and their formatted cells."""

    data: str
    encoder: str
    results: RowResults
    header: list[str]
    rows: list[list[str]]
    flags: Flags
    legend: str

    @property
    def title(self) -> str:
        return f"{self.data}, {self.encoder}"


def make_tables(results: list[ExperimentResult], reference: str | None = None) -> list[Table]:
    """One table for each data set and encoder. Each ends with the untrained baselines.

    Args:
        results: The runs' results, each with the keys data, encoder, sampler and seed.
        reference: The label of the row that the others are tested against. A table without that
            row uses its best baseline.
    """
    groups: dict[tuple[str, str], RowResults] = defaultdict(lambda: defaultdict(list))
    for result in results:
        groups[result["data"], result["encoder"]][result["sampler"]].append(result)
    trained_data_sets = {data for data, encoder in groups if encoder != "none"}
    return [
        _make_table(data, encoder, row_results | groups.get((data, "none"), {}), reference)
        for (data, encoder), row_results in groups.items()
        if encoder != "none" or data not in trained_data_sets
    ]


def _make_table(data: str, encoder: str, results: RowResults, reference: str | None) -> Table:
    metrics = list(next(iter(results.values()))[0]["test"])
    most_popular = results[MOST_POPULAR][0] if MOST_POPULAR in results else None
    flags = {label: compute_flags(runs, most_popular) for label, runs in results.items()}
    if reference and reference in results:
        role, legend = "reference", _LEGEND.format("the reference row")
    else:
        reference, role = _select_best_baseline(results, flags, metrics[0])
        legend = _LEGEND.format(
            "the best baseline, the trained row other than NS4AR that validates best"
        )
    test_cells = {}
    if reference:
        test_cells = {reference: (role, "")} | _run_paired_tests(results, flags, reference)
    # A column is omitted if all of its cells are empty, as for the runs of an earlier release.
    optional_columns = {
        title: column
        for title, format_cell in _OPTIONAL_COLUMNS.items()
        if any((column := {label: format_cell(runs) for label, runs in results.items()}).values())
    }
    rows = []
    for label, runs in results.items():
        cells = [_format_mean([100 * run["test"][name] for run in runs]) for name in metrics]
        cells += [_format_seconds(runs, "seconds")]
        cells += [column[label] for column in optional_columns.values()]
        rows.append([label, *cells, ", ".join(flags[label]), *test_cells.get(label, ("", ""))])
    titles = [name.upper().replace("RECALL", "Recall") for name in metrics]
    header = ["Sampler", *titles, "Seconds", *optional_columns, "Flags", "Difference", "p"]
    if any(flags.values()):
        legend += f" {FLAGS_LEGEND}"
    return Table(data, encoder, results, header, rows, flags, legend)


def _format_mean(values: list[float]) -> str:
    margin = f" ± {compute_confidence_interval(np.array(values)):.2f}" if len(values) > 1 else ""
    return f"{np.mean(values):.2f}{margin}"


def _format_seconds(runs: list[ExperimentResult], key: str) -> str:
    values = [run[key] for run in runs if key in run]
    return f"{np.mean(values):.0f}" if values else ""


_OPTIONAL_COLUMNS: dict[str, Callable[[list[ExperimentResult]], str]] = {
    "CPU seconds": lambda runs: _format_seconds(runs, "cpu_seconds"),
    EDGE_COLUMN: lambda runs: ", ".join(runs[0].get("edge_settings", ())),
}


def _select_best_baseline(results: RowResults, flags: Flags, metric: str) -> tuple[str | None, str]:
    """The label of the default reference row, and the text of its Difference cell."""
    samplers = {
        label: runs[0]["settings"]["sampler"]
        for label, runs in results.items()
        if "settings" in runs[0]
    }
    baselines = [label for label in samplers if samplers[label] not in _NON_BASELINE_SAMPLERS]

    def get_sort_key(label: str) -> tuple[bool, float]:
        return not flags[label], float(np.mean([run["valid"][metric] for run in results[label]]))

    best_label = max(baselines or samplers, key=get_sort_key, default=None)
    return best_label, "best baseline" if baselines else "best"


def _run_paired_tests(
    results: RowResults, flags: Flags, reference: str
) -> dict[str, tuple[str, str]]:
    """The Difference and p cells of each row other than `reference`."""
    cells, differences = {}, {}
    for label, runs in results.items():
        if label == reference or not (pairs := _pair_by_seed(runs, results[reference])):
            continue
        difference = compute_paired_difference(*map(np.array, zip(*pairs, strict=True)))
        if flags[label] or flags[reference]:
            cells[label] = f"{100 * difference.mean:+.2f}", "not tested"
        else:
            differences[label] = difference
    p_values = np.array([difference.p_value for difference in differences.values()])
    for label, p_value in zip(differences, apply_holm_correction(p_values), strict=True):
        difference = differences[label]
        interval = f"{100 * difference.mean:+.2f} ± {100 * difference.half_width:.2f}"
        cells[label] = interval, format_p_value(p_value)
    return cells


def _pair_by_seed(
    runs: list[ExperimentResult], reference_runs: list[ExperimentResult]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Pairs of per-user recalls. An untrained row is deterministic, so it pairs with every seed."""
    return [
        (run["user_recalls"], reference["user_recalls"])
        for run, reference in itertools.product(runs, reference_runs)
        if run["seed"] == reference["seed"] or "settings" not in run or "settings" not in reference
    ]
