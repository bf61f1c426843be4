"""These loops search for exact nearest neighbours.

A matrix product rules most references out, and the others are measured directly.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from metriclearn._kernels._compile import inlined, kernel
from metriclearn._typing import Array

LANES = 64


def broadcast(builder: Any, value: Any, width: int = LANES) -> Any:
    """Emit a vector that holds one value in every lane."""
    one = builder.insert_element(ir.VectorType(value.type, width)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), width)(None))


@intrinsic
def _lanes_above(_: Any, scores: Any, row: Any, start: Any, bar: Any) -> Any:
    """Return a mask whose bit b is set if ``scores[row, start + b] > bar``.

    It is written in LLVM IR because LLVM does not vectorise this comparison by itself.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(scores)(context, builder, arguments[0])
        first = cgutils.get_item_pointer(context, builder, scores, array, arguments[1:3])
        vector = ir.VectorType(context.get_value_type(scores.dtype), LANES)
        values = builder.load(builder.bitcast(first, vector.as_pointer()), align=4)
        bars = broadcast(builder, arguments[3])
        return builder.bitcast(builder.fcmp_ordered(">", values, bars), ir.IntType(LANES))

    return types.int64(scores, types.intp, types.intp, scores.dtype), emit


@intrinsic
def lowest_lane(_: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit


@inlined
def squared_distance(A: Array, a: int, B: Array, b: int) -> float:
    total = 0.0
    for column in range(A.shape[1]):
        difference = np.float64(A[a, column]) - np.float64(B[b, column])
        total += difference * difference
    return total


@inlined
def _is_farther(value: float, index: int, other_value: float, other_index: int) -> bool:
    return (value > other_value) | ((value == other_value) & (index > other_index))


@inlined
def keep_if_nearer(
    found: Array, distances: Array, counts: Array, radii: Array, row: int, index: int, value: float
) -> None:
    """Offer a reference to a row's max-heap, in which the lower index wins a tie.

    A full heap drops its farthest entry, and its radius shrinks to the farthest that is left.
    """
    slot, size = counts[row], found.shape[1]
    if slot < size:
        if value >= radii[row]:
            return
        counts[row] += 1
        while slot > 0:
            parent = (slot - 1) >> 1
            if _is_farther(distances[row, parent], found[row, parent], value, index):
                break
            found[row, slot], distances[row, slot] = found[row, parent], distances[row, parent]
            slot = parent
    else:
        if _is_farther(value, index, distances[row, 0], found[row, 0]):
            return
        slot = 0
        while 2 * slot + 1 < size:
            child, other = 2 * slot + 1, 2 * slot + 2
            if other < size:
                child += _is_farther(
                    distances[row, other],
                    found[row, other],
                    distances[row, child],
                    found[row, child],
                )
            if _is_farther(value, index, distances[row, child], found[row, child]):
                break
            found[row, slot], distances[row, slot] = found[row, child], distances[row, child]
            slot = child
    found[row, slot], distances[row, slot] = index, value
    if counts[row] == size:
        radii[row] = distances[row, 0]


@kernel
def nearest_within(
    queries: Array,
    references: Array,
    first_index: int,
    probes: Array,
    tiles: Array,
    transposed: bool,
    half_norms: Array,
    half_scale: float,
    skipped: Array,
    scores: Array,
    found: Array,
    distances: Array,
    counts: Array,
    radii: Array,
) -> None:
    """Fill each query's heap with its nearest references at a squared distance below its radius.

    ``half_norms[q] - (probes @ tiles[t])[q, c]`` must not exceed ``half_scale`` times the squared
    distance to reference c of tile t, where ``transposed`` says to take ``tiles[t].T``. References
    in ``range(*skipped[q])`` are left out, and the others are numbered from ``first_index``.
    A full heap's radius shrinks, in place, to its farthest entry.
    """
    width = scores.shape[1]
    all_skip_from, all_skip_to = 0, len(references)
    for query in range(len(queries)):
        all_skip_from = max(all_skip_from, skipped[query, 0])
        all_skip_to = min(all_skip_to, skipped[query, 1])

    for tile in range(len(tiles)):
        first = tile * width
        if all_skip_from <= first and first + width <= all_skip_to:
            continue
        if transposed:
            np.dot(probes, tiles[tile].T, scores)
        else:
            np.dot(probes, tiles[tile], scores)
        for query in range(len(queries)):
            bar = half_norms[query] - half_scale * radii[query]
            for start in range(0, width, LANES):
                lanes = _lanes_above(scores, query, start, bar)
                while lanes != 0:
                    column = start + lowest_lane(lanes)
                    lanes &= lanes - 1
                    index = first + column
                    if index >= len(references) or scores[query, column] < bar:
                        continue
                    if skipped[query, 0] <= index < skipped[query, 1]:
                        continue
                    distance = squared_distance(queries, query, references, index)
                    index += first_index
                    keep_if_nearer(found, distances, counts, radii, query, index, distance)
                    bar = half_norms[query] - half_scale * radii[query]
