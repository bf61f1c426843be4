"""This module reads a frame as records: a text for each cell, and a value for numbers and dates."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from metriclearn._threads import row_blocks
from metriclearn._typing import Array, SamplesLike
from metriclearn.matching._work import ROWS_AT_ONCE
from metriclearn.tables import Spelling, TableFormat, find_spelling

MOST_COLUMNS = 200
# A column's format is learned from this many rows.
N_INSPECTED_ROWS = 5000
_AS_TEXT = Spelling("identifier")


@dataclass(frozen=True)
class Records:
    """A table's cells as UTF-8, each closed by a zero byte, and the values of its quantities.

    ``values`` has an entry for each column, which is None for text. Dates are in seconds.
    """

    table_format: TableFormat
    text: Array
    row_starts: Array
    values: list[Array | None]

    @classmethod
    def read(cls, table: SamplesLike, table_format: TableFormat) -> Self:
        frame = table_format.align(table, "RecordMatcher")
        columns = zip(frame, (c for _, c in frame.items()), table_format.spellings, strict=True)
        cells, values = zip(*(_read_column(*each) for each in columns), strict=True)
        blocks = row_blocks(len(frame), ROWS_AT_ONCE)
        rows = (np.column_stack([column[block] for column in cells]).ravel() for block in blocks)
        packed = b"".join(("\0".join(each) + "\0").encode(errors="replace") for each in rows)
        text = np.frombuffer(packed, np.uint8)
        ends = np.flatnonzero(text == 0)[len(cells) - 1 :: len(cells)]
        return cls(table_format, text, np.r_[0, ends + 1], list(values))

    def __len__(self) -> int:
        return len(self.row_starts) - 1

    @property
    def names(self) -> list[str]:
        return self.table_format.names

    def kind(self, column: int) -> str:
        return "text" if self.values[column] is None else self.table_format.spellings[column].kind

    def cells(self, rows: Array) -> Array:
        """Return the strings of some rows, as an array with a column for each of the table's."""
        text, bounds = self.text.data, self.row_starts[np.add.outer(rows, [0, 1])].tolist()
        cells = b"".join(text[start:end] for start, end in bounds).decode().split("\0")[:-1]
        return np.array(cells, dtype=object).reshape(len(rows), len(self.names))


def as_table(given: Any) -> Any:
    """Take a series or a list of strings for a table of one column."""
    is_list = isinstance(given, list | tuple) and any(isinstance(each, str) for each in given)
    return (
        pd.DataFrame({"text": list(given)})
        if is_list or len(getattr(given, "shape", ())) == 1
        else given
    )


def _read_column(name: str, column: Any, spelling: Spelling) -> tuple[Array, Array | None]:
    """Return each cell's text, in one spelling for each number or date, and its value."""
    cells, values = np.full(len(column), "", dtype=object), None
    is_text = column.notna().to_numpy().copy()
    if spelling.kind in ("number", "date"):
        with warnings.catch_warnings(action="ignore"):  # a stray cell is still compared as text
            values = spelling.read(column, name)
        values = np.where(np.isfinite(values), values, np.nan)
        # Longer numbers are codes, which a float would round.
        is_read = np.abs(values) < 1e15
        if spelling.kind == "date":
            stamps = np.datetime_as_string(values[is_read].astype("M8[s]")).tolist()
            cells[is_read] = [each.removesuffix("T00:00:00").replace("T", " ") for each in stamps]
        else:
            digits = (
                7 if getattr(column.dtype, "itemsize", 8) < 8 and column.dtype.kind == "f" else 15
            )
            cells[is_read] = [f"{value:.{digits}g}" for value in values[is_read].tolist()]
        is_text &= ~is_read
    if is_text.any():
        is_text[is_text] = _AS_TEXT.read(column[is_text], name) != ""
        cells[is_text] = [str(cell).replace("\0", " ") for cell in column[is_text].tolist()]
    return cells, values


def _find_spelling(column: Any, options: dict[str, Any]) -> Spelling | None:
    filled = column.dropna()
    if not len(filled) or isinstance(filled.iloc[0], dict | np.ndarray):
        return _AS_TEXT
    found = find_spelling(filled.iloc[:: 1 + len(filled) // N_INSPECTED_ROWS], **options)
    if found and found.kind not in ("number", "date"):
        return _AS_TEXT
    return found and replace(found, has_strays=True)


def learn_formats(tables: Sequence[SamplesLike], **options: Any) -> list[TableFormat]:
    """Find the numbers and dates of each table. ``options`` are ``decimal`` and ``dayfirst``.

    Nothing is guessed: a column that can be read in two ways is compared as it is written.
    """
    formats, found = [], []
    for table in tables:
        outline = TableFormat.outline(table)
        if len(outline.names) > MOST_COLUMNS:
            raise ValueError(
                f"A table has {len(outline.names):,} columns, past the limit of {MOST_COLUMNS}. "
                "Keep those that tell one record from another."
            )
        found.append([_find_spelling(cells, options) for _, cells in outline.align(table).items()])
        formats.append(outline)
    named = [list(zip(f.names, each, strict=True)) for f, each in zip(formats, found, strict=True)]
    if unclear := sorted({name for each in named for name, how in each if how is None}):
        warnings.warn(
            f"The columns {unclear} are compared as text, because their numbers or dates can be "
            "read in more than one way. Pass decimal= or dayfirst=, or convert them first.",
            stacklevel=3,
        )
    return [
        replace(
            outline, spellings=[_AS_TEXT if not how or n in unclear else how for n, how in each]
        )
        for outline, each in zip(formats, named, strict=True)
    ]
