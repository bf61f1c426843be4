"""This module holds out queries, and with them some of the documents that they match."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from metriclearn._typing import Array
from metriclearn.metrics import queries_of
from metriclearn.validation import hold_out, make_folds

N_FOLDS = 5
# Folds are added until this many queries are held out.
ENOUGH_HELD_OUT = 1000


class Fold(NamedTuple):
    """The matches to learn from, with a row for every query, and the queries that are held out.

    ``is_new`` marks the held-out matches whose document has none to learn from. ``is_typical``
    marks the held-out queries with a document that is not new merely by being hidden.
    """

    known: sparse.csr_array
    held: Array
    is_new: Array
    is_typical: Array


def keep_matches(matches: sparse.csr_array, is_kept: Array) -> sparse.csr_array:
    kept = sparse.csr_array(
        (matches.data * is_kept, matches.indices, matches.indptr), matches.shape, copy=True
    )
    kept.eliminate_zeros()
    return kept


def folds_of(
    matches: sparse.csr_array,
    units: Array,
    originals: Array,
    hides_documents: bool,
    generator: np.random.Generator,
) -> list[Fold]:
    """Split by the queries' units. Each fold hides a fifth of the documents on both its sides."""
    if len(units) > N_FOLDS * ENOUGH_HELD_OUT:
        splits = [hold_out(units, ENOUGH_HELD_OUT / len(units), generator)]
    else:
        n_needed = math.ceil(N_FOLDS * ENOUGH_HELD_OUT / len(units))
        splits = make_folds(units, N_FOLDS, generator)[:n_needed]
    queries = queries_of(matches)
    documents = np.unique(originals[matches.indices], return_inverse=True)[1]
    turns, folds = generator.permutation(documents.max() + 1)[documents] % N_FOLDS, []
    for turn, (_, held) in enumerate(splits):
        is_held = np.isin(queries, held)
        is_shared = np.isin(documents, np.intersect1d(documents[is_held], documents[~is_held]))
        is_hidden = is_shared & (turns == turn) & hides_documents
        if is_hidden[is_held].all() or is_hidden[~is_held].all():
            is_hidden[:] = False
        is_known = ~is_held & ~is_hidden
        is_new = ~np.isin(documents[is_held], documents[is_known])
        is_typical = np.isin(held, queries[~is_hidden])
        folds.append(Fold(keep_matches(matches, is_known), held, is_new, is_typical))
    return folds
