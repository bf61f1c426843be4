"""These adapters are fitted on pairs, which the supervised ones draw from labels."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import roc_auc_score
from sklearn.utils.validation import check_is_fitted

from metriclearn import linear
from metriclearn._typing import Array
from metriclearn._validation import (
    check_number,
    check_option,
    check_pair_labels,
    unchanged_on_error,
)
from metriclearn.base import LinearLearner, estimator_parameters
from metriclearn.compat._adapter import DEPRECATED, Adapter, Transformer, fitting
from metriclearn.compat._constraints import default_constraints, wrap_pairs
from metriclearn.metrics import OperatingPoints

# Stands in for an infinite gamma, which makes ITML's bounds hard.
HARD_GAMMA = 1e4


def _itml(adapter: Any, X: Array, bounds: Any = None) -> linear.ITML:
    return linear.ITML(
        gamma=HARD_GAMMA if adapter.gamma == np.inf else adapter.gamma,
        bounds=None if bounds is None else np.where(np.ravel(bounds) == 0, 1e-9, np.ravel(bounds)),
        prior=adapter._prior(adapter.prior, X, adapter.random_state),
        tol=adapter._renamed("convergence_threshold", "tol"),
        max_iter=adapter.max_iter,
        verbose=adapter.verbose,
    )


def _mmc(adapter: Any, X: Array) -> linear.MMC:
    return linear.MMC(alpha=0, diagonal=adapter.diagonal, verbose=adapter.verbose)


def _sdml(adapter: Any, X: Array) -> linear.SDML:
    return linear.SDML(
        balance=adapter.balance_param,
        sparsity=adapter.sparsity_param,
        prior=adapter._prior(adapter.prior, X, adapter.random_state),
        verbose=adapter.verbose,
    )


class _OnPairs(ClassifierMixin, Adapter):
    classes_ = np.array([-1, 1])
    _native: Any

    @fitting
    def _learn(self, pairs: Any, y: Any, *options: Any) -> LinearLearner:
        X, indices = self._tuples(pairs, 2)
        return self._native(X, *options).fit_pairs(X, indices, y)

    def fit(self, pairs: Any, y: Any, calibration_params: dict | None = None) -> Self:
        """Learn the metric from labelled pairs, and calibrate the threshold on them.

        Parameters
        ----------
        pairs : array-like of shape (n_pairs, 2, n_features) or (n_pairs, 2)
            The pairs of points, or of indices if there is a preprocessor.
        y : array-like of shape (n_pairs,)
            The label of each pair: +1 if it is similar and -1 if not.
        calibration_params : dict, optional
            Arguments for ``calibrate_threshold``.

        Returns
        -------
        self
            The fitted estimator.
        """
        with unchanged_on_error(self):
            return self._learn(pairs, y).calibrate_threshold(pairs, y, **calibration_params or {})

    def decision_function(self, pairs: Any) -> Array:
        """Compute a score that is higher for more similar pairs.

        Parameters
        ----------
        pairs : array-like of shape (n_pairs, 2, n_features) or (n_pairs, 2)
            The pairs of points, or of indices if there is a preprocessor.

        Returns
        -------
        ndarray of shape (n_pairs,)
            The negated distances.
        """
        return self.pair_score(pairs)

    def predict(self, pairs: Any) -> Array:
        """Predict whether each pair is similar.

        Parameters
        ----------
        pairs : array-like of shape (n_pairs, 2, n_features) or (n_pairs, 2)
            The pairs of points, or of indices if there is a preprocessor.

        Returns
        -------
        ndarray of shape (n_pairs,)
            The label +1 up to the distance ``threshold_``, and -1 beyond it.
        """
        return np.where(self.pair_distance(pairs) <= self.threshold_, 1, -1)

    def score(self, pairs: Any, y: Any) -> float:
        """Compute the area under the ROC curve.

        Parameters
        ----------
        pairs : array-like of shape (n_pairs, 2, n_features) or (n_pairs, 2)
            The pairs of points, or of indices if there is a preprocessor.
        y : array-like of shape (n_pairs,)
            The label of each pair: +1 if it is similar and -1 if not.

        Returns
        -------
        float
            The area, from 0 to 1.
        """
        return float(roc_auc_score(y, self.decision_function(pairs)))

    def set_threshold(self, threshold: float) -> Self:
        """Set ``threshold_`` by hand.

        Parameters
        ----------
        threshold : float
            The largest distance at which a pair is predicted to be similar.

        Returns
        -------
        self
            The estimator.
        """
        check_is_fitted(self, "components_")
        try:
            self.threshold_ = float(threshold)
        except (TypeError, ValueError) as error:
            raise ValueError(f"threshold must be a number, not {threshold!r}.") from error
        return self

    def calibrate_threshold(
        self,
        pairs_valid: Any,
        y_valid: Any,
        strategy: str = "accuracy",
        min_rate: float | None = None,
        beta: float = 1.0,
    ) -> Self:
        """Choose ``threshold_`` on labelled pairs.

        Parameters
        ----------
        pairs_valid : array-like of shape (n_pairs, 2, n_features) or (n_pairs, 2)
            The pairs of points, or of indices if there is a preprocessor.
        y_valid : array-like of shape (n_pairs,)
            The label of each pair: +1 if it is similar and -1 if not.
        strategy : str, default="accuracy"
            What to maximise: "accuracy", "f_beta", the true-positive rate ("max_tpr") or the
            true-negative rate ("max_tnr").
        min_rate : float, optional
            For "max_tpr" and "max_tnr", the lowest value allowed for the other rate.
        beta : float, default=1.0
            For "f_beta", the weight of recall against precision.

        Returns
        -------
        self
            The estimator.
        """
        check_option("strategy", strategy, ("accuracy", "f_beta", "max_tpr", "max_tnr"))
        distances = self.pair_distance(pairs_valid)
        same = check_pair_labels(y_valid, len(distances), "y_valid")
        points = OperatingPoints.of(same, distances)
        if strategy == "accuracy":
            return self.set_threshold(points.most_accurate(same.mean()))
        if strategy == "f_beta":
            check_number("beta", beta, allow_low=True)
            return self.set_threshold(points.best_f_beta(same.mean(), beta))
        if min_rate is None or not 0 <= min_rate <= 1:
            raise ValueError(f"{strategy} needs a min_rate from 0 to 1, not {min_rate!r}.")
        if strategy == "max_tpr":
            return self.set_threshold(points.thresholds[points.loosest_within(1 - min_rate)])
        return self.set_threshold(points.thresholds[points.strictest_reaching(min_rate)])


class _OnLabels(Transformer):
    _native: Any
    random_state: Any

    @fitting
    def _learn(self, X: Any, y: Any, *options: Any) -> LinearLearner:
        points, count = self._points(X), self._renamed("num_constraints", "n_constraints")
        constraints, count = default_constraints(y, len(points), count)
        sides = constraints.positive_negative_pairs(count, random_state=self.random_state)
        pairs, labels = wrap_pairs(np.arange(len(points)), sides)
        learner = self._native(points[np.unique(pairs)], *options)
        return learner.fit_pairs(points, pairs, labels)

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the metric from random pairs of the labelled points.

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
        return self._learn(X, y)


@estimator_parameters
class ITML(_OnPairs):
    """This learner runs information-theoretic metric learning on pairs, as metric-learn's does.

    Parameters
    ----------
    gamma : float, default=1.0
        The weight of the constraints against the prior. Infinity stands for 10,000.
    max_iter : int, default=1000
        The largest number of iterations.
    tol : float, default=0.001
        The relative duality gap at which the solver stops.
    prior : str or ndarray of shape (n_features, n_features), default="identity"
        The matrix to stay near: "identity", "covariance" (the inverse covariance of the points),
        "random", or a positive definite array.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        The seed of the random draws.
    convergence_threshold : float, default="deprecated"
        The former name of ``tol``.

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
    bounds_ : ndarray of shape (2,)
        The bounds on the squared distances that were used.
    threshold_ : float
        The largest distance at which a pair is predicted to be similar.

    References
    ----------
    Davis, Kulis, Jain, Sra and Dhillon (2007). Information-Theoretic Metric Learning. ICML.

    Examples
    --------
    >>> from metriclearn.compat import ITML
    >>> points = [[0, 0], [0, 1], [2, 0], [2, 1]]
    >>> model = ITML(preprocessor=points).fit([[0, 1], [0, 2]], [1, -1])
    >>> print(model.score([[0, 1], [0, 2]], [1, -1]))
    1.0
    """

    gamma: float = 1.0
    max_iter: int = 1000
    tol: float = 0.001
    prior: Any = "identity"
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None
    convergence_threshold: Any = DEPRECATED

    _native = _itml

    def fit(  # type: ignore[override]
        self, pairs: Any, y: Any, bounds: Any = None, calibration_params: dict | None = None
    ) -> Self:
        """Learn the metric from labelled pairs, and calibrate the threshold on them.

        Parameters
        ----------
        pairs : array-like of shape (n_pairs, 2, n_features) or (n_pairs, 2)
            The pairs of points, or of indices if there is a preprocessor.
        y : array-like of shape (n_pairs,)
            The label of each pair: +1 if it is similar and -1 if not.
        bounds : array-like of shape (2,), optional
            The squared distances that similar pairs should stay below and dissimilar pairs above.
            They default to percentiles of the pairs' squared distances.
        calibration_params : dict, optional
            Arguments for ``calibrate_threshold``.

        Returns
        -------
        self
            The fitted estimator.
        """
        with unchanged_on_error(self):
            self._learn(pairs, y, bounds)
            return self.calibrate_threshold(pairs, y, **calibration_params or {})


@estimator_parameters
class ITML_Supervised(_OnLabels):
    """This learner runs ITML on pairs that it draws from labels, as metric-learn's does.

    Parameters
    ----------
    gamma : float, default=1.0
        The weight of the constraints against the prior. Infinity stands for 10,000.
    max_iter : int, default=1000
        The largest number of iterations.
    tol : float, default=0.001
        The relative duality gap at which the solver stops.
    n_constraints : int, optional
        The number of similar pairs, and of dissimilar pairs, to draw. It defaults to 20 times the
        squared number of classes.
    prior : str or ndarray of shape (n_features, n_features), default="identity"
        The matrix to stay near: "identity", "covariance" (the inverse covariance of the points),
        "random", or a positive definite array.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        The seed of the random draws.
    num_constraints : int, default="deprecated"
        The former name of ``n_constraints``.
    convergence_threshold : float, default="deprecated"
        The former name of ``tol``.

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
    bounds_ : ndarray of shape (2,)
        The bounds on the squared distances that were used.

    References
    ----------
    Davis, Kulis, Jain, Sra and Dhillon (2007). Information-Theoretic Metric Learning. ICML.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import ITML_Supervised
    >>> X, y = load_iris(return_X_y=True)
    >>> ITML_Supervised(random_state=0).fit_transform(X, y).shape
    (150, 4)
    """

    gamma: float = 1.0
    max_iter: int = 1000
    tol: float = 0.001
    n_constraints: int | None = None
    prior: Any = "identity"
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None
    num_constraints: Any = DEPRECATED
    convergence_threshold: Any = DEPRECATED

    _native = _itml

    def fit(self, X: Any, y: Any, bounds: Any = None) -> Self:
        """Learn the metric from random pairs of the labelled points.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples,)
            The points, or their indices if there is a preprocessor.
        y : array-like of shape (n_samples,)
            The class of each point. A negative label means that it is unknown.
        bounds : array-like of shape (2,), optional
            The squared distances that similar pairs should stay below and dissimilar pairs above.
            They default to percentiles of the pairs' squared distances.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._learn(X, y, bounds)


