"""The commands that change a saved run."""

import json
from collections.abc import Mapping
from typing import Any

import ns4ar_tf as ns
from ns4ar_tf.cli import summary
from ns4ar_tf.cli.flags import (
    CACHE_DIRECTORY_FLAG,
    JSON_FLAG,
    OVERWRITE_FLAG,
    RUN_FLAG,
    Command,
    Flag,
)
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.errors import UpdateRejectedError
from ns4ar_tf.persistence import storage

_ID_FILE_FLAGS = {
    "remove_items": Flag("A file of items that are never listed again, one id a line."),
    "remove_users": Flag("A file of users to delete, also from kept versions, one id a line."),
    "restore_items": Flag("A file of removed items to list again."),
    "restore_users": Flag("A file of removed users whose events are accepted again."),
}


def run_update(
    run: str, out: str | None, cache_dir: str | None, settings: dict[str, Any], **options: Any
) -> None:
    """Learn new events, change the catalogue, or remove users and items."""
    prints_json, out = options.pop("json"), out or run
    for name in _ID_FILE_FLAGS:
        if options[name] is not None:
            options[name] = storage.expand_path(options[name])
    model = ns.Recommender.load(run, cache_dir=cache_dir)
    try:
        report = model.update(out=out, **options, **settings).metrics["update"]
    except UpdateRejectedError as error:
        if prints_json:
            print(json.dumps({"status": "rejected"} | error.report, indent=2))
        raise
    print(json.dumps(report, indent=2) if prints_json else _format_update_summary(report, out))


def run_rollback(run: str, **options: bool) -> None:
    """Restore a run's previous version. Removals stay in force."""
    entry = ns.Recommender.rollback(run).metrics["updates"][-1]
    text = f"Restored version {entry['version']} of {run}, in place of {entry['undone_version']}."
    print(json.dumps(entry, indent=2) if options["json"] else text)


def _format_update_summary(report: Mapping[str, Any], directory: str) -> str:
    paragraphs = []
    if "gate" in report:  # the update had --data
        paragraphs.append(summary.format_evaluation_summary(report, "the model before"))
    actions = [action for action in ("added", "removed", "restored") if action in report]
    if "gate" not in report and not any(report["added"].values()):
        actions.remove("added")
    sentences = [f"{action.capitalize()} {_format_counts(report[action])}." for action in actions]
    if pending_count := report.get("pending_events"):
        sentences += [
            f"Events kept until their user and item reach --min_count: {pending_count:,}."
        ]
    sentences.append(f"Saved in {directory}, as version {report['version']}.")
    return "\n\n".join([*paragraphs, " ".join(sentences)])


def _format_counts(counts: Mapping[str, int]) -> str:
    """Such as "2 events, 1 user and 0 items"."""
    *first, last = (f"{n:,} {name[:-1] if n == 1 else name}" for name, n in counts.items())
    return f"{', '.join(first)} and {last}"


COMMANDS = {
    "update": Command(
        run_update,
        RUN_FLAG
        | {
            "data": Flag("A log of the new events. Without it, nothing is trained."),
            "item_table": Flag("A file or URL of new or changed items."),
            "user_table": Flag("A file or URL of new or changed users."),
        }
        | _ID_FILE_FLAGS
        | {
            "force": Flag("Learn events that are far outside the run's history.", bool, False),
            "out": Flag("The directory for the updated run. By default, --run."),
        }
        | OVERWRITE_FLAG
        | CACHE_DIRECTORY_FLAG
        | JSON_FLAG,
        {"input": ReadSettings},
        common_settings=(),
    ),
    "rollback": Command(run_rollback, RUN_FLAG | JSON_FLAG),
}
