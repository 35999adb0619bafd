"""The columns of an attribute table's source, by which a later table is read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttributeSchema:
    """Every field has its default if the source's columns are unknown."""

    columns: tuple[str, ...] = ()  # in the source's order, with the id column
    id_column: str | None = None
    title_column: str | None = None  # from --title_column; else a standard name applies
    date_order: str = "auto"
