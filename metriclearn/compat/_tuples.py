"""The learners from triplets and quadruplets, and their twins that draw those from labels."""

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
    return linear.LSML(alpha=1, prior=prior, **shared).fit_quadruplets(
        X, quadruplets, weights / weights.sum()
    )


def _fit_scml(adapter: Any, X: Array, triplets: Array) -> LinearLearner:
    if is_named := isinstance(adapter.basis, str):
        check_option("basis", adapter.basis, ("triplet_diffs", "lda"))
    names = ("beta", "n_basis", "max_iter", "verbose", "random_state")
    shared = {name: getattr(adapter, name) for name in names}
    return linear.SCML(basis=None if is_named else adapter.basis, **shared).fit_triplets(
        X, triplets
    )


class _OnComparisons(Adapter):
    classes_ = np.array([-1, 1])
    _size: int

    def _decide(self, tuples: Any) -> Array:
        near, far = self._lengths(tuples, self._size, (0, 1), (0, 2) if self._size == 3 else (2, 3))
        return far - near


@estimator_parameters
class LSML(_OnComparisons):
    """metric-learn's ``LSML``."""

    tol: float = 0.001
    max_iter: int = 1000
    prior: Any = "identity"
    verbose: bool = False
    preprocessor: Any = None
    random_state: Any = None
    _size = 4

    @fitting
    def fit(self, quadruplets: Any, weights: Any = None) -> LinearLearner:
        return _fit_lsml(self, *self._tuples(quadruplets, 4), weights)

    def decision_function(self, quadruplets: Any) -> Array:
        """The distance of the last two points, minus that of the first two."""
        return self._decide(quadruplets)

    def predict(self, quadruplets: Any) -> Array:
        """The sign of :meth:`decision_function`."""
        return np.sign(self._decide(quadruplets))

    def score(self, quadruplets: Any) -> float:
        """The share that are in the right order. A tie counts half."""
        return float(self.predict(quadruplets).mean() + 1) / 2


@estimator_parameters
class LSML_Supervised(Transformer):
    """metric-learn's ``LSML_Supervised``."""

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
        points, count = self._points(X), self._renamed("num_constraints", "n_constraints")
        constraints, count = default_constraints(y, len(points), count)
        columns = constraints.positive_negative_pairs(count, True, self.random_state)
        return _fit_lsml(self, points, np.column_stack(columns), self.weights)


@estimator_parameters
class SCML(_OnComparisons):
    """metric-learn's ``SCML``. ``gamma``, ``output_iter`` and ``batch_size`` are unused."""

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
    _size = 3

    @fitting
    def fit(self, triplets: Any) -> LinearLearner:
        return _fit_scml(self, *self._tuples(triplets, 3))

    def decision_function(self, triplets: Any) -> Array:
        """The first point's distance to the third, minus its distance to the second."""
        return self._decide(triplets)

    def predict(self, triplets: Any) -> Array:
        """+1 where the second point is strictly the nearer, and otherwise -1."""
        return np.where(self._decide(triplets) > 0, 1, -1)

    def score(self, triplets: Any) -> float:
        """The share that are in the right order."""
        return float(np.mean(self._decide(triplets) > 0))


@estimator_parameters
class SCML_Supervised(Transformer):
    """metric-learn's ``SCML_Supervised``. Parameters are unused as for :class:`SCML`."""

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
        points = self._points(X)
        constraints, _ = default_constraints(y, len(points), None)
        triplets = constraints.generate_knntriplets(points, self.k_genuine, self.k_impostor)
        return _fit_scml(self, points, triplets)
