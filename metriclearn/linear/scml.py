"""Sparse compositional metric learning."""

from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from metriclearn._linalg import dense, principal_axes, squared_norms, take_rows
from metriclearn._threads import Workers
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_count,
    check_number,
    check_option,
    make_generator,
    unchanged_on_error,
)
from metriclearn.base import IterativeLearner, estimator_parameters
from metriclearn.constraints import check_class_sizes, nearest_triplets, sample_negatives
from metriclearn.distances import differences, make_points, pair_scatter, search_neighbors
from metriclearn.linear._fit_context import (
    FitContext,
    distinct_constraints,
    labelled_rows,
    open_context,
)
from metriclearn.linear._prior import PRIORS
from metriclearn.linear._whitening import conditioning
from metriclearn.linear._working_basis import WorkingBasis
from metriclearn.objectives.basis_margin import BasisMargin
from metriclearn.objectives.hinge import ListedHinge
from metriclearn.solvers.non_negative import minimise_non_negative

# Directions are estimated from at most this many triplets in all, or in a region.
MOST_TRIPLETS_OVERALL = 4000
MOST_TRIPLETS_IN_A_REGION = 200


def _discriminants(
    rows: Samples, triplets: Array, n_basis: int, generator: np.random.Generator, workers: Workers
) -> Array:
    """Find directions in which negatives differ more than positives: overall, and then locally.

    Each is scaled so that positives differ by about 1 along it.
    """
    sample = generator.permutation(triplets)[:MOST_TRIPLETS_OVERALL]
    shares = np.full(len(sample), 1 / len(sample))
    pull, push = (pair_scatter(rows, sample[:, [0, side]], shares, workers) for side in (1, 2))
    variances, axes = principal_axes(pull)
    white = axes / np.sqrt(variances.clip(min=0) + 0.2 * (variances.mean() or 1.0))
    found = [principal_axes(white.T @ push @ white)[1]]
    per_region = max(1, len(pull) // 8)
    n_regions = -(-(n_basis - len(pull)) // per_region)
    if n_regions > 0:
        anchors = take_rows(rows, sample[:, 0]) @ white @ found[0][:, :16]
        centres = anchors[generator.integers(len(sample), size=n_regions)]
        size = min(MOST_TRIPLETS_IN_A_REGION, -(-len(sample) // 4))
        _, regions = search_neighbors(
            anchors, centres, size, np.zeros((n_regions, 2), int), workers
        )

        def leading(region: Array) -> Array:
            near, far = (
                dense(differences(rows, sample[region][:, [0, s]]) @ white) for s in (1, 2)
            )
            return principal_axes(far.T @ far - near.T @ near)[1][:, :per_region]

        found += workers.map(leading, list(regions))
    return (white @ np.hstack(found)[:, :n_basis]).T


@estimator_parameters
class SCML(IterativeLearner):
    """A metric that is a sparse sum of given or locally discriminative directions.

    With d the squared distance under A = Σ w b bᵀ, it minimises over w ≥ 0::

        mean over triplets of [1 + d(anchor, positive) - d(anchor, negative)]₊  +  beta Σ w

    Parameters
    ----------
    n_neighbors : int, default=3
        The number of each row's nearest rows of its own class that :meth:`fit` takes as positives.
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    n_impostors : int, default=10
        The number of rows of other classes that :meth:`fit` takes as negatives for each row.
    impostors : {"auto", "nearest", "random"}, default="auto"
        Which rows of other classes those are. Where classes overlap so much that no direction puts
        the nearest behind the positives, "auto" takes random ones.
    beta : float, default=0.01
        The weight of the L1 penalty. Higher values use fewer directions.
    basis : ndarray of shape (n_basis, n_features), optional
        The directions b. By default they are discriminants of the triplets, overall and in regions,
        scaled so that positives differ by about 1 along each.
    n_basis : int, optional
        How many directions to generate. Defaults to 20 more than twice the features.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        Neighbours are found, and directions generated, under a prior that is Euclidean on
        standardised features ("diagonal") or on the features as given ("isotropic"). "auto" takes
        the second only where it gives plainly better neighbours on the training labels.
    n_components : int, optional
        Keep this many leading components of the optimum. Defaults to the number of features.
    tol : float, default=1e-2
        Stop once ``duality_gap_`` is at most this.
    max_iter : int, default=10000
        The most iterations.
    warm_start : bool, default=False
        Start from the last fit. The problem stays the same.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.
    verbose : bool, default=False
        Show a progress bar with the objective and the gap.
    random_state : int, RandomState or Generator, optional
        Seeds the regions in which directions are generated.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, for which A = LᵀL. Its outputs are uncorrelated on the training rows, and fall in
        variance.
    basis_ : ndarray of shape (n_basis, n_features)
        The directions b.
    weights_ : ndarray of shape (n_basis,)
        Their weights w.
    impostors_ : str
        The negatives that were used: "nearest", "random", or "given" for :meth:`fit_triplets`.
    objective_ : float
        The objective that was reached.
    duality_gap_ : float
        (objective - proven lower bound) / objective, or NaN if ``n_components`` cut the optimum.
    converged_ : bool
        Whether the last pass met ``tol``.
    n_iter_ : int
        The number of iterations over all passes.
    history_ : list of dict
        The "pass", "iteration", "seconds", "objective" and "duality_gap" after each iteration.
    prior_ : str
        The kind of prior that was used.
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
    Shi, Bellet and Sha (2014). Sparse compositional metric learning. AAAI Conference on Artificial
    Intelligence.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import SCML
    >>> scml = SCML(random_state=0).fit(*load_wine(return_X_y=True))
    >>> bool((scml.weights_ == 0).any())
    True
    """

    n_neighbors: int = 3
    _: KW_ONLY
    n_impostors: int = 10
    impostors: str = "auto"
    beta: float = 0.01
    basis: ArrayLike | None = None
    n_basis: int | None = None
    prior: str = "auto"
    n_components: int | None = None
    tol: float = 1e-2
    max_iter: int = 10_000
    warm_start: bool = False
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    _stored = ("basis_", "weights_", "impostors_?")

    def _check_parameters(self) -> None:
        check_count("n_neighbors", self.n_neighbors)
        check_count("n_impostors", self.n_impostors)
        check_option("impostors", self.impostors, ("auto", "nearest", "random"))
        check_number("beta", self.beta)
        check_count("n_basis", self.n_basis, allow_none=True)
        check_option("prior", self.prior, PRIORS)
        self._check_solver_parameters()

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from class labels.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class of each row.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, classes, n_components = labelled_rows(self, X, y)
            check_class_sizes(classes.sizes, self.n_neighbors)
            with open_context(self, X, self.prior, classes) as context:
                working, counts = context.working_basis(), (self.n_neighbors, self.n_impostors)
                triplets = nearest_triplets(working.rows, classes, *counts, context.workers)
                weights = np.ones(len(triplets))
                for kind in ("nearest", "random") if self.impostors == "auto" else [self.impostors]:
                    if kind == "random":
                        generator = make_generator(self.random_state)
                        triplets[:, 2] = sample_negatives(classes, triplets[:, 0], generator)
                    self.impostors_ = kind
                    if self._solve(context, working, triplets, weights, n_components):
                        break
                else:
                    raise self._nothing_learned()
        return self

    def fit_triplets(
        self, X: SamplesLike, triplets: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn from triplets.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        triplets : array-like of int, of shape (m, 3)
            Row indices into X: anchor, positive, negative.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a triplet, and a weight of 2 repeats it.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            rows, listed, weights = distinct_constraints("triplets", X, triplets, 3, sample_weight)
            with open_context(self, X, self.prior, None, rows) as context:
                self.impostors_ = "given"
                if not self._solve(context, context.working_basis(), listed, weights, n_components):
                    raise self._nothing_learned()
        return self

    def _nothing_learned(self) -> ValueError:
        return ValueError(
            f"No direction is worth beta={self.beta} on these triplets. Lower beta, or check "
            "that positives can be nearer than negatives."
        )

    def _solve(
        self,
        context: FitContext,
        working: WorkingBasis,
        triplets: Array,
        weights: Array,
        n_components: int,
    ) -> bool:
        """Solve and store the result, unless the optimum is the zero matrix."""
        self.basis_: Array
        self.weights_: Array
        last = (self.basis_, self.weights_) if self._starts_warm() else None
        axes, rounding = np.eye(working.n_dims), 0.0
        if self.basis is None:
            n_basis, generator = (
                self.n_basis or 2 * working.n_dims + 20,
                make_generator(self.random_state),
            )
            basis = _discriminants(working.rows, triplets, n_basis, generator, context.workers)
            self.basis_ = working.to_features(basis)
        else:
            self.basis_ = check_array(self.basis, dtype=np.float64, copy=True, input_name="basis")
            if self.basis_.shape[1] != self.n_features_in_:
                raise ValueError(
                    f"basis must have a column for each of the {self.n_features_in_} features."
                )
            basis = working.from_features(self.basis_)
            # A given direction may be one in which the rows barely differ.
            if (change := conditioning(working)) is not None:
                axes, rounding, basis = change.basis, change.rounding(1), basis @ change.inverse
        # In these units a weight costs 1, and the objective is the stated one.
        points = make_points(working.rows, axes, context.workers)
        hinge = ListedHinge(points, triplets, weights / weights.sum(), 1.0)
        objective = BasisMargin(hinge, basis / np.sqrt(self.beta))
        spreads = squared_norms(
            dense(differences(working.rows, triplets[:500, :2]) @ axes @ basis.T)
        )
        start = np.full(len(basis), 2 * self.beta / (spreads.mean() or 1))
        if last is not None and np.array_equal(last[0], self.basis_):
            start = last[1] * self.beta
        solution = minimise_non_negative(objective, start, self.tol, self.max_iter, context.history)
        context.history.end_pass(solution.n_iter)
        if not solution.factor.any():
            return False
        self.weights_ = solution.factor / self.beta
        factor, is_cut = working.leading_rows(
            objective.factor(solution.factor) @ axes.T, n_components
        )
        solution = replace(solution, gap=np.nan if is_cut else solution.gap, rounding=rounding)
        self._store(working.components(factor, n_components), solution, context.history)
        return True
