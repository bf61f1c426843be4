"""The passes of LMNN over rows that are all in memory."""

from metriclearn._typing import Array, Samples
from metriclearn.constraints import ClassRanges, find_targets, remote_targets
from metriclearn.distances import PairList, pair_lengths
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear.lmnn._low_rank_pass import LowRankSolver
from metriclearn.linear.lmnn._pass import (
    RANKING_ANCHORS,
    FromLabels,
    FromTriplets,
    PassSolver,
    Settings,
)
from metriclearn.solvers.solution import Solution


class InMemory:
    """Passes whose starts and solutions are maps of the solver's coordinates.

    Without a prior or a first map, the first targets are the nearest among the rows as given.
    """

    def __init__(
        self, context: FitContext, settings: Settings, known: ClassRanges | FromTriplets
    ) -> None:
        self._solver = (LowRankSolver if settings.is_low_rank else PassSolver)(context, settings)
        self._known = known
        self._given: Samples = context.X
        self._supervision: FromLabels | FromTriplets
        self.history = context.history
        self.is_whole = context.X.shape[0] < 2 * RANKING_ANCHORS

    def first_map(self) -> Array | None:
        return self._solver.first_map(self._known)

    def choose_targets(self, factor: Array | None, n_neighbors: int) -> int:
        if isinstance(self._known, FromTriplets):
            self._supervision = self._known
            return 0
        is_as_given = factor is None and not self._solver.settings.alpha
        space = self._given if is_as_given else self._solver.mapped(factor)
        targets = find_targets(space, self._known, n_neighbors, self._solver.workers)
        pairs = targets.to_array()
        if self._solver.settings.trims:
            classes = self._known.of_each_row()[pairs[:, 0], 0]
            is_kept = ~remote_targets(space, pair_lengths(space, pairs), classes)
            targets = PairList.from_sorted(pairs[is_kept], space.shape[0])
        n_trimmed = len(pairs) - len(targets.partners)
        self._supervision = FromLabels(targets, self._known, n_trimmed)
        return n_trimmed

    def solve(self, start: Array | None, tol: float, is_last: bool) -> Solution:
        return self._solver.solve(self._supervision, start, tol, is_last)

    def from_features(self, components: Array) -> Array:
        return self._solver.from_features(components)

    def to_features(self, factor: Array, is_last: bool) -> Array:
        return self._solver.components(factor) if is_last else self._solver.to_features(factor)
