"""Large margin nearest neighbour."""

from dataclasses import KW_ONLY
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._lazy import is_lazy
from metriclearn._threads import start_workers
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_count,
    check_flag_or_auto,
    check_number,
    check_option,
    make_generator,
    unchanged_on_error,
)
from metriclearn.backends import BACKENDS
from metriclearn.backends.partitions import ChangedPartitionError, Partitions
from metriclearn.base import IterativeLearner, estimator_parameters
from metriclearn.constraints import check_class_sizes
from metriclearn.distances import PairList
from metriclearn.linear._fit_context import (
    distinct_constraints,
    labelled_rows,
    open_context,
    ranking_tolerance,
)
from metriclearn.linear._low_rank import default_rank, in_subspace
from metriclearn.linear._prior import PRIORS
from metriclearn.linear._working_basis import needs_low_rank
from metriclearn.linear.lmnn._in_memory import InMemory
from metriclearn.linear.lmnn._pass import FromTriplets, Settings
from metriclearn.linear.lmnn._pool import Pool, class_ranges, first_sample
from metriclearn.solvers.solution import History, Solution

SOLVERS = ("auto", "lbfgs", "projected_gradient", "cvxpy")
# The components, the last pass's solution and the log of all.
Outcome = tuple[Array, Solution, History]


class Passes(Protocol):
    """The training rows, as the loop over passes sees them. Each kind has its own coordinates."""

    history: History

    @property
    def is_whole(self) -> bool:
        """Whether the objective of every pass, and not only the last, counts all rows."""

    def first_map(self) -> Array | None:
        """Return the map that the first pass starts from, or None for the prior."""

    def choose_targets(self, factor: Array | None, n_neighbors: int, /) -> int:
        """Choose the targets under a map or else the prior, and count those that were trimmed."""

    def solve(self, start: Array | None, tol: float, is_last: bool) -> Solution: ...
    def from_features(self, components: Array) -> Array: ...
    def to_features(self, factor: Array, is_last: bool) -> Array: ...


