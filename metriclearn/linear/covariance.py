"""The classical Mahalanobis distance."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from metriclearn._lazy import in_memory
from metriclearn._linalg import take_rows
from metriclearn._typing import SamplesLike
from metriclearn._validation import check_flag, unchanged_on_error
from metriclearn.base import LinearLearner, estimator_parameters
from metriclearn.constraints import order_by_content
from metriclearn.linear._fit_context import open_context
from metriclearn.linear._prior import feature_variances
from metriclearn.linear._whitening import principal_whitener
from metriclearn.linear._working_basis import WorkingBasis


@estimator_parameters
class Covariance(LinearLearner):
    """The classical Mahalanobis distance, whose matrix is the inverse of the sample covariance.

    It needs no labels. Directions in which the standardised rows do not vary get weight 0.

    Parameters
    ----------
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    variance_floor : bool, default=True
        Add variance to a feature in which over 95% of the rows hold one value, such as a rare
        category. It would otherwise outweigh all the rest. Other features are not affected, nor is
        data with more features than rows.
    n_components : int, optional
        Keep this many principal components of the standardised features.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, which whitens the training rows.
    added_variance_ : ndarray of shape (n_features,)
        What the floor added to the diagonal of the covariance.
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
    variance_floor: bool = True
    n_components: int | None = None
    n_jobs: int | None = None

    _stored = ("added_variance_",)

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
            X, n_components = self._validate_training_samples(*in_memory(X))
            check_flag("variance_floor", self.variance_floor)
            with open_context(self, take_rows(X, order_by_content(X)), "diagonal", None) as context:
                variances = feature_variances(context.X)
                scales = np.divide(1, variances**0.5, out=0 * variances, where=variances > 0)
                working = WorkingBasis(context.X, scales, context.workers)
                scatter = working.total_scatter(degrees_lost=1)
                self.added_variance_ = np.zeros(X.shape[1])
                if self.variance_floor and context.floors_in(working).any():
                    varies = variances > 0
                    self.added_variance_[varies] = (
                        context.floors[varies] / context.scales[varies] ** 2
                    )
                    scatter = scatter.plus_diagonal((self.added_variance_ * scales**2)[varies])
                factor = principal_whitener(working, scatter).T
            self.components_ = working.padded(factor, n_components)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags
