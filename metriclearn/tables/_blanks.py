"""Cells that tell the model nothing: a level that it has not seen, or a gap among numbers.

Where held-out rows had such cells, the calibration allows for them. Where they had none, as with a
column of patients' ids, a blank cell is a *surprise*, and takes away what its column contributes.
"""

from collections.abc import Iterator

import numpy as np

from metriclearn._typing import Array
from metriclearn.tables._coding import NumberCode
from metriclearn.tables._encoder import TableEncoder
from metriclearn.tables._text_coding import TextCode

# A new level is no surprise at all once this share of the held-out rows had one.
COMMON_SHARE = 0.2


def _levels(encoder: TableEncoder, rows: Array) -> Iterator[tuple[int, Array]]:
    """Yield the place of each column that has levels, and their 0/1 features."""
    for place, code in enumerate(encoder._codes):
        code = code.levels if isinstance(code, TextCode) else code
        if not isinstance(code, NumberCode) and len(code.levels):
            end = np.searchsorted(encoder.source_columns_, place, "right")
            yield place, rows[:, end - len(code.levels) : end]


def learn_surprises(encoder: TableEncoder, rows: Array, units: Array) -> Array:
    """Return for each column how surprising a blank cell is, from 0 to 1."""
    surprises = np.array(
        [
            float(isinstance(code, NumberCode) and code.n_ramps > 0 and not code.marks_gaps)
            for code in encoder._codes
        ]
    )
    for place, features in _levels(encoder, rows):
        having, levels = np.nonzero(features)
        n_units = np.bincount(np.unique(levels * len(rows) + units[having]) // len(rows))
        new_share = 1 - np.count_nonzero(n_units[levels] > 1) / len(rows)
        surprises[place] = max(1 - new_share / COMMON_SHARE, 0)
    return surprises


def blank_cells(encoder: TableEncoder, rows: Array, locations: Array) -> Array:
    """Mark the cells that have neither a location among the numbers nor a level."""
    is_blank = np.isnan(locations)
    for place, features in _levels(encoder, rows):
        is_blank[:, place] = ~features.any(axis=1)
    return is_blank
