"""This module reads rows of numbers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array

from metriclearn._linalg import BLOCK_ENTRIES, dense
from metriclearn._threads import row_blocks
from metriclearn._typing import Array, Samples
from metriclearn._validation import check_complete
from metriclearn.deep._readers.samples import (
    BatchLoader,
    DatasetField,
    as_strings,
    check_finite,
    count,
)


def _check_table(samples: Any) -> Samples:
    samples = list(samples) if isinstance(samples, DatasetField) else samples
    return check_array(check_complete(samples), accept_sparse="csr", input_name="X")


@dataclass
class TableReader:
    """This reader standardises columns in float64, where a large offset costs no digits.

    Constant columns become 0.
    """

    means: Array
    scales: Array

    @classmethod
    def fit(cls, samples: Any) -> Self:
        table, scaler = _check_table(samples), StandardScaler()
        for block in row_blocks(table.shape[0], BLOCK_ENTRIES // table.shape[1]):
            with np.errstate(over="ignore", invalid="ignore"):
                scaler.partial_fit(dense(table[block]).astype(np.float64))
        if not np.isfinite(scaler.var_).all():
            raise ValueError("The squares of some features overflow. Scale the features down.")
        varies = scaler.var_ > (1e-13 * scaler.mean_) ** 2
        if not varies.any():
            raise ValueError("Every feature of X is constant, so there is no distance to learn.")
        return cls(scaler.mean_, varies / np.sqrt(np.where(varies, scaler.var_, 1)))

    def open(self, samples: Any) -> BatchLoader:
        table = _check_table(samples)
        if table.shape[1] != len(self.means):
            raise ValueError(f"X has {table.shape[1]} features, but the fit had {len(self.means)}.")
        return BatchLoader(
            table.shape[0],
            lambda rows: torch.from_numpy((dense(table[rows]) - self.means) * self.scales),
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
