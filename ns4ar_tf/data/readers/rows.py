"""Converts the raw tables of one log to a `Dataset`."""

from collections import Counter
from dataclasses import replace
from itertools import chain, pairwise, product

import numpy as np
import pandas as pd

from ns4ar_tf.data import labels, validation
from ns4ar_tf.data.dataset import Dataset, ReadReport, concatenate_datasets, format_list
from ns4ar_tf.data.readers import id_columns, values
from ns4ar_tf.data.readers.columns import ColumnRoles
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.invalid_rows import drop_invalid_rows
from ns4ar_tf.data.readers.memory import check_reading_memory
from ns4ar_tf.data.readers.names import QUANTITY_NAME, find_standard_columns, normalize_name
from ns4ar_tf.data.readers.raw_table import RawTable, convert_to_text
from ns4ar_tf.data.readers.times import infer_date_order, read_times
from ns4ar_tf.data.schema import ID_ROLES, ROLES, LogSchema, get_time_unit
from ns4ar_tf.data.table import CLICK, IMPRESSION, InteractionTable
from ns4ar_tf.errors import InputError


def read_rows(tables: list[RawTable], context: ReadContext) -> list[Dataset]:
    """Chunks for `concatenate_datasets`. The first has the report and schema of all `tables`."""
    source = format_list([table.source for table in tables])
    files = tuple(table.path.resolve() for table in tables if table.path)
    tables = [t for t in tables if len(t.frame)] or [t for t in tables if len(t.frame.columns)]
    if not tables:
        if context.kind == "training":
            raise InputError(f"{source} is empty. It needs rows of a user and an item.")
        return [replace(Dataset.from_ids([], []), reports=(ReadReport(source, 0),), files=files)]
    columns = ColumnRoles(tables, context)
    roles, missing_ids = columns.roles, context.settings.missing_ids
    integer_roles = set(ID_ROLES)
    for table, role in product(tables, ID_ROLES):
        if not id_columns.normalize_id_column(table, roles[role], missing_ids):
            integer_roles.discard(role)
    id_count = sum(len(t.frame[roles[role]].cat.categories) for t in tables for role in ID_ROLES)
    check_reading_memory(source, sum(len(table.frame) for table in tables), id_count=id_count)
    columns.check_inferred_ids()
    for table in tables:
        drop_invalid_rows(table, {role: roles[role] for role in ID_ROLES})
    if any(len(table.frame) for table in tables):
        columns.infer_event_columns()
    elif context.kind == "training":
        raise InputError(
            f"{source} has no row with both a user (column {roles['user']!r}) and an item "
            f"(column {roles['item']!r}). Check --user_column and --item_column."
        )
    if context.kind == "impressions" and "click" not in normalize_name(roles.get("label", "")):
        roles.pop("label", None)  # in a file of impressions, 1 may mean "shown"
    if context.kind == "training":
        _note_absent_labels(columns)
    quantities = _drop_returns(columns)
    date_order = infer_date_order(columns.get_cells(roles.get("time")), context.settings.date_order)
    timestamps = _read_timestamps(columns, date_order)
    baskets = _encode_baskets(columns) if "basket" in roles else None
    chunks = [_read_table(t, columns, times) for t, times in zip(tables, timestamps, strict=True)]
    _check_id_formats(chunks)
    if baskets is not None:  # a basket may span files
        dataset = concatenate_datasets(source, chunks)
        chunks = [replace(dataset, table=replace(dataset.table, baskets=baskets))]

    ordered_roles = {role: roles[role] for role in ROLES if role in roles}
    reported_roles = ordered_roles | ({"quantity": ", ".join(quantities)} if quantities else {})
    if tables[0].has_lists:
        reported_roles = {"user": "first on its line", "item": "the rest"}
    report = ReadReport(
        source,
        sum(len(chunk.table) for chunk in chunks),
        reported_roles,
        [name for name in columns.names if name not in [*roles.values(), *quantities]],
        dict(sum((table.dropped for table in tables), Counter())),
        list(dict.fromkeys(note for table in tables for note in table.notes)),
    )
    schema = LogSchema(
        context.settings,
        tuple(columns.names),
        ordered_roles,
        _get_required_roles(columns, chunks),
        columns.has_header,
        tables[0].has_lists,
        date_order,
        integer_id_roles=tuple(role for role in ID_ROLES if role in integer_roles),
    )
    chunks[0] = replace(chunks[0], reports=(report,), schema=schema, files=files)
    if not files:  # Python callers get integers back only for an in-memory source
        users, items = (role in integer_roles for role in ID_ROLES)
        chunks[0] = replace(chunks[0], integer_users=users, integer_items=items)
    return chunks


def _get_required_roles(columns: ColumnRoles, chunks: list[Dataset]) -> tuple[str, ...]:
    """A rating is required only if it separates clicks from impressions."""
    has_impressions = any((chunk.table.event_types == IMPRESSION).any() for chunk in chunks)
    is_rating_used = has_impressions or columns.settings.min_rating is not None
    optional_roles = [*ID_ROLES, *([] if is_rating_used else ["rating"])]
    return tuple(role for role in ROLES if role in columns.roles and role not in optional_roles)


def _note_absent_labels(columns: ColumnRoles) -> None:
    for flag in ("click_events", "impression_events"):
        if flag_labels := labels.parse_labels(getattr(columns.settings, flag)) - {"all"}:
            series = columns.get_cells(columns.roles.get("label"))
            texts = chain(*(convert_to_text(cells.drop_duplicates()) for cells in series))
            present = sorted(set(map(labels.normalize_label, texts)) - {""})
            for label in sorted(flag_labels.difference(present)):
                known = format_list(present, 20) or "none"
                columns.add_note(f"no row has the label {label!r} of --{flag} (labels: {known})")


