"""The base of the learners whose mathematics takes similar and dissimilar pairs."""

import warnings
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._lazy import in_memory
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_count,
    check_indices,
    check_pair_labels,
    check_weights,
    make_generator,
    unchanged_on_error,
)
from metriclearn.base import IterativeLearner
from metriclearn.constraints import (
    ClassRanges,
    PairConstraints,
    default_count,
    group_by_class,
    linked_groups,
    nearest_pairs,
    order_by_content,
    sample_dissimilar,
    sample_pairs,
)
from metriclearn.distances import identical_rows, own_rows, search_neighbors
from metriclearn.linear._fit_context import (
    FitContext,
    labelled_rows,
    open_context,
    ranking_tolerance,
    rows_to_keep,
)
from metriclearn.linear._low_rank import in_subspace
from metriclearn.linear._prior import KnownPairs, distinct_pairs
from metriclearn.solvers.solution import History, Solution

# Neighbours are ranked in this many leading components, which bounds the search's cost.
MOST_RANKING_COMPONENTS = 128
# The ranking settles long before the bound that would certify its pass does.
MOST_RANKING_ITERATIONS = 20
# Classes count as confused once this share of the rows is nearest to a row of another.
LEAST_CONFUSED = 0.01


class Limits(NamedTuple):
    """When a solver stops."""

    tol: float
    max_iter: int

    def for_ranking(self) -> "Limits":
        return Limits(ranking_tolerance(self.tol), min(self.max_iter, MOST_RANKING_ITERATIONS))


class WeightedPairs(NamedTuple):
    """Pairs of row indices, with a weight for each."""

    pairs: Array
    weights: Array

    @classmethod
    def unweighted(cls, pairs: Array) -> "WeightedPairs":
        return cls(pairs, np.ones(len(pairs)))

    def where(self, chosen: Array) -> "WeightedPairs":
        """Select by a mask or by positions."""
        positions = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return WeightedPairs(self.pairs.take(positions, axis=0), self.weights[positions])


def read_pairs(
    pairs: ArrayLike, same: ArrayLike, sample_weight: ArrayLike | None, n_rows: int
) -> tuple[WeightedPairs, WeightedPairs]:
    """Validate the arguments of ``fit_pairs``, and return the similar and the dissimilar ones."""
    pairs, same, sample_weight = in_memory(pairs, same, sample_weight)
    listed = check_indices("pairs", pairs, 2, n_rows)
    is_similar = check_pair_labels(same, len(listed))
    weighted = WeightedPairs(listed, check_weights(sample_weight, len(listed)))
    counts = weighted.weights > 0
    return weighted.where(counts & is_similar), weighted.where(counts & ~is_similar)


def _separable(X: Samples, dissimilar: WeightedPairs) -> tuple[WeightedPairs, int]:
    """Return the pairs of unequal rows, and the number of the others."""
    identical = identical_rows(X, dissimilar.pairs)
    if not identical.any():
        return dissimilar, 0
    if identical.all():
        raise ValueError(
            "Every dissimilar pair joins identical rows, which no metric can separate."
        )
    return dissimilar.where(~identical), int(identical.sum())


def _near_pairs(
    context: FitContext, factor: Array, classes: ClassRanges, anchors: Array, n_neighbors: int
) -> list[WeightedPairs] | None:
    """Return the nearest similar and dissimilar pairs under a map, or None if they say nothing."""
    X, workers = context.X, context.workers
    points = X @ factor.T
    if X.shape[1] > X.shape[0]:
        # So many features can part any classes. Near pairs would then keep only the nearest two.
        own = own_rows(len(points))[anchors]
        nearest = search_neighbors(points, points[anchors], 1, own, workers)[1][:, 0]
        starts, ends = classes.of_each_row()[anchors].T
        is_confused = ((nearest < starts) | (nearest >= ends)) & (ends - starts > 1)
        if is_confused.mean() < LEAST_CONFUSED:
            return None
    near = nearest_pairs(points, classes, anchors, n_neighbors, workers)
    distinct = [pairs[~identical_rows(X, pairs)] for pairs in near]
    return list(map(WeightedPairs.unweighted, distinct)) if all(map(len, distinct)) else None


