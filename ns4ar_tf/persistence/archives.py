"""Versioned `.npz` archives of arrays, sparse matrices and JSON values, without pickle.

Members are uncompressed and aligned, so they can be memory-mapped. `np.load` reads them too.
"""

import json
import math
import mmap
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import storage

type Content = dict[str, Any]

_HEADER_MEMBER = "header.npy"
_MATRIX_PARTS = ("data", "indices", "indptr")
_ALIGNMENT = 64  # the header of a `.npy` file is a multiple of this many bytes
# A zip member's local header ends with the sizes of the name and the extra fields that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")
_PADDING_FIELD = struct.Struct("<2sH")  # an extra field's id and size
_ZIP64_FIELD_SIZE = 20
_CHUNK_SIZE = 2**20


def write_archive(
    path: Path, version: int, content: Mapping[str, Any], run_id: str | None = None
) -> None:
    """Save `content` atomically at `path`, marked with the format `version` and any `run_id`."""
    arrays: dict[str, np.ndarray] = {}
    header: Content = {"format": version, "values": {}, "matrices": {}, "run_id": run_id}
    for name, value in content.items():
        if isinstance(value, sparse.csr_array):
            header["matrices"][name] = [int(size) for size in value.shape]
            arrays |= {f"{name}.{part}.npy": getattr(value, part) for part in _MATRIX_PARTS}
        elif isinstance(value, np.ndarray):
            arrays[f"{name}.npy"] = value
        else:
            header["values"][name] = value
    with (
        storage.write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, array in {_HEADER_MEMBER: encode_json(header), **arrays}.items():
            with archive.open(_align_member(name, file.tell()), "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def read_archive(
    source: storage.Source, version: int, *, memory_map: bool = False
) -> tuple[int, Content]:
    """Return the format version and the content of an archive, after verifying its checksums.

    Args:
        source: The file.
        version: The latest format version that the caller can read.
        memory_map: Whether to map the arrays. The mapping is copy-on-write: Numba would compile
            each kernel again for read-only arrays, and SciPy sorts indices in place.
    """
    with _open_archive(source, version) as (file, archive, header):
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if memory_map else None
        content: Content = {
            name.removesuffix(".npy"): _read_member(archive, name, mapping)
            for name in archive.namelist()
            if name != _HEADER_MEMBER
        }
        for name, shape in header["matrices"].items():
            parts = tuple(content.pop(f"{name}.{part}") for part in _MATRIX_PARTS)
            content[name] = sparse.csr_array(parts, shape=tuple(shape))
        return header["format"], content | header["values"]


def read_run_id(source: storage.Source, version: int) -> str | None:
    """Return the run id of `source`, of at most format `version`, and read no array."""
    with _open_archive(source, version) as (_, _, header):
        return header.get("run_id")


def encode_json(value: Any) -> np.ndarray:
    """Return `value` as JSON text in a uint8 array."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def decode_json(array: np.ndarray) -> Any:
    """Invert `encode_json` for `array`."""
    return json.loads(array.tobytes())


@contextmanager
def _open_archive(
    source: storage.Source, version: int
) -> Iterator[tuple[BinaryIO, zipfile.ZipFile, Content]]:
    try:
        with source.open("rb") as file, zipfile.ZipFile(file) as archive:
            header = decode_json(_read_member(archive, _HEADER_MEMBER))
            storage.check_version(source, header.get("format"), version)
            yield file, archive, header
    except InputError, FileNotFoundError, PermissionError, MemoryError:
        raise
    except Exception as error:  # the zip, array and JSON parsers each raise their own types
        cause = error if isinstance(error, zipfile.BadZipFile) else "it cannot be read"
        raise InputError(f"{source} is damaged ({cause}). Restore it or train again.") from None


def _align_member(name: str, offset: int) -> zipfile.ZipInfo:
    """Return the entry for a member at `offset`, padded so that its data is aligned."""
    field_sizes = _PADDING_FIELD.size + _ZIP64_FIELD_SIZE
    padding = -(offset + _LOCAL_HEADER.size + len(name.encode()) + field_sizes) % _ALIGNMENT
    entry = zipfile.ZipInfo(name)
    entry.extra = _PADDING_FIELD.pack(b"ns", padding) + bytes(padding)
    return entry


def _read_member(
    archive: zipfile.ZipFile, name: str, mapping: mmap.mmap | None = None
) -> np.ndarray:
    """Return a view of `mapping` if the member is aligned in it, and otherwise a copy."""
    entry = archive.getinfo(name)
    with archive.open(entry) as member:
        if mapping is None or (start := _get_data_offset(entry, mapping)) % _ALIGNMENT:
            return npy.read_array(member, allow_pickle=False)
        npy.read_magic(member)
        shape, is_fortran_order, dtype = npy.read_array_header_1_0(member)
        start += member.tell()
        while member.read(_CHUNK_SIZE):  # verifies the CRC without making the mapping resident
            pass
    array = np.frombuffer(mapping, dtype, math.prod(shape), start)
    return array.reshape(shape, order="F" if is_fortran_order else "C")


def _get_data_offset(entry: zipfile.ZipInfo, mapping: mmap.mmap) -> int:
    variable_size = sum(_LOCAL_HEADER.unpack_from(mapping, entry.header_offset))
    return entry.header_offset + _LOCAL_HEADER.size + variable_size
