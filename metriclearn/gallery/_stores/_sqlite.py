"""The store in an SQLite file. Each process that searches it keeps a copy of its rows in memory.

The file has a rollback journal and no write-ahead log. Such a log would outlive a file that is
replaced, needs a writable folder to be read, and up to SQLite 3.51.2 can lose a commit to a race
with another process's checkpoint (sqlite.org/wal.html#walresetbug).
"""

import io
import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from metriclearn.gallery._stores._base import Header, Neighbors, Query, Rows
from metriclearn.gallery._stores._hnsw import BULK_ROWS, Graph
from metriclearn.gallery._stores._id_map import IdMap
from metriclearn.gallery._stores._sql import ROW_COLUMNS, SqlStore, encode_rows

# How long a call waits for that of another process.
WAIT_SECONDS = 60
_CHUNK_BYTES = 2**24
# Without cache_spill, a write keeps readers out only while it commits.
_SETTINGS = "synchronous = EXTRA", "secure_delete = ON", "cache_size = -65536", "cache_spill = OFF"
_LOG_ENTRY = "INSERT INTO {}_changes (removed) VALUES (NULL)"
_TABLES = (
    "CREATE TABLE IF NOT EXISTS {}_header (layout INTEGER NOT NULL, content TEXT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS {}_rows (
        key INTEGER PRIMARY KEY, id TEXT NOT NULL, metadata TEXT NOT NULL, embedding BLOB NOT NULL,
        id_digest BLOB NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS {}_by_id ON {}_rows (id_digest)",
    "CREATE TABLE IF NOT EXISTS {}_graph (chunk INTEGER PRIMARY KEY, bytes BLOB NOT NULL)",
    """CREATE TABLE IF NOT EXISTS {}_changes (
        number INTEGER PRIMARY KEY, token INTEGER NOT NULL DEFAULT (random()), removed INTEGER)""",
    # The triggers also catch what another program does to the rows.
    """CREATE TRIGGER IF NOT EXISTS {}_on_delete AFTER DELETE ON {}_rows
        BEGIN INSERT INTO {}_changes (removed) VALUES (old.key); END""",
    """CREATE TRIGGER IF NOT EXISTS {}_on_update AFTER UPDATE ON {}_rows
        BEGIN DELETE FROM {}_changes; INSERT INTO {}_changes (removed) VALUES (NULL); END""",
    _LOG_ENTRY,
)


def _read_location(location: str) -> tuple[Path, bool]:
    """Return the file, and whether it is to be opened read-only."""
    path = location.removesuffix("?mode=ro")
    if path in ("", ":memory:"):
        raise ValueError("An SQLite store needs a file. For memory, pass store=None.")
    if re.search(r"^file:|\?\w[^/]*$", path):
        raise ValueError(
            "An SQLite URL is 'sqlite:///' and a path, and its one option is ?mode=ro."
        )
    return Path(path).expanduser().absolute(), path != location


