"""The columns and formats of a training log, by which every later file of its run is read."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ns4ar_tf.data.events import are_unix_timestamps
from ns4ar_tf.data.labels import classify_label, normalize_label
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.data.table import CLICK, FIRST_CUSTOM_EVENT_TYPE, IMPRESSION
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import storage

FORMAT_VERSION = 1
ID_ROLES = ("user", "item")
ROLES = (*ID_ROLES, "label", "rating", "time", "weight", "basket")

type TimeUnit = Literal["unix_seconds", "ordinal"]


@dataclass(frozen=True)
class LogSchema:
    """What `load` inferred from a training log.

    Attributes:
        settings: The reading settings of the run.
        columns: The log's column names in order, "1", "2", ... without a header. Empty if unknown.
        roles: The column name for each of `ROLES` that the log has. If `columns` is empty, the
            values of the column flags, which may be positions.
        required_roles: The roles besides user and item that a later file of events must have.
        has_header: Whether the log had a header row.
        has_lists: Whether each line held a user and then their items.
        date_order: "day_first" or "month_first" if a flag or the cells gave it, else "auto".
        time_unit: The unit of the timestamps after parsing; None without a time column.
        id_widths: The digit count for each id role whose ids are all zero-padded to one width.
        integer_id_roles: The id roles whose column had an integer type, as in a Parquet file.
        event_names: The normalised labels of the event types besides clicks and impressions.
    """

    settings: ReadSettings = field(default_factory=ReadSettings)
    columns: tuple[str, ...] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    required_roles: tuple[str, ...] = ()
    has_header: bool = True
    has_lists: bool = False
    date_order: str = "auto"
    time_unit: TimeUnit | None = None
    id_widths: Mapping[str, int] = field(default_factory=dict)
    integer_id_roles: tuple[str, ...] = ()
    event_names: tuple[str, ...] = ()

    @classmethod
    def from_settings(cls, settings: ReadSettings) -> LogSchema:
        """The schema of a log of which only the reading `settings` are known."""
        flags = {role: get_column_flag(settings, role) for role in ROLES}
        roles = {role: flag for role, flag in flags.items() if flag and flag != "none"}
        return cls(settings, roles=roles, date_order=settings.date_order)

    @classmethod
    def from_run(
        cls,
        settings: ReadSettings,
        user_ids: Collection[str],
        item_ids: Collection[str],
        timestamps: np.ndarray | None,
        has_impressions: bool,
    ) -> LogSchema:
        """Derives a schema for a run or a `Dataset` that has none.

        Args:
            settings: The run's reading settings.
            user_ids: The run's user ids, as text.
            item_ids: The run's item ids, as text.
            timestamps: The run's timestamps, or None if its log had none.
            has_impressions: Whether the run has impressions, which a later file must then mark.
        """
        schema = cls.from_settings(settings)
        is_required = {
            "label": settings.click_events or (has_impressions and not settings.impressions),
            "rating": settings.min_rating is not None,
            "time": timestamps is not None,
        }
        required_roles = tuple(
            role
            for role in ROLES[2:]
            if role in schema.roles
            or (is_required.get(role) and not get_column_flag(settings, role))
        )
        return replace(schema, required_roles=required_roles).add_value_formats(
            user_ids, item_ids, timestamps
        )

    def add_value_formats(
        self, user_ids: Collection[str], item_ids: Collection[str], timestamps: np.ndarray | None
    ) -> LogSchema:
        """A copy with the widths of `user_ids` and `item_ids`, and the unit of `timestamps`."""
        widths = {"user": get_padded_width(user_ids), "item": get_padded_width(item_ids)}
        id_widths = {role: width for role, width in widths.items() if width}
        return replace(self, id_widths=id_widths, time_unit=get_time_unit(timestamps))

    def override_settings(self, overrides: Mapping[str, Any]) -> ReadSettings:
        """`settings` with `overrides`, for reading a later attribute table."""
        return self.settings.model_copy(
            update=ReadSettings(**overrides).model_dump(exclude_defaults=True)
        )

    def get_event_type(self, label: object) -> int:
        """The event type for `label`, in any spelling. Raises `InputError` if the run has none."""
        name = normalize_label(label)
        if name in self.event_names:
            return FIRST_CUSTOM_EVENT_TYPE + self.event_names.index(name)
        if (is_click := classify_label(name, self.settings)) is None:
            known_names = [self.settings.click_events or "click", "impression", *self.event_names]
            raise InputError(
                f"The run has no event type {name!r}. Its types are {', '.join(known_names)}."
            )
        return CLICK if is_click else IMPRESSION

    def to_json(self) -> dict[str, Any]:
        """The schema as JSON values. The keys of "settings" are flag names."""
        return {
            "format": FORMAT_VERSION,
            "settings": self.settings.model_dump(exclude_defaults=True),
            "columns": list(self.columns),
            "roles": dict(self.roles),
            "required_roles": list(self.required_roles),
            "has_header": self.has_header,
            "has_lists": self.has_lists,
            "date_order": self.date_order,
            "time_unit": self.time_unit,
            "id_widths": dict(self.id_widths),
            "integer_id_roles": list(self.integer_id_roles),
            "event_names": list(self.event_names),
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> LogSchema:
        """The inverse of `to_json`, for `content` from this release or an earlier one."""
        storage.check_version(Path("The log's schema"), content.get("format"), FORMAT_VERSION)
        return cls(
            settings=ReadSettings(**content["settings"]),
            columns=tuple(content["columns"]),
            roles=dict(content["roles"]),
            required_roles=tuple(content["required_roles"]),
            has_header=content["has_header"],
            has_lists=content["has_lists"],
            date_order=content["date_order"],
            time_unit=content["time_unit"],
            id_widths=dict(content["id_widths"]),
            integer_id_roles=tuple(content["integer_id_roles"]),
            event_names=tuple(content["event_names"]),
        )


def get_column_flag(settings: ReadSettings, role: str) -> str | None:
    """The value of `--ROLE_column` in `settings`, with any spelling of "none" in lower case."""
    flag = getattr(settings, f"{role}_column")
    return "none" if flag and flag.lower() == "none" and role not in ID_ROLES else flag


def get_time_unit(timestamps: np.ndarray | None) -> TimeUnit | None:
    """The unit of most of `timestamps`, or None if there are none."""
    if timestamps is None or (is_missing := np.isnan(timestamps)).all():
        return None
    is_unix = are_unix_timestamps(timestamps[~is_missing] if is_missing.any() else timestamps)
    return "unix_seconds" if is_unix else "ordinal"


def get_padded_width(ids: Collection[str]) -> int | None:
    """The length of `ids` if they are all digits, of one length, and some start with a zero."""
    width = len(next(iter(ids), ""))
    is_uniform = width > 1 and all(len(text) == width and text.isdecimal() for text in ids)
    return width if is_uniform and min(ids).startswith("0") else None
