"""The store that keeps its rows in this process's memory."""

import threading
from typing import Any

import numpy as np

from metriclearn._typing import Array
from metriclearn.gallery._stores._base import (
    Header,
    Neighbors,
    Query,
    Rows,
    Store,
    check_enrolled,
)
from metriclearn.gallery._stores._hnsw import BULK_ROWS, Graph
from metriclearn.gallery._stores._id_map import IdMap


class MemoryStore(Store):
    """A store whose state is one immutable snapshot, so that exact searches take no lock."""

    def __init__(self, index: str, ef_search: Any) -> None:
        self._state, self._lock = (Header(), IdMap()), threading.Lock()
        self._graph = Graph(ef_search) if index == "hnsw" else None

    @property
    def ef_search(self) -> int | None:
        return self._graph.ef_search if self._graph else None

    def header(self) -> Header:
        return self._state[0]

    def identities(self) -> list[Any]:
        return list(dict.fromkeys(name for rows in self.rows() for name in rows.ids))

    def rows(self, ids: Array | None = None) -> list[Rows]:
        _, id_map = self._state
        return [rows for rows, _ in (id_map.rows_from(0) if ids is None else id_map.rows_of(ids))]

    def search(self, query: Query) -> Neighbors:
        if self._graph is None:
            header, id_map = self._state
            header.check(query.fingerprint, query.embeddings)
            return id_map.search(query.embeddings, query.k, query.where, query.n_jobs)
        with self._lock:
            header, id_map = self._state
            header.check(query.fingerprint, query.embeddings)
            return self._graph.search(id_map, query)

    def add(self, rows: Rows, fingerprint: str) -> Header:
        with self._lock:
            before, id_map = self._state
            header = before.plus(rows, fingerprint)
            id_map = id_map.plus(rows, np.arange(before.n_added, header.n_added))
            self._state = header, id_map
            if self._graph and len(rows.ids) >= BULK_ROWS:
                self._graph.follow(id_map)
        return header

    def remove(self, ids: Array) -> None:
        with self._lock:
            header, id_map = self._state
            blocks = list(id_map.rows_of(ids))
            check_enrolled(ids, {name for rows, _ in blocks for name in rows.ids})
            id_map = id_map.without(np.array([key for _, keys in blocks for key in keys]))
            self._state = header._replace(size=id_map.size), id_map
            if self._graph and not self._graph.is_empty:
                self._graph.follow(id_map)

    def set_threshold(self, threshold: float, calibrated_size: int) -> None:
        with self._lock:
            header, id_map = self._state
            header = header._replace(threshold=threshold, calibrated_size=calibrated_size)
            self._state = header, id_map

    def close(self) -> None:
        pass