@estimator_parameters
class MMC(_OnPairs):
    """This learner solves the published MMC problem on pairs, as metric-learn's does.

    Parameters
    ----------
    max_iter : int, default=100
        Accepted for compatibility and not used.
    max_proj : int, default=10000
        Accepted for compatibility and not used.
    tol : float, default=0.001
        Accepted for compatibility and not used.
    init : str or ndarray, default="identity"
        Accepted for compatibility and not used.
    diagonal : bool, default=False
        Whether to learn a diagonal matrix, which weights the features.
    diagonal_c : float, default=1.0
        Accepted for compatibility and not used.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        Accepted for compatibility and not used.
    convergence_threshold : float, default="deprecated"
        Accepted for compatibility and not used.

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
    threshold_ : float
        The largest distance at which a pair is predicted to be similar.

    References
    ----------
    Xing, Ng, Jordan and Russell (2002). Distance Metric Learning, with Application to Clustering
    with Side-Information. NIPS.

    Examples
    --------
    >>> from metriclearn.compat import MMC
    >>> points = [[0, 0], [0, 1], [2, 0], [2, 1]]
    >>> model = MMC(preprocessor=points).fit([[0, 1], [0, 2]], [1, -1])
    >>> print(model.score([[0, 1], [0, 2]], [1, -1]))
    1.0
    """

    max_iter: int = 100
    max_proj: int = 10000
    tol: float = 0.001
    init: Any = "identity"
    diagonal: bool = False
    diagonal_c: float = 1.0
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None
    convergence_threshold: Any = DEPRECATED

    _native = _mmc


