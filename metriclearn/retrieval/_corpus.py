"""This module scores and searches a corpus under an adapter's maps, with no mapped copy of it."""

from functools import cached_property

import numpy as np

from metriclearn._typing import Array
from metriclearn.metrics import document_blocks, inner_products
from metriclearn.retrieval._maps import Shifts, lengths, project


class Corpus:
    """A corpus gives the inner products of mapped queries with its mapped and moved documents.

    The documents' map is applied to the queries instead, which leaves one factor per document.
    """

    def __init__(self, documents: Array, components: Array | None, shifts: Shifts) -> None:
        self._documents, self._components, self._shifts = documents, components, shifts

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


def highest(scores: Array, k: int) -> tuple[Array, Array]:
    """Return the columns and the values of each row's k highest scores. Ties go to the left."""
    columns = np.empty((len(scores), k), np.intp)
    for found, row in zip(columns, scores, strict=True):
        candidates = np.flatnonzero(row >= np.partition(row, -k)[-k])
        found[:] = candidates[np.argsort(-row[candidates], kind="stable")[:k]]
    return columns, np.take_along_axis(scores, columns, axis=1)
