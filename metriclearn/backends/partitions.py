"""Labelled rows that are read one partition at a time, from an array, a file or a Dask cluster."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from metriclearn._lazy import (
    UNSTEADY,
    check_matched,
    is_lazy,
    partitions_of,
    unordered_hashes,
    without_size_warning,
)
from metriclearn._optional import require
from metriclearn._threads import Workers, row_blocks, start_workers
from metriclearn._typing import Array, Samples
from metriclearn._validation import check_complete, encode_labels, read_labels

Outcome = TypeVar("Outcome")
# An array is cut into partitions of at most about this many numbers.
PARTITION_ENTRIES = 2**21
# Outcomes are merged this many at a time, on threads and on Dask, which bounds their memory.
WAVE, FAN_IN = 64, 8


class Partition(NamedTuple):
    """Some consecutive rows, with the codes of their classes."""

    first: int
    rows: Samples
    codes: Array


def _checked(rows: Any) -> Samples:
    # Float32 stays as it is, which halves what travels.
    types = [np.float64] if sparse.issparse(rows) else [np.float64, np.float32]
    rows = check_array(check_complete(rows), "csr", dtype=types, ensure_min_samples=0)
    return sparse.csr_array(rows, copy=True) if sparse.issparse(rows) else rows


class ChangedPartitionError(ValueError):
    """A partition was computed again, and differs from its first reading."""


def _checksum(rows: Samples, names: Array, codes: Array) -> int:
    arrays = [rows.data, rows.indices, rows.indptr] if sparse.issparse(rows) else [rows]
    checksum = zlib.crc32(repr(names.tolist()).encode())
    for array in (*arrays, codes):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def _first_reading(labels: Any, rows: Any = None) -> tuple[Array, Array, int | None]:
    """Return a partition's classes and their sizes, and a checksum if it has rows to check."""
    names, codes = read_labels(labels)
    checksum = None if rows is None else _checksum(_checked(rows), names, codes)
    return names.astype(object), np.bincount(codes, minlength=len(names)), checksum


def _run(
    task: Callable[[Partition, Any], Outcome], names: Array, rows: Any, labels: Any, given: Any
) -> Outcome:
    first, checksum, argument = given
    rows = _checked(rows)
    own_names, codes = read_labels(labels, rows.shape[0])
    if checksum is not None and checksum != _checksum(rows, own_names, codes):
        raise ChangedPartitionError(UNSTEADY)
    codes = np.searchsorted(names, own_names.astype(object))[codes]
    with start_workers(1):
        return task(Partition(first, rows, codes), argument)


