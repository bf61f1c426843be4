"""The store in an SQLite file. Each process that searches it keeps a copy of its rows in memory."""

import io
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from metriclearn._typing import Array
from metriclearn.gallery._stores._base import Header, Neighbors, Query, Rows
from metriclearn.gallery._stores._hnsw import BULK_ROWS, Graph
from metriclearn.gallery._stores._id_map import IdMap
from metriclearn.gallery._stores._sql import ROW_COLUMNS, SqlStore, encode_rows

# How long a change waits for that of another process.
WAIT_SECONDS = 60
_CHUNK_BYTES = 2**24
_TABLES = (
    "CREATE TABLE IF NOT EXISTS {}_header (layout INTEGER NOT NULL, content TEXT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS {}_rows (
        key INTEGER PRIMARY KEY, id TEXT NOT NULL, metadata TEXT NOT NULL, embedding BLOB NOT NULL,
        id_digest BLOB NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS {}_by_id ON {}_rows (id_digest)",
    "CREATE TABLE IF NOT EXISTS {}_removals (number INTEGER PRIMARY KEY, key INTEGER NOT NULL)",
    "CREATE TABLE IF NOT EXISTS {}_graph (chunk INTEGER PRIMARY KEY, bytes BLOB NOT NULL)",
)


class SqliteStore(SqlStore):
    """A store whose changes touch only the file. A search first reads what has changed there.

    Keys only rise and removals are logged, so that step takes time in proportion to the changes.
    """

    _BEGIN_READ, _BEGIN_WRITE = "BEGIN", "BEGIN IMMEDIATE"

    def __init__(self, path: str, index: str, ef_search: Any) -> None:
        if path in ("", ":memory:"):
            raise ValueError("An SQLite store needs a file. For memory, pass store=None.")
        self._path = Path(path).expanduser().resolve()
        if not self._path.parent.is_dir():
            raise FileNotFoundError(f"Cannot open {self._path}: its folder does not exist.")
        self.url = f"sqlite:///{self._path}"
        self._graph = Graph(ef_search) if index == "hnsw" else None
        self._copied, self._id_map = Header(), IdMap()
        super().__init__("metriclearn")
        try:
            self._prepare()
        except sqlite3.Error as error:
            self._disconnect()
            raise ValueError(f"Cannot open {self._path} as an SQLite store: {error}.") from error

    @property
    def ef_search(self) -> int | None:
        return self._graph.ef_search if self._graph else None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path, WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        for setting in ("synchronous = FULL", "secure_delete = ON", "cache_size = -65536"):
            connection.execute(f"PRAGMA {setting}")
        return connection

    def _prepare(self) -> None:
        if self._execute("SELECT 1 FROM sqlite_master WHERE name = '{}_header'").fetchall():
            return
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            try:
                self._execute("PRAGMA journal_mode = WAL").fetchall()
                break
            except sqlite3.OperationalError as error:
                # SQLite does not wait here for another process that is creating the same file.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        with self._transaction(write=True):
            self._create_tables(_TABLES)

    def _insert(self, rows: Rows, before: Header, after: Header) -> None:
        statement = (
            f"INSERT INTO metriclearn_rows ({ROW_COLUMNS}, id_digest) VALUES (?, ?, ?, ?, ?)"
        )
        self._connection.executemany(statement, encode_rows(rows, before.n_added))

    def _removed(self, keys: list[int], before: Header) -> None:
        numbered = enumerate(keys, before.n_added - before.size)
        self._connection.executemany("INSERT INTO metriclearn_removals VALUES (?, ?)", numbered)

    def _without_waiting(self, action: Any) -> None:
        """Do upkeep that can be skipped if the file is busy or read-only."""
        try:
            self._execute("PRAGMA busy_timeout = 0")
            with suppress(sqlite3.OperationalError):
                action()
        finally:
            self._execute(f"PRAGMA busy_timeout = {1000 * WAIT_SECONDS}")

    def add(self, rows: Rows, fingerprint: str) -> Header:
        with self._lock:
            header = super().add(rows, fingerprint)
            if self._graph and len(rows.ids) >= BULK_ROWS:
                self._catch_up()
        return header

    def remove(self, ids: Array) -> None:
        with self._lock:
            super().remove(ids)
            # The write-ahead log would otherwise keep the erased rows until it is overwritten.
            self._without_waiting(
                lambda: self._execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            )

    def _catch_up(self) -> Header:
        """Apply the file's changes to the copy in memory, and to the graph."""
        if self._read_header() is not self._copied:
            with self._transaction():
                header, copied = self._read_header(), self._copied
                log = "SELECT key FROM {}_removals WHERE number >= ? AND key < ?"
                removed = self._execute(log, [copied.n_added - copied.size, copied.n_added])
                id_map = self._id_map.without(np.array([key for (key,) in removed], np.int64))
                # An interruption must not leave rows that the header does not account for.
                self._copied, self._id_map = Header(), IdMap()
                for rows, keys in self._blocks_from(copied.n_added, header.width):
                    id_map = id_map.plus(rows, keys)
                self._copied, self._id_map = header, id_map
                if self._graph and self._graph.is_empty and id_map.size:
                    self._load_graph(self._graph)
            if self._graph:
                self._graph.follow(self._id_map)
                self._save_graph(at_least=header.size // 10)
        return self._copied

    def _load_graph(self, graph: Graph) -> None:
        chunks = self._execute("SELECT bytes FROM {}_graph ORDER BY chunk")
        if content := b"".join(chunk for (chunk,) in chunks):
            with np.load(io.BytesIO(content), allow_pickle=False) as links:
                graph.restore(links, self._id_map)

    def _save_graph(self, at_least: int = 0) -> None:
        """Keep the graph's links in the file, so that the next process need not build it."""
        graph = self._graph
        if graph is None or graph.n_unsaved < max(BULK_ROWS, at_least):
            return

        def write() -> None:
            with self._transaction(write=True):
                np.savez(buffer := io.BytesIO(), **graph.links())  # type: ignore[arg-type]
                content = buffer.getbuffer()
                self._execute("DELETE FROM {}_graph")
                for start in range(0, len(content), _CHUNK_BYTES):
                    chunk = content[start : start + _CHUNK_BYTES]
                    self._execute("INSERT INTO {}_graph VALUES (?, ?)", [start, chunk])
            graph.n_unsaved = 0

        self._without_waiting(write)

    def search(self, query: Query) -> Neighbors:
        with self._lock:
            self._catch_up().check(query.fingerprint, query.embeddings)
            id_map = self._id_map
            if self._graph:
                return self._graph.search(id_map, query)
        return id_map.search(query.embeddings, query.k, query.where, query.n_jobs)

    def close(self) -> None:
        with self._lock:
            self._save_graph()
            super().close()
