"""Writes the results of a comparison as CSV, Markdown, LaTeX and JSON."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from ns4ar_tf.persistence import storage
from ns4ar_tf.study.grid_search import get_best_trial
from ns4ar_tf.study.plan import Row
from ns4ar_tf.study.results import ExperimentResult
from ns4ar_tf.study.tables import FLAGS_LEGEND, Table
from ns4ar_tf.utils.spreadsheets import escape_csv_formulas

SEARCH_FILE = "search.csv"
_LABEL_COLUMNS = ("data", "encoder", "sampler", "seed")
_LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def write_result_files(
    directory: Path, results: list[ExperimentResult], tables: list[Table], failures: dict[str, str]
) -> pd.DataFrame:
    """Writes both CSV files, both table files and settings.json, and returns results.csv.

    Args:
        directory: The output directory.
        results: The runs' results, each with the keys data, encoder, sampler and seed.
        tables: The same results, from `make_tables`.
        failures: The error message of each run that failed.
    """
    flags = {
        (table.data, runs[0]["encoder"], label): ", ".join(table.flags[label])
        for table in tables
        for label, runs in table.results.items()
    }
    result_rows, diagnostic_rows = [], []
    settings: dict[str, Any] = {}
    for result in results:
        labels = {name: result[name] for name in _LABEL_COLUMNS}
        row_key = result["data"], result["encoder"], result["sampler"]
        result_rows.append(labels | result["test"] | {"seconds": result["seconds"]})
        diagnostic_rows.append(
            labels
            | {f"valid {name}": value for name, value in result["valid"].items()}
            | {name: result.get(name) for name in ("best_epoch", "cpu_seconds")}
            | result["diagnostics"]
            | {"flags": flags[row_key]}
        )
        if "settings" in result:
            settings.setdefault(" ".join(row_key), result["settings"])
    for name, rows in (("results.csv", result_rows), ("diagnostics.csv", diagnostic_rows)):
        _write_csv(directory / name, rows)
    storage.write_text(directory / "tables.md", _format_markdown_page(tables, failures))
    storage.write_text(directory / "tables.tex", "\n".join(map(_format_latex_table, tables)))
    storage.write_json(directory / "settings.json", dict(sorted(settings.items())))
    return pd.DataFrame(result_rows)


def write_search_file(directory: Path, rows_by_data: dict[str, list[Row]]) -> None:
    """Writes `SEARCH_FILE` in `directory`, with a line for each trial of each row's grid search."""
    lines = [
        {"data": data, "encoder": row.encoder, "sampler": row.label, "score": trial.score}
        | {"chosen": trial is get_best_trial(row.trials)}
        | trial.point
        for data, rows in rows_by_data.items()
        for row in rows
        for trial in row.trials
    ]
    _write_csv(directory / SEARCH_FILE, lines)


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    escaped, _ = escape_csv_formulas(pd.DataFrame(rows))
    storage.write_text(path, escaped.to_csv(index=False, float_format="%.6g"))


def _format_markdown_page(tables: list[Table], failures: dict[str, str]) -> str:
    legends = {table.legend for table in tables}
    longest_legends = sorted(text for text in legends if f"{text} {FLAGS_LEGEND}" not in legends)
    failure_lines = [f"- {_escape_markdown(f'{run} {error}')}" for run, error in failures.items()]
    return "\n".join([*map(_format_markdown_table, tables), *longest_legends, "", *failure_lines])


def _format_markdown_table(table: Table) -> str:
    rows = [table.header, ["---", *["---:"] * (len(table.header) - 1)], *table.rows]
    lines = [f"| {' | '.join([_escape_markdown(label), *cells])} |" for label, *cells in rows]
    return "\n".join([f"### {_escape_markdown(table.title)}", "", *lines, ""])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\|<>*\[\]`&]", r"\\\g<0>", " ".join(text.split()))


def _format_latex_table(table: Table) -> str:
    def format_row(cells: list[str]) -> str:
        # The braces keep a leading [ or * from being parsed as an option of the preceding \\.
        return "{}" + " & ".join(map(_escape_latex, cells)) + r" \\"

    return "\n".join(
        [
            r"\begin{table}\centering",
            rf"\caption{{{_escape_latex(f'{table.title}. {table.legend}')}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"\hline",
            format_row(table.header) + r" \hline",
            *map(format_row, table.rows),
            r"\hline",
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    )


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))
