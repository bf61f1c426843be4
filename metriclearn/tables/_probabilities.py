"""Probabilities, from the scores of rows that the metric has not seen."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

from metriclearn._typing import Array
from metriclearn.kernel_machine import Targets, log_softmax
from metriclearn.tables._evidence import Evidence, Queries
from metriclearn.tables._novelty import share_between, skill_lost
from metriclearn.tables._softmax import SoftmaxCalibration
from metriclearn.validation import assured_gain

# A class is rare below this share of the rows, or of an even split among the classes.
RARE_SHARE, RARE_SHARE_OF_EVEN = 0.03, 0.5
# Strangers that lose less of the skill than this show no hidden groups, and need no allowance.
LEAST_LOST = 0.6
# If they lose all, allowing for them may cost usual rows these shares of their own Brier score and
# of the base rates'.
MOST_HARM, MOST_SKILL = 0.1, 0.03


def _squared_errors(probabilities: Array, truth: Targets) -> Array:
    return ((probabilities - truth.values) ** 2).sum(axis=1)


def _brier_score(probabilities: Array, truth: Targets) -> float:
    return float(np.average(_squared_errors(probabilities, truth), weights=truth.weights))


@dataclass(frozen=True)
class RareVotes:
    """A bonus on the logit of a rare class, where several of the nearest rows belong to it.

    A kernel that suits large, noisy classes smooths a small one away. ``members`` marks the
    training rows of each of the ``classes``.
    """

    classes: Array
    members: Array
    slopes: Array

    @classmethod
    def learn(cls, evidence: Evidence, calibration: SoftmaxCalibration, rates: Array) -> Self:
        """Start from a unanimous vote being no accident, and let held-out rows correct that."""
        n_classes, queries = calibration.n_classes, evidence.queries
        limits = np.minimum(RARE_SHARE, RARE_SHARE_OF_EVEN / n_classes.repeat(n_classes))
        classes = np.flatnonzero((rates > 0) & (rates < limits))
        usual = -1.5 * np.log(rates[classes])
        first = cls(classes, evidence.targets.values[:, classes] > 0, usual)
        votes = first._votes(queries.nearest)
        if not len(rows := np.flatnonzero(votes.any(axis=1))):
            return first
        truth, logits = (
            evidence.targets.take(evidence.held[rows]),
            calibration.logits(queries.scores[rows]),
        )
        weights, votes = truth.weights[:, None], votes[rows]

        def loss(slopes: Array) -> tuple[float, Array]:
            raised = logits.copy()
            raised[:, classes] += slopes * votes
            logs, change = log_softmax(raised, n_classes), slopes - usual
            misses = (weights * (np.exp(logs) - truth.values))[:, classes]
            value = 0.01 * change @ change - (weights * truth.values * logs).sum()
            return value, (misses * votes).sum(axis=0) + 0.02 * change

        best = minimize(loss, usual, jac=True, method="L-BFGS-B", bounds=[(0, None)] * len(usual))
        return cls(classes, first.members, best.x)

    def _votes(self, nearest: Array) -> Array:
        """Return 0 for a class that one of the nearest rows has, and 1 if all have it."""
        return np.maximum(self.members[nearest].sum(axis=1) - 1, 0) / max(nearest.shape[1] - 1, 1)

    def __call__(self, queries: Queries) -> Array:
        bonus = np.zeros(queries.scores.shape)
        bonus[:, self.classes] = self.slopes * self._votes(queries.nearest)
        return bonus


@dataclass(frozen=True)
class Probabilities:
    """Calibrations for usual rows, strangers and later rows, and base rates for unknown ones."""

    usual: SoftmaxCalibration
    votes: RareVotes
    strangers: SoftmaxCalibration
    transition: tuple[float, float]
    later: SoftmaxCalibration | None
    base_rates: Array

    @classmethod
    def learn(cls, evidence: Evidence) -> Self:
        _, targets, held, queries, reach, strangers, forecasts = evidence
        truth, known = targets.take(held), targets.take(strangers.rows)
        rates = np.average(targets.values, axis=0, weights=targets.weights.astype(np.float64))
        usual = SoftmaxCalibration.learn(queries.scores, truth)
        votes = RareVotes.learn(evidence, usual, rates)
        for_strangers = SoftmaxCalibration.learn(strangers.scores, known)
        own, other = (each(queries.scores, votes(queries)) for each in (usual, for_strangers))

        brier = _brier_score(own, truth)
        constant = _brier_score(rates, known)
        lost = skill_lost(brier, _brier_score(for_strangers(strangers.scores), known), constant)
        harm = lost**4 * (MOST_HARM * brier + MOST_SKILL * constant)

        def is_affordable(start: float, end: float) -> bool:
            mixed = own + share_between(queries.remoteness, start, end) * (other - own)
            gains = _squared_errors(own, truth) - _squared_errors(mixed, truth)
            gain = assured_gain(gains, units=truth.units(), weights=truth.weights)
            return bool(lost > LEAST_LOST and gain >= -harm)

        later = None
        if forecasts:
            late = forecasts.late()
            later = SoftmaxCalibration.learn(late.scores, targets.take(late.rows), usual)
        return cls(usual, votes, for_strangers, reach.transition(is_affordable), later, rates)

    def __call__(self, queries: Queries) -> Array:
        scores, bonus, remoteness = queries.scores, self.votes(queries), queries.remoteness
        found = self.usual(scores, bonus)
        if self.later:
            found = np.where(queries.horizons[:, None] > 0, self.later(scores, bonus), found)
        found += share_between(remoteness, *self.transition) * (
            self.strangers(scores, bonus) - found
        )
        return found + np.maximum(queries.unknown, queries.blank) * (self.base_rates - found)
