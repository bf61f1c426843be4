"""The interface that every store implements, and the values that pass through it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from metriclearn._typing import Array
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
    threshold: float | None = None
    calibrated_size: int | None = None

    def check(self, fingerprint: str, embeddings: Array | None = None) -> None:
        """Refuse a model, or embeddings, that cannot be compared with the stored ones."""
        if self.size and fingerprint != self.fingerprint:
            raise ValueError(
                "The gallery was enrolled with another model, or its model has been fitted again "
                f"since (fingerprint {self.fingerprint[:12]}, and now {fingerprint[:12]}). Their "
                "embeddings cannot be compared. Use the original model, or enrol again in a new "
                "or emptied gallery."
            )
        if self.size and embeddings is not None and embeddings.shape[1] != self.width:
            raise ValueError(
                f"The gallery holds embeddings of {self.width} numbers, "
                f"but these have {embeddings.shape[1]}."
            )

    def plus(self, rows: Rows, fingerprint: str) -> "Header":
        """Check new rows and count them. An empty store takes any model, and forgets the last."""
        self.check(fingerprint, rows.embeddings)
        count, width = rows.embeddings.shape
        is_same = (fingerprint, width) == (self.fingerprint, self.width)
        header = self if is_same else Header(width=width, fingerprint=fingerprint)
        return header._replace(size=self.size + count, n_added=self.n_added + count)


class Store(ABC):
    """A collection of rows. Each method is atomic, and any thread may call it."""

    url: str | None = None  # which reaches the same store from any process and folder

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
    def rows(self, ids: Array | None = None) -> list[Rows]:
        """Return blocks of the rows of these ids, or of all rows in the order of enrolment."""

    @abstractmethod
    def search(self, query: Query) -> Neighbors:
        """Find the nearest rows, with exact distances. Ties go to the earlier enrolment."""

    @abstractmethod
    def add(self, rows: Rows, fingerprint: str) -> Header:
        """Append rows, and return the new header."""

    @abstractmethod
    def remove(self, ids: Array) -> None:
        """Erase the rows of these ids, or nothing if one of them has no row."""

    @abstractmethod
    def set_threshold(self, threshold: float, calibrated_size: int) -> None:
        """Record the outcome of a calibration."""

    @abstractmethod
    def close(self) -> None:
        """Release any connection. A later call opens it again."""


def check_enrolled(ids: Array, enrolled: set[Any]) -> None:
    for name in ids:
        if name not in enrolled:
            raise ValueError(f"{name!r:.60} is not enrolled, so nothing was removed.")


def origin_for(embeddings: Array) -> Array:
    """Choose a point to subtract before a cast to float32, so that an offset costs no precision.

    It is rounded so coarsely that it keeps no trace of the rows, and is usually zero.
    """
    return 1024 * np.round(embeddings.mean(axis=0, dtype=np.float64) / 1024)


def coarse(embeddings: Array, origin: Array) -> Array:
    """Return the float32 copy that an index searches. Clipping only ever shortens a distance."""
    return np.minimum(np.maximum(embeddings - origin, -1e15), 1e15).astype(np.float32, order="C")