class SqliteStore(SqlStore):
    """A store whose changes touch only the file. A search first reads what has changed there.

    Each change is logged with a random token. While the file's log has the entry that the copy was
    made at, only the later changes are read. Otherwise the file is another one, and is read whole.
    """

    _BEGIN_READ, _BEGIN_WRITE = "BEGIN", "BEGIN IMMEDIATE"
    _entry: tuple[Any, ...] | None  # the log's last, when the copy was made
    _seen: tuple[Any, ...] | None
    _ahead: IdMap | None  # the copy with the rows that are being added

    def __init__(self, location: str, index: str, ef_search: Any) -> None:
        self._path, self._is_read_only = _read_location(location)
        if not self._path.parent.is_dir():
            raise FileNotFoundError(f"Cannot open {self._path}: its folder does not exist.")
        self.url = f"sqlite:///{self._path}{'?mode=ro' * self._is_read_only}"
        self._graph = Graph(ef_search) if index == "hnsw" else None
        self._forget()
        super().__init__("metriclearn")
        try:
            if not (self._is_read_only or self._path.exists()):
                sqlite3.connect(self._path).close()
            if not self._execute("SELECT 1 FROM sqlite_master WHERE name = '{}_header'").fetchall():
                with self._transaction(write=True):
                    self._create_tables(_TABLES)
        except sqlite3.Error as error:
            self._disconnect()
            raise ValueError(f"Cannot open {self._path} as an SQLite store: {error}.") from error

    @property
    def ef_search(self) -> int | None:
        return self._graph.ef_search if self._graph else None

    def _file_state(self) -> tuple[int, ...]:
        status = os.stat(self._path)
        return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns

    def _open(self, options: str) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?{options}"
        connection = sqlite3.connect(
            uri, WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            for setting in _SETTINGS:
                connection.execute(f"PRAGMA {setting}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _connect(self) -> sqlite3.Connection:
        self._opened, self._seen = self._file_state(), None
        try:
            connection = self._open("mode=ro" if self._is_read_only else "mode=rw")
        except sqlite3.OperationalError as error:
            # A file in the mode of a write-ahead log, in a folder where none can be made.
            codes = sqlite3.SQLITE_READONLY_DIRECTORY, sqlite3.SQLITE_CANTOPEN
            if error.sqlite_errorcode not in codes or os.path.exists(f"{self._path}-wal"):
                raise
            self._opened = ()  # SQLite will not look for changes, so each call connects again
            return self._open("immutable=1")
        if connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]:
            with self._without_waiting(connection):  # or else at a later connection
                connection.execute("PRAGMA journal_mode = DELETE").fetchall()
        return connection

    @contextmanager
    def _without_waiting(self, connection: sqlite3.Connection) -> Iterator[None]:
        """Do upkeep that can be skipped if the file is busy or read-only."""
        connection.execute("PRAGMA busy_timeout = 100")
        try:
            with suppress(sqlite3.OperationalError, PermissionError):
                yield
        finally:
            with suppress(sqlite3.ProgrammingError):  # a failed transaction closes it
                connection.execute(f"PRAGMA busy_timeout = {1000 * WAIT_SECONDS}")

    def _execute(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        # SQLite would not notice that another file has taken this one's place or contents.
        is_idle = self._connection is not None and not self._connection.in_transaction
        if is_idle and self._opened != self._file_state():
            self._disconnect()
        try:
            return super()._execute(statement, parameters)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_READONLY:
                raise
            raise PermissionError(
                f"Cannot write a gallery to {self._path}: the file or its folder is read-only, or "
                "the URL ends in ?mode=ro."
            ) from error

    def _upgrade(self) -> None:
        self._execute("DROP TABLE {}_removals")
        self._create_tables(_TABLES)

    def _insert(self, rows: Rows, before: Header, after: Header) -> None:
        self._execute(_LOG_ENTRY)
        statement = (
            f"INSERT INTO metriclearn_rows ({ROW_COLUMNS}, id_digest) VALUES (?, ?, ?, ?, ?)"
        )
        self._connection.executemany(statement, encode_rows(rows, before.n_added))
        if self._ahead is not None:
            # The copy and the graph hold these rows already, unless another change came between.
            if self._entry is not None and self._log() == [self._entry, self._last_entry()]:
                self._copied, self._id_map, self._entry = after, self._ahead, self._last_entry()
                self._write_graph(at_least=after.size // 10)
            else:
                self._forget()

    def add(self, rows: Rows, fingerprint: str) -> None:
        if self._graph is None or len(rows.ids) < BULK_ROWS:
            return super().add(rows, fingerprint)
        # The graph is built first, so that an interruption stores nothing and no writer waits.
        with self._lock:
            with self._transaction(write=True):
                self._write_header(self._header_to_change())  # which fails early, and upgrades
            before = self._catch_up()
            keys = np.arange(before.n_added, self.header_after(before, rows, fingerprint).n_added)
            try:
                self._ahead = self._id_map.plus(rows, keys)
                self._graph.follow(self._ahead)
                super().add(rows, fingerprint)
            except BaseException:
                self._forget()
                raise
            finally:
                self._ahead = None

    def _forget(self) -> None:
        self._copied, self._id_map = Header(), IdMap()
        self._entry = self._seen = self._ahead = None
        if self._graph:
            self._graph.clear()

    def _last_entry(self) -> tuple[Any, ...] | None:
        last = "SELECT * FROM {}_changes ORDER BY number DESC LIMIT 1"
        return self._execute(last).fetchall()[0] if self._layout > 1 else None

    def _log(self) -> list[tuple[Any, ...]]:
        """Return the log from the copy's entry on, or nothing if the file does not have that."""
        if self._entry is None or self._layout == 1:
            return []
        later = "SELECT * FROM {}_changes WHERE number >= ? ORDER BY number"
        entries = self._execute(later, self._entry[:1]).fetchall()
        return entries if entries[:1] == [self._entry] else []

    def _version(self) -> tuple[Any, ...]:
        """Return a value that every commit changes, for as long as the connection lasts."""
        return self._execute("PRAGMA data_version").fetchall(), self._connection.total_changes

    def _read_changes(self) -> None:
        """Apply the file's changes to the copy in memory, within a transaction."""
        header = self._read_header()
        if (version := self._version()) == self._seen:
            return
        try:
            if not (log := self._log()):
                self._forget()
            removed = [key for *_, key in log[1:] if key is not None and key < self._copied.n_added]
            id_map = self._id_map.without(np.array(removed, np.int64)) if removed else self._id_map
            for rows, keys in self._blocks_from(self._copied.n_added, header.width):
                id_map = id_map.plus(rows, keys)
            self._copied, self._id_map = header, id_map
            self._entry, self._seen = self._last_entry(), version
            if self._graph and self._graph.is_empty and id_map.size:
                self._load_graph(self._graph)
        except BaseException:
            self._forget()
            raise

    def _catch_up(self) -> Header:
        if self._version() != self._seen:
            with self._transaction():
                self._read_changes()
            if self._graph:
                self._graph.follow(self._id_map)
                self._save_graph(at_least=self._copied.size // 10)
        return self._copied

    def _load_graph(self, graph: Graph) -> None:
        chunks = self._execute("SELECT bytes FROM {}_graph ORDER BY chunk")
        if content := b"".join(chunk for (chunk,) in chunks):
            with np.load(io.BytesIO(content), allow_pickle=False) as links:
                graph.restore(links, self._id_map)

    def _write_graph(self, at_least: int) -> None:
        """Keep the graph's links in the file, so that the next process need not build it."""
        if self._graph and self._graph.n_unsaved >= max(BULK_ROWS, at_least):
            np.savez(buffer := io.BytesIO(), **self._graph.links())  # type: ignore[arg-type]
            content = buffer.getbuffer()
            self._execute("DELETE FROM {}_graph")
            for start in range(0, len(content), _CHUNK_BYTES):
                chunk = content[start : start + _CHUNK_BYTES]
                self._execute("INSERT INTO {}_graph VALUES (?, ?)", [start, chunk])
            self._graph.n_unsaved = 0

    def _save_graph(self, at_least: int = 0) -> None:
        if self._graph and self._graph.n_unsaved >= max(BULK_ROWS, at_least):
            self._version()  # which connects
            with self._without_waiting(self._connection), self._transaction(write=True):
                self._read_changes()  # which drops the graph of a file that has been replaced
                self._write_graph(at_least)

    def search(self, query: Query) -> Neighbors:
        with self._lock:
            self._catch_up().check(query.fingerprint, query.embeddings)
            id_map = self._id_map
            if self._graph:
                return self._graph.search(id_map, query)
        return id_map.search(query.embeddings, query.k, query.where, query.n_jobs)

    def close(self) -> None:
        with self._lock, suppress(FileNotFoundError):
            self._save_graph()
        super().close()
