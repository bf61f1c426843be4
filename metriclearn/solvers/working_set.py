"""Minimise a sum of hinges too long to list, in rounds over a working set."""

from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import Any, Protocol, Self

import numpy as np

from metriclearn._typing import Array
from metriclearn.solvers.descent import Optimiser
from metriclearn.solvers.solution import History, Solution, relative_gap


class WorkingSetObjective(Protocol):
    """An objective whose points have a ``factor``, ``exact`` and ``relative_smoothing_gap``."""

    @property
    def smoothing(self) -> float: ...
    @property
    def is_convex(self) -> bool: ...
    def whole(self, factor: Array) -> Array: ...
    def reviewed(
        self, factor: Array, enough: float
    ) -> tuple["WorkingSetObjective", Array, float]: ...
    def refined(self, smoothing: float, dtype: type) -> Self: ...
    def renewed(self, factor: Array, keep: bool) -> tuple[Self, float | None]: ...
    def total(self, factor: Array) -> float: ...
    def evaluate(self, factor: Array) -> Any: ...
    def dual_bound(self, point: Any, within: float = np.inf) -> float: ...
    def blend(self, points: Sequence[Any], least_bound: float) -> Array | None: ...


def _is_as_good(known: float, point: Any, tol: float) -> bool:
    """Say whether a point gains too little on a known objective to repay searching it."""
    return bool(point.exact >= known * (1 - 0.1 * min(tol, 0.01)))


def _run_round(
    objective: WorkingSetObjective,
    optimiser: Optimiser,
    factor: Array,
    n_steps: int,
    tol: float,
    known: float,
    recent: deque[Any],
) -> tuple[Any, int, bool, float]:
    """Return the last point, the number of steps, whether they stalled, and any proven bound."""
    point = objective.evaluate(factor)
    for n_taken in range(1, n_steps + 1):
        following = optimiser.step(objective, point)
        if following is None:
            return point, n_taken, True, 0.0
        if np.linalg.norm(following.factor) < 0.1 * np.linalg.norm(factor):
            # Too few constraints hold the map up, and it could not grow back from zero.
            return objective.evaluate(0.7 * point.factor), n_taken, False, 0.0
        point = following
        # Much smoothing sets a limit that more steps cannot pass. Aim just under tol otherwise,
        # to leave room for the triplets that the next search adds.
        limit = point.relative_smoothing_gap
        aim = 1.5 * limit if limit > 0.6 * tol else 0.95 * tol
        value = max(known, point.exact) if _is_as_good(known, point, tol) else point.exact
        if relative_gap(value, objective.dual_bound(point, aim)) <= aim:
            break
        recent.append(point)
        is_settled = len(recent) > 1 and recent[-2].exact < (1 + 0.1 * aim) * point.exact
        blend = objective.blend(recent, (1 - 0.9 * aim) * value) if is_settled else None
        if blend is not None:
            if relative_gap(value, bound := objective.reviewed(blend, 0)[2]) <= max(aim, tol):
                return point, n_taken, False, bound
            recent.clear()
    return point, n_taken, False, 0.0


def _for_warm_start(
    objective: WorkingSetObjective, factor: Array, tol: float
) -> WorkingSetObjective:
    """Reduce the smoothing at once, since it would lead a nearly optimal start away and back."""
    for _ in range(12):
        if objective.evaluate(factor).relative_smoothing_gap <= 0.5 * tol:
            break
        objective = objective.refined(objective.smoothing / 2, np.float32)
    return objective


