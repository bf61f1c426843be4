"""LMNN, with its parameters chosen by cross-validation."""

import warnings
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._threads import start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_count, check_number, unchanged_on_error
from metriclearn.base import estimator_parameters
from metriclearn.constraints import find_targets
from metriclearn.linear._fit_context import FitContext, in_class_order
from metriclearn.linear._prior import choose_prior
from metriclearn.linear._tuning import (
    Fold,
    Parameters,
    TunedLearner,
    as_candidates,
    class_folds,
    nearest_to,
    split_items,
)
from metriclearn.linear.lmnn import LMNN, FromLabels, PassSolver
from metriclearn.solvers.solution import History

# A fold's metric only ranks neighbours, and that ranking settles long before its bound does.
FOLD_TOL = 0.1
STEPS_FROM_NOTHING, STEPS_FROM_OTHER_VALUES, STEPS_FROM_LAST_PASS = 16, 8, 3


class _Path:
    """The passes that have been solved on one fold, each started from the nearest earlier one."""

    def __init__(self, fold: Fold, solver: PassSolver) -> None:
        self._fold, self._solver, self._classes = fold, solver, fold.classes
        self._factors: dict[tuple[float, int, int], Array] = {}

    def _factor(self, alpha: float, n_neighbors: int, n_passes: int) -> Array:
        if (key := (alpha, n_neighbors, n_passes)) in self._factors:
            return self._factors[key]
        space = self._solver.working.rows
        start: Array | None
        if n_passes > 1:
            start = self._factor(alpha, n_neighbors, n_passes - 1)
            space, n_steps = space @ start.T, STEPS_FROM_LAST_PASS
        else:
            firsts = [other for other in self._factors if other[2] == 1]
            changes = [np.abs(np.log(np.divide(other, key))).sum() for other in firsts]
            start = self._factors[firsts[int(np.argmin(changes))]] if firsts else None
            n_steps = STEPS_FROM_OTHER_VALUES if firsts else STEPS_FROM_NOTHING
        targets = find_targets(space, self._classes, n_neighbors, self._solver.workers)
        solver = self._solver
        solver.settings = solver.settings._replace(alpha=alpha, max_iter=n_steps)
        solution = solver.solve(FromLabels(targets, self._classes), start, FOLD_TOL)
        self._factors[key] = solution.factor
        return solution.factor

    def losses(self, parameters: Parameters) -> Array:
        components = self._solver.working.to_features(self._factor(**parameters))
        return self._fold.losses(components, self._solver.workers)


