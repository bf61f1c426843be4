"""What LMNN asks of each partition: a sample, the anchors' targets, and their impostors."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from metriclearn._linalg import column_moments, take_rows
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array, Samples
from metriclearn.backends.partitions import Partition, Partitions
from metriclearn.constraints import stratified_counts
from metriclearn.distances import (
    cheapest_bound,
    flat_index_for,
    nearest_first,
    search_neighbors,
    starts_of,
)

# A scan also offers the rows that lie this much beyond the margin, which may soon be impostors.
SLACK = 0.05


class Rows(NamedTuple):
    """Rows of the data, with their numbers in it and the codes of their classes."""

    numbers: Array
    values: Samples
    codes: Array

    def take(self, positions: Array) -> "Rows":
        return Rows(
            self.numbers[positions], take_rows(self.values, positions), self.codes[positions]
        )

    @classmethod
    def joined(cls, parts: list["Rows"]) -> "Rows":
        """Join rows in the order of their classes, and within each class of their numbers."""
        numbers, values, codes = zip(*parts, strict=True)
        stack = partial(sparse.vstack, format="csr") if sparse.issparse(values[0]) else np.vstack
        rows = cls(np.concatenate(numbers), stack(values), np.concatenate(codes))
        return rows.take(np.lexsort((rows.numbers, rows.codes)))


# Maps rows of the data to points, between which the distance is Euclidean.
Mapping = Callable[[Samples], Array]


def _rows_at(part: Partition, positions: Array) -> Rows:
    return Rows(part.first + positions, take_rows(part.rows, positions), part.codes[positions])


def fetch(data: Partitions, numbers: Array) -> list[Rows]:
    """Read the rows that have these sorted numbers."""
    return data.map(_rows_at, {n: at for n, at in data.by_partition(numbers).items() if len(at)})


class Sample(NamedTuple):
    """A stratified sample that includes the anchors, with the moments of all rows."""

    rows: Rows
    anchors: Array  # their numbers
    means: Array
    variances: Array


def _sample_of(part: Partition, given: tuple[Array, Array, int]) -> Sample:
    n_anchors, n_sampled, seed = given
    keys = np.random.default_rng([seed, part.first]).random(len(part.codes))
    order, sizes = np.lexsort((keys, part.codes)), np.unique(part.codes, return_counts=True)[1]
    ranks = np.arange(len(order)) - np.repeat(starts_of(sizes)[:-1], sizes)
    anchors, sampled = (order[ranks < np.repeat(n, sizes)] for n in (n_anchors, n_sampled))
    moments = column_moments(part.rows.astype(np.float64, copy=False))
    return Sample(_rows_at(part, sampled), part.first + anchors, *moments)


def draw_sample(
    data: Partitions, n_anchors: int, n_rows: int, generator: np.random.Generator
) -> Sample:
    """Draw at least ``n_rows`` rows, among them anchors from the classes that have two rows."""
    order = np.argsort(data.cell_classes, kind="stable")
    has_partner = data.class_sizes[data.cell_classes] > 1
    anchors, sampled = np.empty((2, len(order)), np.intp)
    anchors[order] = stratified_counts((data.cell_sizes * has_partner)[order], n_anchors, generator)
    sampled[order] = stratified_counts(data.cell_sizes[order], n_rows, generator)
    sampled, seed = np.maximum(sampled, anchors), int(generator.integers(2**62))
    cells = {int(n): data.cell_partitions == n for n in np.flatnonzero(data.sizes)}
    given = {number: (anchors[own], sampled[own], seed) for number, own in cells.items()}
    rows, numbers, means, variances = zip(*data.map(_sample_of, given), strict=True)
    weights = data.sizes[data.sizes > 0]
    mean = means[0] + np.average(np.subtract(means, means[0]), axis=0, weights=weights)
    variance = np.average(np.add(variances, (means - mean) ** 2), axis=0, weights=weights)
    return Sample(Rows.joined(list(rows)), np.concatenate(numbers), mean, variance)


def _targets_in(
    anchors: Rows, mapping: Mapping, k: int, part: Partition, _: None
) -> tuple[Array, Array]:
    squares, numbers = (
        np.full((len(anchors.codes), k), np.inf),
        np.full((len(anchors.codes), k), -1),
    )
    order = np.argsort(part.codes, kind="stable")
    codes, queries = part.codes[order], mapping(anchors.values)
    points = mapping(take_rows(part.rows, order))
    for code in np.intersect1d(codes, anchors.codes):
        span, own = (slice(*np.searchsorted(c, [code, code + 1])) for c in (codes, anchors.codes))
        members = order[span]
        places = anchors.numbers[own] - part.first
        itself = np.column_stack([np.searchsorted(members, places + step) for step in (0, 1)])
        squares[own], nearest = search_neighbors(points[span], queries[own], k, itself, Workers())
        numbers[own] = part.first + members.take(nearest, mode="clip")
    return squares, np.where(np.isfinite(squares), numbers, -1)


def _nearest_of(k: int, found: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    squares, numbers = map(np.hstack, zip(*found, strict=True))
    return nearest_first(squares, numbers, k)


def find_targets(data: Partitions, anchors: Rows, mapping: Mapping, k: int) -> tuple[Array, Array]:
    """Return the squared distances and numbers of each anchor's targets, with -1 for none."""
    filled = dict.fromkeys(np.flatnonzero(data.sizes).tolist())
    merge = partial(_nearest_of, k)
    return merge(data.map(partial(_targets_in, anchors, mapping, k), filled, merge))


