"""Predictions of later training rows from earlier ones, and the trend in their errors."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtr

from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.kernel_machine import Targets, fit_exactly
from metriclearn.tables._neighbor_vote import N_ERROR_NEIGHBORS, NeighborVote, nearest_rows
from metriclearn.tables._selection import Fold, Selection
from metriclearn.tables._time import LEAST_TIMES, Timeline
from metriclearn.validation import clearly_best, time_folds

# Time is cut into eight stretches. All cuts test for a trend, and those from the middle on, whose
# past is most like the whole table, measure the errors.
N_CUTS, N_LATE_CUTS = 7, 4
# Up to this many rows, every fold is tried at every cut. More rows need only one fold a cut.
FEW_ROWS = 1000
# A trend is carried forward in full below the first p-value, and not at all above the second.
SURE, UNSURE = 0.03, 0.08


class Forecasts(NamedTuple):
    """Predictions for some ``rows``, each from the rows before one of the ``cuts``.

    ``stretches`` says between which cuts a row lies. ``distances`` are to the nearest row before
    the cut, and ``nearest`` has the places of the nearest such rows among the held-out ones. Errors
    times ``handicaps`` are those to expect where the whole past is used, and not a sample of it.
    """

    rows: Array
    scores: Array
    horizons: Array
    cuts: Array
    stretches: Array
    distances: Array
    nearest: Array
    handicaps: Array

    def late(self) -> Self:
        is_late = self.cuts > self.cuts.max() - N_LATE_CUTS
        return type(self)(*(each[is_late] for each in self))


def forecast(
    timeline: Timeline,
    times: Array,
    rows: Array,
    targets: Targets,
    selection: Selection,
    most_rows: int,
    generator: np.random.Generator,
    workers: Workers,
) -> Forecasts | None:
    """Predict later rows from earlier ones of other units, under a metric new to them."""
    dated, units = np.flatnonzero(~np.isnan(times)), targets.units()
    if len(np.unique(times[dated])) < LEAST_TIMES:  # after copies and wild rows were taken out
        return None
    folds, held = selection.folds, selection.held
    ends = np.array(
        [times[dated[split.training]].max() for split in time_folds(times[dated], N_CUTS)]
    )
    usual = np.mean((targets.values[held] - selection.scores) ** 2)
    tasks = []
    for cut, end in enumerate(ends):
        for fold in folds if len(rows) <= FEW_ROWS else [folds[cut % len(folds)]]:
            later = fold.held[times[fold.held] > end]
            past = np.flatnonzero((times <= end) & ~np.isin(units, units[later]))
            if len(later) and len(past) > 1:
                tasks.append((cut, fold, generator.permutation(past)[:most_rows], later))

    def predict(task: tuple[int, Fold, Array, Array]) -> Forecasts:
        cut, fold, past, later = task
        points, known, handicap = fold.embed(rows[past]), targets.take(past), 1.0
        queries = fold.embed(timeline.stop(rows[later], rows[past]))
        if isinstance(vote := selection.predictor, NeighborVote):
            vote = NeighborVote(min(vote.n_neighbors, len(past)), known.values, known.weights)
            scores = vote.predict(points, queries, Workers())
        else:
            # A sample of the past predicts even its own rows worse than the whole table does.
            checked = np.flatnonzero(np.isin(units[past], units[past[:300]]))
            checked = checked[: len(checked) * (len(past) == most_rows)]
            machine, left_out = fit_exactly(points, known, fold.kernel, checked)
            scores = machine.predict(points, queries, Workers())
            if len(checked):
                handicap = min(
                    1, usual / (np.mean((known.values[checked] - left_out) ** 2) + 1e-12)
                )
        earlier = np.flatnonzero((times[held] <= ends[cut]) & ~np.isin(units[held], units[later]))
        earlier = earlier if len(earlier) else np.arange(len(held))
        k = min(N_ERROR_NEIGHBORS, len(earlier))
        nearest = nearest_rows(fold.embed(rows[held[earlier]]), queries, k, Workers())[1]
        return Forecasts(
            later,
            scores,
            (times[later] - ends[cut]).astype(np.float64),
            np.full(len(later), cut),
            np.searchsorted(ends, times[later]) - 1,
            np.sqrt(nearest_rows(points, queries, 1, Workers())[0][:, 0]),
            earlier[nearest[:, np.arange(N_ERROR_NEIGHBORS) % k]],
            np.full(len(later), np.sqrt(handicap)),
        )

    parts = workers.map(predict, tasks)
    return Forecasts(*map(np.concatenate, zip(*parts, strict=True))) if parts else None


@dataclass(frozen=True)
class Trend:
    """The ``slope`` at which each output goes on over the horizon, and its standard error.

    A row's slope is steeper by the share ``gain`` for each unit that its score lies above the mean.
    That is 0, unless all values change by the same percentage.
    """

    slope: Array
    error: Array
    gain: Array

    @classmethod
    def learn(cls, forecasts: Forecasts, targets: Targets, gain: Array) -> Self:
        """Fit the errors of the forecasts, with or without the ``gain`` of each output."""
        trust, late = _steadiness(forecasts, targets), forecasts.late()
        truth, candidates, losses = targets.take(late.rows), [], []
        errors = truth.values - late.scores
        for each in (np.zeros_like(gain), gain):
            steps = cls(np.ones_like(gain), gain, each)(late.scores, late.horizons)
            slope, error = _slope(steps, errors, truth.weights, late.cuts)
            candidates.append(np.array([trust * slope, error, each]))
            losses.append((errors - slope * steps) ** 2)
        best = [
            clearly_best(pair, units=late.cuts, weights=truth.weights)
            for pair in np.moveaxis(np.array(losses), 2, 0)
        ]
        return cls(*np.where(best, *candidates[::-1]))

    def __call__(self, scores: Array, horizons: Array) -> Array:
        """Return what the trend adds to the scores."""
        return horizons[:, None] * self.slope * np.maximum(1 + self.gain * scores, 0)


def _slope(x: Array, y: Array, weights: Array, cuts: Array) -> tuple[Array, Array]:
    """Return the slope through 0, and its standard error from the cuts' own slopes."""
    by_cut = (cuts == np.unique(cuts)[:, None]) * weights
    sizes = by_cut @ (x * x) + 1e-12
    slopes, shares = by_cut @ (x * y) / sizes, sizes / sizes.sum(axis=0)
    slope = (shares * slopes).sum(axis=0)
    variance, overlap = (shares * (slopes - slope) ** 2).sum(axis=0), (shares**2).sum(axis=0)
    return slope, np.sqrt(variance * overlap / np.maximum(1 - overlap, 0.1))


def _steadiness(forecasts: Forecasts, targets: Targets) -> Array:
    """Return 1 where the errors move one way from stretch to stretch, and 0 where that may be luck.

    So a single jump, or a random walk that happened to climb, is no trend.
    """
    truth, changes = targets.take(forecasts.rows), []
    errors = truth.values - forecasts.scores
    for stretch in range(1, N_CUTS):
        sides = forecasts.stretches == np.c_[[stretch - 1, stretch]]
        by_cut = [
            np.subtract(*(np.average(errors[cell], 0, truth.weights[cell]) for cell in cells))
            for cut in range(stretch)
            if (cells := sides & (forecasts.cuts == cut)).any(axis=1).all()
        ]
        changes += [np.mean(by_cut, axis=0)] if by_cut else []
    if len(changes) < 2:
        return np.zeros(errors.shape[1])
    error = np.std(changes, axis=0, ddof=1) / np.sqrt(len(changes)) + 1e-12
    p_value = 2 * stdtr(len(changes) - 1, -np.abs(np.mean(changes, axis=0)) / error)
    return np.clip((UNSURE - p_value) / (UNSURE - SURE), 0, 1)