class Partitions:
    """Rows and labels on which tasks run where the data lies, so that only results travel.

    Dask collections are computed again for each task, so the workers need not hold them, and Dask
    can redo the part of a worker that is lost. A partition that then differs raises
    :class:`ChangedPartitionError`, after which :meth:`persist` allows a new start.
    """

    def __init__(self, X: Any, y: Any, on_dask: bool, workers: Workers) -> None:
        self._workers, self._on_dask = workers, on_dask or is_lazy(X)
        self._is_lazy, self._is_positional = is_lazy(X), not is_lazy(y)
        if self._on_dask:
            self._dask = require("dask", "dask")
        self._rows, self._labels = self._cut_lazy(X, y) if is_lazy(X) else self._cut_array(X, y)
        self._read()

    def persist(self) -> None:
        """Keep one computation of the rows and their labels, and describe that from now on."""
        if self._is_positional:
            raise ValueError(UNSTEADY)

        def hashes() -> Array:
            return np.sum(self._each(unordered_hashes, self._rows, self._labels), axis=0)

        before = hashes()
        self._rows, self._labels = self._dask.persist(self._rows, self._labels)
        check_matched(before, hashes(), False)
        self._read()

    def _read(self) -> None:
        found = self._each(_first_reading, self._labels, *[self._rows] * self._is_lazy)
        names, counts, self._checksums = zip(*found, strict=True)
        self._names, classes = encode_labels(np.concatenate(names))
        self.sizes = np.array([each.sum() for each in counts], np.int64)
        self.starts = np.cumsum(self.sizes) - self.sizes
        # A cell is the rows of one class in one partition.
        self.cell_classes, self.cell_sizes = classes, np.concatenate(counts)
        self.class_sizes = np.bincount(self.cell_classes, self.cell_sizes)
        self.cell_partitions = np.repeat(np.arange(len(found)), list(map(len, names)))

    def _cut_array(self, X: Any, y: Any) -> tuple[list[Any], list[Any]]:
        if not (type(X) in (np.ndarray, np.memmap) and X.ndim == 2):
            X = _checked(X)
        n_rows, n_features = X.shape
        self.n_features = n_features
        codes = encode_labels(y, n_rows)[1]
        # Very wide sparse rows are mapped to few columns, and a partition has a cost per feature.
        is_thin = sparse.issparse(X) and n_features > 4096
        width = 128 + X.nnz // n_rows if is_thin else n_features
        blocks = row_blocks(n_rows, max(2048, min(n_rows // 8 + 1, PARTITION_ENTRIES // width)))
        rows, labels = ([values[block] for block in blocks] for values in (X, codes))
        if self._on_dask:
            rows, labels = self._sent_once(rows), self._sent_once(labels)
        return rows, labels

    def _cut_lazy(self, X: Any, y: Any) -> tuple[list[Any], list[Any]]:
        rows, self.n_features = partitions_of(X), X.shape[1]
        if not is_lazy(y):
            ends = np.cumsum(self._each(len, rows))
            return rows, self._sent_once(np.split(encode_labels(y, ends[-1])[1], ends[:-1]))
        if all(hasattr(each, "chunks") for each in (X, y)) and y.shape[0] == X.shape[0]:
            y = y.rechunk({0: X.chunks[0]})
        if len(labels := partitions_of(y)) != len(rows):
            raise ValueError(
                f"X has {len(rows)} partitions and y has {len(labels)}. Take both from one "
                "collection, or compute y."
            )
        return rows, labels

    def _opaque(self, value: Any) -> Any:
        """Wrap a value so that Dask sends it once, and neither hashes nor searches it."""
        is_delayed = hasattr(value, "__dask_graph__")
        return value if is_delayed else self._dask.delayed(value, traverse=False)

    def _sent_once(self, parts: list[Any]) -> list[Any]:
        """Keep parts on the workers. Unlike scattered data, Dask can restore them after a loss."""
        with without_size_warning():
            return list(self._dask.persist(*map(self._opaque, parts)))

    def _each(
        self,
        task: Callable[..., Outcome],
        *columns: Sequence[Any],
        merge: Callable[[list[Outcome]], Outcome] | None = None,
    ) -> list[Outcome]:
        calls = list(zip(*columns, strict=True))
        if not self._on_dask:
            outcomes: list[Outcome] = []
            for wave in row_blocks(len(calls), WAVE):
                outcomes += self._workers.map(lambda arguments: task(*arguments), calls[wave])
                outcomes = [merge(outcomes)] if merge else outcomes
            return outcomes
        shared, call = self._opaque(_Task(task)), self._dask.delayed(_Task.call)
        lazy = [call(shared, *map(self._opaque, arguments)) for arguments in calls]
        while merge and len(lazy) > 1:
            shared = self._opaque(_Task(merge))
            lazy = [call(shared, lazy[group]) for group in row_blocks(len(lazy), FAN_IN)]
        with without_size_warning():
            return list(self._dask.compute(*lazy))

    def map(
        self,
        task: Callable[[Partition, Any], Outcome],
        arguments: dict[int, Any],
        merge: Callable[[list[Outcome]], Outcome] | None = None,
    ) -> list[Outcome]:
        """Call the task on each partition that has an argument, in the order of the arguments.

        ``merge``, which must be associative, reduces the outcomes to one where they arise.
        """
        given = [(int(self.starts[n]), self._checksums[n], each) for n, each in arguments.items()]
        rows, labels = ([parts[n] for n in arguments] for parts in (self._rows, self._labels))
        return self._each(partial(_run, task, self._names), rows, labels, given, merge=merge)

    def by_partition(self, row_numbers: Array) -> dict[int, Array]:
        """Split sorted row numbers into positions within each partition that has any rows."""
        parts = np.split(row_numbers, np.searchsorted(row_numbers, self.starts[1:]))
        return {int(n): parts[n] - self.starts[n] for n in np.flatnonzero(self.sizes)}


class _Task:
    """A function with its bound arguments, as one value in a Dask graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def call(self, *arguments: Any) -> Any:
        return self._function(*arguments)