@estimator_parameters
class BaseLMNN(IterativeLearner):
    """The base of the transformer and the classifier, which learns the metric from labels."""

    n_neighbors: int = 3
    _: KW_ONLY
    margin: float = 1.0
    push_weight: float = 0.5
    alpha: float = 10.0
    prior: str = "auto"
    n_passes: int = 3
    trim: bool | str = "auto"
    max_anchors: int | None = None
    n_components: int | None = None
    solver: str = "auto"
    tol: float = 1e-2
    max_iter: int = 10_000
    warm_start: bool = False
    backend: str = "threads"
    device: Any = "auto"
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    def _check_parameters(self) -> None:
        check_count("n_neighbors", self.n_neighbors)
        check_number("margin", self.margin)
        check_number("push_weight", self.push_weight, high=1)
        check_number("alpha", self.alpha, allow_low=True)
        check_option("prior", self.prior, PRIORS)
        check_count("n_passes", self.n_passes)
        check_flag_or_auto("trim", self.trim)
        check_count("max_anchors", self.max_anchors, allow_none=True)
        check_option("solver", self.solver, SOLVERS)
        check_option("backend", self.backend, BACKENDS)
        if self.max_anchors and self.backend == "torch":
            raise ValueError("max_anchors needs backend='threads' or backend='dask'.")
        self._check_solver_parameters()

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from class labels.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows. With ``max_anchors``, a memmap or a Dask array or frame is read one
            partition at a time.
        y : array-like of shape (n_samples,)
            The class of each row.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            if self.max_anchors and (is_lazy(X) or np.shape(X)[:1] > (self.max_anchors,)):
                with start_workers(self.n_jobs) as workers:
                    is_frame = hasattr(X, "columns") and not is_lazy(X)
                    given = self._validate_numbers(X) if is_frame else X
                    data = Partitions(given, y, self.backend == "dask", workers)
                    check_class_sizes(data.class_sizes, self.n_neighbors)
                    try:
                        outcome = self._run_on_partitions(X, data, self.max_anchors)
                    except ChangedPartitionError:
                        data.persist()
                        outcome = self._run_on_partitions(X, data, self.max_anchors)
            else:
                X, classes, n_components = labelled_rows(self, X, y)
                check_class_sizes(classes.sizes, self.n_neighbors)
                settings = self._settings(X, n_components, self.backend)
                with open_context(self, X, self._prior, classes) as context:
                    passes = InMemory(context, settings, classes)
                    outcome = self._run_passes(passes, settings, self.n_passes)
            self._store(*outcome)
        return self

    @property
    def _prior(self) -> str:
        return self.prior if self.alpha else "diagonal"

    def _default_components(self, X: Samples) -> int:
        return default_rank(X)

    def _settings(self, X: Samples, n_components: int, backend: str) -> Settings:
        is_low_rank = needs_low_rank(X)
        if is_low_rank and (backend != "threads" or self.solver not in ("auto", "lbfgs")):
            raise ValueError(
                f"With {X.shape[1]:,} features, LMNN learns a low-rank map, which needs "
                "solver='auto' and backend='threads'."
            )
        margin, push, alpha = map(float, (self.margin, self.push_weight, self.alpha))
        solving = self.solver, self.max_iter, backend, self.device, is_low_rank
        trims = alpha > 0 if self.trim == "auto" else bool(self.trim)
        return Settings(n_components, margin, push, alpha, trims, *solving)

    def _run_on_partitions(self, X: SamplesLike, data: Partitions, n_anchors: int) -> Outcome:
        sample = first_sample(data, n_anchors, make_generator(self.random_state))
        rows, n_components = self._validate_training_samples(sample.rows.values)
        settings = self._settings(rows, n_components, "threads")
        self._check_columns(X, reset=True)
        self.mean_, self.var_ = sample.means, sample.variances
        classes = class_ranges(sample.rows)
        with open_context(self, rows, self._prior, classes) as context:
            if settings.is_low_rank:  # a sample of anchors is too small to weigh each feature
                context = in_subspace(context, classes, n_components)
            pool = Pool(data, sample, context, settings)
            return self._run_passes(pool, settings, self.n_passes, np.sort(sample.anchors))

    def _run_passes(
        self, passes: Passes, settings: Settings, n_passes: int, anchors: Array | None = None
    ) -> Outcome:
        """Choose targets and solve for them, in turn. A warm pass starts where its like ended."""
        starts: list[Array] = (
            [*self._earlier_passes, self.components_] if self._starts_warm() else []
        )
        factor, earlier = passes.first_map(), []
        for index in range(n_passes):
            self.n_trimmed_ = passes.choose_targets(factor, self.n_neighbors)
            factor = passes.from_features(starts[index]) if index < len(starts) else factor
            is_last = index + 1 == n_passes
            tol = self.tol if is_last else ranking_tolerance(self.tol)
            solution = passes.solve(factor, tol, is_last)
            factor = solution.factor
            if is_last or (solution.objective == 0 and passes.is_whole):  # nothing is left to rank
                break
            if not settings.is_low_rank:  # each wide map would add much to a saved file
                earlier.append(passes.to_features(factor, is_last=False))
        self._earlier_passes: list[Array] = earlier
        self.anchors_ = anchors
        return passes.to_features(solution.factor, is_last=True), solution, passes.history


