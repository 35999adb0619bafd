"""Assigns roles to columns: by flags, then by the run's schema, then by names and cells."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from ns4ar_tf.data import labels
from ns4ar_tf.data.dataset import format_list
from ns4ar_tf.data.readers.context import THRESHOLD_FLAGS, ReadContext
from ns4ar_tf.data.readers.names import (
    STANDARD_NAMES,
    find_column,
    find_standard_columns,
    normalize_name,
)
from ns4ar_tf.data.readers.raw_table import TEXT, RawTable, list_paths, match_cells
from ns4ar_tf.data.readers.times import are_dates, are_epochs
from ns4ar_tf.data.readers.values import parse_numbers
from ns4ar_tf.data.schema import ID_ROLES, ROLES, LogSchema, get_column_flag
from ns4ar_tf.errors import InputError

AMBIGUOUS_NAMES = {"score", "weight", "time", "timems"}  # also a model score, a mass, a duration
CERTAIN_TIME_NAMES = STANDARD_NAMES["time"][0] - AMBIGUOUS_NAMES
EVENT_TYPE_NAME = re.compile(
    r"(events?|action|activity|interaction|feedback|behaviou?r|order)?(type|kind|status)"
    r"|feedback|reaction|vote|outcome"
)
PACKED_IDS = r"\S*\d\W{0,2}(?: \S*\d\W{0,2})+$|\w*\d(?:[,;|]\w*\d){2,}$|\[.*,.*\]$"
SAMPLE_ROWS, MAX_LABELS, MIN_ROWS_FOR_ID_CHECK = 2000, 30, 10


class ColumnRoles:
    """The roles of the columns in `tables`, which are the files of one log."""

    def __init__(self, tables: list[RawTable], context: ReadContext) -> None:
        self.tables, self.context, self.settings = tables, context, context.settings
        self.source, self.has_header = tables[0].source, tables[0].has_header
        self.schema, self.add_note = context.schema or LogSchema(), tables[0].notes.append
        flags = {role: flag for role in ROLES if (flag := get_column_flag(self.settings, role))}
        for table in tables:
            for path in (dict(self.schema.roles) | flags).values():
                table.expand_path(path)
        self.names = list(dict.fromkeys(name for table in tables for name in table.frame))
        self.roles: dict[str, str] = {}
        self.explicit_roles = set(flags)  # from a flag or the schema, and never inferred
        self.ignored: set[str] = set()  # columns to which the schema gives no role
        for role, flag in flags.items():
            self._apply_flag(role, flag)
        self._apply_schema()
        # Without a header, the ids come in the order of the training log.
        schema_order = [
            r for n in self.schema.columns for r in ID_ROLES if self.schema.roles[r] == n
        ]
        for role in ID_ROLES if tables[0].has_lists else schema_order or ID_ROLES:
            self._infer_id(role)

    @property
    def unassigned(self) -> list[str]:
        return [name for name in self.names if name not in {*self.roles.values(), *self.ignored}]

    def infer_event_columns(self) -> None:
        """Adds the label, the rating and the time. Invalid rows must have been dropped."""
        self._assign("label", self._find_standard("label"))
        if "label" not in self.roles or self.settings.min_rating is not None:
            self._assign("rating", self._find_standard("rating"))
        self._check_packed_ids()
        self._infer_time()
        self._infer_label()
        self._check_ambiguous_rating()
        if not self.has_header:
            self._check_unnamed_columns()
        missing_roles = self.context.required_roles - self.roles.keys()
        if "rating" in self.roles and not self.schema.columns and not self.settings.click_events:
            missing_roles -= {"label"}  # either may have marked the impressions
        for role in sorted(missing_roles):
            if not self.context.schema:
                problem = f"--{THRESHOLD_FLAGS[role]} needs a {role} column among {self._format()}"
                raise self._make_error(f"{problem}. Name it with --{role}_column.")
            name = f" {self.schema.roles[role]!r}" if role in self.schema.roles else ""
            raise self._make_error(
                f"the run's {role} column{name} is not among {self._format()}. Add it, name "
                f"another with --{role}_column, or pass --{role}_column=none."
            )

    def get_cells(self, column: str | None) -> list[pd.Series]:
        """The cells of `column` in each table that has it."""
        return [table.frame[column] for table in self.tables if column in table.frame]

    def sample_values(self, column: str) -> pd.Series:
        """Distinct values of `column` as text: a sample, or all of them if they are few."""
        series = self.get_cells(column)
        step = sum(map(len, series)) // SAMPLE_ROWS + 1
        values = set().union(*(collect_texts(cells.iloc[::step]) for cells in series))
        if len(values) <= MAX_LABELS:
            with suppress(TypeError, NotImplementedError):  # cells that hold lists
                values = set().union(*(collect_texts(cells.drop_duplicates()) for cells in series))
        return pd.Series(sorted(values), dtype=TEXT)

    def _make_error(self, problem: str) -> InputError:
        return InputError(f"{self.source}: {problem}")

    def _format(self, names: list[str] | None = None) -> str:
        """`names` (default: all) for a message, with the paths of nested fields."""
        cells = {n: next(iter(self.get_cells(n)[0].dropna()), None) for n in names or self.names}
        return format_list([repr(p[:40]) for n in cells for p in list_paths(n, cells[n])], 40)

    def _find_standard(self, role: str) -> list[str]:
        basket = [self.roles["basket"]] if "basket" in self.roles else []  # may be the time too
        return find_standard_columns(self.unassigned + basket, role)

    def _apply_flag(self, role: str, flag: str) -> None:
        if flag == "none" and role not in ID_ROLES:
            return
        if not (column := find_column(flag, self.names)):
            raise self._make_error(
                f"--{role}_column={flag} is not in its columns, {self._format()}."
            )
        if column in self.roles.values() and role not in ("weight", "basket"):
            raise InputError(f"--{role}_column={flag} names a column that has another role.")
        self.roles[role] = column

    def _apply_schema(self) -> None:
        schema, columns = self.schema, {}  # this log's column for each of the schema's
        if self.has_header or not schema.columns:
            named_columns = [n for n in schema.columns if n in self.names or not n.isdigit()]
            references = named_columns or schema.roles.values()
            if schema.has_header and not self.tables[0].has_lists:
                columns = {name: find_column(name, self.names) for name in references}
        elif len(self.names) == len(schema.columns) and not self.tables[0].has_lists:
            columns = dict(zip(schema.columns, self.names, strict=True))
        flagged_columns = set(self.roles.values())
        for role, name in schema.roles.items():
            column = columns.get(name)
            if column and role not in self.explicit_roles and column not in flagged_columns:
                self.roles[role] = column
                self.explicit_roles.add(role)
        id_columns = [schema.roles.get(role) for role in ID_ROLES]
        self.ignored = {column for n, column in columns.items() if column and n not in id_columns}

    def _assign(self, role: str, candidates: list[str]) -> None:
        if role in self.explicit_roles or not candidates:
            return
        if len(candidates) > 1:
            names = " or ".join(map(repr, candidates))
            raise self._make_error(f"{names} could be the {role}. Choose with --{role}_column.")
        self.roles[role] = candidates[0]

    def _infer_id(self, role: str) -> None:
        if self.has_header:
            self._assign(role, self._find_standard(role))
        elif role not in self.roles:
            candidates = [n for n in self.unassigned if not are_dates(self.sample_values(n))]
            self._assign(role, candidates[:1])
        for table in self.tables:
            if self.roles.get(role) not in table.frame:
                is_header = any(find_standard_columns(self.names, r) for r in STANDARD_NAMES)
                advice = "." if is_header else ", or pass --header=no if that row is data."
                problem = f"has no {role} column among {self._format(list(table.frame))}"
                raise InputError(f"{table.source} {problem}. Name it with --{role}_column{advice}")

    def check_inferred_ids(self) -> None:
        """Refuses an id column that was chosen by name alone if its cells cannot be ids."""
        event_columns = [n for r in ("label", "rating", "time") for n in self._find_standard(r)]
        others = [name for name in self.unassigned if name not in event_columns]
        if self.context.schema or not (others and self.has_header):
            return
        for role in [role for role in ID_ROLES if role not in self.explicit_roles]:
            if problem := _diagnose_ids(self.get_cells(column := self.roles[role])):
                raise self._make_error(
                    f"column {column!r} is named like the {role}, but {problem}. Pass "
                    f"--{role}_column={column!r} if it is, or else one of {self._format(others)}."
                )

    def _is_attribute(self, column: str) -> bool:
        """Whether `column` has one value for each user, or each item, as a birthday does."""
        frames = [table.frame for table in self.tables if column in table.frame]
        rows = pd.concat([frame.iloc[:: len(frame) // SAMPLE_ROWS + 1] for frame in frames])
        id_columns = [self.roles[role] for role in ID_ROLES]
        rows = rows[[*id_columns, column]].astype(str).drop_duplicates()
        return any(
            len(rows) > rows[ids].nunique() == len(rows.drop_duplicates([ids, column]))
            for ids in id_columns
        )

    def _check_packed_ids(self) -> None:
        are_ids_named = self.has_header or self.explicit_roles.issuperset(ID_ROLES)
        known = self.context.known_ids.get("item", ())
        for column in [self.roles["item"], *([] if are_ids_named else self.unassigned)]:
            cells, is_item = self.sample_values(column), column == self.roles["item"]
            packed = [text for text in cells[match_cells(cells, PACKED_IDS)] if text not in known]
            is_allowed = is_item and self.settings.layout == "table"
            if 3 * len(packed) > len(cells) and not (is_allowed or are_dates(cells)):
                advice = "Give each event a row of its own"
                if is_item and len(self.names) == 2 and re.fullmatch(r"[\w ]+", packed[0]):
                    advice = "Pass --layout=lists if they are the user's items"
                advice += ", or pass --layout=table if a cell is one id." if is_item else "."
                problem = f"column {column!r} packs several ids, as in {packed[0][:40]!r}"
                raise self._make_error(f"{problem}. {advice}")

    def _infer_time(self) -> None:
        named = self._find_standard("time")
        is_certain = named == self.unassigned or CERTAIN_TIME_NAMES & set(
            map(normalize_name, named)
        )
        # Another column of dates is no substitute for the one that the schema names.
        is_required = "time" in self.context.required_roles and self.schema.columns
        if is_certain or "time" in self.explicit_roles or (is_required and self.has_header):
            self._assign("time", named)
            return
        date_columns = [n for n in self.unassigned if has_dates(n, self.sample_values(n))]
        standard = find_standard_columns(date_columns, "time")
        per_event = [name for name in date_columns if self._may_be_event_time(name)]
        competing = [] if set(standard) & set(per_event) else per_event
        self._assign("time", standard + competing or named)
        if not (column := self.roles.get("time")):
            for name in date_columns:
                self.add_note(f"{name!r} holds dates; --time_column would split by them")
        elif self.has_header and column not in named:
            self.add_note(f"{column!r} is the time, by its cells; --time_column overrules")

    def _may_be_event_time(self, column: str) -> bool:
        if not self.has_header or "time" in self.context.required_roles:
            return True
        return not ((self.sample_values(column) == "").any() or self._is_attribute(column))

    def _infer_label(self) -> None:
        """A column that may distinguish clicks from other events is never silently ignored."""
        for column in [] if "label" in self.explicit_roles else self.unassigned:
            if not self._may_hold_labels(column):
                continue
            if self.has_header or "label" in self.roles:
                examples = format_list(self.sample_values(column).tolist())[:80]
                raise self._make_error(
                    f"column {column!r} ({examples}) could tell clicks from other events. Pass "
                    f"--label_column={column!r} if it does, or "
                    f"--label_column={self.roles.get('label', 'none')} if not."
                )
            self.roles["label"] = column

    def _may_hold_labels(self, column: str) -> bool:
        """Even a constant `column` may: a day's file can hold only impressions."""
        cells, name = self.sample_values(column)[: MAX_LABELS + 1], normalize_name(column)
        keys = set(map(labels.normalize_label, cells)) - {""}
        is_rated = "rating" in self.roles and not self._is_rating_ambiguous()
        is_unlabelled = "label" not in self.roles and not is_rated
        has_gaps = not all(cells)
        if is_unlabelled and "click" in name and (has_gaps or keys & labels.IMPRESSION_LABELS):
            return True  # a click count with zeros, or click times with gaps
        if not keys or len(cells) > MAX_LABELS:
            return False
        is_undo = labels.UNDO_EVENT_PATTERN.fullmatch
        if (is_undo(name) and keys - labels.IMPRESSION_LABELS) or any(map(is_undo, keys)):
            return True
        are_all_clicks = self.has_header and keys <= labels.CLICK_LABELS and not has_gaps
        if "label" in self.roles or are_all_clicks:
            return False
        varies, is_event = len(cells) > 1, labels.EVENT_PATTERN.fullmatch
        are_standard = keys <= labels.CLICK_LABELS | labels.IMPRESSION_LABELS
        if is_unlabelled and are_standard and (varies or not self.has_header):
            return True
        if any(map(is_event, keys)) or keys & labels.parse_labels(self.settings.click_events):
            return True
        if varies and self._is_attribute(column):
            return False
        words = re.findall("[A-Z]?[a-z]+|[A-Z]+", " ".join(cells))  # as in `item_click`
        has_event_word = any(is_event(word.lower()) for word in words)
        return has_event_word or (varies and bool(EVENT_TYPE_NAME.fullmatch(name)))

    def _is_rating_ambiguous(self) -> bool:
        is_explicit = "rating" in self.explicit_roles or self.tables[0].row_unit == "edge"
        return not is_explicit and normalize_name(self.roles.get("rating", "")) in AMBIGUOUS_NAMES

    def _check_ambiguous_rating(self) -> None:
        if self._is_rating_ambiguous() and self.settings.min_rating is None:
            column = self.roles["rating"]
            if any((parse_numbers(cells) <= 0).any() for cells in self.get_cells(column)):
                raise self._make_error(
                    f"column {column!r} has values of 0 or less. Pass --rating_column={column!r} "
                    "if those rows are not clicks, or --rating_column=none if they are."
                )

    def _check_unnamed_columns(self) -> None:
        """Without a header, an unassigned column needs a flag, and the assumed order is noted."""
        unassigned = [name for name in self.unassigned if (self.sample_values(name) != "").any()]
        if len(unassigned) == 1 and self.source.endswith(".rating"):  # the suffix is the header
            self._assign("rating", [unassigned.pop()])
        inferred_ids = [role for role in ID_ROLES if role not in self.explicit_roles]
        for role in inferred_ids if unassigned and "time" not in self.roles else ():
            if are_epochs(self.sample_values(column := self.roles[role])):
                flags = f"--time_column={column} or --{role}_column={column}"
                raise self._make_error(f"column {column} may be a time or an id. Pass {flags}.")
        if unassigned and self.explicit_roles.issubset(ID_ROLES):
            column = unassigned[0]
            options = [f"--{r}_column={column}" for r in STANDARD_NAMES if r not in self.roles]
            options += ["--layout=lists"] if len(self.roles) == len(ID_ROLES) else []
            raise self._make_error(
                f"there is no header to say what column {column} (such as "
                f"{self.sample_values(column).iloc[-1][:30]!r}) holds. Pass the one that is true: "
                f"{', '.join(options)}; or --rating_column=none to ignore it."
            )
        if inferred_ids and self.context.kind == "training" and not self.tables[0].has_lists:
            self.add_note(
                f"no header, so column {self.roles['user']} is taken for the user and column "
                f"{self.roles['item']} for the item; --user_column and --item_column say otherwise"
            )


