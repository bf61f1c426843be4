"""What a column holds and how it is written: learned once, and then only applied."""

import re
import warnings
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from metriclearn._typing import Array
from metriclearn.tables import _dates, _frames, _numbers
from metriclearn.tables._cells import clean, distinct_cells, for_rows, match_levels

IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])id$|^index$|^unnamed: \d+$)|[a-z]I[dD]$")
# So few numbers among other texts are labels, as in 1, 2, 3 and "4+".
MOST_NUMERIC_LABELS = 10
# A column of words with more levels than this is text.
MOST_PLAIN_LEVELS = 40
# A word of four letters with no digit at its side, two words, or two letters beyond the alphabets.
WORDS = re.compile(
    r"(?<![^\W_])(?![a-f]{4}-)[^\W\d_]{4,}(?![^\W_])|[^\W\d_]{2}\W* \W*[^\W_]|[\u0900-\ud7ff]{2}"
)
BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], "true"),
    **dict.fromkeys(["false", "f", "no", "n", "0"], "false"),
}


@dataclass(frozen=True)
class Spelling:
    """What a column holds, and how its cells are read. Each cell is read by this alone."""

    kind: str
    # Whether the training rows had cells that could not be read.
    has_strays: bool = False
    # For numbers, as _numbers.find_format gives them.
    decimal: str = ""
    unit: str = ""
    has_magnitudes: bool = False
    # For dates, as _dates.find_format and find_zone give them. The zone is "" if the times had
    # none. None converts those that have one to UTC, and takes the others as they are.
    order: str = ""
    first_year: int = 1950
    zone: str | None = ""
    local_offsets: list[float] = field(default_factory=list)
    # For categories. Verbatim levels may differ in case alone, or be spelled like a gap.
    levels: list[str] = field(default_factory=list)
    is_verbatim: bool = False

    def read(self, column: Any, name: str) -> Array:
        """Return floats for numbers, seconds since 1970 for dates, and else strings."""
        column = _frames.with_native_type(column)
        if self.kind not in ("number", "date"):
            return self._strings(column, name)
        values, offsets, is_stray = self._parse(column, name)
        if is_stray.any():
            found = self.describe_strays(column, name, is_stray, range(len(column)))
            if not self.has_strays:
                raise ValueError(f"{found} Correct them, or leave them empty.")
            warnings.warn(f"{found} They count as missing, as in the fit.", stacklevel=2)
        return self._on_local_clock(column, name, values, offsets)

    def describe_strays(self, column: Any, name: str, is_stray: Array, positions: Any) -> str:
        first = int(is_stray.argmax())
        known = [
            f" with the decimal mark {self.decimal!r}" * (self.decimal in (".", ",")),
            f" in the unit {self.unit!r}" * bool(self.unit),
            f" in the order {self.order}" * (self.order in _dates.ORDERS),
        ]
        return (
            f"Column {name!r} holds {self.kind}s{''.join(known)}, but {is_stray.sum():,} of its "
            f"cells cannot be read so, such as {column.iloc[first]!r:.60} at position "
            f"{positions[first]}."
        )

    def _strings(self, column: Any, name: str) -> Array:
        cells, places = distinct_cells(column)
        if self.kind == "category":
            is_numeric = column.dtype.kind in "iuf"
            texts = match_levels(cells, self.levels, self.is_verbatim, is_numeric, name)
        else:
            texts = list(map(clean, cells))
        if self.kind == "boolean":
            texts = [BOOLEANS.get(text, text) for text in texts]
        return for_rows(texts, places)

    def _parse(self, column: Any, name: str) -> tuple[Array, Array, Array]:
        """Return each row's value, its offset from UTC, and whether it could not be read."""
        offsets, is_stray = np.full(len(column), np.nan), np.zeros(len(column), bool)
        if column.dtype.kind in "iufmM":
            if (column.dtype.kind == "M") != (self.kind == "date") and column.notna().any():
                raise ValueError(
                    f"Column {name!r} held {self.kind}s in fit, but its type is {column.dtype}."
                )
            if column.dtype.kind == "M":
                return *_dates.native_times(column), is_stray
            if column.dtype.kind == "m":
                column = column.dt.total_seconds() * np.nan_to_num(
                    _numbers.conversions(["s"], self.unit)[0], nan=1
                )
            return column.to_numpy(np.float64, na_value=np.nan), offsets, is_stray
        # A number among texts has no decimal mark to be misread.
        is_number = _are_numbers(column) & (self.kind == "number")
        cells, places = distinct_cells(column.mask(is_number))
        if self.kind == "date":
            values, offsets = _dates.parse(cells, name, self.order, self.first_year)
            values, offsets = values[places], offsets[places]
        else:
            values = _numbers.parse(cells, name, self.decimal, self.unit, self.has_magnitudes)
            values = values[places]
            values[is_number] = column[is_number].to_numpy(np.float64)
        # An export may write a gap as the unit alone, or as "null km".
        is_filled = np.array([bool(clean(clean(cell).removesuffix(self.unit))) for cell in cells])
        return values, offsets, np.isnan(values) & is_filled[places]

    def _on_local_clock(self, column: Any, name: str, values: Array, offsets: Array) -> Array:
        is_odd = ~np.isnan(values) & (np.isnan(offsets) == bool(self.zone))
        if self.zone is not None and is_odd.any():
            expected, found = (
                (f"in the zone {self.zone}", "none") if self.zone else ("with no zone", "one")
            )
            raise ValueError(
                f"Column {name!r} holds times {expected}, but {column.iloc[is_odd.argmax()]!s:.60} "
                f"at position {is_odd.argmax()} has {found}. Give all times a time zone or none, "
                "as with Series.dt.tz_localize."
            )
        return _dates.in_zone(values, offsets, self.zone or "UTC", self.local_offsets)


