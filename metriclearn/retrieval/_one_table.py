"""Search within one table, where a row must not find itself."""

import numpy as np
from scipy import sparse

from metriclearn._typing import Array
from metriclearn.metrics import queries_of
from metriclearn.retrieval._folds import keep_matches


def is_one_table(queries: Array | list[str], documents: Array | list[str]) -> bool:
    return len(queries) == len(documents) and all(map(np.array_equal, queries, documents))


def without_copies(matches: sparse.csr_array, asked: Array, keys: Array) -> sparse.csr_array:
    """Drop the matches of a row with its copies, which any embedding finds."""
    return keep_matches(matches, asked[queries_of(matches)] != keys[matches.indices])


def own_rows(asked: Array, keys: Array) -> Array:
    """Return the row of the table that each query is, or -1. Copies count as their first."""
    if np.array_equal(asked, keys):
        return np.arange(len(keys))
    distinct, firsts = np.unique(keys, return_index=True)
    places = np.searchsorted(distinct, asked).clip(max=len(distinct) - 1)
    return np.where(distinct[places] == asked, firsts[places], -1)


def leave_out(scores: Array, own: Array) -> Array:
    """Give each query's own row the lowest score, in place."""
    scores[np.flatnonzero(own >= 0), own[own >= 0]] = -np.inf
    return scores
