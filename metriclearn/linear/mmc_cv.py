"""MMC, with its parameters chosen by cross-validation."""

import warnings
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._threads import start_workers
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_count,
    check_indices,
    check_number,
    check_pair_labels,
    check_weights,
    make_generator,
    unchanged_on_error,
)
from metriclearn.base import estimator_parameters
from metriclearn.constraints import PairConstraints, group_by_class
from metriclearn.distances import identical_rows, pair_lengths
from metriclearn.linear._fit_context import in_class_order, ranking_tolerance
from metriclearn.linear._prior import choose_prior
from metriclearn.linear._tuning import (
    Parameters,
    TunedLearner,
    as_candidates,
    class_folds,
    nearest_to,
    split_items,
)
from metriclearn.linear.mmc import MMC


def _check_neighbors(name: str, value: Any) -> None:
    check_count(name, value, allow_none=True)


def _misordered(lengths: Array, same: Array, weights: Array) -> Array:
    """Return each pair's part of 1 - AUC, scaled so that the parts have that as their mean."""
    parts = np.empty(len(lengths))
    for kind, sign in ((same, 1), (~same, -1)):
        others = np.flatnonzero(~kind)
        others = others[np.argsort(sign * lengths[others])]
        shares = np.append(0, np.cumsum(weights[others])) / weights[others].sum()
        before, through = (
            shares[np.searchsorted(sign * lengths[others], sign * lengths[kind], side)]
            for side in ("left", "right")
        )
        parts[kind] = (before + through) / 2 * weights[kind] / weights[kind].sum()
    return parts * len(lengths) / 2


