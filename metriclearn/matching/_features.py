"""This module describes a pair of rows by numbers that grow as the rows agree.

Each word is sought in the whole of the other row, so a value in the wrong column, or in a column
that the other table lacks, is still found. Corresponding columns are also compared directly.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from metriclearn._kernels import records as kernels
from metriclearn._typing import Array
from metriclearn.matching._candidates import Ranks, quantities, similarities
from metriclearn.matching._columns import Layout
from metriclearn.matching._sides import Side
from metriclearn.matching._work import blocks_of

# The owners of the features that belong to no line of the layout.
WHOLE_ROW, EMBEDDING = -1, -2
# A word that is found less well is missing.
FOUND = 0.75


class Feature(NamedTuple):
    """Values with NaN for a gap. More of a monotone feature never makes a match less likely."""

    owner: int
    values: Array
    is_monotone: bool = True


def _ratio(top: Array, bottom: Array) -> Array:
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0)


class Words:
    """The words of some rows, and how well each is found in the other row of its pair."""

    def __init__(self, side: Side, rows: Array, other: Side, other_rows: Array) -> None:
        text = side.text
        self._shape = len(rows), text.n_columns
        words, self._cells, found = text.find_words(rows, other.text, other_rows)
        idf, is_code = side.vectors.rarity.idf[text.buckets[words]], text.is_code[words]
        # A code that is nearly the same, such as a model number, is another code.
        strictly = np.where(is_code & (found < FOUND), 0, found)
        squares = idf**2
        self._sums = [
            self._sum(values)
            for values in (squares, squares * found, squares * strictly, is_code * (1 - strictly))
        ]
        self._sums += [self._sum(is_code * squares), self._sum(is_code * squares * found)]
        self._maxima = [
            self._max(idf * (1 - found) * ~is_code),
            self._max(idf * is_code * strictly),
        ]

    def _sum(self, values: Array) -> Array:
        return np.bincount(self._cells, values, np.prod(self._shape)).reshape(self._shape)

    def _max(self, values: Array) -> Array:
        largest = np.zeros(np.prod(self._shape), np.float32)
        np.maximum.at(largest, self._cells, values.astype(np.float32))
        return largest.reshape(self._shape)

    def features(self, owner: int, column: int | None) -> Iterator[Feature]:
        """Describe one column, or the whole row."""
        total, found, strictly, n_codes_missing, codes, codes_found = (
            each.sum(axis=1) if column is None else each[:, column] for each in self._sums
        )
        rarest_missing, rarest_code = (
            each.max(axis=1) if column is None else each[:, column] for each in self._maxima
        )
        gaps = np.where(total > 0, 0, np.nan)
        yield Feature(owner, _ratio(found, total))
        yield Feature(owner, _ratio(codes_found, codes))
        for values in (np.log1p(strictly), -np.log1p(total - strictly), -rarest_missing):
            yield Feature(owner, values + gaps)
        yield Feature(owner, rarest_code + gaps)
        yield Feature(owner, -np.minimum(n_codes_missing, 2) + gaps)
        yield Feature(owner, total == 0, is_monotone=False)
        yield Feature(owner, codes == 0, is_monotone=False)


def _compare_texts(left: Side, right: Side, pairs: Array, columns: tuple[int, int]) -> list[Array]:
    rarity, bags, places, norms, spans = left.vectors.rarity, [], [], [], []
    for side, rows, column in zip((left, right), pairs.T, columns, strict=True):
        # The pairs come in the order of their left rows, so each of those is hashed once.
        is_new = np.diff(rows, prepend=-1) != 0
        bags.append(side.text.bags(rows[is_new], [column]))
        places.append(is_new.cumsum() - 1)
        norms.append(rarity.norms(bags[-1])[places[-1]])
        spans += [side.text.chars, side.text.spans(rows, column)]
    edits = kernels.edit_similarities(*spans)
    products = rarity.products(bags[0], bags[1], places[0], places[1]) + 0 * edits
    cosines, containments = products / norms[0] / norms[1], products / np.minimum(*norms) ** 2
    return [cosines, containments, edits, (edits == 1) + 0 * edits]


def _compare_values(
    owner: int, first: Array, second: Array, ranks: Ranks, is_number: bool, is_directed: bool
) -> Iterator[Feature]:
    gaps = np.abs(ranks.of(first) - ranks.of(second))
    yield Feature(owner, -gaps)
    yield Feature(owner, -np.log(gaps + 0.002) / 3)
    if is_number:
        # A zero beside another number usually stands for a gap, and their ratio says nothing.
        relative = _ratio(first / 2 - second / 2, np.abs(first / 2) + np.abs(second / 2))
        relative = np.where(first == second, 0, np.where(np.abs(relative) < 1, relative, np.nan))
        yield Feature(owner, -np.abs(relative))
        yield Feature(owner, -np.log(np.abs(relative) + 0.01))
        for sign in (1, -1) if is_directed else ():
            yield Feature(owner, -(sign * relative).clip(0, 0.3))
        gaps = relative
    yield Feature(owner, np.isnan(gaps), is_monotone=False)


class Comparison:
    """The features of pairs between the fitted tables, or between new rows and the last table.

    The first feature is the similarity before any learning.
    """

    def __init__(self, sides: Sequence[Side], layout: Layout) -> None:
        self.left, self.right, self.is_within = sides[0], sides[-1], len(sides) == 1
        self._layout, self.lines = layout, layout.lines()
        self._ranks = quantities(self.left, self.right, layout.pairs)
        self.searched_ranks = self._ranks if layout.is_numeric else {}
        examples = list(self._features(np.zeros((1, 2), np.intp), self.left))
        self.owners = np.array([each.owner for each in examples])
        self.is_monotone = np.array([each.is_monotone for each in examples])

    def _words(self, pairs: Array, left: Side) -> tuple[Words, Words]:
        rows, other_rows = pairs.T
        return Words(left, rows, self.right, other_rows), Words(self.right, other_rows, left, rows)

    def _word_features(self, place: int, words: Words) -> Iterator[Feature]:
        yield from words.features(WHOLE_ROW, None)
        owners = {line[place]: owner for owner, line in enumerate(self.lines)}
        for column in self._layout.texts[-place]:
            yield from words.features(owners[column], column)

    def _features(self, pairs: Array, left: Side) -> Iterator[Feature]:
        right, texts = self.right, self._layout.texts
        yield Feature(WHOLE_ROW, similarities(left, right, self.searched_ranks, pairs))
        directions = [self._word_features(*each) for each in enumerate(self._words(pairs, left))]
        if self.is_within:  # neither row comes first
            for one, other in zip(*directions, strict=True):
                yield one._replace(values=np.minimum(one.values, other.values))
                yield one._replace(values=np.maximum(one.values, other.values))
        else:
            for direction in directions:
                yield from direction
        for owner, (i, j) in enumerate(self._layout.pairs):
            if i in texts[0] and j in texts[-1]:
                for values in _compare_texts(left, right, pairs, (i, j)):
                    yield Feature(owner, values)
            if ranks := self._ranks.get((i, j)):
                both = left.records.values[i][pairs[:, 0]], right.records.values[j][pairs[:, 1]]  # type: ignore[index]
                is_number = left.records.kind(i) == "number"
                yield from _compare_values(owner, *both, ranks, is_number, not self.is_within)
        if left.embeddings is not None and right.embeddings is not None:
            products = left.embeddings[pairs[:, 0]] * right.embeddings[pairs[:, 1]]
            yield Feature(EMBEDDING, 2 * products.sum(axis=1))

    def blocks(self, pairs: Array) -> list[Array]:
        """Cut pairs into blocks whose features and words take a few megabytes."""
        n_words = sum(len(s.text.buckets) / s.text.n_rows for s in (self.left, self.right))
        return blocks_of(pairs, int(min(8192, 2**21 / (len(self.owners) + 4 * n_words))))

    def features(self, pairs: Array, left: Side | None = None) -> Array:
        """Return a row of features for each pair, whose first rows are in ``left`` if given."""
        table = np.empty((len(self.owners), len(pairs)), np.float32)
        for row, feature in zip(table, self._features(pairs, left or self.left), strict=True):
            row[:] = feature.values
        return table.T
