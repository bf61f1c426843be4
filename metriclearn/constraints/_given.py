"""Constraints in a form that can stand for ``y``."""

from dataclasses import dataclass

from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class PairConstraints:
    """The arguments of ``fit_pairs`` as one object, which a pipeline passes on as ``y``.

    Cross-validation refuses it, because splitting the rows would change what the indices mean.

    Parameters
    ----------
    pairs : array-like of int, of shape (m, 2)
        Row indices into X.
    same : array-like of shape (m,)
        Booleans, 0 and 1, or -1 and +1. True and 1 mean similar.
    sample_weight : array-like of shape (m,), optional
        A weight of 0 drops a pair, and a weight of 2 repeats it.

    Examples
    --------
    >>> from sklearn.cluster import KMeans
    >>> from sklearn.pipeline import make_pipeline
    >>> from metriclearn import MMC
    >>> from metriclearn.constraints import PairConstraints
    >>> X = [[0, 0], [0.1, 5], [1, 0], [1.1, 5]]
    >>> known = PairConstraints([[0, 1], [2, 3], [0, 2]], [True, True, False])
    >>> clusters = make_pipeline(MMC(), KMeans(2, random_state=0)).fit_predict(X, known)
    >>> bool(clusters[0] == clusters[1] != clusters[2] == clusters[3])
    True
    """

    pairs: ArrayLike
    same: ArrayLike
    sample_weight: ArrayLike | None = None
