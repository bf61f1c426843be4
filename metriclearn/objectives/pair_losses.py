"""Convex losses of the squared distances of listed pairs. Each returns its value and its slopes."""

import numpy as np

from metriclearn._typing import Array


def bound_violations(
    distances: Array, is_similar: Array, bounds: Array, weights: Array
) -> tuple[float, Array]:
    """Sum ITML's loss, ``t - log t - 1``, where t = distance / bound is on the wrong side of 1."""
    ratios = np.maximum(distances / bounds, 1e-300)
    ratios[(ratios < 1) == is_similar] = 1
    return float(weights @ (ratios - np.log(ratios) - 1)), weights * (1 - 1 / ratios) / bounds


def squared_residuals(distances: Array, weights: Array) -> tuple[float, Array]:
    """Sum LSML's loss, ``[√near - √far]₊²``. The near pairs come first, and then the far ones."""
    near, far = np.sqrt(distances).reshape(2, -1)
    residuals = np.maximum(near - far, 0)
    # A pair of identical rows has no gradient, whatever its slope.
    slopes = np.concatenate([weights * residuals, -weights * residuals]) / np.sqrt(
        np.where(distances > 0, distances, np.inf)
    )
    return float(weights @ residuals**2), slopes
