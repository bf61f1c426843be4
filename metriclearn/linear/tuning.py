"""LMNN and MMC, with their parameters chosen by cross-validation."""

from dataclasses import KW_ONLY
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import (
    check_count,
    check_indices,
    check_number,
    check_pair_labels,
    check_weights,
    unchanged_on_error,
)
from metriclearn.base import estimator_parameters
from metriclearn.constraints import PairConstraints, linked_groups, pairs_from_labels
from metriclearn.distances import pair_lengths
from metriclearn.linear._search import Grid, Task, TunedLearner, candidates
from metriclearn.linear.lmnn import LMNN
from metriclearn.linear.mmc import MMC
from metriclearn.validation import Split, pair_units, splits_from

N_DRAWN_PAIRS = 2000


@estimator_parameters
class LMNNCV(TunedLearner):
    """LMNN whose ``alpha``, ``n_neighbors`` and ``n_passes`` are chosen by cross-validation.

    It starts from :class:`LMNN`'s defaults, and changes each of the three in turn where held-out
    rows clearly gain. The result is ``LMNN(**best_params_)`` on all rows. See :doc:`/tuning`.

    Parameters
    ----------
    n_neighbors : int or sequence of int, default=(3, 10)
        The numbers of target neighbours to try.
    center : bool, default=False
        As for :class:`LMNN`.
    alphas : float or sequence of float, default=(1.0, 10.0, 100.0)
        The strengths of the prior to try, which must be positive.
    max_passes : int, default=3
        One pass is tried, and so are three and this many, if that is not more than this.
    cv : int, splitter or iterable of splits, default=3
        A number of stratified folds, which keep groups and copies of a row together, or anything
        that scikit-learn takes as ``cv``.
    margin, push_weight, prior, n_components, tol, max_iter, n_jobs, verbose : optional
        As for :class:`LMNN`.
    random_state : int, RandomState or Generator, optional
        Seeds the folds. By default they depend on the rows' values alone.

    Attributes
    ----------
    alpha_, n_neighbors_, n_passes_ : float, int and int
        The values that were chosen.
    best_params_ : dict
        Those three, as parameters of :class:`LMNN`.
    cv_results_ : dict
        For each candidate its parameters, the "n_folds" on which it ran, and its "mean_loss" on
        those with a "standard_error". The loss is between 0 and 1, and lower is better.
    components_, objective_, duality_gap_, converged_, n_iter_, history_, prior_ : as for LMNN
        Those of the fit on all rows, as are its other attributes.

    References
    ----------
    Weinberger and Saul (2009). Distance metric learning for large margin nearest neighbor
    classification. Journal of Machine Learning Research 10, 207-244.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import LMNNCV
    >>> X, y = load_wine(return_X_y=True)
    >>> lmnn = LMNNCV().fit(X, y)
    >>> sorted(lmnn.best_params_), lmnn.transform(X).shape
    (['alpha', 'n_neighbors', 'n_passes'], (178, 13))
    """

    n_neighbors: Any = (3, 10)
    _: KW_ONLY
    alphas: Any = (1.0, 10.0, 100.0)
    max_passes: int = 3
    cv: Any = 3
    margin: float = 1.0
    push_weight: float = 0.5
    prior: str = "auto"
    n_components: int | None = None
    tol: float = 1e-2
    max_iter: int = 10_000
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    _plain = LMNN
    _stored = ("alpha_", "n_neighbors_", "n_passes_")

    def _grid(self) -> Grid:
        check_count("max_passes", self.max_passes)
        passes = min(LMNN.n_passes, self.max_passes), 1, self.max_passes
        return {
            "alpha": candidates("alphas", self.alphas, LMNN.alpha, check_number),
            "n_neighbors": candidates("n_neighbors", self.n_neighbors, 3, check_count),
            "n_passes": list(dict.fromkeys(passes)),
        }


def _check_strength(name: str, value: Any) -> None:
    if value != "auto":
        check_number(name, value)


def _misordered(lengths: Array, same: Array, weights: Array) -> Array:
    """Return for each pair the share of the other kind that it is on the wrong side of."""
    if len(set(same)) < 2:
        raise ValueError("Ranking needs held-out pairs of both kinds.")
    parts = np.empty(len(lengths))
    for kind, signed in ((same, lengths), (~same, -lengths)):
        others = np.flatnonzero(~kind)[np.argsort(signed[~kind])]
        shares = np.append(0, np.cumsum(weights[others])) / weights[others].sum()
        ends = [np.searchsorted(signed[others], signed[kind], side) for side in ("left", "right")]
        parts[kind] = shares[ends].mean(axis=0)
    return parts


