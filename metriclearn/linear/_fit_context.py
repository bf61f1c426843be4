"""The set-up that the linear learners share: the prior, the threads and the log."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._lazy import in_memory
from metriclearn._linalg import take_rows
from metriclearn._progress import progress_bar
from metriclearn._threads import Workers, start_workers
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import check_indices, check_weights, encode_labels
from metriclearn.constraints import NO_TWO_ALIKE, ClassRanges, group_by_class, order_by_content
from metriclearn.linear._prior import Known, Prior, choose_prior
from metriclearn.linear._working_basis import MOST_DIMENSIONS, WorkingBasis
from metriclearn.solvers.solution import History

# With smaller matrices, BLAS's idle threads would cost the pool more than its busy ones save.
FEWEST_DIMENSIONS_FOR_BLAS = 768


class FitContext(NamedTuple):
    """What one fit works with. Multiplied by ``scales``, the features have a Euclidean prior."""

    X: Samples
    scales: Array
    workers: Workers
    history: History
    floors: Array
    rarity: float
    # Orthonormal rows in the scaled features that vary. If given, a metric must lie in their span.
    subspace: Array | None = None

    def working_basis(self) -> WorkingBasis:
        return WorkingBasis(self.X, self.scales, self.workers, subspace=self.subspace)

    def floors_in(self, working: WorkingBasis) -> Array:
        """Return the prior's variance floors, or zeros if the coordinates are not the features."""
        floors = self.floors[self.scales > 0]
        return floors if len(floors) == working.n_dims else np.zeros(working.n_dims)

    def floors_of(self, scatter: Array, working: WorkingBasis) -> Array:
        """Return what to add to the diagonal of a scatter, which may be on any scale."""
        return self.floors_in(working) * (np.trace(scatter) / np.trace(working.covariance))


@contextmanager
def open_context(
    learner: Any, X: Samples, prior: Any, known: Known | None, rows: Array | None = None
) -> Iterator[FitContext]:
    """Start the learner's threads and progress bar, and set its ``prior_``.

    The prior comes from all of X, even if the context is to hold only the given ``rows``.
    """
    title, verbose = type(learner).__name__, getattr(learner, "verbose", False)
    with start_workers(learner.n_jobs) as workers, progress_bar(title, verbose) as show:
        history = History(show)
        if isinstance(prior, str):
            chosen = choose_prior(X, prior, known, workers)
        else:
            chosen = Prior("matrix", np.ones(X.shape[1]), np.zeros(X.shape[1]), 0.0)
        learner.prior_, kept = chosen.kind, X if rows is None else take_rows(X, rows)
        with workers.blas_threads(min(kept.shape) >= FEWEST_DIMENSIONS_FOR_BLAS):
            yield FitContext(kept, chosen.scales, workers, history, chosen.floors, chosen.rarity)


def in_class_order(X: Samples, y: ArrayLike) -> tuple[Samples, ClassRanges]:
    """Group the rows by class, in an order that neither shuffling nor label names change."""
    classes = group_by_class(encode_labels(y, X.shape[0])[1], order_by_content(X))
    if classes.sizes.max() < 2:
        raise ValueError(NO_TWO_ALIKE)
    return take_rows(X, classes.order), classes


def labelled_rows(learner: Any, X: SamplesLike, y: ArrayLike) -> tuple[Samples, ClassRanges, int]:
    """Validate the arguments of ``fit``, and return them ``in_class_order`` with the rank."""
    X, y = in_memory(X, y)
    rows, n_components = learner._validate_training_samples(X)
    return *in_class_order(rows, y), n_components


def rows_to_keep(
    X: Samples, constrained: Array, has_prior: bool, is_low_rank: bool = False
) -> Array:
    """Return the sorted rows that constraints name, and with a prior a sample of the others.

    The other rows would only cost time, but directions outside the span of the kept rows get no
    weight. The sample lets the prior fill the directions that a few constraints leave open.
    """
    n_rows, n_features = X.shape
    is_kept = np.zeros(n_rows, bool)
    is_kept[constrained] = True
    if has_prior and (is_low_rank or n_features <= MOST_DIMENSIONS):
        is_kept[:: max(1, n_rows // (n_features + 1000))] = True
    return np.flatnonzero(is_kept)


def distinct_constraints(
    name: str,
    X: Samples,
    listed: ArrayLike,
    width: int,
    sample_weight: ArrayLike | None,
    has_prior: bool = True,
    is_low_rank: bool = False,
) -> tuple[Array, Array, Array]:
    """Return the rows to keep, each constraint once as indices into them, and its total weight."""
    listed, sample_weight = in_memory(listed, sample_weight)
    indices = check_indices(name, listed, width, X.shape[0])
    weights = check_weights(sample_weight, len(indices))
    indices, copies = np.unique(indices[weights > 0], axis=0, return_inverse=True)
    rows = rows_to_keep(X, indices, has_prior, is_low_rank)
    return rows, np.searchsorted(rows, indices), np.bincount(copies.ravel(), weights[weights > 0])


def ranking_tolerance(tol: float) -> float:
    """Return the gap at which a pass may stop if it only has to rank neighbours."""
    return max(tol, min(10 * tol, 0.1))
