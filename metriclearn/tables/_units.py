"""Which training rows depend on each other, and so are held out together."""

from typing import NamedTuple

import numpy as np

from metriclearn._linalg import content_keys
from metriclearn._typing import Array
from metriclearn.validation import find_copies, join_groups

# Copies agree on the target, to within this share of its variance.
AGREEMENT = 0.02
# If more of the repeated rows than this disagree, then the rest agree by chance.
MOST_DISAGREEING = 0.25
# Fewer sets of copies than this are rather the cells of a table with few distinct rows.
LEAST_UNITS = 6


class Arrangement(NamedTuple):
    """The rows to fit, in an order set by their content.

    ``places`` says where each given row went, with -1 for a weight of 0. ``units`` gives the kept
    rows that depend on each other the same number.
    """

    kept: Array
    places: Array
    units: Array


def _agreeing_copies(rows: Array, y: Array) -> Array:
    """Number the sets of copies. Equal rows whose targets differ are separate cases."""
    units, each = find_copies(rows), np.arange(len(rows))
    sizes = np.bincount(units)
    is_mixed = np.zeros(len(sizes), bool)
    for column in y.T:
        if column.dtype.kind == "f":  # ranks, so that a wild value does not set the tolerance
            column = np.searchsorted(np.sort(column), column) / len(column)
        gaps = column - (np.bincount(units, column) / sizes)[units]
        tolerance = AGREEMENT * column.var() if column.dtype.kind == "f" else 0
        is_mixed |= np.bincount(units, gaps**2) / sizes > tolerance
    if (
        len(sizes) < LEAST_UNITS
        or sizes[is_mixed].sum() > MOST_DISAGREEING * sizes[sizes > 1].sum()
    ):
        return each
    return np.where(is_mixed[units], len(sizes) + each, units)


def arrange(
    rows: Array, unedited: Array, y: Array, weights: Array, groups: Array | None
) -> Arrangement:
    """Find the units among the ``unedited`` rows, and merge the exact copies within each."""
    keys = weights, *(() if groups is None else [groups]), content_keys(y), content_keys(rows)
    order = np.lexsort(keys)
    order = order[weights[order] > 0]
    units = _agreeing_copies(unedited[order], y[order])
    if groups is not None:
        units = join_groups(units, np.unique(groups[order], return_inverse=True)[1])
    is_kept = np.r_[True, np.diff(units) != 0]
    ties = np.flatnonzero(~is_kept)
    for table in (rows, y):
        is_kept[ties] |= (table[order[ties]] != table[order[ties - 1]]).any(axis=1)
    places = np.full(len(rows), -1)
    places[order] = np.cumsum(is_kept) - 1
    _, firsts, units = np.unique(units[is_kept], return_index=True, return_inverse=True)
    return Arrangement(order[is_kept], places, np.argsort(np.argsort(firsts))[units])
