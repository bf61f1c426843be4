"""These adapters are fitted on triplets or quadruplets, given or drawn from labels."""

from typing import Any

import numpy as np

from metriclearn import linear
from metriclearn._typing import Array
from metriclearn._validation import check_option, check_weights
from metriclearn.base import LinearLearner, estimator_parameters
from metriclearn.compat._adapter import DEPRECATED, Adapter, Transformer, fitting
from metriclearn.compat._constraints import default_constraints


def _fit_lsml(adapter: Any, X: Array, quadruplets: Array, weights: Any) -> LinearLearner:
    weights = check_weights(weights, len(quadruplets))
    prior = adapter._prior(adapter.prior, X[np.unique(quadruplets)], adapter.random_state)
    shared = {name: getattr(adapter, name) for name in ("tol", "max_iter", "verbose")}
    learner = linear.LSML(alpha=1, prior=prior, **shared)
    return learner.fit_quadruplets(X, quadruplets, weights / weights.sum())


def _fit_scml(adapter: Any, X: Array, triplets: Array) -> LinearLearner:
    if is_named := isinstance(adapter.basis, str):
        check_option("basis", adapter.basis, ("triplet_diffs", "lda"))
    names = ("beta", "n_basis", "max_iter", "verbose", "random_state")
    shared = {name: getattr(adapter, name) for name in names}
    learner = linear.SCML(basis=None if is_named else adapter.basis, **shared)
    used, triplets = np.unique(triplets, return_inverse=True)  # other rows would shape the prior
    return learner.fit_triplets(X[used], triplets.reshape(-1, 3))


class _OnComparisons(Adapter):
    classes_ = np.array([-1, 1])


@estimator_parameters
class LSML(_OnComparisons):
    """This learner runs least-squares metric learning on quadruplets, as metric-learn's does.

    Parameters
    ----------
    tol : float, default=0.001
        The relative duality gap at which the solver stops.
    max_iter : int, default=1000
        The largest number of iterations.
    prior : str or ndarray of shape (n_features, n_features), default="identity"
        The matrix to stay near: "identity", "covariance" (the inverse covariance of the points),
        "random", or a positive definite array.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        The seed of the random draws.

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
    Liu, Guo, Zhang, Jojic and Wang (2012). Metric Learning from Relative Comparisons by Minimizing
    Squared Residual. ICDM.

    Examples
    --------
    >>> from metriclearn.compat import LSML
    >>> points = [[0, 0], [0, 1], [2, 0], [2, 1]]
    >>> model = LSML(preprocessor=points).fit([[0, 1, 0, 2]])
    >>> print(model.score([[0, 1, 0, 2]]))
    1.0
    """

    tol: float = 0.001
    max_iter: int = 1000
    prior: Any = "identity"
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None

    @fitting
    def fit(self, quadruplets: Any, weights: Any = None) -> LinearLearner:
        """Learn the metric from comparisons between two pairs.

        Parameters
        ----------
        quadruplets : array-like of shape (n_quadruplets, 4, n_features) or (n_quadruplets, 4)
            A nearer pair and then a farther pair, as indices if there is a preprocessor.
        weights : array-like of shape (n_quadruplets,), optional
            The weight of each quadruplet. By default they are equal.

        Returns
        -------
        self
            The fitted estimator.
        """
        return _fit_lsml(self, *self._tuples(quadruplets, 4), weights)

    def decision_function(self, quadruplets: Any) -> Array:
        """Compute how much nearer the first pair is than the second.

        Parameters
        ----------
        quadruplets : array-like of shape (n_quadruplets, 4, n_features) or (n_quadruplets, 4)
            A nearer pair and then a farther pair, as indices if there is a preprocessor.

        Returns
        -------
        ndarray of shape (n_quadruplets,)
            The distance within the second pair minus that within the first.
        """
        return np.subtract(*self._lengths(quadruplets, 4, (2, 3), (0, 1)))

    def predict(self, quadruplets: Any) -> Array:
        """Predict whether the first pair is the nearer one.

        Parameters
        ----------
        quadruplets : array-like of shape (n_quadruplets, 4, n_features) or (n_quadruplets, 4)
            A nearer pair and then a farther pair, as indices if there is a preprocessor.

        Returns
        -------
        ndarray of shape (n_quadruplets,)
            The label +1 if it is, -1 if the second is, and 0 for a tie.
        """
        return np.sign(self.decision_function(quadruplets))

    def score(self, quadruplets: Any) -> float:
        """Compute the share of quadruplets that are in the right order.

        Parameters
        ----------
        quadruplets : array-like of shape (n_quadruplets, 4, n_features) or (n_quadruplets, 4)
            A nearer pair and then a farther pair, as indices if there is a preprocessor.

        Returns
        -------
        float
            The share, in which a tie counts half.
        """
        return float(self.predict(quadruplets).mean() + 1) / 2