@estimator_parameters
class MMC_Supervised(_OnLabels):
    """This learner runs MMC on pairs that it draws from labels, as metric-learn's does.

    Parameters
    ----------
    max_iter : int, default=100
        Accepted for compatibility and not used.
    max_proj : int, default=10000
        Accepted for compatibility and not used.
    tol : float, default=1e-06
        Accepted for compatibility and not used.
    n_constraints : int, optional
        The number of similar pairs, and of dissimilar pairs, to draw. It defaults to 20 times the
        squared number of classes.
    init : str or ndarray, default="identity"
        Accepted for compatibility and not used.
    diagonal : bool, default=False
        Whether to learn a diagonal matrix, which weights the features.
    diagonal_c : float, default=1.0
        Accepted for compatibility and not used.
    verbose : bool, default=False
        Whether to show a progress bar.
    preprocessor : array-like or callable, optional
        The points, or a function from indices to points, so that methods can take indices.
    random_state : int or RandomState, optional
        The seed of the random draws.
    num_constraints : int, default="deprecated"
        The former name of ``n_constraints``.
    convergence_threshold : float, default="deprecated"
        Accepted for compatibility and not used.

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
    Xing, Ng, Jordan and Russell (2002). Distance Metric Learning, with Application to Clustering
    with Side-Information. NIPS.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import MMC_Supervised
    >>> X, y = load_iris(return_X_y=True)
    >>> MMC_Supervised(random_state=0).fit_transform(X, y).shape
    (150, 4)
    """

    max_iter: int = 100
    max_proj: int = 10000
    tol: float = 1e-6
    n_constraints: int | None = None
    init: Any = "identity"
    diagonal: bool = False
    diagonal_c: float = 1.0
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None
    num_constraints: Any = DEPRECATED
    convergence_threshold: Any = DEPRECATED

    _native = _mmc


