"""What the log-det term contributes to a proximal step and to a dual bound."""

import numpy as np
from scipy.optimize import brentq

from metriclearn._typing import Array


def barrier_prox(values: Array, strength: float) -> Array:
    """For each v, the x >= 0 that minimises ``(x - v)² / 2 - strength * log(x)``."""
    if strength == 0:
        return np.maximum(values, 0)
    larger_root = (np.abs(values) + np.sqrt(values**2 + 4 * strength)) / 2
    return np.where(values > 0, larger_root, strength / larger_root)


def barrier_prox_on_simplex(values: Array, strength: float) -> Array:
    """:func:`barrier_prox` under the constraint that the results sum to 1."""
    values = values - values.max()
    falling = np.sort(values)[::-1]
    shift = np.max((np.cumsum(falling) - 1) / np.arange(1, len(values) + 1))
    for _ in range(200 if strength else 0):
        # The sum is convex in the shift and starts above 1, so Newton's steps never overshoot.
        result = barrier_prox(values - shift, strength)
        if result.sum() < 1 + 1e-13:
            break
        shift += (result.sum() - 1) / np.sum(result**2 / (result**2 + strength))
    result = barrier_prox(values - shift, strength)
    return result / result.sum()


def best_scale(
    slopes: Array,
    barrier: float,
    *,
    linear: float = 0,
    logarithmic: float = 0,
    most: float = np.inf,
) -> float:
    """Maximise ``linear * s + logarithmic * log(s) + barrier * sum(log(1 + s * slopes))``.

    The result lies in [0, most] and keeps every ``1 + s * slope`` from being negative.
    """
    edge = -1 / slopes.min() if slopes.min() < 0 else np.inf
    if barrier == 0:
        return float(min(most, edge))

    def derivative(s: float) -> float:
        return float(linear + logarithmic / s + barrier * np.sum(slopes / (1 + s * slopes)))

    high = min(most, edge * (1 - 1e-14))
    low = 1e-30 * high
    if derivative(high) >= 0:
        return float(high)
    if derivative(low) <= 0:
        return float(low)
    return float(brentq(derivative, low, high, xtol=low, rtol=1e-15, disp=False))
