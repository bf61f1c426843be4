"""The passes of LMNN over rows that are all in memory."""

from metriclearn._typing import Array, Samples
from metriclearn.constraints import ClassRanges, find_targets
from metriclearn.linear.lmnn._pass import FromLabels, FromTriplets, PassSolver
from metriclearn.solvers.solution import Solution


class InMemory:
    """Passes whose starts and solutions are maps of the solver's working basis.

    Without a prior, the first targets are the nearest among the rows as they were ``given``.
    """

    is_whole = True

    def __init__(
        self, solver: PassSolver, known: ClassRanges | FromTriplets, given: Samples
    ) -> None:
        self._solver, self._known, self._given = solver, known, given
        self._supervision: FromLabels | FromTriplets
        self.history = solver.history

    def choose_targets(self, factor: Array | None, n_neighbors: int) -> None:
        if isinstance(self._known, FromTriplets):
            self._supervision = self._known
            return
        solver, rows = self._solver, self._solver.working.rows
        space = (
            rows @ factor.T
            if factor is not None
            else rows
            if solver.settings.alpha
            else self._given
        )
        targets = find_targets(space, self._known, n_neighbors, solver.workers)
        self._supervision = FromLabels(targets, self._known)

    def solve(self, start: Array | None, tol: float, is_last: bool) -> Solution:
        return self._solver.solve(self._supervision, start, tol)

    def from_features(self, components: Array) -> Array:
        return self._solver.working.from_features(components)

    def to_features(self, factor: Array, is_last: bool) -> Array:
        working, n_components = self._solver.working, self._solver.settings.n_components
        return working.components(factor, n_components) if is_last else working.to_features(factor)
