"""Recognizes the files of this package that a manifest may not list.

Those are the files that are written outside a commit, and a run's files, which users copy one by
one without the hidden manifest.
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

from ns4ar_tf.persistence import migrations
from ns4ar_tf.persistence.manifest import Manifest

PLOT_MARK = "ns4ar_tf regions"
PART_NAME = re.compile(r"part-\d+\.parquet")  # of a file in a directory of lists
_RECOMMENDATIONS_HEADER = re.compile(
    r"(user|query),rank,item,score(,title|,source)*|item,rank,user,score"
)
_HEAD_SIZE = 2**16
_JOURNAL_SIGNATURE = rb'\{"op_code": ?0,[^\n]*"study_name": ?"ns4ar-'
# By file name, a pattern for the first bytes. Stored files match them, so they may only widen.
_SIGNATURES = {
    "*.npz": rb'PK\x03\x04.{26}header\.npy.{,256}\{"format": \d+, "values": ',
    "config.json": (
        rb'\{\s*"format": \d+,\s*"data": .*"fingerprint": "\w+",\s*(?!\s*"tuning").*"sampler": '
    ),
    "metrics.json": rb'\{\s*"run_files": ',
    "events.out.tfevents.*": rb".*_hparams_/session_start_info.*split_seed",
    "trials.log": _JOURNAL_SIGNATURE,
}


def has_signature(path: Path) -> bool:
    """Whether the first bytes of `path` identify it as this package's."""
    return _match_signatures(path, _SIGNATURES)


def is_unlisted_output(path: Path) -> bool:
    """Whether `path` is from a release that did not list it in a manifest."""
    if export_directory := migrations.find_export_directory(path):
        path = export_directory / migrations.PROJECTOR_FILE
    return _match_signatures(path, migrations.SIGNATURES)


def is_managed_file(path: Path) -> bool:
    """Whether `path` is an output of a run, comparison, search or export, edited or not."""
    is_listed = path.name in Manifest.read(path.parent).digests
    return is_listed or has_signature(path) or is_unlisted_output(path)


def is_recommendations_file(path: Path) -> bool:
    """Whether `path` has the columns that a command for lists writes, and no other."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return has_recommendation_columns(file, path.suffix)


def has_recommendation_columns(file: BinaryIO, suffix: str) -> bool:
    """`is_recommendations_file` for an open `file`, whose name ends in `suffix`."""
    if suffix.lower() != ".parquet":
        header = file.read(_HEAD_SIZE).partition(b"\n")[0].decode("latin-1")
    else:
        import pyarrow as pa
        from pyarrow import parquet

        try:
            header = ",".join(parquet.read_schema(file).names)
        except pa.ArrowException, OSError:
            return False
    return _RECOMMENDATIONS_HEADER.fullmatch(header.rstrip()) is not None


def is_journal_file(path: Path) -> bool:
    """Whether `path`, whatever its name, holds the trials of a search."""
    return _match_signatures(path, {"*": _JOURNAL_SIGNATURE})


def is_plot_file(path: Path) -> bool:
    """Whether `regions --plot` wrote `path`."""
    if not path.is_file():
        return False
    content = path.read_bytes()
    # A PDF that pdfTeX made may include a plot, with its mark.
    return PLOT_MARK.encode() in content and b"/PTEX." not in content


def _match_signatures(path: Path, signatures: Mapping[str, bytes]) -> bool:
    return path.is_file() and any(
        fnmatchcase(path.name, name) and re.match(signature, _read_head(path), re.DOTALL)
        for name, signature in signatures.items()
    )


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_SIZE)