class Question(NamedTuple):
    """The anchors under a map, for a search among the rows that the pool lacks."""

    mapping: Mapping
    points: Array
    codes: Array
    reaches: Array  # the margin plus the squared distance to each target, or -inf if none
    most_per_anchor: int | None  # in each partition. With a limit, the hinge sum is incomplete


class Offer(NamedTuple):
    """The hinge sum over some rows, and those of them that come nearest to the anchors."""

    hinges: Array  # one for each partition, so that the sum does not depend on how they merge
    numbers: Array
    nearness: Array  # the least squared distance over an anchor's reach, below 1 for an impostor

    def best(self, size: int) -> "Offer":
        kept = np.argsort(self.nearness, kind="stable")[:size]
        return Offer(self.hinges, self.numbers[kept], self.nearness[kept])

    @property
    def hinge(self) -> float:
        return float(self.hinges.sum())


def impostors_in(question: Question, part: Partition, given: tuple[Array, int]) -> Offer:
    """Search a partition but for the given positions, and offer up to the given number of rows."""
    pooled, size = given
    others = np.delete(np.arange(len(part.codes)), pooled)
    others = others[np.argsort(part.codes[others], kind="stable")]
    nearness, hinge = np.full(len(others), np.inf), 0.0
    if len(others) == 0:
        return Offer(np.zeros(1), others, nearness)
    points, farthest = question.mapping(take_rows(part.rows, others)), question.reaches.max(axis=1)
    own_class = np.searchsorted(part.codes[others], question.codes[:, None] + [0, 1])
    radii = farthest * (1 + SLACK)
    n_leading = _cheapest_bound(question.points, points, radii, own_class)
    index = flat_index_for(points, float(radii.mean()), n_leading)

    waiting, capacity = np.arange(len(radii)), question.most_per_anchor or 128
    while len(waiting):
        cut = []
        for block in row_blocks(len(waiting), index.query_block(capacity)):
            asked = waiting[block]
            matches = index.search(question.points[asked], radii[asked], capacity, own_class[asked])
            is_cut = (matches.radii < farthest[asked]) & (question.most_per_anchor is None)
            counts = np.where(is_cut, 0, matches.counts)
            owners, places = np.nonzero(np.arange(counts.max()) < counts[:, None])
            squares = matches.distances[owners, places]
            hinge += np.maximum(question.reaches[asked[owners]] - squares[:, None], 0).sum()
            ratios = squares / farthest[asked[owners]]
            np.minimum.at(nearness, matches.indices[owners, places], ratios)
            cut.append(asked[is_cut])
        waiting, capacity = np.concatenate(cut), min(16 * capacity, len(others) + 1)
    is_near = np.isfinite(nearness)
    return Offer(np.array([hinge]), part.first + others[is_near], nearness[is_near]).best(size)


def _cheapest_bound(anchors: Array, points: Array, radii: Array, own_class: Array) -> int | None:
    if points.shape[1] <= 24:
        return None
    step = 1 + len(points) // 2000
    rows, n_anchors = np.vstack([anchors, points[::step]]), len(anchors)
    return cheapest_bound(rows, radii, own_class // step + n_anchors)


def _best_of(size: int, offers: list[Offer]) -> Offer:
    return Offer(*map(np.concatenate, zip(*offers, strict=True))).best(size)


def find_impostors(data: Partitions, question: Question, pooled: Array, size: int) -> Offer:
    """Search the rows whose sorted numbers are not ``pooled``, and offer up to ``size`` of them."""
    shares = np.minimum(size, 256 + 4 * size * data.sizes // data.sizes.sum())
    given = {n: (at, shares[n]) for n, at in data.by_partition(pooled).items()}
    return data.map(partial(impostors_in, question), given, partial(_best_of, size))[0]
