"""This kernel ranks the candidates of an approximate search by their exact distances.

The rows lie in many arrays, which it reaches by address: passing a list of arrays to Numba would
take longer than the search itself.
"""

from typing import Any

import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from metriclearn._kernels._compile import kernel
from metriclearn._typing import Array


@intrinsic
def _pointer(_: Any, address: Any, like: Any) -> Any:
    """Turn an address into a pointer to numbers of the same type as those of ``like``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.int64, like), emit


@kernel
def rank_candidates(
    queries: Array, nodes: Array, keys: Array, common: Array, blocks: Array, like: Array, k: int
) -> tuple[Array, Array, bool]:
    """Return the distances of each query's k nearest candidates, and a list of their (block, row).

    Query q's candidates are ``keys[nodes[q]]`` and ``common``, less the negative nodes and the keys
    that no block holds. A column of ``blocks`` is a block's first key, its size, and the addresses
    of its rising keys and of its rows, which have the dtype and width of ``like``. Ties go to the
    lower key. A query with fewer than k candidates of its own gets no common ones, and infinite
    distances in their place. The last result says whether no query is such.
    """
    distances = np.full((len(queries), k), np.inf)
    places = np.zeros((len(queries), k, 2), np.int64)
    is_full = True
    for query in range(len(queries)):
        count = 0
        for number in range(nodes.shape[1] + len(common)):
            if number < nodes.shape[1]:
                key = keys[nodes[query, number]] if nodes[query, number] >= 0 else -1
            elif count < k:
                break
            else:
                key = common[number - nodes.shape[1]]
            if key < blocks[0, 0]:
                continue
            block = np.searchsorted(blocks[0], key, side="right") - 1
            row, size = key - blocks[0, block], blocks[1, block]
            own_keys = carray(_pointer(blocks[2, block], keys), size)
            if row >= size or own_keys[row] != key:
                row = np.searchsorted(own_keys, key)
                if row == size or own_keys[row] != key:
                    continue
            rows, total = carray(_pointer(blocks[3, block], like), (size, like.shape[1])), 0.0
            for column in range(queries.shape[1]):
                total += (np.float64(rows[row, column]) - np.float64(queries[query, column])) ** 2
            # Candidates come nearly sorted, so an insertion seldom moves any.
            entry, slot = (np.sqrt(total), block, row), count
            while slot > 0:
                place = places[query, slot - 1]
                earlier = distances[query, slot - 1], place[0], place[1]
                if earlier < entry:
                    break
                if slot < k:
                    distances[query, slot], places[query, slot, 0], places[query, slot, 1] = earlier
                slot -= 1
            if slot < k:
                distances[query, slot], places[query, slot, 0], places[query, slot, 1] = entry
                count = min(count + 1, k)
        is_full &= count == k
    return distances, places.reshape(-1, 2), is_full
