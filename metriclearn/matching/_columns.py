"""This module decides which columns are read as text, and which are compared with each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata

from metriclearn._typing import Array
from metriclearn.matching._index import Rarity
from metriclearn.matching._records import Records
from metriclearn.matching._text import Text

# A column is judged by this many matches that fill it, at the least and at the most.
FEWEST_MATCHES, MOST_MATCHES = 20, 1000
# How much better a column must agree between matches than between random rows.
LEAST_LIFT_AS_TEXT, LEAST_LIFT_AS_PAIR = 0.03, 0.15
_N_BUCKETS = 2**18


@dataclass(frozen=True)
class Layout:
    """Each table's columns whose words count, and the pairs of columns that correspond.

    ``is_numeric`` says that close numbers and dates also find candidates, and make rows alike
    before any learning.
    """

    texts: list[list[int]]
    pairs: list[tuple[int, int]]
    is_numeric: bool

    def lines(self) -> list[tuple[int | None, int | None]]:
        """List the pairs, and then each column that is only sought in the whole other row."""
        left, right = ({pair[side] for pair in self.pairs} for side in (0, 1))
        return [
            *self.pairs,
            *((column, None) for column in self.texts[0] if column not in left),
            *((None, column) for column in self.texts[-1] if column not in right),
        ]


def _counts_rows(records: Records, column: int) -> bool:
    """Say whether a column only numbers the rows, so that equal values mean nothing."""
    if len(records) < 3:
        return False
    first, last = records.cells(np.array([0, len(records) - 1]))[:, column]
    if not (first.isdecimal() and last.isdecimal() and len(first + last) < 30):
        return False
    rows = np.arange(0, len(records), 1 + len(records) // 100)
    return records.cells(rows)[:, column].tolist() == list(map(str, int(first) + rows))


def described_columns(records: Records) -> list[int]:
    """Return all the columns but those that number the rows."""
    return [column for column in range(len(records.names)) if not _counts_rows(records, column)]


def _texts_of(tables: Sequence[Records], matches: Array) -> list[Text]:
    return [
        Text(table, rows, range(len(table.names)), _N_BUCKETS)
        for table, rows in zip((tables[0], tables[-1]), matches[:MOST_MATCHES].T, strict=True)
    ]


def _lifts(text: Text, other: Text) -> Array:
    """Return how much more of each column is found in a match than in another row, or NaN."""
    rows, shares = np.arange(text.n_rows), []
    for other_rows in (rows, np.roll(rows, len(rows) // 2)):
        _, cells, found = text.find_words(rows, other, other_rows)
        n_words = np.bincount(cells, minlength=len(rows) * text.n_columns)
        shares.append(np.bincount(cells, found, len(n_words)) / n_words.clip(1))
    n_filled = (n_words > 0).reshape(len(rows), -1).sum(axis=0)
    lifts = (shares[0] - shares[1]).reshape(len(rows), -1).sum(axis=0) / n_filled.clip(1)
    return np.where(n_filled >= FEWEST_MATCHES, lifts, np.nan)


def text_columns(tables: Sequence[Records], matches: Array) -> list[list[int]]:
    """Leave out the columns whose words say nothing of the known matches.

    Row numbers only count if most known matches repeat them, as they do a key.
    """
    lifts = [np.full(len(table.names), np.nan) for table in tables]
    if len(matches) >= FEWEST_MATCHES:
        left, right = _texts_of(tables, matches)
        lifts = [_lifts(left, right), _lifts(right, left)][: len(tables)]
    return [
        [
            column
            for column, lift in enumerate(own)
            if (lift > 0.5 if _counts_rows(table, column) else not lift <= LEAST_LIFT_AS_TEXT)
        ]
        for table, own in zip(tables, lifts, strict=True)
    ]


def _correlation(first: Array, second: Array) -> float:
    """Return the rank correlation, less what chance could give."""
    both = np.column_stack([first, second])
    both = both[~np.isnan(both).any(axis=1)]
    if len(both) < 3 or not np.ptp(both, axis=0).all():
        return 0.0
    return float(np.corrcoef(rankdata(both, axis=0).T)[0, 1] - 2 / np.sqrt(len(both)))


def _pair_by_content(
    tables: Sequence[Records], free: list[list[int]], matches: Array
) -> list[tuple[int, int]]:
    texts = _texts_of(tables, matches)
    rows = np.arange(texts[0].n_rows)
    rarity = Rarity([text.bags(rows) for text in texts], _N_BUCKETS)
    bags = [[text.bags(rows, [c]) for c in own] for text, own in zip(texts, free, strict=True)]
    norms = [list(map(rarity.norms, own)) for own in bags]
    lifts = np.zeros((len(free[0]), len(free[1])))
    for i, j in np.ndindex(lifts.shape):
        alike, by_chance = (
            rarity.products(bags[0][i], bags[1][j], rows, others)
            / norms[0][i]
            / norms[1][j][others]
            for others in (rows, np.roll(rows, len(rows) // 2))
        )
        n_filled = np.count_nonzero(np.diff(bags[0][i].starts) * np.diff(bags[1][j].starts))
        lifts[i, j] = (alike - by_chance).sum() / (n_filled + 2)
        first, second = tables[0].values[free[0][i]], tables[1].values[free[1][j]]
        if first is not None and second is not None:
            lifts[i, j] += max(0, _correlation(first[matches[:, 0]], second[matches[:, 1]]))
    chosen = zip(*linear_sum_assignment(lifts, maximize=True), strict=True)
    return [(free[0][i], free[1][j]) for i, j in chosen if lifts[i, j] > LEAST_LIFT_AS_PAIR]


def pair_by_name(tables: Sequence[Records]) -> list[tuple[int, int]]:
    """Pair the columns whose names differ at most in case and punctuation."""
    if len(tables) == 1:
        return [(column, column) for column in described_columns(tables[0])]
    left, right = (
        {"".join(filter(str.isalnum, t.names[c].casefold())): c for c in described_columns(t)}
        for t in tables
    )
    return [(column, right[name]) for name, column in left.items() if name in right]


def pair_columns(tables: Sequence[Records], matches: Array) -> list[tuple[int, int]]:
    """Pair columns by name, and the others by how well their cells agree in the given matches."""
    pairs = pair_by_name(tables)
    if len(tables) == 1 or not len(matches):
        return pairs
    free = [
        [column for column in described_columns(table) if all(column != p[side] for p in pairs)]
        for side, table in enumerate(tables)
    ]
    return sorted(pairs + (_pair_by_content(tables, free, matches) if all(free) else []))


def read_column_pairs(tables: Sequence[Records], named: Any) -> list[tuple[int, int]]:
    """Turn a user's pairs of names into positions."""
    names = [table.table_format.labels or table.names for table in (tables[0], tables[-1])]
    pairs = list(named.items()) if isinstance(named, dict) else named
    pairs = pairs if isinstance(pairs, list | tuple) else [pairs]
    for pair in pairs:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or str(pair[0]) not in names[0] or str(pair[1]) not in names[1]:
            raise ValueError(
                f"column_pairs must be 'auto', or pairs of one name from {names[0]!r:.200} and one "
                f"from {names[1]!r:.200}, but it holds {pair!r:.80}."
            )
    return [(names[0].index(str(left)), names[1].index(str(right))) for left, right in pairs]
