"""Attributes one score to the signals and to the user's events."""

from dataclasses import dataclass, field
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.labels import parse_labels
from ns4ar_tf.data.matrices import make_binary_matrix
from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.table import CLICK
from ns4ar_tf.ranking.retrieval import UNRANKED
from ns4ar_tf.regions.build import build_user_regions
from ns4ar_tf.regions.settings import RegionSettings
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.serving.facts import describe_events
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.sparse_rows import contains_pairs

_MAX_EXAMPLE_USERS = 3


@dataclass(frozen=True, eq=False)
class Explanation:
    """Why a user's item has its score.

    Args:
        user: The user's id.
        item: The item's id.
        score: The sum of `signals`.
        rank: The item's rank in the user's list, or None if it is excluded as clicked.
        region: The item's region for this user, as text.
        signals: Each signal's contribution to `score`, and the reranker's, the largest first.
        clicks: A row for each item of the user's history, the largest contribution first: click
            (the item's id), a column for each signal that reads events, paths and through. In a run
            with other event types, the column events names those of each row. The embeddings'
            columns come from the linear map that serves new users; the others are exact.
        graph: Every path user – click – other user – item.
        title: The item's title. With an item table, `clicks` has a title column too.
        facts: The user's events on the item, such as "bought 7 times, last 9 days ago".
    """

    user: Any
    item: Any
    score: float
    rank: int | None
    region: str
    signals: dict[str, float]
    clicks: pd.DataFrame
    graph: nx.Graph
    title: str = ""
    facts: list[str] = field(default_factory=list)

    def describe(self, top: int = 10) -> str:
        """The explanation as text, with the first `top` rows of `clicks`."""
        rank = "already clicked" if self.rank is None else f"rank {self.rank:,}"
        item = f"{self.item} ({' '.join(self.title.split())})" if self.title else self.item
        width = max([18, *map(len, self.signals)])
        lines = [
            f"Item {item} for user {self.user}: score {self.score:.4f}, {rank}",
            *(f"History: {fact}" for fact in self.facts),
            "What each signal adds to the score:",
            *(f"  {name:<{width}}{value:9.4f}" for name, value in self.signals.items()),
            f"Region: {self.region}",
        ]
        if self.clicks.empty:
            return "\n".join([*lines, "The model learned no click of this user."])
        table = self.clicks.head(top).assign(
            through=lambda rows: [", ".join(map(str, users)) or "-" for users in rows["through"]]
        )
        subject = "each click"
        if "events" in table:
            subject, table = "each item of the history", table.rename(columns={"click": "item"})
        lines.append(f"What {subject} adds to the score, and its paths through other users:")
        return "\n".join([*lines, table.to_string(index=False, float_format="{:.4f}".format)])

    def to_record(self, top: int = 10) -> dict[str, Any]:
        """The explanation as JSON values, with the first `top` rows of `clicks` as "history".

        It names no other user, and has neither `region` nor `graph`.
        """
        history = []
        for row in self.clicks.head(top).drop(columns="through").to_dict("records"):
            signals = {name: row.pop(name) for name in self.signals if name in row}
            history.append({"item": row.pop("click"), **row, "signals": signals})
        names = ("user", "item", "title", "score", "rank", "facts", "signals")
        return {name: getattr(self, name) for name in names} | {"history": history}


def explain_score(
    model: ServingModel,
    schema: LogSchema,
    user_id: Any,
    item_id: Any,
    settings: RegionSettings | None = None,
) -> Explanation:
    """Explains `model`'s score of `item_id` for `user_id`.

    `schema` has the label of a click, and `settings` define the regions. Without `settings` the
    region and the graph stay empty, which saves most of the time.
    """
    users, items = model.users.get_indices([user_id]), model.get_listed_items([item_id])
    (user,), (item,), data = users, items, model.sampled_history
    query = model.queries[users]
    clicked_items = query.history.clicks.indices
    if not data.repeats:
        clicked_items = clicked_items[clicked_items != item]
    click_labels = parse_labels(schema.settings.click_events)
    click_label = click_labels.pop() if len(click_labels) == 1 else None
    event_names = _get_event_names(query.history, clicked_items, click_label or "click")
    history_items = np.array(list(event_names), int)

    pair = make_binary_matrix(np.zeros(1), items, (1, len(model.items)))
    excluded_items = query.known.excluded_items + sparse.csr_array(model.removed_item_mask[None])
    terms = model.pipeline.attribute_scores(query, pair, excluded_items)
    contributions = {name: float(values[0]) for name, values in terms.items()}
    click_contributions = {
        name: values[history_items]
        for name, values in _attribute_to_history(model, query.history, item, contributions).items()
    }
    other_users = _find_other_users(model, user, item, clicked_items)
    region, graph = "", nx.Graph()
    if settings is not None:
        region = _describe_region(model, user, item, settings)
        graph = _make_path_graph(model, user, item, clicked_items, other_users)
    other_users += [[] for _ in history_items[len(clicked_items) :]]
    titles = model.item_table.titles if model.item_table else None
    clicks = pd.DataFrame(
        {
            "click": model.items.get_ids(history_items),
            **({} if titles is None else {"title": titles[history_items]}),
            **({"events": list(map(", ".join, event_names.values()))} if data.event_names else {}),
            **click_contributions,
            "paths": [len(ids) for ids in other_users],
            "through": [ids[:_MAX_EXAMPLE_USERS] for ids in other_users],
        }
    )
    click_totals = sum(click_contributions.values(), np.zeros(len(history_items)))
    current_time = data.get_events(CLICK).current_time if model.has_unix_timestamps else None
    rank = model.pipeline.compute_ranks(query, pair, excluded_items).item()
    return Explanation(
        user=model.users.get_ids(users).item(),
        item=model.items.get_ids(items).item(),
        score=sum(contributions.values()),
        rank=None if rank == UNRANKED else rank,
        signals=dict(sorted(contributions.items(), key=lambda entry: -abs(entry[1]))),
        region=region,
        clicks=clicks.iloc[np.argsort(-click_totals, kind="stable")].reset_index(drop=True),
        graph=graph,
        title="" if titles is None else titles[item],
        facts=describe_events(query.known, item, click_label, current_time),
    )


