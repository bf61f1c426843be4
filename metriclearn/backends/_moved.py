"""The part of a hinge that stays in the calling process, whatever the back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from numpy.typing import DTypeLike

from metriclearn._typing import Array
from metriclearn.objectives.hinge import HingeSums
from metriclearn.objectives.impostor_hinge import ImpostorHinge


class MovedHinge(ABC):
    """The base of the hinges that run elsewhere, with the methods too cheap to be worth moving."""

    def __init__(self, local: ImpostorHinge) -> None:
        self._local = local
        self.points, self.margin, self.least_weight = local.points, local.margin, local.least_weight

    @abstractmethod
    def evaluate(self, factor: Array, width: float, dtype: DTypeLike) -> HingeSums: ...

    def evaluate_thin(self, factor: Array, width: float, dtype: DTypeLike) -> HingeSums:
        sums = self.evaluate(factor, width, dtype)
        return sums._replace(gradient=factor @ sums.gradient)

    def by_margin(self, factor: Array) -> Callable[[float], float]:
        return self._local.by_margin(factor)

    def triplets(self, factor: Array, width: float) -> tuple[Array, Array, Array]:
        return self._local.triplets(factor, width)
