"""Reads a text file with one id on each line."""

from pathlib import Path

from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import storage


def read_id_file(path: str | Path) -> list[str]:
    """The lines of the UTF-8 file at `path` that are not blank."""
    try:
        lines = storage.expand_path(path).read_text(encoding="utf-8-sig").splitlines()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Name a file with one id a line.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it so, with one id a line.") from None
    return list(filter(str.strip, lines))