def _drop_returns(columns: ColumnRoles) -> list[str]:
    """Drops the rows with a negative quantity or weight. Returns the quantity columns."""
    names = [name for name in columns.names if name not in columns.roles.values()]
    quantities = [name for name in names if QUANTITY_NAME.fullmatch(normalize_name(name))]
    reasons = dict.fromkeys(quantities, "quantity") | {columns.roles.get("weight"): "weight"}
    for table in columns.tables if columns.context.kind != "pairs" else ():
        for name in filter(table.frame.__contains__, reasons):
            mask = values.are_negative(table.frame[name])
            table.drop_rows(mask, f"a row with a negative {reasons[name]}")
    return quantities


def _read_timestamps(columns: ColumnRoles, date_order: str) -> list[np.ndarray | None]:
    """The timestamps of each table, after the rows with outliers were dropped from it."""
    name, context = columns.roles.get("time", ""), columns.context
    timed_tables = [table for table in columns.tables if name in table.frame and len(table.frame)]
    times = {table: read_times(table, name, date_order) for table in timed_tables}
    sources = {get_time_unit(times[table]): table.source for table in times if len(times) > 1}
    if len(sources) > 1:
        raise InputError(
            f"{sources['unix_seconds']} has dates where {sources['ordinal']} has other numbers. "
            "Write the times alike, or pass --time_column=none."
        )
    if times and context.kind != "histories":
        all_times, *others = times.values()
        all_times = np.concatenate([all_times, *others]) if others else all_times
        if np.isfinite(cutoff := validation.find_outlier_cutoff(all_times, context.time_range)):
            reason = f"a row dated long after the others, from {validation.format_date(cutoff)} on"
            for table in times:
                table.drop_rows(times[table] >= cutoff, reason)
                times[table] = times[table][times[table] < cutoff]
    return [times.get(table) for table in columns.tables]


def _encode_baskets(columns: ColumnRoles) -> np.ndarray:
    """A code for each user and basket id, or -1. Fills empty labels from the same basket."""

    def read_texts(role: str) -> pd.Series:
        name = columns.roles.get(role)
        series = [table.frame.reindex(columns=[name])[name] for table in columns.tables]
        return (
            pd.concat(map(convert_to_text, series), ignore_index=True).str.strip().replace("", None)
        )

    keys = pd.DataFrame({"user": read_texts("user"), "basket": read_texts("basket")})
    codes = keys.groupby(["user", "basket"], sort=False).ngroup()  # NaN without a basket id
    if (label := columns.roles.get("label")) and (cells := read_texts("label")).hasnans:
        groups = cells.groupby(codes)
        cells = cells.fillna(groups.transform("first").where(groups.transform("nunique") == 1))
        for table in columns.tables:
            table_cells, cells = cells[: len(table.frame)], cells[len(table.frame) :]
            if label in table.frame:
                table.frame = table.frame.assign(**{label: table_cells.array})
    return codes.fillna(-1).to_numpy(np.int32)


def _check_id_formats(chunks: list[Dataset]) -> None:
    """A spreadsheet that saves one file of a log turns 007 into 7."""
    for first, second in pairwise(chunks):
        for role in ID_ROLES:
            ids, previous_ids = (set(getattr(chunk, f"{role}_ids")) for chunk in (second, first))
            validation.check_leading_zeros(
                second.name, ids - previous_ids, first.name, previous_ids - ids
            )


def _read_table(table: RawTable, columns: ColumnRoles, timestamps: np.ndarray | None) -> Dataset:
    context, settings = columns.context, columns.settings
    roles = {role: name for role, name in columns.roles.items() if name in table.frame}
    for role in columns.roles.keys() - roles.keys():
        name = columns.roles[role]
        other = next(other for other in columns.tables if name in other.frame)
        renamed = [column for column in table.frame if column not in other.frame]
        if renamed or (context.schema and role in context.required_roles):
            problem = f"{table.source} has {repr(renamed[0]) if renamed else 'no column'}"
            raise InputError(
                f"{problem} where {other.source} has {name!r}. Give the files the same columns."
            )
        columns.add_note(f"{table.source} lacks {name!r}, and is read without it")
    encoded_ids = []
    for role in ID_ROLES:
        known_ids = context.known_ids.get(role, frozenset())
        if settings.missing_ids is None:
            others = find_standard_columns(columns.unassigned, role)
            advice = f", or pass --{role}_column={others[0]}" if others else ""
            id_columns.check_placeholder_ids(table, roles[role], known_ids, advice)
        encoded_ids.append(id_columns.encode_ids(table, roles[role], known_ids))
    (user_ids, users), (item_ids, items) = encoded_ids
    default_type = IMPRESSION if context.kind == "impressions" else CLICK
    event_types, weights = np.full(len(users), default_type, np.uint8), None
    event_names: tuple[str, ...] = ()
    if "label" in roles:
        event_types, event_names = values.read_labels(table, roles["label"], settings)
    if "rating" in roles:
        is_low = ~values.read_ratings(table, roles["rating"], settings.min_rating)
        event_types[is_low & (event_types == CLICK)] = IMPRESSION
    if "weight" in roles:
        weights = values.read_weights(table, roles["weight"], event_types)
    interactions = InteractionTable(users, items, event_types, timestamps, weights)
    return Dataset(table.source, user_ids, item_ids, interactions, event_names)
