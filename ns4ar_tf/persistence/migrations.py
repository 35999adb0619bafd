"""Everything that the package knows of the files of earlier releases.

A migration takes stored content and returns stored content of the current format. It uses stored
names only, so no change to a Python class can break it. The exception is `log_schema_migration`.

    Release   config   metrics   model   held_out   weights   checkpoint   manifest
    0.1.0     1        1         1       1          -         1            -
    0.2.0     2        1         1       1          -         1            -
    0.3.0     3        2         2       2          1         2            1
    0.4.0     4        2         3       2          2         2            1
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.persistence.archives import Content
from ns4ar_tf.persistence.codec import KIND

# Run configurations

_SETTINGS_IMPLIED_BEFORE_FORMAT_3 = {
    "initializer": "normal",
    "dropout": 0.0,
    "region_share": 0.0,
    "keep_moments": False,
    "signals": ["affinity", "popularity"],
    "warm_start": False,
    "similarity_power": 0.5,
    "test_users": 2**31,
}
# Formats 1 and 2 stored a number, "ladder", in place of these hyperparameter presets.
_PRESET_SETTINGS = (
    *("temperature", "half_rank", "popularity_power", "pool"),
    *("layers", "dim", "skip_layer_0"),
)
_FIRST_PRESETS = {1: (0.11, 2, 0.9, 4096, 1, 128, False), 2: (0.1, 2, 0.8, 4096, 2, 128, True)}
_OTHER_PRESETS = (
    (0.15, 50, 0.6, 1024, 2, 64, False),
    (0.24, 200, 0.6, 1024, 2, 64, False),
    (0.40, 300, 0.4, 1024, 2, 64, False),
)
# Input settings that a migration adds. Resumed work must read its data with them.
IMPLIED_INPUT_SETTINGS = ("impression_events",)


def migrate_run_config(stored: Mapping[str, Any]) -> Content:
    """Migrate a `config.json`, a `best.json`, a search's record or a comparison's row."""
    config = {"format": 1, **stored}  # the rows of the first comparisons have no version
    if config["format"] in (1, 2):
        rows = (_FIRST_PRESETS[config.pop("ladder", 1)], *_OTHER_PRESETS)
        config["recipes"] = [dict(zip(_PRESET_SETTINGS, row, strict=True)) for row in rows]
        config = _SETTINGS_IMPLIED_BEFORE_FORMAT_3 | config | {"format": 3, "given": []}
    if config["format"] == 3:
        config |= {"format": 4, "split_version": 1, "rerank": False, "pipeline_stopping": False}
        if config.get("click_events"):
            config["impression_events"] = "all"
        config["train_users"] = 0
    return config


def drop_resume_only_settings(settings: Content) -> Content:
    """Return stored `settings` for a new run, without the earlier split version and SQL query."""
    return {
        name: value for name, value in settings.items() if name not in ("split_version", "query")
    }


def migrate_metrics(content: Content) -> Content:
    """Migrate a `metrics.json`. Release 0.3.0 added its "run_files", and 0.4.0 its "run_id"."""
    return {"run_files": ["config.json", "model.npz", "held_out.npz"], "run_id": None} | content


def add_chosen_settings(config: Content, metrics: Content) -> Content:
    """Complete a finished run's `config`: before 0.3.0, only `metrics` had the chosen settings."""
    return config | metrics.get("chosen", {})  # absent if the graph model was not trained


# Models

