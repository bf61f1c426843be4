"""Exact nearest-neighbour search over a growing list of fixed-capacity blocks of rows."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from metriclearn._kernels.search import nearest_within
from metriclearn._linalg import BLOCK_ENTRIES
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array
from metriclearn.distances._flat_index import TILE_WIDTH, Matches, read_only
from metriclearn.distances._neighbors import nearest_first
from metriclearn.distances._rounding import RoundingBound

_SEGMENT_ENTRIES = 2**21


class Segment(NamedTuple):
    """An append-only block of rows.

    The first ``size`` rows of ``space`` are filled, each followed by -‖row‖² / 2. Filled rows
    never change, so a search can go on while a later Segment fills the same space.
    """

    space: Array
    size: int

    @classmethod
    def empty_for(cls, rows: Array) -> Self:
        n_tiles = max(1, _SEGMENT_ENTRIES // (TILE_WIDTH * rows.shape[1]))
        return cls(np.zeros((n_tiles * TILE_WIDTH, rows.shape[1] + 1), rows.dtype), 0)

    @classmethod
    def of(cls, rows: Array) -> "Segment":
        """Make a segment that is just large enough for these rows."""
        capacity = -(-len(rows) // TILE_WIDTH) * TILE_WIDTH
        return cls(np.zeros((capacity, rows.shape[1] + 1), rows.dtype), 0).extended(rows)

    @property
    def rows(self) -> Array:
        return self.space[: self.size, :-1]

    @property
    def room(self) -> int:
        return len(self.space) - self.size

    def take(self, rows: Array) -> "Segment":
        """Copy some rows to a segment that is just large enough for them."""
        padded = np.pad(rows, (0, -len(rows) % TILE_WIDTH))
        return Segment(self.space[padded], len(rows))

    def extended(self, rows: Array) -> "Segment":
        added = self.space[self.size : self.size + len(rows)]
        bound = RoundingBound(rows.shape[1], self.space.dtype)
        added[:, :-1], added[:, -1] = rows, -bound.half_norms(rows)
        return Segment(self.space, self.size + len(rows))


def _search_group(
    segments: Sequence[Segment], first: int, queries: Array, k: int, skipped: Array
) -> Matches:
    (n_queries, n_columns), dtype = queries.shape, segments[0].space.dtype
    bound = RoundingBound(n_columns, dtype)
    probes, half_norms = bound.probes(queries)
    matches = Matches.empty(np.full(n_queries, np.inf), k)
    matches.distances[:] = np.inf
    scores = np.empty((n_queries, TILE_WIDTH), dtype)
    for space, size in segments:
        tiles = space.reshape(-1, TILE_WIDTH, n_columns + 1)[: -(-size // TILE_WIDTH)]
        nearest_within(
            read_only(queries),
            read_only(space[:size]),
            first,
            probes,
            tiles,
            True,
            half_norms,
            bound.half_scale,
            skipped - first,
            scores,
            *matches,
        )
        first += size
    return matches


def search_segments(
    segments: Sequence[Segment],
    queries: Array,
    k: int,
    workers: Workers,
    skipped: Array | None = None,
) -> tuple[Array, Array]:
    """Return the squared distances and positions of the k nearest rows to each query.

    The segments must share a dtype. Query q ignores the positions in ``range(*skipped[q])``.
    """
    queries = queries.astype(np.float64, copy=False)
    ranges = np.zeros((len(queries), 2), np.int64) if skipped is None else skipped
    firsts = np.cumsum([0, *(segment.size for segment in segments)]).tolist()
    blocks = row_blocks(len(queries), max(1, min(256, BLOCK_ENTRIES // k)))
    # Threads share the segments, which also speeds up a single query.
    groups = row_blocks(len(segments), min(16, -(-len(segments) // workers.n_threads)))
    squares, positions = np.empty((len(queries), k)), np.empty((len(queries), k), np.intp)
    for wave in row_blocks(len(blocks), 2 * workers.n_threads):
        tasks = [(group, block) for block in blocks[wave] for group in groups]
        found = workers.map(
            lambda task: _search_group(
                segments[task[0]], firsts[task[0].start], queries[task[1]], k, ranges[task[1]]
            ),
            tasks,
        )
        for block, own in zip(blocks[wave], row_blocks(len(tasks), len(groups)), strict=True):
            squares[block], positions[block] = nearest_first(
                np.hstack([matches.distances for matches in found[own]]),
                np.hstack([matches.indices for matches in found[own]]),
                k,
            )
    return squares, positions
