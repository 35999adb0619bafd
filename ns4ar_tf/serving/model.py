"""A trained ranking pipeline with the ids, histories and item table that serving needs."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.attributes.encoding import EncodedTable
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import IMPRESSION
from ns4ar_tf.data.vocabulary import UNKNOWN, Vocabulary, format_ids
from ns4ar_tf.errors import InputError
from ns4ar_tf.ranking.approximate import build_item_index
from ns4ar_tf.ranking.item_index import ItemIndex
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.related.pipelines import RelatedItems
from ns4ar_tf.scorers.attributes import AttributeVectors
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.serving.activity import compute_log_activity
from ns4ar_tf.signals import EMBEDDINGS
from ns4ar_tf.signals.popularity import Popularity
from ns4ar_tf.signals.trend import Trend

# The `source` of a personalised list.
USER_SOURCE, HISTORY_SOURCE, ATTRIBUTES_SOURCE = "user", "history", "attributes"
HALF_SUPPORT, COOCCURRENCE_WEIGHT = 10, 10


@dataclass(frozen=True, eq=False)
class ServingModel:
    """What a finished run needs to answer requests.

    Args:
        users: The known users.
        items: The known items.
        pipeline: Ranks `items`.
        queries: A query for each of `users`.
        item_table: The item table, in the order of `items`.
        half_support: The click count at which a similar item keeps half of its cosine.
        user_table: The user table, which may have users without events.
        cold_start_scorer: What the attributes of a user without a history add to `fallback`.
        cooccurrence_weight: What shared users add to that cosine. 0 up to release 0.3.0.
        sampled_users: The indices of the users that were trained on, if those are a sample.
        learned_item_table: The item table as the model learned it, if it has changed since.
        removed_item_ids: The items that are never listed. Histories still have them.
        item_index: Of the item vectors of `pipeline`, if it speeds up ranking for all users.
    """

    users: Vocabulary
    items: Vocabulary
    pipeline: RankingPipeline
    queries: QueryBatch
    item_table: AttributeTable | None = None
    half_support: float = HALF_SUPPORT
    user_table: EncodedTable | None = None
    cold_start_scorer: AttributeVectors | None = None
    cooccurrence_weight: float = COOCCURRENCE_WEIGHT
    sampled_users: np.ndarray | None = None
    learned_item_table: AttributeTable | None = None
    removed_item_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, object))
    item_index: ItemIndex | None = None

    def add_item_index(self) -> ServingModel:
        """This model with a new `item_index`, or with none if exact ranking serves it better."""
        return replace(self, item_index=build_item_index(self.pipeline, self.queries))

    @cached_property
    def sampled_history(self) -> Interactions:
        """The histories of `sampled_users`, or else of all users."""
        return self.queries.history.select_sample(self.sampled_users)

    @property
    def clicked(self) -> sparse.csr_array:
        """Users × items: all that each user is known to have clicked."""
        return self.queries.known.clicks

    @cached_property
    def removed_item_mask(self) -> np.ndarray:
        """Whether each of `items` is among `removed_item_ids`."""
        indices = self.items.find_indices(self.removed_item_ids)
        return np.bincount(indices[indices != UNKNOWN], minlength=len(self.items)) > 0

    @cached_property
    def item_features(self) -> sparse.csr_array | None:
        """Items × the features that the model learned, or None if it learned none."""
        table = self.learned_item_table or self.item_table
        features = table.compute_features(self.item_table) if table else None
        return features if features is not None and features.nnz else None

    def merge_item_rows(self, rows: AttributeTable) -> ServingModel:
        """With the cells that `rows` has for `items`. They change no score."""
        stored = self.item_table or AttributeTable(self.items.ids[:0], {})
        table = stored.merge(rows).reindex(self.items.ids)
        return replace(self, item_table=table, learned_item_table=self.learned_item_table or stored)

    @cached_property
    def related_items(self) -> RelatedItems:
        embeddings = self.pipeline.retriever.signals.get(EMBEDDINGS)
        return RelatedItems(
            replace(self.sampled_history, max_partition=self.queries.learned_partition),
            embeddings.items if isinstance(embeddings, Vectors) else None,
            self.item_features,
            self.half_support,
            self.cooccurrence_weight,
        )

    @cached_property
    def fallback(self) -> tuple[str, PerItem]:
        """The `source` and the scorer of a cold user's list."""
        return fit_fallback(self.sampled_history)

    @cached_property
    def cold_start_pipeline(self) -> RankingPipeline:
        """Ranks for users without a history. Without attributes they get the fallback list."""
        lift = {"lift": self.cold_start_scorer} if self.cold_start_scorer else {}
        return RankingPipeline.from_scorers(fallback=self.fallback[1], **lift)

    @cached_property
    def log_activity(self) -> np.ndarray:
        """[users]: the logarithm of each user's expected share of the next clicks."""
        return compute_log_activity(self.queries.history, self.sampled_history)

    @cached_property
    def has_unix_timestamps(self) -> bool:
        events = self.sampled_history.events
        return events is not None and events.has_unix_timestamps

    @cached_property
    def has_impressions(self) -> bool:
        return IMPRESSION in self.queries.history.table.event_types

    def get_listed_items(self, ids: Any) -> np.ndarray:
        """The indices of the items `ids`. Raises `InputError` if one is unknown or was removed."""
        indices = self.items.get_indices(ids)
        if removed_ids := self.items.ids[indices[self.removed_item_mask[indices]]].tolist():
            raise InputError(f"The item {format_ids(removed_ids)} was removed from the run.")
        return indices

    def get_item_table(self, option: str) -> AttributeTable:
        """`item_table`. Without one, raises an `InputError` that names the `option`."""
        if self.item_table is None:
            raise InputError(
                f"{option} needs an item table, and this run has none. "
                "Train or update it with one (--item_table)."
            )
        return self.item_table

    def get_user_table(self, option: str) -> EncodedTable:
        """`user_table`. Without one, raises an `InputError` that names the `option`."""
        if self.user_table is None:
            raise InputError(
                f"{option} needs a run with a user table, and this run has none. "
                "Train or update it with one (--user_table)."
            )
        return self.user_table

    def get_titles(self) -> np.ndarray:
        """The title of each of `items`. Raises `InputError` if the run has none."""
        titles = self.get_item_table("titles").titles
        if titles is None:
            raise InputError(
                "The item table has no titles. Name their column (--title_column) in an update."
            )
        return titles


def fit_fallback(data: Interactions) -> tuple[str, PerItem]:
    """The `source` and the scorer of the list for a user of whom `data` has nothing."""
    if (trend := Trend(data)).applies():
        return "trending", trend.fit()
    return "popular", Popularity(data).fit()
