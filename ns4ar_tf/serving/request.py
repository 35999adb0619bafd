"""Resolves the queries of a request: users with their session events, items, or a cart."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.events import are_unix_timestamps
from ns4ar_tf.data.ids import normalize_ids
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import make_binary_matrix
from ns4ar_tf.data.table import CLICK, IMPRESSION, InteractionTable, find_group_starts
from ns4ar_tf.data.vocabulary import UNKNOWN, Vocabulary
from ns4ar_tf.errors import InputError
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.serving.item_lists import IdResolver, ItemLists, is_flat_list
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.serving.options import RecommendOptions, SimilarOptions
from ns4ar_tf.serving.user_attributes import add_user_features


@dataclass(frozen=True, eq=False)
class ResolvedRequest:
    """The queries of a request.

    Args:
        resolver: Has the id of each query, and what matched nothing so far.
        queries: The stored history and the session events of each query.
        is_known: Whether each query is one of the model's users.
        is_cold: Whether each query is an unknown user without a history.
    """

    resolver: IdResolver
    queries: QueryBatch
    is_known: np.ndarray
    is_cold: np.ndarray


def resolve_request(
    model: ServingModel, options: RecommendOptions, get_event_type: Callable[[str], int]
) -> ResolvedRequest:
    """The queries that `options` asks for.

    Raises for a cold user without a row of attributes, unless `options.fallback`.

    Args:
        model: The model to query.
        options: With its logs read and its lists normalised.
        get_event_type: Returns the model's code for the name of an event type.
    """
    histories = _get_histories(options, get_event_type)
    user_ids, is_anonymous = _resolve_users(model.users, options, histories)
    resolver = IdResolver(user_ids, model.users, model.items)
    queries, user_indices = model.queries, np.arange(len(user_ids))
    if user_ids is not model.users:
        user_indices = np.where(is_anonymous, UNKNOWN, model.users.find_indices(user_ids.ids))
        queries = queries[user_indices]
    is_known = user_indices != UNKNOWN
    is_cold = ~is_known
    if histories is not None:
        events, _ = resolver.align_lists(histories)
        is_cold[events.users[events.event_types != IMPRESSION]] = False
        if not _has_comparable_timestamps(histories.dataset, model):
            events = _move_after_history(events, queries.history, get_reference_time(model))
        queries = queries.add_session_events(events)
    needs_fallback = is_cold
    if options.user_attributes is not None or (model.user_table and not is_known.all()):
        given = options.user_attributes
        queries, has_row = add_user_features(queries, model, resolver, given, is_anonymous)
        needs_fallback = is_cold & ~has_row
    if needs_fallback.any() and not options.fallback:
        ids = user_ids.ids[needs_fallback].tolist()
        raise _make_cold_user_error(model, ids, histories is not None)
    return ResolvedRequest(resolver, queries, is_known, is_cold)


def resolve_item_queries(
    model: ServingModel, options: SimilarOptions
) -> tuple[IdResolver, sparse.csr_array]:
    """The ids of the queries that `options` asks for, and their items as [queries, items]."""
    items = model.items
    if options.cart is None:
        indices = np.flatnonzero(~model.removed_item_mask)
        if options.items is not None:
            indices = items.get_indices(options.items)
        shape = (len(indices), len(items))
        resolver = IdResolver(replace(items, ids=items.ids[indices]), items, items)
        return resolver, make_binary_matrix(np.arange(len(indices)), indices, shape)
    if options.items is not None:
        raise InputError("Give either items or a cart, not both.")
    if not (is_flat_list(options.cart) and options.cart):
        raise InputError("cart should be one list of at least one item id.")
    resolver = IdResolver(Vocabulary("item", normalize_ids([""])), items, items)
    mask = resolver.make_item_mask("cart", options.cart)
    if not mask.any():
        raise items.make_unknown_id_error(resolver.unmatched["cart"])
    return resolver, sparse.csr_array(mask[None], dtype=np.float32)


def get_reference_time(model: ServingModel) -> float | None:
    """The latest `reference_time` among `model`'s scorers, or None if none has one."""
    retriever, reranker = model.pipeline.retriever, model.pipeline.reranker
    scorers = [*retriever.signals.values(), *(reranker.features.values() if reranker else ())]
    times = (scorer.reference_time for scorer in scorers if isinstance(scorer, ItemToItem))
    return max((float(time) for time in times if time is not None), default=None)


