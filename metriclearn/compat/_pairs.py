"""The learners from pairs, and their twins that draw the pairs from labels."""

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
from metriclearn.compat._constraints import default_constraints
from metriclearn.metrics._verification import OperatingPoints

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
        """Learn from pairs labelled -1 or +1, and calibrate the threshold on them."""
        with unchanged_on_error(self):
            return self._learn(pairs, y).calibrate_threshold(pairs, y, **calibration_params or {})

    def decision_function(self, pairs: Any) -> Array:
        """Minus the distance."""
        return self.pair_score(pairs)

    def predict(self, pairs: Any) -> Array:
        """+1 up to the distance ``threshold_``, and -1 beyond."""
        return np.where(self.pair_distance(pairs) <= self.threshold_, 1, -1)

    def score(self, pairs: Any, y: Any) -> float:
        """The area under the ROC curve."""
        return float(roc_auc_score(y, self.decision_function(pairs)))

    def set_threshold(self, threshold: float) -> Self:
        """Set ``threshold_``."""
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
        """Maximise "accuracy" or "f_beta", or one rate while the other is at least ``min_rate``."""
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
        a, b, c, d = constraints.positive_negative_pairs(count, random_state=self.random_state)
        pairs = np.column_stack([np.r_[a, c], np.r_[b, d]])
        learner = self._native(points[np.unique(pairs)], *options)
        return learner.fit_pairs(points, pairs, np.arange(len(pairs)) < len(a))

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from random pairs of the rows whose label is not negative."""
        return self._learn(X, y)


@estimator_parameters
class ITML(_OnPairs):
    """metric-learn's ``ITML``."""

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
        """Learn from pairs labelled -1 or +1. ``bounds`` are squared distances."""
        with unchanged_on_error(self):
            self._learn(pairs, y, bounds)
            return self.calibrate_threshold(pairs, y, **calibration_params or {})


@estimator_parameters
class ITML_Supervised(_OnLabels):
    """metric-learn's ``ITML_Supervised``."""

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
        """Learn from random pairs of the labelled rows. ``bounds`` are squared distances."""
        return self._learn(X, y, bounds)


@estimator_parameters
class MMC(_OnPairs):
    """metric-learn's ``MMC``. Only ``diagonal``, ``verbose`` and ``preprocessor`` are used."""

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
    """metric-learn's ``MMC_Supervised``. Parameters are unused as for :class:`MMC`."""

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
    """metric-learn's ``SDML``."""

    balance_param: float = 0.5
    sparsity_param: float = 0.01
    prior: Any = "identity"
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None

    _native = _sdml


@estimator_parameters
class SDML_Supervised(_OnLabels):
    """metric-learn's ``SDML_Supervised``."""

    balance_param: float = 0.5
    sparsity_param: float = 0.01
    prior: Any = "identity"
    n_constraints: int | None = None
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None
    num_constraints: Any = DEPRECATED

    _native = _sdml
