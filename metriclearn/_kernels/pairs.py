"""These loops run over pairs of rows, stored as a compressed list of partners for each row.

Row ``first + r`` is paired with ``partners[starts[r]:starts[r + 1]]``. Points are padded with zero
columns to a multiple of ``LANES``, so that every loop runs on whole vectors.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from metriclearn._kernels._compile import kernel
from metriclearn._typing import Array

LANES = 8
_FLAGS = ("reassoc", "contract", "nsz")


def _row_vectors(context: Any, builder: Any, kind: Any, array: Any, row: Any) -> tuple[Any, Any]:
    """Return a pointer to one row as SIMD vectors, and the number of those vectors."""
    view = context.make_array(kind)(context, builder, array)
    first = cgutils.get_item_pointer(context, builder, kind, view, [row, row.type(0)])
    vector = ir.VectorType(context.get_value_type(kind.dtype), LANES)
    n_vectors = builder.udiv(builder.extract_value(view.shape, 1), row.type(LANES))
    return builder.bitcast(first, vector.as_pointer()), n_vectors


@intrinsic
def _squared_distance(_: Any, points: Any, a: Any, b: Any) -> Any:
    """Compute the squared distance between rows a and b with SIMD instructions.

    LLVM's own vectoriser leaves rows shorter than 32 numbers to scalar code.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, n_vectors = _row_vectors(context, builder, points, arguments[0], arguments[1])
        right, _ = _row_vectors(context, builder, points, arguments[0], arguments[2])
        sums = cgutils.alloca_once(builder, left.type.pointee)
        builder.store(left.type.pointee(None), sums)
        with cgutils.for_range(builder, n_vectors) as loop:
            u = builder.load(builder.gep(left, [loop.index]), align=4)
            v = builder.load(builder.gep(right, [loop.index]), align=4)
            difference = builder.fsub(u, v)
            square = builder.fmul(difference, difference, flags=_FLAGS)
            builder.store(builder.fadd(builder.load(sums), square, flags=_FLAGS), sums)
        folded, half = builder.load(sums), LANES // 2
        while half:
            upper = [(lane + half) % LANES for lane in range(LANES)]
            order = ir.VectorType(ir.IntType(32), LANES)(upper)
            folded = builder.fadd(folded, builder.shuffle_vector(folded, folded, order))
            half //= 2
        return builder.extract_element(folded, ir.IntType(32)(0))

    return points.dtype(points, types.intp, types.intp), emit


@intrinsic
def _add_multiple(_: Any, sums: Any, row: Any, factor: Any, points: Any, source: Any) -> Any:
    """Add ``factor * points[source]`` to ``sums[row]``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        into, n_vectors = _row_vectors(context, builder, sums, arguments[0], arguments[1])
        added, _ = _row_vectors(context, builder, points, arguments[3], arguments[4])
        one = builder.insert_element(into.type.pointee(None), arguments[2], ir.IntType(32)(0))
        factors = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), LANES)(None))
        with cgutils.for_range(builder, n_vectors) as loop:
            slot = builder.gep(into, [loop.index])
            values = builder.load(builder.gep(added, [loop.index]), align=4)
            product = builder.fmul(factors, values, flags=_FLAGS)
            builder.store(builder.fadd(builder.load(slot, align=4), product, flags=_FLAGS), slot, 4)
        return context.get_dummy_value()

    return types.void(sums, types.intp, points.dtype, points, types.intp), emit


@intrinsic
def _prefetch(_: Any, points: Any, row: Any) -> Any:
    """Prefetch a row, since partners lie too far apart for the processor to predict them."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors, n_vectors = _row_vectors(context, builder, points, *arguments)
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        per_line = n_vectors.type(512 // (LANES * points.dtype.bitwidth))
        with cgutils.for_range_slice(builder, n_vectors.type(0), n_vectors, per_line) as (at, _):
            line = builder.bitcast(builder.gep(vectors, [at]), cgutils.voidptr_t)
            builder.call(prefetch, [line, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(points, types.intp), emit


@kernel
def measure_pairs(points: Array, first: int, starts: Array, partners: Array, out: Array) -> None:
    """Write each pair's squared distance to ``out``."""
    last = len(partners) - 1
    for row in range(len(starts) - 1):
        for pair in range(starts[row], starts[row + 1]):
            if points.shape[1] > 32:
                _prefetch(points, partners[min(pair + 4, last)])
            out[pair] = _squared_distance(points, first + row, partners[pair])


@kernel
def gather_partners(
    points: Array,
    first: int,
    starts: Array,
    partners: Array,
    weights: Array,
    sums: Array,
    degrees: Array,
) -> None:
    """Set ``sums[r]`` to minus row r's weighted partners, and add the weights to both degrees."""
    last = len(partners) - 1
    for row in range(len(starts) - 1):
        for column in range(sums.shape[1]):
            sums[row, column] = 0
        degree = 0.0
        for pair in range(starts[row], starts[row + 1]):
            ahead = min(pair + 8, last)
            if points.shape[1] > 32 and weights[ahead] != 0:
                _prefetch(points, partners[ahead])
            weight = weights[pair]
            if weight != 0:
                _add_multiple(sums, row, -weight, points, partners[pair])
                degrees[partners[pair]] += weight
                degree += weight
        degrees[first + row] += degree


@kernel
def add_forces(
    points: Array, first: int, starts: Array, partners: Array, weights: Array, forces: Array
) -> None:
    """Add each pair's weighted difference to its row's force, and take it from its partner's."""
    for row in range(first, first + len(starts) - 1):
        for pair in range(starts[row - first], starts[row - first + 1]):
            weight, partner = weights[pair], partners[pair]
            if weight != 0:
                _add_multiple(forces, row, weight, points, row)
                _add_multiple(forces, row, -weight, points, partner)
                _add_multiple(forces, partner, weight, points, partner)
                _add_multiple(forces, partner, -weight, points, row)


@kernel
def sparse_product(starts: Array, columns: Array, values: Array, matrix: Array, out: Array) -> None:
    """Add compressed sparse rows times a padded matrix to ``out``, faster than SciPy does."""
    last = len(columns) - 1
    for row in range(len(out)):
        for entry in range(starts[row], starts[row + 1]):
            _prefetch(matrix, columns[min(entry + 4, last)])
            _add_multiple(out, row, values[entry], matrix, columns[entry])


@kernel
def add_own_share(points: Array, first: int, degrees: Array, sums: Array) -> None:
    """Add each row times half its degree, summed over the rows of ``degrees``, to ``sums``."""
    for row in range(len(sums)):
        degree = 0.0
        for block in range(len(degrees)):
            degree += degrees[block, first + row]
        _add_multiple(sums, row, 0.5 * degree, points, first + row)
