"""This module splits the cells of a table into words and n-grams, held in flat arrays."""

import re
import threading
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metriclearn._kernels import records as kernels
from metriclearn._typing import Array
from metriclearn.matching._records import Records
from metriclearn.matching._work import blocks_of

# Only this much of a cell is compared, which bounds the cost of a pair.
MOST_CHARACTERS = 1000
_OTHER, _JOINER, _LETTER, _DIGIT = range(4)
_scratch = threading.local()


def zeros(size: int) -> Array:
    """Return this thread's scratch bytes, which each kernel leaves as it found them."""
    if len(getattr(_scratch, "zeros", ())) < size:
        _scratch.zeros = np.zeros(size, np.uint8)
    return _scratch.zeros[:size]


def ranges(starts: Array, lengths: Array) -> Array:
    """Concatenate ``range(start, start + length)`` for each start."""
    return np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())


class Bags(NamedTuple):
    """The distinct hashed tokens of some rows, laid out as in a CSR matrix."""

    starts: Array
    tokens: Array

    @classmethod
    def join(cls, parts: Sequence["Bags"]) -> "Bags":
        lengths = np.concatenate([np.diff(part.starts) for part in parts])
        return cls(np.r_[0, lengths.cumsum()], np.concatenate([part.tokens for part in parts]))


def _kind_of(unit: int) -> int:
    category = unicodedata.category(chr(unit))
    if category[0] == "N":
        return _DIGIT
    # A surrogate is half of a rare letter.
    if category[0] in "LM" or category == "Cs":
        return _LETTER
    return _JOINER if chr(unit) in "./" or category == "Pd" else _OTHER


def _split(cells: Array) -> tuple[Array, ...]:
    """Return the letters and digits, their breaks, the words' lengths and kinds, and the cells'."""
    text = "\0".join(cell[:MOST_CHARACTERS] for cell in cells) + "\0"
    text = unicodedata.normalize("NFKD", text).casefold()
    # Accents and apostrophes go, and so does the ending of "6.0".
    text = re.sub(r"[\u0300-\u036f'’]|\.0{1,2}\b(?!\.\d)", "", text)
    units = np.frombuffer(text.encode("utf-16-le", "replace"), np.uint16)
    table, present = np.zeros(2**16, np.int8), np.flatnonzero(np.bincount(units))
    table[present] = [_kind_of(unit) for unit in present.tolist()]
    kinds = table[units]
    is_kept = kinds >= _LETTER
    edges = np.flatnonzero(np.diff(is_kept, prepend=False))
    starts, ends = edges[::2], edges[1::2]
    n_digits = np.r_[0, np.cumsum(kinds == _DIGIT)]
    has_digit = n_digits[ends] > n_digits[starts]
    # "KX-12" is one word and "win/mac" is two: punctuation joins only the parts of a code.
    opens = np.ones(len(starts), bool)
    is_joined = (starts[1:] == ends[:-1] + 1) & (kinds[ends[:-1]] == _JOINER)
    opens[1:] = ~(is_joined & (has_digit[1:] | has_digit[:-1]))
    word_of_run = np.cumsum(opens) - 1
    return (
        units[is_kept],
        (np.diff(kinds, prepend=_OTHER) != 0)[is_kept],
        np.bincount(word_of_run, ends - starts).astype(np.int32),
        np.bincount(word_of_run, has_digit) > 0,
        np.diff(np.searchsorted(starts[opens], np.flatnonzero(units == 0)), prepend=0),
    )


class Text:
    """A table's cells without case, accents, spaces and punctuation, one row after another.

    ``breaks`` marks where a run of letters or of digits starts, and ``is_code`` marks the words
    that hold a digit. The cells outside of ``columns`` count as empty.
    """

    def __init__(
        self, records: Records, rows: Array, columns: Sequence[int], n_buckets: int
    ) -> None:
        self.n_rows, self.n_columns = len(rows), len(records.names)
        is_used = np.isin(np.arange(self.n_columns), columns)
        parts = [_split(np.where(is_used, records.cells(b), "").ravel()) for b in blocks_of(rows)]
        self.chars, breaks, lengths, self.is_code, n_words = map(
            np.concatenate, zip(*parts, strict=True)
        )
        self.breaks = np.r_[breaks, True]
        self.words, self.cells = np.r_[0, lengths.cumsum()], np.r_[0, n_words.cumsum()]
        self.n_buckets = n_buckets
        self.buckets = kernels.hash_words(self.chars, self.words, n_buckets)

    def word_ranges(self, rows: Array, column: int | None = None) -> Array:
        """Return the first word and the end of a cell in each row, or of each whole row."""
        offsets = [0, self.n_columns] if column is None else [column, column + 1]
        return self.cells[rows[:, None].astype(np.int64) * self.n_columns + offsets]

    def spans(self, rows: Array, column: int | None = None) -> Array:
        """Return the first character and the end of a cell in each row, or of each whole row."""
        return self.words[self.word_ranges(rows, column)]

    def bags(
        self,
        rows: Array,
        columns: Sequence[int] | None = None,
        sizes: Sequence[int] = (3,),
        counts: Array | None = None,
    ) -> Bags:
        """Hash the words and n-grams of some cells, and with ``counts`` the pairs of rare words."""
        offsets = np.arange(self.n_columns) if columns is None else np.array(columns, np.int64)
        chosen = rows[:, None].astype(np.int64) * self.n_columns + offsets
        counts = np.empty(0, np.int32) if counts is None else counts
        arrays = self.chars, self.words, self.cells, self.buckets, chosen, np.array(sizes), counts
        return Bags(*kernels.make_bags(*arrays, zeros(self.n_buckets)))

    def find_words(self, rows: Array, other: "Text", other_rows: Array) -> tuple[Array, ...]:
        """Look for the words of each row in the other's row.

        The result is each word's number, its cell among those of ``rows``, and how well it was
        found, from 0 to 1.
        """
        chosen = rows[:, None].astype(np.int64) * self.n_columns + np.arange(self.n_columns)
        firsts = self.cells[chosen.ravel()]
        lengths = self.cells[chosen.ravel() + 1] - firsts
        sought, ends = ranges(firsts, lengths), lengths.reshape(chosen.shape).sum(axis=1).cumsum()
        within = other.chars, other.breaks, other.spans(other_rows)
        found = kernels.find_words(self.chars, self.words, sought, ends, *within)
        return sought, np.repeat(np.arange(chosen.size), lengths), found
