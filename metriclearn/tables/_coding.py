"""The numeric features of one column. What is fitted here is plain arrays and strings."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from metriclearn._typing import Array
from metriclearn.tables._strays import time_span

N_INTERVALS = 10
# A column that is nearly constant is not magnified as far as to a variance of 1.
LEAST_DEVIATION = 0.25
# How far the knots' ranks move from even spacing toward Chebyshev's, which is denser at the ends.
TAIL_EMPHASIS = 0.7
DAY = 86_400
# The period in seconds, and the number of harmonics.
CYCLES = {"time of year": (365.2425 * DAY, 2), "weekday": (7 * DAY, 3), "time of day": (DAY, 2)}


def _knots(distinct: Array, weights: Array, n_intervals: int) -> Array:
    """Choose quantiles that lie closer together in the tails, where values spread most."""
    even = np.linspace(0, 1, n_intervals + 1)
    shares = (1 - TAIL_EMPHASIS) * even + TAIL_EMPHASIS * (1 - np.cos(np.pi * even)) / 2
    # A very common value, such as 0, must not use up the knots.
    totals = np.cumsum(np.minimum(weights, weights.sum() / n_intervals))
    inner = distinct[np.searchsorted(totals, shares[1:-1] * totals[-1])]
    return np.unique(np.r_[distinct[0], inner, distinct[-1]])


def _ramps(values: Array, knots: Array, n_ramps: int) -> Array:
    """Return features that rise from 0 to 1 in turn, as a value passes the knots.

    Beyond the outer knots, the outer ramps go on by less than their own height.
    """
    ramps = np.interp(values, knots, np.linspace(0, n_ramps, len(knots)))[:, None]
    ramps = np.clip(ramps - np.arange(n_ramps), 0, 1)
    height = n_ramps / (len(knots) - 1)
    with np.errstate(over="ignore"):
        below = np.maximum(knots[0] - values, 0) / (knots[1] - knots[0])
        above = np.maximum(values - knots[-1], 0) / (knots[-1] - knots[-2])
    ramps[:, 0] -= height * (1 - 1 / (1 + below))
    ramps[:, -1] += height * (1 - 1 / (1 + above))
    return ramps


def _waves(seconds: Array, cycle: str) -> Array:
    period, n_harmonics = CYCLES[cycle]
    moments = seconds if cycle == "time of day" else seconds - seconds % DAY
    angles = np.outer(2 * np.pi * (moments % period) / period, np.arange(1, n_harmonics + 1))
    return np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)])) / np.sqrt(2 * n_harmonics)


@dataclass(frozen=True)
class NumberCode:
    """Ramps between quantiles, the cycles of a date, and a mark for a missing value."""

    knots: Array
    n_ramps: int
    scale: float
    median: float
    cycles: list[str]
    marks_gaps: bool

    @classmethod
    def learn(cls, values: Array, weights: Array, n_bins: int, is_date: bool) -> Self:
        is_finite, has_gaps = np.isfinite(values), np.isnan(values)
        marks_gaps = bool(has_gaps.any() and not has_gaps.all())
        distinct, places = np.unique(values[is_finite], return_inverse=True)
        if len(distinct) < 2:
            return cls(distinct, 0, 1.0, 0.0, [], marks_gaps)
        weights = np.bincount(places, weights[is_finite])
        knots = _knots(distinct, weights, max(n_bins, N_INTERVALS))
        n_ramps = min(n_bins, len(knots) - 1)
        ramps = _ramps(distinct, knots, n_ramps)
        squares = (ramps - np.average(ramps, axis=0, weights=weights)) ** 2
        deviation = np.sqrt(np.average(squares.sum(axis=1), weights=weights))
        median = distinct[np.searchsorted(np.cumsum(weights), weights.sum() / 2)]
        # A cycle adds nothing to the ramps until the dates have been round it.
        span = np.ptp(time_span(values)) if is_date else 0
        cycles = [
            cycle
            for cycle, (period, _) in CYCLES.items()
            if span > period and np.ptp(_waves(distinct, cycle), 0).any()
        ]
        scale = 1 / max(float(deviation), LEAST_DEVIATION)
        return cls(knots, n_ramps, scale, float(median), cycles, marks_gaps)

    def features(self, values: Array) -> Array:
        is_gap, parts = np.isnan(values), [np.empty((len(values), 0))]
        if self.n_ramps:
            filled = np.where(is_gap, self.median, values)
            parts.append(self.scale * _ramps(filled, self.knots, self.n_ramps))
        parts += [_waves(values, cycle) for cycle in self.cycles]
        return np.hstack([*parts, is_gap[:, None]] if self.marks_gaps else parts)

    def locate(self, values: Array) -> Array:
        """Map the training range onto 0 to 1. Unlike the ramps, this does not level off."""
        low, high = self.knots[[0, -1]] / 2
        with np.errstate(over="ignore"):
            return np.clip((values / 2 - low) / (high - low), -1e6, 1e6)

    def suffixes(self) -> list[str]:
        ramps = [f"ramp {number}" for number in range(1, self.n_ramps + 1)]
        waves = [
            f"{cycle} {wave} {harmonic}"
            for cycle in self.cycles
            for wave in ("sin", "cos")
            for harmonic in range(1, CYCLES[cycle][1] + 1)
        ]
        return ramps + waves + ["missing"] * self.marks_gaps


@dataclass(frozen=True)
class CategoryCode:
    """A 0/1 feature for each common level. The level "" stands for a missing value."""

    levels: Array

    @classmethod
    def learn(
        cls, values: Array, weights: Array, max_categories: int, groups: Array | None
    ) -> Self:
        places, levels = pd.factorize(values, sort=True)
        counts, totals = np.bincount(places), np.bincount(places, weights)
        # A level that occurs once makes no two training rows alike.
        is_useful = (counts > 1) & (len(levels) > 1)
        if len(levels) <= 10:
            is_useful |= len(levels) > 1 and counts.max() > 1
        if groups is not None:  # a group that is held out must look as a new one would
            is_useful &= pd.Series(groups).groupby(places).nunique().to_numpy() > 1
        commonest = np.argsort(-totals * is_useful, kind="stable")[:max_categories]
        return cls(np.array(levels[np.sort(commonest[is_useful[commonest]])], dtype=object))

    def features(self, values: Array) -> Array:
        places = pd.Index(self.levels, dtype=object).get_indexer(pd.Index(values, dtype=object))
        return places[:, None] == np.arange(len(self.levels))

    def suffixes(self) -> list[str]:
        return [f"= {level}" if level else "missing" for level in self.levels]
