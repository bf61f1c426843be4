"""Turning a rule's scores for the classes into probabilities."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

from metriclearn._typing import Array
from metriclearn.kernel_machine import Targets, log_softmax

# An earlier calibration is this many times as firm a prior as none.
PRIOR_STRENGTH = 10


def _evidence(scores: Array) -> Array:
    """Stack the scores, which suit clean classes, and their logarithms, which suit noisy ones."""
    return np.stack([scores, np.log(np.logaddexp(0, 20 * scores) + 1e-9)], axis=-1)


@dataclass(frozen=True)
class SoftmaxCalibration:
    """A softmax of increasing functions of the scores, with an intercept for each class."""

    slopes: Array
    intercepts: Array
    n_classes: Array

    @classmethod
    def learn(cls, scores: Array, targets: Targets, prior: Self | None = None) -> Self:
        """Maximise the likelihood, with weak priors that keep it finite where no row is wrong."""
        values, weights, n_classes, _ = targets
        assert n_classes is not None
        evidence, n_rows = _evidence(scores.astype(np.float64)), len(scores)
        shares = weights[:, None].astype(np.float64) / weights.sum()
        usual = np.r_[2, 0.5, np.zeros(values.shape[1])]
        precisions = np.r_[0.02, 0.1, np.ones(values.shape[1])] / n_rows
        if prior:
            usual, precisions = np.r_[prior.slopes, prior.intercepts], PRIOR_STRENGTH * precisions

        def loss(parameters: Array) -> tuple[float, Array]:
            logs = log_softmax(evidence @ parameters[:2] + parameters[2:], n_classes)
            misses, change = shares * (np.exp(logs) - values), parameters - usual
            gradient = np.r_[np.tensordot(misses, evidence), misses.sum(axis=0)]
            value = precisions @ change**2 / 2 - (shares * values * logs).sum()
            return value, gradient + precisions * change

        bounds = [(0.01, None), (0, None), *[(None, None)] * values.shape[1]]
        best = minimize(loss, usual, jac=True, method="L-BFGS-B", bounds=bounds).x
        return cls(best[:2], best[2:], n_classes)

    def logits(self, scores: Array) -> Array:
        return _evidence(scores.astype(np.float64)) @ self.slopes + self.intercepts

    def __call__(self, scores: Array, bonus: Array | float = 0) -> Array:
        return np.exp(log_softmax(self.logits(scores) + bonus, self.n_classes))
