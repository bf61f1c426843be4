"""The classical Mahalanobis distance."""

from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from metriclearn._linalg import principal_axes, take_rows
from metriclearn._typing import SamplesLike
from metriclearn._validation import unchanged_on_error
from metriclearn.base import LinearLearner
from metriclearn.constraints._classes import order_by_content
from metriclearn.linear._fit_context import open_context


class Covariance(LinearLearner):
    """The inverse of the sample covariance, which needs no labels.

    Directions in which the standardised rows do not vary get weight 0.

    Parameters
    ----------
    n_components : int, optional
        Keep this many principal components of the standardised features.
    n_jobs : int, optional

    Examples
    --------
    >>> from metriclearn import Covariance
    >>> Covariance().fit([[0], [2], [4]]).get_mahalanobis_matrix()
    array([[0.25]])
    """

    def __init__(self, *, n_components: int | None = None, n_jobs: int | None = None) -> None:
        self.n_components = n_components
        self.n_jobs = n_jobs

    def fit(self, X: SamplesLike, y: Any = None) -> Self:
        """Learn from X, of shape (n_samples, n_features). ``y`` is ignored."""
        with unchanged_on_error(self):
            X, n_components = self._validate_training_samples(X)
            with open_context(self, take_rows(X, order_by_content(X)), "diagonal", None) as context:
                frame = context.frame()
                variances, axes = principal_axes(frame.covariance * X.shape[0] / (X.shape[0] - 1))
            kept = variances > 1e-13 * variances[0]
            self.components_ = frame.padded(
                (axes[:, kept] / np.sqrt(variances[kept])).T, n_components
            )
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags
