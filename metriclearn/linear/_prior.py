"""The diagonal matrix towards which ``alpha`` pulls a learned metric."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from metriclearn._linalg import cholesky, column_moments, dense
from metriclearn._threads import Workers
from metriclearn._typing import Array, Samples
from metriclearn._validation import check_option
from metriclearn.constraints._classes import ClassRanges
from metriclearn.distances._neighbors import own_rows, search_neighbors
from metriclearn.linear._working_basis import MOST_DIMENSIONS

PRIORS = ("auto", "diagonal", "isotropic")
# A feature's median counts as a common value if this share of the rows hold it.
COMMON_SHARE = 0.4


def check_prior(prior: Any) -> None:
    if np.ndim(prior) != 2:
        check_option("prior", prior, PRIORS)


def prior_factor(prior: Any, n_features: int) -> Array:
    """Return the upper triangular R for which a given prior matrix is RᵀR."""
    matrix = check_array(prior, dtype=np.float64, input_name="prior")
    is_square = matrix.shape == (n_features, n_features)
    is_symmetric = is_square and np.abs(matrix - matrix.T).max() <= 1e-6 * np.abs(matrix).max()
    if not is_symmetric or (upper := cholesky(matrix)) is None:
        raise ValueError(
            f"prior must be a symmetric, positive definite matrix of side {n_features}."
        )
    return upper


def feature_variances(X: Samples) -> Array:
    """Return the variances, or refuse features from which no distance can be learned."""
    variances = column_moments(X)[1]
    if not variances.max() < 1e280:
        raise ValueError("The squares of some features overflow float64. Scale the features down.")
    if not variances.any():
        raise ValueError("Every feature of X is constant, so there is no distance to learn.")
    return variances


def feature_spreads(X: Samples, variances: Array) -> Array:
    """Return each feature's standard deviation, or a wider spread if one value fills much of it.

    A rare category has a tiny deviation, and dividing by it would let that category outweigh all
    other features. Such a feature's spread is the root mean square distance from its common value,
    among the rows that hold another. So a 0/1 column stays as it is.
    """
    n_rows, n_features = X.shape
    sample = X[:: max(1, n_rows // 1000)]
    if sparse.issparse(X):
        n_stored, medians = np.bincount(X.indices, minlength=n_features), np.zeros(n_features)
        filled = np.flatnonzero(n_stored >= n_rows / 2)
        medians[filled] = np.quantile(dense(sample[:, filled]), 0.5, axis=0, method="lower")
        n_others = np.bincount(X.indices, X.data != medians[X.indices], n_features)
        n_others += (n_rows - n_stored) * (medians != 0)
    else:
        medians = np.quantile(sample, 0.5, axis=0, method="lower")
        n_others = np.count_nonzero(medians != X, axis=0)
    has_common_value = (n_others <= min((1 - COMMON_SHARE) * n_rows, n_rows - 2)) & (variances > 0)
    squares = n_rows * (variances + (X.mean(axis=0) - medians) ** 2) / n_others.clip(min=1)
    return np.sqrt(np.where(has_common_value, squares, variances))


def _neighbour_errors(
    X: Samples, scales: Array, known: ClassRanges | Array, workers: Workers
) -> Array:
    """Measure, on a sample of rows, how far three nearest neighbours differ in class or target."""
    n_rows, kept = X.shape[0], np.flatnonzero(scales)
    scaled = (X if scales.all() else X[:, kept]) * scales[kept]
    scaled = scaled.tocsr() if sparse.issparse(scaled) else scaled
    asked = np.arange(0, n_rows, -(-n_rows // 600))
    skipped = own_rows(n_rows)[asked]
    _, nearest = search_neighbors(scaled, scaled[asked], min(3, n_rows - 1), skipped, workers)
    if not isinstance(known, ClassRanges):
        return np.abs(known[nearest] - known[asked, None]).sum(axis=1)
    class_starts = known.of_each_row()[:, 0]
    return (class_starts[nearest] != class_starts[asked, None]).sum(axis=1)


def prior_scales(
    X: Samples, prior: str, known: ClassRanges | Array | None, workers: Workers
) -> tuple[Array, str]:
    """Return the factor for each feature that makes the prior Euclidean, and the prior's kind.

    Constant features get 0. Standardising suits mixed units, but among pixels or principal
    components it makes the faint ones as large as the rest. So "auto" keeps the given units where
    they plainly put better neighbours together. ``known`` is a number for each row, or the
    classes, and then the rows of X must be in their order.
    """
    variances = feature_variances(X)
    varies = variances > 0
    diagonal = varies / np.where(varies, feature_spreads(X, variances), 1)
    isotropic = varies / np.sqrt(variances[varies].mean())
    if prior == "auto" and known is not None and min(X.shape) <= MOST_DIMENSIONS:
        gains = _neighbour_errors(X, diagonal, known, workers)
        gains -= _neighbour_errors(X, isotropic, known, workers)
        if gains.mean() > gains.std() / np.sqrt(len(gains)):
            prior = "isotropic"
    return (isotropic, prior) if prior == "isotropic" else (diagonal, "diagonal")
