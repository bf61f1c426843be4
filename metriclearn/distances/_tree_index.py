"""The tree index finds what the flat index finds, and skips the tiles that lie out of reach."""

import platform

import numpy as np

from metriclearn._kernels import tree
from metriclearn._kernels.search import LANES
from metriclearn._linalg import BLOCK_ENTRIES, squared_norms
from metriclearn._threads import row_blocks
from metriclearn._typing import Array
from metriclearn.distances._flat_index import FlatIndex, Matches, flat_index_for, read_only

# Boxes bound only this many columns, since the others would rule out too little for their cost.
BOXED_COLUMNS = 24
# On x86, int16 products outrun BLAS for as long as a tile stays in the fastest cache.
MOST_COLUMNS = 128 if platform.machine().lower() in ("x86_64", "amd64") else BOXED_COLUMNS
# Fewer queries or references, or fewer pairs of the two, do not repay building a tree.
FEWEST_ROWS, FEWEST_PAIRS = 4096, 2**25
# Rounded rows are shorter than 2**14, so their differences fit int16 and the squares int32.
LONGEST = 16_000
NO_BREAKS = np.empty(0, np.int64)


def _split(points: Array, breaks: Array) -> tuple[Array, Array]:
    """Return the rows in the order of a k-d tree's leaves, and that tree's nodes."""
    points = np.ascontiguousarray(points[:, :BOXED_COLUMNS])
    order, nodes = np.arange(len(points)), np.zeros((2 * -(-len(points) // LANES) - 1, 5), np.int64)
    scratch = np.empty(len(points), np.int16), np.empty((2, points.shape[1]))
    tree.split_nodes(points, (breaks + LANES // 2) // LANES, order, nodes, *scratch)
    return order, nodes


def _in_leaves(rows: Array) -> Array:
    """Cut rows into groups of ``LANES``, and fill the last with copies of the last row."""
    padded = rows.take(np.arange(-(-len(rows) // LANES) * LANES), axis=0, mode="clip")
    return padded.reshape(-1, LANES, rows.shape[1])


def _as_tiles(rows: Array) -> Array:
    """Transpose each leaf of int32 rows, starting on a cache line so that no load spans two."""
    leaves = _in_leaves(rows).transpose(0, 2, 1)
    space = np.empty(leaves.size + 16, np.int32)
    tiles = space[-space.ctypes.data % 64 // 4 :][: leaves.size].reshape(leaves.shape)
    tiles[:] = leaves
    return tiles


class TreeIndex:
    """This index rules references out in the leaves of a k-d tree, and measures the others exactly.

    A query meets only the leaves whose boxes lie within its radius. Within a leaf, the bound is the
    distance between the first ``n_leading`` columns rounded to int16, less the worst rounding
    error. The references on either side of each of the ``breaks`` get separate subtrees, so that
    skipping them costs almost nothing.
    """

    # A box is opened within this share of the squared radius. Below 1, some matches are missed.
    thoroughness = 1.0

    def __init__(
        self, references: Array, n_leading: int | None = None, breaks: Array = NO_BREAKS
    ) -> None:
        self.references = read_only(references)
        sample = references[:: max(1, len(references) // 1024), :n_leading]
        self._centre = sample.mean(axis=0, dtype=np.float64)
        longest = np.sqrt(squared_norms(sample - self._centre).max())
        self._scale = LONGEST / max(float(longest), 1e-150)
        self._error = float(np.sqrt(sample.shape[1])) + 0.01

        points = self._rounded(references)
        self._order, self._nodes = _split(points, breaks)
        self._depth = 64 + len(breaks)
        points = points.take(self._order, axis=0)
        half_norms = np.einsum("ij,ij->i", points, points, dtype=np.int32) // 2
        self._tiles = _as_tiles(np.column_stack([points.view(np.int32), -half_norms]))
        lowest, highest = self._ranges(self._order[:, None])
        self._nodes[:, [tree.LOWEST_INDEX, tree.HIGHEST_INDEX]] = np.hstack([lowest, highest])
        self._boxes = np.stack(self._ranges(points[:, :BOXED_COLUMNS]), axis=1).astype(np.int16)

    def _ranges(self, rows: Array) -> tuple[Array, Array]:
        """Return the lowest and the highest value of each column, in each node."""
        leaves, is_leaf = _in_leaves(rows), self._nodes[:, tree.RIGHT] == 0
        lowest, highest = np.zeros((2, len(self._nodes), rows.shape[1]), np.int64)
        lowest[is_leaf], highest[is_leaf] = leaves.min(axis=1), leaves.max(axis=1)
        tree.enclose_nodes(self._nodes, lowest, highest)
        return lowest, highest

    def _rounded(self, rows: Array) -> Array:
        """Round rows to an even number of int16 columns.

        Far rows are projected onto a cube and then onto a ball, which lengthens no distance.
        """
        n_leading = len(self._centre)
        rounded = np.zeros((len(rows), n_leading + n_leading % 2), np.int16)
        for block in row_blocks(len(rows), 2**16 // n_leading):
            points = rows[block, :n_leading] - self._centre
            side = LONGEST / self._scale
            np.clip(points, -side, side, out=points)
            points *= self._scale
            points *= LONGEST / np.maximum(np.sqrt(squared_norms(points)), LONGEST)[:, None]
            rounded[block, :n_leading] = np.rint(points, out=points)
        return rounded

    def resolves(self, squared_radius: float) -> bool:
        """Tell whether the bound stays useful at this radius, despite rounding errors."""
        return self._error * min(len(self._centre), 10) <= squared_radius**0.5 * self._scale

    def query_block(self, capacity: int) -> int:
        """Choose how many queries to search at once: enough to share a tile, few to interrupt."""
        by_memory = BLOCK_ENTRIES // max(capacity, self.references.shape[1])
        return max(1, min(4 * LANES, by_memory, 10**9 // len(self.references) + 32))

    def in_search_order(self, queries: Array, rows: Array) -> Array:
        """Order these rows of the queries so that each block of them lies close together."""
        if queries is self.references:
            return self._order[np.isin(self._order, rows, kind="table")]
        return rows[_split(self._rounded(queries)[rows], NO_BREAKS)[0]]

    def search(self, queries: Array, radii: Array, capacity: int, skipped: Array) -> Matches:
        """Do what :meth:`FlatIndex.search` does."""
        points, matches = self._rounded(queries), Matches.empty(radii, capacity)
        boxed = points[:, :BOXED_COLUMNS]
        batches = _as_tiles(boxed.view(np.int32))
        tree.nearest_in_tree(
            read_only(queries),
            self.references,
            points.view(np.int32),
            batches,
            np.einsum("ij,ij->i", points, points, dtype=np.int32),
            boxed.mean(axis=0),
            np.ascontiguousarray(skipped, dtype=np.int64),
            self._tiles,
            self._order,
            self._nodes,
            self._boxes,
            self._boxes.view(np.int32),
            self._scale,
            self._error,
            self.thoroughness,
            np.full((len(batches), LANES), -1, np.int32),
            np.empty(len(queries), np.int32),
            np.zeros(len(queries) + 4, np.int64),
            np.empty(self._depth, np.int64),
            *matches,
        )
        return matches


def repays_tree(n_queries: int, n_rows: int, n_columns: int) -> bool:
    is_large = min(n_queries, n_rows) >= FEWEST_ROWS and n_queries * n_rows >= FEWEST_PAIRS
    return is_large and n_columns <= MOST_COLUMNS


def fastest_index(
    references: Array,
    n_queries: int,
    squared_radius: float,
    n_leading: int | None = None,
    breaks: Array = NO_BREAKS,
) -> FlatIndex | TreeIndex:
    """Build the index that answers so many queries soonest. All find the same matches."""
    if repays_tree(n_queries, *references[:, :n_leading].shape):
        index = TreeIndex(references, n_leading, breaks)
        if index.resolves(squared_radius):
            return index
    return flat_index_for(references, squared_radius, n_leading)
