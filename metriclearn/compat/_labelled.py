"""These adapters are fitted on points."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from metriclearn import linear
from metriclearn._validation import check_number, check_option, read_labels
from metriclearn.base import LinearLearner, estimator_parameters
from metriclearn.compat._adapter import DEPRECATED, Transformer, fitting
from metriclearn.compat._constraints import default_constraints


@estimator_parameters
class Covariance(Transformer):
    """This learner takes the inverse covariance as its matrix, with metric-learn's interface.

    Parameters
    ----------
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The learned linear map L.
    learner_ : LinearLearner
        The fitted native learner.
    preprocessor_ : ndarray, callable or None
        The validated ``preprocessor``.
    n_features_in_ : int
        The number of features seen in the fit.

    References
    ----------
    Mahalanobis (1936). On the Generalised Distance in Statistics. Proceedings of the National
    Institute of Sciences of India 2.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import Covariance
    >>> X, y = load_iris(return_X_y=True)
    >>> Covariance().fit_transform(X, y).shape
    (150, 4)
    """

    preprocessor: Any = None

    @fitting
    def fit(self, X: Any, y: Any = None) -> LinearLearner:
        """Estimate the covariance of the points.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The points, or their indices if there is a preprocessor.
        y : array-like, optional
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        return linear.Covariance(variance_floor=False).fit(self._points(X))


@estimator_parameters
class LMNN(Transformer):
    """This learner solves the published LMNN problem, with metric-learn's interface.

    Parameters
    ----------
    init : str or ndarray, default="auto"
        Accepted for compatibility and not used.
    n_neighbors : int, default=3
        The number of target neighbours of each point.
    min_iter : int, default=50
        Accepted for compatibility and not used.
    max_iter : int, default=1000
        The largest number of iterations.
    learn_rate : float, default=1e-07
        Accepted for compatibility and not used.
    regularization : float, default=0.5
        The weight of the pull term, strictly between 0 and 1. The push term has the rest.
    convergence_tol : float, default=0.001
        Accepted for compatibility and not used.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    n_components : int, optional
        The number of output dimensions. It defaults to the number of features.
    random_state : int or RandomState, optional
        Accepted for compatibility and not used.
    k : int, default="deprecated"
        The former name of ``n_neighbors``.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The learned linear map L.
    learner_ : LinearLearner
        The fitted native learner.
    preprocessor_ : ndarray, callable or None
        The validated ``preprocessor``.
    n_features_in_ : int
        The number of features seen in the fit.
    n_iter_ : int
        The number of iterations that were run.

    References
    ----------
    Weinberger and Saul (2009). Distance Metric Learning for Large Margin Nearest Neighbor
    Classification. JMLR 10.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import LMNN
    >>> X, y = load_iris(return_X_y=True)
    >>> LMNN().fit_transform(X, y).shape
    (150, 4)
    """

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
        """Learn the metric from labelled points.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The points, or their indices if there is a preprocessor.
        y : array-like of shape (n_samples,)
            The class of each point.

        Returns
        -------
        self
            The fitted estimator.
        """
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
        if init == "random":
            init = check_random_state(adapter.random_state).standard_normal(shape)
        else:
            init = np.eye(*shape) if init == "identity" else None
    shared = {name: getattr(adapter, name) for name in ("n_components", "max_iter", "verbose")}
    tolerance = {} if adapter.tol is None else {"tol": adapter.tol}
    return kind(alpha=0, init=init, **shared, **tolerance).fit(points, y)


@estimator_parameters
class NCA(Transformer):
    """This learner runs neighbourhood components analysis, with metric-learn's interface.

    Parameters
    ----------
    init : str or ndarray of shape (n_components, n_features), default="auto"
        The first map: "identity", "random" (standard normal entries), an array, or the native start
        for "auto", "pca" and "lda".
    n_components : int, optional
        The number of output dimensions. It defaults to the number of features.
    max_iter : int, default=100
        The largest number of iterations.
    tol : float, optional
        The relative gain of a step at which the solver stops. It defaults to the native learner's.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        The seed of ``init="random"``.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The learned linear map L.
    learner_ : LinearLearner
        The fitted native learner.
    preprocessor_ : ndarray, callable or None
        The validated ``preprocessor``.
    n_features_in_ : int
        The number of features seen in the fit.
    n_iter_ : int
        The number of iterations that were run.

    References
    ----------
    Goldberger, Roweis, Hinton and Salakhutdinov (2004). Neighbourhood Components Analysis. NIPS.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import NCA
    >>> X, y = load_iris(return_X_y=True)
    >>> NCA().fit_transform(X, y).shape
    (150, 4)
    """

    init: Any = "auto"
    n_components: int | None = None
    max_iter: int = 100
    tol: float | None = None
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        """Learn the metric from labelled points.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The points, or their indices if there is a preprocessor.
        y : array-like of shape (n_samples,)
            The class of each point.

        Returns
        -------
        self
            The fitted estimator.
        """
        return _fit_soft_neighbors(self, linear.NCA, X, y)