@estimator_parameters
class MMCCV(TunedLearner):
    """MMC whose ``alpha`` and ``n_neighbors`` are chosen by cross-validation.

    It starts from :class:`MMC`'s defaults, and changes each of the two in turn where held-out rows
    or pairs clearly gain. The result is ``MMC(**best_params_)`` on all data. See :doc:`/tuning`.

    Parameters
    ----------
    center : bool, default=False
        As for :class:`MMC`.
    alphas : float or sequence of float and "auto", default=("auto", 0.5, 10.0)
        The strengths of the prior to try, which must be positive.
    n_neighbors : int, None or a sequence of them, default=(3, 10, 30)
        The numbers of near pairs for each row that :meth:`fit` tries. None keeps the random pairs.
    cv : int, splitter or iterable of splits, default=3
        A number of stratified folds, which keep groups and copies together, or anything that
        scikit-learn takes as ``cv``. :meth:`fit_pairs` splits the pairs.
    prior, squared, diagonal, scale, n_pairs, n_components, tol, max_iter, n_jobs : optional
        As for :class:`MMC`.
    verbose : bool, default=False
        Show the progress of the fits and of the search.
    random_state : int, RandomState or Generator, optional
        Seeds the pairs that are drawn, and the folds.

    Attributes
    ----------
    alpha_ : float
        The strength that was used.
    n_neighbors_ : int or None
        The number of near pairs that was chosen, or None after :meth:`fit_pairs`.
    best_params_ : dict
        What was chosen, as parameters of :class:`MMC`.
    cv_results_ : dict
        For each candidate its parameters, the "n_folds" on which it ran, and its "mean_loss" on
        those with a "standard_error". The loss is between 0 and 1, and lower is better.
    components_, objective_, duality_gap_, converged_, n_iter_, history_, prior_ : as for MMC
        Those of the fit on all the data, as are its other attributes.

    References
    ----------
    Xing, Ng, Jordan and Russell (2002). Distance metric learning, with application to clustering
    with side-information. Advances in Neural Information Processing Systems 15.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import MMCCV
    >>> X, y = load_wine(return_X_y=True)
    >>> mmc = MMCCV(random_state=0).fit(X, y)
    >>> mmc.best_params_["alpha"] in mmc.alphas, mmc.transform(X).shape
    (True, (178, 13))
    """

    _: KW_ONLY
    alphas: Any = ("auto", 0.5, 10.0)
    n_neighbors: Any = (3, 10, 30)
    cv: Any = 3
    prior: str = "auto"
    squared: bool = False
    diagonal: bool = False
    scale: str = "sum"
    n_pairs: int | None = None
    n_components: int | None = None
    tol: float = 1e-3
    max_iter: int = 10_000
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    _plain = MMC
    _stored = ("alpha_", "n_neighbors_", "near_pairs_?")

    def _grid(self) -> Grid:
        check_neighbors = partial(check_count, allow_none=True)
        return {
            "alpha": candidates("alphas", self.alphas, 2, _check_strength),
            "n_neighbors": candidates("n_neighbors", self.n_neighbors, 10, check_neighbors),
        }

    def fit(
        self, X: SamplesLike, y: ArrayLike | PairConstraints, groups: ArrayLike | None = None
    ) -> Self:
        if not isinstance(y, PairConstraints):
            return super().fit(X, y, groups)
        if groups is not None:
            raise ValueError("groups applies to labels. For pairs, give their splits as cv.")
        return self.fit_pairs(X, y.pairs, y.same, y.sample_weight)

    def fit_pairs(
        self,
        X: SamplesLike,
        pairs: ArrayLike,
        same: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Choose ``alpha`` on held-out pairs, and learn from all pairs with it.

        Given only similar pairs, it draws dissimilar ones as :meth:`MMC.fit_pairs` does.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        pairs : array-like of int, of shape (m, 2)
            Row indices into X.
        same : array-like of shape (m,)
            Booleans, 0 and 1, or -1 and +1. True and 1 mean similar.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a pair, and a weight of 2 repeats it.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            grid, rows = self._grid(), self._validate_numbers(X, ensure_min_samples=2)
            listed = check_indices("pairs", pairs, 2, rows.shape[0])
            kinds = check_pair_labels(same, len(listed))
            given: tuple[Array, ...] = listed, kinds, check_weights(sample_weight, len(listed))
            if isinstance(self.cv, Integral):
                given = tuple(part[given[2] > 0] for part in given)
            listed, kinds, weights = given
            splits = splits_from(self.cv, pair_units(listed), self._generator(), listed, kinds)
            splits = [Split(training, held[weights[held] > 0]) for training, held in splits]
            linked = linked_groups(listed[kinds & (weights > 0)], rows.shape[0])
            if not weights[~kinds].any() and linked.any():  # rank against pairs drawn at random
                drawn, alike = pairs_from_labels(linked, N_DRAWN_PAIRS, random_state=0)
                added = len(listed) + np.arange(np.count_nonzero(~alike))
                splits = [Split(training, np.r_[held, added]) for training, held in splits]
                listed, kinds = np.r_[listed, drawn[~alike]], np.r_[kinds, alike[~alike]]
                weights = np.r_[weights, np.ones(len(added))]

            def losses(learner: Any, split: Split) -> Array:
                lengths = pair_lengths(learner._embed(rows), listed[split.held])
                return _misordered(lengths, kinds[split.held], weights[split.held])

            task = Task(
                lambda learner, used: learner.fit_pairs(rows, *(part[used] for part in given)),
                losses,
                splits,
                pair_units(listed),
                weights / np.bincount(kinds, weights)[kinds.astype(int)].clip(1e-300),
            )
            self._tune(task, grid | {"n_neighbors": [None]})
        return self
