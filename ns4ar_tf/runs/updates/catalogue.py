"""Changes a model's attribute tables without training, in the feature space that it learned."""

import math
from dataclasses import replace

import numpy as np
from scipy import sparse

from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.attributes.encoding import EncodedTable
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import make_binary_matrix, resize_matrix
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.runs.cold_start import add_user_table
from ns4ar_tf.scorers.base import EPSILON, DenseScorer, Scorer, compute_norms
from ns4ar_tf.scorers.fold_in import fit_feature_regression
from ns4ar_tf.scorers.item_to_item import ItemToGroup, ItemToItem
from ns4ar_tf.serving.model import ServingModel


def change_item_table(
    model: ServingModel, rows: AttributeTable, withheld_item_ids: list[str]
) -> tuple[ServingModel, list[str]]:
    """`model` with new or changed `rows`, and the `withheld_item_ids` that it still lacks.

    Every scorer keeps its values for the items that it has. A new item gets those of an item
    without events, and vectors that are predicted from its features.
    """
    items, _ = model.items.add_ids(rows.ids)
    if len(items) == len(model.items):
        return model.merge_item_rows(rows), withheld_item_ids
    history = _renumber_withheld_items(model, items, withheld_item_ids)
    history = history.resize((history.n_users, len(items)))
    extended = replace(model, items=items, queries=replace(model.queries, history=history))
    extended = extended.merge_item_rows(rows)
    extender = _ScorerExtender(model.queries.history, extended)

    retriever, reranker = model.pipeline.retriever, model.pipeline.reranker
    # Only runs up to 0.2.0 have `spread_of`. They have no features, so the new vectors equal the
    # mean, which divides the deviation of the scores by this factor.
    factor = math.sqrt(len(items) / len(model.items))
    weights = {
        name: weight * factor if getattr(retriever.signals.get(name), "spread_of", None) else weight
        for name, weight in retriever.weights.items()
    }
    pipeline = replace(
        model.pipeline,
        retriever=replace(retriever, signals=extender.extend(retriever.signals), weights=weights),
        reranker=reranker and replace(reranker, features=extender.extend(reranker.features)),
    )
    if lift := model.cold_start_scorer:  # the lift of an item without clicks is 0
        lift = replace(lift, items=np.pad(lift.items, ((0, len(items) - len(lift.items)), (0, 0))))
    extended = replace(extended, pipeline=pipeline, cold_start_scorer=lift)
    return extended, [text for text in withheld_item_ids if text not in items]


def change_user_table(model: ServingModel, rows: AttributeTable, k: int) -> ServingModel:
    """`model` with new or changed `rows`. A first table's cold-start lists are validated at `k`."""
    stored = model.user_table
    users = stored.merge_rows(rows) if stored else EncodedTable.from_table(rows)
    history = replace(model.queries.history, user_features=users.get_features(model.users.ids))
    model = replace(model, queries=replace(model.queries, history=history), user_table=users)
    return model if stored else add_user_table(model, users, k)


def _renumber_withheld_items(
    model: ServingModel, items: Vocabulary, withheld_item_ids: list[str]
) -> Interactions:
    """The history of `model`, in which the withheld items follow `items` and not `model.items`."""
    history = model.queries.history
    if not withheld_item_ids:
        return history
    _, indices = items.add_ids(np.array([*model.items.ids, *withheld_item_ids], object))
    return replace(history, table=replace(history.table, items=indices[history.table.items]).sort())


class _ScorerExtender:
    """Adds the new items of `model` to scorers that were fitted on `history`."""

    def __init__(self, history: Interactions, model: ServingModel) -> None:
        self._model, self._old_count = model, history.n_items
        self._new_count = len(model.items) - history.n_items
        event_counts = np.bincount(history.table.items[history.row_mask], minlength=history.n_items)
        self._has_min_event_count = event_counts == event_counts.min()
        self._clicked_items = np.flatnonzero(history.popularity)

    def extend(self, scorers: dict[str, Scorer]) -> dict[str, Scorer]:
        """`scorers`, by name, with the new items."""
        return {name: self._extend_scorer(name, scorer) for name, scorer in scorers.items()}

    def _extend_scorer(self, name: str, scorer: Scorer) -> Scorer:
        values: dict = {
            field: self._extend_values(array)
            for field in ("scores", "item_scale", "pooling_weights")
            if (array := getattr(scorer, field, None)) is not None
        }
        item_count = len(self._model.items)
        if isinstance(scorer, DenseScorer):
            values["items"] = np.vstack([scorer.items, self._predict_vectors(scorer.items)])
        elif isinstance(scorer, ItemToGroup):
            values |= self._extend_groups(name, scorer)
        elif isinstance(scorer, ItemToItem) and scorer.matrix is not None:
            values["matrix"] = resize_matrix(scorer.matrix, (item_count, item_count))
        if isinstance(scorer, ItemToItem) and scorer.standardized:
            values["fitted_item_count"] = scorer.fitted_item_count or self._old_count
        return replace(scorer, **values)  # type: ignore[type-var]

    def _extend_values(self, values: np.ndarray) -> np.ndarray:
        cold_value = np.median(values[self._has_min_event_count])
        return np.pad(values, (0, self._new_count), constant_values=cold_value)

    def _predict_vectors(self, vectors: np.ndarray) -> np.ndarray:
        if (features := self._model.item_features) is None:
            return np.tile(vectors.mean(axis=0), (self._new_count, 1))
        rows = self._clicked_items
        regression = fit_feature_regression(features[rows], vectors[rows])
        predicted = regression.predict(features[self._old_count :]).reshape(self._new_count, -1)
        norms = compute_norms(vectors)
        if np.allclose(norms[norms > 0], 1, atol=1e-3):  # the signal compares directions
            predicted /= compute_norms(predicted) + EPSILON
        return predicted.astype(np.float32)

    def _extend_groups(self, name: str, scorer: ItemToGroup) -> dict:
        """The fields of a feature that counts by category, or over all items in group 0."""
        table, learned_table = self._model.item_table, self._model.learned_item_table
        assert table and learned_table and scorer.matrix is not None
        codes, group_count = np.zeros(self._new_count, np.int32), scorer.matrix.shape[1]
        for column in learned_table.columns:
            if name.startswith(f"category({column})_"):
                codes = learned_table.get_column(column).find_tag_indices(
                    table.columns[column][self._old_count :]
                )
        rows = np.flatnonzero((codes >= 0) & (codes < group_count - 1))  # the last group is empty
        groups = np.full(self._new_count, group_count - 1, np.int32)
        groups[rows] = codes[rows]
        matrix = make_binary_matrix(rows, groups[rows], (self._new_count, group_count))
        return {
            "matrix": sparse.vstack([scorer.matrix, matrix], format="csr"),
            "groups": np.append(scorer.groups, groups),
        }