_CLICK, _IMPRESSION = 0, 1
_LEARNED, _UNLEARNED, _WITHHELD = 0, 1, 2
_EVENT_ROW = np.dtype(
    [("users", "i4"), ("timestamps", "f8"), ("items", "i4"), ("event_types", "u1")]
)
# Format 2 stored Python names. By class: the kind, and each field by its Python name.
_FORMAT_2_SCORERS = {
    "PerItem": ("per_item", {"scores": "scores"}),
    "ItemToItem": (
        "item_to_item",
        {
            "matrix": "matrix",
            "source": "source",
            "places": "position_weights",
            "mean_life": "mean_life",
            "item_scale": "item_scale",
            "standardized": "standardized",
            "gain": "gain",
            "spread_of": "scale_like",
        },
    ),
    "Vectors": (
        "vectors",
        {
            "items": "item_vectors",
            "users": "user_vectors",
            "pooling_weights": "pooling_weights",
            "places": "position_weights",
            "mapping": "projection",
            "length": "query_norm",
            "typical": "default_query",
        },
    ),
}
MISSING_WEIGHTS_MESSAGE = (
    "This run is from release 0.2.0 or earlier, which stored no weights to start from. "
    "Train once more on the whole log; that run can be updated."
)


def migrate_model(version: int, content: Content, read_weights: Callable[[], Content]) -> Content:
    """Migrate the `content` of a `model.npz` of format `version`.

    Format 2 kept withheld events in `weights.npz`, whose content `read_weights` returns.
    """
    if version == 1:
        scorer = _migrate_format_1_scorer(content)
        content = content | {"clicks": content["history"], "rows": np.arange(len(content["users"]))}
        content |= {"learned": None, "repeats": False, "table": None, "half_support": 0}
    elif version == 2:
        scorer = _migrate_format_2_scorer(content)
    else:
        return content
    users, items = (
        _make_record(
            "vocabulary",
            entity=entity,
            ids=np.array(content[f"{entity}s"], object),
            integer_ids=integer_ids,
        )
        for entity, integer_ids in zip(("user", "item"), content["integer_ids"], strict=True)
    )
    history = _make_record(
        "interactions",
        table=_migrate_events(content, read_weights()),
        shape=[len(users["ids"]), len(items["ids"])],
        max_partition=_UNLEARNED,
        repeats=content["repeats"],
    )
    queries = _make_record(
        "queries", history=history, user_indices=content["rows"], learned_partition=_LEARNED
    )
    model = _make_record(
        "model",
        users=users,
        items=items,
        pipeline=_make_record("pipeline", retriever=scorer),
        queries=queries,
        item_attributes=content["table"] and _migrate_item_table(content["table"]),
        similarity_shrinkage=content["half_support"],
    )
    return {"model": model}


def _make_record(kind: str, /, **fields: Any) -> Content:
    return {KIND: kind, **fields}


def _migrate_format_1_scorer(content: Content) -> Content:
    """Its score was u·v + bias + blend × affinity × std(u·v) / std(affinity)."""
    item_vectors = content["item_vectors"]
    scorers = {
        "embeddings": _make_record(
            "vectors",
            item_vectors=np.ascontiguousarray(item_vectors[:, :-1]),
            user_vectors=content["user_vectors"][:, :-1],
            pooling_weights=(np.maximum(content["popularity"], 1) ** -0.5).astype(np.float32),
            projection=content["fold_in"],
            default_query=content["typical_user"],
        ),
        "popularity": _make_record("per_item", scores=item_vectors[:, -1].copy()),
    }
    weights = dict.fromkeys(scorers, 1.0)
    if content["blend"]:
        scorers["affinity"] = _make_record(
            "item_to_item", matrix=content["similarity"], standardized=True, scale_like="embeddings"
        )
        weights["affinity"] = content["blend"]
    return _make_record("weighted_sum", scorers=scorers, weights=weights)


def _migrate_format_2_scorer(content: Content) -> Content:
    scorers = {}
    for index, (name, class_name) in enumerate(content["forms"].items()):
        kind, field_names = _FORMAT_2_SCORERS[class_name]
        fields = {new: content[f"{index}_{old}"] for old, new in field_names.items()}
        scorers[name] = _make_record(kind, **fields)
    return _make_record("weighted_sum", scorers=scorers, weights=content["weights"])


