"""Answers the requests for lists, for Python, the command and the HTTP service."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.loading import load_with_schema
from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.vocabulary import UNKNOWN
from ns4ar_tf.errors import InputError
from ns4ar_tf.ranking.approximate import make_approximate_ranker
from ns4ar_tf.ranking.constraints import CandidateConstraints
from ns4ar_tf.ranking.pipeline import RankFunction, RankingPipeline, rank_by_mask
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.serving import rules
from ns4ar_tf.serving.batch import RecommendationBatch, RecommendationStream, map_batches
from ns4ar_tf.serving.item_lists import IdResolver, normalize_lists
from ns4ar_tf.serving.model import ATTRIBUTES_SOURCE, HISTORY_SOURCE, USER_SOURCE, ServingModel
from ns4ar_tf.serving.options import (
    ListOptions,
    OptionType,
    RecommendOptions,
    RecommendUsersOptions,
    SimilarOptions,
    get_option_specs,
)
from ns4ar_tf.serving.request import ResolvedRequest, resolve_item_queries, resolve_request
from ns4ar_tf.serving.user_attributes import read_user_attributes
from ns4ar_tf.serving.user_ranking import rank_users
from ns4ar_tf.utils.parallel import split_into_index_batches
from ns4ar_tf.utils.progress import logger
from ns4ar_tf.utils.urls import Url, parse_location

MAX_BATCH_ROWS = 1_000_000
MAX_BATCH_USERS = 16_384  # bounds the copied histories, and gives a cluster many tasks
# The option types that hold item lists, and how each reads a log.
_LOG_KINDS: dict[OptionType, Literal["histories", "pairs"]] = {
    OptionType.SEQUENCE: "histories",
    OptionType.HISTORIES: "histories",
    OptionType.ITEM_FILTER: "pairs",
    OptionType.CANDIDATES: "pairs",
    OptionType.PAIRS: "pairs",
}


@dataclass(frozen=True, eq=False)
class RequestHandler:
    """Validates a request at once, and ranks its lists when the result is iterated.

    Args:
        model: The trained model.
        schema: Of the run's log. Logs in a request are read by it, and it names the event types.
    """

    model: ServingModel
    schema: LogSchema

    def recommend(self, options: RecommendOptions) -> RecommendationStream:
        """The list of each user that `options` asks for."""
        model = self._apply_item_table(options.item_table, options.reading or {})
        options = self._load_lists(options, options.reading or {})
        titles = model.get_titles() if options.titles else None
        schema = replace(self.schema, event_names=model.queries.history.event_names)
        request = resolve_request(model, options, schema.get_event_type)
        resolver = request.resolver
        constraints = rules.make_recommend_constraints(model, options, resolver, request.queries)
        batches = self._rank_items(request, constraints, options)
        has_sources = options.fallback or model.user_table is not None
        return RecommendationStream(
            batches,
            resolver.query_ids,
            model.items,
            titles,
            resolver.unmatched,
            schema.integer_id_roles,
            has_sources,
        )

    def find_similar(self, options: SimilarOptions) -> RecommendationStream:
        """The related items of each of `options.items`, or of `options.cart`."""
        model = self._apply_item_table(options.item_table, {})
        options = self._load_lists(options, {})
        titles = model.get_titles() if options.titles else None
        resolver, query_items = resolve_item_queries(model, options)
        related = self.model.related_items
        constraints = rules.make_list_constraints(model, options, resolver, query_items)
        constraints = rules.exclude_for_all(constraints, related.is_isolated)
        is_similar = options.relation == "similar"
        pipeline = related.similar_pipeline if is_similar else related.complementary_pipeline
        k = constraints.limit_k(int(options.k))
        user_indices = np.full(len(resolver.query_ids), UNKNOWN)
        queries = QueryBatch(Interactions.from_matrices(query_items), user_indices)

        def rank_batch(rows: np.ndarray) -> RecommendationBatch:
            lists = _make_rank_function(pipeline, k)(*_select_rows(queries, constraints, rows))
            return RecommendationBatch(resolver.query_ids.get_ids(rows), *lists)

        batches = map(rank_batch, split_into_index_batches(len(queries), MAX_BATCH_ROWS // k))
        return RecommendationStream(
            batches,
            resolver.query_ids,
            model.items,
            titles,
            resolver.unmatched,
            self.schema.integer_id_roles,
        )

    def recommend_users(self, options: RecommendUsersOptions) -> RecommendationStream:
        """The users who are most likely to click each of `options.items` next."""
        model = self.model
        if options.items is None:
            raise InputError("Give the items (--items) to find users for.")
        items = model.get_listed_items(options.items)
        query_ids = replace(model.items, ids=model.items.ids[items])
        resolver = IdResolver(query_ids, model.items, model.users)
        users = np.flatnonzero(rules.make_user_mask(options, resolver))
        exclude_clicked = rules.should_exclude_clicked(options, model.queries.history.repeats)
        k = min(int(options.k), len(users) or 1)

        def rank_batch(rows: np.ndarray) -> RecommendationBatch:
            lists = rank_users(model, items[rows], users, k, exclude_clicked, options.approximate)
            return RecommendationBatch(query_ids.get_ids(rows), *lists)

        batches = map(rank_batch, split_into_index_batches(len(items), MAX_BATCH_ROWS // k))
        return RecommendationStream(
            batches, query_ids, model.users, None, resolver.unmatched, self.schema.integer_id_roles
        )

    def _rank_items(
        self, request: ResolvedRequest, constraints: CandidateConstraints, options: RecommendOptions
    ) -> Iterator[RecommendationBatch]:
        model, queries, is_cold = self.model, request.queries, request.is_cold
        k = constraints.limit_k(int(options.k))
        rank = rank_cold = _make_rank_function(model.pipeline, k)
        if options.approximate or (options.approximate is None and model.item_index):
            arguments = model.pipeline, model.item_index, queries, constraints, ~is_cold, k
            rank = (
                make_approximate_ranker(*arguments, is_requested=bool(options.approximate)) or rank
            )
        if options.max_repeats:
            rank = rules.limit_repeats(rank, options.max_repeats)
        sources = np.where(request.is_known, USER_SOURCE, HISTORY_SOURCE).astype(object)
        if is_cold.any():
            sources[is_cold] = model.fallback[0]
            rank_cold = _make_rank_function(model.cold_start_pipeline, k)
            if model.cold_start_scorer and (features := queries.history.user_features) is not None:
                sources[is_cold & (np.diff(features.indptr) > 0)] = ATTRIBUTES_SOURCE
        batch_size = min(MAX_BATCH_USERS, MAX_BATCH_ROWS // k)
        for rows, lists in map_batches(
            partial(rank_by_mask, rank_masked=rank_cold, rank_others=rank),
            lambda rows: (*_select_rows(queries, constraints, rows), is_cold[rows]),
            split_into_index_batches(len(queries), batch_size),
            options.ray_address,
        ):
            yield RecommendationBatch(
                request.resolver.query_ids.get_ids(rows), *lists, sources[rows]
            )

    def _apply_item_table(self, source: Any, reading: Mapping[str, Any]) -> ServingModel:
        """`model`, with the rows in `source`, if any, which is read as `reading` says."""
        if source is None:
            return self.model
        stored, settings = self.model.item_table, self.schema.override_settings(reading)
        rows = AttributeTable.read(source, settings, "item", stored.schema if stored else None)
        logger.info("%s", rows.check_join(self.model.items.ids, is_update=stored is not None))
        return self.model.merge_item_rows(rows)

    def _load_lists[Options: ListOptions](
        self, options: Options, reading: Mapping[str, Any]
    ) -> Options:
        """`options`, with each log read as `reading` says, and each other list normalised."""
        values: dict[str, Any] = {}
        has_log = options.item_table is not None
        for name, spec in get_option_specs(type(options)).items():
            if (value := getattr(options, name)) is None:
                continue
            kind = _LOG_KINDS.get(spec.type)
            if isinstance(value, str) and spec.type in (OptionType.HISTORIES, OptionType.PAIRS):
                value = parse_location(value)  # these never take a single id
            if kind and (isinstance(value, Path | Url) or hasattr(value, "columns")):
                users = (
                    self.model.items if isinstance(options, SimilarOptions) else self.model.users
                )
                known_ids = users.ids, self.model.items.ids
                values[name] = load_with_schema(value, self.schema, kind, *known_ids, **reading)
                has_log = True
            elif spec.type is OptionType.ATTRIBUTES:
                settings = self.schema.override_settings(reading)
                values[name] = read_user_attributes(value, self.model, settings)
                has_log |= not isinstance(value, Mapping)
            elif kind or spec.type is OptionType.EVENT_TYPES:
                values[name] = normalize_lists(value)
        if reading and not has_log:
            raise InputError(f"--{min(reading)} says how to read a log, and none is given.")
        return replace(options, **values) if values else options


def _make_rank_function(pipeline: RankingPipeline, k: int) -> RankFunction:
    return lambda queries, constraints: pipeline.rank(queries, k, constraints)


def _select_rows(
    queries: QueryBatch, constraints: CandidateConstraints, rows: np.ndarray
) -> tuple[QueryBatch, CandidateConstraints]:
    """The ascending `rows` of `queries` and `constraints`, without a copy if those are all."""
    if len(rows) == len(queries):
        return queries, constraints
    return queries[rows], constraints[rows]