class PairLearner(IterativeLearner):
    """The base of the learners from pairs, which gives ``fit`` and ``fit_pairs`` to ``_solve``."""

    n_pairs: int | None
    n_neighbors: int | None
    prior: Any
    random_state: Any
    _needs_both_kinds = True
    _stored: tuple[str, ...] = ("near_pairs_?",)

    def _check_parameters(self) -> None:
        check_count("n_pairs", self.n_pairs, allow_none=True)
        check_count("n_neighbors", self.n_neighbors, allow_none=True)
        self._check_solver_parameters()

    @property
    def _has_prior(self) -> bool:
        return getattr(self, "alpha", None) != 0

    @property
    def _limits(self) -> Limits:
        return Limits(self.tol, self.max_iter)

    def _solve(
        self,
        context: FitContext,
        similar: WeightedPairs,
        dissimilar: WeightedPairs,
        start: Array | None,
        n_components: int,
        limits: Limits,
    ) -> Solution:
        """Solve for the pairs. The start and the solution's factor have the form of components_."""
        raise NotImplementedError

    def _prior_and_neighbors(self) -> tuple[Any, int | None]:
        return self.prior, self.n_neighbors

    def _is_low_rank(self, X: Samples) -> bool:
        """Say whether the learner takes these rows in a subspace, for lack of a full matrix."""
        return False

    def _unlinked_pairs(self, X: Samples, similar: Array) -> WeightedPairs:
        groups = group_by_class(linked_groups(similar, X.shape[0]), order_by_content(X))
        if len(groups.sizes) == 1:
            raise ValueError(
                "No dissimilar pair has a positive weight, and the similar pairs link every row, "
                "so none can be drawn. Add dissimilar pairs, or rows that are in no pair."
            )
        drawn = sample_dissimilar(groups, self.n_pairs, make_generator(self.random_state))
        return WeightedPairs.unweighted(groups.order[drawn])

    def _finish(
        self, solution: Solution, history: History, n_skipped: int, near_pairs: bool = False
    ) -> None:
        if n_skipped:
            warnings.warn(
                f"Skipped {n_skipped} dissimilar pairs of identical rows, which are inseparable.",
                stacklevel=3,
            )
        self.near_pairs_ = near_pairs
        self._store(solution.factor, solution, history)

    def fit(self, X: SamplesLike, y: ArrayLike | PairConstraints) -> Self:
        """Learn from random pairs within and between classes, and with ``n_neighbors`` near ones.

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
            generator = make_generator(self.random_state)
            n_pairs = self.n_pairs or default_count(X.shape[0])
            similar, dissimilar = map(
                WeightedPairs.unweighted, sample_pairs(classes, n_pairs, generator)
            )
            dissimilar, n_skipped = _separable(X, dissimilar)
            start = self.components_ if self._starts_warm() else None
            prior, n_neighbors = self._prior_and_neighbors()
            is_low_rank, near = self._is_low_rank(X), None
            with open_context(self, X, prior, classes) as context:
                if is_low_rank:
                    context = in_subspace(context, classes, n_components)
                if n_neighbors:
                    n_ranking = min(n_components, MOST_RANKING_COMPONENTS)
                    rough = self._limits.for_ranking()
                    first = self._solve(context, similar, dissimilar, None, n_ranking, rough).factor
                    anchors = generator.permutation(X.shape[0])[: max(1, n_pairs // n_neighbors)]
                    near = _near_pairs(context, first, classes, np.sort(anchors), n_neighbors)
                    similar, dissimilar = near or (similar, dissimilar)
                solution = self._solve(
                    context, similar, dissimilar, start, n_components, self._limits
                )
            self._finish(solution, context.history, n_skipped, near is not None)
        return self

    def fit_pairs(
        self,
        X: SamplesLike,
        pairs: ArrayLike,
        same: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn from pairs that are marked similar or dissimilar.

        Given only similar pairs, a learner that needs both kinds draws ``n_pairs`` dissimilar ones
        at random, between rows that no chain of similar pairs links.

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
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            similar, dissimilar = read_pairs(pairs, same, sample_weight, X.shape[0])
            dissimilar, n_skipped = _separable(X, dissimilar)
            known = None
            if len(similar.pairs) == 0 and self._needs_both_kinds:
                raise ValueError(
                    "No similar pair has a positive weight, and this learner needs one."
                )
            if len(dissimilar.pairs) == 0 and self._needs_both_kinds:
                dissimilar = _separable(X, self._unlinked_pairs(X, similar.pairs))[0]
            if len(similar.pairs) and len(dissimilar.pairs):
                known = KnownPairs(distinct_pairs(similar.pairs), distinct_pairs(dissimilar.pairs))
            paired, is_low_rank = np.vstack([similar.pairs, dissimilar.pairs]), self._is_low_rank(X)
            rows = rows_to_keep(X, paired, self._has_prior, is_low_rank)
            if len(rows) < X.shape[0]:
                positions = np.zeros(X.shape[0], np.intp)
                positions[rows] = np.arange(len(rows))
                similar = similar._replace(pairs=positions[similar.pairs])
                dissimilar = dissimilar._replace(pairs=positions[dissimilar.pairs])
            start = self.components_ if self._starts_warm() else None
            with open_context(self, X, self._prior_and_neighbors()[0], known, rows) as context:
                if is_low_rank:
                    context = in_subspace(context, similar, n_components)
                solution = self._solve(
                    context, similar, dissimilar, start, n_components, self._limits
                )
            self._finish(solution, context.history, n_skipped)
        return self
