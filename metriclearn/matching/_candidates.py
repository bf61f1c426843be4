"""This module gathers the pairs of rows that are worth comparing."""

from collections.abc import Sequence

import numpy as np

from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.distances import own_rows, search_neighbors
from metriclearn.matching._columns import FEWEST_MATCHES
from metriclearn.matching._index import Index
from metriclearn.matching._sides import Side
from metriclearn.matching._work import Work, blocks_of

FEWEST_CANDIDATES, MOST_CANDIDATES = 10, 160
# More candidates are only taken while the pairs stay below this number.
MOST_PAIRS = 2 * 10**7
# Exact search among embeddings compares all pairs, so larger tables are searched by text alone.
MOST_EMBEDDED_PAIRS = 2.5e9
N_QUANTILES = 1001
# More candidates are needed if this share of the rows has a last one with this cosine.
CROWDED_SHARE, VERY_ALIKE = 0.2, 0.7


def as_keys(pairs: Array) -> Array:
    return pairs[:, 0].astype(np.int64) << 32 | pairs[:, 1]


def distinct(pairs: Array) -> Array:
    """Return each pair once, in order."""
    keys = np.sort(as_keys(pairs))
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return np.column_stack([keys >> 32, keys & (2**32 - 1)])


def positions_in(pairs: Array, sought: Array) -> Array:
    """Return the position of each sought pair among the ordered ``pairs``, or -1."""
    keys, sought = np.r_[as_keys(pairs), np.iinfo(np.int64).max], as_keys(sought)
    places = np.searchsorted(keys, sought)
    return np.where(keys[places] == sought, places, -1)


class Ranks:
    """The share of two columns' values that lie below any value."""

    def __init__(self, *columns: Array) -> None:
        values = np.concatenate(columns)
        values = values[~np.isnan(values)]
        quantiles = np.quantile(values if len(values) else 0.0, np.linspace(0, 1, N_QUANTILES))
        self._values, first, counts = np.unique(quantiles, return_index=True, return_counts=True)
        self._shares = (first + counts / 2) / N_QUANTILES

    def of(self, values: Array) -> Array:
        return np.where(np.isnan(values), np.nan, np.interp(values, self._values, self._shares))


def quantities(left: Side, right: Side, column_pairs: Sequence[tuple[int, int]]) -> dict:
    """Return the ranks of each pair of columns that both hold numbers, or both dates."""
    return {
        (i, j): Ranks(first, second)
        for i, j in column_pairs
        if (first := left.records.values[i]) is not None
        and (second := right.records.values[j]) is not None
        and left.records.kind(i) == right.records.kind(j)
    }


def points(side: Side, place: int, ranks: dict, rows: Array | slice = slice(None)) -> Array:
    """Return the rows' ranks in the paired quantities, with NaN for a gap."""
    values = side.records.values
    return np.column_stack([each.of(values[pair[place]][rows]) for pair, each in ranks.items()])  # type: ignore[index]


def _pairs_of(found: Array) -> Array:
    rows, places = np.nonzero(found >= 0)
    return np.column_stack([rows, found[rows, places]])


def _nearest(queries: Array, references: Array, k: int, workers: Workers) -> Array:
    is_own = queries is references
    if not (k := min(k, len(references) - is_own)):
        return np.empty((0, 2), np.intp)
    skipped = own_rows(len(queries)) if is_own else np.zeros((len(queries), 2), np.intp)
    references, queries = (np.nan_to_num(each, nan=0.5) for each in (references, queries))
    return _pairs_of(search_neighbors(references, queries, k, skipped, workers)[1])


def search_densely(
    queries: Side, other: Side, place: int, ranks: dict, k: int, workers: Workers
) -> Array:
    """Pair each query with its nearest rows by embedding, and by the quantities in ``ranks``."""
    spaces = []
    is_small = len(queries.records) * len(other.records) <= MOST_EMBEDDED_PAIRS
    if queries.embeddings is not None and other.embeddings is not None and is_small:
        spaces.append((queries.embeddings, other.embeddings))
    if ranks:
        asking = points(queries, place, ranks)
        others = points(other, 1 - place, ranks)
        spaces.append((asking, asking if queries is other else others))
    return np.vstack([np.empty((0, 2), np.intp), *(_nearest(*each, k, workers) for each in spaces)])


