"""Scores of the rankings that queries give a corpus, judged by their known matches."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from metriclearn._typing import Array
from metriclearn._validation import check_complete, check_count, read_rows
from metriclearn.distances import document_blocks, inner_products, query_blocks

# The products of entries within this factor of 1 neither overflow nor vanish in float32.
WIDEST_SCALE = 1e15


def read_embeddings(name: str, embeddings: Any) -> Array:
    """Check a table of embeddings block by block, so that a memmap is never copied."""
    if sparse.issparse(embeddings):
        raise ValueError(f"{name} must be dense. Reduce a sparse matrix with TruncatedSVD.")
    rows = np.asarray(check_complete(embeddings, name))
    if rows.dtype == object:  # a column of vectors, or a frame of nullable numbers
        with suppress(TypeError, ValueError):
            rows = np.array(rows.tolist(), np.float64)
    if rows.ndim != 2 or rows.shape[1] == 0 or rows.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must be numbers of shape (n_rows, n_features), with a row for each "
            f"embedding, but they have the shape {rows.shape} and the type {rows.dtype}."
        )
    largest = 0.0
    for block in document_blocks(rows):
        extremes = np.array([rows[block].min(), rows[block].max()], np.float64)
        if not np.isfinite(extremes).all():
            row = block.start + np.isfinite(rows[block]).all(axis=1).argmin()
            raise ValueError(f"Row {row} of {name} contains NaN or infinity.")
        largest = max(largest, *abs(extremes))
    if largest and not 1 / WIDEST_SCALE <= largest <= WIDEST_SCALE:
        raise ValueError(
            f"The largest entry of {name} is {largest:.3g}, and inner products need it between "
            f"{1 / WIDEST_SCALE:g} and {WIDEST_SCALE:g}. Rescale the embeddings."
        )
    return rows


def read_matches(
    pairs: ArrayLike, relevance: ArrayLike | None, n_queries: int, n_documents: int | None
) -> sparse.csr_array:
    """Return the positive grades, with a row for each query and a column for each document."""
    pairs = np.asarray(check_complete(pairs, "pairs"))
    if pairs.ndim != 2 or pairs.shape[1] != 2 or len(pairs) == 0:
        raise ValueError(
            "pairs must have the shape (n_pairs, 2), with a query's row and a document's row in "
            f"each, and at least one pair, but its shape is {pairs.shape}."
        )
    queries = read_rows("The queries in pairs", pairs[:, 0], n_queries)
    limit = np.inf if n_documents is None else n_documents
    documents = read_rows("The documents in pairs", pairs[:, 1], limit)
    grades = np.ones(len(pairs))
    if relevance is not None:
        grades = np.asarray(check_complete(relevance, "relevance"), dtype=np.float64)
    if grades.shape != (len(pairs),):
        raise ValueError(
            f"relevance must hold a grade for each of {len(pairs)} pairs, "
            f"but its shape is {grades.shape}."
        )
    if not (np.isfinite(grades).all() and grades.min() >= 0 and grades.any()):
        raise ValueError("relevance must be finite and not negative, and positive for some pair.")
    # A pair that is listed twice keeps its highest grade.
    falling = np.argsort(-grades)[: np.count_nonzero(grades)]
    kept = falling[np.unique(np.c_[queries, documents][falling], axis=0, return_index=True)[1]]
    shape = n_queries, n_documents or documents.max() + 1
    return sparse.csr_array((grades[kept], (queries[kept], documents[kept])), shape=shape)


def queries_of(matches: sparse.csr_array) -> Array:
    """Return the query of each stored match."""
    return np.repeat(np.arange(matches.shape[0]), np.diff(matches.indptr))


def _ranks_in_block(scores: Array, matches: sparse.csr_array) -> Iterator[Any]:
    for query, document in zip(queries_of(matches), matches.indices, strict=True):
        row, own = scores[query], scores[query, document]
        yield 1 + np.count_nonzero(row[:document] >= own) + np.count_nonzero(row[document:] > own)


def ranks_of_matches(score: Callable[[slice], Array], matches: sparse.csr_array) -> Array:
    """Return each match's rank from 1, given a function that scores a block of queries."""
    blocks = query_blocks(*matches.shape)
    return np.array([rank for b in blocks for rank in _ranks_in_block(score(b), matches[b])], float)


def _places(matches: sparse.csr_array, keys: Array) -> Array:
    """Number each query's matches from 1, in rising order of the keys."""
    queries, places = queries_of(matches), np.empty(matches.nnz)
    places[np.lexsort((keys, queries))] = 1 + np.arange(matches.nnz) - matches.indptr[queries]
    return places


def scores_by_query(ranks: Array, matches: sparse.csr_array, k: int) -> dict[str, Array]:
    """Score each query that has a match. A match that was not retrieved has an infinite rank."""
    counts = np.diff(matches.indptr)
    starts, counts = matches.indptr[:-1][counts > 0], counts[counts > 0]

    def gain(ranks: Array) -> Array:
        return np.add.reduceat(matches.data * (ranks <= k) / np.log2(1 + ranks), starts)

    return {
        f"ndcg@{k}": gain(ranks) / gain(_places(matches, -matches.data)),
        f"recall@{k}": np.add.reduceat(ranks <= k, starts) / counts,
        "mrr": 1 / np.minimum.reduceat(ranks, starts),
        "map": np.add.reduceat(_places(matches, ranks) / ranks, starts) / counts,
    }


