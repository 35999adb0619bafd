"""The errors that users can fix themselves."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

MASK = "***"  # stands for a credential
_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S*(?=@)|(password=)[^\s&]*")


class InputError(ValueError):
    """Bad data, settings or files. The command prints the message alone, without a traceback."""

    exit_status = 2

    def __init__(self, message: str) -> None:
        # A message may quote any argument, and a misplaced one may be a URL with a password.
        super().__init__(_PASSWORD.sub(rf"\1\2{MASK}", message))


class UpdateRejectedError(InputError):
    """An update's events are far outside the run's history. Nothing was changed.

    Args:
        message: The reasons.
        report: The run's "version", and under "gate" the figures and their limits.
    """

    exit_status = 3

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report or {}


def make_unknown_name_error(kind: str, name: str, valid: Iterable[str]) -> InputError:
    """The error for an unknown `name` of a `kind`, which suggests the closest of `valid`."""
    names = sorted(valid)
    closest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f"Did you mean {closest[0]!r}?" if closest else f"Choose from: {', '.join(names)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
