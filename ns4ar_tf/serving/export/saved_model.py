"""The SavedModel, which maps ids to ranked lists with TensorFlow's own operations alone."""

import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ns4ar_tf.backend import tf
from ns4ar_tf.data.labels import CLICK_LABELS, IMPRESSION_LABELS, parse_labels
from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.table import CLICK, IMPRESSION
from ns4ar_tf.data.vocabulary import UNKNOWN, Vocabulary
from ns4ar_tf.errors import InputError
from ns4ar_tf.serving.export.pipeline import ExportedPipeline
from ns4ar_tf.serving.export.scorers import ExportedAttributeVectors
from ns4ar_tf.serving.export.tensors import CsrMatrix, EventStore, make_variable
from ns4ar_tf.serving.model import ATTRIBUTES_SOURCE, HISTORY_SOURCE, USER_SOURCE, ServingModel
from ns4ar_tf.serving.request import get_reference_time

FORMAT_VERSION = 4
type Outputs = dict[str, tf.Tensor]
_WHITESPACE = r"[\t-\r\x1c-\x1f\x85\p{Z}]+"  # what `str.strip` removes


class _IdLookup(tf.Module):
    """Maps ids to indices. TensorFlow cannot normalise Unicode, so decomposed ids are listed."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        ids = vocabulary.ids
        non_ascii = {text: index for index, text in enumerate(ids) if not text.isascii()}
        decomposed = {unicodedata.normalize("NFD", text): i for text, i in non_ascii.items()}
        decomposed = {text: i for text, i in decomposed.items() if text not in non_ascii}
        initializer = tf.lookup.KeyValueTensorInitializer(
            np.append(ids, np.array([*decomposed], object)),
            np.append(np.arange(len(ids)), [*decomposed.values()]).astype(np.int32),
        )
        self.table = tf.lookup.StaticHashTable(initializer, default_value=UNKNOWN)

    def find_indices(self, ids: tf.Tensor) -> tf.Tensor:
        stripped_ids = tf.strings.regex_replace(ids, f"^{_WHITESPACE}|{_WHITESPACE}$", "")
        indices = self.table.lookup(stripped_ids)
        integer_ids = tf.strings.regex_replace(stripped_ids, r"^(\p{Nd}+)\.0$", r"\1")
        return tf.where(indices == UNKNOWN, self.table.lookup(integer_ids), indices)


class _EventTypeLookup(tf.Module):
    """`schema.get_event_type`, for labels in any case and with any word separators."""

    def __init__(self, schema: LogSchema) -> None:
        super().__init__()
        click_labels = parse_labels(schema.settings.click_events)
        impression_labels = parse_labels(schema.settings.impression_events)
        codes = {}
        for label in sorted(
            {*CLICK_LABELS, *IMPRESSION_LABELS, *click_labels, *impression_labels}
            | set(schema.event_names)
        ):
            with suppress(InputError):
                codes[label] = schema.get_event_type(label)
        default_code = IMPRESSION if click_labels and "all" in impression_labels else UNKNOWN
        initializer = tf.lookup.KeyValueTensorInitializer(list(codes), list(codes.values()))
        self.table = tf.lookup.StaticHashTable(initializer, default_value=default_code)
        names = [*sorted(click_labels or {"click"}), "impression", *schema.event_names]
        self.message = f"The run's event types are {', '.join(names)}. Unknown event type:"

    def get_event_types(self, labels: tf.Tensor, item_ids: tf.Tensor) -> tf.Tensor:
        """The codes of `labels` [B, n], which has one for each of `item_ids` and their padding."""
        message = ["history_events should have one event type for each item of history."]
        has_same_shape = tf.reduce_all(tf.shape(labels) == tf.shape(item_ids))
        with tf.control_dependencies([tf.debugging.Assert(has_same_shape, message)]):
            is_aligned = tf.reduce_all((labels == "") == (item_ids == ""))
        names = tf.strings.regex_replace(tf.strings.lower(labels, "utf-8"), "([a-z])-", r"\1")
        codes = self.table.lookup(tf.strings.regex_replace(names, f"{_WHITESPACE}|_", ""))
        unknown_labels = labels[(codes == UNKNOWN) & (labels != "")]
        checks = [
            tf.debugging.Assert(is_aligned, message),
            tf.debugging.Assert(tf.size(unknown_labels) == 0, [self.message, unknown_labels]),
        ]
        with tf.control_dependencies(checks):
            return tf.identity(codes)


class _ColdStart(tf.Module):
    """`ServingModel.cold_start_pipeline`, for users who are identified by id."""

    def __init__(self, model: ServingModel) -> None:
        super().__init__()
        self.fallback_source, fallback = model.fallback
        self.fallback_scores = make_variable(
            np.where(model.removed_item_mask, -np.inf, fallback.scores)
        )
        table, scorer = model.user_table, model.cold_start_scorer
        self._users = _IdLookup(table.vocabulary) if table else None
        self._lift = ExportedAttributeVectors(scorer, table.features) if table and scorer else None

    def score_users(self, users: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The scores and the `source` for `users`, and whether the user table has each."""
        rows = self._users.find_indices(users) if self._users else tf.fill(tf.shape(users), UNKNOWN)
        if self._lift is None:
            return self.fallback_scores, self.fallback_source, rows >= 0
        vectors = self._lift.encode_users(tf.maximum(rows, 0))
        has_features = (rows >= 0) & tf.reduce_any(vectors != 0, 1)
        lifts = tf.where(has_features[:, None], self._lift.score_vectors(vectors), 0)
        sources = tf.where(has_features, ATTRIBUTES_SOURCE, self.fallback_source)
        return self.fallback_scores + lifts, sources, rows >= 0