@estimator_parameters
class SDML(_OnPairs):
    """This learner runs sparse high-dimensional metric learning on pairs, as metric-learn's does.

    Parameters
    ----------
    balance_param : float, default=0.5
        The weight of the pairs against the prior.
    sparsity_param : float, default=0.01
        The weight of the L1 penalty on the entries off the diagonal.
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
    threshold_ : float
        The largest distance at which a pair is predicted to be similar.

    References
    ----------
    Qi, Tang, Zha, Chua and Zhang (2009). An Efficient Sparse Metric Learning in High-Dimensional
    Space via L1-Penalized Log-Determinant Regularization. ICML.

    Examples
    --------
    >>> from metriclearn.compat import SDML
    >>> points = [[0, 0], [0, 1], [2, 0], [2, 1]]
    >>> model = SDML(0.1, preprocessor=points).fit([[0, 1], [0, 2]], [1, -1])
    >>> print(model.score([[0, 1], [0, 2]], [1, -1]))
    1.0
    """

    balance_param: float = 0.5
    sparsity_param: float = 0.01
    prior: Any = "identity"
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None

    _native = _sdml


@estimator_parameters
class SDML_Supervised(_OnLabels):
    """This learner runs SDML on pairs that it draws from labels, as metric-learn's does.

    Parameters
    ----------
    balance_param : float, default=0.5
        The weight of the pairs against the prior.
    sparsity_param : float, default=0.01
        The weight of the L1 penalty on the entries off the diagonal.
    prior : str or ndarray of shape (n_features, n_features), default="identity"
        The matrix to stay near: "identity", "covariance" (the inverse covariance of the points),
        "random", or a positive definite array.
    n_constraints : int, optional
        The number of similar pairs, and of dissimilar pairs, to draw. It defaults to 20 times the
        squared number of classes.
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
    Qi, Tang, Zha, Chua and Zhang (2009). An Efficient Sparse Metric Learning in High-Dimensional
    Space via L1-Penalized Log-Determinant Regularization. ICML.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn.compat import SDML_Supervised
    >>> X, y = load_iris(return_X_y=True)
    >>> SDML_Supervised(balance_param=1e-5, random_state=0).fit_transform(X, y).shape
    (150, 4)
    """

    balance_param: float = 0.5
    sparsity_param: float = 0.01
    prior: Any = "identity"
    n_constraints: int | None = None
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None
    num_constraints: Any = DEPRECATED

    _native = _sdml
