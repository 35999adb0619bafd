"""Reads the files of a directory or glob as one log, or as the partitions of a given split."""

import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from ns4ar_tf.data.dataset import Dataset, format_list
from ns4ar_tf.data.labels import EVENT_PATTERN
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.files import read_file, strip_compression_suffix
from ns4ar_tf.data.readers.names import normalize_name
from ns4ar_tf.data.readers.raw_table import RawTable, make_column_names
from ns4ar_tf.data.readers.rows import read_rows
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.data.table import TEST, TRAIN, VALID
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence.ownership import is_managed_file, is_recommendations_file
from ns4ar_tf.persistence.storage import expand_path
from ns4ar_tf.utils.urls import is_url

PARTITIONS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
PARTITIONS |= dict.fromkeys(["valid", "validate", "validation", "val", "dev"], VALID)
PARTITION_NAME = re.compile(
    rf"(?:.*[._-])?({'|'.join(PARTITIONS)})([._-](?:exposed|shown|impressions))?"
)
LOG_NAME = re.compile(
    r".*\.(csv|tsv|txt|dat|data|inter|rating|parquet|pq|(nd)?jsonl?)|[^.]*\d[^.]*"
)
NON_LOG_NAME = re.compile(r"(items|users)(\..*)?|(readme|license|manifest|~\$|_[^=]*$).*")
HIDDEN_NAME = re.compile(r"\..*|config\.json|metrics\.json|.*\.npz|tensorboard|_success")
NAME_WORD = r"(?=[a-f]*[g-z])[a-z]{3,}"  # excludes the digits or hash that number a file
TRANSACTION_LOGS = ("_delta_log", ".hoodie", "metadata/*.metadata.json")  # Delta, Hudi, Iceberg


def read_directory(
    root: Path, entries: list[Path], context: ReadContext, is_glob: bool = False
) -> list[Dataset]:
    """The chunks of the log among `entries`, which are below `root` and may come from a glob."""
    impressions = None if is_url(context.settings.impressions) else context.settings.impressions
    impressions_path = impressions and expand_path(impressions).resolve()
    entries = [path for path in _filter_hidden(entries) if path.resolve() != impressions_path]
    logs = [path for path in entries if _is_log(path, is_glob)]
    logs = logs or [path for path in entries if path.is_dir() and _list_files([path])]
    partitions: dict[tuple[int, bool], Path] = {}  # by partition, and whether it is impressions
    for path in logs:
        if match := PARTITION_NAME.fullmatch(strip_compression_suffix(path).stem.lower()):
            other = partitions.setdefault((PARTITIONS[match[1]], bool(match[2])), path)
            if other != path:
                raise InputError(f"{other} and {path.name} are the same partition. Remove one.")
    if (TRAIN, False) in partitions:
        chunks = _read_partitions(root, partitions, context)
    elif partitions and len(partitions) == len(logs):
        raise InputError(f"{root} has no train file. Add one, such as train.txt or train.csv.")
    else:
        chunks = read_rows(read_files(root, logs, context, is_glob), context)
    files = {path for chunk in chunks for path in chunk.files}
    directories = {directory for path in files for directory in path.parents}
    for path in entries:  # grows by the entries of each directory that was read
        entries += _filter_hidden(list(path.iterdir())) if path.resolve() in directories else []
    used = files | directories
    if skipped := [str(path.relative_to(root)) for path in entries if path.resolve() not in used]:
        note = f"skipped, as no part of the log: {format_list(skipped, 50)}"
        chunks[0].reports[0].notes.append(note)
    return chunks


