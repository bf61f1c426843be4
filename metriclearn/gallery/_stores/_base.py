"""The interface that every store implements, and the values that pass through it."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from metriclearn._typing import Array
from metriclearn.gallery._calibration import Calibration
from metriclearn.gallery._fingerprint import NO_MODEL, is_same_model
from metriclearn.gallery._metadata import Where


class Rows(NamedTuple):
    """Embeddings of shape (n, width), with an id and a dict of metadata for each."""

    embeddings: Array
    ids: Array
    metadata: Array

    def take(self, rows: Array | slice) -> "Rows":
        return Rows(self.embeddings[rows], self.ids[rows], self.metadata[rows])


class Query(NamedTuple):
    """A request for the k nearest rows that pass a filter, from the model with this fingerprint."""

    embeddings: Array
    fingerprint: str
    k: int
    where: Where
    n_jobs: int | None
    with_metadata: bool  # without which a store may leave the neighbours' metadata as None


class Neighbors(NamedTuple):
    """Arrays of shape (n_queries, k), nearest first. k is less if too few rows pass the filter."""

    ids: Array
    distances: Array
    metadata: Array

    @classmethod
    def none(cls, n_queries: int, k: int) -> "Neighbors":
        shape = n_queries, k
        return cls(np.empty(shape, object), np.full(shape, np.inf), np.empty(shape, object))

    def put(self, rows: Any, found: "Neighbors") -> None:
        for whole, part in zip(self, found, strict=True):
            whole[rows] = part


class Header(NamedTuple):
    """What a store knows besides its rows. It changes in the same transaction as they do.

    Each row has a key, which is the number of rows that were ever added before it.
    """

    size: int = 0
    n_added: int = 0
    width: int = 0
    fingerprint: str = ""
    calibration: Calibration | None = None
    n_ids: int = 0  # which is kept up only while there is a calibration

    @property
    def threshold(self) -> float | None:
        return self.calibration.threshold(self.size, self.n_ids) if self.calibration else None

    def check(self, fingerprint: str, embeddings: Array | None = None) -> None:
        """Refuse a model, or embeddings, that cannot be compared with the stored ones."""
        if self.size and not is_same_model(fingerprint, self.fingerprint):
            raise ValueError(
                "The gallery was enrolled with another model, or its model has been fitted again "
                "or changed since. Their embeddings cannot be compared. Use the original model, "
                "or enrol again in a new or emptied gallery."
            )
        if self.size and embeddings is not None and embeddings.shape[1] != self.width:
            raise ValueError(
                f"The gallery holds embeddings of {self.width} numbers, "
                f"but these have {embeddings.shape[1]}."
            )

    def minus(self, n_rows: int, n_ids: int) -> "Header":
        header = self._replace(size=self.size - n_rows, n_ids=max(0, self.n_ids - n_ids))
        # Nothing would show that the next embeddings come from another model.
        forgets = header.size == 0 and self.fingerprint == NO_MODEL
        return header._replace(calibration=None) if forgets else header

    def calibrated(self, calibration: Calibration, n_ids: int) -> "Header":
        counted = calibration._replace(n_ids=calibration.n_ids or n_ids)
        return self._replace(calibration=counted, n_ids=n_ids)


class Store(ABC):
    """A collection of rows. Each method is atomic, and any thread may call it."""

    url: str | None = None  # which names the same store from any folder, and holds no password

    def __init__(self) -> None:
        self._lock = threading.RLock()
        with _registry_lock:
            _stores.add(self)

    def header_after(self, before: Header, rows: Rows, fingerprint: str) -> Header:
        """Check new rows and count them. An empty store takes any model, and forgets the last."""
        before.check(fingerprint, rows.embeddings)
        count, width = rows.embeddings.shape
        is_same = width == before.width and is_same_model(fingerprint, before.fingerprint)
        kept = before if is_same else Header()
        return Header(
            before.size + count,
            before.n_added + count,
            width,
            # The first outputs stay on record, so that a model cannot drift away in small steps.
            kept.fingerprint if ":" in kept.fingerprint else fingerprint,
            kept.calibration,
            kept.n_ids + len(set(rows.ids) - self.enrolled(rows.ids)) if kept.calibration else 0,
        )

    def check_enrolled(self, ids: Array) -> None:
        enrolled = self.enrolled(ids)
        for name in ids:
            if name not in enrolled:
                raise ValueError(f"{name!r:.60} is not enrolled, so nothing was removed.")

    @property
    @abstractmethod
    def ef_search(self) -> int | None:
        """How many candidates an approximate search keeps, or None while searches are exact."""

    @abstractmethod
    def header(self) -> Header:
        """Return the current header."""

    @abstractmethod
    def identities(self) -> list[Any]:
        """Return each id once, in the order of enrolment."""

    @abstractmethod
    def enrolled(self, ids: Array) -> set[Any]:
        """Return those of the ids that have a row."""

    @abstractmethod
    def rows(self, ids: Array | None = None) -> list[Rows]:
        """Return blocks of the rows of these ids, or of all rows in the order of enrolment."""

    @abstractmethod
    def search(self, query: Query) -> Neighbors:
        """Find the nearest rows, with exact distances. Ties go to the earlier enrolment."""

    @abstractmethod
    def add(self, rows: Rows, fingerprint: str) -> None:
        """Append rows, or none of them if the call raises."""

    @abstractmethod
    def remove(self, ids: Array) -> None:
        """Erase the rows of these ids, or nothing if one of them has no row."""

    @abstractmethod
    def set_calibration(self, calibration: Calibration) -> None:
        """Record the outcome of a calibration."""

    def close(self) -> None:
        """Release any connection. A later call opens it again."""
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:  # noqa: B027
        """Close the connection, if this kind of store has one."""


# A lock or a connection must not cross a fork. So each store is paused, and reconnects on use.
_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_registry_lock, _paused = threading.Lock(), list[Store]()


def _before_fork() -> None:
    _registry_lock.acquire()
    for store in list(_stores):
        store._lock.acquire()
        _paused.append(store)
        store._disconnect()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


def origin_for(embeddings: Array) -> Array:
    """Choose a point to subtract before a cast to float32, so that an offset costs no precision.

    It is rounded so coarsely that it keeps no trace of the rows, and is usually zero.
    """
    return 1024 * np.round(embeddings.mean(axis=0, dtype=np.float64) / 1024)


def coarse(embeddings: Array, origin: Array) -> Array:
    """Return the float32 copy that an index searches. Clipping only ever shortens a distance."""
    return np.minimum(np.maximum(embeddings - origin, -1e15), 1e15).astype(np.float32, order="C")