@estimator_parameters
class MLKR(Transformer):
    """This learner fits a metric for kernel regression, with metric-learn's interface.

    Parameters
    ----------
    n_components : int, optional
        The number of output dimensions. It defaults to the number of features.
    init : str or ndarray of shape (n_components, n_features), default="auto"
        The first map: "identity", "random" (standard normal entries), an array, or the native start
        for "auto", "pca" and "lda".
    tol : float, optional
        The relative gain of a step at which the solver stops. It defaults to the native learner's.
    max_iter : int, default=1000
        The largest number of iterations.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        The seed of ``init="random"``.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The learned linear map L.
    learner_ : LinearLearner
        The fitted native learner.
    preprocessor_ : ndarray, callable or None
        The validated ``preprocessor``.
    n_features_in_ : int
        The number of features seen in the fit.
    n_iter_ : int
        The number of iterations that were run.

    References
    ----------
    Weinberger and Tesauro (2007). Metric Learning for Kernel Regression. AISTATS.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import MLKR
    >>> X, y = load_iris(return_X_y=True)
    >>> MLKR().fit_transform(X, y).shape
    (150, 4)
    """

    n_components: int | None = None
    init: Any = "auto"
    tol: float | None = None
    max_iter: int = 1000
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        """Learn the metric from points with numeric targets.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The points, or their indices if there is a preprocessor.
        y : array-like of shape (n_samples,)
            The target of each point.

        Returns
        -------
        self
            The fitted estimator.
        """
        return _fit_soft_neighbors(self, linear.MLKR, X, y)


@estimator_parameters
class LFDA(Transformer):
    """This learner runs local Fisher discriminant analysis, with metric-learn's interface.

    Parameters
    ----------
    n_components : int, optional
        The number of output dimensions. It defaults to the number of features.
    k : int, optional
        The rank of the neighbour whose distance sets a point's local scale. It defaults to 7.
    embedding_type : str, default="weighted"
        How the eigenvectors are scaled: "weighted", "orthonormalized" or "plain".
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The learned linear map L.
    learner_ : LinearLearner
        The fitted native learner.
    preprocessor_ : ndarray, callable or None
        The validated ``preprocessor``.
    n_features_in_ : int
        The number of features seen in the fit.

    References
    ----------
    Sugiyama (2007). Dimensionality Reduction of Multimodal Labeled Data by Local Fisher
    Discriminant Analysis. JMLR 8.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import LFDA
    >>> X, y = load_iris(return_X_y=True)
    >>> LFDA().fit_transform(X, y).shape
    (150, 4)
    """

    n_components: int | None = None
    k: int | None = None
    embedding_type: str = "weighted"
    preprocessor: Any = None

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        """Learn the metric from labelled points.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The points, or their indices if there is a preprocessor.
        y : array-like of shape (n_samples,)
            The class of each point.

        Returns
        -------
        self
            The fitted estimator.
        """
        return linear.LFDA(
            7 if self.k is None else self.k,
            embedding=self.embedding_type,
            shrinkage=0,
            prior="isotropic",
            n_components=self.n_components,
        ).fit(self._points(X), y)


@estimator_parameters
class RCA(Transformer):
    """This learner runs relevant component analysis on chunks, with metric-learn's interface.

    Parameters
    ----------
    n_components : int, optional
        The number of output dimensions. It defaults to the number of features.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The learned linear map L.
    learner_ : LinearLearner
        The fitted native learner.
    preprocessor_ : ndarray, callable or None
        The validated ``preprocessor``.
    n_features_in_ : int
        The number of features seen in the fit.

    References
    ----------
    Bar-Hillel, Hertz, Shental and Weinshall (2005). Learning a Mahalanobis Metric from Equivalence
    Constraints. JMLR 6.

    Examples
    --------
    >>> from metriclearn.compat import RCA
    >>> RCA().fit([[0, 0], [0, 1], [2, 0], [3, 0]], [0, 0, 1, 1]).components_.shape
    (2, 2)
    """

    n_components: int | None = None
    preprocessor: Any = None

    @fitting
    def fit(self, X: Any, chunks: Any) -> LinearLearner:
        """Learn the metric from chunks, which are groups of points of one class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The points, or their indices if there is a preprocessor.
        chunks : array-like of int, of shape (n_samples,)
            The chunk of each point, or -1 for none.

        Returns
        -------
        self
            The fitted estimator.
        """
        points, (numbers, codes) = self._points(X), read_labels(chunks)
        learner = linear.RCA(shrinkage=0, n_components=self.n_components)
        # Going through a list turns an object array of integers into an integer array.
        return learner.fit_chunks(points, numbers[codes].tolist())


@estimator_parameters
class RCA_Supervised(Transformer):
    """This learner runs RCA on chunks that it draws from labels, as metric-learn's does.

    Parameters
    ----------
    n_components : int, optional
        The number of output dimensions. It defaults to the number of features.
    n_chunks : int, default=100
        The number of chunks to draw.
    chunk_size : int, default=2
        The number of points in a chunk.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        The seed of the random draws.
    num_chunks : int, default="deprecated"
        The former name of ``n_chunks``.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The learned linear map L.
    learner_ : LinearLearner
        The fitted native learner.
    preprocessor_ : ndarray, callable or None
        The validated ``preprocessor``.
    n_features_in_ : int
        The number of features seen in the fit.

    References
    ----------
    Bar-Hillel, Hertz, Shental and Weinshall (2005). Learning a Mahalanobis Metric from Equivalence
    Constraints. JMLR 6.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import RCA_Supervised
    >>> X, y = load_iris(return_X_y=True)
    >>> RCA_Supervised(n_chunks=30, random_state=0).fit_transform(X, y).shape
    (150, 4)
    """

    n_components: int | None = None
    n_chunks: int = 100
    chunk_size: int = 2
    preprocessor: Any = None
    random_state: Any = None
    num_chunks: Any = DEPRECATED

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        """Learn the metric from random chunks of the labelled points.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The points, or their indices if there is a preprocessor.
        y : array-like of shape (n_samples,)
            The class of each point. A negative label means that it is unknown.

        Returns
        -------
        self
            The fitted estimator.
        """
        points, count = self._points(X), self._renamed("num_chunks", "n_chunks")
        constraints, _ = default_constraints(y, len(points), None)
        chunks = constraints.chunks(count, self.chunk_size, self.random_state)
        return linear.RCA(shrinkage=0, n_components=self.n_components).fit_chunks(points, chunks)
