"""The adapters accept points and tuples in metric-learn's formats."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.datasets import make_spd_matrix
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from metriclearn._typing import Array
from metriclearn._validation import check_indices, check_option, unchanged_on_error
from metriclearn.base import LinearLearner, MahalanobisDistance
from metriclearn.linear import Covariance

DEPRECATED: Any = "deprecated"


def fitting(fit: Callable[..., LinearLearner]) -> Callable[..., Any]:
    """Turn a method that returns a fitted native learner into a ``fit``."""

    @wraps(fit)
    def adopt(self: Any, *arguments: Any, **options: Any) -> Any:
        with unchanged_on_error(self):
            self.preprocessor_ = self.preprocessor
            if not (self.preprocessor is None or callable(self.preprocessor)):
                self.preprocessor_ = check_array(self.preprocessor, ensure_all_finite=False)
            self._adopt(fit(self, *arguments, **options))
        return self

    return adopt


class Adapter(BaseEstimator):
    """An adapter fits a native learner and answers with metric-learn's methods."""

    preprocessor: Any
    preprocessor_: Any
    components_: Array
    learner_: LinearLearner

    def _adopt(self, learner: LinearLearner) -> None:
        self.learner_ = learner
        for name in ("components_", "n_features_in_", "n_iter_", "bounds_"):
            if hasattr(learner, name):
                setattr(self, name, getattr(learner, name))

    def _renamed(self, old: str, new: str, given: Any = DEPRECATED) -> Any:
        """Return the value of a parameter that may still be passed under its old name."""
        if (value := getattr(self, old, given)) == DEPRECATED:
            return getattr(self, new)
        warnings.warn(f"{old} has been renamed to {new}.", FutureWarning, stacklevel=4)
        return value

    def _points(self, X: Any) -> Array:
        if np.ndim(X) == 1 and self.preprocessor_ is not None:
            if callable(self.preprocessor_):
                X = self.preprocessor_(np.asarray(X))
            else:
                rows = check_indices("X", np.reshape(X, (-1, 1)), 1, len(self.preprocessor_))
                X = self.preprocessor_[rows[:, 0]]
        return check_array(X, dtype=np.float64)

    def _tuples(self, tuples: Any, size: int) -> tuple[Array, Array]:
        """Return the distinct points, and the tuples as indices into them."""
        given = np.asarray(tuples)
        holds_indices = given.ndim == 2 and self.preprocessor_ is not None
        if not (holds_indices or given.ndim == 3) or given.shape[1] != size or len(given) == 0:
            raise ValueError(
                f"Expected tuples of shape (n, {size}, n_features), or indices of shape "
                f"(n, {size}) with a preprocessor, but the shape is {given.shape}."
            )
        if holds_indices:
            distinct, indices = np.unique(given.ravel(), return_inverse=True)
            return self._points(distinct), indices.reshape(-1, size)
        points = check_array(given.reshape(-1, given.shape[2]), dtype=np.float64)
        points, indices = np.unique(points, axis=0, return_inverse=True)
        return points, indices.reshape(-1, size)

    def _lengths(self, tuples: Any, size: int, *sides: tuple[int, int]) -> list[Array]:
        check_is_fitted(self, "components_")
        points, indices = self._tuples(tuples, size)
        mapped = self.transform(points)[indices]
        return [np.linalg.norm(mapped[:, a] - mapped[:, b], axis=1) for a, b in sides]

    def _prior(self, prior: Any, X: Array, random_state: Any) -> Any:
        if not isinstance(prior, str):
            return prior
        check_option("prior", prior, ("identity", "covariance", "random"))
        if prior == "covariance":
            return Covariance().fit(X).get_mahalanobis_matrix()
        if prior == "random":
            return make_spd_matrix(X.shape[1], random_state=random_state)
        return np.eye(X.shape[1])

    def transform(self, X: Any) -> Array:
        """Map points to the learned space.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The points, or their indices if there is a preprocessor.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The embeddings.
        """
        check_is_fitted(self, "components_")
        points = self._points(X)
        if points.shape[1] != self.components_.shape[1]:
            raise ValueError(
                f"X has {points.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.components_.shape[1]} features as input."
            )
        return points @ self.components_.T

    def pair_distance(self, pairs: Any) -> Array:
        """Compute the learned distance within each pair.

        Parameters
        ----------
        pairs : array-like of shape (n_pairs, 2, n_features) or (n_pairs, 2)
            The pairs of points, or of indices if there is a preprocessor.

        Returns
        -------
        ndarray of shape (n_pairs,)
            The distances, not squared.
        """
        return self._lengths(pairs, 2, (0, 1))[0]

    def pair_score(self, pairs: Any) -> Array:
        """Compute a score that is higher for more similar pairs.

        Parameters
        ----------
        pairs : array-like of shape (n_pairs, 2, n_features) or (n_pairs, 2)
            The pairs of points, or of indices if there is a preprocessor.

        Returns
        -------
        ndarray of shape (n_pairs,)
            The negated distances.
        """
        return -self.pair_distance(pairs)

    def score_pairs(self, pairs: Any) -> Array:
        """Call ``pair_distance`` by its former name, with a warning.

        Parameters
        ----------
        pairs : array-like of shape (n_pairs, 2, n_features) or (n_pairs, 2)
            The pairs of points, or of indices if there is a preprocessor.

        Returns
        -------
        ndarray of shape (n_pairs,)
            The distances, not squared.
        """
        warnings.warn("score_pairs has been renamed to pair_distance.", FutureWarning, stacklevel=2)
        return self.pair_distance(pairs)

    def get_metric(self) -> MahalanobisDistance:
        """Return the learned distance as a function of two points.

        Returns
        -------
        callable
            A function ``f(u, v, squared=False)`` that a later fit does not change.
        """
        check_is_fitted(self, "components_")
        return MahalanobisDistance(self.components_.copy())

    def get_mahalanobis_matrix(self) -> Array:
        """Return the learned Mahalanobis matrix.

        Returns
        -------
        ndarray of shape (n_features, n_features)
            The matrix LᵀL.
        """
        check_is_fitted(self, "components_")
        return self.components_.T @ self.components_


class Transformer(TransformerMixin, Adapter):
    """This adapter is fitted on points, and so has ``fit_transform``."""
