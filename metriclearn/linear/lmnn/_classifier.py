"""A classifier on the LMNN metric."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin

from metriclearn._lazy import in_memory, is_lazy
from metriclearn._threads import start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_option, read_labels, unchanged_on_error
from metriclearn.base import estimator_parameters
from metriclearn.constraints import ClassRanges, order_by_content
from metriclearn.distances import nearest_neighbors, starts_of
from metriclearn.linear.lmnn._estimator import BaseLMNN
from metriclearn.objectives.energy import energies, target_reaches


@estimator_parameters
class LMNNClassifier(ClassifierMixin, BaseLMNN):
    """A nearest-neighbour classifier that learns the LMNN metric.

    It solves the problem of :class:`LMNN`, keeps the transformed training rows, and predicts from
    them. See :doc:`/lmnn`.

    Parameters
    ----------
    n_neighbors : int, default=3
        The number of target neighbours in training, and of voting neighbours in prediction.
    center, margin, push_weight, alpha, prior, n_passes, trim, max_anchors, n_components : optional
        The problem, as for :class:`LMNN`.
    solver, tol, max_iter, warm_start, backend, device, n_jobs, verbose, random_state : optional
        How it is solved, as for :class:`LMNN`.
    rule : {"knn", "energy"}, default="knn"
        "knn" takes the vote of the nearest rows, and a tie goes to the first class, as in
        scikit-learn. "energy" takes the label under which the query would add the least LMNN loss.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    components_ : ndarray of shape (n_components, n_features)
        The map L. Every other attribute of :class:`LMNN` is there too.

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
        "n_trimmed_",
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
            super().fit(X, y)
            rows, y = in_memory(X, y, mapping=self._block_mapping())
            points = rows if is_lazy(X) else self._embed(X)
            self.classes_, codes = read_labels(y)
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
        queries = np.asarray(self._embed(X))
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

    def score(self, X: SamplesLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of :meth:`predict`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to classify.
        y : array-like of shape (n_samples,)
            Their true classes.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row.

        Returns
        -------
        float
            The share of the rows that get their true class.
        """
        return super().score(*in_memory(X, y, sample_weight))
