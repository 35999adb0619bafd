"""Reads and writes the archives of a finished run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.removals import Removals
from ns4ar_tf.errors import InputError
from ns4ar_tf.evaluation.metrics import EvaluationSet
from ns4ar_tf.persistence import archives, codec, migrations, storage
from ns4ar_tf.persistence.schema import SCHEMA, UpdateState
from ns4ar_tf.serving.model import ServingModel

MODEL_FORMAT, HELD_OUT_FORMAT, WEIGHTS_FORMAT, REMOVALS_FORMAT = 3, 2, 2, 1
type Ranks = dict[str, sparse.csr_array]  # by partition: users × items, of the held-out clicks


def write_model(path: Path, model: ServingModel, run_id: str) -> None:
    """Save `model` at `path`, marked with `run_id`."""
    archives.write_archive(path, MODEL_FORMAT, codec.encode({"model": model}, SCHEMA), run_id)


def read_model(
    source: storage.Source, weights_source: storage.Source | None, *, memory_map: bool
) -> ServingModel:
    """Invert `write_model`.

    Args:
        source: The model's file.
        weights_source: The run's weights, which a migration may need.
        memory_map: Whether to map the arrays instead of reading them.
    """

    def read_weights_content() -> archives.Content:
        return archives.read_archive(weights_source, WEIGHTS_FORMAT)[1] if weights_source else {}

    version, content = archives.read_archive(source, MODEL_FORMAT, memory_map=memory_map)
    with _report_missing_entry(source):
        content = migrations.migrate_model(version, content, read_weights_content)
        return codec.decode(content, "model", SCHEMA, source)


def write_ranks(path: Path, ranks: Ranks, run_id: str) -> None:
    """Save the `ranks` of each partition's held-out clicks at `path`, marked with `run_id`."""
    content = {f"{partition}_ranks": matrix for partition, matrix in ranks.items()}
    archives.write_archive(path, HELD_OUT_FORMAT, content, run_id)


def read_ranks(source: storage.Source, model: ServingModel, valid_users: int) -> Ranks:
    """Invert `write_ranks` for `source`. A migration may need `model` and `valid_users`."""
    version, content = archives.read_archive(source, HELD_OUT_FORMAT)
    with _report_missing_entry(source):
        content = migrations.migrate_held_out(
            version,
            content,
            model.queries.learned_clicks,
            valid_users,
            partial(_compute_ranks, model),
        )
    return {name.removesuffix("_ranks"): matrix for name, matrix in content.items()}


def write_update_state(path: Path, state: UpdateState, run_id: str) -> None:
    """Save `state` at `path`, marked with `run_id`."""
    archives.write_archive(path, WEIGHTS_FORMAT, codec.encode({"weights": state}, SCHEMA), run_id)


def read_update_state(source: storage.Source) -> UpdateState:
    """Invert `write_update_state` for `source`."""
    version, content = archives.read_archive(source, WEIGHTS_FORMAT)
    with _report_missing_entry(source):
        return codec.decode(migrations.migrate_weights(version, content), "weights", SCHEMA, source)


def write_removals(path: Path, removals: Removals, run_id: str) -> None:
    """Save `removals` at `path`, marked with `run_id`."""
    content = codec.encode({"removals": removals}, SCHEMA)
    archives.write_archive(path, REMOVALS_FORMAT, content, run_id)


def read_removals(source: storage.Source) -> Removals:
    """Invert `write_removals` for `source`."""
    _, content = archives.read_archive(source, REMOVALS_FORMAT)
    with _report_missing_entry(source):
        return codec.decode(content, "removals", SCHEMA, source)


def _compute_ranks(
    model: ServingModel, clicks: sparse.csr_array, known: sparse.csr_array, max_users: int | None
) -> sparse.csr_array:
    excluded = Interactions.from_matrices(known)
    evaluation_set = EvaluationSet.from_held_out(clicks, model.queries, excluded, max_users)
    return evaluation_set.compute_ranks(model.pipeline)


@contextmanager
def _report_missing_entry(source: storage.Source) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"{source} is damaged or not a run's: it lacks {error}.") from None