class Search:
    """The search in both directions between two tables, or within one."""

    def __init__(self, sides: Sequence[Side], work: Work) -> None:
        self._sides, self._work = sides, work

    def _counts(self, k: int) -> list[int]:
        """The rows of a far larger table take fewer candidates, since most have no partner."""
        sizes = [len(side.records) for side in self._sides]
        return [min(k, max(2, round(k * min(sizes) / size))) for size in sizes]

    def _gather(self, parts: list[Array]) -> Array:
        pairs = np.vstack([parts[0], *(part[:, ::-1] for part in parts[1:])])
        return distinct(np.sort(pairs, axis=1) if len(self._sides) == 1 else pairs)

    def _by_text(self, k: int) -> tuple[Array, Array]:
        """Return the pairs, and the cosine of the last candidate of the smaller table's rows."""
        parts, counts, lasts = [], self._counts(k), []
        for side, other, count in zip(self._sides, self._sides[::-1], counts, strict=True):
            found, cosines = Index(other.vectors, self._work).search(
                side.vectors, count, self._work
            )
            parts.append(_pairs_of(found))
            lasts.append(cosines[:, -1].copy())
        return self._gather(parts), lasts[np.argmax(counts)]

    def _densely(self, k: int, ranks: dict) -> Array:
        directions = zip(self._sides, self._sides[::-1], self._counts(k), strict=True)
        return self._gather(
            [
                search_densely(side, other, place, ranks, count, self._work.workers)
                for place, (side, other, count) in enumerate(directions)
            ]
        )

    def _is_numeric(self, known: Array, ranks: dict, found_by_text: float) -> bool:
        """Say whether close quantities guide better than text, as when readings differ by noise."""
        left, right = self._sides[0], self._sides[-1]
        if not ranks or (found_by_text > 0.9 and len(known) >= FEWEST_MATCHES):
            return False
        rows = np.arange(0, len(left.records), 1 + len(left.records) // 2000)
        texts = left.records.cells(rows)[:, [values is None for values in left.records.values]]
        if len(set(map(tuple, texts))) <= max(1, len(rows) / 20):
            return True
        if not len(known):
            return False
        asking, others = points(left, 0, ranks, known[:, 0]), points(right, 1, ranks)
        near = _nearest(asking, others, FEWEST_CANDIDATES + (left is right), self._work.workers)
        return bool(np.sum(known[near[:, 0], 1] == near[:, 1]) > found_by_text * len(known))

    def run(self, known: Array, ranks: dict, wanted: int | str) -> tuple[Array, int, bool]:
        """Return the candidates, their number for each row, and whether quantities found some.

        Unless that number is ``wanted``, it grows while known matches are missed, or while the
        last candidates of many rows are as alike as matches are.
        """
        k = FEWEST_CANDIDATES if isinstance(wanted, str) else wanted
        pairs, lasts = self._by_text(k)
        found, before = recall(pairs, known), -1.0
        is_numeric = self._is_numeric(known, ranks, found)
        cosines = similarities(self._sides[0], self._sides[-1], {}, known)
        alike = min(VERY_ALIKE, np.median(cosines)) if len(known) >= 10 else VERY_ALIKE
        most = min(MOST_CANDIDATES, MOST_PAIRS / sum(len(side.records) for side in self._sides))
        while isinstance(wanted, str) and not is_numeric and 4 * k <= most:
            # A match that shares no text is not found by looking further.
            is_short = before + 0.05 < found < 0.95 and len(known) >= FEWEST_MATCHES
            if not is_short and np.mean(lasts > alike) < CROWDED_SHARE:
                break
            k, before = 4 * k, found
            pairs, lasts = self._by_text(k)
            found = recall(pairs, known)
        dense = self._densely(k, ranks if is_numeric else {})
        return distinct(np.vstack([pairs, dense])) if len(dense) else pairs, k, is_numeric


def search_new_rows(new: Side, other: Side, index: Index, ranks: dict, k: int, work: Work) -> Array:
    """Return the candidates of rows that the fit has not seen."""
    by_text = _pairs_of(index.search(new.vectors, k, work)[0])
    return distinct(np.vstack([by_text, search_densely(new, other, 0, ranks, k, work.workers)]))


def recall(pairs: Array, known: Array) -> float:
    return float(np.mean(positions_in(pairs, known) >= 0)) if len(known) else np.nan


def similarities(left: Side, right: Side, ranks: dict, pairs: Array) -> Array:
    """Return how alike the rows are before any learning, from 0 to 1."""
    parts = [np.empty(0, np.float32)]
    for rows, other_rows in (block.T for block in blocks_of(pairs, 2**13)):
        cosines = left.vectors.cosines(rows, right.vectors, other_rows)
        if left.embeddings is not None and right.embeddings is not None:
            products = np.einsum("ij,ij->i", left.embeddings[rows], right.embeddings[other_rows])
            cosines = (2 * cosines + products.clip(0)) / 3
        if ranks:
            gaps = np.abs(points(left, 0, ranks, rows) - points(right, 1, ranks, other_rows))
            closeness = np.log(np.nan_to_num(gaps, nan=0.3).clip(0.002)).mean(axis=1) / np.log(
                0.002
            )
            cosines = (cosines + 2 * closeness.astype(np.float32)) / 3
        parts.append(cosines)
    return np.concatenate(parts)
