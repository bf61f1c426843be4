"""Metric learning for kernel regression."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_X_y

from metriclearn._lazy import in_memory
from metriclearn._linalg import content_keys, take_rows
from metriclearn._typing import SamplesLike
from metriclearn._validation import check_complete, unchanged_on_error
from metriclearn.linear._fit_context import open_context
from metriclearn.linear._soft_neighbors import SoftNeighborLearner


class MLKR(SoftNeighborLearner):
    """A map for predicting a continuous target from near neighbours.

    Row i weighs each other row j by p(i, j), in proportion to exp(-‖L (xᵢ - xⱼ)‖²). Metric learning
    for kernel regression minimises::

        Σᵢ (yᵢ - Σⱼ p(i, j) yⱼ)² / variance(y)
            +  alpha (tr(L A₀⁻¹ Lᵀ) - log det(L A₀⁻¹ Lᵀ) - rank)

    ``alpha=0`` is the published problem.

    Parameters
    ----------
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    alpha : float, default=0.3
        The strength of the pull towards the prior, which curbs overfitting.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        The prior A₀ is Euclidean on standardised features ("diagonal") or on the features as given
        ("isotropic"). "auto" takes the second only where it gives plainly better neighbours on the
        training targets.
    init : ndarray of shape (n_components, n_features), optional
        The first L. Defaults to the prior, or its most useful directions.
    max_anchors : int, optional
        Sum the loss over a stratified sample of this many rows. Their neighbours still come from
        all rows, so the time grows in proportion to the rows. Defaults to every row.
    n_components : int, optional
        The number of rows of L. Defaults to the number of features.
    tol : float, default=3e-3
        Stop once three steps have each gained less than this share of the objective.
    max_iter : int, default=500
        The most iterations.
    warm_start : bool, default=False
        Start from the last fit. The problem stays the same.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.
    verbose : bool, default=False
        Show a progress bar with the objective.
    random_state : int, RandomState or Generator, optional
        Seeds the sample of ``max_anchors``. The fit is otherwise deterministic.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, for which A = LᵀL. Its outputs are uncorrelated on the training rows, and fall in
        variance.
    anchors_ : ndarray of int, or None
        The rows over which the loss was summed, or None if it was over all.
    objective_ : float
        The objective that was reached.
    duality_gap_ : float
        Always NaN, because the problem is not convex.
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
    Weinberger and Tesauro (2007). Metric learning for kernel regression. International Conference
    on Artificial Intelligence and Statistics.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from metriclearn import MLKR
    >>> MLKR(n_components=1).fit_transform(*load_diabetes(return_X_y=True)).shape
    (442, 1)
    """

    _learns_from_classes = False

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from a continuous target.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            A number for each row.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, y = in_memory(X, y)
            X, n_components = self._validate_training_samples(X)
            X, y = check_X_y(
                X, check_complete(y, "y"), accept_sparse="csr", y_numeric=True, estimator=self
            )
            target = np.asarray(y)
            if target.dtype.kind not in "biuf" or (target == target[0]).all():
                raise ValueError(
                    "y must hold numbers that are not all equal. For classes, use NCA."
                )
            order = np.lexsort((target, content_keys(X)))  # shuffling must not change the result
            target = target[order] / np.abs(target.astype(np.float64)).max()
            with open_context(self, take_rows(X, order), self.prior, target) as context:
                self._solve(
                    context, order, (target - target.mean()) / target.std(), True, n_components
                )
        return self
