"""What every back end leaves at home."""

from collections.abc import Callable

from metriclearn._typing import Array
from metriclearn.objectives.impostor_hinge import ImpostorHinge


class MovedHinge:
    """The start's estimate takes only a sample, and cvxpy's problems are small."""

    def __init__(self, home: ImpostorHinge) -> None:
        self._home = home
        self.points, self.margin, self.least_weight = home.points, home.margin, home.least_weight

    def by_margin(self, factor: Array) -> Callable[[float], float]:
        return self._home.by_margin(factor)

    def triplets(self, factor: Array, width: float) -> tuple[Array, Array, Array]:
        return self._home.triplets(factor, width)
