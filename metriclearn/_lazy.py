"""Dask collections, whose partitions may hold other rows, or another order, at each computation.

A ``merge`` or a ``shuffle`` that is not persisted orders its rows as its tasks happen to finish.
So columns that belong together are computed by one graph, and nothing relies on a second reading.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from scipy import sparse

from metriclearn._linalg import content_keys
from metriclearn._optional import require
from metriclearn._typing import Array

UNSTEADY = (
    "A Dask collection gives its rows in another order each time that it is computed, as after a "
    "merge or a shuffle, so they cannot be matched with their labels or row numbers. Call "
    "frame = frame.persist() first, and take every argument from that frame."
)


def is_lazy(values: Any) -> bool:
    """Say whether these are the rows of a Dask array, frame or series."""
    return hasattr(values, "__dask_graph__") and getattr(values, "ndim", 0) > 0


def partitions_of(values: Any) -> list[Any]:
    """Return a delayed value for each run of whole rows."""
    if hasattr(values, "chunks"):
        values = values.rechunk(dict.fromkeys(range(1, values.ndim), -1))
    # The optimiser would give X and y a shuffle each, and may merge their partitions differently.
    parts = values.to_delayed(optimize_graph=False)
    return parts if isinstance(parts, list) else list(parts.ravel())


def unordered_hashes(*columns: Any) -> Array:
    """Hash the rows of each column, and last their combinations, into sums that ignore order."""
    pandas = require("pandas", "dask")

    def of_rows(values: Any) -> Array:
        if sparse.issparse(values):
            values = content_keys(values)
        elif isinstance(values, np.ndarray) and values.ndim > 2:
            values = values.reshape(len(values), np.prod(values.shape[1:]))
        return pandas.util.hash_pandas_object(pandas.DataFrame(values), index=False).to_numpy()

    hashes = np.column_stack([of_rows(column) for column in columns])
    return np.append(hashes.sum(axis=0), of_rows(hashes).sum())


def check_matched(first: Array, second: Array, is_positional: bool) -> None:
    """Compare the ``unordered_hashes`` of two readings, and refuse columns that part ways.

    Random contents are no sign of that, unless they have to match something that stays put.
    """
    if first[-1] != second[-1] and (is_positional or (first[:-1] == second[:-1]).all()):
        raise ValueError(UNSTEADY)


def _joined(parts: list[Any]) -> Any:
    if sparse.issparse(parts[0]):
        return sparse.vstack(parts, format="csr")
    if isinstance(parts[0], np.ndarray):
        return (np.ma if np.ma.isMaskedArray(parts[0]) else np).concatenate(parts)
    return require("pandas", "dask").concat(parts)


def in_memory(
    *columns: Any, is_positional: bool = False, mapping: Callable[[Any], Any] | None = None
) -> list[Any]:
    """Compute the lazy ones among columns that have an entry for each row, or are None.

    ``is_positional`` says that row numbers refer to them, and ``mapping`` is applied to each
    partition of a lazy first column.
    """
    lazy = {place: partitions_of(each) for place, each in enumerate(columns) if is_lazy(each)}
    if not lazy:
        return list(columns)
    dask = require("dask", "dask")
    if mapping is not None and 0 in lazy:
        lazy[0] = [dask.delayed(mapping)(part) for part in lazy[0]]
    is_positional |= sum(each is not None for each in columns) > len(lazy)

    def read() -> list[Any]:
        return [_joined(parts) for parts in dask.compute(*lazy.values())]

    def hashes(found: list[Any]) -> Array:
        return unordered_hashes(*found, *[np.arange(found[0].shape[0])] * is_positional)

    found = read()
    # The caller names columns of unequal lengths.
    if len(lazy) + is_positional > 1 and len({each.shape[0] for each in found}) == 1:
        check_matched(hashes(found), hashes(read()), is_positional)
    computed = dict(zip(lazy, found, strict=True))
    return [computed.get(place, each) for place, each in enumerate(columns)]


def in_fixed_order(values: Any) -> Any:
    """Compute a collection to which row numbers refer, or refuse it if its order changes."""
    return in_memory(values, is_positional=True)[0]


def check_repeats(values: Any) -> None:
    """Refuse a collection whose rows change places, without holding it in memory."""
    dask = require("dask", "dask")

    def with_places(part: Any) -> Array:
        return unordered_hashes(part, np.arange(part.shape[0]))

    hashes = [dask.delayed(with_places)(part) for part in partitions_of(values)]
    if not np.array_equal(dask.compute(*hashes), dask.compute(*hashes)):
        raise ValueError(UNSTEADY)


def without_size_warning() -> Any:
    """Return a context in which data goes to a cluster inside tasks, which is done on purpose."""
    if "distributed" not in sys.modules:  # no cluster, and leaving would delete its defaults
        return nullcontext()
    threshold = {"distributed.admin.large-graph-warning-threshold": "1 PB"}
    return require("dask", "dask").config.set(threshold)
