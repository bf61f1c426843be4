"""This module scores a corpus under an adapter's maps, with no mapped copy of it."""

from functools import cached_property

import numpy as np

from metriclearn._typing import Array
from metriclearn.distances import FlatIndex, document_blocks, inner_products
from metriclearn.retrieval._maps import Shifts, lengths, project, unit_rows

# Unit embeddings this close are of one document, which was encoded again or stored in float16.
SAME_DOCUMENT = 2e-3


class Corpus:
    """A corpus gives the inner products of mapped queries with its mapped and moved documents.

    The documents' map is applied to the queries instead, which leaves one factor per document.
    """

    def __init__(self, documents: Array, components: Array | None, shifts: Shifts) -> None:
        self._documents, self._components, self._shifts = documents, components, shifts
        self._witnesses = slice(None, None, len(documents) // 64 + 1)
        self._witnessed = documents[self._witnesses].copy()

    @cached_property
    def _lengths(self) -> Array:
        """The length of each document after its map, and before it is normalised."""

        def of(rows: Array) -> Array:
            rows = rows.astype(np.float32, copy=False)
            return lengths(rows if self._components is None else rows @ self._components.T)

        return np.concatenate([of(self._documents[b]) for b in document_blocks(self._documents)])

    @cached_property
    def _moved_lengths(self) -> Array:
        rows, vectors = self._shifts
        return lengths(project(self._documents[rows], self._components) + vectors)

    @cached_property
    def _moved_index(self) -> tuple[FlatIndex, Array]:
        """An index of the moved documents, and its order of columns, of which few rule most out."""
        rows = unit_rows(self._documents[self._shifts.rows])
        order = np.argsort(-rows.var(axis=0))
        return FlatIndex(rows[:, order], n_leading=31), order

    def moved_rows_of(self, documents: Array) -> Array:
        """Recognise the moved documents by their raw embeddings. Return their rows, or else -1."""
        rows = np.full(len(documents), -1)
        for block in document_blocks(documents) if len(self._shifts.rows) else ():
            index, order = self._moved_index
            asked = unit_rows(documents[block])[:, order]
            radii = np.full(len(asked), SAME_DOCUMENT**2)
            found = index.search(asked, radii, 1, np.zeros((len(asked), 2)))
            is_moved = found.counts > 0
            rows[block][is_moved] = self._shifts.rows[found.indices[is_moved, 0]]
        return rows

    def check_unchanged(self) -> None:
        """A memmap is not copied, so some of its rows stand witness to what the file held."""
        if not np.array_equal(self._documents[self._witnesses], self._witnessed):
            raise ValueError(
                "The file of the documents has changed since the fit. Restore it, or fit again."
            )

    def scores(self, queries: Array) -> Array:
        queries = queries.astype(np.float32, copy=False)
        if self._components is None:
            return inner_products(queries, self._documents)
        scores = inner_products(queries @ self._components, self._documents)
        scores /= self._lengths
        rows, vectors = self._shifts
        if len(rows):
            scores[:, rows] = (scores[:, rows] + queries @ vectors.T) / self._moved_lengths
        return scores

    def cosines(self, queries: Array) -> Array:
        """Return the scores on the scale of a cosine, where they can mix with another score."""
        typical = self._lengths.mean() if self._components is None else 1
        return self.scores(queries / (typical * lengths(queries)[:, None]))
