"""One pass of LMNN past the limit of a full matrix, on a map of low rank."""

import numpy as np

from metriclearn._typing import Array
from metriclearn.constraints import ClassRanges
from metriclearn.distances import WideRows, pair_lengths
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._low_rank import Directions, components_of
from metriclearn.linear.lmnn._pass import FromLabels, FromTriplets, Settings
from metriclearn.objectives.hinge import TripletList
from metriclearn.objectives.low_rank_margin import LowRankMargin, NearestTriplets
from metriclearn.objectives.penalties import LogDetPenalty
from metriclearn.solvers.lbfgs import LBFGS
from metriclearn.solvers.solution import Solution
from metriclearn.solvers.working_set import settle_in_rounds


class LowRankSolver:
    """The solver of one fit's passes. Starts and solutions are maps of the scaled features."""

    def __init__(self, context: FitContext, settings: Settings) -> None:
        self.settings, self.workers, self.history = settings, context.workers, context.history
        self._rows = WideRows(context.X, context.scales, context.workers)
        self._rank = min(settings.n_components, self._rows.n_rows - 1, self._rows.n_dims)
        self._directions = Directions(self._rows)

    def first_map(self, known: ClassRanges | FromTriplets) -> Array:
        if isinstance(known, ClassRanges):
            return self._directions.for_classes(known, self._rank)
        pairs = known.targets.to_array()
        return self._directions.for_pairs(pairs, np.ones(len(pairs)), self._rank)

    def mapped(self, factor: Array | None) -> Array:
        assert factor is not None
        return self._rows.project(factor).astype(np.float64)

    def from_features(self, components: Array) -> Array:
        factor = self._rows.from_features(components[components.any(axis=1)])
        is_whole = len(factor) == self._rank and np.linalg.cond(factor @ factor.T) < 1e6
        return factor if is_whole else self._directions.independent(factor, self._rank)

    def to_features(self, factor: Array) -> Array:
        return self._rows.to_features(factor, len(factor))

    def components(self, factor: Array) -> Array:
        return components_of(self._rows, factor, self.settings.n_components)

    def _triplets(self, known: FromLabels | FromTriplets) -> NearestTriplets | TripletList:
        margin = self.settings.margin
        if isinstance(known, FromTriplets):
            return TripletList(known.triplets, known.weights, margin, self._rows.n_rows)
        return NearestTriplets(known.classes.of_each_row(), known.targets, margin, self.workers)

    def solve(
        self,
        supervision: FromLabels | FromTriplets,
        start: Array | None,
        tol: float,
        needs_proof: bool,
    ) -> Solution:
        assert start is not None
        settings, pairs = self.settings, supervision.targets.to_array()
        # The prior is scaled to a mean squared target distance of 1, unless targets are copies.
        typical = pair_lengths(self._rows.values, pairs).mean(dtype=float) or self._directions.size
        objective = LowRankMargin(
            self._rows,
            supervision.targets,
            self._triplets(supervision),
            settings.push_weight,
            LogDetPenalty(settings.alpha, np.array([typical], np.float32)),
            width=settings.margin * np.clip(4 * np.sqrt(tol), 0.01, 0.4),
        )
        limits, floor = (tol, settings.max_iter, self.history), 0.01 * settings.margin * len(pairs)
        with self.workers.blas_threads(False):  # its idle threads would slow the pool
            solution = settle_in_rounds(
                objective, LBFGS(start.shape, np.float32), start, *limits, floor
            )
        self.history.end_pass(solution.n_iter)
        return solution
