"""Reading a table into typed columns, in the formats that its training rows had."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_option, unwrap
from metriclearn.tables import _frames
from metriclearn.tables._spelling import Spelling, guess_from_text, learn_column

KINDS = ("number", "date", "category", "text", "ignored")


@dataclass(frozen=True)
class TableFormat:
    """The columns of a table, and how each is read.

    ``names`` are the columns' labels if those are strings, and else "x0", "x1" and so on.
    ``labels`` are what later frames are matched by, and are empty for an array.
    """

    names: list[str]
    labels: list[str]
    spellings: list[Spelling]

    @classmethod
    def learn(cls, X: SamplesLike, **options: Any) -> "TableFormat":
        """Find each column's kind and format. The options are those of ``learn_format``."""
        return learn_format(X, **options)[0]

    @classmethod
    def outline(cls, X: SamplesLike) -> "TableFormat":
        """Check a table's header and name its columns, all of which are still ignored."""
        names, labels = _name_columns(X, _frames.as_frame(X))
        return cls(names, labels, [Spelling("ignored")] * len(names))

    @property
    def kinds(self) -> dict[str, str]:
        return {name: each.kind for name, each in zip(self.names, self.spellings, strict=True)}

    def align(self, X: SamplesLike, owner: str = "the model") -> Any:
        """Return the columns of the fit as they are written in X, in the fit's order."""
        frame = _frames.as_frame(X)
        is_numbered = self.labels != self.names
        # A frame with numbers for labels is as an array to a model that knows names.
        is_matched = is_numbered or any(isinstance(label, str) for label in frame.columns)
        if self.labels and _frames.has_labels(X) and is_matched:
            found = _frames.find_columns(frame, self.labels, _frames.is_records(X))
            return found.set_axis(self.names, axis=1)
        if frame.shape[1] != len(self.names):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {owner} is expecting {len(self.names)} "
                "features as input."
            )
        if not is_numbered:
            message = f"X does not have valid feature names, but {owner} was fitted with them."
            warnings.warn(f"{message} Its columns are taken in order.", stacklevel=2)
        return frame.set_axis(self.names, axis=1)

    def read(self, X: SamplesLike, names: list[str] | None = None) -> Any:
        """Return a frame of the named columns, by default all but the ignored, indexed from 0.

        Numbers are floats, dates are datetimes on the local clock with no zone, and the other
        kinds are clean strings, with "" for a missing value.
        """
        frame, columns = self.align(X), {}
        for name, spelling in zip(self.names, self.spellings, strict=True):
            if spelling.kind != "ignored" if names is None else name in names:
                values = spelling.read(frame[name], name)
                if spelling.kind == "date":
                    values = np.round(values * 1e6).astype("m8[us]") + np.datetime64(0, "us")
                columns[name] = pd.Series(values, dtype=values.dtype)
        return pd.DataFrame(columns, index=range(len(frame)))


def _name_columns(X: SamplesLike, frame: Any) -> tuple[list[str], list[str]]:
    labels = list(map(str, frame.columns)) if _frames.has_labels(X) else []
    is_named = labels and all(isinstance(label, str) for label in frame.columns)
    _frames.check_unique(labels)
    _frames.check_header(frame)
    return labels if is_named else [f"x{place}" for place in range(frame.shape[1])], labels


def _date_orders(decimal: str | None, dayfirst: bool | None, yearfirst: bool) -> list[str]:
    """Check the options of reading, and return the orders of day, month and year that they ask."""
    if decimal is not None:
        check_option("decimal", decimal, (".", ","))
    if dayfirst not in (None, True, False) or yearfirst not in (True, False):
        raise ValueError("dayfirst must be None, True or False, and yearfirst True or False.")
    return ["ymd"] * bool(yearfirst) + ["dmy" if dayfirst else "mdy"] * (dayfirst is not None)


def find_spelling(column: Any, decimal: str | None, dayfirst: bool | None) -> Spelling | None:
    """Return how one column is read, or None if its cells leave that open."""
    orders = _date_orders(decimal, dayfirst, False)
    with suppress(ValueError):
        column = _frames.with_native_type(column)
        return learn_column(column, str(column.name), "", decimal or "", orders)[0]
    return None


