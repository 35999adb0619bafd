"""Writes the export directory: a SavedModel, and the embeddings with their ids."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import outputs
from ns4ar_tf.ranking.flattening import flatten_items, flatten_queries
from ns4ar_tf.scorers.base import DenseScorer
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.training.memory import check_address_space
from ns4ar_tf.utils.parallel import split_into_index_batches
from ns4ar_tf.utils.progress import logger

_BATCH_SIZE = 1 << 17
_GRAPH_FILE = "saved_model.pb"  # its presence marks an export as complete
_FILES = (
    *(_GRAPH_FILE, "fingerprint.pb", "embeddings/projector_config.pbtxt"),
    *("variables/variables.index", "variables/variables.data-00000-of-00001"),
    *(f"embeddings/{s}.{kind}" for s in ("users", "items") for kind in ("parquet", "bytes", "tsv")),
)


def write_export(
    model: ServingModel, schema: LogSchema, out: str | Path, k: int, overwrite: bool
) -> None:
    """Writes `model`, whose log has `schema`, to `out`, as `Recommender.export` describes."""
    with outputs.lock_output_directory(out, _FILES) as directory:
        if (directory.path / _GRAPH_FILE).exists() and not overwrite:
            raise InputError(
                f"{directory.path} already holds {_GRAPH_FILE}. "
                "Choose another directory, or pass --overwrite."
            )
        check_address_space()
        from ns4ar_tf.serving.export.saved_model import write_saved_model  # imports TensorFlow

        event_names = model.queries.history.event_names
        with directory.commit_files(marker=_GRAPH_FILE) as staging:
            write_saved_model(model, replace(schema, event_names=event_names), staging, k)
            _write_embeddings(model, staging / "embeddings")


def _write_embeddings(model: ServingModel, directory: Path) -> None:
    directory.mkdir()
    retriever = model.pipeline.retriever
    if not retriever.get_weighted(DenseScorer):
        logger.warning(
            "No signal with vectors has a weight in this run, so embeddings/ holds only each "
            "item's bias. For a vector database, train with --noblend."
        )
    is_listed = ~model.removed_item_mask
    items = replace(model.items, ids=model.items.ids[is_listed])
    item_vectors = flatten_items(retriever, len(model.items))[is_listed]
    entries = [
        _write_vectors(directory, items, lambda rows: item_vectors[rows]),
        _write_vectors(
            directory, model.users, lambda rows: flatten_queries(retriever, model.queries[rows])
        ),
    ]
    (directory / "projector_config.pbtxt").write_text("".join(entries))


def _write_vectors(
    directory: Path, vocabulary: Vocabulary, get_vectors: Callable[[np.ndarray], np.ndarray]
) -> str:
    """Writes the vectors of `vocabulary`, and returns their entry in the projector's config.

    `get_vectors` gives those of a batch of indices, so that only one batch is in memory.
    """
    import pyarrow as pa
    from pyarrow import parquet

    name, width = f"{vocabulary.kind}s", get_vectors(np.arange(0)).shape[1]
    schema = pa.schema({"id": pa.string(), "vector": pa.list_(pa.float32(), width)})
    with (
        parquet.ParquetWriter(directory / f"{name}.parquet", schema, use_dictionary=False) as table,
        (directory / f"{name}.bytes").open("wb") as tensor,
        (directory / f"{name}.tsv").open("w", encoding="utf-8") as labels,
    ):
        for rows in split_into_index_batches(len(vocabulary), _BATCH_SIZE):
            ids, vectors = vocabulary.ids[rows], get_vectors(rows).astype("<f4")
            cells = pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), width)
            table.write_table(pa.table([pa.array(ids, pa.string()), cells], schema=schema))
            vectors.tofile(tensor)
            labels.writelines(" ".join(text.split()) + "\n" for text in ids)  # one line each
    return (
        f'embeddings {{ tensor_name: "{name}" tensor_path: "{name}.bytes" '
        f'metadata_path: "{name}.tsv" tensor_shape: {[len(vocabulary), width]} }}\n'
    )
