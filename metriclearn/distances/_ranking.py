"""This module searches exactly by a score, such as an inner product, in bounded memory."""

from collections.abc import Callable

import numpy as np

from metriclearn._linalg import BLOCK_ENTRIES
from metriclearn._threads import row_blocks
from metriclearn._typing import Array

# A block of queries is scored against the whole corpus at once, in at most 512 MB of float32.
MOST_SCORES = 2**27
MOST_QUERIES = 128


def document_blocks(documents: Array) -> list[slice]:
    """Cut rows into blocks that are cheap to copy or convert."""
    return row_blocks(len(documents), BLOCK_ENTRIES // documents.shape[1])


def query_blocks(n_queries: int, n_documents: int) -> list[slice]:
    """Cut queries into blocks whose scores against every document fit in memory."""
    return row_blocks(n_queries, min(MOST_QUERIES, MOST_SCORES // n_documents))


def inner_products(queries: Array, documents: Array) -> Array:
    """Return queries @ documents.T in the queries' type, converting the documents by blocks."""
    scores = np.empty((len(queries), len(documents)), queries.dtype)
    for block in document_blocks(documents):
        scores[:, block] = queries @ documents[block].astype(queries.dtype, copy=False).T
    return scores


def highest_scores(
    score: Callable[[slice], Array], n_queries: int, n_documents: int, k: int
) -> tuple[Array, Array]:
    """Return each query's k best documents and their scores. Ties go to the lower row.

    ``score`` gives the table of a block of queries against every document.
    """
    rows, best = np.empty((n_queries, k), np.intp), np.empty((n_queries, k), np.float32)
    for block in query_blocks(n_queries, n_documents):
        for query, scores in enumerate(score(block), block.start):
            candidates = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
            rows[query] = candidates[np.argsort(-scores[candidates], kind="stable")[:k]]
            best[query] = scores[rows[query]]
    return rows, best
