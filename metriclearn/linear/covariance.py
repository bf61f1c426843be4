"""The classical Mahalanobis distance."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from metriclearn._linalg import principal_axes, take_rows
from metriclearn._typing import SamplesLike
from metriclearn._validation import unchanged_on_error
from metriclearn.base import LinearLearner, estimator_parameters
from metriclearn.constraints._classes import order_by_content
from metriclearn.linear._fit_context import open_context


@estimator_parameters
class Covariance(LinearLearner):
    """The classical Mahalanobis distance, whose matrix is the inverse of the sample covariance.

    It needs no labels. Directions in which the standardised rows do not vary get weight 0.

    Parameters
    ----------
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    n_components : int, optional
        Keep this many principal components of the standardised features.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, which whitens the training rows.
    prior_ : str
        Always "diagonal", since the features are standardised first.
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
    Mahalanobis (1936). On the generalised distance in statistics. Proceedings of the National
    Institute of Sciences of India 2, 49-55.

    Examples
    --------
    >>> from metriclearn import Covariance
    >>> Covariance().fit([[0], [2], [4]]).get_mahalanobis_matrix()
    array([[0.25]])
    """

    _: KW_ONLY
    n_components: int | None = None
    n_jobs: int | None = None

    def fit(self, X: SamplesLike, y: Any = None) -> Self:
        """Estimate the covariance, and invert it.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            X, n_components = self._validate_training_samples(X)
            with open_context(self, take_rows(X, order_by_content(X)), "diagonal", None) as context:
                working = context.working_basis()
                variances, axes = principal_axes(working.covariance * X.shape[0] / (X.shape[0] - 1))
            kept = variances > 1e-13 * variances[0]
            self.components_ = working.padded(
                (axes[:, kept] / np.sqrt(variances[kept])).T, n_components
            )
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags
