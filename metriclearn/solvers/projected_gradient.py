"""Projected gradient on a positive semidefinite matrix."""

from collections import deque
from typing import Any, Protocol

import numpy as np

from metriclearn._typing import Array


class MatrixObjective(Protocol):
    """An objective whose points have a ``matrix``, a ``value`` and the ``gradient`` of f."""

    def proximal_point(self, matrix: Array, step: float) -> Any: ...


class ProjectedGradient:
    """A proximal gradient optimiser of f(M) + g(M), with Barzilai-Borwein step lengths.

    A step must improve on the worst of the last few values, and is shortened until it does.
    """

    def __init__(self) -> None:
        self._length: float | None = None
        self._recent: deque[float] = deque(maxlen=20)
        self._size = 1.0
        self._point: Any = None

    def step(self, objective: MatrixObjective, point: Any) -> Any | None:
        """Return the next point, or None if rounding error hides every better one."""
        if point is not self._point:
            self._recent.clear()
        self._recent.append(point.value)
        self._size = float(np.linalg.norm(point.matrix)) or self._size
        natural = self._size / max(float(np.linalg.norm(point.gradient)), np.finfo(float).tiny)
        length = min(self._length or 0.3 * natural, 1e8 * natural)
        while length > 1e-16 * natural:
            trial = objective.proximal_point(point.matrix - length * point.gradient, length)
            move = trial.matrix - point.matrix
            travel = float(np.vdot(move, move))
            if trial.value < max(self._recent) - 1e-4 * travel / length:
                curvature = float(np.vdot(move, trial.gradient - point.gradient))
                self._length = travel / curvature if curvature > 0 else 4 * length
                self._point = trial
                return trial
            length /= 4
        self._length = None
        return None
