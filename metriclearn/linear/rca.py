"""Relevant components analysis."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._linalg import take_rows
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_indices,
    check_number,
    check_option,
    check_pair_labels,
    check_weights,
    read_labels,
    unchanged_on_error,
)
from metriclearn.base import LinearLearner
from metriclearn.constraints._classes import (
    ClassRanges,
    group_by_class,
    linked_groups,
    order_by_content,
)
from metriclearn.distances._scatter import within_scatter
from metriclearn.linear._fit_context import in_class_order, open_context
from metriclearn.linear._prior import PRIORS
from metriclearn.linear._whitening import shrunk_whitener


class RCA(LinearLearner):
    """The inverse of the covariance within chunks of rows that are known to be alike.

    ``shrinkage=0`` is the method of Bar-Hillel et al. (2005).

    Parameters
    ----------
    shrinkage : float, default=0.2
        The share of that covariance that is replaced by the prior's, from 0 to below 1.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        As for :class:`LMNN`.
    n_components : int, optional
        Keep the directions in which all rows vary most, relative to the chunks.
    n_jobs : int, optional

    Examples
    --------
    >>> from metriclearn import RCA
    >>> X = [[0, 0], [0.1, 4], [3, 1], [3.2, 5], [9, 9]]
    >>> RCA().fit_chunks(X, [0, 0, 1, 1, -1]).components_.shape
    (2, 2)
    """

    def __init__(
        self,
        *,
        shrinkage: float = 0.2,
        prior: str = "auto",
        n_components: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.shrinkage = shrinkage
        self.prior = prior
        self.n_components = n_components
        self.n_jobs = n_jobs

    def _validated(self, X: SamplesLike) -> tuple[Samples, int]:
        check_number("shrinkage", self.shrinkage, high=1, allow_low=True)
        check_option("prior", self.prior, PRIORS)
        return self._validate_training_samples(X)

    def _whiten(
        self, X: Samples, chunks: ClassRanges, are_classes: bool, n_components: int
    ) -> None:
        with open_context(self, X, self.prior, chunks if are_classes else None) as context:
            frame = context.frame()
            within = within_scatter(frame.rows, chunks.bounds, context.workers)
            within /= chunks.sizes[chunks.sizes > 1].sum()
            factor = shrunk_whitener(within, self.shrinkage, frame.covariance).T
            self.components_ = frame.components(factor, n_components)

    def _fit_groups(self, X: Samples, groups: Array, n_components: int) -> None:
        chunks = group_by_class(groups, order_by_content(X))
        if chunks.sizes.max() < 2:
            raise ValueError("RCA needs a chunk of at least two rows, or a similar pair.")
        self._whiten(take_rows(X, chunks.order), chunks, False, n_components)

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Take each class as a chunk, with X of shape (n_samples, n_features)."""
        with unchanged_on_error(self):
            X, n_components = self._validated(X)
            self._whiten(*in_class_order(X, y), True, n_components)
        return self

    def fit_chunks(self, X: SamplesLike, chunks: ArrayLike) -> Self:
        """Learn from a chunk number for each row. Rows with a negative number are left out.

        Different chunks may be of the same class.
        """
        with unchanged_on_error(self):
            X, n_components = self._validated(X)
            numbers, groups = read_labels(chunks, X.shape[0])
            if numbers.dtype.kind not in "iuf" or numbers.max() < 0:
                raise ValueError("chunks must hold integers, of which some are not negative.")
            used = np.flatnonzero(numbers[groups] >= 0)
            self._fit_groups(take_rows(X, used), groups[used], n_components)
        return self

    def fit_pairs(
        self,
        X: SamplesLike,
        pairs: ArrayLike,
        same: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Take the rows that similar pairs link as chunks, with the arguments of :class:`MMC`.

        Dissimilar pairs only add their rows to the total variance. Any positive weight links.
        """
        with unchanged_on_error(self):
            X, n_components = self._validated(X)
            listed = check_indices("pairs", pairs, 2, X.shape[0])
            is_similar = check_pair_labels(same, len(listed))
            counts = check_weights(sample_weight, len(listed)) > 0
            groups, used = (
                linked_groups(listed[counts & is_similar], X.shape[0]),
                np.unique(listed[counts]),
            )
            self._fit_groups(take_rows(X, used), groups[used], n_components)
        return self
