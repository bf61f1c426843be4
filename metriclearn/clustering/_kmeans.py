"""The estimator that clusters under a learned metric, so that every answer holds."""

import warnings
from dataclasses import KW_ONLY
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClusterMixin, clone
from sklearn.cluster import KMeans
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from metriclearn._linalg import dense
from metriclearn._models import check_model, embed
from metriclearn._progress import progress_bar
from metriclearn._threads import start_workers
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_count,
    check_flag_or_auto,
    check_indices,
    check_pair_labels,
    make_generator,
    unchanged_on_error,
)
from metriclearn.base import MetricLearner, estimator_parameters
from metriclearn.clustering._assignment import cluster_sets
from metriclearn.clustering._cells import make_cells, means_by, nearest
from metriclearn.clustering._questions import choose_questions, join_forced
from metriclearn.constraints import Answers
from metriclearn.linear import RCA

FREE_CELLS_PER_CLUSTER = 10
# Clusters that need more than 0.4 are far from round, and a middle value would fold them over.
FLEXIBILITIES = (0.0, 0.4, 0.85, 1.0)
# The share of the cells with answers that may lie in another cluster's region, and their
# number in any case: a few strays say nothing of a cluster's shape.
STRAY_SHARE, FEW_STRAYS = 0.03, 2
MOST_ENTRIES = 2**28
# Rows times clusters, above which a fit takes long enough to show its progress.
LONG_WORK = 2 * 10**6


