"""The set-up that the linear learners share: the prior, the threads and the log."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._linalg import take_rows
from metriclearn._progress import progress_bar
from metriclearn._threads import Workers, start_workers
from metriclearn._typing import Array, Samples
from metriclearn._validation import check_indices, check_weights, encode_labels
from metriclearn.constraints._classes import ClassRanges, group_by_class, order_by_content
from metriclearn.constraints._sampling import NO_TWO_ALIKE
from metriclearn.linear._prior import prior_scales
from metriclearn.linear._working_basis import WorkingBasis
from metriclearn.solvers.solution import History


class FitContext(NamedTuple):
    """What one fit works with. Multiplied by ``scales``, the features have a Euclidean prior."""

    X: Samples
    scales: Array
    workers: Workers
    history: History

    def working_basis(self) -> WorkingBasis:
        return WorkingBasis(self.X, self.scales, self.workers)


@contextmanager
def open_context(
    learner: Any, X: Samples, prior: Any, known: ClassRanges | Array | None
) -> Iterator[FitContext]:
    """Start the learner's threads and progress bar, and set its ``prior_``."""
    title, verbose = type(learner).__name__, getattr(learner, "verbose", False)
    with start_workers(learner.n_jobs) as workers, progress_bar(title, verbose) as show:
        history = History(show)
        if isinstance(prior, str):
            scales, learner.prior_ = prior_scales(X, prior, known, workers)
        else:
            scales, learner.prior_ = np.ones(X.shape[1]), "matrix"
        yield FitContext(X, scales, workers, history)


def in_class_order(X: Samples, y: ArrayLike) -> tuple[Samples, ClassRanges]:
    """Group the rows by class, in an order that neither shuffling nor label names change."""
    classes = group_by_class(encode_labels(y, X.shape[0])[1], order_by_content(X))
    if classes.sizes.max() < 2:
        raise ValueError(NO_TWO_ALIKE)
    return take_rows(X, classes.order), classes


def distinct_constraints(
    name: str, X: Samples, listed: ArrayLike, width: int, sample_weight: ArrayLike | None
) -> tuple[Samples, Array, Array]:
    """Return the used rows, each constraint once as indices into them, and the summed weights."""
    indices = check_indices(name, listed, width, X.shape[0])
    weights = check_weights(sample_weight, len(indices))
    used, indices = np.unique(indices[weights > 0].ravel(), return_inverse=True)
    indices, copies = np.unique(indices.reshape(-1, width), axis=0, return_inverse=True)
    return take_rows(X, used), indices, np.bincount(copies.ravel(), weights[weights > 0])


def ranking_tolerance(tol: float) -> float:
    """Return the gap at which a pass may stop if it only has to rank neighbours."""
    return max(tol, min(10 * tol, 0.1))
