"""Large margin nearest neighbour."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_count,
    check_number,
    check_option,
    unchanged_on_error,
)
from metriclearn.backends import BACKENDS, open_backend
from metriclearn.base import IterativeLearner
from metriclearn.constraints._classes import ClassRanges
from metriclearn.constraints._targets import check_class_sizes, find_targets
from metriclearn.distances._pair_list import PairList
from metriclearn.linear._fit_context import (
    distinct_constraints,
    in_class_order,
    open_context,
    ranking_tolerance,
)
from metriclearn.linear._lmnn_pass import Labelled, Listed, PassSolver
from metriclearn.linear._prior import PRIORS
from metriclearn.linear._working_basis import WorkingBasis
from metriclearn.solvers.solution import Solution

SOLVERS = ("auto", "lbfgs", "projected_gradient", "cvxpy")


class BaseLMNN(IterativeLearner):
    """What the transformer and the classifier share: the parameters, and learning from labels."""

    _stored: tuple[str, ...] = ("_earlier_passes",)

    def __init__(
        self,
        n_neighbors: int = 3,
        *,
        margin: float = 1.0,
        push_weight: float = 0.5,
        alpha: float = 10.0,
        prior: str = "auto",
        n_passes: int = 3,
        n_components: int | None = None,
        solver: str = "auto",
        tol: float = 1e-2,
        max_iter: int = 10_000,
        warm_start: bool = False,
        backend: str = "threads",
        device: Any = "auto",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.margin = margin
        self.push_weight = push_weight
        self.alpha = alpha
        self.prior = prior
        self.n_passes = n_passes
        self.n_components = n_components
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.backend = backend
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def _check_parameters(self) -> None:
        check_count("n_neighbors", self.n_neighbors)
        check_number("margin", self.margin)
        check_number("push_weight", self.push_weight, high=1)
        check_number("alpha", self.alpha, allow_low=True)
        check_option("prior", self.prior, PRIORS)
        check_count("n_passes", self.n_passes)
        check_option("solver", self.solver, SOLVERS)
        check_option("backend", self.backend, BACKENDS)
        self._check_solver_parameters()

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from class labels.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)

        Returns
        -------
        self
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            X, classes = in_class_order(X, y)
            check_class_sizes(classes, self.n_neighbors)
            with self._pass_solver(X, classes, n_components) as solver:
                frame = solver.frame
                solutions: list[Solution] = []
                starts = self._warm_starts(frame)
                # The published problem takes its targets in the features' own units.
                space = frame.rows if self.alpha else X
                for index in range(self.n_passes):
                    targets = find_targets(space, classes, self.n_neighbors, solver.workers)
                    start = solutions[-1].factor if solutions else None
                    start = starts[index] if index < len(starts) else start
                    is_last = index + 1 == self.n_passes
                    tol = self.tol if is_last else ranking_tolerance(self.tol)
                    solutions.append(solver.solve(Labelled(targets, classes), start, tol))
                    if is_last or solutions[-1].objective == 0:  # nothing is left to rank
                        break
                    space = frame.rows @ solutions[-1].factor.T
                self._finish(solver, solutions)
        return self

    @contextmanager
    def _pass_solver(
        self, X: Samples, classes: ClassRanges | None, n_components: int
    ) -> Iterator[PassSolver]:
        with open_context(self, X, self.prior if self.alpha else "diagonal", classes) as context:
            yield PassSolver(
                frame := context.frame(),
                n_components,
                float(self.margin),
                float(self.push_weight),
                float(self.alpha),
                self.solver,
                self.max_iter,
                context.workers,
                context.history,
                open_backend(self.backend if classes else "threads", frame.rows, self.device),
            )

    def _warm_starts(self, frame: WorkingBasis) -> list[Array]:
        """Each pass starts from where the same pass of the last fit ended."""
        if not self._starts_warm():
            return []
        return [frame.from_features(rows) for rows in [*self._earlier_passes, self.components_]]

    def _finish(self, solver: PassSolver, solutions: list[Solution]) -> None:
        *earlier, last = solutions
        self._earlier_passes = [solver.frame.to_features(solution.factor) for solution in earlier]
        components = solver.frame.components(last.factor, solver.n_components)
        self._store(components, last, solver.history)


class LMNN(BaseLMNN):
    """Large margin nearest neighbour: a metric for k-NN, learned from labels or triplets.

    With d(i, j) the squared distance under a positive semidefinite A, it minimises::

        (1 - push_weight) Σ d(i, j)  +  push_weight Σ [margin + d(i, j) - d(i, l)]₊
            +  alpha (tr(A A₀⁻¹) - log det(A A₀⁻¹) - n_features)

    over each row i, its target neighbours j and every row l of another class.
    ``alpha=0, n_passes=1`` is the problem of Weinberger and Saul (2009). See :doc:`/lmnn`.

    Parameters
    ----------
    n_neighbors : int, default=3
        Target neighbours of each row.
    margin : float, default=1.0
        How far impostors must stay beyond the targets, in squared distance. Under the prior, the
        mean target is 1 away. With ``alpha=0`` the margin only scales the metric.
    push_weight : float, default=0.5
        The weight of the impostors against that of the targets, strictly between 0 and 1.
    alpha : float, default=10.0
        The strength of the pull towards the prior A₀, which keeps A at full rank.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        A₀ is Euclidean on standardised features ("diagonal") or on the features as given
        ("isotropic"). "auto" takes the second only where it gives plainly better neighbours on
        the training labels.
    n_passes : int, default=3
        The first pass chooses targets under the prior, or by Euclidean distance if ``alpha=0``.
        Each later pass chooses them under the metric just learned.
    n_components : int, optional
        Rows of ``components_``. Defaults to the number of features. Fewer make the problem
        non-convex.
    solver : {"auto", "lbfgs", "projected_gradient", "cvxpy"}, default="auto"
        All reach the same optimum. "auto" is "lbfgs", the fastest.
    tol : float, default=1e-2
        Stop once ``duality_gap_`` is at most this.
    max_iter : int, default=10000
        Most iterations in each pass.
    warm_start : bool, default=False
        Start from the last fit. The problem stays the same.
    backend : {"threads", "dask", "torch"}, default="threads"
        Where :meth:`fit` searches for impostors and sums over them. See :doc:`/large_problems`.
    device : str or torch.device, default="auto"
        For ``backend="torch"``. "auto" takes a GPU if there is one.
    n_jobs : int, optional
        Threads. None takes as many as BLAS is allowed, and -1 takes every core.
        The result does not depend on it.
    verbose : bool, default=False
        Show a progress bar with the objective and the gap.
    random_state : int, RandomState or Generator, optional
        Unused, because the fit is deterministic. Accepted so that learners can be swapped.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L. Its outputs are uncorrelated on the training rows, and fall in variance.
    objective_ : float
        The objective of the last pass, over every triplet.
    duality_gap_ : float
        (objective - proven lower bound) / objective, or NaN if ``n_components`` limits the rank.
    converged_ : bool
        Whether the last pass met ``tol``.
    n_iter_ : int
        Iterations over all passes.
    history_ : list of dict
        "pass", "iteration", "seconds", "objective" and "duality_gap" after each complete search
        for impostors.
    prior_ : str
        The prior that was chosen. It has no effect if ``alpha=0``.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import LMNN
    >>> X, y = load_wine(return_X_y=True)
    >>> lmnn = LMNN().fit(X, y)
    >>> lmnn.transform(X).shape, lmnn.duality_gap_ <= lmnn.tol
    ((178, 13), True)
    """

    def fit_triplets(
        self, X: SamplesLike, triplets: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn from triplets, in one pass.

        Each distinct pair of anchor and positive is pulled once, as a target. Each triplet adds
        its hinge times its weight. Listing every triplet of :meth:`fit` gives the same problem.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        triplets : array-like of int, of shape (m, 3)
            Row indices into X: anchor, positive, negative.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a triplet, and a weight of 2 repeats it.

        Returns
        -------
        self
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            X, listed, weights = distinct_constraints("triplets", X, triplets, 3, sample_weight)
            targets = PairList.from_sorted(np.unique(listed[:, :2], axis=0), X.shape[0])
            with self._pass_solver(X, None, n_components) as solver:
                starts = self._warm_starts(solver.frame)
                start = starts[-1] if starts else None
                self._finish(
                    solver, [solver.solve(Listed(targets, listed, weights), start, self.tol)]
                )
        return self