@estimator_parameters
class ConstrainedKMeans(ClusterMixin, MetricLearner):
    """Clustering under a metric that is learned from yes-or-no answers, all of which hold.

    Each row with an answer stands for a small cell of the rows around it. "Same" answers join
    cells, and k-means then groups the cells so that those answered "different" stay apart. A
    cluster may therefore have any shape. With no answers it is k-means on standardised features.
    See :doc:`/clustering`.

    Parameters
    ----------
    n_clusters : int
        The number of clusters.
    learner : "auto" or transformer, default="auto"
        "auto" is :class:`RCA`, once some answer is "same". Another learner takes the pairs if it
        has ``fit_pairs`` and there are both kinds, and otherwise the clusters that "auto" finds. A
        ``FrozenEstimator`` is used as it is.
    flexibility : "auto" or float, default="auto"
        At 0 each row goes to the nearest cluster's mean, and at 1 to the nearest cell. Between
        them, the cells are drawn towards their cluster's mean. "auto" takes the least that leaves
        nearly all cells with answers in their own cluster's region.
    n_init : int, default=10
        The number of starts of k-means.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for large data.
    random_state : int, RandomState or Generator, default=0
        Seeds the cells and the starts.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Each row's cluster.
    learner_ : transformer
        The fitted learner, or a ``StandardScaler`` if there was nothing to learn from.
    flexibility_ : float
        The value of ``flexibility`` in use.
    cluster_centers_ : ndarray of shape (n_clusters, n_components)
        Each cluster's mean, in the space of ``transform``.
    n_features_in_ : int
        The number of features in the fit.
    feature_names_in_ : ndarray of str
        Their names, if X had column names.

    References
    ----------
    Wagstaff, Cardie, Rogers and Schrödl (2001). Constrained k-means clustering with background
    knowledge. ICML.

    Van Craenendonck, Dumančić and Blockeel (2017). COBRA: a fast and simple method for active
    clustering with pairwise constraints. IJCAI.

    Examples
    --------
    >>> from metriclearn import ConstrainedKMeans
    >>> X = [[0, 0], [0, 1], [9, 0], [9, 1]]
    >>> labels = ConstrainedKMeans(2).fit(X, [[0, 2], [0, 1]], [True, False]).labels_
    >>> (labels == labels[0]).tolist()
    [True, False, True, False]
    """

    n_clusters: int
    _: KW_ONLY
    learner: Any = "auto"
    flexibility: float | str = "auto"
    n_init: int = 10
    n_jobs: int | None = None
    verbose: bool | str = "auto"
    random_state: Any = 0

    _stored = (
        *("labels_", "learner_", "cluster_centers_", "flexibility_"),
        *("_centres", "_centre_labels", "_points", "_pairs", "_same"),
    )

    def fit(
        self, X: SamplesLike, pairs: ArrayLike | None = None, same: ArrayLike | None = None
    ) -> Self:
        """Learn the metric, and cluster the rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        pairs : array-like of int, of shape (n_pairs, 2), optional
            The row positions of the pairs that have an answer. A label for each row, as a search
            passes it for scoring, is ignored with a warning.
        same : array-like of shape (n_pairs,), optional
            Whether each pair belongs to one cluster. By default all do.

        Returns
        -------
        self
            The fitted model.

        Raises
        ------
        ValueError
            If the answers contradict each other, or need more clusters. It names the pairs.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            rows = self._validate_rows(X, reset=True)
            answers, generator = self._read_answers(pairs, same, len(rows)), self._generator()
            is_long = self.verbose == "auto" and len(rows) * self.n_clusters > LONG_WORK
            with progress_bar("Clustering", is_long or self.verbose is True, 2) as show:
                self.learner_ = self._learn(rows, answers, generator)
                show(1, "learned the metric")
                self._cluster(embed(self.learner_, rows), answers, generator)
                show(2, "")
        return self

    def _check_parameters(self) -> None:
        check_count("n_clusters", self.n_clusters)
        check_count("n_init", self.n_init)
        is_share = isinstance(self.flexibility, Real) and 0 <= float(self.flexibility) <= 1
        if not (is_share or self.flexibility == "auto"):
            raise ValueError(
                f"flexibility must be 'auto' or from 0 to 1, not {self.flexibility!r}."
            )
        check_flag_or_auto("verbose", self.verbose)
        if self.learner != "auto":
            check_model("learner", self.learner)

    def _generator(self) -> np.random.Generator:
        return make_generator(self.random_state)

    def _validate_rows(self, X: SamplesLike, reset: bool) -> Array:
        rows: Samples = self._validate_numbers(X, reset=reset)
        if not isinstance(rows, np.ndarray) and rows.shape[0] * rows.shape[1] > MOST_ENTRIES:
            raise ValueError(
                "Sparse rows are made dense, and these would pass the limit of 2 GiB. Reduce them "
                "first, with TruncatedSVD."
            )
        return dense(rows)

    def _read_answers(self, pairs: Any, same: Any, n_rows: int) -> Answers:
        self._pairs, self._same = np.empty((0, 2), np.intp), np.empty(0, bool)
        if same is None and np.asarray(pairs).shape == (n_rows,):
            # Pipelines and searches pass their y to every step.
            warnings.warn(
                "A label for each row is ignored, as by any clusterer. To learn from labels, turn "
                "them into pairs with metriclearn.constraints.pairs_from_labels.",
                stacklevel=3,
            )
        elif pairs is not None and np.asarray(pairs).size:
            self._pairs = check_indices("pairs", pairs, 2, n_rows).copy()
        if len(self._pairs) or (same is not None and np.size(same)):
            given = np.ones(len(self._pairs)) if same is None else same
            self._same = check_pair_labels(given, len(self._pairs))
        answers = Answers(self._pairs, self._same, n_rows)
        if answers.n_groups < self.n_clusters:
            raise ValueError(
                f"n_clusters={self.n_clusters} is too many for n_samples={n_rows}, which the "
                f"answers leave in {answers.n_groups} separate groups."
            )
        return answers

    def _learn(self, rows: Array, answers: Answers, generator: np.random.Generator) -> Any:
        is_linked = answers.n_groups < len(rows) and np.ptp(rows, axis=0).any()
        if isinstance(self.learner, FrozenEstimator):
            return self.learner
        if not is_linked:
            return StandardScaler().set_output(transform="default").fit(rows)
        if hasattr(self.learner, "fit_pairs") and not answers.same.all():
            return clone(self.learner).fit_pairs(rows, answers.pairs, answers.same)
        first = RCA(n_jobs=self.n_jobs).fit_pairs(rows, answers.pairs, answers.same)
        if self.learner == "auto" or self.n_clusters == 1:
            return first
        self._cluster(embed(first, rows), answers, generator)
        return clone(self.learner).fit(rows, self.labels_)

    def _cluster(self, points: Array, answers: Answers, generator: np.random.Generator) -> None:
        self._points, self.flexibility_ = points.astype(np.float64), 0.0
        options = answers, self.n_clusters, self.n_init, generator
        if not len(answers.pairs):
            seed = int(generator.integers(2**31))
            plain = KMeans(self.n_clusters, n_init=self.n_init, random_state=seed).fit(self._points)
            self.labels_ = plain.labels_.astype(np.intp)
        else:
            if self.flexibility:
                self._cluster_cells(*options)
            if not self.flexibility_:
                self.labels_ = cluster_sets(self._points, answers.groups, *options)
        self.cluster_centers_ = self._means(self.labels_)
        if not self.flexibility_:
            self._centres, self._centre_labels = self.cluster_centers_, np.arange(self.n_clusters)

    def _means(self, labels: Array) -> Array:
        return means_by(labels, self._points, np.ones(len(labels)), self.n_clusters)[0]

    def _cluster_cells(
        self, answers: Answers, n_clusters: int, n_init: int, generator: np.random.Generator
    ) -> None:
        points, answered = self._points, np.unique(answers.pairs)
        with start_workers(self.n_jobs) as workers:
            n_free = FREE_CELLS_PER_CLUSTER * n_clusters
            cells = make_cells(points, answers, n_free, generator, workers)
            sets = answers.groups[cells.rows][cells.of_rows]
            labels = cluster_sets(points, sets, answers, n_clusters, n_init, generator)
            # A free cell is only guessed from the means, so it merely fills in for a cluster.
            own, is_tied = labels[cells.rows], np.isin(cells.rows, answered)
            is_kept = is_tied | ~np.isin(own, own[is_tied])
            self._centre_labels = own = own[is_kept]
            centres, means = cells.centres[is_kept], self._means(labels)[own]
            choices: Any = FLEXIBILITIES if self.flexibility == "auto" else [self.flexibility]
            for flexibility in choices:
                self._centres = means + flexibility * (centres - means)
                found = own[nearest(self._centres, centres[: len(answered)], workers)[1]]
                if np.sum(found != labels[answered]) <= max(FEW_STRAYS, STRAY_SHARE * len(found)):
                    break
            self.flexibility_ = float(flexibility)
            self.labels_ = own[nearest(self._centres, points, workers)[1]]
        self.labels_[answered] = labels[answered]

    def fit_predict(
        self, X: SamplesLike, pairs: ArrayLike | None = None, same: ArrayLike | None = None
    ) -> Array:
        """Fit, and return ``labels_``.

        Parameters
        ----------
        X, pairs, same : array-like
            As for :meth:`fit`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Each row's cluster.
        """
        return self.fit(X, pairs, same).labels_

    def _embed(self, X: SamplesLike) -> Array:
        check_is_fitted(self, "labels_")
        return embed(self.learner_, self._validate_rows(X, reset=False)).astype(np.float64)

    def predict(self, X: SamplesLike) -> Array:
        """Give each row the cluster of the nearest cell, or of the answered row that it equals.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the features of the fit.

        Returns
        -------
        ndarray of shape (n_samples,)
            The clusters.
        """
        points = self._embed(X)
        with start_workers(self.n_jobs) as workers:
            to_cell, cells = nearest(self._centres, points, workers)
            if not len(answered := np.unique(self._pairs)):
                return self._centre_labels[cells]
            to_row, rows = nearest(self._points[answered], points, workers)
        is_answered = to_row <= 1e-12 * to_cell
        return np.where(is_answered, self.labels_[answered[rows]], self._centre_labels[cells])

    def suggest_pairs(self, n: int = 10) -> Array:
        """Choose the pairs of fitted rows whose answers would settle the most rows.

        Parameters
        ----------
        n : int, default=10
            How many. Small batches teach more, since each can follow the answers to the last.

        Returns
        -------
        ndarray of shape (n, 2)
            Row positions, most useful first. No answer follows from those of the fit. There are
            fewer only if fewer questions are open.
        """
        check_is_fitted(self, "labels_")
        check_count("n", n)
        answers = join_forced(Answers(self._pairs, self._same, len(self._points)), self.n_clusters)
        with start_workers(self.n_jobs) as workers:
            n_free = max(self.n_clusters, n + 1)
            cells = make_cells(self._points, answers, n_free, self._generator(), workers)
        return choose_questions(cells, answers, n)

    @property
    def _n_features_out(self) -> int:
        return self._points.shape[1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required, tags.input_tags.sparse = False, True
        return tags
