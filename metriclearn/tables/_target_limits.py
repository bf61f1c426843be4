"""Wild values of a numeric target, and the bounds that it keeps to."""

from typing import Any

import numpy as np
from sklearn.model_selection import cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from metriclearn._typing import Array
from metriclearn.tables._strays import beyond_a_gap

# Wild values lie beyond the others by this many times the others' whole range.
WILD_GAP = 3
# An extreme value that this share of the rows have, and at least this many, is a bound.
PILE_SHARE, LEAST_PILE = 0.02, 5


def _is_explained(rows: Array, is_wild: Array) -> bool:
    """Say whether the columns tell which rows these are, as they would for mansions among flats."""
    if is_wild.sum() < 3:
        return False
    wild, others = np.flatnonzero(is_wild), np.flatnonzero(~is_wild)
    sample = np.r_[wild[:: 1 + len(wild) // 200], others[:: 1 + len(others) // 2000]]
    tree = DecisionTreeClassifier(max_depth=3, random_state=0)
    found = cross_val_predict(tree, rows[sample], is_wild[sample], cv=3)
    return 3 * np.sum(found & is_wild[sample]) >= max(found.sum(), is_wild[sample].sum())


def find_wild_rows(rows: Array, y: Array, weights: Array) -> Array:
    """Return the rows with a wild target that the encoded ``rows`` do not account for."""
    used, wild = np.flatnonzero(weights > 0), np.zeros(len(y), bool)
    for column in y[used].T:
        is_wild = beyond_a_gap(column, WILD_GAP)
        if is_wild.any() and not _is_explained(rows[used], is_wild):
            wild[used[is_wild]] = True
    return np.flatnonzero(wild)


def find_range(asked: Any, y: Array, is_early: Array | bool = True) -> Array:
    """Return a lower and an upper bound for each output, as the parameter ``target_range`` asks.

    A pile with no early row in it is no bound, but the latest step of a target that moves on.
    """
    if isinstance(asked, str) and asked == "auto":
        found = [(_lower_bound(each, is_early), -_lower_bound(-each, is_early)) for each in y.T]
        return np.array(found) + 0.0
    message = f"target_range must be 'auto', None or a pair such as (0, None), not {asked!r}."
    try:
        low, high = (None, None) if asked is None else asked
        bounds = np.array(
            [-np.inf if low is None else low, np.inf if high is None else high], float
        )
    except (TypeError, ValueError) as error:
        raise ValueError(message) from error
    if bounds.shape != (2,) or not bounds[0] < bounds[1]:
        raise ValueError(message)
    if y.min() < bounds[0] or y.max() > bounds[1]:
        raise ValueError(f"y runs from {y.min():g} to {y.max():g}, past target_range={asked!r}.")
    return np.tile(bounds, (y.shape[1], 1))


def _lower_bound(values: Array, is_early: Array | bool) -> float:
    """Return the value at which rows pile up, or else 0 or -1 if no value is below that."""
    least, most = values.min(), values.max()
    is_least = values == least
    if is_least.sum() >= max(LEAST_PILE, PILE_SHARE * len(values)) and (is_least & is_early).any():
        return least
    if least >= 0:
        return 0.0
    # Shares that come close to 1, seen from the other side.
    return -1.0 if most <= 0 and -1 <= least <= -0.9 else -np.inf
