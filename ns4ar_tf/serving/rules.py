"""Turns the rules of a request into constraints on the ranking."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.data.matrices import make_binary_matrix, subtract_pairs
from ns4ar_tf.errors import InputError
from ns4ar_tf.ranking.constraints import CandidateConstraints, Cap
from ns4ar_tf.ranking.pipeline import RankFunction
from ns4ar_tf.ranking.retrieval import RankedLists
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.serving.item_lists import IdResolver, ItemLists, is_flat_list, normalize_lists
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.serving.options import ListOptions, RecommendOptions, RecommendUsersOptions
from ns4ar_tf.sparse_rows import contains_pairs

_MAX_CAP_DIGITS = 9  # the kernels count in int32


def make_list_constraints(
    model: ServingModel, options: ListOptions, resolver: IdResolver, excluded: sparse.csr_array
) -> CandidateConstraints:
    """The constraints of the rules that `recommend` and `similar` share.

    Args:
        model: Has the item table.
        options: With its logs read and its lists normalised.
        resolver: Has the queries' ids, and records what matches nothing.
        excluded: [queries, items], what each query never gets, whatever the rules.
    """
    constraints = CandidateConstraints.from_excluded_items(excluded)
    constraints = replace(constraints, caps=_parse_caps(model, options.max_per))
    constraints = exclude_for_all(constraints, model.removed_item_mask)
    if options.where:
        mask, unmatched = model.get_item_table("where").match_conditions(options.where)
        resolver.record_unmatched("where", unmatched)
        constraints = exclude_for_all(constraints, ~mask)
    constraints = _block_items(constraints, resolver, "block", options.block)
    if is_flat_list(options.allow):
        return exclude_for_all(constraints, ~resolver.make_item_mask("allow", options.allow))
    if options.allow is not None:
        return constraints.restrict_candidates(*_resolve_pairs(resolver, "allow", options.allow))
    return constraints


def make_recommend_constraints(
    model: ServingModel, options: RecommendOptions, resolver: IdResolver, queries: QueryBatch
) -> CandidateConstraints:
    """The constraints on `queries` of every rule but `max_repeats`. See `make_list_constraints`."""
    excluded = sparse.csr_array(queries.history.shape, dtype=np.float32)
    if _should_exclude_repeats(options, queries.history.repeats):
        excluded = queries.known.clicks
    if options.exclude_shown:
        excluded = excluded + queries.history.shown
        if not (model.has_impressions or queries.history.shown.nnz):
            resolver.record_unmatched("exclude_shown", ["impression"])
    constraints = make_list_constraints(model, options, resolver, excluded)
    constraints = replace(constraints, boosts=_parse_boosts(model, options.boost, resolver))
    if isinstance(options.block_pairs, list) and options.block_pairs:
        raise InputError("block_pairs takes a log, such as a DataFrame of user and item.")
    constraints = _block_items(constraints, resolver, "block_pairs", options.block_pairs)
    if is_flat_list(options.candidates):
        mask = resolver.make_item_mask("candidates", options.candidates)
        shared_candidates = sparse.csr_array(mask[None], dtype=np.float32)
        return replace(exclude_for_all(constraints, ~mask), shared_candidates=shared_candidates)
    if options.candidates is not None:
        candidates, _ = _resolve_pairs(resolver, "candidates", options.candidates)
        return constraints.restrict_candidates(candidates, np.ones(len(queries), bool))
    return constraints


def exclude_for_all(constraints: CandidateConstraints, mask: np.ndarray) -> CandidateConstraints:
    """`constraints`, under which no query gets the items in `mask` either."""
    return replace(constraints, excluded_item_mask=constraints.excluded_item_mask | mask)


def limit_repeats(rank: RankFunction, max_repeats: int) -> RankFunction:
    """`rank`, with at most `max_repeats` items in each list that its user clicked before.

    A list with too many keeps the first ones, and is ranked again without the user's other clicks.
    """

    def rank_with_limit(queries: QueryBatch, constraints: CandidateConstraints) -> RankedLists:
        lists, clicks = rank(queries, constraints), queries.known.clicks
        is_repeat = (lists.items >= 0) & contains_pairs(
            clicks, np.arange(len(queries)), np.maximum(lists.items, 0)
        )
        repeat_counts = is_repeat.cumsum(axis=1)
        if len(rows := np.flatnonzero(repeat_counts[:, -1] > max_repeats)):
            is_kept = is_repeat & (repeat_counts <= max_repeats)
            kept = make_binary_matrix(is_kept.nonzero()[0], lists.items[is_kept], clicks.shape)
            excluded = constraints.excluded_items + subtract_pairs(clicks, kept)
            stricter = replace(constraints, excluded_items=excluded)
            lists.items[rows], lists.scores[rows] = rank(queries[rows], stricter[rows])
        return lists

    return rank_with_limit


def make_user_mask(options: RecommendUsersOptions, resolver: IdResolver) -> np.ndarray:
    """Whether `options` let each user be listed. The users are `resolver.items`."""
    mask = np.ones(len(resolver.items), bool)
    for option, value in (("allow", options.allow), ("block", options.block)):
        if (user_ids := normalize_lists(value)) is None:
            continue
        if not is_flat_list(user_ids):
            raise InputError(f"{option} should be one list of user ids.")
        mask &= resolver.make_item_mask(option, user_ids) == (option == "allow")
    return mask


def should_exclude_clicked(
    options: RecommendOptions | RecommendUsersOptions, has_repeats: bool
) -> bool:
    """`options.exclude_clicked`, which by default holds unless the run `has_repeats`."""
    return not has_repeats if options.exclude_clicked is None else options.exclude_clicked


def _should_exclude_repeats(options: RecommendOptions, has_repeats: bool) -> bool:
    if options.max_repeats is None:
        return should_exclude_clicked(options, has_repeats)
    if options.exclude_clicked and options.max_repeats:
        raise InputError(
            f"max_repeats={options.max_repeats} lists clicked items, which exclude_clicked "
            "(--noinclude_clicked) leaves out. Give one of the two."
        )
    return options.max_repeats == 0


def _block_items(
    constraints: CandidateConstraints, resolver: IdResolver, option: str, value: Any
) -> CandidateConstraints:
    if value is None:
        return constraints
    if is_flat_list(value):
        return exclude_for_all(constraints, resolver.make_item_mask(option, value))
    pairs, _ = _resolve_pairs(resolver, option, value)
    return replace(constraints, excluded_items=constraints.excluded_items + pairs)


def _resolve_pairs(
    resolver: IdResolver, option: str, value: Any
) -> tuple[sparse.csr_array, np.ndarray]:
    """[queries, items] for the lists in `value`, and whether each query has a list."""
    table, has_list = resolver.align_lists(ItemLists.from_value(option, value))
    shape = (len(has_list), len(resolver.items))
    return make_binary_matrix(table.users, table.items, shape), has_list


def _parse_caps(model: ServingModel, max_per: Any) -> tuple[Cap, ...]:
    caps = []
    for text, column, count in _split_expressions(max_per):
        if not (column and count.isdecimal() and len(count) <= _MAX_CAP_DIGITS and int(count)):
            raise InputError(
                "max_per should be a column and a count of at least 1, as in genres:2, "
                f"not {text!r}."
            )
        caps.append(Cap(model.get_item_table("max_per").get_tag_matrix(column), int(count)))
    return tuple(caps)


def _parse_boosts(model: ServingModel, boost: Any, resolver: IdResolver) -> np.ndarray | None:
    """[items]: the sum of ln(factor) over the conditions of `boost` that each item meets."""
    if not (expressions := _split_expressions(boost)):
        return None
    boosts = np.zeros(len(model.items), np.float32)
    for text, condition, factor in expressions:
        try:
            log_factor = math.log(float(factor))
        except ValueError:
            log_factor = math.nan
        if not (condition and math.isfinite(log_factor)):
            raise InputError(
                "boost should be a condition and a factor above 0, as in brand=acme:2, "
                f"not {text!r}."
            )
        mask, unmatched = model.get_item_table("boost").match_conditions(condition)
        resolver.record_unmatched("boost", unmatched)
        boosts[mask] += log_factor
    return boosts


def _split_expressions(value: Any) -> list[tuple[str, str, str]]:
    """Each "KEY:NUMBER" of `value`, which may be a mapping, with its key and its number."""
    if isinstance(value, Mapping):
        value = [f"{key}:{number}" for key, number in value.items()]
    parts = ((text, *text.rpartition(":")) for text in map(str, normalize_lists(value) or ()))
    return [(text, key.strip(), number.strip()) for text, key, _, number in parts]
