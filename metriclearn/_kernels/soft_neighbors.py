"""These loops are the steps before and after the exponential in a softmax over neighbours."""

import numpy as np

from metriclearn._kernels._compile import inlined, kernel
from metriclearn._typing import Array

# Far neighbours keep this exponent. Products of lower ones underflow float32, which is slow.
_LOWEST = -35.0
# Below this exponent, a neighbour weighs less than float32's rounding of the nearest one.
_NEGLIGIBLE = -16.0


@kernel
def shift_exponents(tile: Array, first: int) -> int:
    """Make each row's largest entry 0, leaving out the entry of row ``first + r`` with itself.

    Returns how many entries are not negligible.
    """
    n_near = 0
    for r in range(len(tile)):
        row = tile[r]
        row[first + r] = -float("inf")
        # Eight running maxima let the loop vectorise.
        a = b = c = d = e = f = g = h = row[0]
        for step in range(len(row) // 8):
            part = row[8 * step : 8 * step + 8]
            a, b, c, d = max(a, part[0]), max(b, part[1]), max(c, part[2]), max(d, part[3])
            e, f, g, h = max(e, part[4]), max(f, part[5]), max(g, part[6]), max(h, part[7])
        largest = max(a, b, c, d, e, f, g, h)
        for value in row[len(row) // 8 * 8 :]:
            largest = max(largest, value)
        for column in range(len(row)):
            row[column] = max(row[column] - largest, np.float32(_LOWEST))
            n_near += row[column] > np.float32(_NEGLIGIBLE)
    return n_near


@inlined
def _to_slopes(weights: Array, y: Array, own: float, is_regression: bool) -> float:
    """Return one row's error, and turn its softmax's numerators into slopes by squared distance.

    The error is the squared residual, or else the chance of picking another class.
    """
    mass = weighted = 0.0
    for column in range(len(weights)):
        mass += weights[column]
        weighted += weights[column] * (y[column] if is_regression else 1.0 * (y[column] != own))
    mean = weighted / mass
    factor = (2 * (mean - own) if is_regression else 1.0) / mass
    for column in range(len(weights)):
        value = y[column] if is_regression else 1.0 * (y[column] != own)
        weights[column] *= factor * (mean - value)
    return (mean - own) ** 2 if is_regression else mean


@kernel
def soft_errors(tile: Array, first: int, y: Array, is_regression: bool, degrees: Array) -> float:
    """Sum the rows' errors, and turn the exponentiated tile into slopes.

    Each column's slopes are added to ``degrees``. A row's slopes sum to zero.
    """
    total = 0.0
    for r in range(len(tile)):
        row = tile[r]
        total += _to_slopes(row, y, y[first + r], is_regression)
        for column in range(len(row)):
            degrees[column] += row[column]
    return total


@kernel
def near_soft_errors(
    tile: Array, first: int, y: Array, is_regression: bool, degrees: Array, rows: Array, sums: Array
) -> float:
    """Do the work of :func:`soft_errors` from exponents, skipping negligible neighbours.

    It also adds ``slopes @ rows`` to ``sums``.
    """
    total = 0.0
    near = np.empty(len(y), np.uint32)
    weights, near_y = np.empty(len(y), tile.dtype), np.empty(len(y))
    for r in range(len(tile)):
        row, own_sum, n_near = tile[r], sums[r], np.uint64(0)
        for column in range(len(row)):
            near[n_near] = column
            n_near += np.uint64(row[column] > np.float32(_NEGLIGIBLE))
        for k in range(n_near):
            weights[k], near_y[k] = np.exp(row[near[k]]), y[near[k]]
        total += _to_slopes(weights[:n_near], near_y, y[first + r], is_regression)
        for k in range(n_near):
            slope, other = weights[k], rows[near[k]]
            degrees[near[k]] += slope
            for feature in range(len(other)):
                own_sum[feature] += slope * other[feature]
    return total
