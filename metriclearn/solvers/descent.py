"""Run an optimiser on a fixed objective, to a proven gap or to a local minimum."""

from typing import Any, Protocol

from metriclearn.solvers.solution import History, Solution, relative_gap


class Optimiser(Protocol):
    """A rule for one step, which may remember earlier steps."""

    def step(self, objective: Any, point: Any) -> Any | None:
        """Return the next point, or None if rounding error hides every better one."""


class BoundedObjective(Protocol):
    """A convex objective whose points have a ``factor`` and an ``exact`` value."""

    def dual_bound(self, point: Any) -> float: ...


def minimise_to_gap(
    objective: BoundedObjective,
    optimiser: Optimiser,
    point: Any,
    tol: float,
    max_iter: int,
    history: History,
) -> Solution:
    """Step until the duality gap is at most ``tol``. The start counts as the first iteration."""
    best, bound, n_iter = point, 0.0, 0
    while point is not None:
        n_iter += 1
        best = point if point.exact < best.exact else best
        bound = max(bound, objective.dual_bound(point))
        gap = relative_gap(best.exact, bound)
        history.record(n_iter, best.exact, gap)
        point = optimiser.step(objective, point) if gap > tol and n_iter < max_iter else None
    return Solution(best.factor, best.exact, gap, gap <= tol, n_iter)


def minimise_locally(
    objective: Any, optimiser: Optimiser, point: Any, tol: float, max_iter: int, history: History
) -> Solution:
    """Stop once three steps gain less than ``tol`` each, relative to the value or else to 1."""
    values, has_settled = [point.value], False
    while not has_settled and len(values) <= max_iter:
        following = optimiser.step(objective, point)
        point = following or point
        values.append(point.value)
        history.record(len(values) - 1, point.value, float("nan"))
        is_flat = len(values) > 3 and values[-4] - values[-1] <= 3 * tol * max(1, values[-1])
        has_settled = following is None or is_flat
    return Solution(point.factor, point.value, float("nan"), has_settled, len(values) - 1)