def _summary(ranks: Array, matches: sparse.csr_array, k: int, average: bool) -> dict[str, Any]:
    scores = scores_by_query(ranks, matches, k)
    return {name: float(values.mean()) if average else values for name, values in scores.items()}


def corpus_scores(
    queries: ArrayLike,
    documents: ArrayLike,
    pairs: ArrayLike,
    relevance: ArrayLike | None = None,
    *,
    k: int = 10,
    average: bool = True,
) -> dict[str, Any]:
    """Compute nDCG@k, recall@k, MRR and MAP for queries that rank a corpus by inner product.

    The definitions are those of trec_eval. The gain of a match is its grade, and MRR and MAP look
    at the whole ranking. Queries with no match are left out, and ties go to the lower row.
    Queries are scored in blocks, and the documents are never copied.

    Parameters
    ----------
    queries : array-like of shape (n_queries, n_features)
        The queries' embeddings.
    documents : array-like of shape (n_documents, n_features)
        The documents' embeddings, which may be a memmap. Give them unit length to rank by cosine.
    pairs : array-like of shape (n_pairs, 2)
        The known matches, each a query's row and a document's row.
    relevance : array-like of shape (n_pairs,), optional
        The grade of each pair, 1 by default. A pair of grade 0 is no match.
    k : int, default=10
        The depth of nDCG and recall.
    average : bool, default=True
        Whether to average over the queries. False gives an array for each score, with an entry
        for each query that has a match, from which to estimate the sampling error.

    Returns
    -------
    dict
        The scores from 0 to 1, under "ndcg@10", "recall@10", "mrr" and "map" if k is 10.

    See Also
    --------
    ranking_scores : The same scores for the results of any search.

    Examples
    --------
    >>> from metriclearn.metrics import corpus_scores
    >>> corpus_scores([[1, 0], [0, 1]], [[3, 1], [2, 0], [0, 2]], [[0, 1], [1, 2]], k=1)
    {'ndcg@1': 0.5, 'recall@1': 0.5, 'mrr': 0.75, 'map': 0.75}
    """
    check_count("k", k)
    asked, corpus = read_embeddings("queries", queries), read_embeddings("documents", documents)
    if asked.shape[1] != corpus.shape[1]:
        raise ValueError(
            f"The queries have {asked.shape[1]} features, and the documents {corpus.shape[1]}."
        )
    matches = read_matches(pairs, relevance, len(asked), len(corpus))
    judged = np.flatnonzero(np.diff(matches.indptr))
    asked, matches = asked[judged].astype(np.result_type(asked, corpus, "f")), matches[judged]
    ranks = ranks_of_matches(lambda block: inner_products(asked[block], corpus), matches)
    return _summary(ranks, matches, k, average)


def ranking_scores(
    ranking: ArrayLike,
    pairs: ArrayLike,
    relevance: ArrayLike | None = None,
    *,
    k: int = 10,
    average: bool = True,
) -> dict[str, Any]:
    """Compute nDCG@k, recall@k, MRR and MAP for the results of a search.

    The definitions are those of :func:`corpus_scores`. A match that is not among the results
    counts as never found, so MRR and MAP are cut off at the depth of the search.

    Parameters
    ----------
    ranking : array-like of shape (n_queries, depth)
        The rows of the documents that each query found, best first. An empty place holds -1, as
        it does in faiss.
    pairs : array-like of shape (n_pairs, 2)
        The known matches, each a query's row and a document's row.
    relevance : array-like of shape (n_pairs,), optional
        The grade of each pair, 1 by default. A pair of grade 0 is no match.
    k : int, default=10
        The depth of nDCG and recall, which is at most that of the search.
    average : bool, default=True
        Whether to average over the queries. False gives an array for each score, with an entry
        for each query that has a match.

    Returns
    -------
    dict
        The scores from 0 to 1, under "ndcg@10", "recall@10", "mrr" and "map" if k is 10.

    Examples
    --------
    >>> from metriclearn.metrics import ranking_scores
    >>> ranking_scores([[0, 1], [2, 0]], [[0, 1], [1, 2]], k=1)
    {'ndcg@1': 0.5, 'recall@1': 0.5, 'mrr': 0.75, 'map': 0.75}
    """
    check_count("k", k)
    found = read_rows("The entries of ranking", ranking, np.inf, lowest=-1)
    if found.ndim != 2 or found.shape[1] < k:
        raise ValueError(
            f"ranking must have the shape (n_queries, depth), with a depth of at least k={k}, "
            f"but its shape is {found.shape}. Search deeper, or lower k."
        )
    matches = read_matches(pairs, relevance, len(found), None)
    ranks = np.full(matches.nnz, np.inf)
    for match, query in enumerate(queries_of(matches)):
        if (places := np.flatnonzero(found[query] == matches.indices[match])).size:
            ranks[match] = 1 + places[0]
    return _summary(ranks, matches, k, average)
