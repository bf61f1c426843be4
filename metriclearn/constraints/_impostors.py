"""This module finds impostors: rows of other classes within the margin of a row's targets."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._linalg import dense
from metriclearn._threads import Workers, row_blocks, start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_number
from metriclearn.constraints._targets import find_targets, grouped_rows
from metriclearn.distances import PairList, TreeIndex, fastest_index, pair_lengths, starts_of

# In many dimensions a box lies much nearer than its rows do. Boxes beyond this share of the squared
# radius are half of the work, and hold a few impostors in a hundred.
DRAFT_THOROUGHNESS, FEWEST_DRAFT_COLUMNS = 0.25, 12


class _Found(NamedTuple):
    rows: Array
    counts: Array
    impostors: Array


def _ranges(starts: Array, counts: Array) -> Array:
    """Concatenate ``range(start, start + count)`` for each start and count."""
    ends = np.cumsum(counts)
    return np.arange(counts.sum()) + np.repeat(starts - ends + counts, counts)


def farthest_target(targets: PairList, squared_distances: Array) -> Array:
    """Return each row's largest squared distance to a target, or -inf if it has none."""
    has_targets = np.diff(targets.starts) > 0
    farthest = np.full(len(has_targets), -np.inf)
    farthest[has_targets] = np.maximum.reduceat(squared_distances, targets.starts[:-1][has_targets])
    return farthest


