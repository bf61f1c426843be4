"""How far a row lies from the training rows, and how well such rows can be predicted.

A row's *remoteness* is its distance to the nearest training row. The rows of a new patient are more
remote than a training row is from its own patient's other visits. So, whether or not the groups are
known, some training rows are made *strangers*: they are predicted without any of the rows nearby.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.kernel_machine import Kernel, Targets, predict_without, spread, squared_distances

# Strangers come from a sample of the rows, and each goes without this share of the sample.
SAMPLE_SIZE, N_STRANGERS, LEFT_OUT_SHARE = 1500, 300, 0.1
# The quantiles of remoteness between which a row may turn into a stranger, earliest first.
TRANSITIONS = [
    (0.4, 0.75),
    (0.5, 0.85),
    (0.65, 0.9),
    (0.8, 0.95),
    (0.9, 0.98),
    (0.95, 0.99),
    (0.98, 0.998),
]
# Distances below this share of the points' spread are rounding error.
RESOLUTION = 1e-5


class Strangers(NamedTuple):
    """Some ``rows``, their ``scores``, and the typical distance to the rows that predicted them."""

    rows: Array
    scores: Array
    distance: float


def predict_strangers(
    points: Array,
    targets: Targets,
    kernel: Kernel,
    generator: np.random.Generator,
    workers: Workers,
) -> Strangers:
    sample = generator.permutation(len(points))[:SAMPLE_SIZE]
    points, targets = points[sample].astype(np.float64), targets.take(sample)
    units, squares = targets.units(), squared_distances(points[:N_STRANGERS], points)
    squares[units[:N_STRANGERS, None] == units] = -1
    np.fill_diagonal(squares, -2)
    order, size = np.argsort(squares, kind="stable"), max(1, int(LEFT_OUT_SHARE * len(sample)))
    radii = np.sqrt(np.maximum(np.take_along_axis(squares, order[:, [size]], axis=1), 0))
    sizes = np.full(len(order), size)
    if targets.n_classes is not None:  # most of a small class must stay to be predicted
        counts = np.where(targets.values, targets.values.sum(axis=0), np.inf).min(axis=1)
        sizes = np.clip(counts[: len(order)] // 3, 1, size).astype(np.intp)
    left_out = [nearest[:count] for nearest, count in zip(order, sizes, strict=True)]
    scores = predict_without(points, targets, kernel, left_out, workers)
    return Strangers(sample[:N_STRANGERS], scores, float(np.median(radii)))


def skill_lost(usual: Array | float, strangers: Array | float, constant: Array | float) -> Array:
    """Return how much of their lead over a constant rows lose as strangers, given the errors."""
    return np.clip((strangers - usual) / np.maximum(constant - usual, 1e-9), 0, 1)


def overshoots(locations: Array) -> Array:
    """Return by how many times its training range each number lies outside that range."""
    return np.fmax(np.abs(locations.astype(np.float64) - 0.5) - 0.5, 0)


def share_between(remoteness: Array, start: float, end: float) -> Array:
    """Return a column that rises from 0 at ``start`` to 1 at ``end``."""
    return np.clip((remoteness[:, None] - start) / (end - start), 0, 1)


@dataclass(frozen=True)
class Reach:
    """The sorted remoteness of held-out rows, and the ``limit`` past which no row was tested.

    Later rows are as a rule ``drift`` times as remote.
    """

    usual: Array
    limit: float
    drift: float
    resolution: float

    @classmethod
    def learn(cls, remoteness: Array, later: Array, points: Array, tested: float) -> Self:
        resolution = RESOLUTION * spread(points)
        limit = max(tested, np.quantile(remoteness, 0.999), resolution)
        drift = max(1, np.quantile(later, 0.9) / (np.quantile(remoteness, 0.9) + resolution))
        return cls(np.sort(remoteness).astype(np.float64), float(limit), float(drift), resolution)

    def remoteness(self, distances: Array, overshoots: Array) -> Array:
        """Add what the ramps hide: a number that is a whole range outside its range is unknown."""
        return np.maximum(distances, 2 * self.limit * overshoots.max(axis=1) ** 2)

    def novelty(self, remoteness: Array) -> Array:
        """Return the share of held-out rows that were less remote, where ties count half."""
        below, above = (
            np.searchsorted(self.usual, remoteness + s * self.resolution) for s in (-1, 1)
        )
        return (below + above) / (2 * len(self.usual))

    def unknown_share(self, remoteness: Array) -> Array:
        return share_between(remoteness, self.limit, 2 * self.limit)

    def transition(self, is_affordable: Callable[[float, float], bool]) -> tuple[float, float]:
        """Return the earliest range of remoteness over which rows can afford to turn strangers."""
        for start, end in np.quantile(self.usual, TRANSITIONS) + self.resolution * np.array([1, 2]):
            if is_affordable(start, end):
                return float(start), float(end)
        last = float(self.usual[-1] + self.resolution)
        return last, 1.25 * last