def _migrate_item_table(table: Content) -> Content:
    columns = {name: np.array(cells, object) for name, cells in table["columns"].items()}
    return _make_record(
        "attribute_table",
        ids=np.array(table["ids"], object),
        columns=_make_record("mapping", entries=columns),
    )


def _migrate_events(model: Content, weights: Content) -> Content:
    """Build one sorted table from the matrices and event arrays of formats 1 and 2."""
    rows = _get_event_rows(model)
    partitions = np.full(len(rows), _LEARNED, np.uint8)
    if model["learned"] is not None:
        is_unlearned = model["learned"][rows["users"], rows["items"]] == 0
        partitions[is_unlearned & (rows["event_types"] == _CLICK)] = _UNLEARNED
    known = weights if "clicks" in weights else {"clicks": model["clicked"]}
    if known["clicks"] is not None:
        rows = np.append(rows, _get_event_rows(known))
        partitions = np.pad(partitions, (0, len(rows) - len(partitions)), constant_values=_WITHHELD)

    # The sort is stable, so the history's row of an event precedes its duplicate in `known`.
    keys = [rows[name] for name in ("event_types", "items", "timestamps", "users")]
    order = np.lexsort(keys)
    is_first = np.ones(len(order), bool)
    is_first[1:] = rows[order[1:]] != rows[order[:-1]]
    order = order[is_first]
    event_types, items, timestamps, users = (column[order] for column in keys)
    timestamps[np.isinf(timestamps)] = np.nan
    return _make_record(
        "interaction_table",
        users=users,
        items=items,
        event_types=event_types,
        timestamps=timestamps if "event_times" in model else None,
        partitions=partitions[order] if partitions[order].any() else None,
    )


def _get_event_rows(content: Content) -> np.ndarray:
    """A missing timestamp is infinity, which sorts last as NaN does, but equals itself."""

    def make_rows(starts: np.ndarray, items: np.ndarray, times: Any, event_type: int) -> np.ndarray:
        rows = np.empty(len(items), _EVENT_ROW)
        rows["users"] = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        rows["items"], rows["timestamps"], rows["event_types"] = items, times, event_type
        return rows

    if "event_times" in content:
        starts, items, times = (content[f"event_{name}"] for name in ("starts", "items", "times"))
        rows = make_rows(starts, items, times, _CLICK)
    else:
        rows = make_rows(content["clicks"].indptr, content["clicks"].indices, np.inf, _CLICK)
    if (shown := content.get("shown")) is not None:
        rows = np.append(rows, make_rows(shown.indptr, shown.indices, np.inf, _IMPRESSION))
    return rows


def migrate_weights(version: int, content: Content) -> Content:
    """Migrate the `content` of a `weights.npz` of format `version`."""
    if version > 1:
        return content
    networks = {
        name: _make_record(
            "network",
            weights=[content[f"{name}_{index}"] for index in range(array_count)],
            best_epoch=best_epoch,
            weight_stds=weight_stds,
        )
        for name, (best_epoch, array_count, weight_stds) in content["networks"].items()
    }
    state = _make_record(
        "update_state",
        networks=networks,
        signal_options=content["options"],
        withheld_item_ids=content["later_items"],
    )
    return {"weights": state}


def migrate_held_out(
    version: int,
    content: Content,
    learned: sparse.csr_array,
    valid_users: int,
    compute_ranks: Callable[[sparse.csr_array, sparse.csr_array, int | None], sparse.csr_array],
) -> Content:
    """Migrate a `held_out.npz`. Format 1 stored the held-out clicks and not their ranks.

    Args:
        version: The file's format.
        content: The file's content.
        learned: The clicks that the model learned. A partition that overlaps them is dropped.
        valid_users: The number of users that the run was validated on.
        compute_ranks: Takes held-out clicks, excluded clicks and the maximum number of users.
    """
    if version > 1:
        return content
    arguments = {"valid": (learned, valid_users), "test": (learned.maximum(content["valid"]), None)}
    return {
        f"{partition}_ranks": compute_ranks(clicks, *arguments[partition])
        for partition, clicks in content.items()
        if clicks.nnz and not clicks.multiply(learned).nnz
    }