class LMNN(BaseLMNN):
    """Large margin nearest neighbour, which learns a metric for k-NN from labels or triplets.

    With d(i, j) the squared distance under a positive semidefinite A, it minimises::

        (1 - push_weight) Σ d(i, j)  +  push_weight Σ [margin + d(i, j) - d(i, l)]₊
            +  alpha (tr(A A₀⁻¹) - log det(A A₀⁻¹) - n_features)

    over each row i, its target neighbours j and every row l of another class.
    ``alpha=0, n_passes=1`` is the published problem. See :doc:`/lmnn`.

    Parameters
    ----------
    n_neighbors : int, default=3
        The number of target neighbours of each row.
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    margin : float, default=1.0
        How far impostors must stay beyond the targets, in squared distance. Under the prior, the
        mean target is 1 away. With ``alpha=0`` the margin only scales the metric.
    push_weight : float, default=0.5
        The weight of the impostors against that of the targets, strictly between 0 and 1.
    alpha : float, default=10.0
        The strength of the pull towards the prior A₀, which keeps A at full rank.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        The prior A₀ is Euclidean on standardised features ("diagonal") or on the features as given
        ("isotropic"). "auto" takes the second only where it gives plainly better neighbours on the
        training labels.
    n_passes : int, default=3
        The first pass chooses targets under the prior, or by Euclidean distance if ``alpha=0``.
        Each later pass chooses them under the metric just learned.
    trim : bool or "auto", default="auto"
        Whether :meth:`fit` drops the targets that lie very far from their rows, if those few would
        outweigh all others. "auto" does so unless ``alpha=0``.
    max_anchors : int, optional
        Sum the loss over a stratified sample of this many rows. Their targets and impostors still
        come from all rows, so the time grows in proportion to the rows. Defaults to every row.
    n_components : int, optional
        The number of rows of ``components_``. Fewer than the features make the problem non-convex.
        Defaults to the number of features, or past the :doc:`limit </inputs>` of a full matrix to
        a low rank, usually 128.
    solver : {"auto", "lbfgs", "projected_gradient", "cvxpy"}, default="auto"
        All reach the same optimum. "auto" is "lbfgs", the fastest.
    tol : float, default=1e-2
        Stop once ``duality_gap_`` is at most this.
    max_iter : int, default=10000
        The most iterations in each pass.
    warm_start : bool, default=False
        Start from the last fit. The problem stays the same.
    backend : {"threads", "dask", "torch"}, default="threads"
        Where :meth:`fit` searches for impostors and sums over them. See :doc:`/large_problems`.
    device : str or torch.device, default="auto"
        The device of ``backend="torch"``. "auto" takes a GPU if there is one.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.
    verbose : bool, default=False
        Show a progress bar with the objective and the gap.
    random_state : int, RandomState or Generator, optional
        Seeds the sample of ``max_anchors``. The fit is otherwise deterministic.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, for which A = LᵀL. Its outputs are uncorrelated on the training rows, and fall in
        variance.
    n_components_ : int
        The number of rows of ``components_``.
    anchors_ : ndarray of int, or None
        The rows over which the loss was summed, or None if it was over all.
    n_trimmed_ : int
        The number of pairs of a row and a target that ``trim`` dropped from the last pass.
    objective_ : float
        The objective of the last pass, over every triplet. The low-rank map of very many features
        counts the nearest impostors, up to 64 for each row on average.
    duality_gap_ : float
        (objective - proven lower bound) / objective, or NaN if the rank is limited.
    converged_ : bool
        Whether the last pass met ``tol``.
    n_iter_ : int
        The number of iterations over all passes.
    history_ : list of dict
        The "pass", "iteration", "seconds", "objective" and "duality_gap" after each complete search
        for impostors.
    prior_ : str
        The kind of prior that was chosen. It has no effect if ``alpha=0``.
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
    Weinberger and Saul (2009). Distance metric learning for large margin nearest neighbor
    classification. Journal of Machine Learning Research 10, 207-244.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import LMNN
    >>> X, y = load_wine(return_X_y=True)
    >>> lmnn = LMNN().fit(X, y)
    >>> lmnn.transform(X).shape, lmnn.duality_gap_ <= lmnn.tol
    ((178, 13), True)
    """

    _stored = ("anchors_", "n_trimmed_", "_earlier_passes")

    def fit_triplets(
        self, X: SamplesLike, triplets: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn from triplets, in one pass.

        Each distinct pair of anchor and positive is pulled once, as a target. Each triplet adds
        its hinge times its weight. Listing every triplet of :meth:`fit` gives the same problem.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        triplets : array-like of int, of shape (m, 3)
            Row indices into X: anchor, positive, negative.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a triplet, and a weight of 2 repeats it.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            settings = self._settings(X, n_components, "threads")
            rows, listed, weights = distinct_constraints(
                "triplets", X, triplets, 3, sample_weight, self.alpha > 0, settings.is_low_rank
            )
            targets = PairList.from_sorted(np.unique(listed[:, :2], axis=0), len(rows))
            with open_context(self, X, self._prior, None, rows) as context:
                passes = InMemory(context, settings, FromTriplets(targets, listed, weights))
                outcome = self._run_passes(passes, settings, 1)
            self._store(*outcome)
        return self
