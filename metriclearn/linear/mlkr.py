"""Metric learning for kernel regression."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_X_y

from metriclearn._linalg import content_keys, take_rows
from metriclearn._typing import SamplesLike
from metriclearn._validation import unchanged_on_error
from metriclearn.linear._fit_context import open_context
from metriclearn.linear._soft_neighbors import SoftNeighborLearner


class MLKR(SoftNeighborLearner):
    """A map for predicting a continuous target from near neighbours.

    With p as in :class:`NCA`, whose parameters and prior it shares, it minimises::

        Σᵢ (yᵢ - Σⱼ p(i, j) yⱼ)² / variance(y)  +  alpha (divergence from the prior)

    ``alpha=0`` is the problem of Weinberger and Tesauro (2007).

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from metriclearn import MLKR
    >>> MLKR(n_components=1).fit_transform(*load_diabetes(return_X_y=True)).shape
    (442, 1)
    """

    _learns_from_classes = False

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from one number for each row of X, of shape (n_samples, n_features)."""
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            X, y = check_X_y(X, y, accept_sparse="csr", y_numeric=True, estimator=self)
            target = np.asarray(y)
            if target.dtype.kind not in "biuf" or (target == target[0]).all():
                raise ValueError(
                    "y must hold numbers that are not all equal. For classes, use NCA."
                )
            order = np.lexsort((target, content_keys(X)))  # shuffling must not change the result
            target = target[order] / np.abs(target.astype(np.float64)).max()
            with open_context(self, take_rows(X, order), self.prior, target) as context:
                self._solve(context, (target - target.mean()) / target.std(), True, n_components)
        return self
