"""This module validates the arguments of the public distance functions."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_array

from metriclearn._linalg import psd_factor
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import check_complete


def _factor(matrix: ArrayLike, n_features: int) -> Array:
    square = check_array(check_complete(matrix, "matrix"), dtype=np.float64, input_name="matrix")
    if square.shape != (n_features, n_features):
        raise ValueError(
            f"matrix must have shape ({n_features}, {n_features}), not {square.shape}. "
            "Pass get_mahalanobis_matrix(), not components_."
        )
    # A unit diagonal keeps the features of small weight accurate.
    scales = np.sqrt(np.abs(np.diag(square)))
    scales[scales == 0] = 1
    balanced = square / np.outer(scales, scales)
    factor = psd_factor((balanced + balanced.T) / 2)
    if np.abs(factor.T @ factor - balanced).max() > 1e-5:
        raise ValueError("matrix must be symmetric and positive semidefinite.")
    return factor * scales


def check_operands(
    first: SamplesLike, second: SamplesLike | None, matrix: ArrayLike | None
) -> tuple[Samples, Samples, np.dtype]:
    """Return two sets of rows whose Euclidean distance is the one asked for, and its dtype.

    Where ``second`` is None, both are the same object.
    """
    given = map(check_complete, [first] if second is None else [first, second])
    sets = [
        check_array(rows, accept_sparse="csr", dtype=[np.float64, np.float32]) for rows in given
    ]
    if sets[0].shape[1] != sets[-1].shape[1]:
        raise ValueError(
            f"The two sets of rows have {sets[0].shape[1]} and {sets[-1].shape[1]} features."
        )
    dtype = np.result_type(*(rows.dtype for rows in sets))
    if matrix is None:
        sets = [rows.astype(dtype, copy=False) for rows in sets]
    else:
        factor = _factor(matrix, sets[0].shape[1])
        centre = 0 if any(map(sparse.issparse, sets)) else sets[0].mean(axis=0, dtype=np.float64)
        sets = [(rows - centre) @ factor.T for rows in sets]
    largest = max(max(float(rows.max()), -float(rows.min())) for rows in sets)
    if largest > np.sqrt(float(np.finfo(sets[0].dtype).max) / (16 * sets[0].shape[1])):
        raise ValueError(
            f"Squared distances would overflow {sets[0].dtype}. Scale the features down."
        )
    return sets[0], sets[-1], dtype
