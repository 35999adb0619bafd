"""Parses and documents a command's flags: its own, and those of the settings classes."""

import re
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from absl import flags as absl_flags

from ns4ar_tf.errors import InputError, make_unknown_name_error
from ns4ar_tf.settings import (
    Settings,
    collect_fields,
    describe_field,
    describe_settings,
    format_help_line,
)

_DEFINE_FUNCTIONS: dict[type, Any] = {
    str: absl_flags.DEFINE_string,
    int: absl_flags.DEFINE_integer,
    bool: absl_flags.DEFINE_bool,
}
_PLUGIN_FLAG = re.compile(r"--?(sampler|encoder|loss)s?=.*[.:]")


@dataclass(frozen=True)
class Flag:
    """One flag of a command.

    Args:
        help: Its help text.
        type: str, int, bool, or list for comma-separated values.
        default: Its value when it is absent.
        required: Whether it must have a value.
        repeatable: Whether a str flag may be repeated, and so gives a list. A list flag always may.
        ordered: Whether a repeated list flag is concatenated. By default it takes the union.
    """

    help: str
    type: type = str
    default: Any = None
    required: bool = False
    repeatable: bool = False
    ordered: bool = False

    @property
    def is_multi_valued(self) -> bool:
        return self.repeatable or self.type is list

    def get_value(self, parsed: absl_flags.Flag) -> Any:
        """The value of this flag over all of its occurrences in `parsed`."""
        if not self.is_multi_valued:
            if parsed.present > 1:
                raise _make_repeated_flag_error(parsed.name)
            return parsed.value
        if parsed.value is None:
            return None
        values: list[str] = []
        for text in parsed.value:
            earlier = set() if self.ordered else set(values)
            entries = _split_list(parsed.name, text) if self.type is list else [text]
            values += [entry for entry in entries if entry not in earlier]
        return values


RUN_FLAG = {"run": Flag("A run's directory: the --out of train.", required=True)}
USER_FLAG = {"user": Flag("A user's id.", required=True)}
OVERWRITE_FLAG = {"overwrite": Flag("Replace what --out holds.", bool, False)}
JSON_FLAG = {"json": Flag("Print JSON.", bool, False)}
CACHE_DIRECTORY_FLAG = {
    "cache_dir": Flag("Where regions are cached. By default, the user's cache directory.")
}
OUTPUT_DIRECTORY_FLAG = {"out": Flag("The directory for the results.", required=True)}


