"""The groups that a user names, and the columns that only repeat them."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from metriclearn._typing import Array
from metriclearn.tables._spelling import IDENTIFIER_NAME
from metriclearn.validation import read_groups

# One group is held out, and the metric learns to predict a second from a third.
LEAST_GROUPS = 3


def find_groups(
    groups: ArrayLike | str | None, frame: Any, weights: Array
) -> tuple[Array | None, list[str]]:
    """Number the groups, and list the labels of the columns that hold nothing but their names."""
    if groups is None:
        return None, []
    if isinstance(groups, str):
        if groups not in frame.columns:
            raise ValueError(
                f"groups={groups!r} is not a column of X, which has {list(frame.columns)!r:.200}. "
                "Pass a column's name, or the group of each row."
            )
        groups = frame[groups]
    codes = read_groups(groups, len(frame))
    if (n_groups := len(np.unique(codes[weights > 0]))) < LEAST_GROUPS:
        raise ValueError(
            f"groups names {n_groups} groups with any weight, and learning what carries over to a "
            f"new one needs at least {LEAST_GROUPS}. Pass smaller groups, or none."
        )
    firsts = np.unique(codes, return_index=True)[1]
    names = np.asarray(groups, dtype=object).ravel()[firsts].astype(str)

    def is_name(label: str, column: Any) -> bool:
        # An age may tell the patients apart too, so that alone is no reason to ignore a column.
        cells = column.iloc[firsts].to_numpy(object).astype(str)
        is_alike = IDENTIFIER_NAME.search(label) or (cells == names).all()
        return bool(is_alike) and np.array_equal(pd.factorize(column.astype(str))[0], codes)

    return codes, [str(label) for label, column in frame.items() if is_name(str(label), column)]
