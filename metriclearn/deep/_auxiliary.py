"""This module reads auxiliary targets, and fits the linear heads that predict them."""

import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV

from metriclearn._typing import Array
from metriclearn._validation import check_option, is_missing, read_labels, unwrap
from metriclearn.deep._readers.samples import evenly_spaced_rows

KINDS = ("category", "number")
# Whole numbers are categories if they have at most this many values.
FEW_VALUES = 10
MOST_ROWS = 10_000

# A head has "weights" and "biases" for the shared features, and "classes" or else None.
Head = dict[str, Any]


class Target(NamedTuple):
    """A target has a number for each row, which is NaN in a gap, or its position in ``classes``."""

    values: Array
    classes: Array | None
    may_be_number: bool = False  # as 0 to 90 may be ages, or the codes of sites


class Auxiliary(NamedTuple):
    """These are the further targets of a fit, by name, and the weight of their loss."""

    targets: dict[Any, Target]
    weight: float


def _kind_of(column: Any, known: list[Any], has_gaps: bool) -> str:
    """Return "category", "number", or "either" for many whole numbers that look like codes."""
    is_categorical = hasattr(getattr(column, "dtype", None), "categories")
    if is_categorical or not all(isinstance(v, Real) and not isinstance(v, bool) for v in known):
        return "category"
    distinct = np.unique(np.array(known, float))
    # Gaps turn integers into floats, so only a complete column shows its type.
    if (distinct != distinct.round()).any() or (
        isinstance(known[0], float | np.floating) and not has_gaps
    ):
        return "number"
    if len(distinct) <= FEW_VALUES:
        return "category"
    count_up = 0 <= distinct[0] <= FEW_VALUES and distinct[-1] < 2 * len(distinct)
    return "either" if count_up and len(known) >= 3 * len(distinct) else "number"


def _read_target(column: Any, n_rows: int, kind: str | None) -> Target:
    if getattr(getattr(column := unwrap(column), "dtype", None), "kind", "O") in "mM":
        raise ValueError("Times must be converted to numbers or to categories.")
    cells = np.asarray(column, dtype=object)
    if cells.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"It must hold one value for each of {n_rows} rows, but its shape is {cells.shape}. "
            "For cross-validation, pass pandas.DataFrame(auxiliary), since scikit-learn splits a "
            "frame with the rows, and not a dict."
        )
    cells = cells.ravel()
    is_known = np.array([not (is_missing(cell) or str(cell).strip() == "") for cell in cells])
    if not (known := cells[is_known].tolist()):
        raise ValueError("Every value is missing.")
    values, classes = np.full(n_rows, np.nan), None
    if (kind := kind or _kind_of(column, known, not is_known.all())) != "number":
        classes, values[is_known] = read_labels(known)
    else:
        values[is_known] = known
        if not np.isfinite(values[is_known]).all():
            raise ValueError("It holds infinity. Mark a gap with NaN or None.")
    return Target(values, classes, kind == "either")


def read_targets(auxiliary: Any, n_rows: int, kinds: Any) -> dict[Any, Target]:
    """Read a mapping or a frame, of which each column is a target."""
    if auxiliary is None:
        return {}
    if not (isinstance(auxiliary, Mapping) or hasattr(auxiliary, "columns")):
        raise ValueError("auxiliary must be a dict or a frame, such as {'age': ages}.")
    names = list(getattr(auxiliary, "columns", auxiliary))
    if not isinstance(kinds := kinds or {}, Mapping) or kinds.keys() - set(names):
        raise ValueError(f"auxiliary_kinds must be a dict with keys from {names}, not {kinds!r}.")
    targets = {}
    for name in names:
        if name in kinds:
            check_option(f"auxiliary_kinds[{name!r}]", kinds[name], KINDS)
        try:
            targets[name] = _read_target(auxiliary[name], n_rows, kinds.get(name))
        except (TypeError, ValueError) as error:
            raise ValueError(f"In the auxiliary target {name!r}: {error}") from error
    return targets


def _rows_for(target: Target) -> Array:
    known = np.flatnonzero(~np.isnan(target.values))
    rows = known[evenly_spaced_rows(len(known), MOST_ROWS)]
    if target.classes is None:
        return rows
    return np.union1d(rows, known[np.unique(target.values[known], return_index=True)[1]])


def _are_ordered(features: Array, codes: Array) -> bool:
    """Say whether consecutive codes have similar features, by von Neumann's ratio."""
    means = np.array([features[codes == code].mean(axis=0) for code in range(int(codes.max()) + 1)])
    along = np.linalg.svd(means - means.mean(axis=0), full_matrices=False).U[:, 0]
    # In a random order the ratio is 1, with a deviation of about 1 / sqrt(n).
    return bool(np.square(np.diff(along)).sum() / 2 < 1 - 2.5 / np.sqrt(len(along)))


def _fit_head(features: Array, values: Array, target: Target) -> Head:
    classes = target.classes
    if classes is not None and target.may_be_number and _are_ordered(features, values):
        values, classes = classes[values.astype(np.intp)].astype(float), None
    means = features.mean(axis=0, dtype=np.float64)
    scale = np.sqrt(features.var(axis=0).mean()) or 1.0
    features = (features - means) / scale
    if np.ptp(values) == 0:
        weights, biases = np.zeros((1, len(means))), values[:1]
    elif classes is None:
        ridge = RidgeCV(len(means) * np.logspace(-4, 2, 7)).fit(features, values[:, None])
        weights, biases = ridge.coef_.reshape(1, -1), ridge.intercept_
    else:
        with warnings.catch_warnings(action="ignore"):  # of many classes, or of the last digits
            model = LogisticRegression(C=30 / len(means), tol=1e-3)
            model.fit(features.astype(np.float32), values.astype(np.intp))
        # Two classes have one row of weights, which is that of the second.
        n_absent = len(classes) - len(model.coef_)
        weights = np.pad(model.coef_, ((n_absent, 0), (0, 0)))
        biases = np.pad(model.intercept_, (n_absent, 0))
    weights = weights / scale
    return {"weights": weights, "biases": biases - weights @ means, "classes": classes}


def fit_heads(targets: dict[Any, Target], features_of: Callable[[Array], Array]) -> dict[Any, Head]:
    """Fit each head to the trained network's features.

    The heads of training are no use here. They stop when the network does, which may be at once,
    and they saw augmented samples, in which a flip may have changed the target.
    """
    chosen = list(map(_rows_for, targets.values()))
    features = features_of(rows := np.unique(np.concatenate(chosen)))
    return {
        name: _fit_head(features[rows.searchsorted(own)], target.values[own], target)
        for (name, target), own in zip(targets.items(), chosen, strict=True)
    }


def kind_of_head(head: Head) -> str:
    return "number" if head["classes"] is None else "category"


def predict(head: Head, features: Array) -> Array:
    scores = features @ head["weights"].T + head["biases"]
    return scores[:, 0] if head["classes"] is None else head["classes"][scores.argmax(axis=1)]
