"""Classes and numbers as the targets of a kernel machine."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_array

from metriclearn._linalg import dense
from metriclearn._typing import Array
from metriclearn._validation import check_complete, encode_labels, read_labels, unwrap
from metriclearn.kernel_machine._ridge import Targets

# The one-hot classes may take 1 GiB.
MOST_TARGET_ENTRIES = 2**28


def holds_classes(y: ArrayLike | None) -> bool:
    """Tell classes from numbers. Whole numbers are classes if they are few, or look like codes."""
    values = np.asarray(unwrap(y))
    if values.dtype == object and all(isinstance(value, int | float) for value in values.flat):
        values = values.astype(float)
    if values.dtype.kind not in "iuf":
        return True
    distinct, counts = np.unique(values, return_counts=True)
    if (distinct != np.floor(distinct)).any():
        return False
    return len(distinct) <= 10 or (counts.min() > 1 and (np.diff(distinct) == 1).all())


def read_numbers(y: ArrayLike | None, n_rows: int) -> Array:
    """Return a finite float array with a row for each row of X, in one or two dimensions."""
    if y is None:
        raise ValueError("Fitting requires y to be passed, but the target y is None.")
    try:
        numbers = check_array(
            check_complete(y, "y"), dtype=np.float64, ensure_2d=False, input_name="y"
        )
    except ValueError as error:
        raise ValueError(f"y must hold a finite number for each row. {error}") from error
    if len(numbers) != n_rows:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {n_rows} and {len(numbers)}."
        )
    return numbers


def read_classes(y: ArrayLike | None, n_rows: int) -> tuple[list[Array], Array]:
    """Return the classes of each output, and the rows' positions among them, a column each."""
    labels: Any = dense(y) if sparse.issparse(y) else unwrap(y)
    if np.asarray(labels).ndim != 2 or np.asarray(labels).shape[1] < 2:
        outputs = [encode_labels(labels, n_rows)]
    else:
        is_frame = hasattr(labels, "columns")
        columns = [labels[name] for name in labels.columns] if is_frame else np.asarray(labels).T
        outputs = [read_labels(column, n_rows) for column in columns]
    return [classes for classes, _ in outputs], np.column_stack([codes for _, codes in outputs])


def class_targets(codes: Array, n_classes: Array, weights: Array) -> Targets:
    if len(codes) * n_classes.sum() > MOST_TARGET_ENTRIES:
        raise ValueError(
            f"{len(codes):,} rows of {n_classes.sum():,} classes are past the limit of 1 GiB for "
            "their indicators. Merge rare classes, or use LMNNClassifier."
        )
    values = np.zeros((len(codes), n_classes.sum()), np.float32)
    np.put_along_axis(values, codes + np.cumsum(n_classes) - n_classes, 1, axis=1)
    return Targets(values, _relative(weights), n_classes)


def target_moments(numbers: Array, weights: Array) -> tuple[Array, Array]:
    """Return each output's mean, and its deviation or 1 if it is constant."""
    mean = numbers[0] + np.average(numbers - numbers[0], axis=0, weights=weights)
    # Squares of the numbers themselves could overflow or vanish.
    reach = np.abs(numbers - mean).max(axis=0)
    ratios = (numbers - mean) / np.where(reach > 0, reach, 1)
    deviation = reach * np.sqrt(np.average(ratios**2, axis=0, weights=weights))
    return mean, np.where(deviation > 0, deviation, 1)


def number_targets(numbers: Array, weights: Array) -> Targets:
    mean, deviation = target_moments(numbers, weights)
    return Targets(((numbers - mean) / deviation).astype(np.float32), _relative(weights), None)


def _relative(weights: Array) -> Array:
    """Scale weights to a mean of 1, and keep the ridge over a weight within float32."""
    return np.maximum(weights / weights.mean(), 1e-10).astype(np.float32)
