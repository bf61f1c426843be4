"""L-BFGS on the factor L of a matrix M = LᵀL."""

from typing import Any, Protocol

import numpy as np
from scipy.linalg.blas import dtrsv

from metriclearn._linalg import cholesky, cholesky_inverse
from metriclearn._typing import Array


class FactorObjective(Protocol):
    """A smooth function of L, whose points have a ``factor`` and a ``value``."""

    def evaluate(self, factor: Array) -> Any: ...
    def factor_gradient(self, point: Any) -> Array: ...


class LBFGS:
    """An L-BFGS optimiser of f(L), which keeps its memory when the objective is refined.

    Curvature along a row of L grows with that row's length. The preconditioner (L Lᵀ + cI)⁻¹
    undoes this, so the rows that are dying out, on which the dual bound waits, converge too. The
    ``damping`` is c over the rows' mean squared length.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: type = np.float64, damping: float = 0.4
    ) -> None:
        self._dtype, self._damping = dtype, damping
        self._start_afresh(shape)

    def _start_afresh(self, shape: tuple[int, ...]) -> None:
        self._shape, size = shape, int(np.prod(shape))
        capacity = int(np.clip(50_000 // size, 5, 50))
        memory: Array = np.zeros((2, capacity, size), self._dtype)
        self._moves, self._changes = memory
        self._products = np.zeros((capacity, capacity))
        self._slots: list[int] = []  # oldest first
        self._preconditioner = np.empty(0)
        self._n_steps = 0
        self._point: Any = None
        self._gradient = np.empty(0)

    def _precondition(self, flat: Array) -> Array:
        return (self._preconditioner @ flat.reshape(len(self._preconditioner), -1)).ravel()

    def _renew_preconditioner(self, factor: Array) -> None:
        gram = factor @ factor.T
        gram /= max(np.trace(gram) / len(gram), np.finfo(gram.dtype).tiny)
        upper = cholesky(gram + self._damping * np.eye(len(gram)))
        assert upper is not None
        self._preconditioner = cholesky_inverse(upper).astype(factor.dtype)

    def _direction(self, factor: Array, gradient: Array) -> Array:
        """Run the two-loop recursion, as triangular solves that spare Python the loops."""
        if not self._slots:
            direction = self._precondition(gradient)
            return -0.2 * np.linalg.norm(factor) / np.linalg.norm(direction) * direction
        slots, newest = self._slots, self._slots[-1]
        moves, changes = self._moves[: len(slots)], self._changes[: len(slots)]
        products = self._products[slots][:, slots]
        first, second = np.empty((2, len(slots)), moves.dtype)
        first[slots] = dtrsv(products, (moves @ gradient)[slots])
        direction = self._precondition(gradient - first @ changes)
        direction *= products[-1, -1] / (changes[newest] @ self._precondition(changes[newest]))
        residual = np.diag(products) * first[slots] - (changes @ direction)[slots]
        second[slots] = dtrsv(products, residual, trans=1)
        direction += second @ moves
        return np.negative(direction, out=direction)

    def _remember(self, move: Array, change: Array) -> None:
        if move @ change <= 1e-12 * np.linalg.norm(move) * np.linalg.norm(change):
            return
        slot = self._slots.pop(0) if len(self._slots) == len(self._moves) else len(self._slots)
        self._slots.append(slot)
        self._moves[slot], self._changes[slot] = move, change
        self._products[:, slot] = self._moves @ change

    def _line_search(
        self, objective: FactorObjective, start: Any, direction: Array, slope: float
    ) -> tuple[Any, Array] | None:
        """Find a step that meets the weak Wolfe conditions, or at least lowers the value."""
        accepted, length, too_short, too_long = None, 1.0, 0.0, np.inf
        for _ in range(30):
            point = objective.evaluate(start.factor + length * direction)
            rise = point.value - start.value
            if rise <= 1e-4 * length * slope:
                accepted = point, objective.factor_gradient(point).ravel()
                if accepted[1] @ direction.ravel() >= 0.95 * slope:
                    break
                too_short = length
                length = min(3 * length, (length + too_long) / 2)
            else:
                too_long = length
                parabola = -slope * length / (2 * (rise - slope * length))
                length = too_short + (length - too_short) * float(np.clip(parabola, 0.1, 0.5))
            if too_long < np.inf and -slope * (too_long - too_short) < 1e-15 * abs(start.value):
                break
        return accepted

    def step(self, objective: FactorObjective, point: Any) -> Any | None:
        """Return a point of lower value, or None if rounding error hides every one."""
        if point.factor.shape != self._shape:
            self._start_afresh(point.factor.shape)
        if point is not self._point:
            self._point, self._gradient = point, objective.factor_gradient(point).ravel()
        if not self._gradient.any():
            return None
        if self._n_steps % 3 == 0:
            self._renew_preconditioner(point.factor)
        self._n_steps += 1
        direction = self._direction(point.factor, self._gradient)
        slope = float(direction @ self._gradient)
        found = None
        if slope < 0:
            found = self._line_search(
                objective, point, direction.reshape(point.factor.shape), slope
            )
        if found is None:
            self._slots.clear()
            return None
        self._remember((found[0].factor - point.factor).ravel(), found[1] - self._gradient)
        self._point, self._gradient = found
        return self._point
