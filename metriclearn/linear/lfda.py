"""Local Fisher discriminant analysis."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._linalg import BLOCK_ENTRIES, dense, fix_signs, principal_axes
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import check_count, check_number, check_option, unchanged_on_error
from metriclearn.base import LinearLearner, estimator_parameters
from metriclearn.distances import own_rows, pairwise_distances, search_neighbors, within_scatter
from metriclearn.linear._fit_context import labelled_rows, open_context
from metriclearn.linear._prior import PRIORS
from metriclearn.linear._whitening import ShrunkWhitener

EMBEDDINGS = ("weighted", "plain", "orthonormalized")


def _local_scatter(members: Samples, rows: Samples, n_neighbors: int, workers: Workers) -> Array:
    """Sum affinity × (u - v)(u - v)ᵀ over one class, with the affinities taken from ``members``."""
    size = members.shape[0]
    if isinstance(rows, np.ndarray):
        rows = rows - rows.mean(axis=0)
    squares, _ = search_neighbors(
        members, members, min(n_neighbors, size - 1), own_rows(size), workers
    )
    sharpness = np.maximum(squares[:, -1], 1e-100) ** -0.5

    def add_up(block: slice) -> Array:
        exponents = pairwise_distances(members[block], members, squared=True, n_jobs=1)
        exponents *= -sharpness[block, None] * sharpness
        affinities = np.exp(exponents.clip(min=-100)) * (exponents < 0)
        own = dense(rows[block])
        return own.T @ (affinities.sum(axis=1)[:, None] * own - affinities @ rows)

    blocks = row_blocks(size, max(32, BLOCK_ENTRIES // max(members.shape)))
    total = sum(sum(workers.map(add_up, blocks[wave])) for wave in row_blocks(len(blocks), 8))
    return (total + np.transpose(total)) / 2


@estimator_parameters
class LFDA(LinearLearner):
    """Local Fisher discriminant analysis, in which far rows of a class need not be drawn together.

    Rows i and j of a class have the affinity exp(-‖xᵢ - xⱼ‖² / (σᵢ σⱼ)) under the prior, where σ
    is the distance to the ``n_neighbors``-th nearest row of the class. The components are the
    generalised eigenvectors of the local between-class and within-class scatters.
    ``shrinkage=0, prior="isotropic"`` is the published method.

    Parameters
    ----------
    n_neighbors : int, default=7
        The neighbour whose distance sets each row's σ.
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    embedding : {"weighted", "plain", "orthonormalized"}, default="weighted"
        Scale each component by the root of its eigenvalue, or to a within-class scatter of 1, or
        make the components orthonormal, which learns nothing unless ``n_components`` is set.
    shrinkage : float, default=0.1
        The share of the within-class scatter that is replaced by the prior's, from 0 to below 1.
        Any share above 0 also adds variance to rare categories, which would be magnified.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        The prior is Euclidean on standardised features ("diagonal") or on the features as given
        ("isotropic"). "auto" takes the second only where it gives plainly better neighbours on the
        training labels.
    n_components : int, optional
        Keep the eigenvectors of this many largest eigenvalues. Defaults to the number of features.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, with its rows in falling order of their eigenvalues.
    prior_ : str
        The kind of prior that was used.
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
    Sugiyama (2007). Dimensionality reduction of multimodal labeled data by local Fisher
    discriminant analysis. Journal of Machine Learning Research 8, 1027-1061.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import LFDA
    >>> LFDA(n_components=2).fit_transform(*load_wine(return_X_y=True)).shape
    (178, 2)
    """

    n_neighbors: int = 7
    _: KW_ONLY
    embedding: str = "weighted"
    shrinkage: float = 0.1
    prior: str = "auto"
    n_components: int | None = None
    n_jobs: int | None = None

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from class labels.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class of each row.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            check_count("n_neighbors", self.n_neighbors)
            check_option("embedding", self.embedding, EMBEDDINGS)
            check_number("shrinkage", self.shrinkage, high=1, allow_low=True)
            check_option("prior", self.prior, PRIORS)
            X, classes, n_components = labelled_rows(self, X, y)
            n_rows = X.shape[0]
            with open_context(self, X, self.prior, classes) as context:
                working, workers = context.working_basis(), context.workers
                whitener = ShrunkWhitener(working, self.shrinkage, context.floors_in(working))
                # Pairs of one class leave the total scatter, and come back by their affinity.
                shares = classes.sizes / n_rows
                between = n_rows * whitener.total - within_scatter(
                    whitener.rows, classes.bounds, workers, shares
                )
                within = np.zeros_like(between)
                for start, size in zip(classes.bounds, classes.sizes, strict=False):
                    if size > 1:
                        own = slice(start, start + size)
                        local = _local_scatter(
                            working.rows[own], whitener.rows[own], self.n_neighbors, workers
                        )
                        within += local / size
                        between += local * (1 / n_rows - 1 / size)
                white = whitener.whiten(within)
                values, axes = principal_axes(white.T @ between @ white)
            lengths = np.sqrt(values.clip(min=0)) if self.embedding == "weighted" else 1
            components = working.padded(
                whitener.to_working((white @ axes * lengths).T), n_components
            )
            if self.embedding == "orthonormalized":
                components = fix_signs(np.linalg.qr(components.T)[0].T)
            self.components_ = components
        return self
