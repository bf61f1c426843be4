"""This module reads rows of numbers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array

from metriclearn._linalg import BLOCK_ENTRIES, dense
from metriclearn._samples import count
from metriclearn._threads import row_blocks
from metriclearn._typing import Array, Samples
from metriclearn._validation import check_complete
from metriclearn.deep._readers.samples import (
    BatchLoader,
    DatasetField,
    as_strings,
    check_finite,
)


def _check_table(samples: Any) -> Samples:
    return check_array(check_complete(samples), accept_sparse="csr", input_name="X")


def _open_table(samples: Any) -> tuple[BatchLoader, int]:
    """Return a loader of dense rows, and their width. A Dataset's rows are read when needed."""
    if isinstance(samples, DatasetField):
        loader = BatchLoader(len(samples), lambda rows: _check_table([samples[r] for r in rows]))
        return loader, np.size(samples[0])
    table = _check_table(samples)
    return BatchLoader(table.shape[0], lambda rows: dense(table[rows])), table.shape[1]


@dataclass
class TableReader:
    """This reader standardises columns in float64, where a large offset costs no digits.

    Constant columns become 0.
    """

    means: Array
    scales: Array

    @classmethod
    def fit(cls, samples: Any) -> Self:
        (table, width), scaler = _open_table(samples), StandardScaler()
        for block in row_blocks(table.n_rows, BLOCK_ENTRIES // width):
            with np.errstate(over="ignore", invalid="ignore"):
                scaler.partial_fit(table.take(np.r_[block]).astype(np.float64))
        if not np.isfinite(scaler.var_).all():
            raise ValueError("The squares of some features overflow. Scale the features down.")
        varies = scaler.var_ > (1e-13 * scaler.mean_) ** 2
        if not varies.any():
            raise ValueError("Every feature of X is constant, so there is no distance to learn.")
        return cls(scaler.mean_, varies / np.sqrt(np.where(varies, scaler.var_, 1)))

    def open(self, samples: Any) -> BatchLoader:
        table, width = _open_table(samples)
        if width != len(self.means):
            raise ValueError(f"X has {width} features, but the fit had {len(self.means)}.")
        return BatchLoader(
            table.n_rows,
            lambda rows: torch.from_numpy((table.take(rows) - self.means) * self.scales),
        )


@dataclass
class PassthroughReader:
    """This reader gives a user's module its strings in a list, or its numbers in a tensor."""

    dtype: str

    def open(self, samples: Any) -> BatchLoader:
        if self.dtype == "str":
            strings = as_strings(samples)
            return BatchLoader(len(strings), lambda rows: [strings[row] for row in rows])
        if sparse.issparse(samples) or hasattr(samples, "columns"):
            samples = _check_table(samples)

        def take(rows: Array) -> torch.Tensor:
            is_array = hasattr(samples, "shape")
            values = dense(samples[rows]) if is_array else np.stack([samples[row] for row in rows])
            check_finite(values.astype(np.float64), rows)
            if self.dtype == "int64" and (values % 1).any():
                raise ValueError("The model was fitted on token numbers, but X holds fractions.")
            return torch.from_numpy(values.astype(self.dtype))

        return BatchLoader(count(samples), take)
