"""Intervals, from the errors of rows that the metric has not seen."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtri

from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array
from metriclearn.kernel_machine import Targets
from metriclearn.tables._evidence import Evidence, Queries
from metriclearn.tables._forecasts import Forecasts, Trend
from metriclearn.tables._neighbor_vote import N_ERROR_NEIGHBORS, nearest_other_rows, nearest_rows
from metriclearn.tables._novelty import Strangers, share_between, skill_lost

# Allowing for strangers may widen the mean 90% interval of usual rows by the first share, and by up
# to the second more where a stranger cannot be predicted at all.
USUAL_WIDENING, MOST_WIDENING = 0.03, 0.5
N_TARGET_QUANTILES = 200
GROWTHS = np.r_[0, np.geomspace(0.1, 1e4, 40)]


@dataclass(frozen=True)
class ConformalRatios:
    """Absolute errors over their expected sizes, a column for each output."""

    ratios: Array
    weights: Array
    n_units: int

    @classmethod
    def of(cls, ratios: Array, truth: Targets) -> Self:
        weights = truth.weights.astype(np.float64)
        return cls(ratios, weights / weights.mean(), int(truth.units().max()) + 1)

    def bound(self, coverage: float) -> Array:
        # The query counts as one more row, whose error may be the largest. A new group counts as
        # half a group more, since its rows share only a part of their error.
        n_rows = len(self.ratios)
        needed = coverage * (n_rows + (1 + n_rows / self.n_units) / 2) * (1 - 1e-9)
        order = np.argsort(self.ratios, axis=0)
        ranks = (np.cumsum(self.weights[order], axis=0) < needed).sum(axis=0)
        return np.take_along_axis(np.sort(self.ratios, 0), np.minimum(ranks, n_rows - 1)[None], 0)


@dataclass(frozen=True)
class ErrorSizes:
    """The expected size of an error, from the ``errors`` of the nearest of some training ``rows``.

    Its logarithm is linear in that of their mean, a parabola in the prediction, and the remoteness.
    """

    rows: Array
    errors: Array
    score_range: Array
    coefficients: Array

    @classmethod
    def learn(cls, evidence: Evidence, errors: Array, nearest: Array) -> Self:
        """Fit exponentially distributed errors, with a prior that the nearby errors say it all."""
        scores, truth = evidence.queries.scores, evidence.targets.take(evidence.held)
        score_range = np.quantile(scores, [0.002, 0.998], axis=0)
        sizes = cls(evidence.held, errors, score_range, np.empty(0))
        terms = sizes._terms(nearest, scores, evidence.queries.novelty)
        shares, precision = truth.weights / truth.weights.sum(), 8 / (truth.units().max() + 1)
        usual = np.array([0.5, 0, 0, 0, 0])

        def loss(coefficients: Array, terms: Array, errors: Array) -> tuple[float, Array]:
            logs, change = terms @ coefficients, coefficients - usual
            ratios = errors * np.exp(-np.maximum(logs, -30))
            gradient = (shares * (1 - ratios)) @ terms + precision * change
            return shares @ (logs + ratios) + precision * change @ change / 2, gradient

        relative = (errors + 1e-12) / (errors.mean(axis=0) + 1e-12)
        fits = [
            minimize(loss, usual, (terms[:, output], each), jac=True, method="L-BFGS-B").x
            for output, each in enumerate(relative.T)
        ]
        return cls(evidence.held, errors, score_range, np.array(fits))

    def _terms(self, nearest: Array, scores: Array, novelty: Array) -> Array:
        overall = self.errors.mean(axis=0) + 1e-12
        # The overall mean steadies the mean nearby.
        nearby = np.log(0.75 * self.errors[nearest].mean(axis=1) / overall + 0.25)
        level = np.arcsinh(2 * np.clip(scores, *self.score_range))
        remote = 3 * novelty[:, None] ** 2 - 1
        return np.stack(np.broadcast_arrays(nearby, level, level**2 / 2, remote, 1), axis=-1)

    def __call__(self, nearest: Array, scores: Array, novelty: Array | None = None) -> Array:
        """Without ``novelty``, the rows count as ones of middling remoteness."""
        novelty = np.full(len(scores), 0.5) if novelty is None else novelty
        logs = (self._terms(nearest, scores, novelty) * self.coefficients).sum(axis=-1)
        return (self.errors.mean(axis=0) + 1e-12) * np.exp(logs)

    def nearest(self, points: Array, queries: Array, workers: Workers) -> Array:
        k = min(N_ERROR_NEIGHBORS, len(self.rows) - 1)
        return nearest_rows(points[self.rows], queries, max(k, 1), workers)[1]


@dataclass(frozen=True)
class LaterErrors:
    """The errors of later rows: noise like ``ratios``, and the drift of an uncertain slope.

    As in a random walk, the variance rises by the share ``growth`` for each unit of horizon.
    """

    ratios: ConformalRatios
    growth: Array
    slope_error: Array

    @classmethod
    def learn(cls, forecasts: Forecasts, errors: Array, truth: Targets, slope_error: Array) -> Self:
        """``errors`` are in units of their expected sizes. The fit is that of a Laplace scale."""
        horizons, ratios = (
            forecasts.horizons[:, None],
            forecasts.handicaps[:, None] * np.abs(errors),
        )
        factors = np.sqrt(1 + GROWTHS[:, None, None] * horizons)
        starts = np.maximum((ratios / factors).mean(axis=1, keepdims=True), 1)
        losses = (np.log(starts * factors) + ratios / (starts * factors)).sum(axis=1)
        growth = GROWTHS[losses.argmin(axis=0)]
        return cls(
            ConformalRatios.of(ratios / np.sqrt(1 + growth * horizons), truth), growth, slope_error
        )

    def half_widths(self, sizes: Array, horizons: Array, coverage: float) -> Array:
        noise = self.ratios.bound(coverage) * sizes * np.sqrt(1 + self.growth * horizons[:, None])
        drift = ndtri((1 + coverage) / 2) * self.slope_error * horizons[:, None]
        return np.hypot(noise, drift) * (horizons[:, None] > 0)


@dataclass(frozen=True)
class StrangerErrors:
    """The errors of strangers, and the target's own ``quantiles``.

    The metric has seen the strangers' groups. So the more of its skill is ``lost`` on them, the
    less their errors are trusted, and the nearer a width comes to the target's own spread.
    """

    ratios: ConformalRatios
    lost: Array
    quantiles: Array

    @classmethod
    def learn(cls, strangers: Strangers, targets: Targets, sizes: Array, usual: Array) -> Self:
        """``usual`` is the mean squared error of usual rows."""
        truth = targets.take(strangers.rows)
        errors = np.abs(truth.values - strangers.scores)
        squares = (np.average(each**2, 0, truth.weights) for each in (errors, truth.values))
        shares = (np.arange(N_TARGET_QUANTILES) + 0.5) / N_TARGET_QUANTILES
        quantiles = np.quantile(
            targets.values, shares, axis=0, weights=targets.weights, method="inverted_cdf"
        )
        return cls(
            ConformalRatios.of(errors / sizes, truth), skill_lost(usual, *squares), quantiles
        )

    def half_widths(self, scores: Array, sizes: Array, coverage: float) -> tuple[Array, Array]:
        """Return the half widths for strangers, and those that cover the target's distribution."""
        spread = np.empty(scores.shape)
        for rows in row_blocks(len(scores), 1024):
            spread[rows] = np.quantile(
                np.abs(self.quantiles - scores[rows, None]), coverage, axis=1
            )
        tested = np.minimum(self.ratios.bound(coverage) * sizes, spread)
        return tested + self.lost * (spread - tested), spread


