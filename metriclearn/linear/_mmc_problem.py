"""MMC for given pairs, from whitening to a map of the features, with a full or diagonal matrix."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from metriclearn._linalg import BLOCK_ENTRIES, dense, squared_norms
from metriclearn._threads import row_blocks
from metriclearn._typing import Array
from metriclearn.convex import check_size
from metriclearn.convex.separation import solve_separation
from metriclearn.distances import PairList, differences, make_points
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._pair_learner import WeightedPairs
from metriclearn.linear._prior import feature_variances
from metriclearn.linear._whitening import null_space_groups, whiten
from metriclearn.objectives.separation import (
    DiagonalDifferences,
    IndexedDifferences,
    PairDifferences,
    Separation,
    StoredDifferences,
    spread,
)
from metriclearn.solvers.descent import minimise_to_gap
from metriclearn.solvers.projected_gradient import ProjectedGradient
from metriclearn.solvers.solution import History, Solution, relative_gap

# The prior's share of the cost, per unit of alpha. At 1, it hides the correlations among
# similar pairs long before the determinant has stopped the rank from collapsing.
SHRINKAGE = 1 / 8


class Options(NamedTuple):
    """The parameters of MMC that define and stop one solve."""

    alpha: float
    squared: bool
    solver: str
    tol: float
    max_iter: int


class _Problem(ABC):
    """MMC for given pairs. A subclass whitens, and relates whitened factors to the features."""

    _is_diagonal: bool
    _whitened: PairDifferences
    _precision: Array
    # A map that separates dissimilar pairs and no similar one, if there is such a map.
    _zero_cost_solution: Array | None = None

    def __init__(self, dissimilar: WeightedPairs, options: Options) -> None:
        self._dissimilar, self._options = dissimilar, options
        self._share = options.alpha / (1 + options.alpha)

    @abstractmethod
    def _whitened_differences(self) -> Array: ...
    @abstractmethod
    def _whitened_matrix(self, components: Array) -> Array: ...
    @abstractmethod
    def _unwhitened(self, factor: Array) -> Array: ...
    @abstractmethod
    def _leading(self, factor: Array, n_components: int) -> tuple[Array, bool]:
        """Keep the outputs of most variance, and say whether any variance was lost."""

    @abstractmethod
    def _pull(self, factor: Array) -> float: ...
    @abstractmethod
    def _dissimilar_distances(self, factor: Array) -> Array: ...
    @abstractmethod
    def _components(self, factor: Array, n_components: int) -> Array: ...

    def _rounding(self, objective: float) -> float:
        """Estimate how far rounding has moved the gap, given the objective that was reached."""
        return 0.0

    def _spread(self, squared_distances: Array) -> float:
        return spread(squared_distances, self._dissimilar.weights, self._options.squared)

    def _prior_terms(self, prior_distances: Array, variances: Array) -> tuple[float, float]:
        """Return the prior's weight in the cost, and the precision at which its spread is 1."""
        precision = self._spread(prior_distances) if self._share else 1.0
        # Where similar rows are all copies, they give the prior no scale of their own.
        pull = float(variances.mean() or 1.0)
        return SHRINKAGE * self._options.alpha * pull / precision, precision

    def _minimise(self, start: Array | None, history: History) -> Solution:
        options, weights = self._options, self._dissimilar.weights
        n_dims = self._whitened.n_dims
        objective = Separation(
            self._whitened, weights, options.squared, self._share, self._precision
        )
        identity = np.ones(n_dims) if self._is_diagonal else np.eye(n_dims)
        if options.solver == "cvxpy":
            check_size(len(weights), n_dims, self._is_diagonal)
            matrix = solve_separation(
                self._whitened_differences(),
                weights,
                options.squared,
                self._is_diagonal,
                self._share,
            )
            point = objective.proximal_point(matrix, 1e-20)
            gap = relative_gap(point.exact, objective.dual_bound(point))
            history.record(1, point.exact, gap)
            return Solution(point.factor, point.exact, gap, gap <= options.tol, 1)

        first = objective.proximal_point(identity / n_dims, 0)
        # Without a prior the tangent's optimum has rank one, where the roots bend too sharply.
        if options.squared or self._share:
            first = objective.tangent_optimum(first)
        if start is not None and (matrix := self._whitened_matrix(start)).any():
            warm = objective.proximal_point(matrix / np.vdot(matrix, identity), 1e-20)
            first = min(first, warm, key=lambda point: point.value)
        optimiser = ProjectedGradient()
        return minimise_to_gap(objective, optimiser, first, options.tol, options.max_iter, history)

    def solve(self, start: Array | None, n_components: int, history: History) -> Solution:
        """Solve, and return ``components_`` as the factor, scaled to meet the constraint."""
        if self._zero_cost_solution is None:
            solution = self._minimise(start, history)
            factor, rounding = self._unwhitened(solution.factor), self._rounding(solution.objective)
            solution = replace(solution, factor=factor, rounding=rounding)
        else:
            solution = Solution(self._zero_cost_solution, 0.0, 0.0, True, 0)
            history.record(0, 0.0, 0.0)
        history.end_pass(solution.n_iter)
        factor, is_cut = self._leading(solution.factor, n_components)
        distances = self._dissimilar_distances(factor)
        if (reached := self._spread(distances)) == 0:
            raise ValueError(f"n_components={n_components} separates no dissimilar pair. Raise it.")
        if is_cut:
            solution = replace(solution, objective=self._pull(factor) / reached, gap=np.nan)
        return replace(solution, factor=self._components(factor / np.sqrt(reached), n_components))


