"""This module applies an adapter's maps to queries and to documents."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from metriclearn._typing import Array
from metriclearn.distances import document_blocks


def lengths(rows: Array) -> Array:
    """Return each row's length, with 1 for a row of zeros so that it can be divided by."""
    found = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return np.where(found > 0, found, 1).astype(np.float32)


def unit_rows(rows: Array) -> Array:
    rows = rows.astype(np.float32, copy=False)
    return rows / lengths(rows)[:, None]


def project(rows: Array, components: Array | None) -> Array:
    """Map rows to unit vectors, block by block. With no components they stay as they are."""
    if components is None:
        return rows
    mapped = np.empty((len(rows), len(components)), np.float32)
    for block in document_blocks(rows):
        mapped[block] = unit_rows(rows[block].astype(np.float32, copy=False) @ components.T)
    return mapped


class Shifts(NamedTuple):
    """The sorted ``rows`` of the documents that move, and the vector that is added to each."""

    rows: Array
    vectors: Array

    @classmethod
    def none(cls) -> "Shifts":
        return cls(np.empty(0, np.intp), np.empty((0, 0), np.float32))

    @classmethod
    def toward_queries(
        cls, queries: Array, matches: sparse.csr_array, originals: Array, step: float
    ) -> "Shifts":
        """Point each matched document toward the mean of its mapped queries.

        Documents with the same number in ``originals`` are copies, and move together.
        """
        if step == 0:
            return cls.none()
        matched, places = np.unique(originals[matches.indices], return_inverse=True)
        merged = sparse.csr_array((matches.data, places, matches.indptr), copy=True)
        places = np.searchsorted(matched, originals)
        rows = np.flatnonzero(matched.take(places, mode="clip") == originals)
        return cls(rows, step * unit_rows(merged.T @ queries)[places[rows]])

    def apply(self, mapped: Array, rows: Array) -> None:
        """Move, in place, the mapped documents that stand at these rows of the corpus."""
        if (moved := np.flatnonzero(np.isin(rows, self.rows))).size:
            vectors = self.vectors[np.searchsorted(self.rows, rows[moved])]
            mapped[moved] = unit_rows(mapped[moved] + vectors)


class Maps(NamedTuple):
    """The components of each side. None leaves that side's embeddings untouched."""

    query: Array | None = None
    document: Array | None = None
