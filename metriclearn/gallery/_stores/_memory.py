"""The store that keeps its rows in this process's memory."""

from typing import Any

import numpy as np

from metriclearn._typing import Array
from metriclearn.gallery._calibration import Calibration
from metriclearn.gallery._stores._base import Header, Neighbors, Query, Rows, Store
from metriclearn.gallery._stores._hnsw import BULK_ROWS, Graph
from metriclearn.gallery._stores._id_map import IdMap


class MemoryStore(Store):
    """A store whose state is one immutable snapshot, so that exact searches take no lock."""

    def __init__(self, index: str, ef_search: Any) -> None:
        super().__init__()
        self._state = Header(), IdMap()
        self._graph = Graph(ef_search) if index == "hnsw" else None

    @property
    def ef_search(self) -> int | None:
        return self._graph.ef_search if self._graph else None

    def header(self) -> Header:
        return self._state[0]

    def identities(self) -> list[Any]:
        return list(dict.fromkeys(name for rows in self.rows() for name in rows.ids))

    def enrolled(self, ids: Array) -> set[Any]:
        return {name for rows in self.rows(ids) for name in rows.ids}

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

    def add(self, rows: Rows, fingerprint: str) -> None:
        with self._lock:
            before, id_map = self._state
            header = self.header_after(before, rows, fingerprint)
            id_map = id_map.plus(rows, np.arange(before.n_added, header.n_added))
            if self._graph and len(rows.ids) >= BULK_ROWS:
                self._graph.follow(id_map)
            self._state = header, id_map

    def remove(self, ids: Array) -> None:
        with self._lock:
            header, id_map = self._state
            self.check_enrolled(ids)
            keys = np.array([key for _, keys in id_map.rows_of(ids) for key in keys])
            id_map = id_map.without(keys)
            if self._graph and not self._graph.is_empty:
                self._graph.follow(id_map)
            self._state = header.minus(len(keys), len(set(ids))), id_map

    def set_calibration(self, calibration: Calibration) -> None:
        with self._lock:
            header, id_map = self._state
            self._state = header.calibrated(calibration, len(self.identities())), id_map