@estimator_parameters
class LMNNCV(TunedLearner):
    """LMNN whose ``alpha``, ``n_neighbors`` and ``n_passes`` are chosen by cross-validation.

    It chooses the three in turn, by how well held-out rows agree with their nearest training rows,
    and starts each solve from the nearest one that it has. It then fits ``LMNN(**best_params_)`` on
    all rows. See :doc:`/tuning`.

    Parameters
    ----------
    n_neighbors : int or sequence of int, default=(3, 7, 15)
        The numbers of target neighbours to try.
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    alphas : float or sequence of float, default=(1.0, 10.0, 100.0, 1000.0)
        The strengths of the prior to try, which must be positive.
    max_passes : int, default=3
        Every number of passes up to this is tried.
    cv : int, splitter or iterable of splits, default=3
        A number of stratified folds, or anything that scikit-learn takes as ``cv``.
    margin : float, default=1.0
        How far impostors must stay beyond the targets, in squared distance. Under the prior, the
        mean target is 1 away.
    push_weight : float, default=0.5
        The weight of the impostors against that of the targets, strictly between 0 and 1.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        The prior A₀ is Euclidean on standardised features ("diagonal") or on the features as given
        ("isotropic"). "auto" takes the second only where it gives plainly better neighbours on the
        training labels.
    n_components : int, optional
        The number of rows of ``components_``. Defaults to the number of features. Fewer make the
        problem non-convex.
    tol : float, default=1e-2
        Stop once ``duality_gap_`` is at most this.
    max_iter : int, default=10000
        The most iterations in each pass.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.
    verbose : bool, default=False
        Show the progress of the search, and then that of the last fit.
    random_state : int, RandomState or Generator, optional
        Shuffles the rows of each class before they are dealt into folds. By default the folds
        depend on the rows' values alone, so the fit is deterministic.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, for which A = LᵀL. Its outputs are uncorrelated on the training rows, and fall in
        variance.
    alpha_ : float
        The strength that was chosen.
    n_neighbors_ : int
        The number of target neighbours that was chosen.
    n_passes_ : int
        The number of passes that was chosen.
    best_params_ : dict
        Those three, as parameters of :class:`LMNN`.
    cv_results_ : dict
        One entry for each candidate that was tried, under each key of ``best_params_`` and under
        "mean_loss" and "standard_error". The loss is between 0 and 1, and lower is better.
    objective_ : float
        The objective of the last pass, over every triplet.
    duality_gap_ : float
        (objective - proven lower bound) / objective, or NaN if ``n_components`` limits the rank.
    converged_ : bool
        Whether the last pass met ``tol``.
    n_iter_ : int
        The number of iterations over all passes of the fit on all rows.
    history_ : list of dict
        The "pass", "iteration", "seconds", "objective" and "duality_gap" after each complete search
        for impostors.
    prior_ : str
        The kind of prior that was chosen.
    feature_importances_ : ndarray of shape (n_features,)
        Each feature's variance times its entry on the diagonal of A, as a share of the sum.
    mean_, var_ : ndarray of shape (n_features,)
        The mean and the variance of each feature in the fit.
    n_features_in_ : int
        The number of features in the fit.
    feature_names_in_ : ndarray of str
        Their names, if X had column names.

    References
    ----------
    Weinberger and Saul (2009). Distance metric learning for large margin nearest neighbor
    classification. Journal of Machine Learning Research 10, 207-244.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import LMNNCV
    >>> X, y = load_wine(return_X_y=True)
    >>> lmnn = LMNNCV().fit(X, y)
    >>> sorted(lmnn.best_params_), lmnn.transform(X).shape
    (['alpha', 'n_neighbors', 'n_passes'], (178, 13))
    """

    n_neighbors: Any = (3, 7, 15)
    _: KW_ONLY
    alphas: Any = (1.0, 10.0, 100.0, 1000.0)
    max_passes: int = 3
    cv: Any = 3
    margin: float = 1.0
    push_weight: float = 0.5
    prior: str = "auto"
    n_components: int | None = None
    tol: float = 1e-2
    max_iter: int = 10_000
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    _stored = ("alpha_", "n_neighbors_", "n_passes_")

    def fit(self, X: SamplesLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Choose the parameters, and learn from all rows with them.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class of each row.
        groups : array-like of shape (n_samples,), optional
            The group of each row, for a ``cv`` such as ``GroupKFold``.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            alphas = [float(alpha) for alpha in as_candidates("alphas", self.alphas, check_number)]
            counts = as_candidates("n_neighbors", self.n_neighbors, check_count)
            check_count("max_passes", self.max_passes)
            learner = self._learner(LMNN, n_neighbors=counts[0])
            learner._check_parameters()
            X, n_components = self._validate_training_samples(X)
            rows, classes = in_class_order(X, y)
            splits = split_items(self.cv, classes, (X, y, groups), self.random_state)
            folds = class_folds(rows, classes, splits)
            # More targets than any row can have would repeat a candidate.
            counts = sorted({min(count, int(classes.sizes.max()) - 1) for count in counts})
            usual = {
                "alpha": nearest_to(10, alphas),
                "n_neighbors": nearest_to(7, counts),
                "n_passes": 1,
            }
            stages: list[list[Parameters]] = [
                [{"alpha": alpha} for alpha in sorted(alphas, reverse=True)],
                [{"n_neighbors": count} for count in counts],
                [{"n_passes": min(3, self.max_passes)}],  # LMNN's own, which wins a close contest
                [{"n_passes": 1 + index} for index in range(self.max_passes)],
            ]
            with start_workers(self.n_jobs) as workers:
                prior, paths = choose_prior(rows, self.prior, classes, workers), []
                for fold in folds:
                    context = FitContext(fold.X, prior.scales, workers, History(), *prior[2:])
                    paths.append(
                        _Path(fold, PassSolver(context, learner._settings(n_components, "threads")))
                    )
                best = self._search(
                    lambda chosen: np.concatenate([path.losses(chosen) for path in paths]),
                    [fold.held for fold in folds],
                    usual,
                    stages,
                )
            with warnings.catch_warnings():
                # The folds have shown that the small classes do no harm.
                warnings.filterwarnings("ignore", ".*fewer target neighbours")
                self._adopt(learner.set_params(**best).fit(rows, classes.of_each_row()[:, 0]))
            self.alpha_, self.n_neighbors_, self.n_passes_ = best.values()
        return self
