"""Run an optimiser on a fixed convex problem until the gap is proven small."""

from typing import Any, Protocol

from metriclearn.solvers.solution import History, Solution, relative_gap


class Optimiser(Protocol):
    def step(self, point: Any) -> Any | None: ...


class BoundedObjective(Protocol):
    """Its points have a ``factor`` and an ``exact`` objective."""

    def floor(self, point: Any) -> float: ...


def descend(
    objective: BoundedObjective,
    optimiser: Optimiser,
    point: Any,
    tol: float,
    max_iter: int,
    history: History,
) -> Solution:
    """The start counts as the first iteration, since it is itself the result of one step."""
    best, bound, n_iter = point, 0.0, 0
    while point is not None:
        n_iter += 1
        best = point if point.exact < best.exact else best
        bound = max(bound, objective.floor(point))
        gap = relative_gap(best.exact, bound)
        history.record(n_iter, best.exact, gap)
        point = optimiser.step(point) if gap > tol and n_iter < max_iter else None
    return Solution(best.factor, best.exact, gap, gap <= tol, n_iter)


def descend_locally(
    optimiser: Optimiser, point: Any, tol: float, max_iter: int, history: History
) -> Solution:
    """Stop once three steps gain less than ``tol`` each, relative to the value or else to 1."""
    values, has_settled = [point.value], False
    while not has_settled and len(values) <= max_iter:
        following = optimiser.step(point)
        point = following or point
        values.append(point.value)
        history.record(len(values) - 1, point.value, float("nan"))
        is_flat = len(values) > 3 and values[-4] - values[-1] <= 3 * tol * max(1, values[-1])
        has_settled = following is None or is_flat
    return Solution(point.factor, point.value, float("nan"), has_settled, len(values) - 1)
