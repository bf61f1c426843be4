"""The base of NCA and MLKR."""

from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from metriclearn._linalg import principal_axes, take_rows
from metriclearn._typing import Array
from metriclearn._validation import check_count, check_number, check_option, make_generator
from metriclearn.base import IterativeLearner, estimator_parameters
from metriclearn.constraints import stratified_rows
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._prior import PRIORS
from metriclearn.linear._working_basis import WorkingBasis
from metriclearn.objectives.penalised import Loss, Penalised
from metriclearn.objectives.penalties import LogDetPenalty
from metriclearn.objectives.soft_neighbors import SoftNeighborError
from metriclearn.solvers.descent import minimise_locally
from metriclearn.solvers.lbfgs import LBFGS

# Under the prior, the covariance has this Frobenius norm. Squared distances then vary by a few
# units in any dimension, so that the softmax is neither flat nor saturated.
SHARPNESS = 3.0


@estimator_parameters
class SoftNeighborLearner(IterativeLearner):
    """A learner that minimises the leave-one-out loss of a stochastic nearest-neighbour rule."""

    _: KW_ONLY
    alpha: float = 0.3
    prior: str = "auto"
    init: ArrayLike | None = None
    max_anchors: int | None = None
    n_components: int | None = None
    tol: float = 3e-3
    max_iter: int = 500
    warm_start: bool = False
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    _stored = ("anchors_",)

    def _check_parameters(self) -> None:
        check_number("alpha", self.alpha, allow_low=True)
        check_count("max_anchors", self.max_anchors, allow_none=True)
        check_option("prior", self.prior, PRIORS)
        self._check_solver_parameters()

    def _start(self, working: WorkingBasis, loss: Loss, scale: float, n_components: int) -> Array:
        rank, given = min(n_components, working.n_dims), None
        if self._starts_warm() and len(self.components_) == n_components:
            given = self.components_
        elif self.init is not None:
            given = check_array(self.init, dtype=np.float64, input_name="init")
            if given.shape != (shape := (n_components, self.n_features_in_)):
                raise ValueError(f"init must have the shape {shape}, not {given.shape}.")
        if given is not None:
            _, lengths, right = np.linalg.svd(working.from_features(given), full_matrices=False)
            return np.maximum(lengths, 1e-6 * scale)[:, None] * right  # a zero row would stay zero
        factor = scale * np.eye(working.n_dims)
        if rank == working.n_dims:
            return factor
        # Keep the directions along which stretching lowers the error fastest.
        return scale * principal_axes(-loss(factor)[1])[1][:, :rank].T

    def _solve(
        self, context: FitContext, order: Array, y: Array, is_regression: bool, n_components: int
    ) -> None:
        """Fit to the context's rows, which are the rows of X in the given ``order``."""
        n_anchors, self.anchors_ = min(self.max_anchors or len(y), len(y)), None
        if n_anchors < len(y):
            anchors = stratified_rows(y, n_anchors, make_generator(self.random_state))
            moved = np.concatenate([anchors, np.delete(np.arange(len(y)), anchors)])
            context, y = context._replace(X=take_rows(context.X, moved)), y[moved]
            self.anchors_ = np.sort(order[anchors])
        working = context.working_basis()
        error = partial(SoftNeighborError, working.rows, y, is_regression, context.workers)
        exact = loss = error(n_anchors=n_anchors)
        # Where time matters and tol allows it, the steps run in float32.
        if len(y) > 500 and self.tol >= 1e-4 and isinstance(working.rows, np.ndarray):
            loss = error(np.float32, n_anchors)
        scale = np.sqrt(SHARPNESS / np.linalg.norm(working.covariance))
        penalty = LogDetPenalty(self.alpha, np.full(working.n_dims, scale**-2))
        objective = Penalised(loss, penalty)
        first = objective.evaluate(self._start(working, loss, scale, n_components))
        optimiser = LBFGS(first.factor.shape)
        solution = minimise_locally(
            objective, optimiser, first, self.tol, self.max_iter, context.history
        )
        if loss is not exact:
            value = Penalised(exact, penalty).evaluate(solution.factor).value
            solution = replace(solution, objective=value)
            context.history.record(solution.n_iter, value, np.nan)
        context.history.end_pass(solution.n_iter)
        self._store(working.components(solution.factor, n_components), solution, context.history)
