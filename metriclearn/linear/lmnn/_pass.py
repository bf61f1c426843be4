"""One pass of LMNN: the problem for fixed targets, from whitening to a solved map."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from metriclearn._linalg import principal_axes, psd_factor
from metriclearn._threads import row_blocks
from metriclearn._typing import Array, Samples
from metriclearn.backends import open_backend
from metriclearn.constraints import ClassRanges
from metriclearn.convex import check_size
from metriclearn.convex.large_margin import solve_large_margin
from metriclearn.distances import PairList, Points, differences, make_points
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._whitening import Whitening, null_space_groups, whiten
from metriclearn.objectives.hinge import Hinge, ListedHinge
from metriclearn.objectives.impostor_hinge import ImpostorHinge
from metriclearn.objectives.large_margin import LargeMargin
from metriclearn.objectives.penalties import LogDetPenalty
from metriclearn.objectives.thin_margin import (
    FEWEST_DIMENSIONS,
    FIRST_RANK,
    GrowingMargin,
    ThinMargin,
)
from metriclearn.solvers.cutting_planes import minimise_by_cuts
from metriclearn.solvers.lbfgs import LBFGS
from metriclearn.solvers.projected_gradient import ProjectedGradient
from metriclearn.solvers.solution import History, Solution
from metriclearn.solvers.working_set import minimise_in_rounds

# A pass that only ranks neighbours sums its hinge over between this many anchors and twice as many.
RANKING_ANCHORS = 10_000


class Supervision(Protocol):
    """The targets and the triplets of one pass."""

    @property
    def targets(self) -> PairList: ...

    def hinge(
        self, points: Points, covariance: Array, margin: float, groups: Array | None
    ) -> Hinge | None:
        """Return the hinge of the triplets that lie within one group, if there are any."""


class FromLabels(NamedTuple):
    """Supervision in which every row of another class may be an impostor."""

    targets: PairList
    classes: ClassRanges
    n_trimmed: int = 0

    def hinge(
        self, points: Points, covariance: Array, margin: float, groups: Array | None
    ) -> Hinge | None:
        ranges = self.classes.of_each_row()
        if groups is not None:
            cells = np.unique(np.column_stack([groups, ranges[:, 0]]), axis=0)
            is_mixed = np.bincount(cells[:, 0]) > 1
            if not is_mixed[groups[np.diff(self.targets.starts) > 0]].any():
                return None
        return ImpostorHinge(points, covariance, ranges, self.targets, margin, groups)


class FromTriplets(NamedTuple):
    """Supervision by a list of weighted triplets."""

    targets: PairList
    triplets: Array
    weights: Array

    def hinge(
        self, points: Points, covariance: Array, margin: float, groups: Array | None
    ) -> Hinge | None:
        kept = np.ones(len(self.triplets), bool)
        if groups is not None:
            kept = groups[self.triplets[:, 0]] == groups[self.triplets[:, 2]]
        if not kept.any():
            return None
        return ListedHinge(points, self.triplets[kept], self.weights[kept], margin)


class Settings(NamedTuple):
    """The parameters of LMNN that a pass needs."""

    n_components: int
    margin: float
    push_weight: float
    alpha: float
    trims: bool
    solver: str
    max_iter: int
    backend: str
    device: Any
    is_low_rank: bool


class PassSolver:
    """The solver of one fit's passes. Starts and solutions are maps of its working basis."""

    def __init__(self, context: FitContext, settings: Settings) -> None:
        self.settings, self.workers, self.history = settings, context.workers, context.history
        self.working = context.working_basis()
        self.backend = open_backend(settings.backend, self.working.rows, settings.device)

    def first_map(self, known: ClassRanges | FromTriplets) -> Array | None:
        """Return the map that chooses the first targets, or None for the prior."""
        return None

    def mapped(self, factor: Array | None) -> Samples:
        rows = self.working.rows
        if factor is None or sparse.issparse(rows):
            return rows if factor is None else rows @ factor.T
        out = np.empty((len(rows), len(factor)))
        blocks = row_blocks(len(rows), max(1024, 2**24 // factor.size))
        self.workers.map(lambda block: np.matmul(rows[block], factor.T, out=out[block]), blocks)
        return out

    def from_features(self, components: Array) -> Array:
        return self.working.from_features(components)

    def to_features(self, factor: Array) -> Array:
        return self.working.to_features(factor)

    def components(self, factor: Array) -> Array:
        return self.working.components(factor, self.settings.n_components)

    def solve(
        self, supervision: Supervision, start: Array | None, tol: float, needs_proof: bool = True
    ) -> Solution:
        pairs = supervision.targets.to_array()
        if self.settings.solver == "cvxpy":
            check_size(len(pairs), self.working.n_dims)
        scatter = self.working.pair_scatter(
            pairs, np.full(len(pairs), 1 - self.settings.push_weight)
        )
        # The prior is scaled to a mean squared target distance of 1, whatever the margin.
        typical = np.trace(scatter.matrix) / scatter.weights.sum()
        if typical < 1e-24 * self.working.n_dims:
            typical = np.trace(self.working.covariance)
        whitening = whiten(self.working, scatter, self.settings.alpha, typical)
        groups = null_space_groups(self.working, whitening)
        if whitening.basis.size == 0:  # every target is a copy of its row
            nothing = np.zeros((self.working.n_dims, 1))
            whitening = whitening._replace(basis=nothing, inverse=nothing, precision=np.zeros(1))

        points = make_points(self.working.rows, whitening.basis, self.workers)
        covariance = self._covariance(supervision, whitening.basis)
        hinge = supervision.hinge(
            points, covariance, self.settings.margin, groups and groups.labels
        )
        if hinge is None:
            solution = Solution(np.zeros((1, points.n_dims)), 0.0, 0.0, True, 0)
            self.history.record(0, 0.0, 0.0)
        else:
            penalty = LogDetPenalty(self.settings.alpha, whitening.precision)
            size = np.sqrt(self.settings.margin * len(pairs))
            first = None if start is None else start @ whitening.inverse
            push = self.settings.push_weight
            if isinstance(hinge, ImpostorHinge):
                if not needs_proof and (step := hinge.n_anchors // RANKING_ANCHORS) > 1:
                    hinge, push = hinge.on_every(step), step * push
                if (step := _sampling_step(hinge)) > 1 or first is not None:
                    hinge.expect_few_changes()
                if step > 1 and first is None:
                    # A sample of the anchors takes the long first steps at a fraction of the cost.
                    rough = copy.copy(self)
                    rough.history, rough.settings = (
                        History(),
                        self.settings._replace(max_iter=min(self.settings.max_iter, 30)),
                    )
                    sampled = LargeMargin(hinge.on_every(step), step * push, penalty)
                    first = rough._minimise(
                        sampled, whitening, covariance, None, size, 0.1, False
                    ).factor
                hinge = self.backend(hinge, whitening.basis)
            objective = LargeMargin(hinge, push, penalty)
            solution = self._minimise(
                objective, whitening, covariance, first, size, tol, needs_proof
            )
        self.history.end_pass(solution.n_iter)

        factor = solution.factor @ whitening.basis.T
        if groups is not None:
            reach = (
                self.settings.margin + points.measure(solution.factor, supervision.targets).max()
            )
            factor = np.vstack([np.sqrt(reach) * groups.factor, factor])
            factor, is_cut = self.working.leading_rows(factor, self.settings.n_components)
            if is_cut:
                solution = replace(solution, objective=self._value(supervision, factor), gap=np.nan)
        # The multipliers sum to about the objective over the margin.
        rounding = whitening.rounding(solution.objective / self.settings.margin)
        rounding += groups.rounding if groups else 0
        return replace(solution, factor=factor, rounding=rounding)

    def _covariance(self, supervision: Supervision, basis: Array) -> Array:
        """Return the covariance that shapes a start, without the rows that lost their targets."""
        if not (isinstance(supervision, FromLabels) and supervision.n_trimmed):
            return self.working.covariance_under(basis.T)
        anchors = np.flatnonzero(np.diff(supervision.targets.starts))
        pairs = np.column_stack([anchors, np.random.default_rng(0).permutation(anchors)])
        scatter = self.working.pair_scatter(pairs, np.full(len(pairs), 0.5 / len(pairs)))
        return basis.T @ scatter.matrix @ basis

    def _value(self, supervision: Supervision, factor: Array) -> float:
        """Return the objective of any map of the working basis, without a prior."""
        points = make_points(self.working.rows, factor.T, self.workers)
        identity = np.eye(len(factor))
        hinge = supervision.hinge(
            points, self.working.covariance_under(factor), self.settings.margin, None
        )
        assert hinge is not None
        pull = points.measure(identity, supervision.targets).sum()
        return (1 - self.settings.push_weight) * pull + self.settings.push_weight * hinge.total(
            identity
        )

    def _minimise(
        self,
        objective: LargeMargin,
        whitening: Whitening,
        covariance: Array,
        start: Array | None,
        size: float,
        tol: float,
        needs_proof: bool,
    ) -> Solution:
        n_dims = len(covariance)
        rank = min(self.settings.n_components, n_dims)
        limits = tol, self.settings.max_iter, self.history
        terms = objective.push, objective.penalty
        thin = ThinMargin(objective.hinge, *terms)

        def starting_factor(n_rows: int) -> Array:
            factor = _starting_factor(start, covariance, n_rows, size)
            return objective.best_multiple(factor) if start is None else factor

        if self.settings.solver in ("auto", "lbfgs"):
            alpha, damping = self.settings.alpha, 0.4
            if rank == n_dims >= FEWEST_DIMENSIONS and isinstance(objective.hinge, ImpostorHinge):
                growing = GrowingMargin(objective.hinge, *terms)
                damping = 0.4 if alpha else 0.1  # without a prior, many rows must die out
                if start is None or not start.any():
                    first = starting_factor(FIRST_RANK)
                    objective = growing.with_bulk(alpha * np.eye(n_dims), FIRST_RANK)
                else:
                    objective, first = growing.starting_at(start)
            else:
                first, objective = starting_factor(rank), objective if rank == n_dims else thin
            optimiser, is_warm = LBFGS(first.shape, damping=damping), start is not None
            # Between thin steps, BLAS's idle threads would only slow the pool.
            with self.workers.blas_threads(False) if len(first) < n_dims < 2048 else nullcontext():
                return minimise_in_rounds(
                    objective, optimiser, first, *limits, is_warm, needs_proof
                )
        first = starting_factor(n_dims)
        if self.settings.solver == "cvxpy":
            solve = partial(self._solve_conic, whitening.basis)
            solution = minimise_by_cuts(objective, solve, first, *limits)
        else:
            solution = minimise_in_rounds(objective, ProjectedGradient(), first, *limits)
        if rank == n_dims:
            return solution
        # A limit on the rank is not convex, so only L-BFGS can finish the job.
        self.history.skip(solution.n_iter)
        first = _starting_factor(solution.factor, covariance, rank, size)
        return minimise_in_rounds(thin, LBFGS(first.shape), first, *limits)

    def _solve_conic(self, basis: Array, triplets: Array, costs: Array) -> tuple[Array, Array]:
        check_size(len(triplets), basis.shape[1])
        to_targets, to_impostors = (
            differences(self.working.rows, triplets[:, [0, column]]) @ basis for column in (1, 2)
        )
        return solve_large_margin(
            to_targets, to_impostors, costs, self.settings.margin, self.settings.alpha
        )


def _sampling_step(hinge: ImpostorHinge) -> int:
    """Return how many anchors one can stand for, or 1 if a sample would not save time."""
    # The optimum for 16 d² anchors is a few percent above that for all.
    step = hinge.n_anchors // max(4096, 16 * hinge.points.n_dims**2)
    return step if step >= 6 else 1


def _starting_factor(start: Array | None, covariance: Array, rank: int, size: float) -> Array:
    """Return a map with ``rank`` independent rows, since L-BFGS cannot revive a zero row."""
    n_dims = len(covariance)
    if start is None or not start.any():
        # Favour the directions in which rows differ much more than targets do.
        variances, axes = principal_axes(covariance)
        factor = (axes * np.maximum(variances, 1e-6 * variances[0] or 1.0) ** 0.25).T[:rank]
        return factor * (size / np.linalg.norm(factor))
    matrix = start.T @ start
    factor = psd_factor(matrix + 1e-4 * np.trace(matrix) / n_dims * np.eye(n_dims))
    if rank == n_dims:
        return factor
    return principal_axes(factor @ covariance @ factor.T)[1][:, :rank].T @ factor