def get_unmeasurable_metrics(metrics: Content, measured: Iterable[str]) -> Content:
    """Return the stored `metrics` of the partitions, not among `measured`, that have no ranks."""
    return {p: metrics[p] for p in ("valid", "test") if p in metrics and p not in measured}


def migrate_checkpoint(version: int, content: Content) -> Content:
    """Migrate the `content` of a checkpoint of format `version`."""
    return {"best_score": content.get("best_merit")} | content if version == 1 else content


# Comparisons


def migrate_experiment_result(content: Content) -> Content:
    """Migrate the `content` of one run of a comparison. Before 0.3.0 only Recall was kept."""
    return {"scores": content["curve"]} | content if "curve" in content else content


def get_hashed_settings(settings: Content) -> Content:
    """Return those of a row's `settings` that its file names hash. Format 1 had no "ladder"."""
    return {name: value for name, value in settings.items() if (name, value) != ("ladder", 1)}


def get_searched_settings(trial_parameters: Iterable[Mapping[str, Any]]) -> set[str]:
    """Return the settings in `trial_parameters`. Before 0.3.0 a row did not store them."""
    return {name for parameters in trial_parameters for name in parameters}


# Output directories

PROJECTOR_FILE = "embeddings/projector_config.pbtxt"
_EXPORT_FILES = (
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-00000-of-00001",
    *(f"embeddings/{s}.{kind}" for s in ("users", "items") for kind in ("parquet", "bytes", "tsv")),
)
# Releases before 0.3.0 wrote no manifest. By file name, a pattern for the first bytes.
SIGNATURES = {
    "metrics.json": rb'\{\s*"format": \d+,.*"most_popular": ',
    "best.json": rb'\{\s*"format": \d+,\s*"data": .*"fingerprint": "\w+",.*"tuning": \{',
    "trials.csv": rb"number,value,state(,params_\w+)*\s",
    "plan.json": rb'\{\s*"format": \d+,\s*"rows": \{.*"fingerprint": ',
    "settings.json": rb'\{\s*(\}|"[^\n]+": \{\s*"encoder": .*"split_seed": )',
    "results.csv": rb"data,encoder,sampler,seed,recall@\d+,[\w@,]+,seconds\s",
    "diagnostics.csv": rb"data,encoder,sampler,seed,valid recall@\d+,",
    "tables.md": rb"(### [^\n]*\s*\| Sampler \| Recall@|Test figures in percent: the mean)",
    "tables.tex": rb"\\begin\{table\}\\centering\s*\\caption\{[^\n]*Test figures in percent: the",
    "report.html": rb"<!doctype html>.{,200}<title>Negative samplers compared</title>",
    "projector_config.pbtxt": rb'embeddings \{ tensor_name: "items" tensor_path: "items\.bytes" ',
}


def find_export_directory(path: Path) -> Path | None:
    """Return the export that `path` may belong to. Only its PROJECTOR_FILE has a signature."""
    for name in _EXPORT_FILES:
        if path.match(name):
            directory = path.parents[name.count("/")]
            graph = directory / "saved_model.pb"
            is_foreign = graph.is_file() and b"Unknown user" not in graph.read_bytes()
            return None if is_foreign else directory
    return None


def migrate_manifest(content: Content) -> Content:
    """Migrate a manifest's `content`. Format 1 did not describe the latest commit."""
    return {"removed": [], "installed": []} | content if content["format"] == 1 else content


def describe_commit(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the removed and installed names of a run of 0.3.0 that was committed with `names`."""
    return [".ns4ar-next"], sorted(names, key=lambda name: name == "metrics.json")