def learn_format(
    X: SamplesLike,
    *,
    kinds: Mapping[Any, str] | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    yearfirst: bool = False,
    rows: Array | None = None,
) -> tuple[TableFormat, list[Array]]:
    """Return the format of a table, and its columns as read. ``rows`` marks those that count.

    The other options are those of :class:`TableEncoder`.
    """
    frame = _frames.as_frame(X)
    names, labels = _name_columns(X, frame)
    asked, orders = _asked_kinds(kinds, names, labels), _date_orders(decimal, dayfirst, yearfirst)
    positions = np.arange(len(frame)) if rows is None else np.flatnonzero(rows)
    frame = frame if len(positions) == len(frame) else frame.iloc[positions]

    spellings, readings, strays, totals = [], [], {}, []
    for name, kind, (_, column) in zip(names, asked, frame.items(), strict=True):
        if kind == "ignored":
            spellings.append(Spelling(kind))
            readings.append(np.empty(0))
            continue
        column = _frames.with_native_type(column)
        totals += _frames.rows_called_total(column)
        spelling, values, is_stray = learn_column(column, name, kind, decimal or "", orders)
        if is_stray.any() and spelling.kind != "identifier":
            strays[name] = column, spelling, is_stray
        spellings.append(spelling)
        readings.append(values)

    by_kind = [(each.kind, values) for each, values in zip(spellings, readings, strict=True)]
    if names == labels:
        _frames.check_no_totals([v for kind, v in by_kind if kind == "number"], totals, positions)
    _report_strays(strays, [v for kind, v in by_kind if kind in ("number", "date")], positions)
    return TableFormat(names, labels, spellings), readings


def read_target(y: Any, spellings: list[Spelling] | None, decimal: str | None) -> tuple[Any, Any]:
    """Return a numeric target that may be held as text, and the spellings that it was read by."""
    cells = np.asarray(y := unwrap(y), dtype=object if isinstance(y, list | tuple) else None)
    if cells.dtype.kind not in "OU" or cells.ndim not in (1, 2) or not cells.size:
        return y, spellings
    columns = [pd.Series(column) for column in cells.astype(object).reshape(len(cells), -1).T]
    if spellings is None:
        found = (guess_from_text(column, "y", "number", decimal or "", []) for column in columns)
        spellings = [spelling or Spelling("number") for spelling in found]
    values = [each.read(column, "y") for each, column in zip(spellings, columns, strict=True)]
    return np.column_stack(values).reshape(cells.shape), spellings


def _asked_kinds(kinds: Mapping[Any, str] | None, names: list[str], labels: list[str]) -> list[str]:
    if not isinstance(kinds, Mapping | None):
        raise ValueError(f"kinds must map column names to kinds, but is {kinds!r}.")
    asked, name_of = {}, dict(zip(labels, names, strict=False))
    for key, kind in (kinds or {}).items():
        name = name_of.get(str(key), key)
        check_option("A key of kinds", name, names)
        check_option(f"kinds[{key!r}]", kind, KINDS)
        asked[name] = kind
    return [asked.get(name, "") for name in names]


def _report_strays(
    strays: dict[str, tuple[Any, Spelling, Array]], quantities: list[Array], positions: Array
) -> None:
    """Refuse a row with words in place of all its numbers, and warn of other odd cells."""
    lone = [is_stray for _, _, is_stray in strays.values() if is_stray.sum() <= 2]
    for row in np.flatnonzero(np.sum(lone, axis=0) >= 2) if lone else ():
        cells = {name: column.iloc[row] for name, (column, _, odd) in strays.items() if odd[row]}
        if all(np.isnan(values[row]) for values in quantities) and len(set(cells.values())) > 1:
            raise ValueError(
                f"The row at position {positions[row]} of X holds {cells!r:.200} in place of "
                "numbers, so it seems to be a units row, or a header below a title row. Drop it, "
                "as with read_csv(..., skiprows=[1])."
            )
    for name, (column, spelling, is_stray) in strays.items():
        found = spelling.describe_strays(column, name, is_stray, positions)
        hint = " If that is a units row or a header, drop it." * bool(is_stray[0])
        warnings.warn(
            f"{found}{hint} Such cells count as "
            f"missing. Correct them, or pass TableEncoder(kinds={{{name!r}: 'category'}}).",
            stacklevel=2,
        )
