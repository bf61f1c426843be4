"""A classifier on the LMNN metric."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin

from metriclearn._threads import start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_option, encode_labels, unchanged_on_error
from metriclearn.base import estimator_parameters
from metriclearn.constraints import ClassRanges, order_by_content
from metriclearn.distances import nearest_neighbors, starts_of
from metriclearn.linear.lmnn import BaseLMNN
from metriclearn.objectives.energy import energies, target_reaches


@estimator_parameters
class LMNNClassifier(ClassifierMixin, BaseLMNN):
    """A nearest-neighbour classifier that learns the LMNN metric.

    With d(i, j) the squared distance under a positive semidefinite A, it minimises::

        (1 - push_weight) Σ d(i, j)  +  push_weight Σ [margin + d(i, j) - d(i, l)]₊
            +  alpha (tr(A A₀⁻¹) - log det(A A₀⁻¹) - n_features)

    over each row i, its target neighbours j and every row l of another class.
    It keeps the transformed training rows, and predicts from them. See :doc:`/lmnn`.

    Parameters
    ----------
    n_neighbors : int, default=3
        The number of target neighbours in training, and of voting neighbours in prediction.
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    margin : float, default=1.0
        How far impostors must stay beyond the targets, in squared distance. Under the prior, the
        mean target is 1 away. With ``alpha=0`` the margin only scales the metric.
    push_weight : float, default=0.5
        The weight of the impostors against that of the targets, strictly between 0 and 1.
    alpha : float, default=10.0
        The strength of the pull towards the prior A₀, which keeps A at full rank.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        The prior A₀ is Euclidean on standardised features ("diagonal") or on the features as given
        ("isotropic"). "auto" takes the second only where it gives plainly better neighbours on the
        training labels.
    n_passes : int, default=3
        The first pass chooses targets under the prior, or by Euclidean distance if ``alpha=0``.
        Each later pass chooses them under the metric just learned.
    max_anchors : int, optional
        Sum the loss over a stratified sample of this many rows. Their targets and impostors still
        come from all rows, so the time grows in proportion to the rows. Defaults to every row.
    n_components : int, optional
        The number of rows of ``components_``. Defaults to the number of features. Fewer make the
        problem non-convex.
    solver : {"auto", "lbfgs", "projected_gradient", "cvxpy"}, default="auto"
        All reach the same optimum. "auto" is "lbfgs", the fastest.
    tol : float, default=1e-2
        Stop once ``duality_gap_`` is at most this.
    max_iter : int, default=10000
        The most iterations in each pass.
    warm_start : bool, default=False
        Start from the last fit. The problem stays the same.
    backend : {"threads", "dask", "torch"}, default="threads"
        Where :meth:`fit` searches for impostors and sums over them. See :doc:`/large_problems`.
    device : str or torch.device, default="auto"
        The device of ``backend="torch"``. "auto" takes a GPU if there is one.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.
    verbose : bool, default=False
        Show a progress bar with the objective and the gap.
    random_state : int, RandomState or Generator, optional
        Seeds the sample of ``max_anchors``. The fit is otherwise deterministic.
    rule : {"knn", "energy"}, default="knn"
        "knn" takes the vote of the nearest rows, and a tie goes to the first class, as in
        scikit-learn. "energy" takes the label under which the query would add the least LMNN loss.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    components_ : ndarray of shape (n_components, n_features)
        The map L, for which A = LᵀL. Its outputs are uncorrelated on the training rows, and fall in
        variance.
    anchors_ : ndarray of int, or None
        The rows over which the loss was summed, or None if it was over all.
    objective_ : float
        The objective of the last pass, over every triplet.
    duality_gap_ : float
        (objective - proven lower bound) / objective, or NaN if ``n_components`` limits the rank.
    converged_ : bool
        Whether the last pass met ``tol``.
    n_iter_ : int
        The number of iterations over all passes.
    history_ : list of dict
        The "pass", "iteration", "seconds", "objective" and "duality_gap" after each complete search
        for impostors.
    prior_ : str
        The kind of prior that was chosen. It has no effect if ``alpha=0``.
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
    >>> from metriclearn import LMNNClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> LMNNClassifier(rule="energy").fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    _: KW_ONLY
    rule: str = "knn"

    _stored = (
        "classes_",
        "anchors_",
        "_earlier_passes",
        "_points",
        "_class_sizes",
        "_reaches",
        "_loss_terms",
    )

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn the metric, and keep the transformed rows.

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
            check_option("rule", self.rule, ("knn", "energy"))
            self.classes_, codes = encode_labels(y)
            super().fit(X, codes)
            points = np.asarray(self._embed(X))
            order = order_by_content(points)
            order = order[np.argsort(codes[order], kind="stable")]
            self._points, self._class_sizes = points[order], np.bincount(codes)
            classes = ClassRanges(order, starts_of(self._class_sizes))
            # The energy rule needs every row's targets, a cost that max_anchors is there to avoid.
            self._reaches = np.empty((self.n_neighbors, 0))
            if self.anchors_ is None or self.rule == "energy":
                with start_workers(self.n_jobs) as workers:
                    self._reaches = target_reaches(
                        self._points, classes, self.n_neighbors, self.margin, workers
                    )
            self._loss_terms = float(self.margin), float(self.push_weight)
        return self

    def predict_proba(self, X: SamplesLike) -> Array:
        """Score each class: its share of the votes, or a softmax of the negated energies.

        Neither is calibrated. Wrap the classifier in ``CalibratedClassifierCV`` for that.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to classify.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The scores, which sum to 1 in each row.
        """
        check_option("rule", self.rule, ("knn", "energy"))
        queries = self._embed(X)
        n_classes, n_neighbors = len(self.classes_), len(self._reaches)
        sizes = self._class_sizes  # compiled loops trust these, and they may come from a file
        lacks_reaches = self.anchors_ is not None and self._reaches.size == 0
        if lacks_reaches and self.rule == "energy":
            raise ValueError("With max_anchors, rule='energy' must be set before fit. Fit again.")
        if (
            sizes.min() < 1
            or self._reaches.shape[1:] != (0 if lacks_reaches else sizes.sum(),)
            or len(self._points) != sizes.sum()
        ):
            raise ValueError("The stored rows do not match their classes: the model is corrupted.")
        if self.rule == "energy":
            margin, push = self._loss_terms
            with start_workers(self.n_jobs) as workers:
                losses = energies(
                    queries, self._points, self._class_sizes, self._reaches, margin, push, workers
                )
            # The unit is the loss from one impostor that lies as near as the targets do.
            return softmax(-losses / (push * margin * n_neighbors), axis=1)
        n_voters = min(n_neighbors, len(self._points))
        _, nearest = nearest_neighbors(self._points, queries, n_voters, n_jobs=self.n_jobs)
        labels = np.repeat(np.arange(n_classes), self._class_sizes)[nearest]
        votes = np.zeros((len(queries), n_classes))
        np.add.at(votes, (np.arange(len(queries))[:, None], labels), 1)
        return votes / n_voters

    def predict(self, X: SamplesLike) -> Array:
        """Predict the class with the highest :meth:`predict_proba`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to classify.

        Returns
        -------
        ndarray of shape (n_samples,)
            The class of each row.
        """
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
