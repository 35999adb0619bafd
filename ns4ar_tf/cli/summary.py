"""Formats the metrics of a run and of an evaluation as text."""

import shlex
from collections.abc import Mapping
from typing import Any

type Metrics = Mapping[str, float]
_SPLIT_DESCRIPTIONS = {
    "random": "Tested on a random tenth of each user's clicks",
    "time": "Tested on the latest tenth of each user's clicks",
    "last": "Tested on each user's last click",
    "given": "Tested on the directory's own test file",
    "global_time": "Tested on the latest clicks",
}


def format_metric_table(rows: Mapping[str, Metrics]) -> str:
    """The metrics of each of `rows`, by its label."""
    names = list(dict.fromkeys(name for metrics in rows.values() for name in metrics))
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{name:>12}" for name in names)]
    for label, metrics in rows.items():
        cells = (f"{metrics[name]:12.4f}" if name in metrics else f"{'-':>12}" for name in names)
        lines.append(label.ljust(width) + "".join(cells))
    return "\n".join(lines)


def format_run_summary(metrics: Mapping[str, Any], directory: str) -> str:
    """A run's `metrics` beside its baselines, and the next command for its `directory`."""
    partition = "test" if "test" in metrics else "valid"
    rows = {"this model": metrics[partition]}
    if graph_metrics := metrics.get(f"{partition}_without_blend"):
        rows["its graph model alone"] = graph_metrics
    baselines = metrics.get("baselines", {}).get(partition) or {
        "most-popular": metrics["most_popular"][partition]
    }
    weights = ", ".join(f"{name} {weight:.2f}" for name, weight in metrics["blend"].items())
    lines = [
        *_describe_sample(metrics.get("sample")),
        *_describe_split(metrics, partition),
        "",
        format_metric_table(rows | _label_baselines(baselines)),
        "",
        f"Signals, with their weights: {weights}.",
        *_describe_unused_signals(metrics),
        *_describe_skipped_stages(metrics),
        *_describe_reranker(metrics.get("reranker")),
        *(f"Left out: {count:,} {reason}." for reason, count in metrics["left_out"].items()),
        f"Saved in {directory}, after {sum(metrics['seconds'].values()):.0f} s. Next:",
        f"  ns4ar recommend --run={shlex.quote(directory)} --out=recommended.csv",
    ]
    return "\n".join(lines)


def _describe_sample(sample: Mapping[str, int] | None) -> list[str]:
    if not sample:
        return []
    return [
        f"Trained on {sample['users']:,} of {sample['all_users']:,} users (--train_users). "
        "Every user is served, and was tested, from their history alone."
    ]


def _describe_unused_signals(metrics: Mapping[str, Any]) -> list[str]:
    unused = metrics.get("unused_signals")
    return [f"Tried, without a gain on validation: {', '.join(unused)}."] if unused else []


def _describe_skipped_stages(metrics: Mapping[str, Any]) -> list[str]:
    skipped = metrics.get("skipped_for_time")
    return [f"Skipped to keep --time_limit: {', '.join(skipped)}."] if skipped else []


def _describe_reranker(report: Mapping[str, Any] | None) -> list[str]:
    if not report:
        return []
    if "valid" not in report:
        return ["Reranker: not tried."]
    outcomes = {
        (True, True): "tried and kept",
        (False, False): "tried and not kept",
        (True, False): "in the tested model, and not in the saved one",
        (False, True): "in the saved model, and not in the tested one",
    }
    return [f"Reranker: {outcomes[report['tested'], report['saved']]}."]


def _describe_split(metrics: Mapping[str, Any], partition: str) -> list[str]:
    split, user_count = metrics.get("cut", {}), metrics.get("users", {}).get(partition)
    description = (
        _SPLIT_DESCRIPTIONS[metrics["split"]]
        if partition == "test"
        else "There is no test file; on validation"
    )
    if partition in split:
        verb = "Tested" if partition == "test" else "Validated"
        description = f"{verb} on the clicks from {split[partition]['from']} on"
    lines = [f"{description} ({user_count:,} users)." if user_count else f"{description}."]
    if partition in split:
        lines += _describe_cold_start_shares(split[partition])
    if "reason" in split:
        lines.append(f"The log is split for each user, and not at a date: {split['reason']}.")
    return lines


def _describe_cold_start_shares(shares: Mapping[str, float]) -> list[str]:
    if not (shares["new_users"] or shares["new_items"]):
        return []
    return [
        f"New users made {shares['new_users']:.1%} of these clicks, and are not scored. "
        f"{shares['new_items']:.1%} were on new items, which count."
    ]


def _label_baselines(baselines: Mapping[str, Metrics]) -> dict[str, Metrics]:
    return {name.replace("-", " "): metrics for name, metrics in baselines.items()}


def format_evaluation_summary(report: Mapping[str, Any], label: str = "this model") -> str:
    """A run's `report` on later clicks. `label` names the run's row."""
    if not report["users"]:
        return "No known user has a new click, so there is nothing to score."
    table = format_metric_table({label: report["test"]} | _label_baselines(report["baselines"]))
    heading = f"Scored on the new clicks of known users: {report['users']:,}."
    return "\n".join([heading, *_describe_cold_start_shares(report), "", table])