def _get_histories(
    options: RecommendOptions, get_event_type: Callable[[str], int]
) -> ItemLists | None:
    """`options.history` or `options.histories`, with the model's event type codes."""
    if options.history is not None and options.histories is not None:
        raise InputError("Give either one history or several histories, not both.")
    option, value = "history", options.history
    if value is None:  # an empty list is no history here, and not an empty one
        option, value = "histories", {} if options.histories == [] else options.histories
    if options.history_events is not None and (value is None or isinstance(value, Dataset)):
        raise InputError(
            "history_events needs a history or histories that are lists of items. "
            "A log has its event types in its label column."
        )
    if value is None:
        return None
    histories = ItemLists.from_value(option, value)
    if options.history_events is not None:
        labels = ItemLists.from_value("history_events", options.history_events)
        return histories.add_event_types(labels, get_event_type)
    codes = [CLICK, IMPRESSION, *map(get_event_type, histories.dataset.event_names)]
    event_types = np.array(codes, np.uint8)[histories.dataset.table.event_types]
    return histories.replace_event_types(event_types)


def _resolve_users(
    known_users: Vocabulary, options: RecommendOptions, histories: ItemLists | None
) -> tuple[Vocabulary, bool]:
    """The id of each query, and whether those are only labels: history 7 is not user 7."""
    if options.users is not None:
        return known_users.select_ids(options.users), False
    lists = histories
    if lists is None and isinstance(options.candidates, Dataset | Mapping):
        lists = ItemLists.from_value("candidates", options.candidates)
    if lists is None and options.user_attributes is None:
        return known_users, False
    if lists is not None and not lists.has_keys:
        is_single = is_flat_list(options.history) or is_flat_list(options.histories)
        labels = normalize_ids([""] if is_single else range(len(lists)))
        return Vocabulary("user", labels, not is_single), True
    ids = options.user_attributes.ids if lists is None else lists.dataset.user_ids
    return known_users.select_ids(dict.fromkeys(known_users.resolve_ids(ids))), False


def _has_comparable_timestamps(dataset: Dataset, model: ServingModel) -> bool:
    """Whether `dataset` and `model` both have Unix timestamps, or both have ordinal ones."""
    timestamps = dataset.table.timestamps
    if timestamps is None or not dataset.has_timestamps:
        return False
    return are_unix_timestamps(timestamps[~np.isnan(timestamps)]) == model.has_unix_timestamps


def _move_after_history(
    events: InteractionTable, history: Interactions, reference_time: float | None
) -> InteractionTable:
    """The sorted `events`, one time step apart, after each user's latest event in `history`.

    They also follow `reference_time`, if given, so that a scorer which has one gives them age 0.
    """
    stored = history.table
    if stored.timestamps is None or events.timestamps is None:
        return events
    rows = history.row_mask & (stored.event_types != IMPRESSION)
    latest = np.full(history.n_users, np.nan if reference_time is None else reference_time)
    np.fmax.at(latest, stored.users[rows], stored.timestamps[rows])
    timestamps = np.nan_to_num(latest)[events.users] + 1
    rows = events.event_types != IMPRESSION  # an impression takes no time step
    users = events.users[rows]
    groups = np.cumsum(find_group_starts(users, events.timestamps[rows]))
    timestamps[rows] += groups - groups[users.searchsorted(users)]
    return replace(events, timestamps=timestamps)


def _make_cold_user_error(model: ServingModel, ids: list[str], has_histories: bool) -> InputError:
    advice = "set fallback (--fallback) for the trending list"
    if not has_histories:
        attributes = " or attributes" if model.user_table else ""
        advice = f" For a new user, give their history{attributes}, or {advice}."
        return model.users.make_unknown_id_error(ids, advice)
    owner = f" of {ids[0]!r}" if ids[0] else ""
    return InputError(
        f"No item in the history{owner} is known to the model; its ids look like "
        f"{model.items.ids[0]!r}. Correct them, or {advice}."
    )
