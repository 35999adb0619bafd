"""The result of a request: batches of ranked lists, as table columns or as JSON records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from ns4ar_tf.data.vocabulary import Vocabulary, format_ids
from ns4ar_tf.utils.progress import logger, make_progress_bar

if TYPE_CHECKING:
    import pandas as pd

type Columns = dict[str, np.ndarray]
type Unmatched = dict[str, list[str]]  # by option: the ids and conditions that matched nothing


@dataclass(frozen=True, eq=False)
class RecommendationBatch:
    """The lists of B queries.

    Args:
        query_ids: [B] the user or item id of each query.
        item_indices: [B, k] best first, padded with -1.
        scores: [B, k].
        sources: [B] what each list was computed from, if the queries are users.
    """

    query_ids: np.ndarray
    item_indices: np.ndarray
    scores: np.ndarray
    sources: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class RecommendationStream:
    """The lists of one request. They are ranked on demand, and can be iterated once.

    Args:
        batches: At least one batch.
        query_ids: The users or the items that the lists are for.
        items: What the lists hold: the model's items, or for `recommend_users` its users.
        titles: The title of each of `items`, if the request asks for titles.
        unmatched: What the request names and the model lacks.
        integer_id_roles: Those of the run's `LogSchema`.
        has_source_column: Whether the table has the column "source".
    """

    batches: Iterator[RecommendationBatch]
    query_ids: Vocabulary
    items: Vocabulary
    titles: np.ndarray | None
    unmatched: Unmatched
    integer_id_roles: tuple[str, ...]
    has_source_column: bool = False

    @property
    def query_column(self) -> str:
        """The name of the column of query ids."""
        return "query" if self.query_ids.kind == self.items.kind else self.query_ids.kind

    def iter_columns(self) -> Iterator[Columns]:
        """A table for each batch, with a row for each listed item. Logs what is `unmatched`."""
        for option, values in self.unmatched.items():
            logger.warning("Nothing in the run matches %s in %s.", format_ids(values), option)
        for batch in self.batches:
            queries, positions = np.nonzero(batch.item_indices >= 0)
            columns = {self.query_column: batch.query_ids[queries], "rank": positions + 1}
            columns |= self._get_item_columns(batch)
            if self.has_source_column and batch.sources is not None:
                columns["source"] = batch.sources[queries]
            yield columns

    def iter_frames(self) -> Iterator[pd.DataFrame]:
        """`iter_columns` as DataFrames."""
        import pandas as pd

        return map(pd.DataFrame, self.iter_columns())

    def to_frame(self) -> pd.DataFrame:
        """All batches as one table."""
        import pandas as pd

        return pd.concat(self.iter_frames(), ignore_index=True)

    def iter_records(self) -> Iterator[dict[str, Any]]:
        """A JSON object for each list, including the empty ones."""
        for batch in self.batches:
            columns = self._get_item_columns(batch)
            rows = zip(*(column.tolist() for column in columns.values()), strict=True)
            entries = (dict(zip(columns, row, strict=True)) for row in rows)
            item_counts = np.count_nonzero(batch.item_indices >= 0, axis=1).tolist()
            for index, query_id in enumerate(batch.query_ids.tolist()):
                record = {self.query_column: query_id}
                if batch.sources is not None:
                    record["source"] = batch.sources[index]
                yield record | {f"{self.items.kind}s": list(islice(entries, item_counts[index]))}

    def _get_item_columns(self, batch: RecommendationBatch) -> Columns:
        is_listed = batch.item_indices >= 0
        item_indices = batch.item_indices[is_listed]
        columns = {self.items.kind: self.items.get_ids(item_indices)}
        columns["score"] = batch.scores[is_listed]
        return columns if self.titles is None else columns | {"title": self.titles[item_indices]}


def map_batches[Result](
    function: Callable[..., Result],
    get_arguments: Callable[[np.ndarray], tuple],
    row_batches: list[np.ndarray],
    ray_address: str | None,
) -> Iterator[tuple[np.ndarray, Result]]:
    """Each of `row_batches` with `function(*get_arguments(rows))`, in order and on demand.

    Only `function` runs on the cluster at `ray_address`, if that is given. The batches are the
    same either way, and so is the rounding of the scores.
    """
    arguments = map(get_arguments, row_batches)
    if ray_address:
        from ns4ar_tf.serving.ray_cluster import map_on_cluster

        results = map_on_cluster(function, arguments, ray_address)
    else:
        results = starmap(function, arguments)
    if len(row_batches) > 1:
        results = iter(make_progress_bar(results, "Recommending", total=len(row_batches)))
    return zip(row_batches, results, strict=True)