@estimator_parameters
class LSML_Supervised(Transformer):
    """This learner runs LSML on quadruplets that it draws from labels, as metric-learn's does.

    Parameters
    ----------
    tol : float, default=0.001
        The relative duality gap at which the solver stops.
    max_iter : int, default=1000
        The largest number of iterations.
    prior : str or ndarray of shape (n_features, n_features), default="identity"
        The matrix to stay near: "identity", "covariance" (the inverse covariance of the points),
        "random", or a positive definite array.
    n_constraints : int, optional
        The number of similar pairs, and of dissimilar pairs, to draw. It defaults to 20 times the
        squared number of classes.
    weights : array-like of shape (n_quadruplets,), optional
        The weight of each quadruplet. By default they are equal.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        The seed of the random draws.
    num_constraints : int, default="deprecated"
        The former name of ``n_constraints``.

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
    Liu, Guo, Zhang, Jojic and Wang (2012). Metric Learning from Relative Comparisons by Minimizing
    Squared Residual. ICDM.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import LSML_Supervised
    >>> X, y = load_iris(return_X_y=True)
    >>> LSML_Supervised(random_state=0).fit_transform(X, y).shape
    (150, 4)
    """

    tol: float = 0.001
    max_iter: int = 1000
    prior: Any = "identity"
    n_constraints: int | None = None
    weights: Any = None
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None
    num_constraints: Any = DEPRECATED

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        """Learn the metric from random quadruplets of the labelled points.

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
        points, count = self._points(X), self._renamed("num_constraints", "n_constraints")
        constraints, count = default_constraints(y, len(points), count)
        columns = constraints.positive_negative_pairs(count, True, self.random_state)
        return _fit_lsml(self, points, np.column_stack(columns), self.weights)


@estimator_parameters
class SCML(_OnComparisons):
    """This learner runs sparse compositional metric learning on triplets, as metric-learn's does.

    Parameters
    ----------
    beta : float, default=1e-05
        The weight of the L1 penalty on the weights of the basis.
    basis : str or array-like of shape (n_basis, n_features), default="triplet_diffs"
        The directions to combine. "triplet_diffs" and "lda" both mean the native basis.
    n_basis : int, optional
        The number of directions to generate. It defaults to the native learner's.
    gamma : float, default=0.005
        Accepted for compatibility and not used.
    max_iter : int, default=10000
        The largest number of iterations.
    output_iter : int, default=500
        Accepted for compatibility and not used.
    batch_size : int, default=10
        Accepted for compatibility and not used.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        The seed of the random draws.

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
    Shi, Bellet and Sha (2014). Sparse Compositional Metric Learning. AAAI.

    Examples
    --------
    >>> from metriclearn.compat import SCML
    >>> points = [[0, 0], [0, 1], [2, 0], [2, 1]]
    >>> model = SCML(preprocessor=points).fit([[0, 1, 2], [3, 2, 1]])
    >>> print(model.score([[0, 1, 2], [3, 2, 1]]))
    1.0
    """

    beta: float = 1e-5
    basis: Any = "triplet_diffs"
    n_basis: int | None = None
    gamma: float = 0.005
    max_iter: int = 10000
    output_iter: int = 500
    batch_size: int = 10
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None

    @fitting
    def fit(self, triplets: Any) -> LinearLearner:
        """Learn the metric from triplets.

        Parameters
        ----------
        triplets : array-like of shape (n_triplets, 3, n_features) or (n_triplets, 3)
            An anchor, a nearer point and a farther point, or their indices if there is a
            preprocessor.

        Returns
        -------
        self
            The fitted estimator.
        """
        return _fit_scml(self, *self._tuples(triplets, 3))

    def decision_function(self, triplets: Any) -> Array:
        """Compute how much nearer the second point is to the anchor than the third.

        Parameters
        ----------
        triplets : array-like of shape (n_triplets, 3, n_features) or (n_triplets, 3)
            An anchor, a nearer point and a farther point, or their indices if there is a
            preprocessor.

        Returns
        -------
        ndarray of shape (n_triplets,)
            The anchor's distance to the third point minus its distance to the second.
        """
        return np.subtract(*self._lengths(triplets, 3, (0, 2), (0, 1)))

    def predict(self, triplets: Any) -> Array:
        """Predict whether the second point is nearer to the anchor than the third.

        Parameters
        ----------
        triplets : array-like of shape (n_triplets, 3, n_features) or (n_triplets, 3)
            An anchor, a nearer point and a farther point, or their indices if there is a
            preprocessor.

        Returns
        -------
        ndarray of shape (n_triplets,)
            The label +1 if it is strictly nearer, and otherwise -1.
        """
        return np.where(self.decision_function(triplets) > 0, 1, -1)

    def score(self, triplets: Any) -> float:
        """Compute the share of triplets that are in the right order.

        Parameters
        ----------
        triplets : array-like of shape (n_triplets, 3, n_features) or (n_triplets, 3)
            An anchor, a nearer point and a farther point, or their indices if there is a
            preprocessor.

        Returns
        -------
        float
            The share, in which a tie counts as wrong.
        """
        return float(np.mean(self.decision_function(triplets) > 0))


@estimator_parameters
class SCML_Supervised(Transformer):
    """This learner runs SCML on triplets of nearest neighbours, as metric-learn's does.

    Parameters
    ----------
    k_genuine : int, default=3
        The number of nearest points of its own class that each point is joined with.
    k_impostor : int, default=10
        The number of nearest points of other classes that each point is joined with.
    beta : float, default=1e-05
        The weight of the L1 penalty on the weights of the basis.
    basis : str or array-like of shape (n_basis, n_features), default="lda"
        The directions to combine. "triplet_diffs" and "lda" both mean the native basis.
    n_basis : int, optional
        The number of directions to generate. It defaults to the native learner's.
    gamma : float, default=0.005
        Accepted for compatibility and not used.
    max_iter : int, default=10000
        The largest number of iterations.
    output_iter : int, default=500
        Accepted for compatibility and not used.
    batch_size : int, default=10
        Accepted for compatibility and not used.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        The seed of the random draws.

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
    Shi, Bellet and Sha (2014). Sparse Compositional Metric Learning. AAAI.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import SCML_Supervised
    >>> X, y = load_iris(return_X_y=True)
    >>> SCML_Supervised(random_state=0).fit_transform(X, y).shape[0]
    150
    """

    k_genuine: int = 3
    k_impostor: int = 10
    beta: float = 1e-5
    basis: Any = "lda"
    n_basis: int | None = None
    gamma: float = 0.005
    max_iter: int = 10000
    output_iter: int = 500
    batch_size: int = 10
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None

    @fitting
    def fit(self, X: Any, y: Any) -> LinearLearner:
        """Learn the metric from the nearest neighbours of the labelled points.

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
        points = self._points(X)
        constraints, _ = default_constraints(y, len(points), None)
        triplets = constraints.generate_knntriplets(points, self.k_genuine, self.k_impostor)
        return _fit_scml(self, points, triplets)
