"""The records in a run's `model.npz`, `weights.npz` and `removals.npz`.

Each kind and each keyword is a stored name, and never changes. Its value names the Python class or
attribute, and follows a rename. A new kind or field needs no new format version: a file that lacks
a field gives its default, and a release that meets an unknown one asks for an upgrade.

A field holds a record, an array (of numbers or of text), a CSR matrix, a JSON value, or a list or
dict of those.
"""

from dataclasses import dataclass
from typing import Any

from scipy import sparse

from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.attributes.encoding import ColumnEncoder, EncodedTable
from ns4ar_tf.data.attributes.schema import AttributeSchema
from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.removals import Removals
from ns4ar_tf.data.table import InteractionTable
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.persistence.codec import Field, RecordType
from ns4ar_tf.ranking.item_index import ItemIndex
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.reranker import NeuralReranker
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.attributes import AttributeVectors
from ns4ar_tf.scorers.item_to_item import ItemToGroup, ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.scorers.sequence import SequenceScorer
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.signals.base import Options
from ns4ar_tf.signals.trainable.sequence import RegisteredEncoder
from ns4ar_tf.signals.trainable.warm_start import WarmStartState


@dataclass(frozen=True, eq=False)
class UpdateState:
    """The state that an update starts from, in addition to the model."""

    warm_start_states: dict[str, WarmStartState]  # of each trainable signal
    signal_options: dict[str, Options]  # of each of the other signals
    withheld_item_ids: list[str]  # the ids of the items that only withheld events have
    pending_events: Dataset | None = None  # those below `min_count` so far
    untrained_click_count: int = 0  # of those that updates have added without a warm start
    # The item features of `warm_start_states`, if updates without a warm start have followed.
    trained_features: sparse.csr_array | None = None


_ITEM_TO_ITEM_FIELDS: dict[str, Any] = {
    "matrix": "matrix",
    "source": Field("source", "clicks"),
    "position_weights": "places",
    "mean_life": "mean_life",
    "item_scale": "item_scale",
    "standardized": Field("standardized", False),
    "gain": "gain",
    "scale_like": "spread_of",
    "event_name": "event_name",
    "reference_time": "reference_time",
    "uses_weights": Field("uses_weights", False),
    "fitted_item_count": "fitted_item_count",
}
SCHEMA = {
    "model": RecordType(
        ServingModel,
        ["removed_item_ids"],  # from the run's removals
        users="users",
        items="items",
        pipeline="pipeline",
        queries="queries",
        item_attributes="item_table",
        learned_item_attributes="learned_item_table",
        user_attributes="user_table",
        cold_start_scorer="cold_start_scorer",
        similarity_shrinkage="half_support",
        cooccurrence_weight=Field("cooccurrence_weight", 0),
        sampled_users="sampled_users",
        item_index="item_index",
    ),
    "item_index": RecordType(ItemIndex, content="content", query_map="query_map", format="format"),
    "vocabulary": RecordType(
        Vocabulary, entity="kind", ids="ids", integer_ids=Field("integers", False)
    ),
    "attribute_table": RecordType(
        AttributeTable,
        ["files"],
        ids="ids",
        columns="columns",
        entity=Field("entity", "item"),
        schema=Field("schema", AttributeSchema()),
    ),
    "attribute_schema": RecordType(
        AttributeSchema,
        source_columns=Field("columns", (), tuple),
        id_column="id_column",
        title_column="title_column",
        date_order=Field("date_order", "auto"),
    ),
    "encoded_table": RecordType(
        EncodedTable, table="table", encoders="encoders", features="features"
    ),
    "column_encoder": RecordType(
        ColumnEncoder, tags="tags", bin_edges="bin_edges", has_dates=Field("has_dates", False)
    ),
    "queries": RecordType(
        QueryBatch,
        history="history",
        user_indices="user_indices",
        learned_partition="learned_partition",
    ),
    "interactions": RecordType(
        Interactions,
        ["features", "categories", "is_sample", "population", "_matrices", "_events"],  # derived
        table="table",
        shape=Field("shape", convert=tuple),
        max_partition="max_partition",
        user_features="user_features",
        repeats=Field("repeats", False),
        event_names=Field("event_names", (), tuple),
    ),
    "interaction_table": RecordType(
        InteractionTable,
        users="users",
        items="items",
        event_types="event_types",
        timestamps="timestamps",
        weights="weights",
        baskets="baskets",
        partitions="partitions",
    ),
    "pipeline": RecordType(RankingPipeline, retriever="retriever", reranker="reranker"),
    "neural_reranker": RecordType(
        NeuralReranker,
        features="features",
        input_names="input_names",
        signal_count="signal_count",
        input_means="input_means",
        input_stds="input_deviations",
        linear_kernel="linear",
        hidden_kernel="hidden",
        hidden_bias="hidden_bias",
        output_kernel="output",
        candidate_count="candidate_count",
        time_scale="time_scale",
        best_epoch="epochs",
    ),
    "weighted_sum": RecordType(WeightedSumScorer, scorers="signals", weights="weights"),
    "per_item": RecordType(PerItem, scores="scores"),
    "item_to_item": RecordType(ItemToItem, **_ITEM_TO_ITEM_FIELDS),
    "item_to_group": RecordType(ItemToGroup, **_ITEM_TO_ITEM_FIELDS, groups="groups"),
    "vectors": RecordType(
        Vectors,
        item_vectors="items",
        user_vectors="users",
        pooling_weights="pooling_weights",
        position_weights="places",
        projection="mapping",
        query_norm="length",
        default_query="typical",
    ),
    "sequence": RecordType(
        SequenceScorer,
        item_vectors="items",
        parameters="parameters",
        encoder="encode",
        max_length="max_length",
        query_norm="query_norm",
    ),
    "sequence_encoder": RecordType(RegisteredEncoder, signal="signal_name"),
    "attribute_vectors": RecordType(
        AttributeVectors, item_vectors="items", feature_vectors="feature_vectors"
    ),
    "update_state": RecordType(
        UpdateState,
        networks="warm_start_states",
        signal_options="signal_options",
        withheld_item_ids="withheld_item_ids",
        pending_events="pending_events",
        untrained_click_count=Field("untrained_click_count", 0),
        trained_features="trained_features",
    ),
    "dataset": RecordType(
        Dataset,
        ["event_names", "reports", "schema", "integer_users", "integer_items", "files"],
        name="name",
        user_ids="user_ids",
        item_ids="item_ids",
        table="table",
    ),
    "removals": RecordType(Removals, user_hashes="user_hashes", item_ids="item_ids"),
    "network": RecordType(
        WarmStartState, weights="weights", best_epoch="epochs", weight_stds="weight_stds"
    ),
}
