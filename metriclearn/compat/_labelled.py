"""The learners that fit points directly."""

from typing import Any

import numpy as np

from metriclearn import linear
from metriclearn._validation import check_number, check_option
from metriclearn.base import LinearLearner, estimator_parameters
from metriclearn.compat._adapter import DEPRECATED, Transformer, fitting
from metriclearn.compat._constraints import default_constraints


@estimator_parameters
class Covariance(Transformer):
    """metric-learn's ``Covariance``."""

    preprocessor: Any = None

    @fitting
    def fit(self, X: Any, y: Any = None) -> LinearLearner:
        return linear.Covariance().fit(self._points(X))


@estimator_parameters
class LMNN(Transformer):
    """metric-learn's ``LMNN``. Of the solver's parameters, only ``max_iter`` is used."""

    init: Any = "auto"
    n_neighbors: int = 3
    min_iter: int = 50
    max_iter: int = 1000
    learn_rate: float = 1e-7
    regularization: float = 0.5
    convergence_tol: float = 0.001
    verbose: bool = False
    preprocessor: Any = None
    n_components: int | None = None
    random_state: Any = None
    k: Any = DEPRECATED

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        check_number("regularization", self.regularization, high=1)
        return linear.LMNN(
            self._renamed("k", "n_neighbors"),
            push_weight=1 - self.regularization,
            alpha=0,
            n_passes=1,
            n_components=self.n_components,
            max_iter=self.max_iter,
            verbose=self.verbose,
        ).fit(self._points(X), y)


def _fit_soft_neighbors(adapter: Any, kind: type, X: Any, y: Any) -> LinearLearner:
    points, init = adapter._points(X), adapter.init
    if isinstance(init, str):
        check_option("init", init, ("auto", "pca", "lda", "identity", "random"))
        shape = adapter.n_components or points.shape[1], points.shape[1]
        init = np.eye(*shape) if init == "identity" else None
    shared = {name: getattr(adapter, name) for name in ("n_components", "max_iter", "verbose")}
    tolerance = {} if adapter.tol is None else {"tol": adapter.tol}
    return kind(alpha=0, init=init, **shared, **tolerance).fit(points, y)


@estimator_parameters
class NCA(Transformer):
    """metric-learn's ``NCA``. An ``init`` other than "identity" or an array is the native start."""

    init: Any = "auto"
    n_components: int | None = None
    max_iter: int = 100
    tol: float | None = None
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        return _fit_soft_neighbors(self, linear.NCA, X, y)


@estimator_parameters
class MLKR(Transformer):
    """metric-learn's ``MLKR``. ``init`` is as for :class:`NCA`."""

    n_components: int | None = None
    init: Any = "auto"
    tol: float | None = None
    max_iter: int = 1000
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        return _fit_soft_neighbors(self, linear.MLKR, X, y)


@estimator_parameters
class LFDA(Transformer):
    """metric-learn's ``LFDA``."""

    n_components: int | None = None
    k: int | None = None
    embedding_type: str = "weighted"
    preprocessor: Any = None

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        return linear.LFDA(
            7 if self.k is None else self.k,
            embedding=self.embedding_type,
            shrinkage=0,
            prior="isotropic",
            n_components=self.n_components,
        ).fit(self._points(X), y)


@estimator_parameters
class RCA(Transformer):
    """metric-learn's ``RCA``."""

    n_components: int | None = None
    preprocessor: Any = None

    @fitting
    def fit(self, X: Any, chunks: Any) -> LinearLearner:
        learner = linear.RCA(shrinkage=0, n_components=self.n_components)
        return learner.fit_chunks(self._points(X), chunks)


@estimator_parameters
class RCA_Supervised(Transformer):
    """metric-learn's ``RCA_Supervised``."""

    n_components: int | None = None
    n_chunks: int = 100
    chunk_size: int = 2
    preprocessor: Any = None
    random_state: Any = None
    num_chunks: Any = DEPRECATED

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        points, count = self._points(X), self._renamed("num_chunks", "n_chunks")
        constraints, _ = default_constraints(y, len(points), None)
        chunks = constraints.chunks(count, self.chunk_size, self.random_state)
        return linear.RCA(shrinkage=0, n_components=self.n_components).fit_chunks(points, chunks)
