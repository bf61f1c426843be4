"""Minimise a sum of hinges too long to list, in rounds over a working set."""

from itertools import count
from typing import Any, Protocol

import numpy as np

from metriclearn._typing import Array
from metriclearn.solvers.descent import Optimiser
from metriclearn.solvers.solution import History, Solution, relative_gap


class WorkingSetObjective(Protocol):
    """Its points have a ``factor``, an ``exact`` value and a ``relative_rounding``."""

    width: float
    dtype: type

    def renew(self, factor: Array, keep: bool) -> float | None: ...
    def total(self, factor: Array) -> float: ...
    def evaluate(self, factor: Array, precise: bool = False) -> Any: ...
    def floor(self, point: Any, within: float = np.inf) -> float: ...


def _run_round(
    objective: WorkingSetObjective, optimiser: Optimiser, factor: Array, n_steps: int, tol: float
) -> tuple[Any, int, bool]:
    """Return the last point, the number of steps, and whether the optimiser stalled."""
    point = objective.evaluate(factor)
    for n_taken in range(1, n_steps + 1):
        following = optimiser.step(point)
        if following is None:
            return point, n_taken, True
        if np.linalg.norm(following.factor) < 0.1 * np.linalg.norm(factor):
            # Too few constraints hold the map up, and it could not grow back from zero.
            return objective.evaluate(0.7 * point.factor), n_taken, False
        point = following
        # A wide rounding sets a limit that more steps cannot pass. Aim just under tol otherwise,
        # to leave room for the triplets that the next search adds.
        rounding = point.relative_rounding
        aim = 1.5 * rounding if rounding > 0.6 * tol else 0.95 * tol
        if relative_gap(point.exact, objective.floor(point, aim)) <= aim:
            break
    return point, n_taken, False


def _narrow_at_once(objective: WorkingSetObjective, factor: Array, tol: float) -> None:
    """A wide rounding would lead a start that is nearly optimal away, and then back."""
    for _ in range(12):
        if objective.evaluate(factor).relative_rounding <= 0.5 * tol:
            break
        objective.width /= 2


def minimise_in_rounds(
    objective: WorkingSetObjective,
    optimiser: Optimiser,
    factor: Array,
    tol: float,
    max_iter: int,
    history: History,
    is_warm: bool = False,
) -> Solution:
    """Alternate a search over every constraint with a few steps on those that it found.

    Any subset of the constraints gives a true lower bound, and a search gives the true objective.
    Steps run in float32 while that is enough. Both sides of the gap are computed in float64.
    """
    is_convex = factor.shape[0] == factor.shape[1]
    best, lowest, bound = factor, np.inf, 0.0
    n_iter = n_stalls = 0
    for n_rounds in count():
        is_last = n_iter >= max_iter or n_stalls >= 4
        # Early working sets are best forgotten. Later ones are kept, so that rounds cannot cycle.
        value = objective.total(factor) if is_last else objective.renew(factor, keep=n_rounds > 3)
        if value is not None:
            if value < lowest or not is_convex:
                best, lowest = factor, value
            gap = relative_gap(lowest, bound)
            history.record(n_iter, lowest, gap if is_convex else np.nan)
            if gap <= tol or is_last:
                break

        if is_warm and n_rounds == 0:
            _narrow_at_once(objective, factor, tol)
        # Early working sets go stale within a few steps.
        n_steps = min(max_iter - n_iter, round(3 * 1.65 ** min(n_rounds, 9)))
        point, n_taken, stalled = _run_round(objective, optimiser, factor, n_steps, tol)
        factor, n_iter = point.factor, n_iter + n_taken
        n_stalls = n_stalls + 1 if stalled else 0

        rough_gap = relative_gap(point.exact, objective.floor(point))
        if rough_gap <= 2 * tol or n_iter >= max_iter or stalled or objective.dtype is np.float64:
            floor = objective.floor(objective.evaluate(factor, precise=True))
            bound = max(bound, floor) if is_convex else floor
        if stalled or n_rounds >= 10 or tol < rough_gap < 1e-3:
            objective.dtype = np.float64
        rounding = point.relative_rounding
        if rounding > 0.5 * tol and (rounding > 5e-3 or rough_gap < 2 * rounding or stalled):
            objective.width *= max(0.3, min(0.8, 0.4 * tol / rounding))
    return Solution(best, lowest, gap if is_convex else np.nan, gap <= tol, n_iter)
