"""A column's cells as text, and the levels of a category."""

import re
import unicodedata
from collections import defaultdict
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from metriclearn._typing import Array

NULL_MARKERS = {"na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-"}
PLAIN_PUNCTUATION = str.maketrans("‘’“”–—−", "''\"\"---", "\ufeff\u200b\u200e\u200f")
# A column of whole numbers turns into floats as soon as one is missing.
WHOLE_FLOAT = re.compile(r"^(-?\d+)\.0$")
NUMERIC_CODE = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?")


def distinct_cells(column: Any) -> tuple[list[str], Array]:
    """Return a column's distinct texts, with "" for a missing value, and each row's place."""
    if column.dtype == object:  # True and 1 are equal, and would be written as the first of them
        column = column.map(str, na_action="ignore")
    places, cells = pd.factorize(column, use_na_sentinel=False)
    gaps = pd.isna(cells)
    return ["" if gap else str(cell) for cell, gap in zip(cells.array, gaps, strict=True)], places


def clean(cell: str) -> str:
    """Write a cell without differences of case, spacing, typography or a closing period."""
    words = unicodedata.normalize("NFKC", cell).casefold().translate(PLAIN_PUNCTUATION).split()
    text = WHOLE_FLOAT.sub(r"\1", " ".join(words).removesuffix("."))
    return "" if text in NULL_MARKERS else text


def draw_cells(cells: list[str], counts: Array) -> list[str]:
    """Draw so many rows' cells, cleaned, that a format which most rows have is among them."""
    rows = np.random.default_rng(0).random(100) * counts.sum()
    return [clean(cells[place]) for place in set(np.searchsorted(counts.cumsum(), rows))]


def _meaning(cell: str) -> str | Decimal:
    """Return what is left of a code once a file reader has given it a type, as in 02 and 2."""
    text = clean(cell).removesuffix(" 00:00:00")
    return Decimal(text) if NUMERIC_CODE.fullmatch(text) else text


def match_levels(
    cells: list[str], levels: list[str], is_verbatim: bool, lost_spelling: bool, name: str
) -> list[str]:
    """Give each cell the known level that it spells, or else the only one that means the same."""
    known, by_meaning = set(levels), defaultdict(list)
    for level in levels:
        by_meaning[_meaning(level)].append(level)

    def match(cell: str) -> str:
        text = cell if is_verbatim and (cell in known or clean(cell)) else clean(cell)
        if not text or (text in known and not lost_spelling):
            return text
        alike = by_meaning[_meaning(text)]
        if lost_spelling and len(alike) > 1:
            raise ValueError(
                f"In column {name!r}, the number {cell} could be the level {alike[0]!r} or "
                f"{alike[1]!r}. Read the column as text, as with read_csv(..., dtype=str)."
            )
        return alike[0] if len(alike) == 1 else text

    return list(map(match, cells))


def for_rows(texts: list[str], places: Array) -> Array:
    return np.array(texts, dtype=object)[places]
