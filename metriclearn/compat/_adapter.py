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
from metriclearn._validation import (
    check_complete,
    check_indices,
    check_option,
    unchanged_on_error,
    unwrap,
)
from metriclearn.base import LinearLearner, MahalanobisDistance

DEPRECATED: Any = "deprecated"
# Past this condition number of the standardised points, their covariance counts as singular.
LARGEST_CONDITION = 1e6


class PreprocessorError(ValueError):
    """This error says that the preprocessor could not turn indices into points."""


class NonPSDError(np.linalg.LinAlgError):
    """This error says that a matrix has a negative eigenvalue."""


def _inverse_covariance(X: Array) -> Array:
    """Invert the covariance of the distinct rows, or refuse if it is singular."""
    points = np.unique(X, axis=0)
    if len(points) > points.shape[1] and np.ptp(points, axis=0).all():
        centred, scales = points - points.mean(axis=0), points.std(axis=0, ddof=1)
        _, lengths, axes = np.linalg.svd(centred / scales, full_matrices=False)
        if lengths[0] < LARGEST_CONDITION * lengths[-1]:
            factor = axes / np.outer(lengths, scales)
            return (len(points) - 1) * factor.T @ factor
    raise np.linalg.LinAlgError(
        "prior='covariance' needs the inverse of the covariance matrix, which is singular: a "
        "feature is constant or depends on others, or there are too few points. Reduce the "
        "features with PCA, or use prior='identity'."
    )


def fitting(fit: Callable[..., LinearLearner]) -> Callable[..., Any]:
    """Turn a method that returns a fitted native learner into a ``fit``."""

    @wraps(fit)
    def adopt(self: Any, *arguments: Any, **options: Any) -> Any:
        with unchanged_on_error(self):
            self.preprocessor_ = self.preprocessor
            if not (self.preprocessor is None or callable(self.preprocessor)):
                self.preprocessor_ = check_array(unwrap(self.preprocessor), ensure_all_finite=False)
            self._adopt(fit(self, *arguments, **options))
        return self

    return adopt


class Adapter(BaseEstimator):
    """An adapter fits a native learner and answers with metric-learn's methods."""

    _stored: tuple[str, ...] = (
        *("preprocessor_", "learner_", "components_", "n_features_in_"),
        *("n_iter_?", "bounds_?", "threshold_?"),
    )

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
        X = check_complete(X)
        if self.preprocessor_ is not None and np.ndim(X) == 1:
            try:
                X = check_complete(self._look_up(np.asarray(X)))
            except Exception as error:
                raise PreprocessorError(f"The preprocessor failed: {error!r}") from error
        return check_array(X, dtype=np.float64)

    def _look_up(self, indices: Array) -> Any:
        if callable(self.preprocessor_):
            return self.preprocessor_(indices)
        rows = check_indices("X", indices[:, None], 1, len(self.preprocessor_))
        return self.preprocessor_[rows[:, 0]]

    def _tuples(self, tuples: Any, size: int) -> tuple[Array, Array]:
        """Return the distinct points, and the tuples as indices into them."""
        given = np.asarray(check_complete(tuples, "tuples"))
        holds_indices = given.ndim == 2 and self.preprocessor_ is not None
        if not (holds_indices or given.ndim == 3) or given.shape[1] != size or len(given) == 0:
            raise ValueError(
                f"Expected tuples of shape (n, {size}, n_features), or indices of shape "
                f"(n, {size}) with a preprocessor, but the shape is {given.shape}."
            )
        if holds_indices:
            listed, indices = np.unique(given.ravel(), return_inverse=True)
        else:
            listed, indices = given.reshape(-1, given.shape[2]), np.arange(len(given) * size)
        # Both forms of the same tuples must give the same rows in the same order.
        points, places = np.unique(self._points(listed), axis=0, return_inverse=True)
        return points, places.ravel()[indices].reshape(-1, size)

    def _lengths(self, tuples: Any, size: int, *sides: tuple[int, int]) -> list[Array]:
        check_is_fitted(self, "components_")
        points, indices = self._tuples(tuples, size)
        mapped = self.transform(points)[indices]
        return [np.linalg.norm(mapped[:, a] - mapped[:, b], axis=1) for a, b in sides]

    def _prior(self, prior: Any, X: Array, random_state: Any) -> Any:
        if not isinstance(prior, str):
            if np.shape(prior) == (X.shape[1],) * 2:
                eigenvalues = np.linalg.eigvalsh(check_array(prior))
                if eigenvalues[0] < -1e-10 * eigenvalues[-1]:
                    raise NonPSDError("prior must be positive definite, but is not semidefinite.")
            return prior
        check_option("prior", prior, ("identity", "covariance", "random"))
        if prior == "covariance":
            return _inverse_covariance(X)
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
