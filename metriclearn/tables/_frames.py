"""Any table as a pandas frame, and the signs that a file was read from the wrong line."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import unwrap
from metriclearn.tables._cells import clean

# What pandas and polars call a column with no header.
UNNAMED = re.compile(r"Unnamed: [1-9]\d*|_duplicated_\d+|")
SEPARATOR = r"[;\t|]|,\S"
TOTALS = [
    case(word) + ending
    for word in ("total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt")
    for case in (str.lower, str.upper, str.title, str.capitalize)
    for ending in ("", ":", " ")
]


def is_records(X: Any) -> bool:
    return isinstance(X, list | tuple) and len(X) > 0 and all(isinstance(r, Mapping) for r in X)


def has_labels(X: Any) -> bool:
    return hasattr(X, "columns") or is_records(X)


def as_frame(X: SamplesLike) -> Any:
    """Return a pandas or polars frame, an Arrow table, a list of dicts or an array as a frame."""
    X = unwrap(X)
    polars, arrow = sys.modules.get("polars"), sys.modules.get("pyarrow")
    if polars and isinstance(X, polars.DataFrame):  # its to_pandas would need pyarrow
        X = pd.DataFrame({column.name: _from_polars(column, polars) for column in X.get_columns()})
    elif arrow and isinstance(X, arrow.Table):
        X = X.to_pandas()
    elif is_records(X):
        X = pd.DataFrame(list(map(dict, X)), dtype=object)
    elif not isinstance(X, pd.DataFrame):
        labels = getattr(X, "columns", None)
        X = np.array(X, dtype=object) if isinstance(X, list | tuple) else X
        X = check_array(X, dtype=None, ensure_all_finite=False)
        X = pd.DataFrame(X, columns=labels, copy=False)
    if X.empty:
        raise ValueError(f"X has the shape {X.shape}, but needs at least one row and one column.")
    if any(dtype.kind == "c" for dtype in X.dtypes):
        raise ValueError("Complex data not supported. Split each such column in two.")
    return X


def _from_polars(column: Any, polars: Any) -> Any:
    dtype = column.dtype
    if isinstance(dtype, polars.Categorical | polars.Enum):
        return pd.Series(column.to_list(), dtype="category")
    if isinstance(dtype, polars.Datetime) and dtype.time_zone:
        return pd.Series(column.to_numpy()).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if dtype.is_float() or dtype.is_temporal():
        return pd.Series(column.to_numpy())
    return pd.Series(column.to_list())


def with_native_type(column: Any) -> Any:
    """Give a column of Arrow values, periods or Python objects the NumPy type that it has."""
    if isinstance(column.dtype, pd.ArrowDtype):
        column = column.array.__arrow_array__().to_pandas()
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if column.dtype == object:
        found = pd.api.types.infer_dtype(column)
        if found in ("floating", "integer", "mixed-integer-float", "decimal"):
            return pd.to_numeric(column.where(column.notna(), np.nan))
        if found == "timedelta":
            return pd.to_timedelta(column)
    return column


def find_columns(frame: Any, labels: list[str], may_lack: bool) -> Any:
    """Return the columns with the given labels, whose case and spacing may have changed."""
    given = list(map(str, frame.columns))
    if given == labels:
        return frame
    others = {clean(label): place for place, label in enumerate(given) if label not in labels}
    exact = {label: place for place, label in enumerate(given)}
    places = [exact.get(label, others.get(clean(label), -1)) for label in labels]
    missing = [label for label, place in zip(labels, places, strict=True) if place < 0]
    unknown = [label for place, label in enumerate(given) if place not in places]
    if missing and (unknown or not may_lack):
        check_header(frame)
        raise ValueError(
            f"X lacks the columns {missing!r:.200} of the fit."
            + f" It has {unknown!r:.200} instead." * bool(unknown)
        )
    check_unique([label for label in given if label in labels])
    return frame.set_axis(range(len(given)), axis=1).reindex(columns=places)


def check_unique(labels: list[str]) -> None:
    if (is_repeat := pd.Index(labels).duplicated()).any():
        raise ValueError(f"X has several columns named {labels[is_repeat.argmax()]!r}.")


def check_header(frame: Any) -> None:
    """Refuse a frame that was read with the wrong separator, or from a line above its header."""
    labels = [str(label) for label in frame.columns]
    if clean(labels[0]).startswith("sep="):
        raise ValueError(
            f"The header of X is the line {labels[0]!r:.20}, which names the file's separator. "
            "Read the file with skiprows=1, and with that separator as sep."
        )
    is_split = isinstance(frame.index, pd.MultiIndex) and not any(frame.index.names)
    # read_csv puts the fields that a row has too many into the index.
    if len(labels) == 1 and re.search(SEPARATOR, labels[0]):
        cells = frame.iloc[:, 0].dropna().astype(str)
        if frame.index.dtype.kind == "O" or cells.str.contains(SEPARATOR).all():
            raise ValueError(
                f"X has the single column {labels[0]!r:.80}. If X came from a file, check the "
                "separator that it was read with, and skip any title row."
            )
    is_unnamed = np.array([bool(UNNAMED.fullmatch(label)) for label in labels])
    is_unnamed &= np.array([dtype.kind == "O" for dtype in frame.dtypes])
    if is_unnamed.any():
        is_filled = frame.notna().any().to_numpy()
        is_split = is_unnamed[is_filled].mean() >= 0.5
    elif len(labels) > 1 or frame.dtypes.iloc[0].kind != "O":
        return
    if is_split:
        raise ValueError(
            f"Most columns of X have no name, so its header {labels[0]!r:.60} seems to be a title "
            "row. Skip the lines above the real header, as with read_csv(..., skiprows=1)."
        )


def rows_called_total(column: Any) -> list[int]:
    """Return the row of a cell such as "Total", unless several make it a level like any other."""
    rows = np.flatnonzero(column.isin(TOTALS)).tolist() if column.dtype.kind == "O" else []
    return rows if len(rows) == 1 else []


def check_no_totals(numbers: list[Array], named: list[int], positions: Array) -> None:
    """Refuse a row that is called a total and tops the numbers, or a last row that sums them."""
    for row in {len(positions) - 1, *named}:
        is_named, votes = row in named, []
        for values in numbers:
            if np.isfinite(value := values[row]):
                rest = np.delete(values, row)
                rest = rest[np.isfinite(rest) & (rest != 0)]
                is_top = abs(value) > np.abs(rest).max(initial=0) * (1 if is_named else 2)
                is_sum = (
                    is_top and len(rest) > 5 and np.isclose(value / len(rest), rest.mean(), 1e-5, 0)
                )
                votes.append(is_top if is_named else is_sum)
        if 2 * sum(votes) >= max(len(votes), not is_named):
            raise ValueError(
                f"The row at position {positions[row]} of X seems to be a totals row. Drop it from "
                "X and y, as with read_csv(..., skipfooter=1)."
            )


def empty_rows(frame: Any) -> Array:
    """Mark the rows that have no value at all, as spreadsheets often leave."""
    return frame.isna().to_numpy().all(axis=1) & (frame.shape[1] > 1)
