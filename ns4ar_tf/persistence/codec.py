"""Converts objects to an archive's content and back, by a table of record types.

An object becomes a JSON tree. A node with the key "$kind" is a record, or refers to an array, a
sparse matrix or a text array by its name in the archive. Equal arrays are stored once.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.persistence import archives, storage

KIND = "$kind"


@dataclasses.dataclass(frozen=True)
class Field:
    """A stored field of a record.

    Args:
        attribute: Its name in the Python class.
        default: Its value in a file that lacks it. A value that equals it is not written.
        convert: Applied to the value that is read, such as `tuple` to a JSON list.
    """

    attribute: str
    default: Any = None
    convert: Callable[[Any], Any] = lambda value: value


class RecordType:
    """Maps a dataclass to a stored record.

    Args:
        python_class: The dataclass.
        unstored: Its attributes that are not written, and take their defaults when it is read.
        **fields: By stored name, a `Field`, or the attribute of one whose default is None.
    """

    def __init__(
        self, python_class: Any, unstored: Sequence[str] = (), /, **fields: str | Field
    ) -> None:
        self.python_class = python_class
        self.fields = {name: Field(f) if isinstance(f, str) else f for name, f in fields.items()}
        declared = {*unstored, *(field.attribute for field in self.fields.values())}
        if mismatched := declared ^ {field.name for field in dataclasses.fields(python_class)}:
            raise TypeError(f"{python_class.__name__} and its schema differ in {mismatched}.")


type Schema = Mapping[str, RecordType]  # by stored kind


def encode(values: Mapping[str, Any], schema: Schema) -> archives.Content:
    """Return the archive content that holds `values`, whose dataclasses are in `schema`."""
    kinds = {record_type.python_class: kind for kind, record_type in schema.items()}
    members: archives.Content = {}

    def add_member(kind: str, label: str, member: Any) -> dict[str, str]:
        duplicates = (name for name, other in members.items() if _are_equal(member, other))
        name = next(duplicates, f"{len(members)}_{label}")
        members[name] = member
        return {KIND: kind, "name": name}

    def encode_record(kind: str, record: Any) -> dict[str, Any]:
        node = {KIND: kind}
        for name, field in schema[kind].fields.items():
            value = encode_value(getattr(record, field.attribute), name)
            if value != encode_value(field.default, name):
                node[name] = value
        return node

    def encode_value(value: Any, label: str) -> Any:
        match value:
            case np.generic():
                return value.item()
            case None | str() | int() | float():
                return value
            case np.ndarray() if value.dtype == object:
                return add_member("text", label, archives.encode_json(value.tolist()))
            case np.ndarray() | sparse.csr_array():
                return add_member("array", label, value)
            case list() | tuple():
                return [encode_value(element, label) for element in value]
            case Mapping():
                entries = {key: encode_value(element, label) for key, element in value.items()}
                # Keys can be users' text, such as column names.
                return {KIND: "mapping", "entries": entries} if KIND in value else entries
        for python_class in type(value).__mro__:
            if python_class in kinds:
                return encode_record(kinds[python_class], value)
        raise TypeError(f"The schema has no record type for {type(value).__name__}.")

    return {name: encode_value(value, name) for name, value in values.items()} | members


def decode(content: archives.Content, name: str, schema: Schema, source: storage.Source) -> Any:
    """Invert `encode` for one value. Arrays that were stored once are shared.

    Args:
        content: The archive's content. A tree may also hold an array in place of its reference.
        name: The value's name in `content`.
        schema: The record types.
        source: Names the file in errors.
    """
    texts: dict[str, np.ndarray] = {}

    def decode_record(kind: str, node: dict[str, Any]) -> Any:
        if kind not in schema or node.keys() - schema[kind].fields.keys() - {KIND}:
            raise storage.NewerFormatError(
                f"{source} has a record {kind!r} that this release cannot read. Upgrade ns4ar_tf."
            )
        attributes = {
            field.attribute: field.convert(decode_node(node.get(stored_name, field.default)))
            for stored_name, field in schema[kind].fields.items()
        }
        return schema[kind].python_class(**attributes)

    def decode_node(node: Any) -> Any:
        if isinstance(node, list):
            return [decode_node(element) for element in node]
        if not isinstance(node, dict):
            return node
        match node.get(KIND):
            case None | "mapping" as kind:
                entries = node["entries"] if kind else node
                return {key: decode_node(element) for key, element in entries.items()}
            case "array":
                return content[node["name"]]
            case "text":
                if (member := node["name"]) not in texts:
                    texts[member] = np.array(archives.decode_json(content[member]), object)
                return texts[member]
            case kind:
                return decode_record(kind, node)

    return decode_node(content[name])


def _are_equal(first: Any, second: Any) -> bool:
    if (type(first), first.shape, first.dtype) != (type(second), second.shape, second.dtype):
        return False
    if first is second:
        return True
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return all(
        _are_equal(getattr(first, part), getattr(second, part))
        for part in ("indptr", "indices", "data")
    )
