"""A convex loss of the distances of listed pairs, plus a penalty that ties them to a prior."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import null_space, solve_triangular

from metriclearn._linalg import fix_signs, psd_factor
from metriclearn._typing import Array
from metriclearn.distances import PairList, make_points, pair_lengths
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._pair_learner import Limits
from metriclearn.linear._prior import prior_factor
from metriclearn.linear._whitening import whiten
from metriclearn.objectives.penalised import Penalised
from metriclearn.objectives.penalties import Penalty
from metriclearn.solvers.descent import minimise_to_gap
from metriclearn.solvers.lbfgs import LBFGS
from metriclearn.solvers.solution import Solution

# Given the pairs' squared distances, it returns its value and its derivative by each of them.
PairLoss = Callable[[Array], tuple[float, Array]]


class PenalisedPairs:
    """The problem ``loss(squared distances of the pairs) + penalty(A)``, as in ITML and LSML."""

    def __init__(self, context: FitContext, prior: Any, pairs: Array) -> None:
        self._root = None if isinstance(prior, str) else prior_factor(prior, context.X.shape[1])
        if self._root is not None:
            context = context._replace(X=context.X @ self._root.T)
        self._context, self._working, self._pairs = context, context.working_basis(), pairs

    def prior_distances(self) -> Array:
        """Return the pairs' squared distances under the prior."""
        return pair_lengths(self._working.rows, self._pairs)

    def solve(
        self,
        loss: PairLoss,
        penalty: Callable[[Array], Penalty],
        stiffness: Array,
        start: Array | None,
        limits: Limits,
    ) -> Solution:
        """Minimise to a proven gap, and return a map of the working basis.

        ``penalty`` is built from the diagonal of the inverse prior matrix, in the solver's
        coordinates. ``stiffness`` guesses the loss's slope for each pair, relative to the
        penalty's weight. It sets those coordinates, and so changes only the speed.
        """
        working, workers, history = self._working, self._context.workers, self._context.history
        whitening = whiten(working, working.pair_scatter(self._pairs, stiffness), alpha=1)
        points = make_points(working.rows, whitening.basis, workers)
        order = self._pairs[:, 0].argsort()
        listed, places = PairList.from_sorted(self._pairs[order], points.n_rows), order.argsort()

        def loss_of_factor(factor: Array) -> tuple[float, Array]:
            value, slopes = loss(points.measure(factor, listed)[places])
            return value, points.scatter_of(listed, slopes[order])

        objective = Penalised(loss_of_factor, penalty(whitening.precision))
        identity = np.eye(working.n_dims)
        starts = [np.diag(whitening.precision**-0.5), np.sqrt(working.n_dims) * identity]
        if start is not None:
            if self._root is not None:
                start = solve_triangular(self._root, start.T, trans=1).T
            factor = working.from_features(start) @ whitening.inverse
            starts.append(psd_factor(factor.T @ factor + 1e-8 * identity))
        first = min(map(objective.evaluate, starts), key=lambda point: point.value)
        solution = minimise_to_gap(objective, LBFGS(identity.shape), first, *limits, history)
        history.end_pass(solution.n_iter)
        factor = solution.factor @ whitening.basis.T
        slopes = loss(points.measure(solution.factor, listed)[places])[1]
        # The penalty's terms cancel near the prior, so a tiny objective is mostly their error.
        cancelled = 1e-13 * objective.penalty.value(2 * starts[0]) / (solution.objective or 1)
        rounding = whitening.rounding(np.abs(slopes).sum()) + cancelled
        return replace(solution, factor=factor, rounding=rounding)

    def in_features(self, solution: Solution, n_components: int) -> Solution:
        """Turn a solution's factor into ``components_``.

        Directions in which no training rows differ keep the prior, and come last.
        """
        working, scales = self._working, self._context.scales
        factor, is_cut = working.leading_rows(solution.factor, n_components)
        components, varies = working.components(factor, n_components), np.flatnonzero(scales)
        if working.n_dims < min(n_components, len(varies)):
            spanned = working.to_features(np.eye(working.n_dims))[:, varies] / scales[varies]
            unseen = null_space(spanned).T[: n_components - working.n_dims] * scales[varies]
            components[working.n_dims : working.n_dims + len(unseen), varies] = unseen
        components = fix_signs(components if self._root is None else components @ self._root)
        return replace(solution, factor=components, gap=np.nan if is_cut else solution.gap)
