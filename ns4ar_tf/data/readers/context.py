"""The inputs of one read, besides the source."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from ns4ar_tf.data.schema import ROLES, LogSchema, get_column_flag
from ns4ar_tf.data.settings import ReadSettings

THRESHOLD_FLAGS = {"rating": "min_rating", "label": "click_events"}


@dataclass(frozen=True)
class ReadContext:
    """Without a `schema`, the source is a training log, and everything is inferred."""

    settings: ReadSettings  # a column that these name must exist
    schema: LogSchema | None = None
    kind: str = "training"  # or "held_out", "impressions", "events", "histories", "pairs"
    required_roles: Set[str] = frozenset()
    known_ids: Mapping[str, Set[str]] = field(default_factory=dict)  # by role
    time_range: tuple[float, float] | None = None
    entity: str | None = None  # "item" or "user" for an attribute table

    @classmethod
    def for_training(cls, settings: ReadSettings) -> ReadContext:
        """The context of a log that is read by `settings` alone."""
        return cls(settings, required_roles=_get_threshold_roles(settings))

    @classmethod
    def from_schema(cls, schema: LogSchema, kind: str, overrides: ReadSettings) -> ReadContext:
        """The context of a `kind` of file that is read by `schema`, except for the `overrides`."""
        values: dict[str, str | None] = {f"{role}_column": None for role in schema.roles}
        values |= {"impressions": None, "query": None, "date_order": schema.date_order}
        values |= {"header": "auto"} if schema.columns else {}
        disabled_roles = {"pairs": ROLES[2:], "impressions": ("rating", "weight", "basket")}
        values |= {f"{role}_column": "none" for role in disabled_roles.get(kind, ())}
        values |= overrides.model_dump(exclude_defaults=True)
        settings = schema.settings.model_copy(update=values)
        required_roles = _get_threshold_roles(overrides)
        if kind == "events":
            required_roles |= {r for r in schema.required_roles if not get_column_flag(settings, r)}
        return cls(settings, schema, kind, required_roles)


def _get_threshold_roles(settings: ReadSettings) -> set[str]:
    return {role for role, flag in THRESHOLD_FLAGS.items() if getattr(settings, flag) is not None}
