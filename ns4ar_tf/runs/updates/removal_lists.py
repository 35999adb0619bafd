"""Reads the ids that an update removes or restores, and counts those that match."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ns4ar_tf.data.ids import resolve_ids
from ns4ar_tf.data.readers.id_files import read_id_file
from ns4ar_tf.data.removals import Removals
from ns4ar_tf.data.validation import check_leading_zeros
from ns4ar_tf.runs.finished import FinishedRun
from ns4ar_tf.utils.progress import logger


def read_removal_lists(
    run: FinishedRun, id_lists: Mapping[str, Any]
) -> tuple[Removals, dict[str, dict[str, int]]]:
    """The removals of `run` after an update, and how many ids it "removed" and "restored".

    Args:
        run: The run before the update.
        id_lists: For "remove_users", "remove_items", "restore_users" and "restore_items": ids, the
            path of a file of them, or None. An id that is both restored and removed is removed.
    """
    removals, counts = run.removals, {}
    for action, key in (("restore", "restored"), ("remove", "removed")):
        if id_lists[f"{action}_users"] is None and id_lists[f"{action}_items"] is None:
            continue
        user_ids, item_ids = (
            _read_ids(run, action, entity, id_lists[f"{action}_{entity}s"])
            for entity in ("user", "item")
        )
        before = removals
        removals = (removals.add_ids if action == "remove" else removals.drop_ids)(
            user_ids, item_ids
        )
        counts[key] = {
            "users": abs(removals.user_count - before.user_count),
            "items": abs(len(removals.item_ids) - len(before.item_ids)),
        }
    return removals, counts


def _read_ids(run: FinishedRun, action: str, entity: str, source: Any) -> np.ndarray:
    """The ids in `source`, spelled as the run stores them."""
    if source is None:
        return np.zeros(0, object)
    flag, model = f"--{action}_{entity}s", run.model
    if entity == "item":
        known_ids = {*model.items.ids, *run.removals.item_ids}
    else:
        known_ids = {*model.users.ids, *(model.user_table.table.ids if model.user_table else ())}
    is_file = isinstance(source, str | Path)
    ids = resolve_ids(read_id_file(source) if is_file else source, known_ids)
    unknown_ids = np.array(sorted({*ids} - known_ids), object)
    if entity == "user":
        unknown_ids = unknown_ids[~run.removals.find_users(unknown_ids)]
    width = run.log_schema.id_widths.get(entity)
    check_leading_zeros(flag, {*unknown_ids}, "the run", known_ids, width)
    if len(unknown_ids):  # the ids are not logged, since logs outlive a deletion
        logger.warning(
            "%s: the run does not have %s of these %s ids.",
            *(flag, f"{len(unknown_ids):,}", f"{len({*ids}):,}"),
        )
    return ids
