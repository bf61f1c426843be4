"""Units from a user's groups, from copies and from pairs."""

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._typing import Array, Samples
from metriclearn._validation import unwrap
from metriclearn.constraints import linked_groups
from metriclearn.validation._copies import find_copies


def read_groups(groups: ArrayLike, n_rows: int) -> Array:
    """Number a user's groups, which may be names of any kind, in the order of their first rows."""
    import pandas as pd

    names = np.asarray(unwrap(groups), dtype=object)
    if names.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"groups must name the group of each of {n_rows} rows, but its shape is {names.shape}."
        )
    codes = pd.factorize(names.ravel())[0]
    if (codes < 0).any():
        raise ValueError(
            f"groups is missing for {np.count_nonzero(codes < 0)} rows, of which the first is at "
            f"position {codes.argmin()}. Give each such row a group, which may be one of its own."
        )
    if not codes.any():
        raise ValueError("groups names only one group, and holding one out needs at least two.")
    return codes


def join_units(first: Array, second: Array) -> Array:
    """Return the smallest units that part neither of the given ones, in the first one's order."""
    offset = first.max() + 1
    joined = linked_groups(np.column_stack([first, offset + second]), offset + second.max() + 1)
    return np.unique(joined[first], return_inverse=True)[1]


def join_groups(copies: Array, groups: Array) -> Array:
    """Return units that keep together the numbered groups, and the sets of copies."""
    joined = join_units(copies, groups)
    # Where equal rows chain most groups together, they are common values and no copies.
    return joined if 2 * joined.max() > groups.max() else groups


def find_units(X: Samples, groups: ArrayLike | None = None) -> Array:
    """Return units that keep together the given groups, and the copies and near copies of a row."""
    copies = find_copies(X)
    return copies if groups is None else join_groups(copies, read_groups(groups, X.shape[0]))


def distinct_rows(labels: Array, copies: Array) -> Array:
    """Return, in order, the first row of each set of copies within each class."""
    return np.sort(np.unique(np.column_stack([copies, labels]), axis=0, return_index=True)[1])


def pair_units(pairs: Array) -> Array:
    """Return units in which a pair that is listed again, in either order, has one number."""
    return np.unique(np.sort(pairs), axis=0, return_inverse=True)[1].ravel()
