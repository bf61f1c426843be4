"""The steps before and after the exponential in a softmax over neighbours."""

from metriclearn._kernels._compile import kernel
from metriclearn._typing import Array

# Far neighbours keep this exponent. Products of lower ones underflow float32, which is slow.
_LOWEST = -35.0


@kernel
def shift_exponents(tile: Array, first: int) -> None:
    """Make each row's largest entry 0, leaving out the entry of row ``first + r`` with itself."""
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
            row[column] = max(row[column] - largest, _LOWEST)


@kernel
def soft_errors(tile: Array, first: int, y: Array, is_regression: bool, degrees: Array) -> float:
    """Sum the rows' errors, and turn the softmax's numerators into slopes by squared distance.

    The error is the squared residual, or else the chance of picking another class. Each column's
    slopes are added to ``degrees``. A row's slopes sum to zero.
    """
    total = 0.0
    for r in range(len(tile)):
        row, own = tile[r], y[first + r]
        mass = weighted = 0.0
        for column in range(len(row)):
            mass += row[column]
            weighted += row[column] * (y[column] if is_regression else 1.0 * (y[column] != own))
        mean = weighted / mass
        total += (mean - own) ** 2 if is_regression else mean
        factor = (2 * (mean - own) if is_regression else 1.0) / mass
        for column in range(len(row)):
            value = y[column] if is_regression else 1.0 * (y[column] != own)
            row[column] *= factor * (mean - value)
            degrees[column] += row[column]
    return total