@dataclass(frozen=True)
class ConformalErrors:
    """Conformal intervals for usual rows, which widen for strangers, unknown and later rows."""

    sizes: ErrorSizes
    usual: ConformalRatios
    strangers: StrangerErrors
    transition: tuple[float, float]
    later: LaterErrors | None

    @classmethod
    def learn(cls, evidence: Evidence, trend: Trend | None, workers: Workers) -> Self:
        points, targets, held, queries, reach, strangers, forecasts = evidence
        truth, every = targets.take(held), np.arange(len(held))
        errors = np.abs(queries.scores - truth.values).astype(np.float64)
        found = nearest_other_rows(points[held], truth.units(), every, N_ERROR_NEIGHBORS, workers)
        sizes = ErrorSizes.learn(evidence, errors, nearest := found[1])
        own = sizes(nearest, queries.scores, queries.novelty)
        usual = ConformalRatios.of(errors / own, truth)
        around = sizes.nearest(points, points[strangers.rows], workers)
        expected = sizes(around, strangers.scores)
        squares = np.average(errors**2, 0, truth.weights)
        for_strangers = StrangerErrors.learn(strangers, targets, expected, squares)
        widths, plain = usual.bound(0.9) * own, sizes(nearest, queries.scores)
        excess = np.maximum(for_strangers.half_widths(queries.scores, plain, 0.9)[0] - widths, 0)

        def is_affordable(start: float, end: float) -> bool:
            added = share_between(queries.remoteness, start, end) * excess
            allowed = USUAL_WIDENING + MOST_WIDENING * for_strangers.lost
            return bool((added.sum(axis=0) <= allowed * widths.sum(axis=0)).all())

        later = None
        if forecasts and trend:
            forecasts = forecasts.late()
            known = targets.take(forecasts.rows)
            predicted = forecasts.scores + trend(forecasts.scores, forecasts.horizons)
            ratios = (known.values - predicted) / sizes(forecasts.nearest, predicted)
            later = LaterErrors.learn(forecasts, ratios, known, trend.error)
        return cls(sizes, usual, for_strangers, reach.transition(is_affordable), later)

    def half_widths(
        self, points: Array, queries: Queries, coverage: float, workers: Workers
    ) -> Array:
        n_rows = len(self.usual.ratios)
        if coverage * (n_rows + 1) * (1 - 1e-9) > n_rows:
            raise ValueError(
                f"The errors of {n_rows:,} rows support a coverage of at most "
                f"{n_rows / (n_rows + 1):.4g}, not {coverage}. Ask for less, or fit more rows."
            )
        scores, nearest = queries.scores, self.sizes.nearest(points, queries.points, workers)
        widths = self.usual.bound(coverage) * self.sizes(nearest, scores, queries.novelty)
        plain = self.sizes(nearest, scores)
        unknown = np.maximum(queries.unknown, np.sqrt(queries.blank))
        shares = share_between(queries.remoteness, *self.transition), unknown
        wider = self.strangers.half_widths(scores, plain, coverage)
        widths += queries.overshoot[:, None] * np.ptp(self.strangers.quantiles, axis=0)
        for share, goal in zip(shares, wider, strict=True):
            widths += share * np.maximum(goal - widths, 0)
        if self.later:
            widths = np.maximum(widths, self.later.half_widths(plain, queries.horizons, coverage))
        return widths
