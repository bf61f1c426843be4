"""This wraps a learned distance so that other libraries' compiled loops can call it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, typeof

from metriclearn._typing import Array


def compiled_distance(components: Array) -> tuple[Callable[[Array, Array], float], Any]:
    """Return ``f(u, v) = ‖L (u - v)‖`` as a Numba function, with its Numba type."""
    columns = np.ascontiguousarray(components.T)

    @njit(nogil=True)
    def distance(u: Array, v: Array) -> float:
        if not len(u) == len(v) == len(columns):
            raise ValueError("u and v must each hold as many features as the learner was given.")
        mapped = np.zeros(columns.shape[1])
        for feature in range(len(columns)):
            difference = np.float64(u[feature]) - np.float64(v[feature])
            for output in range(len(mapped)):
                mapped[output] += columns[feature, output] * difference
        return np.sqrt(np.sum(mapped * mapped))

    return distance, typeof(distance)
