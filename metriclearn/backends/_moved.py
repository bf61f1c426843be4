"""The part of a hinge that stays in the calling process, whatever the back end."""

from collections.abc import Callable

from metriclearn._typing import Array
from metriclearn.objectives.impostor_hinge import ImpostorHinge


class MovedHinge:
    """The base of the hinges that run elsewhere, with the methods too cheap to be worth moving."""

    def __init__(self, local: ImpostorHinge) -> None:
        self._local = local
        self.points, self.margin, self.least_weight = local.points, local.margin, local.least_weight

    def by_margin(self, factor: Array) -> Callable[[float], float]:
        return self._local.by_margin(factor)

    def triplets(self, factor: Array, width: float) -> tuple[Array, Array, Array]:
        return self._local.triplets(factor, width)
