"""Probabilities and intervals, from the predictions for rows that the metric has not seen."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.kernel_machine import Targets, log_softmax
from metriclearn.tables._neighbor_vote import nearest_other_rows, nearest_rows

# An interval's width follows the errors of this many rows nearby.
N_ERROR_NEIGHBORS = 30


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
    def learn(cls, scores: Array, targets: Targets) -> Self:
        """Maximise the likelihood, with weak priors that keep it finite where no row is wrong."""
        values, weights, n_classes, _ = targets
        assert n_classes is not None
        evidence, n_rows = _evidence(scores.astype(np.float64)), len(scores)
        shares = weights[:, None].astype(np.float64) / weights.sum()
        usual = np.r_[2, 0.5, np.zeros(values.shape[1])]
        precisions = np.r_[0.02, 0.1, np.ones(values.shape[1])] / n_rows

        def loss(parameters: Array) -> tuple[float, Array]:
            logs = log_softmax(evidence @ parameters[:2] + parameters[2:], n_classes)
            misses, change = shares * (np.exp(logs) - values), parameters - usual
            gradient = np.r_[np.tensordot(misses, evidence), misses.sum(axis=0)]
            value = precisions @ change**2 / 2 - (shares * values * logs).sum()
            return value, gradient + precisions * change

        bounds = [(0.01, None), (0, None), *[(None, None)] * values.shape[1]]
        best = minimize(loss, usual, jac=True, method="L-BFGS-B", bounds=bounds).x
        return cls(best[:2], best[2:], n_classes)

    def __call__(self, scores: Array) -> Array:
        logits = _evidence(scores.astype(np.float64)) @ self.slopes + self.intercepts
        return np.exp(log_softmax(logits, self.n_classes))


@dataclass(frozen=True)
class ConformalErrors:
    """The absolute errors of some training ``rows``, and each one's ratio to those around it."""

    rows: Array
    errors: Array
    ratios: Array
    weights: Array

    @classmethod
    def learn(
        cls, points: Array, rows: Array, errors: Array, truth: Targets, workers: Workers
    ) -> Self:
        every, weights = np.arange(len(rows)), truth.weights.astype(np.float64)
        found = nearest_other_rows(points[rows], truth.units(), every, N_ERROR_NEIGHBORS, workers)
        nearest = found[1]
        return cls(rows, errors, errors / _usual_errors(errors, nearest), weights / weights.mean())

    def half_widths(
        self, points: Array, queries: Array, coverage: float, workers: Workers
    ) -> Array:
        # The query counts as one more row, whose error may be the largest.
        n_rows = len(self.rows)
        needed = coverage * (n_rows + 1) * (1 - 1e-9)
        if needed > n_rows:
            raise ValueError(
                f"The errors of {n_rows:,} rows support a coverage of at most "
                f"{n_rows / (n_rows + 1):.4g}, not {coverage}. Ask for less, or fit more rows."
            )
        order = np.argsort(self.ratios, axis=0)
        ranks = np.minimum(
            (np.cumsum(self.weights[order], axis=0) < needed).sum(axis=0), n_rows - 1
        )
        bounds = np.take_along_axis(np.sort(self.ratios, axis=0), ranks[None], axis=0)
        k = min(N_ERROR_NEIGHBORS, n_rows - 1)
        nearest = nearest_rows(points[self.rows], queries, k, workers)[1]
        return bounds * _usual_errors(self.errors, nearest)


def _usual_errors(errors: Array, nearest: Array) -> Array:
    """Blend the mean error nearby with the overall mean, which steadies it."""
    return 0.75 * errors[nearest].mean(axis=1) + 0.25 * errors.mean(axis=0) + 1e-12