def _diagnose_ids(series: list[pd.Series]) -> str | None:
    """Why the normalised cells in `series` are unlikely to be ids, or None."""
    row_count = sum(map(len, series))
    empty_count = sum(int((cells == "").sum()) for cells in series)
    if row_count < MIN_ROWS_FOR_ID_CHECK:
        return None
    if 2 * empty_count >= row_count:
        return f"is empty in {empty_count:,} of {row_count:,} rows"
    if len({text for cells in series for text in cells.cat.categories[:3]} - {""}) == 1:
        return "has only one value"
    numbers = parse_numbers(series[0].iloc[:SAMPLE_ROWS])
    restarts = numbers[1:] == 1
    if restarts.any() and np.all(restarts | (np.diff(numbers) == 1)):
        return "counts lines: 1, 2, 3, 1, ..."
    return None


def has_dates(column: str, values: pd.Series) -> bool:
    """Whether `column`, of which `values` are distinct texts, holds dates or epoch numbers."""
    is_id = re.search(r"(id|no|number|code|key)$", normalize_name(column))
    return are_dates(values) or (not is_id and are_epochs(values))


def collect_texts(cells: pd.Series) -> set[str]:
    """The distinct `cells` as stripped text, with "" for a missing one."""
    return {str(cell).strip() for cell in cells.astype(object).where(cells.notna(), "").tolist()}
