"""The diagonal matrix towards which ``alpha`` pulls a learned metric."""

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from metriclearn._typing import Array, Samples

PRIORS = ("auto", "diagonal", "isotropic")


def feature_variances(X: Samples) -> Array:
    """A feature that differs only by rounding error counts as constant, with variance 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        if sparse.issparse(X):
            means, variances = mean_variance_axis(X, axis=0)
        else:
            shifted = X - X[0]
            means = np.einsum("ij->j", shifted) / len(X)
            variances = np.einsum("ij,ij->j", shifted, shifted) / len(X) - means**2
            means += X[0]
    if not variances.max() < 1e280:
        raise ValueError("The squares of some features overflow float64. Scale the features down.")
    variances[variances <= np.maximum((1e-15 * means) ** 2, 1e-280)] = 0
    if not variances.any():
        raise ValueError("Every feature of X is constant, so there is no distance to learn.")
    return variances


def prior_scales(X: Samples, prior: str) -> Array:
    """The factor for each feature under which the prior is Euclidean. Constant features get 0."""
    variances = feature_variances(X)
    varies = variances > 0
    units = variances[varies]
    if prior == "isotropic":
        units = np.full_like(units, units.mean())
    scales = np.zeros_like(variances)
    scales[varies] = 1 / np.sqrt(units)
    return scales