def minimise_in_rounds(
    objective: WorkingSetObjective,
    optimiser: Optimiser,
    factor: Array,
    tol: float,
    max_iter: int,
    history: History,
    is_warm: bool = False,
    needs_proof: bool = True,
) -> Solution:
    """Alternate a search over every constraint with a few steps on those that it found.

    Any subset of the constraints gives a true lower bound, and a search gives the true objective.
    Steps run in float32 while that is enough. Both sides of the gap are computed in float64.
    Without ``needs_proof``, a round that gains less than ``tol`` ends it, with estimated figures.
    """
    is_convex = objective.is_convex
    best, lowest, bound = objective.whole(factor), np.inf, 0.0
    n_iter = n_stalls = 0
    needs_float64 = False
    # Large matrices are not blended, since each point holds three of them.
    recent: deque[Any] = deque(maxlen=8 if factor.shape[1] <= 512 else 1)
    for n_rounds in count():
        value: float | None
        if is_last := n_iter >= max_iter or n_stalls >= 4:
            value = objective.total(factor)
        else:
            # Early working sets are best forgotten. Later ones are kept, so rounds cannot cycle.
            objective, value = objective.renewed(factor, keep=n_rounds > 3)
        if value is not None:
            if value < lowest or not is_convex:
                best, lowest = objective.whole(factor), value
            gap = relative_gap(lowest, bound)
            history.record(n_iter, lowest, gap if is_convex else np.nan)
            if gap <= tol or is_last:
                break

        if is_warm and n_rounds == 0:
            objective = _for_warm_start(objective, factor, tol)
        # Early working sets go stale within a few steps.
        n_steps = min(max_iter - n_iter, round(3 * 1.65 ** min(n_rounds + 2 * is_warm, 9)))
        point, n_taken, stalled, blended = _run_round(
            objective, optimiser, factor, n_steps, tol, lowest, recent
        )
        factor, n_iter = point.factor, n_iter + n_taken
        n_stalls = n_stalls + 1 if stalled else 0

        rough_gap = relative_gap(point.exact, blended or objective.dual_bound(point))
        smoothing, limit = objective.smoothing, point.relative_smoothing_gap
        is_level = value and point.exact >= (1 - tol) * value and (n_taken >= 8 or rough_gap <= tol)
        if is_level and not needs_proof:
            return Solution(objective.whole(factor), point.exact, rough_gap, True, n_iter)
        if blended:
            bound = max(bound, blended)
        elif (
            (needs_proof and rough_gap <= 2 * tol) or n_iter >= max_iter or stalled or needs_float64
        ):
            reached = max(lowest, point.exact) if _is_as_good(lowest, point, tol) else point.exact
            objective, factor, latest = objective.reviewed(factor, (1 - tol) * reached)
            bound = max(bound, latest) if is_convex else latest
            if factor is not point.factor:
                recent.clear()
        if is_convex and _is_as_good(lowest, point, tol) and relative_gap(lowest, bound) <= tol:
            history.record(n_iter, lowest, gap := relative_gap(lowest, bound))
            break
        needs_float64 |= stalled or n_rounds >= 10 or tol < rough_gap < 1e-3
        if limit > 0.5 * tol and (limit > 5e-3 or rough_gap < 2 * limit or stalled):
            smoothing *= max(0.3, min(0.8, 0.4 * tol / limit))
            recent.clear()
        objective = objective.refined(smoothing, np.float64 if needs_float64 else np.float32)
    return Solution(best, lowest, gap if is_convex else np.nan, gap <= tol, n_iter)


def settle_in_rounds(
    objective: Any,
    optimiser: Optimiser,
    factor: Array,
    tol: float,
    max_iter: int,
    history: History,
    floor: float,
) -> Solution:
    """Alternate a choice of constraints with a few steps, until a round gains less than ``tol``.

    The gain is relative to the objective, or to ``floor`` if more, since the optimum may be 0.
    """
    best, values, n_iter = factor, [], 0
    for n_rounds in count():
        values.append(objective.renew(factor))
        best = factor if values[-1] == min(values) else best
        history.record(n_iter, min(values), np.nan)
        least = tol * max(min(values), floor)
        # One round may lose only because its working set went stale.
        has_settled = n_rounds > 1 and (
            abs(values[-2] - values[-1]) <= least
            or min(values[:-3] or [np.inf]) - min(values) <= least
        )
        if has_settled or n_iter >= max_iter:
            break
        point = objective.evaluate(factor)
        for _ in range(min(max_iter - n_iter, 4 * (n_rounds + 1), 12)):
            n_iter += 1
            if (following := optimiser.step(objective, point)) is None:
                break
            point = following
        factor = point.factor
    return Solution(best, min(values), np.nan, has_settled, n_iter)