def read_files(
    root: Path, paths: list[Path], context: ReadContext, is_glob: bool = False
) -> list[RawTable]:
    """The files at or below `paths`, with their Hive partition columns. They must be one log."""
    if not (files := _list_files(paths)):
        entries = format_list([path.name for path in sorted(root.iterdir())]) or "nothing"
        raise InputError(f"{root} holds no log, only {entries}. Name the log's file.")
    for directory in {parent for path in files for parent in path.parents}:
        if any(any(directory.glob(pattern)) for pattern in TRANSACTION_LOGS):
            raise InputError(
                f"{directory} is a Delta, Hudi or Iceberg table, whose files include deleted "
                "rows. Export its current version as plain Parquet."
            )
    tables = [read_file(path, context) for path in files]
    if len({table.has_lists for table in tables if not table.frame.empty}) > 1:
        raise InputError(f"{root} holds lists and tables. Pass --layout=lists if all are lists.")
    spellings: dict[str, str] = {}
    kinds, column_sets, name_stems = set(), set(), set()
    for path, table in zip(files, tables, strict=True):
        if table.frame.empty:
            continue
        parts = path.relative_to(root).parts
        for name, _, value in (unquote(part).partition("=") for part in parts[:-1] if "=" in part):
            value = value.replace("__HIVE_DEFAULT_PARTITION__", "")
            table.frame[name] = table.frame.get(name, value)
        names = [spellings.get(normalize_name(name), name) for name in table.frame]
        spellings = {normalize_name(name): name for name in table.frame} | spellings
        if set(names) - set(table.frame):
            table.frame.columns = make_column_names(names)
        words = re.findall("[a-z]+", "/".join(part for part in parts if "=" not in part).lower())
        keywords = frozenset(w for w in words if w in PARTITIONS or EVENT_PATTERN.fullmatch(w))
        kinds.add((table.has_header, keywords))
        column_sets.add(frozenset(table.frame))
        name_stems.add(tuple(re.findall(NAME_WORD, path.name.lower().partition(".")[0])))
    # A column may be added one day, but files of different names must have the same columns.
    are_alike = len(column_sets) == 1 and (is_glob or all(table.has_header for table in tables))
    if len(kinds) > 1 or (len(name_stems) > 1 and not are_alike and root.suffix != ".parquet"):
        raise InputError(
            f"{root} holds {format_list([str(path.relative_to(root)) for path in files])}, whose "
            "names or columns say that they are not one log. Name one file, or a glob of those "
            "that belong together. A file of impressions goes in --impressions."
        )
    return tables


def _filter_hidden(paths: list[Path]) -> list[Path]:
    """`paths` without hidden files and those of a run that was saved beside its log."""
    return [path for path in sorted(paths) if not HIDDEN_NAME.fullmatch(path.name.lower())]


def _is_log(path: Path, is_glob: bool = False) -> bool:
    name = strip_compression_suffix(path).name.lower()
    is_table = name.endswith(".parquet") or "=" in name
    matches = is_table if path.is_dir() else is_glob or LOG_NAME.fullmatch(name)
    return bool(matches) and not (
        NON_LOG_NAME.fullmatch(name) or is_managed_file(path) or is_recommendations_file(path)
    )


def _list_files(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif not NON_LOG_NAME.fullmatch(path.name.lower()):
            entries = _filter_hidden(list(path.iterdir()))
            files += _list_files([entry for entry in entries if entry.is_dir() or _is_log(entry)])
    return files


def _read_partitions(
    root: Path, paths: dict[tuple[int, bool], Path], context: ReadContext
) -> list[Dataset]:
    """Reads the train file first, and the others by its schema."""
    if context.settings.impressions:
        raise InputError(
            f"{root} is already split, and --impressions is not. Put the impressions of the "
            "training period in the directory, as train_exposed.csv."
        )
    chunks: list[Dataset] = []
    for (partition, is_impressions), path in sorted(paths.items()):
        if chunks and (schema := chunks[0].schema):
            kind = "impressions" if is_impressions else "held_out"
            known_ids = {"user": set(chunks[0].user_ids), "item": set(chunks[0].item_ids)}
            context = ReadContext.from_schema(schema, kind, ReadSettings())
            context = replace(context, known_ids=known_ids)
        for chunk in read_rows(read_files(path, [path], context), context):
            partitions = np.full(len(chunk.table), partition, np.uint8)
            chunks.append(replace(chunk, table=replace(chunk.table, partitions=partitions)))
    return chunks
