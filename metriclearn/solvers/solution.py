"""The result that every solver returns, and the log that it keeps on the way."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from metriclearn._typing import Array


def relative_gap(objective: float, bound: float) -> float:
    """Return (objective - bound) / objective, or NaN if the two prove nothing.

    Every objective here is non-negative, so one of exactly 0 is optimal.
    """
    if not (objective >= 0 and bound < math.inf):
        return math.nan
    return max(0.0, 1 - max(bound, 0.0) / objective) if objective else 0.0


@dataclass(frozen=True)
class Solution:
    """The best factor that a solver found, and what it proved."""

    factor: Array
    objective: float
    gap: float  # NaN where the problem is not convex
    converged: bool
    n_iter: int
    rounding: float = 0.0  # how far rounding in the problem's data may have moved the gap
    obstacle: str | None = None  # what stopped the solver, if not max_iter or rounding


class History:
    """A log with one record for each time that the objective over every constraint was known."""

    def __init__(self, show: Callable[[int, str], None] = lambda n_iter, text: None) -> None:
        self.records: list[dict[str, float]] = []
        self.n_iter = 0
        self._show, self._started, self._pass = show, time.perf_counter(), 1

    def record(self, n_iter: int, objective: float, gap: float) -> None:
        """Add a record, where ``n_iter`` counts from the start of the current solver."""
        self.records.append(
            {
                "pass": self._pass,
                "iteration": self.n_iter + n_iter,
                "seconds": time.perf_counter() - self._started,
                "objective": float(objective),
                "duality_gap": float(gap),
            }
        )
        self._show(self.n_iter + n_iter, f"objective={objective:.6g}, gap={gap:.2e}")

    def skip(self, n_iter: int) -> None:
        """Count the iterations of a solver that has finished."""
        self.n_iter += n_iter

    def end_pass(self, n_iter: int) -> None:
        self.skip(n_iter)
        self._pass += 1