def _are_numbers(column: Any) -> Array:
    if column.dtype != object:
        return np.zeros(len(column), bool)
    return np.array([isinstance(x, Real | Decimal) and not isinstance(x, bool) for x in column])


def _is_identifier(name: str, values: Array) -> bool:
    """Only the name tells row numbers from a measurement whose values all differ, like a year."""
    if not IDENTIFIER_NAME.search(name.strip()):
        return False
    values = values[np.isfinite(values)]
    return not (values % 1).any() and len(np.unique(values)) > 0.9 * len(values)


def guess_from_text(
    column: Any, name: str, kind: str, decimal: str, orders: list[str]
) -> Spelling | None:
    """Return the format in which most of a column's cells are numbers or dates, if there is one."""
    cells, places = distinct_cells(column.mask(is_number := _are_numbers(column)))
    counts = np.bincount(places) * [bool(clean(cell)) for cell in cells]
    dated = kind != "number" and _dates.find_format(cells, counts, name, orders)
    # A single 45:30 shows that 12:30 is no time of day.
    is_clock = dated and dated[0] == "clock" and kind != "date"
    if dated and not (is_clock and _numbers.has_stopwatch_times(cells)):
        return Spelling("date", order=dated[0], first_year=dated[1])
    cells, counts = [*cells, "0"], np.r_[counts, (is_number & column.notna().to_numpy()).sum()]
    if numeric := kind != "date" and _numbers.find_format(cells, counts, name, decimal):
        return Spelling("number", False, *numeric)
    return None


def _learn_quantity(
    column: Any, name: str, kind: str, decimal: str, orders: list[str]
) -> tuple[Spelling, Array, Array] | None:
    """Return the spelling, the values and the strays of a column of numbers or dates."""
    guess: Spelling | None
    if column.dtype.kind in "iufmM":
        found = "date" if column.dtype.kind == "M" else "number"
        if kind == "date" != found:
            raise ValueError(f"Column {name!r} holds numbers. Convert it with pandas.to_datetime.")
        guess = Spelling(found, decimal=decimal, unit="s" * (column.dtype.kind == "m"))
    elif not (guess := guess_from_text(column, name, kind, decimal, orders)):
        return None
    values, offsets, is_stray = guess._parse(column, name)
    if is_stray.sum() >= (~np.isnan(values)).sum():
        return None
    if not kind and column.dtype.kind == "O" and _are_labels(column, values, is_stray):
        return None
    if guess.kind == "date":
        zone, local_offsets = _dates.find_zone(column, offsets[~np.isnan(values)])
        guess = replace(guess, zone=zone, local_offsets=local_offsets)
        if column.dtype.kind == "M":
            guess = replace(
                guess, order="".join(orders[:1]), first_year=_dates.century_around(values)
            )
    values = guess._on_local_clock(column, name, values, offsets)
    return replace(guess, has_strays=bool(is_stray.any())), values, is_stray


