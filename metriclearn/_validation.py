"""This module checks parameters, data and constraints, with errors that name the cause."""

import math
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_random_state, column_or_1d

from metriclearn._lazy import in_fixed_order
from metriclearn._typing import Array


def check_number(
    name: str, value: Any, *, low: float = 0, high: float = math.inf, allow_low: bool = False
) -> None:
    """Require ``low < value < high``, which also refuses NaN."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and (low < value < high or (allow_low and value == low))):
        lower = f"of at least {low}" if allow_low else f"above {low}"
        upper = f" and below {high}" if high < math.inf else ""
        raise ValueError(f"{name} must be a finite number {lower}{upper}, not {value!r}.")


def check_count(name: str, value: Any, *, allow_none: bool = False) -> None:
    if value is None and allow_none:
        return
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        either = "None or " if allow_none else ""
        raise ValueError(f"{name} must be {either}a positive integer, not {value!r}.")


def check_option(name: str, value: Any, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, Integral | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def check_flag_or_auto(name: str, value: Any) -> None:
    if value not in (True, False, "auto"):
        raise ValueError(f"{name} must be True, False or 'auto', not {value!r}.")


def make_generator(random_state: Any) -> np.random.Generator:
    """Turn any ``random_state`` into a generator, without using NumPy's global state."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return np.random.default_rng(random_state)
    return np.random.default_rng(check_random_state(random_state).randint(2**31, size=4))


@contextmanager
def unchanged_on_error(estimator: object) -> Iterator[None]:
    """Put an estimator's attributes back if a fit fails or is interrupted."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise


def is_missing(value: Any) -> bool:
    try:
        return value is None or value is np.ma.masked or bool(value != value)
    except TypeError:  # pandas.NA refuses to be a truth value
        return True
    except ValueError:  # so does an array
        return False


def _needs_unwrapping(values: Any) -> bool:
    return isinstance(values, np.ma.MaskedArray) or hasattr(type(values), "requires_grad")


def unwrap(values: Any) -> Any:
    """Convert the containers that ``np.asarray`` misreads, and return any other as it is.

    A torch tensor becomes an array, whatever its device, precision or gradient. A masked entry
    becomes NaN, or None if it is no number. The Decimal columns of a polars frame become floats.
    A Dask collection is computed, and refused if its order would be another the next time.
    """
    values = in_fixed_order(values)
    if isinstance(values, list | tuple) and any(map(_needs_unwrapping, values)):
        return (list if isinstance(values, list) else tuple)(map(unwrap, values))
    if isinstance(values, np.ma.MaskedArray):
        if not np.ma.is_masked(values):
            return values.data
        if values.dtype.kind in "biuf":
            return np.where(values.mask, np.nan, values.data)
        return np.where(values.mask, np.array(None), values.data.astype(object))
    if _needs_unwrapping(values):
        is_short_float = values.is_floating_point() and values.element_size() < 4
        return (values.float() if is_short_float else values).to_dense().numpy(force=True)
    if hasattr(type(values), "get_columns"):
        return values.cast({dtype: float for dtype in values.dtypes if dtype.is_decimal()})
    return values


def check_complete(values: Any, name: str = "X") -> Any:
    """Unwrap numeric input, and refuse the missing values that are spelled other than NaN.

    ``check_array`` drops a mask, reads NaT as a number and fails obscurely on ``pandas.NA``. The
    result is meant for ``check_array`` or ``validate_data``, so a frame stays a frame.
    """
    was_masked = isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)
    values = unwrap(values)
    if isinstance(values, list | tuple):
        values = np.asarray(values)
    if hasattr(type(values), "isna"):
        dtypes = values.dtypes if values.ndim == 2 else [values.dtype]
        missing = np.asarray(any(dtype.kind in "ObmM" for dtype in dtypes) and values.isna())
    elif isinstance(values, np.ndarray) and values.dtype == object:
        missing = np.vectorize(is_missing, otypes=[bool])(values)
    elif isinstance(values, np.ndarray) and (was_masked or values.dtype.kind in "mM"):
        missing = np.isnan(values)
    else:
        return values
    if missing.any():
        raise ValueError(
            f"{name} has a missing value (masked, None, NA, NaT or NaN) at position "
            f"{np.argwhere(missing)[0].tolist()}. Drop those rows, or fill them in, for example "
            "with SimpleImputer."
        )
    return values


def has_gaps_or_text(values: Any) -> bool:
    """Tell whether a table has missing values, text or dates."""
    values = values.tocoo().data if sparse.issparse(values) else unwrap(values)
    cells = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if cells.dtype != object:
        return cells.dtype.kind in "SUmM" or bool(np.isnan(cells).any())
    return any(isinstance(x, str | date | time | timedelta) or is_missing(x) for x in cells.flat)


def read_labels(y: ArrayLike | None, n_samples: int | None = None) -> tuple[Array, Array]:
    """Return the sorted classes, and each row's position among them."""
    if y is None:
        raise ValueError("Fitting requires y to be passed, but the target y is None.")
    labels = np.asarray(y := unwrap(y))
    if labels.dtype.kind in "USf" and isinstance(y, list | tuple):
        # A common type can merge labels: NumPy turns 1 into "1", and NaN into "nan".
        exact = np.asarray(y, dtype=object)
        labels = labels if labels.tolist() == exact.tolist() else exact
    if labels.ndim == 0 or labels.size != len(labels):
        raise ValueError(
            f"y should be a 1d array with one class label per row, but its shape is "
            f"{labels.shape}. Multi-label targets are not supported."
        )
    labels = column_or_1d(labels, warn=True)
    if n_samples is not None and len(labels) != n_samples:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {n_samples} and {len(labels)}."
        )
    if labels.dtype == object:
        has_missing = any(map(is_missing, labels))
    else:
        has_missing = labels.dtype.kind in "fmM" and not np.isfinite(labels).all()
    if has_missing:
        raise ValueError(
            "y contains missing labels (masked, None, NA, NaN or inf). Drop or label those rows."
        )
    try:
        classes, codes = np.unique(labels, return_inverse=True)
    except TypeError as error:
        kinds = " and ".join(sorted({type(label).__name__ for label in labels}))
        raise ValueError(
            f"y mixes kinds of label: {kinds}. Use only strings or only numbers."
        ) from error
    if any(isinstance(c, float | np.floating | Decimal) and float(c) % 1 for c in classes):
        raise ValueError("Unknown label type: y is continuous. Pass class labels, or bin it.")
    return classes, codes