def _get_event_names(
    history: Interactions, clicked_items: np.ndarray, click_name: str
) -> dict[int, list[str]]:
    """The event types on each item of a one-row `history`. The `clicked_items` come first."""
    names = {item: [click_name] for item in clicked_items.tolist()}
    for name, event_type in history.event_types.items():
        for item in history.get_matrix(event_type).indices.tolist():
            names.setdefault(item, []).append(name)
    return names


def _attribute_to_history(
    model: ServingModel, history: Interactions, item: int, contributions: dict[str, float]
) -> dict[str, np.ndarray]:
    """By signal, [items]: the part of the `contributions` to `item` from each item of `history`."""
    retriever = model.pipeline.retriever
    return {
        name: retriever.weights[name] * scorer.compute_click_contributions(history, item)
        for name, scorer in retriever.get_weighted(Vectors).items()
    } | {
        name: contributions[name] * scorer.compute_history_shares(history, item)
        for name, scorer in retriever.get_weighted(ItemToItem).items()
        if scorer.source == "clicks"
    }


def _find_other_users(
    model: ServingModel, user: int, item: int, clicked_items: np.ndarray
) -> list[list[str]]:
    """For each of `clicked_items`, the ids of those beside `user` who clicked it and `item`."""
    data = model.queries.history  # a scan of its items needs no matrix of the whole log
    clickers = np.setdiff1d(data.table.users[data.table.items == item], [user])
    clicks = data.select_users(clickers).clicks
    rows = clicks[:, [item]].nonzero()[0]
    clickers, links = clickers[rows], clicks[rows][:, clicked_items].T.tolil()
    return [sorted(model.users.ids[clickers[row]]) for row in links.rows]


def _make_path_graph(
    model: ServingModel,
    user: int,
    item: int,
    clicked_items: np.ndarray,
    other_users: list[list[str]],
) -> nx.Graph:
    """The paths from `user` to `item`, through `clicked_items` and the `other_users` of each."""
    user_ids, item_ids = model.users.ids, model.items.ids
    target = ("item", item_ids[item])
    graph = nx.Graph([(("user", user_ids[user]), ("item", i)) for i in item_ids[clicked_items]])
    graph.add_node(target)
    for click_id, other_ids in zip(item_ids[clicked_items], other_users, strict=True):
        for other_id in other_ids:
            nx.add_path(graph, [("item", click_id), ("user", other_id), target])
    return graph


def _describe_region(model: ServingModel, user: int, item: int, settings: RegionSettings) -> str:
    data = model.queries.history
    if model.sampled_users is not None:  # the graph that was trained on, with this user
        users = np.union1d(model.sampled_users, [user])
        data, user = data.select_users(users), int(users.searchsorted(user))
    pair = np.array([user]), np.array([[item]])
    if contains_pairs(data.clicks, *pair).item():
        return "hop 1, one of the user's clicks"
    regions = build_user_regions(data, settings.model_copy(update={"selection": "none"}), user)
    region = regions.locate(*pair)[0].item()
    suffix = "; shown and not clicked" if contains_pairs(data.shown, *pair).item() else ""
    if region == regions.n_regions:
        return f"distant, beyond the user's queue{suffix}"
    weight = regions.weights[0, region]
    return (
        f"{region + 1} of {regions.n_regions}, nearest first, with weight w = {weight:.2f}{suffix}"
    )
