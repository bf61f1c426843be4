"""Adam, for objectives that are seen one random batch at a time."""

import numpy as np

from metriclearn._typing import Array

MOMENTUM, MEMORY = 0.8, 0.95


class Adam:
    """Updates an array in place, at a rate that falls to 0 over the second half of the steps.

    A gradient is divided by its usual size. ``pooling`` is the share of that size that comes from
    the whole array, which keeps an entry whose gradient is faint noise from moving at full speed.
    """

    def __init__(self, values: Array, rate: float | Array, n_steps: int, pooling: float) -> None:
        self._values, self._rate, self._n_steps, self._pooling = values, rate, n_steps, pooling
        self._mean, self._square = np.zeros_like(values), np.zeros_like(values)
        self._n_done = 0

    def step(self, gradient: Array) -> None:
        rate = self._rate * min(1, 2 * (1 - self._n_done / self._n_steps))
        self._n_done += 1
        squares = gradient**2
        squares += self._pooling * (squares.sum() / max(squares.size, 1) - squares)
        self._mean += (1 - MOMENTUM) * (gradient - self._mean)
        self._square += (1 - MEMORY) * (squares - self._square)
        size = np.sqrt(self._square / (1 - MEMORY**self._n_done)) + 1e-9
        self._values -= rate * self._mean / (1 - MOMENTUM**self._n_done) / size