def encode_labels(y: ArrayLike | None, n_samples: int | None = None) -> tuple[Array, Array]:
    """Return the sorted classes and each row's code, and require at least two classes."""
    classes, codes = read_labels(y, n_samples)
    if len(classes) < 2:
        count = "1 class" if len(classes) else "no class"
        raise ValueError(f"y has {count}, and learning a distance needs at least two.")
    is_placeholder = np.array([isinstance(label, Real) and label == -1 for label in classes])
    if len(classes) > 2 and is_placeholder[codes].mean() > 0.5:
        warnings.warn(
            "Most labels are -1, which is learned as an ordinary class. If it marks unlabelled "
            "rows, fit on the others only, or wrap a pipeline in SelfTrainingClassifier.",
            stacklevel=4,
        )
    return classes, codes


def read_rows(name: str, rows: ArrayLike, n_rows: float, lowest: int = 0) -> Array:
    """Validate row numbers, in an array of any shape."""
    numbers = np.asarray(check_complete(rows, name))
    kind = numbers.dtype.kind
    if kind not in "iuf" or (kind == "f" and (numbers != np.floor(numbers)).any()):
        raise ValueError(f"{name} must be whole row numbers, not ids, flags, fractions or NaN.")
    if (outside := numbers[(numbers < lowest) | (numbers >= n_rows)]).size:
        raise ValueError(
            f"{name} include the index {outside[0]}, which is out of range: "
            f"the rows are numbered 0 to {n_rows - 1}."
        )
    return numbers.astype(np.intp, copy=False)


def check_indices(name: str, indices: ArrayLike, n_columns: int, n_samples: int) -> Array:
    """Validate a table of row indices, since the compiled loops do not check bounds."""
    array = np.asarray(check_complete(indices, name))
    if array.ndim != 2 or array.shape[1] != n_columns or len(array) == 0:
        raise ValueError(
            f"{name} must be row indices into X, of shape (m, {n_columns}) with m >= 1, "
            f"but its shape is {array.shape}."
        )
    return read_rows(f"The entries of {name}", array, n_samples)


def check_pair_labels(same: ArrayLike, n_pairs: int, name: str = "same") -> Array:
    """Turn booleans, 0/1 or -1/+1 into booleans."""
    labels = np.asarray(check_complete(same, name))
    if labels.shape != (n_pairs,):
        raise ValueError(f"{name} must hold a label for each of {n_pairs} pairs: {labels.shape}.")
    is_similar = labels == 1
    others = labels[~is_similar]
    if not ((others == 0).all() or (others == -1).all()):
        raise ValueError(f"{name} must hold booleans, 0 and 1, or -1 and +1, where 1 is similar.")
    return is_similar


def check_weights(sample_weight: ArrayLike | None, count: int, noun: str = "constraint") -> Array:
    """Return one finite, non-negative weight for each constraint or row, by default 1."""
    if sample_weight is None:
        return np.ones(count)
    weights = np.asarray(check_complete(sample_weight, "sample_weight"), dtype=np.float64)
    if weights.shape != (count,):
        raise ValueError(
            f"sample_weight must hold one weight for each of {count} {noun}s, "
            f"but its shape is {weights.shape}."
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all()):
        raise ValueError("sample_weight must be finite and not negative.")
    if not weights.any():
        raise ValueError(f"sample_weight is zero for every {noun}, so none is left.")
    return weights