class FullProblem(_Problem):
    """MMC with a full matrix."""

    _is_diagonal = False

    def __init__(
        self,
        context: FitContext,
        similar: WeightedPairs,
        dissimilar: WeightedPairs,
        options: Options,
    ) -> None:
        X, n_pairs = context.X, len(dissimilar.pairs)
        stores = n_pairs <= 3 * X.shape[0] and n_pairs * min(X.shape) <= BLOCK_ENTRIES
        if not stores:
            dissimilar = dissimilar.where(np.argsort(dissimilar.pairs[:, 0]))
        super().__init__(dissimilar, options)
        self._working = working = context.working_basis()
        self._workers, pairs = context.workers, self._dissimilar.pairs
        self._stored = dense(differences(working.rows, pairs)) if stores else None
        self._scatter = working.pair_scatter(*similar)
        ones = np.ones(working.n_dims)
        lengths = (
            DiagonalDifferences(working.rows, ones, pairs).measure(ones) if self._share else ones
        )
        weight, precision = self._prior_terms(lengths, np.diag(self._scatter.matrix))
        floors = context.floors_of(self._scatter.matrix, working) * bool(self._share)
        self._whitening = whiten(working, self._scatter.plus_diagonal(floors), weight, precision)
        self._precision = self._whitening.precision
        groups = null_space_groups(working, self._whitening)
        if groups is not None and (groups.labels[pairs[:, 0]] != groups.labels[pairs[:, 1]]).any():
            self._zero_cost_solution = groups.factor
        else:
            self._whitened = self._differences_in(self._whitening.basis)

    def _rounding(self, objective: float) -> float:
        return self._whitening.rounding(
            objective * self._spread(np.ones(len(self._dissimilar.pairs)))
        )

    def _differences_in(self, basis: Array) -> PairDifferences:
        if self._stored is not None:
            return StoredDifferences(basis.T @ self._stored.T)
        points = make_points(self._working.rows, basis, self._workers)
        return IndexedDifferences(
            points, PairList.from_sorted(self._dissimilar.pairs, points.n_rows)
        )

    def _whitened_differences(self) -> Array:
        return differences(self._working.rows, self._dissimilar.pairs) @ self._whitening.basis

    def _whitened_matrix(self, components: Array) -> Array:
        factor = self._working.from_features(components) @ self._whitening.inverse
        return factor.T @ factor

    def _unwhitened(self, factor: Array) -> Array:
        return factor @ self._whitening.basis.T

    def _leading(self, factor: Array, n_components: int) -> tuple[Array, bool]:
        return self._working.leading_rows(factor, n_components)

    def _pull(self, factor: Array) -> float:
        weights, rows = self._scatter.weights, self._scatter.rows
        blocks = row_blocks(len(weights), BLOCK_ENTRIES // factor.shape[1])
        return float(sum(weights[b] @ squared_norms(rows(b) @ factor.T) for b in blocks))

    def _dissimilar_distances(self, factor: Array) -> Array:
        return self._differences_in(factor.T).measure(np.eye(len(factor)))

    def _components(self, factor: Array, n_components: int) -> Array:
        return self._working.components(factor, n_components)


class DiagonalProblem(_Problem):
    """MMC with a diagonal matrix. A factor is a vector, with a weight for each varying feature."""

    _is_diagonal = True

    def __init__(
        self,
        context: FitContext,
        similar: WeightedPairs,
        dissimilar: WeightedPairs,
        options: Options,
    ) -> None:
        super().__init__(dissimilar, options)
        X, scales = context.X, context.scales
        self._n_features, self._kept = X.shape[1], np.flatnonzero(scales)
        self._X = X[:, self._kept] if sparse.issparse(X) else X.take(self._kept, axis=1)
        scales = scales[self._kept]
        ones = np.ones(len(scales))
        self._unscaled = DiagonalDifferences(self._X, ones, dissimilar.pairs)
        self._pulls = DiagonalDifferences(self._X, ones, similar.pairs).scatter(similar.weights)
        variances = self._pulls * scales**2
        weight, precision = self._prior_terms(self._unscaled.measure(scales), variances)
        costs = variances + weight * precision
        if self._share:
            total = feature_variances(self._X) @ scales**2
            costs += context.floors[self._kept] * variances.sum() / total
        is_free = (costs == 0) & (self._unscaled.scatter(dissimilar.weights) > 0)
        if is_free.any():
            self._zero_cost_solution = scales * is_free
        costs[costs == 0] = 1  # no pair differs in these features, so any cost will do
        self._basis, self._precision = scales / np.sqrt(costs), precision / costs
        self._whitened = DiagonalDifferences(self._X, self._basis, dissimilar.pairs)

    def _whitened_differences(self) -> Array:
        return dense(differences(self._X, self._dissimilar.pairs)) * self._basis

    def _whitened_matrix(self, components: Array) -> Array:
        return (components[:, self._kept] ** 2).sum(axis=0) / self._basis**2

    def _unwhitened(self, factor: Array) -> Array:
        return factor * self._basis

    def _ranking(self, factor: Array) -> Array:
        return np.argsort(-(factor**2) * feature_variances(self._X), kind="stable")

    def _leading(self, factor: Array, n_components: int) -> tuple[Array, bool]:
        kept = factor.copy()
        kept[self._ranking(factor)[n_components:]] = 0
        return kept, bool((kept != factor).any())

    def _pull(self, factor: Array) -> float:
        return float(self._pulls @ factor**2)

    def _dissimilar_distances(self, factor: Array) -> Array:
        return self._unscaled.measure(factor)

    def _components(self, factor: Array, n_components: int) -> Array:
        components = np.zeros((n_components, self._n_features))
        if n_components == self._n_features:
            components[self._kept, self._kept] = factor
        else:
            chosen = self._ranking(factor)[:n_components]
            components[np.arange(len(chosen)), self._kept[chosen]] = factor[chosen]
        return components
