"""Converts an attribute table's cells to one TF-IDF vector for each row."""

import re
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ns4ar_tf.data.attributes.column import Column
from ns4ar_tf.data.readers.names import normalize_name

MAX_FEATURES = 20_000  # the most frequent are kept
BIN_COUNT = 10


def compute_tfidf_features(
    columns: list[Column], row_count: int, new_columns: Sequence[Column] = ()
) -> sparse.csr_array:
    """Rows × features. A term that only one row has is left out.

    Args:
        columns: They define the terms and their weights.
        row_count: The length of each of `columns`.
        new_columns: Further rows of each of `columns`, which follow in the result.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    def make_documents(source: Sequence[Column], count: int) -> list[list[str]]:
        documents: list[list[str]] = [[] for _ in range(count)]
        for index, (column, reference) in enumerate(zip(source, columns, strict=True)):
            for document, terms in zip(documents, _extract_terms(column, reference), strict=True):
                document += [f"{index} {term}" for term in terms]
        return documents

    new_count = len(new_columns[0].cells) if new_columns else 0
    vectorizer = TfidfVectorizer(
        analyzer=list, min_df=2, max_features=MAX_FEATURES, sublinear_tf=True, dtype=np.float32
    )
    try:
        matrices = [vectorizer.fit_transform(make_documents(columns, row_count))]
    except ValueError:  # no two rows share a term
        return sparse.csr_array((row_count + new_count, 0), dtype=np.float32)
    if new_count:
        matrices.append(vectorizer.transform(make_documents(new_columns, new_count)))
    return sparse.csr_array(sparse.vstack(matrices)).sorted_indices()


def _extract_terms(column: Column, reference: Column) -> list[list[str]]:
    """The terms of each cell of `column`, by the type and the bins of `reference`."""
    if is_continuous(reference, int(np.count_nonzero(reference.cells != ""))):
        numbers = reference.numbers[np.isfinite(reference.numbers)]
        edges = np.quantile(numbers, np.arange(1, BIN_COUNT) / BIN_COUNT)
        bins, is_number = np.searchsorted(edges, column.numbers), np.isfinite(column.numbers)
        return [
            [str(index)] if has_bin else [] for index, has_bin in zip(bins, is_number, strict=True)
        ]
    if _is_free_text(reference):
        from sklearn.feature_extraction.text import CountVectorizer

        return list(map(CountVectorizer(strip_accents="unicode").build_analyzer(), column.cells))
    return column.tags


def is_continuous(column: Column, filled_count: int) -> bool:
    """Whether `column` holds magnitudes, unlike a `brand_id`. It has `filled_count` cells."""
    if re.search(r"(id|ids|code)$", normalize_name(column.name)):
        return False
    numbers = column.numbers[np.isfinite(column.numbers)]
    return len(numbers) >= 0.9 * filled_count and len(np.unique(numbers)) > BIN_COUNT


def _is_free_text(column: Column) -> bool:
    """Categories and tags recur; titles and descriptions are phrases that mostly do not."""
    tags = [tag for row_tags in column.tags for tag in row_tags]
    phrase_count = sum(" " in tag for tag in tags)
    return 2 * len(set(tags)) > len(tags) and 2 * phrase_count > len(tags)
