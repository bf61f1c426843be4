"""Local Fisher discriminant analysis."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._linalg import BLOCK_ENTRIES, dense, fix_signs, principal_axes
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import check_count, check_number, check_option, unchanged_on_error
from metriclearn.base import LinearLearner
from metriclearn.distances import pairwise_distances
from metriclearn.distances._neighbors import own_rows, search_neighbors
from metriclearn.distances._scatter import within_scatter
from metriclearn.linear._fit_context import in_class_order, open_context
from metriclearn.linear._prior import PRIORS
from metriclearn.linear._whitening import shrunk_whitener

EMBEDDINGS = ("weighted", "plain", "orthonormalized")


def _local_scatter(members: Samples, n_neighbors: int, workers: Workers) -> Array:
    """The sum over one class's unordered pairs of affinity × (u - v)(u - v)ᵀ."""
    size = members.shape[0]
    if isinstance(members, np.ndarray):
        members = members - members.mean(axis=0)
    squares, _ = search_neighbors(
        members, members, min(n_neighbors, size - 1), own_rows(size), workers
    )
    sharpness = np.maximum(squares[:, -1], 1e-100) ** -0.5

    def add_up(block: slice) -> Array:
        exponents = pairwise_distances(members[block], members, squared=True, n_jobs=1)
        exponents *= -sharpness[block, None] * sharpness
        affinities = np.exp(exponents.clip(min=-100)) * (exponents < 0)
        own = dense(members[block])
        return own.T @ (affinities.sum(axis=1)[:, None] * own - affinities @ members)

    blocks = row_blocks(size, max(32, BLOCK_ENTRIES // max(members.shape)))
    total = sum(sum(workers.map(add_up, blocks[wave])) for wave in row_blocks(len(blocks), 8))
    return (total + np.transpose(total)) / 2


class LFDA(LinearLearner):
    """Fisher's discriminant, in which far rows of one class need not be drawn together.

    Rows i and j of a class have the affinity exp(-‖xᵢ - xⱼ‖² / (σᵢ σⱼ)) under the prior, where σ
    is the distance to the ``n_neighbors``-th nearest row of the class. The components are the
    generalised eigenvectors of the local between-class and within-class scatters.
    ``shrinkage=0, prior="isotropic"`` is the method of Sugiyama (2007).

    Parameters
    ----------
    n_neighbors : int, default=7
    embedding : {"weighted", "plain", "orthonormalized"}, default="weighted"
        Scale each component by the root of its eigenvalue, or to a within-class scatter of 1, or
        make the components orthonormal, which learns nothing unless ``n_components`` is set.
    shrinkage : float, default=0.1
        As for :class:`RCA`.
    prior, n_components, n_jobs
        As for :class:`RCA`.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import LFDA
    >>> LFDA(n_components=2).fit_transform(*load_wine(return_X_y=True)).shape
    (178, 2)
    """

    def __init__(
        self,
        n_neighbors: int = 7,
        *,
        embedding: str = "weighted",
        shrinkage: float = 0.1,
        prior: str = "auto",
        n_components: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.embedding = embedding
        self.shrinkage = shrinkage
        self.prior = prior
        self.n_components = n_components
        self.n_jobs = n_jobs

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from class labels, with X of shape (n_samples, n_features)."""
        with unchanged_on_error(self):
            check_count("n_neighbors", self.n_neighbors)
            check_option("embedding", self.embedding, EMBEDDINGS)
            check_number("shrinkage", self.shrinkage, high=1, allow_low=True)
            check_option("prior", self.prior, PRIORS)
            X, n_components = self._validate_training_samples(X)
            (X, classes), n_rows = in_class_order(X, y), X.shape[0]
            with open_context(self, X, self.prior, classes) as context:
                frame, workers = context.frame(), context.workers
                # Pairs of one class leave the total scatter, and come back by their affinity.
                shares = classes.sizes / n_rows
                between = n_rows * frame.covariance - within_scatter(
                    frame.rows, classes.bounds, workers, shares
                )
                within = np.zeros_like(between)
                for start, size in zip(classes.bounds, classes.sizes, strict=False):
                    if size > 1:
                        local = _local_scatter(
                            frame.rows[start : start + size], self.n_neighbors, workers
                        )
                        within += local / size
                        between += local * (1 / n_rows - 1 / size)
                white = shrunk_whitener(within, self.shrinkage, n_rows * frame.covariance)
                values, axes = principal_axes(white.T @ between @ white)
            lengths = np.sqrt(values.clip(min=0)) if self.embedding == "weighted" else 1
            components = frame.padded((white @ axes * lengths).T, n_components)
            if self.embedding == "orthonormalized":
                components = fix_signs(np.linalg.qr(components.T)[0].T)
            self.components_ = components
        return self
