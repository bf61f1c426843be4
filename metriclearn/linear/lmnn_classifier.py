"""A classifier on the LMNN metric."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin

from metriclearn._threads import start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_option, encode_labels, unchanged_on_error
from metriclearn.constraints._classes import ClassRanges, order_by_content
from metriclearn.distances import nearest_neighbors
from metriclearn.distances._pair_list import starts_of
from metriclearn.linear.lmnn import BaseLMNN
from metriclearn.objectives.energy import energies, target_reaches


class LMNNClassifier(ClassifierMixin, BaseLMNN):
    """Learn the :class:`LMNN` metric, and classify with it.

    It takes every parameter of :class:`LMNN`, and has its attributes and its ``transform``.
    It keeps the transformed training rows.

    Parameters
    ----------
    n_neighbors : int, default=3
        Target neighbours in training, and voting neighbours in prediction.
    rule : {"knn", "energy"}, default="knn"
        "knn" takes the vote of the nearest rows, and a tie goes to the first class, as in
        scikit-learn. "energy" takes the label under which the query would add the least LMNN loss.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import LMNNClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> LMNNClassifier(rule="energy").fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    _stored = ("classes_", "_points", "_class_sizes", "_reaches", "_loss_terms")

    def __init__(
        self,
        n_neighbors: int = 3,
        *,
        rule: str = "knn",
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
        super().__init__(
            n_neighbors,
            margin=margin,
            push_weight=push_weight,
            alpha=alpha,
            prior=prior,
            n_passes=n_passes,
            n_components=n_components,
            solver=solver,
            tol=tol,
            max_iter=max_iter,
            warm_start=warm_start,
            backend=backend,
            device=device,
            n_jobs=n_jobs,
            verbose=verbose,
            random_state=random_state,
        )
        self.rule = rule

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn the metric, and keep the transformed rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)

        Returns
        -------
        self
        """
        with unchanged_on_error(self):
            check_option("rule", self.rule, ("knn", "energy"))
            self.classes_, codes = encode_labels(y)
            super().fit(X, codes)
            points = self._embed(X)
            order = order_by_content(points)
            order = order[np.argsort(codes[order], kind="stable")]
            self._points, self._class_sizes = points[order], np.bincount(codes)
            classes = ClassRanges(order, starts_of(self._class_sizes))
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

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        check_option("rule", self.rule, ("knn", "energy"))
        queries = self._embed(X)
        n_classes, n_neighbors = len(self.classes_), len(self._reaches)
        sizes = self._class_sizes  # compiled loops trust these, and they may come from a file
        if (
            sizes.min() < 1
            or self._reaches.shape[1:] != (sizes.sum(),)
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

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
