"""The hinge over every row, each of its targets and every row of another class."""

import copy
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from metriclearn._kernels.hinge import hinge_slopes
from metriclearn._linalg import principal_axes, squared_norms
from metriclearn._typing import Array
from metriclearn.constraints import ImpostorSearch, farthest_target, merged
from metriclearn.distances import PairList, Points, WeightedPairs, cheapest_bound
from metriclearn.objectives.hinge import HingeSums

# A stored pair takes 4 bytes. Past this many per row, or in all, impostors are not stored.
MOST_PAIRS_PER_ROW = 256
MOST_PAIRS_IF_FEW_ROWS = 2**23
# Searches reach this much past the margin, so that the working set lasts for some steps.
SLACK = 0.1
# The first working set keeps this many impostors per row, and later ones double it as needed.
FIRST_ALLOWANCE = 32


def most_pairs(n_anchors: int, n_dims: int) -> int:
    """Allow wide rows more pairs, which then take less memory than the rows, and longer to find."""
    return max(MOST_PAIRS_PER_ROW, 2 * n_dims, MOST_PAIRS_IF_FEW_ROWS // n_anchors)


class ImpostorHinge:
    """A :class:`Hinge` whose working set holds the impostors near the last ``renew``.

    Rows must be grouped by class. Rows in different ``groups`` are never impostors of each other.
    A row with no target is no anchor, so a share of the targets gives that share of the sum.
    """

    least_weight = 1.0

    def __init__(
        self,
        points: Points,
        covariance: Array,
        class_ranges: Array,
        targets: PairList,
        margin: float,
        groups: Array | None = None,
    ) -> None:
        self.points, self.margin = points, margin
        self.covariance, self.class_ranges, self.groups = covariance, class_ranges, groups
        self.targets, self._n_targets = targets, np.diff(targets.starts)
        self._allowance, self._most = FIRST_ALLOWANCE, most_pairs(self.n_anchors, points.n_dims)
        # None means that impostors are too many to store, and are found again at each evaluation.
        self._stored: list[PairList] | None = None
        self._is_first = True
        # The points under the fixed rows, after room for those under a factor.
        self._stacked: Array | None = None
        # The stored pairs' squared distances under the fixed rows, for each block.
        self._offsets: list[Array] | None = None

    def with_fixed(self, fixed: Array | None, rank: int = 0) -> "ImpostorHinge":
        """Return a hinge that stacks these rows under factors of this rank, once it is renewed."""
        hinge = copy.copy(self)
        hinge._stacked = hinge._offsets = None
        if fixed is not None:
            hinge._stacked = self.points.project(np.pad(fixed, [(rank, 0), (0, 0)]), is_kept=True)
        return hinge

    def expect_few_changes(self) -> None:
        """Begin with a large working set, as suits a start near the optimum."""
        self._allowance, self._is_first = MOST_PAIRS_PER_ROW // 2, False

    @property
    def n_anchors(self) -> int:
        return int(np.count_nonzero(self._n_targets))

    def on_every(self, step: int) -> "ImpostorHinge":
        """Return the sum over one anchor in ``step``. Each still has all its impostors."""
        is_kept = np.zeros(self.points.n_rows, bool)
        is_kept[np.flatnonzero(self._n_targets)[step // 2 :: step]] = True
        problem = self.covariance, self.class_ranges, self.targets.only(is_kept), self.margin
        return ImpostorHinge(self.points, *problem, self.groups)

    def _search(
        self, factor: Array, width: float, slack: float
    ) -> tuple[Array, Array, ImpostorSearch]:
        """Return the projected rows, the radius in which each has violations, and a search."""
        # With few pairs or columns, a search is over before a cheaper bound could be planned.
        n_columns = len(factor) if self._stacked is None else self._stacked.shape[1]
        is_large = self.points.n_rows**2 * n_columns > 4e8
        is_costly = is_large and n_columns > 24
        if is_large:  # the leading columns then rule out the most, and so do boxes along them
            factor = principal_axes(factor @ self.covariance @ factor.T)[1].T @ factor
        projected = self.points.project(factor)
        if self._stacked is not None:
            self._stacked[:, : len(factor)], projected = projected[:, : len(factor)], self._stacked
        to_targets = self.points.workers.map(
            lambda rows: self.targets.part(rows).squared_distances(projected), self.points.blocks
        )
        reach = self.margin + farthest_target(self.targets, np.concatenate(to_targets))
        radii = reach * (1 + slack) + width / 2
        searched, n_leading = projected, n_columns
        if self.groups is not None:
            searched = np.column_stack([self.groups * np.sqrt(2 * radii.max()), projected])
            n_leading += 1
        if is_costly:
            n_leading = cheapest_bound(searched[:, :n_leading], radii, self.class_ranges)
        search = ImpostorSearch(searched, self.class_ranges, self.targets, radii, n_leading)
        return projected, reach, search

    def _weigh(self, pairs: PairList, distances: Array, width: float) -> tuple[Array, Array]:
        weights = np.empty_like(distances)
        n_targets = self._n_targets[pairs.rows]
        sums = hinge_slopes(distances, pairs.starts, n_targets, self.margin, width, weights)
        return np.array(sums), weights

    def _exact_sum(self, pairs: PairList, distances: Array) -> float:
        return float(self._weigh(pairs, distances, self.margin)[0][0])

    def renew(self, factor: Array, width: float, keep: bool) -> float | None:
        projected, reach, search = self._search(factor, width, SLACK)
        earlier, self._stored = self._stored if keep else None, None
        workers = self.points.workers
        # The first working set only leads to the second, so it need not prove anything.
        is_draft, self._is_first = self._is_first and search.allow_misses(), False
        pairs, is_complete = search.nearest(self._allowance, reach, workers)
        if not is_complete and self._allowance == self._most:
            return self.total(factor)
        stored = [pairs.part(rows) for rows in self.points.blocks]
        if earlier and sum(len(part.partners) for part in earlier) < self._most * self.n_anchors:
            both = list(zip(earlier, stored, strict=True))
            stored = workers.map(lambda parts: merged(self.class_ranges, *parts), both)
        self._stored, is_whole = stored, is_complete and not is_draft
        if not is_complete:
            self._allowance = min(2 * self._allowance, self._most)
        if self._stacked is None and not is_whole:
            return None
        distances = workers.map(lambda pairs: pairs.squared_distances(projected), stored)
        if self._stacked is not None:
            moving = self.points.project(factor)
            own = workers.map(lambda pairs: pairs.squared_distances(moving), stored)
            self._offsets = list(map(np.subtract, distances, own))
        return sum(map(self._exact_sum, stored, distances)) if is_whole else None

    def total(self, factor: Array) -> float:
        projected, _, search = self._search(factor, 0, 0)

        def add_up(rows: slice) -> float:
            found = search.stream(rows)
            return sum(self._exact_sum(each, each.squared_distances(projected)) for each in found)

        return sum(self.points.workers.map(add_up, self.points.blocks))

    def _weighing(
        self, factor: Array, width: float, dtype: DTypeLike
    ) -> tuple[Array, WeightedPairs, Array]:
        """Return the projected rows, each block's weighted pairs, and the sums that they fill."""
        stored, offsets, blocks = self._stored, self._offsets, self.points.blocks
        if stored is None:
            projected, _, search = self._search(factor, width, 0)
        else:
            projected = self.points.project(factor, dtype)
        sums = np.zeros((len(blocks), 4))

        def weighted_pairs(block: int) -> Iterator[tuple[PairList, Array]]:
            for pairs in search.stream(blocks[block]) if stored is None else [stored[block]]:
                distances = pairs.squared_distances(projected)
                if stored and offsets:
                    distances += offsets[block]
                part, weights = self._weigh(pairs, distances, width)
                sums[block] += part
                yield pairs, weights

        return projected, weighted_pairs, sums

    def evaluate(self, factor: Array, width: float, dtype: DTypeLike) -> HingeSums:
        _, weighted_pairs, sums = self._weighing(factor, width, dtype)
        gradient = self.points.scatter(weighted_pairs, dtype)
        return HingeSums._make([*sums.sum(axis=0).tolist(), gradient])

    def evaluate_thin(self, factor: Array, width: float, dtype: DTypeLike) -> HingeSums:
        if self._stored is None:
            whole = self.evaluate(factor, width, dtype)
            return whole._replace(gradient=factor @ whole.gradient)
        projected, weighted_pairs, sums = self._weighing(factor, width, dtype)

        def forces_of(blocks: range) -> Array:
            forces = np.zeros_like(projected)
            for block in blocks:
                for pairs, weights in weighted_pairs(block):
                    pairs.add_forces(projected, weights, forces)
            return forces

        n_groups = min(len(sums), 4)
        groups = [range(first, len(sums), n_groups) for first in range(n_groups)]
        forces, *others = self.points.workers.map(forces_of, groups)
        for other in others:
            forces += other
        gradient = self.points.weighted_sums(forces)[: len(factor)]
        return HingeSums._make([*sums.sum(axis=0).tolist(), gradient])

    def by_margin(self, factor: Array) -> Callable[[float], float]:
        projected = self.points.project(factor)
        n_rows, generator = len(projected), np.random.default_rng(0)
        owners, targets = self.targets.to_array().T
        drawn = generator.choice(len(owners), min(len(owners), 192), replace=False)
        others = generator.choice(n_rows, min(n_rows, 768), replace=False)
        anchors, negatives = projected[owners[drawn]], projected[others]
        lead = squared_norms(anchors - projected[targets[drawn]]) - squared_norms(anchors)
        shortfalls = 2 * anchors @ negatives.T + lead[:, None] - squared_norms(negatives)
        class_starts = self.class_ranges[:, 0]
        counted = class_starts[owners[drawn], None] != class_starts[others]
        if self.groups is not None:
            counted &= self.groups[owners[drawn], None] == self.groups[others]
        share = len(drawn) / len(owners) * len(others) / n_rows
        shortfalls = shortfalls[counted]
        return lambda margin: float(np.sum(margin + shortfalls[shortfalls > -margin])) / share

    def triplets(self, factor: Array, width: float) -> tuple[Array, Array, Array]:
        projected, reach, search = self._search(factor, width, 0)
        pairs, _ = search.nearest(self._most, reach, self.points.workers)
        distances = pairs.squared_distances(projected)
        found, excesses = [], []
        for row, split in enumerate(pairs.starts[:-1] + self._n_targets):
            targets, impostors = (
                slice(pairs.starts[row], split),
                slice(split, pairs.starts[row + 1]),
            )
            excess = self.margin + distances[targets, None] - distances[impostors]
            target, impostor = np.nonzero(excess > -width / 2)
            chosen = pairs.partners[targets][target], pairs.partners[impostors][impostor]
            found.append(np.column_stack([np.full(len(target), row), *chosen]))
            excesses.append(excess[target, impostor])
        triplets = np.vstack(found)
        return triplets, np.ones(len(triplets)), np.concatenate(excesses)
