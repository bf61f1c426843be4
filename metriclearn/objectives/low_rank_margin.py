"""The LMNN objective of a low-rank map of wide rows, which needs no square matrix."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from metriclearn._kernels.hinge import hinge_slopes
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array
from metriclearn.constraints import ImpostorSearch, farthest_target, merged
from metriclearn.distances import PairList, WideRows
from metriclearn.objectives.hinge import HingeSums, TripletList
from metriclearn.objectives.penalties import LogDetPenalty

# A search keeps this many impostors for each anchor on average, the nearest if there are more.
MOST_IMPOSTORS = 64
# It reaches this much past the margin, so that its result lasts for some steps.
SLACK = 0.3
# Steps count the impostors of this many searches, or else those just pushed out would return.
N_REMEMBERED = 4


class NearestTriplets:
    """Each row with each of its targets, and each of the impostors that recent searches found."""

    def __init__(
        self, class_ranges: Array, targets: PairList, margin: float, workers: Workers
    ) -> None:
        self._class_ranges, self._targets, self._margin = class_ranges, targets, margin
        self._workers, self._n_targets = workers, np.diff(targets.starts)
        self._found: deque[PairList] = deque(maxlen=N_REMEMBERED)
        self.pairs = targets

    def renew(self, points: Array) -> float:
        """Search among the mapped rows, and return the hinge sum over what was found."""
        targets = self._targets
        reach = self._margin + farthest_target(targets, targets.squared_distances(points))
        radii = (1 + SLACK) * reach
        search = ImpostorSearch(points.astype(np.float64), self._class_ranges, targets, radii)
        self.pairs = search.nearest(MOST_IMPOSTORS, reach, self._workers)[0]
        total = self.weigh(self.pairs.squared_distances(points), self._margin).exact
        self._found.append(self.pairs)
        self.pairs = merged(self._class_ranges, *self._found)
        return total

    def weigh(self, distances: Array, width: float) -> HingeSums:
        weights, starts = np.empty_like(distances), self.pairs.starts
        sums = hinge_slopes(distances, starts, self._n_targets, self._margin, width, weights)
        return HingeSums._make([*sums, weights])


class LowRankPoint(NamedTuple):
    """The objective at one factor L, with the hinge Huber-smoothed over the working set."""

    factor: Array
    value: float
    forces: Array  # the loss's gradient with respect to the mapped rows


@dataclass(frozen=True)
class LowRankMargin:
    """The objective ``(1 - push) Σ d(targets) + push * hinge + penalty``."""

    rows: WideRows
    targets: PairList
    triplets: NearestTriplets | TripletList
    push: float
    penalty: LogDetPenalty
    width: float

    def _value(self, factor: Array, points: Array, hinge: float) -> float:
        pull = float(self.targets.squared_distances(points).sum())
        return (1 - self.push) * pull + self.push * hinge + self.penalty.value(factor)

    def renew(self, factor: Array) -> float:
        """Choose the working set at this factor, and return the objective without smoothing."""
        points, triplets = self.rows.project(factor), self.triplets
        if isinstance(triplets, NearestTriplets):
            return self._value(factor, points, triplets.renew(points))
        sums = triplets.weigh(triplets.pairs.squared_distances(points), self.width)
        return self._value(factor, points, sums.exact)

    def evaluate(self, factor: Array) -> LowRankPoint:
        points, pairs = self.rows.project(factor), self.triplets.pairs
        blocks = row_blocks(len(points), max(1024, len(points) // 16 + 1))
        distances = self.rows.workers.map(lambda b: pairs.part(b).squared_distances(points), blocks)
        sums = self.triplets.weigh(np.concatenate(distances), self.width)
        forces, pulls = np.zeros_like(points), np.full(len(self.targets.partners), 1 - self.push)
        pairs.add_forces(points, 2 * self.push * sums.gradient, forces)
        self.targets.add_forces(points, 2 * pulls, forces)
        value = self._value(factor, points, sums.smoothed)
        return LowRankPoint(factor, value, forces[:, : len(factor)])

    def factor_gradient(self, point: LowRankPoint) -> Array:
        gradient = self.penalty.factor_gradient(point.factor)
        gradient += self.rows.weighted_sums(point.forces)
        return gradient