@estimator_parameters
class MMCCV(TunedLearner):
    """MMC whose ``alpha`` and ``n_neighbors`` are chosen by cross-validation.

    From labels it chooses the two in turn, by how well held-out rows agree with their nearest
    training rows. From pairs it chooses ``alpha``, by how well held-out similar pairs rank before
    dissimilar ones. Each solve starts from the last. It then fits ``MMC(**best_params_)`` on all
    the data. See :doc:`/tuning`.

    Parameters
    ----------
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    alphas : float or sequence of float, default=(0.5, 1.0, 2.0, 5.0, 20.0)
        The strengths of the prior to try, which must be positive.
    n_neighbors : int, None or a sequence of them, default=(3, 10, 30)
        The numbers of near pairs for each row that :meth:`fit` tries. None keeps the random pairs.
    cv : int, splitter or iterable of splits, default=3
        A number of stratified folds, or anything that scikit-learn takes as ``cv``.
        :meth:`fit_pairs` splits the pairs.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        The prior A₀ is Euclidean on standardised features ("diagonal") or on the features as given
        ("isotropic"). "auto" takes the second only where it gives plainly better neighbours on the
        training labels.
    squared : bool, default=False
        Constrain Σ_dissimilar d instead. This has a closed form.
    diagonal : bool, default=False
        Learn one weight for each feature.
    scale : {"sum", "mean"}, default="sum"
        Whether the dissimilar pairs' distances have a sum of 1, as in the constraint, or a mean of
        1. Only the mean is independent of the number of pairs, as a fixed radius needs.
    n_pairs : int, optional
        Pairs of each kind that :meth:`fit` draws, or all of a kind where there are fewer. Defaults
        to ten per row, but at least 20,000 and at most 200,000.
    n_components : int, optional
        Keep this many leading components of the optimum. Defaults to the number of features.
    tol : float, default=1e-3
        Stop once ``duality_gap_`` is at most this.
    max_iter : int, default=10000
        The most iterations in each pass.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.
    verbose : bool, default=False
        Show the progress of the search, and then that of the last fit.
    random_state : int, RandomState or Generator, optional
        Seeds the pairs that are drawn, and shuffles the folds.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, of the size that ``scale`` sets. Its outputs are uncorrelated on the training
        rows, and fall in variance. With ``diagonal=True`` it is a diagonal matrix, or the rows of
        one that give the most variance.
    alpha_ : float
        The strength that was chosen.
    n_neighbors_ : int or None
        The number of near pairs that was chosen, or None after :meth:`fit_pairs`.
    best_params_ : dict
        What was chosen, as parameters of :class:`MMC`.
    cv_results_ : dict
        One entry for each candidate that was tried, under each key of ``best_params_`` and under
        "mean_loss" and "standard_error". The loss is between 0 and 1, and lower is better.
    objective_ : float
        The objective of the last pass. If ``n_components`` cut the optimum, it is the published
        objective of what is left.
    duality_gap_ : float
        (objective - proven lower bound) / objective, or NaN if ``n_components`` cut the optimum.
    converged_ : bool
        Whether the last pass met ``tol``.
    n_iter_ : int
        The number of iterations over all passes of the fit on all the data.
    history_ : list of dict
        The "pass", "iteration", "seconds", "objective" and "duality_gap" after each iteration.
    prior_ : str
        The kind of prior that was chosen.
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
    Xing, Ng, Jordan and Russell (2002). Distance metric learning, with application to clustering
    with side-information. Advances in Neural Information Processing Systems 15.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import MMCCV
    >>> X, y = load_wine(return_X_y=True)
    >>> mmc = MMCCV(random_state=0).fit(X, y)
    >>> mmc.alpha_ in mmc.alphas, mmc.transform(X).shape
    (True, (178, 13))
    """

    _: KW_ONLY
    alphas: Any = (0.5, 1.0, 2.0, 5.0, 20.0)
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

    _stored = ("alpha_", "n_neighbors_")

    def _candidates(self) -> tuple[list[float], list[int | None]]:
        self._learner(MMC, n_neighbors=None)._check_parameters()
        alphas = sorted(map(float, as_candidates("alphas", self.alphas, check_number)))
        return alphas[::-1], as_candidates("n_neighbors", self.n_neighbors, _check_neighbors)

    def _fold_learners(self, n_folds: int, prior: str) -> list[MMC]:
        # All candidates draw the same pairs, so that they differ in nothing else.
        seed = int(make_generator(self.random_state).integers(2**31))
        options = {"prior": prior, "tol": ranking_tolerance(self.tol), "random_state": seed}
        options |= {"n_neighbors": None, "warm_start": True, "verbose": False}
        return [self._learner(MMC, **options) for _ in range(n_folds)]

    def _finish(self, fitted: MMC) -> None:
        self._adopt(fitted)
        self.alpha_, self.n_neighbors_ = fitted.alpha_, fitted.n_neighbors

    def fit(
        self, X: SamplesLike, y: ArrayLike | PairConstraints, groups: ArrayLike | None = None
    ) -> Self:
        """Choose the parameters, and learn from all rows with them.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,) or PairConstraints
            The class of each row, or the arguments of :meth:`fit_pairs`.
        groups : array-like of shape (n_samples,), optional
            The group of each row, for a ``cv`` such as ``GroupKFold``.

        Returns
        -------
        self
            The fitted learner.
        """
        if isinstance(y, PairConstraints):
            if groups is not None:
                raise ValueError("groups applies to labels. For pairs, give their splits as cv.")
            return self.fit_pairs(X, y.pairs, y.same, y.sample_weight)
        with unchanged_on_error(self):
            alphas, counts = self._candidates()
            X, _ = self._validate_training_samples(X)
            rows, classes = in_class_order(X, y)
            splits = split_items(self.cv, classes, (X, y, groups), self.random_state)
            folds = class_folds(rows, classes, splits)
            with start_workers(self.n_jobs) as workers:
                prior = choose_prior(rows, self.prior, classes, workers).kind
                learners = self._fold_learners(len(folds), prior)

                def losses_of(chosen: Parameters) -> Array:
                    with warnings.catch_warnings(action="ignore"):  # the last fit repeats them
                        for learner, fold in zip(learners, folds, strict=True):
                            learner.set_params(**chosen).fit(fold.X, fold.labels)
                    fitted = zip(learners, folds, strict=True)
                    return np.hstack([f.losses(each.components_, workers) for each, f in fitted])

                best = self._search(
                    losses_of,
                    [fold.held for fold in folds],
                    {"alpha": nearest_to(2, alphas), "n_neighbors": nearest_to(10, counts)},
                    [[{"alpha": a} for a in alphas], [{"n_neighbors": k} for k in counts]],
                )
            self._finish(self._learner(MMC, **best).fit(rows, classes.of_each_row()[:, 0]))
        return self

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
            alphas, _ = self._candidates()
            X, _ = self._validate_training_samples(X)
            listed = check_indices("pairs", pairs, 2, X.shape[0])
            given = (
                listed,
                check_pair_labels(same, len(listed)),
                check_weights(sample_weight, len(listed)),
            )
            learner = self._learner(MMC, n_neighbors=None, verbose=False)
            with warnings.catch_warnings(action="ignore"):
                learner.fit_pairs(X, *given)  # this refuses what MMC refuses, and picks the prior
            (listed, is_similar, weights), splits = self._pair_folds(X, learner, *given)
            learners = self._fold_learners(len(splits), learner.prior_)

            def losses_of(chosen: Parameters) -> Array:
                losses = []
                for each, (fitted, held) in zip(learners, splits, strict=True):
                    with warnings.catch_warnings(action="ignore"):
                        each.set_params(**chosen)
                        each.fit_pairs(X, listed[fitted], is_similar[fitted], weights[fitted])
                    lengths = pair_lengths(X @ each.components_.T, listed[held])
                    losses.append(_misordered(lengths, is_similar[held], weights[held]))
                return np.concatenate(losses)

            usual = {"alpha": nearest_to(learner.alpha_, alphas)}
            stage = [{"alpha": alpha} for alpha in alphas]
            best = self._search(losses_of, [held for _, held in splits], usual, [stage])
            self._finish(self._learner(MMC, n_neighbors=None, **best).fit_pairs(X, *given))
        return self

    def _pair_folds(
        self, X: Samples, learner: MMC, pairs: Array, same: Array, weights: Array
    ) -> tuple[tuple[Array, Array, Array], list[tuple[Array, Array]]]:
        """Return the pairs, and those splits of them that have both kinds on both sides."""
        if isinstance(self.cv, int | np.integer):
            # A pair that is listed twice must not be on both sides of a split.
            table = np.column_stack([same, np.sort(pairs)])[weights > 0]
            table, copies = np.unique(table, axis=0, return_inverse=True)
            weights = np.bincount(copies.ravel(), weights[weights > 0])
            pairs, same = table[:, 1:], table[:, 0] == 1
        kinds = group_by_class(same)
        splits = split_items(self.cv, kinds, (pairs, same, None), self.random_state)
        pairs, same, weights = pairs[kinds.order], same[kinds.order], weights[kinds.order]
        counts = (weights > 0) & (same | ~identical_rows(X, pairs))
        if not (counts & ~same).any():
            drawn = learner._unlinked_pairs(X, pairs[counts]).pairs
            drawn = drawn[~identical_rows(X, drawn)]
            added = len(pairs) + np.arange(len(drawn))
            splits = [
                (np.append(fitted, np.delete(added, own)), np.append(held, added[own]))
                for fold, (fitted, held) in enumerate(splits)
                for own in [slice(fold, None, max(2, len(splits)))]
            ]
            pairs, same = np.vstack([pairs, drawn]), np.pad(same, (0, len(drawn)))
            weights, counts = (
                np.pad(a, (0, len(drawn)), constant_values=1) for a in (weights, counts)
            )
        splits = [(fitted[counts[fitted]], held[counts[held]]) for fitted, held in splits]
        usable = [split for split in splits if all(len(set(same[part])) == 2 for part in split)]
        return (pairs, same, weights), usable
