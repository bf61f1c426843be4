"""Labelled rows that are read one partition at a time, from an array, a file or a Dask cluster."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from metriclearn._optional import require
from metriclearn._threads import Workers, row_blocks, start_workers
from metriclearn._typing import Array, Samples
from metriclearn._validation import check_complete, encode_labels, read_labels
from metriclearn.base import is_lazy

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


def _count_classes(labels: Any) -> tuple[Array, Array]:
    names, codes = read_labels(labels)
    return names.astype(object), np.bincount(codes, minlength=len(names))


def _run(
    task: Callable[[Partition, Any], Outcome], names: Array, rows: Any, labels: Any, given: Any
) -> Outcome:
    first, argument = given
    rows = _checked(rows)
    own_names, codes = read_labels(labels, rows.shape[0])
    codes = np.searchsorted(names, own_names.astype(object))[codes]
    with start_workers(1):
        return task(Partition(first, rows, codes), argument)


def _delayed_parts(values: Any) -> list[Any]:
    whole_rows = (
        values.rechunk({1: -1}) if hasattr(values, "chunks") and values.ndim > 1 else values
    )
    # The optimiser may merge partitions, and differently for the rows and for the labels.
    parts = whole_rows.to_delayed(optimize_graph=False)
    return parts if isinstance(parts, list) else list(parts.ravel())


def _submitted(submit: Callable[..., Any], lazy: list[Any]) -> list[Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return list(submit(*lazy))


class Partitions:
    """Rows and labels on which tasks run where the data lies, so that only results travel.

    Dask collections are computed again for each task unless the user has persisted them. So the
    workers need not hold them, and Dask can redo the part of a worker that is lost.
    """

    def __init__(self, X: Any, y: Any, on_dask: bool, workers: Workers) -> None:
        self._workers, self._on_dask = workers, on_dask or is_lazy(X)
        if self._on_dask:
            self._dask = require("dask", "dask")
        self._rows, self._labels = self._cut_lazy(X, y) if is_lazy(X) else self._cut_array(X, y)
        found = self._each(_count_classes, self._labels)
        self._names, classes = encode_labels(np.concatenate([names for names, _ in found]))
        self.sizes = np.array([counts.sum() for _, counts in found], np.int64)
        self.starts = np.cumsum(self.sizes) - self.sizes
        # A cell is the rows of one class in one partition.
        self.cell_classes, self.cell_sizes = classes, np.concatenate([n for _, n in found])
        self.class_sizes = np.bincount(self.cell_classes, self.cell_sizes)
        self.cell_partitions = np.repeat(np.arange(len(found)), [len(n) for _, n in found])

    def _cut_array(self, X: Any, y: Any) -> tuple[list[Any], list[Any]]:
        if not (type(X) in (np.ndarray, np.memmap) and X.ndim == 2):
            X = _checked(X)
        n_rows, n_features = X.shape
        self.n_features = n_features
        codes = encode_labels(y, n_rows)[1]
        blocks = row_blocks(
            n_rows, max(2048, min(n_rows // 8 + 1, PARTITION_ENTRIES // n_features))
        )
        rows, labels = ([values[block] for block in blocks] for values in (X, codes))
        if self._on_dask:
            rows, labels = self._sent_once(rows), self._sent_once(labels)
        return rows, labels

    def _cut_lazy(self, X: Any, y: Any) -> tuple[list[Any], list[Any]]:
        rows, self.n_features = _delayed_parts(X), X.shape[1]
        if not hasattr(y, "__dask_graph__"):
            ends = np.cumsum(self._each(len, rows))
            return rows, self._sent_once(np.split(encode_labels(y, ends[-1])[1], ends[:-1]))
        if all(hasattr(each, "chunks") for each in (X, y)) and y.shape[0] == X.shape[0]:
            y = y.rechunk({0: X.chunks[0]})
        if len(labels := _delayed_parts(y)) != len(rows):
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
        return _submitted(self._dask.persist, [self._opaque(part) for part in parts])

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
        return _submitted(self._dask.compute, lazy)

    def map(
        self,
        task: Callable[[Partition, Any], Outcome],
        arguments: dict[int, Any],
        merge: Callable[[list[Outcome]], Outcome] | None = None,
    ) -> list[Outcome]:
        """Call the task on each partition that has an argument, in the order of the arguments.

        ``merge``, which must be associative, reduces the outcomes to one where they arise.
        """
        given = [(int(self.starts[number]), argument) for number, argument in arguments.items()]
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
