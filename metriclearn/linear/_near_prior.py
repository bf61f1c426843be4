"""The problem that ITML and LSML share: stay near a prior, and pay for the pairs' distances."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import null_space, solve_triangular

from metriclearn._linalg import fix_signs, psd_factor
from metriclearn._typing import Array
from metriclearn.distances._pair_list import PairList
from metriclearn.distances._points import make_points
from metriclearn.distances._scatter import pair_lengths, pair_scatter
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._prior import prior_factor
from metriclearn.linear._whitening import whiten
from metriclearn.objectives.near_prior import NearPrior
from metriclearn.solvers.descent import descend
from metriclearn.solvers.lbfgs import LBFGS
from metriclearn.solvers.solution import Solution


class NearPriorProblem:
    def __init__(self, context: FitContext, prior: Any, pairs: Array) -> None:
        self._root = None if isinstance(prior, str) else prior_factor(prior, context.X.shape[1])
        if self._root is not None:
            context = context._replace(X=context.X @ self._root.T)
        self._context, self._frame, self._pairs = context, context.frame(), pairs

    def prior_distances(self) -> Array:
        return pair_lengths(self._frame.rows, self._pairs)

    def solve(
        self,
        loss: Callable[[Array], tuple[float, Array]],
        alpha: float,
        stiffness: Array,
        start: Array | None,
        tol: float,
        max_iter: int,
    ) -> Solution:
        """``stiffness`` is about the loss's slope for each pair, and only speeds up the solver."""
        frame, workers, n_dims = self._frame, self._context.workers, self._frame.n_dims
        scatter = pair_scatter(frame.rows, self._pairs, stiffness / alpha, workers)
        whitening = whiten(scatter, 1, 1)
        points, order = (
            make_points(frame.rows, whitening.basis, workers),
            self._pairs[:, 0].argsort(),
        )
        listed, places = PairList.from_sorted(self._pairs[order], points.n_rows), order.argsort()

        def of_factor(factor: Array) -> tuple[float, Array]:
            value, slopes = loss(points.measure(factor, listed)[places])
            return value, points.scatter_of(listed, slopes[order])

        objective = NearPrior(of_factor, alpha, whitening.precision)
        starts = [np.diag(whitening.precision**-0.5), np.sqrt(n_dims) * np.eye(n_dims)]
        if start is not None:
            start = (
                start if self._root is None else solve_triangular(self._root, start.T, trans=1).T
            )
            factor = frame.from_features(start) @ whitening.inverse
            starts.append(psd_factor(factor.T @ factor + 1e-8 * np.eye(n_dims)))
        first = min(map(objective.evaluate, starts), key=lambda point: point.value)
        optimiser, history = LBFGS(objective, first.factor.shape), self._context.history
        solution = descend(objective, optimiser, first, tol, max_iter, history)
        history.end_pass(solution.n_iter)
        return replace(solution, factor=solution.factor @ whitening.basis.T)

    def in_features(self, solution: Solution, n_components: int) -> Solution:
        """Directions in which no training rows differ keep the prior, and come last."""
        frame, scales = self._frame, self._context.scales
        factor, is_cut = frame.leading_rows(solution.factor, n_components)
        components, varies = frame.components(factor, n_components), np.flatnonzero(scales)
        if frame.n_dims < min(n_components, len(varies)):
            spanned = frame.to_features(np.eye(frame.n_dims))[:, varies] / scales[varies]
            unseen = null_space(spanned).T[: n_components - frame.n_dims] * scales[varies]
            components[frame.n_dims : frame.n_dims + len(unseen), varies] = unseen
        components = fix_signs(components if self._root is None else components @ self._root)
        return replace(solution, factor=components, gap=np.nan if is_cut else solution.gap)
