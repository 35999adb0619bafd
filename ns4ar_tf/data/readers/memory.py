"""Refuses a log that would not fit in memory, before it is read and before it is converted."""

from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.memory import get_available_memory, get_used_memory

# Beside the raw cells: the peak of converting, sorting and saving the rows, and the ids as text.
_BYTES_PER_ROW, _BYTES_PER_ID = 45, 220
_MIN_CHECKED_BYTES = 50e6


def estimate_reading_memory(row_count: float, cell_bytes: float = 0, id_count: int = 0) -> float:
    """The further bytes for a log of `row_count` rows.

    Args:
        row_count: Of the whole log.
        cell_bytes: The size of the raw cells that are not in memory yet.
        id_count: The number of distinct users and items, once it is known.
    """
    return cell_bytes + _BYTES_PER_ROW * row_count + _BYTES_PER_ID * id_count


def check_reading_memory(
    source: str, row_count: float, cell_bytes: float = 0, id_count: int = 0
) -> None:
    """Raises `InputError` for `source` if `estimate_reading_memory` exceeds the free memory."""
    if (
        further_bytes := estimate_reading_memory(row_count, cell_bytes, id_count)
    ) < _MIN_CHECKED_BYTES:
        return
    required, available = get_used_memory() + further_bytes, get_available_memory()
    if required > available:
        raise InputError(
            f"Reading {source} needs about {required / 1e9:.1f} GB of memory for {row_count:,.0f} "
            f"rows, and {available / 1e9:.1f} GB is available. Give a shorter period of the log."
        )
