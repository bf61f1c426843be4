"""Turning the columns of a table into numbers, times or categories."""

import re
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import unwrap
from metriclearn.tables import _text
from metriclearn.tables._coding import Spelling

IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])id$|^index$|^unnamed: \d+$)|[a-z]I[dD]$")
# So few numbers among other texts are labels, as in 1, 2, 3 and "4+".
MOST_NUMERIC_LABELS = 10
BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], "true"),
    **dict.fromkeys(["false", "f", "no", "n", "0"], "false"),
}


def split_columns(X: SamplesLike) -> list[Any]:
    """Return the columns of a pandas frame, a polars frame or an array, as pandas series."""
    X = unwrap(X)
    if hasattr(type(X), "get_columns"):  # its to_pandas would need pyarrow
        columns = [
            pd.Series(column.to_numpy(), dtype="category" if _is_categorical(column) else None)
            for column in X.get_columns()
        ]
    else:
        if not isinstance(X, pd.DataFrame):
            X = np.array(X, dtype=object) if isinstance(X, list | tuple) else X
            X = pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False), copy=False)
        columns = [column for _, column in X.items()]
    if not columns or not len(columns[0]):
        raise ValueError(f"X has the shape {X.shape}, but needs at least one row and one column.")
    if any(column.dtype.kind == "c" for column in columns):
        raise ValueError("Complex data not supported. Split each such column in two.")
    return [_with_native_type(column) for column in columns]


def _is_categorical(polars_column: Any) -> bool:
    return type(polars_column.dtype).__name__ in ("Categorical", "Enum")


def _with_native_type(column: Any) -> Any:
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if column.dtype == object:
        found = pd.api.types.infer_dtype(column)
        if found in ("floating", "integer", "mixed-integer-float", "decimal"):
            return column.where(column.notna(), np.nan).astype(float)
        if found == "timedelta":
            return pd.to_timedelta(column)
    return column


def _native_values(column: Any) -> Array | None:
    """Return the floats of a column that holds numbers, durations or times, and not text."""
    if column.dtype.kind in "iuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    if column.dtype.kind == "M" and "date32" not in str(column.dtype):
        return _text.seconds_since_1970(column)
    return None


def _is_identifier(name: str, values: Array) -> bool:
    """Only the name tells row numbers from a measurement whose values all differ, like a year."""
    values = values[np.isfinite(values)]
    is_named = bool(IDENTIFIER_NAME.search(name.strip()))
    return is_named and not (values % 1).any() and len(np.unique(values)) > 0.9 * len(values)


def _parse(texts: _text.Texts, name: str, spelling: Spelling) -> tuple[Array, Array, Spelling]:
    """Return each row's value, the rows that cannot be read, and what the texts have settled."""
    if spelling.kind == "date":
        values, day_first = _text.read_dates(texts.distinct, name, spelling.day_first)
        spelling = replace(spelling, day_first=day_first)
    else:
        values, mark = _text.read_numbers(texts.distinct, name, spelling.unit, spelling.decimal)
        spelling = replace(spelling, decimal=mark)
    is_stray = np.isnan(values) & (texts.distinct != "").to_numpy()
    return values[texts.codes], is_stray[texts.codes], spelling


def _as_levels(texts: _text.Texts, spelling: Spelling) -> Array:
    levels = texts.distinct.to_numpy()
    if spelling.kind == "boolean":
        levels = np.array([BOOLEANS.get(level, level) for level in levels], dtype=object)
    return levels[texts.codes]


def learn_column(column: Any, name: str, asked: Spelling) -> tuple[Array, Spelling]:
    """Read a training column, finding its kind unless that is asked for.

    The result holds floats for numbers and dates, and texts for categories and booleans.
    """
    if asked.kind == "ignored":
        return np.empty(0), asked
    values = _native_values(column)
    if values is not None and asked.kind != "category":
        found = "date" if column.dtype.kind == "M" else "number"
        if asked.kind == "date" != found:
            raise ValueError(f"Column {name!r} holds numbers. Convert it with pandas.to_datetime.")
        kind = asked.kind or ("identifier" if _is_identifier(name, values) else found)
        return values, replace(asked, kind=kind)

    texts = _text.read_texts(column)
    filled = texts.distinct[texts.distinct != ""]
    is_declared = asked.kind == "category" or (column.dtype == "category" and not asked.kind)
    if not is_declared and len(filled):
        rows_of_text = np.bincount(texts.codes)[filled.index]
        are_dates = rows_of_text @ _text.looks_like_date(filled) > rows_of_text.sum() / 2
        guess = replace(
            asked,
            kind=asked.kind or ("date" if are_dates else "number"),
            unit=_text.units_of(filled).mode()[0],
        )
        values, is_stray, guess = _parse(texts, name, guess)
        is_mostly_read = is_stray.sum() < rows_of_text.sum() / 2
        is_varied = len(np.unique(values[np.isfinite(values)])) > MOST_NUMERIC_LABELS
        if asked.kind or not is_stray.any() or (is_mostly_read and is_varied):
            if is_stray.any():
                warnings.warn(
                    f"{_describe_strays(column, name, guess.kind, is_stray)} Such cells count as "
                    f"missing. Correct them, or pass TableEncoder(kinds={{{name!r}: 'category'}}).",
                    stacklevel=2,
                )
            kind = "identifier" if not asked.kind and _is_identifier(name, values) else guess.kind
            return values, replace(guess, kind=kind, has_strays=bool(is_stray.any()))
    is_boolean = set(filled) <= set(BOOLEANS) and len(filled) > 0
    spelling = replace(asked, kind="boolean" if is_boolean else "category")
    return _as_levels(texts, spelling), spelling


def read_column(column: Any, name: str, spelling: Spelling) -> Array:
    """Read a column as its training column was read, or say why that cannot be done."""
    if spelling.kind in ("category", "boolean"):
        return _as_levels(_text.read_texts(column), spelling)
    values = _native_values(column)
    if values is None:
        values, is_stray, _ = _parse(_text.read_texts(column), name, spelling)
        if is_stray.any():
            found = _describe_strays(column, name, spelling.kind, is_stray)
            if not spelling.has_strays:
                raise ValueError(
                    f"{found} Write them as in the training rows, or leave them empty."
                )
            warnings.warn(f"{found} They count as missing, as in the fit.", stacklevel=2)
    elif (column.dtype.kind == "M") != (spelling.kind == "date") and not np.isnan(values).all():
        raise ValueError(
            f"Column {name!r} held {spelling.kind}s in fit, but now has the type {column.dtype}."
        )
    return values


def _describe_strays(column: Any, name: str, kind: str, is_stray: Array) -> str:
    first = int(is_stray.argmax())
    return (
        f"Column {name!r} holds {kind}s, but {is_stray.sum():,} of its cells cannot be read as "
        f"one, such as {column.iloc[first]!r:.60} at position {first}."
    )


def empty_rows(columns: list[Any]) -> Array:
    """Mark the rows that have no value at all, as spreadsheets often leave."""
    is_empty = np.full(len(columns[0]), len(columns) > 1)
    for column in columns:
        is_empty &= column.isna().to_numpy()
    return is_empty
