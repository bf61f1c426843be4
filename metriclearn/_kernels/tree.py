"""These loops build a k-d tree, and search it for the exact neighbours of a block of queries.

A leaf is one tile of ``LANES`` references. A node that covers the leaves ``range(first, end)`` is
followed by its left subtree, and then by its right one. Coordinates are int16, and the search
reads them two at a time as int32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from metriclearn._kernels._compile import inlined, kernel
from metriclearn._kernels.search import (
    LANES,
    broadcast,
    keep_if_nearer,
    lowest_lane,
    squared_distance,
)
from metriclearn._typing import Array

# The columns of the table of nodes.
FIRST, END, RIGHT, LOWEST_INDEX, HIGHEST_INDEX = range(5)
_INT16, _INT32, _MASK = ir.IntType(16), ir.IntType(32), ir.IntType(LANES)


def _reader(
    context: Any, builder: Any, kind: Any, array: Any, width: int
) -> tuple[Callable[..., Any], Any]:
    """Return a function that loads vectors from an int32 array, and the array's shape.

    Given every index, it repeats that entry in all lanes. Given one fewer, it loads along the last
    axis, from ``lane`` on.
    """
    view = context.make_array(kind)(context, builder, array)

    def load(*indices: Any, lane: int = 0) -> Any:
        if len(indices) == kind.ndim:
            entry = cgutils.get_item_pointer(context, builder, kind, view, indices)
            return broadcast(builder, builder.load(entry), width)
        start = [*indices, indices[0].type(lane)]
        first = cgutils.get_item_pointer(context, builder, kind, view, start)
        pointer = builder.bitcast(first, ir.VectorType(_INT32, width).as_pointer())
        return builder.load(pointer, align=4)

    return load, cgutils.unpack_tuple(builder, view.shape)


def _halves(builder: Any, pairs: Any) -> Any:
    return builder.bitcast(pairs, ir.VectorType(_INT16, 2 * pairs.type.count))


def _add_products(builder: Any, total: Any, left: Any, right: Any) -> None:
    """Add both products of each pair of int16 to one int32, which x86 does in one instruction."""
    n_halves = left.type.count
    products = builder.mul(
        *(builder.sext(v, ir.VectorType(_INT32, n_halves)) for v in (left, right))
    )
    places = ir.VectorType(_INT32, n_halves // 2)
    even, odd = (
        builder.shuffle_vector(products, products, places(list(range(start, n_halves, 2))))
        for start in (0, 1)
    )
    builder.store(builder.add(builder.load(total), builder.add(even, odd)), total)


def _with_lanes(builder: Any, mask: Any, is_set: Any, lane: int) -> Any:
    bits = builder.zext(builder.bitcast(is_set, ir.IntType(is_set.type.count)), _MASK)
    return builder.or_(mask, builder.shl(bits, _MASK(lane)))


def _width(context: Any) -> int:
    """Return the most lanes for which the sums of four queries fit into the registers."""
    return LANES if "+avx512bw" in context.codegen().magic_tuple()[2] else 16


@intrinsic
def _scores_above(_: Any, tiles: Any, leaf: Any, probes: Any, bars: Any, four: Any) -> Any:
    """Return a mask for each of four queries, of the references whose score is above its bar.

    A score is the product with the probe, plus the tile's last row. It never leaves the registers.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        width = _width(context)
        tile, _ = _reader(context, builder, tiles, arguments[0], width)
        probe, (_, n_pairs) = _reader(context, builder, probes, arguments[2], width)
        bar, _ = _reader(context, builder, bars, arguments[3], width)
        queries, masks = cgutils.unpack_tuple(builder, arguments[4]), [_MASK(0)] * 4
        for lane in range(0, LANES, width):
            constants = tile(arguments[1], n_pairs, lane=lane)
            sums = [cgutils.alloca_once_value(builder, constants) for _ in queries]
            with cgutils.for_range(builder, n_pairs) as loop:
                column = _halves(builder, tile(arguments[1], loop.index, lane=lane))
                for query, total in zip(queries, sums, strict=True):
                    _add_products(
                        builder, total, column, _halves(builder, probe(query, loop.index))
                    )
            for place, query in enumerate(queries):
                above = builder.icmp_signed(">", builder.load(sums[place]), bar(query))
                masks[place] = _with_lanes(builder, masks[place], above, lane)
        return context.make_tuple(builder, signature.return_type, masks)

    return types.UniTuple(types.int64, 4)(tiles, types.intp, probes, bars, four), emit