def _are_labels(column: Any, values: Array, is_stray: Array) -> bool:
    """Tell codes such as 01, 02 and 2A, or 3, 4 and 5+, from numbers with a few odd cells."""
    cells = [cell.strip() for cell in distinct_cells(column)[0]]
    is_few = len(np.unique(values[np.isfinite(values)])) <= MOST_NUMERIC_LABELS
    if not is_stray[1:].any():  # the first row may be a units row
        has_bounds = any(cell.startswith(("<", ">", "≤", "≥")) for cell in cells)
        n_open = sum(cell.endswith("+") for cell in cells)
        return is_few and (has_bounds or 0 < n_open < len(cells) / 2)
    return is_few or any(re.fullmatch(r"0\d+", cell) for cell in cells)


def _is_text(distinct: list[str], n_rows: int, name: str) -> bool:
    """Tell whether a column's values are many, and made of words and not of codes."""
    are_many = len(distinct) > np.clip(0.9 * n_rows, 2, MOST_PLAIN_LEVELS)
    if not are_many or IDENTIFIER_NAME.search(name.strip()):
        return False
    sample = distinct[:: 1 + len(distinct) // 1000]
    return 2 * sum(bool(WORDS.search(text)) for text in sample) > len(sample)


def _learn_strings(column: Any, name: str, kind: str) -> tuple[Spelling, Array]:
    cells, places = distinct_cells(column)
    if (
        not kind
        and column.dtype == object
        and column.map(type).isin([dict, np.ndarray]).mean() > 0.5
    ):
        raise ValueError(
            f"Column {name!r} holds dicts, structs or arrays. Give each field a column of its own, "
            f"or pass TableEncoder(kinds={{{name!r}: 'ignored'}})."
        )
    texts = list(map(clean, cells))
    # The levels of a categorical type are meant as they are, so cleaning must not merge them.
    levels = {*map(str, column.cat.categories), ""} if column.dtype == "category" else set()
    is_verbatim = len(set(map(clean, levels))) < len(levels)
    filled = sorted(set(cells if is_verbatim else texts) - {""})
    if filled and set(filled) <= set(BOOLEANS) and not is_verbatim:
        spelling, texts = Spelling("boolean"), [BOOLEANS.get(text, "") for text in texts]
    else:
        spelling = Spelling("category", levels=filled, is_verbatim=is_verbatim)
        texts = cells if is_verbatim else texts
    if not kind and not is_verbatim:
        kind = "text" if _is_text(filled, len(column), name) else ""
    if kind == "text":
        spelling, texts = Spelling("text"), list(map(clean, cells))
    elif not kind and len(set(texts)) > 0.9 * len(column):
        spelling = Spelling("identifier")
    return spelling, for_rows(texts, places)


def learn_column(
    column: Any, name: str, kind: str, decimal: str, orders: list[str]
) -> tuple[Spelling, Array, Array]:
    """Return a training column's spelling, its values, and the rows that cannot be read.

    ``kind`` and ``decimal`` are "" where they are to be found.
    """
    is_quantity = kind in ("number", "date")
    may_be_quantity = is_quantity or not (kind or column.dtype == "category")
    if may_be_quantity and (found := _learn_quantity(column, name, kind, decimal, orders)):
        is_identifier = not kind and _is_identifier(name, found[1])
        return (Spelling("identifier"), *found[1:]) if is_identifier else found
    if is_quantity and clean(cell := max(distinct_cells(column)[0], key=clean)):
        raise ValueError(
            f"kinds says that column {name!r} holds {kind}s, but most of its cells cannot be read "
            f"so. One of them is {cell!r:.60}."
        )
    return *_learn_strings(column, name, kind), np.zeros(len(column), bool)