def merged(class_ranges: Array, *found: PairList) -> PairList:
    """Merge the results of searches for the same rows. Each row's targets stay first."""
    n_rows, class_starts, last = len(class_ranges), class_ranges[:, 0], found[-1]
    rows, partners = np.vstack([pairs.to_array() for pairs in found]).T
    is_impostor = class_starts[rows] != class_starts[partners]
    keys = np.sort((2 * rows + is_impostor) * n_rows + partners)
    doubled_rows, partners = np.divmod(keys[np.diff(keys, prepend=-1) > 0], n_rows)
    counts = np.bincount(doubled_rows // 2 - last.first, minlength=len(last.starts) - 1)
    return PairList(last.first, starts_of(counts), partners.astype(np.int32))


class ImpostorSearch:
    """This search lists each row's targets, and then the impostors within its squared radius."""

    def __init__(
        self,
        points: Array,
        class_ranges: Array,
        targets: PairList,
        radii: Array,
        n_leading: int | None = None,
    ) -> None:
        self._class_ranges, self._targets = class_ranges, targets
        self._radii, self._anchors = np.maximum(radii, 0), np.flatnonzero(np.diff(targets.starts))
        # A subtree of its own lets a large class skip itself. Small ones would fragment the tree.
        probed = class_ranges[:: max(1, len(points) // 16)]
        breaks = np.unique(probed[16 * (probed[:, 1] - probed[:, 0]) >= len(points)])
        radius = float(self._radii[self._anchors].mean())
        self._index = fastest_index(points, len(self._anchors), radius, n_leading, breaks)

    def allow_misses(self) -> bool:
        """Let searches miss a few impostors where that saves time, and say whether they will."""
        index = self._index
        if isinstance(index, TreeIndex) and index.references.shape[1] >= FEWEST_DRAFT_COLUMNS:
            index.thoroughness = DRAFT_THOROUGHNESS
            return True
        return False

    def _search(self, rows: Array, capacity: int, needed: Array | None) -> tuple[_Found, _Found]:
        """Split the rows into those that reached the radius that they need, and those cut short."""
        queries = self._index.references[rows]
        matches = self._index.search(queries, self._radii[rows], capacity, self._class_ranges[rows])
        filled = np.arange(matches.counts.max()) < matches.counts[:, None]
        impostors = matches.indices[:, : filled.shape[1]]
        cut = np.zeros(len(rows), bool) if needed is None else matches.radii < needed[rows]
        return (
            _Found(rows[~cut], matches.counts[~cut], impostors[filled & ~cut[:, None]]),
            _Found(rows[cut], matches.counts[cut], impostors[cut].ravel()),
        )

    def _assemble(self, rows: slice, parts: list[_Found]) -> PairList:
        targets = self._targets.part(rows)
        n_targets = np.diff(targets.starts)
        counts = n_targets.copy()
        for part in parts:
            counts[part.rows - rows.start] += part.counts
        starts = starts_of(counts)
        partners = np.empty(starts[-1], np.int32)
        partners[_ranges(starts[:-1], n_targets)] = targets.partners
        after_targets = starts[:-1] + n_targets
        for part in parts:
            partners[_ranges(after_targets[part.rows - rows.start], part.counts)] = part.impostors
        return PairList(rows.start, starts, partners)

    def nearest(self, allowance: int, needed: Array, workers: Workers) -> tuple[PairList, bool]:
        """Keep about ``allowance`` impostors per row on average, the nearest where there are more.

        Room that some rows leave goes to those that have not reached their ``needed`` radius.
        Also returns whether every row did reach it.
        """
        n_rows = len(self._radii)
        finished: list[_Found] = []
        rows = self._index.in_search_order(self._index.references, self._anchors)
        capacity = min(allowance, n_rows)
        while True:
            block_size = self._index.query_block(capacity)
            batches = [(rows[block], capacity) for block in row_blocks(len(rows), block_size)]
            outcomes = workers.map(lambda batch: self._search(*batch, needed), batches)
            finished += [whole for whole, _ in outcomes]
            cut = [short for _, short in outcomes if len(short.rows)]
            if not cut:
                break
            rows = np.concatenate([part.rows for part in cut])
            room = allowance * len(self._anchors) - sum(len(part.impostors) for part in finished)
            if room // len(rows) < 2 * capacity:
                break
            capacity = min(room // len(rows), n_rows)
        return self._assemble(slice(0, n_rows), finished + cut), not cut

    def stream(self, rows: slice) -> Iterator[PairList]:
        """Yield every impostor of these rows, a few rows at a time."""
        capacity = len(self._radii)
        block_size = max(16, self._index.query_block(capacity))
        spacing = len(self._radii) // len(self._anchors)
        for block in row_blocks(rows.stop - rows.start, block_size * spacing):
            batch = slice(rows.start + block.start, rows.start + block.stop)
            first, last = np.searchsorted(self._anchors, [batch.start, batch.stop])
            anchors = self._anchors[first:last]
            found = [self._search(anchors, capacity, None)[0]] if len(anchors) else []
            yield self._assemble(batch, found)


def impostors(
    X: SamplesLike,
    y: ArrayLike,
    n_neighbors: int = 3,
    *,
    margin: float = 1.0,
    matrix: ArrayLike | None = None,
    n_jobs: int | None = None,
) -> Array:
    """Pair each row with the rows of other classes that invade its neighbourhood.

    An impostor's squared distance is less than ``margin`` plus that of the row's farthest target.
    Targets are those of :func:`target_neighbors` with the same arguments.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The samples.
    y : array-like of shape (n_samples,)
        The class of each row.
    n_neighbors : int, default=3
        The number of target neighbours of each row. The rows of a class that is too small get
        fewer, with one warning.
    margin : float, default=1.0
        The margin, in squared distance.
    matrix : array-like of shape (n_features, n_features), optional
        A positive semidefinite M, for the distance sqrt((u - v)ᵀ M (u - v)). Defaults to the
        Euclidean distance.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.

    Returns
    -------
    ndarray of shape (m, 2)
        The indices of a row and its impostor, sorted by row.

    Examples
    --------
    >>> from metriclearn.constraints import impostors
    >>> impostors([[0], [2], [3], [4]], [0, 0, 1, 1], n_neighbors=1).tolist()
    [[1, 2], [1, 3], [2, 1]]
    """
    check_number("margin", margin, allow_low=True)
    grouped, classes = grouped_rows(X, y, n_neighbors, matrix)
    points = dense(grouped).astype(np.float64, copy=False)
    with start_workers(n_jobs) as workers:
        targets = find_targets(points, classes, n_neighbors, workers)
        radii = margin + farthest_target(targets, pair_lengths(points, targets.to_array()))
        search = ImpostorSearch(points, classes.of_each_row(), targets, radii)
        parts = workers.map(
            lambda rows: np.vstack([pairs.to_array() for pairs in search.stream(rows)]),
            row_blocks(len(points), 256),
        )
    pairs = np.vstack(parts)
    class_starts = classes.of_each_row()[:, 0]
    pairs = classes.order[pairs[class_starts[pairs[:, 0]] != class_starts[pairs[:, 1]]]]
    return pairs[np.lexsort(pairs.T[::-1])]
