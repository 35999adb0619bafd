"""The base of every component's settings. Flags, help and `config.json` are made from these."""

import textwrap
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic

from ns4ar_tf.errors import InputError, make_unknown_name_error


def setting(default: Any, description: str, **bounds: Any) -> Any:
    """Declares a field. `bounds` are pydantic's `ge`, `gt`, `le` and `lt`."""
    return pydantic.Field(default, description=description, **bounds)


class Settings(pydantic.BaseModel):
    """Frozen and validated. Text, as it comes from a flag, is converted to the field's type."""

    model_config = pydantic.ConfigDict(
        frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    def __init__(self, **values: Any) -> None:
        fields = type(self).model_fields
        for name in values:
            if name not in fields:
                raise make_unknown_name_error("setting", name, fields)
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise InputError(_format_validation_error(error)) from None

    def space(self) -> Space:
        """The settings that `tune` searches, each with a range or a list of values."""
        return {}


def collect_fields(classes: Mapping[str, type[Settings]]) -> dict[str, dict[str, Any]]:
    """For each setting of `classes`, its field in each class that has it, by that class's key."""
    fields_by_name: dict[str, dict[str, Any]] = {}
    for component, settings in classes.items():
        for name, field in settings.model_fields.items():
            fields_by_name.setdefault(name, {})[component] = field
    return fields_by_name


def describe_field(fields: Mapping[str, Any]) -> str:
    """One setting's meaning, choices and defaults, from its entry in `collect_fields`."""
    first = next(iter(fields.values()))
    text = first.description
    if typing.get_origin(first.annotation) is typing.Literal:
        text += f" One of {', '.join(typing.get_args(first.annotation))}."
    defaults = {
        component: _format_flag_value(field.default)
        for component, field in fields.items()
        if field.default not in (None, ())
    }
    if len(set(defaults.values())) > 1:
        return f"{text} (default: {', '.join(map(' '.join, defaults.items()))})"
    return f"{text} (default: {next(iter(defaults.values()))})" if defaults else text


def describe_settings(classes: Mapping[str, type[Settings]], prefix: str = "") -> str:
    """The settings of `classes`, grouped by component. Each name follows `prefix`."""
    lines, heading = [], None
    for name, fields in collect_fields(classes).items():
        if heading != ", ".join(fields):
            heading = ", ".join(fields)
            lines += ["", f"Settings of {heading}:"]
        lines.append(format_help_line(prefix + name, describe_field(fields)))
    return "\n".join(lines[1:])


def format_help_line(name: str, text: str) -> str:
    """`name` and `text` in two columns."""
    return textwrap.fill(text, 96, initial_indent=f"  {name:<21} ", subsequent_indent=" " * 24)


def _format_flag_value(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()


def _format_validation_error(error: pydantic.ValidationError) -> str:
    first = error.errors()[0]
    if not first["loc"]:  # a validator of several fields
        return first["msg"].removeprefix("Value error, ")
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):  # a complete message
        return str(cause)
    name = first["loc"][0]
    if first["type"] == "too_short":
        return f"Setting {name} should not be empty."
    # A union gives one reason for each member, and a list with a bad entry is also "too short".
    reasons = dict.fromkeys(
        problem["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable")[0]
        for problem in error.errors()
        if problem["loc"][0] == name and problem["type"] != "too_short"
    )
    return f"Setting {name}={first['input']!r} {', or '.join(reasons)}."


@dataclass(frozen=True)
class Range:
    """What `tune` searches for one setting: integers if both ends are."""

    low: float
    high: float
    log: bool = False


type Space = dict[str, Range | list[Any]]
