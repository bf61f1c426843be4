"""Relevant components analysis."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._lazy import in_memory
from metriclearn._linalg import take_rows
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_number,
    check_option,
    read_labels,
    unchanged_on_error,
)
from metriclearn.base import LinearLearner, estimator_parameters
from metriclearn.constraints import (
    ClassRanges,
    PairConstraints,
    group_by_class,
    linked_groups,
    order_by_content,
)
from metriclearn.distances import within_scatter
from metriclearn.linear._fit_context import FitContext, labelled_rows, open_context, rows_to_keep
from metriclearn.linear._pair_learner import read_pairs
from metriclearn.linear._prior import PRIORS, KnownPairs, distinct_pairs, scarcity
from metriclearn.linear._whitening import ShrunkWhitener


@estimator_parameters
class RCA(LinearLearner):
    """The inverse of the covariance within chunks of rows that are known to be alike.

    ``shrinkage=0`` is relevant components analysis as published.

    Parameters
    ----------
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    shrinkage : float or "auto", default="auto"
        The share of that covariance that is replaced by the prior's, from 0 to below 1. "auto" is
        0.2 if the chunks hold many rows for the number of features, and more if they hold few. Any
        share above 0 also adds variance to rare categories, which would be magnified.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        The prior is Euclidean on standardised features ("diagonal") or on the features as given
        ("isotropic"). "auto" takes the second only where it gives plainly better neighbours on the
        training labels.
    n_components : int, optional
        Keep this many directions in which all rows vary most, relative to the chunks.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, for which A = LᵀL. Its outputs are uncorrelated on the training rows, and fall in
        variance.
    shrinkage_ : float
        The share that was used.
    prior_ : str
        The kind of prior that was used. It has no effect if ``shrinkage=0``.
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
    Bar-Hillel, Hertz, Shental and Weinshall (2005). Learning a Mahalanobis metric from equivalence
    constraints. Journal of Machine Learning Research 6, 937-965.

    Examples
    --------
    >>> from metriclearn import RCA
    >>> X = [[0, 0], [0.1, 4], [3, 1], [3.2, 5], [9, 9]]
    >>> RCA().fit_chunks(X, [0, 0, 1, 1, -1]).components_.shape
    (2, 2)
    """

    _: KW_ONLY
    shrinkage: float | str = "auto"
    prior: str = "auto"
    n_components: int | None = None
    n_jobs: int | None = None

    _stored = ("shrinkage_",)

    def _check_parameters(self) -> None:
        if self.shrinkage != "auto":
            check_number("shrinkage", self.shrinkage, high=1, allow_low=True)
        check_option("prior", self.prior, PRIORS)

    @property
    def _prior(self) -> str:
        return self.prior if self.shrinkage else "diagonal"

    def _whiten(self, context: FitContext, chunks: ClassRanges, n_components: int) -> None:
        if self.shrinkage == "auto":
            odds = scarcity(context.X, context.scales, (chunks.sizes - 1).sum()) / 4
            self.shrinkage_ = float(odds / (1 + odds))
        else:
            self.shrinkage_ = float(self.shrinkage)
        working = context.working_basis()
        whitener = ShrunkWhitener(working, self.shrinkage_, context.floors_in(working))
        within = within_scatter(whitener.rows, chunks.bounds, context.workers)
        basis = whitener.whiten(within / chunks.sizes[chunks.sizes > 1].sum())
        self.components_ = working.components(whitener.to_working(basis.T), n_components)

    def _fit_groups(
        self, X: Samples, groups: Array, used: Array, known: KnownPairs | None, n_components: int
    ) -> None:
        rows = rows_to_keep(X, used, has_prior=self.shrinkage != 0)
        chunks = group_by_class(groups[rows], order_by_content(take_rows(X, rows)))
        if chunks.sizes.max() < 2:
            raise ValueError("RCA needs a chunk of at least two rows, or a similar pair.")
        with open_context(self, X, self._prior, known, rows[chunks.order]) as context:
            self._whiten(context, chunks, n_components)

    def fit(self, X: SamplesLike, y: ArrayLike | PairConstraints) -> Self:
        """Learn from class labels, taking each class as a chunk.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,) or PairConstraints
            The class of each row, or the arguments of :meth:`fit_pairs`.

        Returns
        -------
        self
            The fitted learner.
        """
        if isinstance(y, PairConstraints):
            return self.fit_pairs(X, y.pairs, y.same, y.sample_weight)
        with unchanged_on_error(self):
            self._check_parameters()
            X, classes, n_components = labelled_rows(self, X, y)
            with open_context(self, X, self._prior, classes) as context:
                self._whiten(context, classes, n_components)
        return self

    def fit_chunks(self, X: SamplesLike, chunks: ArrayLike) -> Self:
        """Learn from chunks of rows that are known to be alike.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        chunks : array-like of int, of shape (n_samples,)
            The chunk of each row, or a negative number for none. Different chunks may be of the
            same class.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            X, chunks = in_memory(X, chunks)
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            numbers, groups = read_labels(chunks, X.shape[0])
            if numbers.dtype.kind not in "iuf" or numbers.max() < 0:
                raise ValueError("chunks must hold integers, of which some are not negative.")
            is_used = numbers[groups] >= 0
            groups = np.where(is_used, groups, -1 - np.arange(len(groups)))
            self._fit_groups(X, groups, np.flatnonzero(is_used), None, n_components)
        return self

    def fit_pairs(
        self,
        X: SamplesLike,
        pairs: ArrayLike,
        same: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn from pairs, taking the rows that similar pairs link as chunks.

        Dissimilar pairs only help to choose the prior, and add their rows to the total variance.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        pairs : array-like of int, of shape (m, 2)
            Row indices into X.
        same : array-like of shape (m,)
            Booleans, 0 and 1, or -1 and +1. True and 1 mean similar.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a pair. All positive weights count the same.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            given = read_pairs(pairs, same, sample_weight, X.shape[0])
            kinds = [distinct_pairs(kind.pairs) for kind in given]
            known = KnownPairs(*kinds) if all(map(len, kinds)) else None
            groups = linked_groups(kinds[0], X.shape[0])
            self._fit_groups(X, groups, np.vstack(kinds), known, n_components)
        return self
