"""LMNN on the rows and on the outputs of kernel machines."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from metriclearn._lazy import in_memory
from metriclearn._linalg import content_keys, dense
from metriclearn._threads import Workers, start_workers
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import check_count, encode_labels, make_generator, unchanged_on_error
from metriclearn.base import MetricLearner, estimator_parameters
from metriclearn.constraints import triplets_across_groups
from metriclearn.kernel_machine import (
    KernelMachine,
    MetricTrainer,
    Targets,
    class_targets,
    fit_exactly,
    fit_in_blocks,
    spread,
)
from metriclearn.linear._prior import choose_prior
from metriclearn.linear.lmnn import LMNN
from metriclearn.validation import distinct_rows, find_copies, read_groups

# More classes than this are coded as random directions, so that the outputs stay few.
MOST_OUTPUTS = 128
# Wider rows reach the kernels only through the first map, which keeps its leading components.
MOST_FEATURES, WIDE_COMPONENTS = 1024, 256
MOST_EXACT_ROWS = 20_000
# A sample takes this many rows of each class first, so that rare classes are in it.
LEAST_SAMPLED = 10


@estimator_parameters
class KernelLMNN(MetricLearner):
    """A nonlinear metric for k-NN: LMNN on each row and on the class scores of kernel machines.

    A first :class:`LMNN` gives a map L. Two kernel ridge regressions then score the classes, one
    from Lx and one from the features under learned weights, and f(x) is their mean. Each learns its
    kernel from its leave-one-out error. A last LMNN solves its convex problem on [Lx, f(x)], where
    each training row's f has left that row out. See :doc:`/kernel_lmnn`.

    Parameters
    ----------
    n_neighbors : int, default=3
        The number of target neighbours of each row.
    margin : float, default=1.0
        The margin of both LMNN problems.
    alpha : float, default=100.0
        How strongly the last map is drawn to the one that gives Lx and f(x) equal spreads.
    n_components : int, optional
        The length of an embedding. The default is that of [Lx, f(x)]. Fewer make the last problem
        non-convex.
    max_anchors : int, optional, default=10000
        The most rows over which each LMNN sums its loss. With None, the time grows with the square
        of the rows.
    max_exact_rows : int, default=6000
        With more rows, landmarks and blocks of half as many nearby rows approximate the machines,
        in time and memory that grow in proportion to the rows. At most 20,000.
    n_steps : int, default=30
        The number of steps in which each machine learns its kernel.
    tol : float, default=1e-2
        Each LMNN stops once its duality gap is at most this.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.
    verbose : bool, default=False
        Show the progress of each LMNN.
    random_state : int, RandomState or Generator, default=0
        Seeds the machines' batches, the landmarks and the anchors.

    Attributes
    ----------
    first_lmnn_, last_lmnn_ : LMNN
        The map L, and the map of [Lx, f(x)].
    kernels_ : list
        The ``bandwidth``, ``exponent`` and ``ridge`` that each machine chose.
    duality_gap_ : float
        The proven gap of the last problem, given L and f, which come from non-convex choices. It
        covers all triplets of the rows in the loss, without outlying targets. With ``groups`` it
        covers those of the nearest impostors, within a sample of at most ``max_exact_rows`` rows.
    objective_, converged_, n_iter_, history_
        Those of ``last_lmnn_``.
    n_features_in_ : int
        The number of features in the fit.
    feature_names_in_ : ndarray of str
        Their names, if X had column names.

    References
    ----------
    Kedem, Tyree, Sha, Lanckriet and Weinberger (2012). Non-linear metric learning. Advances in
    Neural Information Processing Systems 25.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import KernelLMNN
    >>> X, y = load_wine(return_X_y=True)
    >>> model = KernelLMNN().fit(X, y)
    >>> model.transform(X).shape, model.duality_gap_ <= model.tol
    ((178, 16), True)
    """

    n_neighbors: int = 3
    _: KW_ONLY
    margin: float = 1.0
    alpha: float = 100.0
    n_components: int | None = None
    max_anchors: int | None = 10_000
    max_exact_rows: int = 6000
    n_steps: int = 30
    tol: float = 1e-2
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = 0

    _reported = ("duality_gap_", "objective_", "converged_", "n_iter_", "history_")
    _stored = ("first_lmnn_", "last_lmnn_", *_reported, "_scales", "_machines", "_points", "_units")

    def fit(self, X: SamplesLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Learn from class labels. The copies of a row count once.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class of each row.
        groups : array-like of shape (n_samples,), optional
            The patient, site or session of each row. The metric is then learned for new groups.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, y = in_memory(X, y)
            X = self._validate_numbers(X, ensure_min_samples=2)
            is_wide = X.shape[1] > MOST_FEATURES
            X = sparse.csr_array(X) if is_wide and sparse.issparse(X) else dense(X)
            labels, generator = encode_labels(y, X.shape[0])[1], make_generator(self.random_state)
            rows = _rows_to_learn(X, labels)
            groups = None if groups is None else read_groups(groups, len(labels))[rows]
            X, labels = X[rows], labels[rows]
            targets = _targets(labels, generator)._replace(groups=groups)
            held = self._held_rows(labels, groups, generator)

            self.first_lmnn_ = first = _fit_lmnn(self._lmnn(generator), X, labels, groups, held)
            first._earlier_passes = []  # which only a warm start would use
            if is_wide:
                first.components_ = first.components_[:WIDE_COMPONENTS].copy(order="K")
            most = len(first.components_) + targets.values.shape[1]
            if (self.n_components or 0) > most:
                raise ValueError(f"n_components must be at most {most} for this data.")
            with start_workers(self.n_jobs) as workers:
                scores = self._fit_machines(X, targets, held, generator, workers)

            mapped = first.transform(X)
            self._units = np.array([spread(mapped), spread(scores[held])])
            options = {"alpha": self.alpha, "prior": "isotropic", "n_passes": 1}
            last = self._lmnn(generator, n_components=self.n_components, **options)
            self.last_lmnn_ = _fit_lmnn(last, self._joined(mapped, scores), labels, groups, held)
            self.__dict__.update({name: getattr(last, name) for name in self._reported})
        return self

    def _check_parameters(self) -> None:
        self._lmnn(make_generator(0), alpha=self.alpha)._check_parameters()
        check_count("n_components", self.n_components, allow_none=True)
        check_count("n_steps", self.n_steps)
        check_count("max_exact_rows", self.max_exact_rows)
        if self.max_exact_rows > MOST_EXACT_ROWS:
            raise ValueError(f"max_exact_rows must be at most {MOST_EXACT_ROWS:,}.")

    def _lmnn(self, generator: np.random.Generator, **options: Any) -> LMNN:
        shared = ("n_neighbors", "margin", "max_anchors", "tol", "n_jobs", "verbose")
        options |= {name: getattr(self, name) for name in shared}
        lmnn = LMNN(center=True, random_state=int(generator.integers(2**31)), **options)
        return lmnn.set_output(transform="default")

    def _held_rows(self, labels: Array, groups: Array | None, generator: Any) -> Array:
        """Return the rows that get a left-out score. Leaving out a group needs an exact machine."""
        if groups is None or len(labels) <= self.max_exact_rows:
            return np.arange(len(labels))
        sizes, order = np.bincount(labels), np.lexsort((generator.random(len(labels)), labels))
        ranks = np.argsort(order) - (np.cumsum(sizes) - sizes)[labels]
        class_turns = -1 - generator.permutation(len(sizes))
        turns = np.where(ranks < LEAST_SAMPLED, class_turns[labels], ranks / sizes[labels])
        return np.sort(np.argsort(turns, kind="stable")[: self.max_exact_rows])

    def _fit_machines(
        self, X: Samples, targets: Targets, held: Array, generator: Any, workers: Workers
    ) -> Array:
        """Fit the machines, and return their mean left-out scores, which are 0 if not ``held``."""
        self._scales = None
        if X.shape[1] <= MOST_FEATURES:
            self._scales = choose_prior(X, self.first_lmnn_.prior_, None, workers).scales
        self._points = [view.astype(np.float32) for view in self._views(X)]
        trainers = [
            MetricTrainer(points, targets, child, self.n_steps)
            for points, child in zip(self._points, generator.spawn(2), strict=False)
        ]
        learning: Any = [trainers[0].kernel, *(trainer.diagonal for trainer in trainers[1:])]
        kernels = workers.map(lambda learn: learn(), learning)
        if self._scales is not None:
            weights, _, kernels[1] = kernels[1]
            self._scales *= weights
            self._points[1] *= weights.astype(np.float32)

        problems = list(zip(self._points, kernels, strict=True))
        sizes = generator, workers, max(2, self.max_exact_rows // 2)
        if len(held) <= self.max_exact_rows:
            sample, every = targets.take(held), np.arange(len(held))
            fits = workers.map(lambda p: fit_exactly(p[0][held], sample, p[1], every), problems)
        else:
            fits = [fit_in_blocks(view, targets, kernel, held, *sizes) for view, kernel in problems]
        self._machines: list[KernelMachine] = [machine for machine, _ in fits]
        if len(held) < len(targets.values):  # a sample gave the scores, but all rows predict
            self._machines = [
                fit_in_blocks(view, targets, kernel, held[:0], *sizes)[0]
                for view, kernel in problems
            ]
        scores = np.zeros(targets.values.shape)
        scores[held] = np.mean([left_out for _, left_out in fits], axis=0)
        return scores

    def _views(self, X: Samples) -> list[Array]:
        """Return the rows as each machine sees them. The first view is Lx."""
        mapped = self.first_lmnn_._embed(X)
        if self._scales is None:
            return [mapped]
        return [mapped, (dense(X) - self.first_lmnn_.mean_) * self._scales]

    def _joined(self, mapped: Array, scores: Array) -> Array:
        return np.hstack([mapped / self._units[0], scores / self._units[1]])

    def _embed(self, X: SamplesLike) -> Array:
        check_is_fitted(self, "last_lmnn_")
        views = self._views(self._validate_numbers(*in_memory(X), reset=False))
        with start_workers(self.n_jobs) as workers:
            parts = zip(self._machines, self._points, views, strict=True)
            scores = [machine.predict(points, view, workers) for machine, points, view in parts]
        return self.last_lmnn_._embed(self._joined(views[0], np.mean(scores, axis=0)))

    @property
    def kernels_(self) -> list[Any]:
        """The bandwidth, exponent and ridge that each machine chose."""
        return [machine.kernel for machine in self._machines]

    @property
    def _n_features_out(self) -> int:
        return len(self.last_lmnn_.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _rows_to_learn(X: Samples, labels: Array) -> Array:
    """Return one row for each set of copies, in an order that follows the rows' values."""
    keys, n_classes = content_keys(X), labels.max() + 1
    order = np.lexsort((keys, labels))
    rows = order[distinct_rows(labels[order], find_copies(X)[order])]
    if len(rows) >= 2 * n_classes:
        return rows
    # Where the near copies are whole classes, they are all that there is to learn from.
    rows = order[distinct_rows(labels[order], keys[order])]
    return rows if len(rows) > n_classes else order


def _targets(labels: Array, generator: np.random.Generator) -> Targets:
    n_classes, weights = labels.max() + 1, np.ones(len(labels), np.float32)
    if n_classes <= MOST_OUTPUTS:
        return class_targets(labels[:, None], np.array([n_classes]), weights)
    directions = np.linalg.qr(generator.normal(size=(n_classes, MOST_OUTPUTS))).Q
    return Targets((directions * np.sqrt(n_classes)).astype(np.float32)[labels], weights, None)


def _fit_lmnn(lmnn: LMNN, X: Samples, labels: Array, groups: Array | None, held: Array) -> LMNN:
    if groups is None:
        return lmnn.fit(X, labels)
    held = held[:: -(-len(held) // (lmnn.max_anchors or len(held)))]
    X = X[held]
    points = X * choose_prior(X, lmnn.prior, None, Workers()).scales
    points = points.tocsr() if sparse.issparse(points) else points
    triplets = triplets_across_groups(points, labels[held], groups[held], lmnn.n_neighbors)
    return lmnn.fit_triplets(X, triplets)