@intrinsic
def _reaching(_: Any, boxes: Any, node: Any, batches: Any, limits: Any, batch: Any) -> Any:
    """Return a mask of the queries whose squared distance to a box is within their limit."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        width, mask = _width(context), _MASK(0)
        edge, (*_, n_pairs) = _reader(context, builder, boxes, arguments[0], width)
        coordinates, _ = _reader(context, builder, batches, arguments[2], width)
        limit, _ = _reader(context, builder, limits, arguments[3], width)
        for lane in range(0, LANES, width):
            total = cgutils.alloca_once_value(builder, ir.VectorType(_INT32, width)(None))
            with cgutils.for_range(builder, n_pairs) as loop:
                values = nearest = _halves(
                    builder, coordinates(arguments[4], loop.index, lane=lane)
                )
                for side, inside in enumerate("><"):
                    bound = _halves(builder, edge(arguments[1], loop.index.type(side), loop.index))
                    is_inside = builder.icmp_signed(inside, nearest, bound)
                    nearest = builder.select(is_inside, nearest, bound)
                gap = builder.sub(values, nearest)
                _add_products(builder, total, gap, gap)
            within = builder.icmp_signed("<=", builder.load(total), limit(arguments[4], lane=lane))
            mask = _with_lanes(builder, mask, within, lane)
        return mask

    return types.int64(boxes, types.intp, batches, limits, types.intp), emit


@inlined
def _widest_column(points: Array, rows: Array, moments: Array) -> int:
    """Return the column of most variance in a sample of the rows."""
    moments[:] = 0
    sample = rows[:: 1 + len(rows) // 128]
    for row in sample:
        for column in range(points.shape[1]):
            shifted = float(points[row, column])
            moments[0, column] += shifted
            moments[1, column] += shifted * shifted
    widest, most = 0, 0.0
    for column in range(points.shape[1]):
        spread = moments[1, column] - moments[0, column] ** 2 / len(sample)
        if spread > most:
            widest, most = column, spread
    return widest


@inlined
def _partition(keys: Array, rows: Array, split: int) -> None:
    """Move the ``split`` lowest keys to the front, and their rows with them, by quickselect."""
    low, high = 0, len(rows) - 1
    while low < high:
        # A pivot from an irregular place keeps sorted and periodic keys from taking long.
        pivot, left, right = keys[low + (low + high) * 40503 % (high - low + 1)], low, high
        while left <= right:
            while keys[left] < pivot:
                left += 1
            while keys[right] > pivot:
                right -= 1
            if left <= right:
                keys[left], keys[right] = keys[right], keys[left]
                rows[left], rows[right] = rows[right], rows[left]
                left, right = left + 1, right - 1
        if right < split:
            low = left
        if split < left:
            high = right


@kernel
def split_nodes(
    points: Array, breaks: Array, order: Array, nodes: Array, keys: Array, moments: Array
) -> None:
    """Halve each node along its widest column, and put the rows' ``order`` in that of the leaves.

    A node that spans one of the leaf numbers in ``breaks`` is cut there, with its rows in place.
    """
    nodes[0, FIRST], nodes[0, END] = 0, (len(nodes) + 1) // 2
    for node in range(len(nodes)):
        first, end = nodes[node, FIRST], nodes[node, END]
        if end - first == 1:
            continue
        middle = first
        for leaf in breaks:
            if abs(2 * leaf - first - end) < abs(2 * middle - first - end):
                middle = leaf
        if middle == first:
            middle, rows = (first + end) // 2, order[first * LANES : end * LANES]
            column = _widest_column(points, rows, moments)
            for place in range(len(rows)):
                keys[place] = points[rows[place], column]
            _partition(keys, rows, (middle - first) * LANES)
        right = nodes[node, RIGHT] = node + 2 * (middle - first)
        nodes[node + 1, FIRST], nodes[node + 1, END] = first, middle
        nodes[right, FIRST], nodes[right, END] = middle, end


@kernel
def enclose_nodes(nodes: Array, lowest: Array, highest: Array) -> None:
    """Extend the ranges that the leaves have in each column to the nodes above them."""
    for node in range(len(nodes) - 1, -1, -1):
        right = nodes[node, RIGHT]
        if right > 0:
            for column in range(lowest.shape[1]):
                lowest[node, column] = min(lowest[node + 1, column], lowest[right, column])
                highest[node, column] = max(highest[node + 1, column], highest[right, column])


@inlined
def _remoteness(boxes: Array, node: int, centre: Array) -> float:
    total = 0.0
    for column in range(len(centre)):
        total += (boxes[node, 0, column] + boxes[node, 1, column] - 2 * centre[column]) ** 2
    return total


@inlined
def _limit(squared_radius: float, scale: float, error: float) -> float:
    """Return the most that a squared distance within the radius can be, once it is rounded."""
    return min((np.sqrt(squared_radius) * scale + error) ** 2, 2.0**30)


@kernel
def nearest_in_tree(
    queries: Array,
    references: Array,
    probes: Array,
    batches: Array,
    norms: Array,
    centre: Array,
    skipped: Array,
    tiles: Array,
    order: Array,
    nodes: Array,
    boxes: Array,
    paired_boxes: Array,
    scale: float,
    error: float,
    thoroughness: float,
    limits: Array,
    bars: Array,
    near: Array,
    stack: Array,
    found: Array,
    distances: Array,
    counts: Array,
    radii: Array,
) -> None:
    """Do what ``nearest_within`` does, for tiles that hold the references in this ``order``.

    ``probes`` are the rounded queries, ``norms`` their squared lengths, and ``batches`` the same
    queries as tiles. A distance between rounded rows must be at most ``scale`` times the true one
    plus ``error``. Nodes near ``centre`` come first. ``limits`` to ``stack`` are scratch space.
    """
    all_skip_from, all_skip_to = 0, len(references)
    for query in range(len(queries)):
        all_skip_from = max(all_skip_from, skipped[query, 0])
        all_skip_to = min(all_skip_to, skipped[query, 1])
        limit = _limit(radii[query], scale, error)
        limits[query // LANES, query % LANES] = thoroughness * limit
        bars[query] = (norms[query] - limit) / 2 - 2
    stack[0], depth = 0, 1
    while depth:
        depth -= 1
        node = stack[depth]
        lowest, highest = nodes[node, LOWEST_INDEX], nodes[node, HIGHEST_INDEX]
        if all_skip_from <= lowest and highest < all_skip_to:
            continue
        leaf, right = nodes[node, FIRST], nodes[node, RIGHT]
        if right > 0:
            # Small nodes are seldom ruled out for a whole block, so testing them would not pay.
            is_reached = nodes[node, END] - leaf < 8
            for batch in range(len(batches)):
                is_reached = (
                    is_reached or _reaching(paired_boxes, node, batches, limits, batch) != 0
                )
            if is_reached:
                sooner, later = node + 1, right
                if _remoteness(boxes, later, centre) < _remoteness(boxes, sooner, centre):
                    sooner, later = later, sooner
                stack[depth], stack[depth + 1] = later, sooner
                depth += 2
            continue
        n_near = 0
        for batch in range(len(batches)):
            waiting = _reaching(paired_boxes, node, batches, limits, batch)
            while waiting != 0:
                near[n_near] = query = batch * LANES + lowest_lane(waiting)
                waiting &= waiting - 1
                n_near += (lowest < skipped[query, 0]) | (skipped[query, 1] <= highest)
        for at in range(0, n_near, 4):
            # Spare places hold the queries of an earlier leaf, whose masks are ignored.
            four = near[at], near[at + 1], near[at + 2], near[at + 3]
            masks = _scores_above(tiles, leaf, probes, bars, four)
            if masks[0] | masks[1] | masks[2] | masks[3] == 0:
                continue
            for member in range(min(4, n_near - at)):
                query, lanes = near[at + member], masks[member]
                radius = radii[query]
                while lanes != 0:
                    place = leaf * LANES + lowest_lane(lanes)
                    lanes &= lanes - 1
                    if place >= len(order) or skipped[query, 0] <= order[place] < skipped[query, 1]:
                        continue
                    distance = squared_distance(queries, query, references, order[place])
                    keep_if_nearer(found, distances, counts, radii, query, order[place], distance)
                if radii[query] < radius:
                    limit = _limit(radii[query], scale, error)
                    limits[query // LANES, query % LANES] = thoroughness * limit
                    bars[query] = (norms[query] - limit) / 2 - 2
