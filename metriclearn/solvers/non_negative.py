"""Minimise a Huber-smoothed sum of hinges over weights that are not negative."""

from typing import Any, Protocol

import numpy as np
from scipy.optimize import Bounds, minimize

from metriclearn._typing import Array
from metriclearn.solvers.solution import History, Solution, relative_gap


class SmoothedObjective(Protocol):
    """An objective whose points are like those of ``objectives.basis_margin``."""

    def evaluate(self, weights: Array, smoothing: float, lowest: float) -> Any: ...


def minimise_non_negative(
    objective: SmoothedObjective, weights: Array, tol: float, max_iter: int, history: History
) -> Solution:
    """Run L-BFGS-B, with less smoothing whenever that limits the gap.

    The solution's ``factor`` holds the weights.
    """
    best, lowest, bound, smoothing, n_iter = weights, np.inf, 0.0, 0.4, 0
    point: Any = None
    unit, before = 1.0, np.inf

    def value_and_gradient(trial: Array) -> tuple[float, Array]:
        nonlocal best, lowest, bound, point
        point = objective.evaluate(trial := unit * trial, smoothing, before)
        bound = max(bound, point.bound)
        if point.exact < lowest:
            best, lowest = trial, point.exact
        return point.value / unit, point.gradient

    def after_step(_: Array) -> None:
        nonlocal n_iter
        n_iter += 1
        history.record(n_iter, lowest, gap := relative_gap(lowest, bound))
        is_limited = point.smoothing_gap > 0.7 * tol * lowest
        is_limited &= point.exact - point.bound < 3 * point.smoothing_gap
        if gap <= tol or is_limited or lowest < before / 30:
            raise StopIteration

    value_and_gradient(weights)
    while relative_gap(lowest, bound) > tol and n_iter < max_iter and smoothing > 1e-10:
        before = lowest
        # L-BFGS-B's first step has length 1, so that should be a modest change of the weights.
        unit = 0.1 * float(np.linalg.norm(weights)) or unit
        options = {
            "maxiter": max_iter - n_iter,
            "maxfun": np.inf,
            "maxls": 50,
            "ftol": 1e-15,
            "gtol": 0,
        }
        weights = (
            unit
            * minimize(
                value_and_gradient,
                weights / unit,
                jac=True,
                method="L-BFGS-B",
                bounds=Bounds(0, np.inf),
                callback=after_step,
                options=options,
            ).x
        )
        if lowest >= before / 30:  # otherwise the round ended only to change its scale
            wanted = 0.5 * tol * lowest / max(point.smoothing_gap, 1e-300)
            smoothing *= float(np.clip(wanted, 0.25, 0.7))
    history.record(n_iter, lowest, gap := relative_gap(lowest, bound))
    return Solution(best, lowest, gap, gap <= tol, n_iter)