@dataclass(frozen=True)
class Command:
    """A subcommand of `ns4ar`.

    Args:
        function: Takes `flags` as keywords, and `settings` if the command has any.
        flags: The command's own flags by name.
        settings: The classes whose fields are further flags, by their heading in the help.
        common_settings: The settings that --help shows. By default, all.
    """

    function: Callable[..., None]
    flags: dict[str, Flag]
    settings: dict[str, type[Settings]] = field(default_factory=dict)
    common_settings: tuple[str, ...] | None = None

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").splitlines()[0]

    def get_setting_fields(self) -> dict[str, dict[str, Any]]:
        """`collect_fields` of `settings`, without those that one of `flags` shadows."""
        setting_fields = collect_fields(self.settings)
        return {name: fields for name, fields in setting_fields.items() if name not in self.flags}

    def parse_arguments(self, arguments: list[str]) -> dict[str, Any]:
        """The keywords of `function`. Settings stay text, which their classes validate."""
        setting_flags = {
            name: _make_setting_flag(name, list(fields.values()))
            for name, fields in self.get_setting_fields().items()
        }
        all_flags = self.flags | setting_flags
        values, unparsed = _parse_flags(all_flags, arguments)
        settings = {
            name: _join_lists(value) if isinstance(value, list) else value
            for name in setting_flags
            if (value := values.pop(name)) is not None
        }
        accepts_plugin_flags = setting_flags and any(map(_PLUGIN_FLAG.match, arguments))
        for argument in unparsed:
            name, separator, value = argument.lstrip("-").partition("=")
            if not argument.startswith("-"):
                raise InputError(f"Unexpected {argument!r}. Flags are written --name=value.")
            if not (separator and accepts_plugin_flags):
                raise make_unknown_name_error("flag", f"--{name}", [f"--{n}" for n in all_flags])
            if name in settings:
                raise _make_repeated_flag_error(name)
            settings[name] = value
        for name, flag in self.flags.items():
            if flag.required and not values[name]:
                raise InputError(f"--{name} is required. {flag.help}")
        return values | ({"settings": settings} if self.settings else {})

    def format_help(self, command_name: str, full: bool) -> str:
        """The help of `command_name`, with every setting if `full`, or else `common_settings`."""
        lines = [f"ns4ar {command_name}: {self.summary}", ""]
        for name, flag in self.flags.items():
            notes = {
                " A comma-separated list.": flag.type is list,
                " May be repeated.": flag.repeatable,
                " (required)": flag.required,
                f" (default: {flag.default})": flag.default not in (None, False),
            }
            text = flag.help + "".join(note for note, applies in notes.items() if applies)
            lines.append(format_help_line(f"--{name}", text))
        if self.common_settings is not None and not full:
            setting_fields = self.get_setting_fields()
            lines += [
                format_help_line(f"--{name}", describe_field(setting_fields[name]))
                for name in self.common_settings
            ]
            lines += ["", f"`ns4ar {command_name} --helpfull` lists every flag."]
        elif self.settings:
            lines += ["", describe_settings(self.settings, prefix="--")]
        return "\n".join(lines)


def _make_setting_flag(name: str, fields: list[Any]) -> Flag:
    """The flag of the setting `name`, from its pydantic `fields` in the classes that declare it."""
    if any(field.annotation in (bool, bool | None) for field in fields):
        return Flag(name, bool)
    is_list = any(
        typing.get_origin(field.annotation) is tuple or "separated by commas" in field.description
        for field in fields
    )
    return Flag(name, repeatable=is_list)


def _parse_flags(flags: dict[str, Flag], arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The value of each of `flags`, and the `arguments` that belong to none of them."""
    parser = absl_flags.FlagValues()
    for name, flag in flags.items():
        if flag.is_multi_valued:
            absl_flags.DEFINE_multi_string(name, None, flag.help, flag_values=parser)
        else:
            _DEFINE_FUNCTIONS[flag.type](name, flag.default, flag.help, flag_values=parser)
    try:
        unparsed = parser(["ns4ar", *map(_normalize_flag_name, arguments)], known_only=True)[1:]
    except absl_flags.IllegalFlagValueError as error:
        argument = " ".join(str(error).removeprefix("flag ").partition(": ")[0].split())
        is_integer = flags[argument[2:].partition("=")[0]].type is int
        expected = "a whole number" if is_integer else "true or false"
        raise InputError(f"{argument} should be {expected}.") from None
    except (absl_flags.Error, ValueError) as error:
        raise InputError(f"Invalid flag: {error}") from None
    return {name: flag.get_value(parser[name]) for name, flag in flags.items()}, unparsed


def _split_list(name: str, text: str) -> list[str]:
    try:
        return absl_flags.ListParser().parse(text)
    except ValueError:
        argument = " ".join(f"--{name}={text}".split())
        raise InputError(f"{argument} should be one line, with its quotes closed.") from None


def _join_lists(texts: list[str]) -> str:
    """The union of the comma-separated lists `texts`."""
    return ",".join(dict.fromkeys(",".join(texts).split(",")))


def _make_repeated_flag_error(name: str) -> InputError:
    return InputError(f"--{name} is given more than once, and takes one value.")


def _normalize_flag_name(argument: str) -> str:
    """`--batch-size=a-b` becomes `--batch_size=a-b`."""
    name, separator, value = argument.partition("=")
    if not name.startswith("--"):
        return argument
    return f"--{name[2:].replace('-', '_')}{separator}{value}"