class _ExportedModel(tf.Module):
    """What `tf.saved_model.load` returns."""

    def __init__(self, model: ServingModel, schema: LogSchema, k: int) -> None:
        super().__init__()
        self.format = make_variable(np.array(FORMAT_VERSION))
        self._pipeline = ExportedPipeline(model.pipeline, model.queries, model.removed_item_mask)
        self._events = EventStore(
            model.queries.history, self._pipeline.get_event_types(), get_reference_time(model) or 0
        )
        self._event_types = _EventTypeLookup(schema)
        self._users, self._items = _IdLookup(model.users), _IdLookup(model.items)
        self._item_ids = make_variable(model.items.ids)
        self._clicked = None if model.queries.history.repeats else CsrMatrix(model.clicked)
        self._cold_start = _ColdStart(model)

        users_spec, k_spec = (
            tf.TensorSpec([None], tf.string, "users"),
            tf.TensorSpec([], tf.int32, "k"),
        )
        histories_spec = tf.TensorSpec([None, None], tf.string, "histories")
        # The signatures share these two, so that the scorers are traced only twice.
        self._score_users = _make_function(self._compute_user_scores, users_spec)
        self._score_histories = _make_function(
            self._compute_history_scores, histories_spec, tf.TensorSpec([None, None], tf.int32)
        )
        default_k = tf.constant(k)  # only a tensor becomes a default in the SignatureDef's graph
        self.__call__ = _make_function(
            lambda users, k=default_k: self._recommend_table(users, k), users_spec, k_spec
        )
        self.for_users = _make_function(
            lambda users, k=k: self._recommend_for_users(users, k), users_spec, k_spec
        )
        self.for_histories = _make_function(
            lambda histories, k=k: self._recommend_for_histories(histories, None, k),
            histories_spec,
            k_spec,
        )
        self.for_events = _make_function(
            lambda histories, history_events, k=k: self._recommend_for_histories(
                histories, history_events, k
            ),
            histories_spec,
            tf.TensorSpec([None, None], tf.string, "history_events"),
            k_spec,
        )
        self.signature_functions = {
            "serving_default": self.__call__,
            "table": self.__call__,
            "users": _make_function(
                lambda user: self._recommend_for_users(user, k),
                tf.TensorSpec([None], tf.string, "user"),
            ),
            "histories": _make_function(
                lambda history: self._recommend_for_histories(_split_lines(history), None, k),
                tf.TensorSpec([None], tf.string, "history"),
            ),
            "events": _make_function(
                lambda history, history_events: self._recommend_for_histories(
                    _split_lines(history), _split_lines(history_events), k
                ),
                tf.TensorSpec([None], tf.string, "history"),
                tf.TensorSpec([None], tf.string, "history_events"),
            ),
        }

    def _recommend_table(self, users: tf.Tensor, k: tf.Tensor) -> Outputs:
        """The columns of `recommend`'s table, which need no padding."""
        scores, _, is_valid = self._score_users(users)
        check = tf.debugging.Assert(tf.reduce_all(is_valid), ["Unknown user:", users[~is_valid]])
        with tf.control_dependencies([check]):
            scores, items = self._select_top_k(tf.identity(scores), k)
        positions = tf.where(scores > -np.inf)
        return {
            "user": tf.gather(users, positions[:, 0]),
            "rank": positions[:, 1] + 1,
            "item": tf.gather_nd(items, positions),
            "score": tf.gather_nd(scores, positions),
        }

    def _recommend_for_users(self, users: tf.Tensor, k: tf.Tensor) -> Outputs:
        scores, sources, _ = self._score_users(users)
        return self._make_padded_lists(scores, sources, k)

    def _recommend_for_histories(
        self, item_ids: tf.Tensor, labels: tf.Tensor | None, k: tf.Tensor
    ) -> Outputs:
        if labels is None:
            event_types = tf.fill(tf.shape(item_ids), CLICK)
        else:
            event_types = self._event_types.get_event_types(labels, item_ids)
        scores, sources = self._score_histories(item_ids, event_types)
        return self._make_padded_lists(scores, sources, k)

    def _compute_history_scores(
        self, item_ids: tf.Tensor, event_types: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The scores and the `source` for the histories `item_ids` with `event_types`."""
        indices, cold_start = self._items.find_indices(item_ids), self._cold_start
        queries = self._events.make_history_queries(indices, event_types)
        excluded = None if self._clicked is None else queries.get_events(CLICK).distinct_pairs
        scores = self._pipeline.compute_scores(queries, excluded)
        is_warm = tf.reduce_any((indices >= 0) & (event_types != IMPRESSION), 1)
        scores = tf.where(is_warm[:, None], scores, cold_start.fallback_scores)
        return scores, tf.where(is_warm, HISTORY_SOURCE, cold_start.fallback_source)

    def _compute_user_scores(self, users: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The scores and the `source` for `users`, and whether the run has each of them."""
        indices = self._users.find_indices(users)
        is_known, indices = indices >= 0, tf.maximum(indices, 0)
        excluded = None if self._clicked is None else self._clicked.gather_rows(indices)
        scores = self._pipeline.compute_scores(self._events.select_users(indices), excluded)
        cold_scores, cold_sources, is_in_table = self._cold_start.score_users(users)
        scores = tf.where(is_known[:, None], scores, cold_scores)
        return scores, tf.where(is_known, USER_SOURCE, cold_sources), is_known | is_in_table

    def _select_top_k(self, scores: tf.Tensor, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        top_scores, indices = tf.math.top_k(scores, tf.minimum(k, self._item_ids.shape[0]))
        return top_scores, tf.gather(self._item_ids, indices)

    def _make_padded_lists(self, scores: tf.Tensor, sources: tf.Tensor, k: tf.Tensor) -> Outputs:
        """One row for each query. The padding is finite, because JSON has no infinity."""
        top_scores, items = self._select_top_k(scores, k)
        is_item = top_scores > -np.inf
        return {
            "items": tf.where(is_item, items, ""),
            "scores": tf.where(is_item, top_scores, 0),
            "count": tf.math.count_nonzero(is_item, 1, dtype=tf.int32),
            "source": sources,
        }


def write_saved_model(model: ServingModel, schema: LogSchema, directory: Path, k: int) -> None:
    """Saves `model` in `directory`, with `schema`'s event types and `k` items by default."""
    module = _ExportedModel(model, schema, k)
    try:
        tf.saved_model.save(module, str(directory), signatures=dict(module.signature_functions))
    except tf.errors.OpError as error:
        raise OSError(f"Cannot write the SavedModel: {error.message.splitlines()[0]}") from None
    _hide_default_k(directory / tf.saved_model.SAVED_MODEL_FILENAME_PB)


def _make_function(function: Any, *input_specs: tf.TensorSpec) -> Any:
    return tf.function(function, input_signature=input_specs, autograph=False)


def _split_lines(texts: tf.Tensor) -> tf.Tensor:
    """[B, n] from `texts` [B]. With one id a line, histories of any length can be batched."""
    return tf.strings.split(texts, "\n").to_tensor()


def _hide_default_k(path: Path) -> None:
    """Removes the input `k` from the default SignatureDef in `path`, so that it keeps its default.

    TensorFlow Serving accepts a plain list of instances only for a SignatureDef with one input.
    `tf.saved_model.load` reads the object graph instead, where the signature still takes `k`.
    """
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved_model = SavedModel.FromString(path.read_bytes())
    signature = saved_model.meta_graphs[0].signature_def["serving_default"]
    del signature.inputs["k"], signature.defaults["k"]
    path.write_bytes(saved_model.SerializeToString())
