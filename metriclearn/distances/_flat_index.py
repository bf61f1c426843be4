"""The flat index searches exactly, at the speed of a float32 matrix product."""

from typing import NamedTuple

import numpy as np

from metriclearn._kernels.search import LANES, nearest_within
from metriclearn._linalg import BLOCK_ENTRIES, squared_norms
from metriclearn._threads import row_blocks
from metriclearn._typing import Array
from metriclearn.distances._rounding import RoundingBound

TILE_WIDTH = 256


class Matches(NamedTuple):
    """This holds a search's results: ``counts[q]`` unordered references for each query q."""

    indices: Array
    distances: Array
    counts: Array
    radii: Array  # every reference nearer than this, squared, is among the matches

    @classmethod
    def empty(cls, radii: Array, capacity: int) -> "Matches":
        shape, counts = (len(radii), capacity), np.zeros(len(radii), np.int64)
        return cls(np.empty(shape, np.int32), np.empty(shape), counts, np.array(radii, np.float64))


def read_only(array: Array) -> Array:
    # Numba compiles again for read-only input, so every input is passed that way.
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


class FlatIndex:
    """This index rules references out by a lower bound, and measures the others exactly.

    The bound is the distance in the first ``n_leading`` columns, less the worst rounding error
    of ``dtype``. Both choices change only the speed, never the matches.
    """

    def __init__(
        self, references: Array, n_leading: int | None = None, dtype: type = np.float32
    ) -> None:
        self.references = read_only(references)
        leading = references[:, :n_leading]
        n_rows, self._n_leading = leading.shape
        self._dtype = np.dtype(dtype)
        self._bound = RoundingBound(self._n_leading, dtype)
        self._centre = leading[:: max(1, n_rows // 256)].mean(axis=0, dtype=np.float64)
        spread = max(leading.max() - self._centre.min(), self._centre.max() - leading.min())
        self._scale = 1 / max(float(spread), 1e-150)

        width = min(TILE_WIDTH, -(-n_rows // LANES) * LANES)
        n_tiles = -(-n_rows // width)
        self._tiles = np.zeros((n_tiles, self._n_leading + 1, width), self._dtype)
        self._total_half_norm = 0.0
        for group in row_blocks(n_tiles, 8):
            rows = np.zeros(((group.stop - group.start) * width, self._n_leading + 1), self._dtype)
            members = leading[group.start * width : group.stop * width]
            half_norms = self._bound.half_norms(points := self._standardise(members))
            rows[: len(points), :-1] = points
            rows[: len(points), -1] = -half_norms
            self._tiles[group] = rows.reshape(-1, width, rows.shape[1]).transpose(0, 2, 1)
            self._total_half_norm += float(half_norms.sum())

    def _standardise(self, rows: Array) -> Array:
        points = rows - self._centre
        points *= self._scale
        return points

    def resolves(self, squared_radius: float) -> bool:
        """Tell whether the bound stays useful at this radius, despite rounding errors."""
        error = 4 * self._bound.relative_error * self._total_half_norm / len(self.references)
        return error <= 0.2 * squared_radius * self._scale**2

    def query_block(self, capacity: int) -> int:
        """Choose how many queries to search at once: enough for BLAS, few enough to interrupt."""
        n_rows, n_columns = self.references.shape
        by_memory = BLOCK_ENTRIES // max(capacity, n_columns)
        by_time = max(32, 10**10 // (n_rows * (self._n_leading + 16)))
        return max(
            1,
            min(
                512 if n_rows <= 1024 else 256 if self._n_leading > 48 else 128, by_memory, by_time
            ),
        )

    def in_search_order(self, queries: Array, rows: Array) -> Array:
        """Return the rows as they are, since every query meets every tile."""
        return rows

    def search(self, queries: Array, radii: Array, capacity: int, skipped: Array) -> Matches:
        """Find up to ``capacity`` nearest references within each query's squared radius.

        ``skipped`` gives each query a range of references to leave out. Ties go to the lower index.
        """
        probes, half_norms = self._bound.probes(self._standardise(queries[:, : self._n_leading]))
        matches = Matches.empty(radii, capacity)
        nearest_within(
            read_only(queries),
            self.references,
            0,
            probes,
            self._tiles,
            False,
            half_norms,
            self._bound.half_scale * self._scale**2,
            np.ascontiguousarray(skipped, dtype=np.int64),
            np.empty((len(queries), self._tiles.shape[2]), self._dtype),
            *matches,
        )
        return matches


def flat_index_for(references: Array, squared_radius: float, n_leading: int | None) -> FlatIndex:
    """Build the index in float32, or in float64 if rounding would blur that radius."""
    index = FlatIndex(references, n_leading)
    return index if index.resolves(squared_radius) else FlatIndex(references, n_leading, np.float64)


def cheapest_bound(points: Array, radii: Array, skipped: Array) -> int:
    """Estimate the ``n_leading`` that searches these points fastest, from a sample of pairs.

    Columns must be in falling order of variance.
    """
    n_rows, n_columns = points.shape
    sample = np.random.default_rng(0)
    queries = sample.choice(np.flatnonzero(radii > 0), 384)
    references = sample.integers(n_rows, size=384)
    counted = (references < skipped[queries, :1]) | (references >= skipped[queries, 1:])
    room = np.where(counted, radii[queries, None], -1.0)
    # Measuring one survivor takes about as long as this many multiplications by BLAS.
    survivor_cost = 1000 + 20 * n_columns
    best, best_cost, done = n_columns, np.inf, 0
    for n_leading in (15, 23, 31, 47, 63, 95, 127, 191, 255, n_columns):
        if n_leading > min(n_columns, best_cost):
            continue
        a, b = points[queries, done:n_leading], points[references, done:n_leading]
        room += 2 * a @ b.T - squared_norms(a)[:, None] - squared_norms(b)
        cost = n_leading + survivor_cost * np.count_nonzero(room > 0) / room.size
        if cost < best_cost:
            best, best_cost = n_leading, cost
        done = n_leading
    return best
