"""What the SQLite and PostgreSQL stores share: tables, transactions and the coding of values.

Every id and every piece of metadata reaches the database as a bound parameter.
"""

import hashlib
import json
import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from metriclearn._threads import row_blocks
from metriclearn._typing import Array
from metriclearn.gallery._stores._base import Header, Rows, Store, check_enrolled

# The version of the tables' layout, which the header's row records.
LAYOUT = 1
ROW_COLUMNS = "key, id, metadata, embedding"
BLOCK_ROWS = 8192
_MOST_PARAMETERS = 900


def digest(*values: Any) -> bytes:
    """Hash values to a key of fixed length. Those that Python finds equal, as 1 and 1.0, agree."""
    exact = [int(v) if isinstance(v, int | float) and v % 1 == 0 else v for v in values]
    return hashlib.blake2b(json.dumps(exact).encode(), digest_size=16).digest()


def _parse_each(texts: Iterable[str]) -> Array:
    values = json.loads(f"[{','.join(texts)}]")
    return np.fromiter(values, object, len(values))


def decode_rows(records: Sequence[Any], width: int) -> tuple[Rows, Array]:
    """Turn records that start with ``ROW_COLUMNS`` into rows and their keys."""
    keys, ids, metadata, blobs, *_ = zip(*records, strict=True)
    if len(sizes := {len(blob) // width for blob in blobs}) > 1:
        blobs = tuple(np.frombuffer(b, f"<f{len(b) // width}").astype("<f8").data for b in blobs)
    embeddings = np.frombuffer(b"".join(blobs), f"<f{max(sizes)}").reshape(-1, width)
    return Rows(embeddings, _parse_each(ids), _parse_each(metadata)), np.array(keys)


def encode_rows(rows: Rows, first_key: int) -> Iterator[tuple[Any, ...]]:
    """Yield each row's ``ROW_COLUMNS``, and then the digest of its id."""
    embeddings = rows.embeddings.astype(rows.embeddings.dtype.newbyteorder("<"), copy=False)
    for key, (embedding, name, record) in enumerate(zip(embeddings, *rows[1:], strict=True)):
        texts = json.dumps(name), json.dumps(record) if record else "{}"
        yield first_key + key, *texts, embedding.tobytes(), digest(name)


class SqlStore(Store):
    """A store in a database, reached through one connection that threads take turns to use.

    Statements mark a parameter by "?", and the prefix of this gallery's tables by "{}".
    """

    _BEGIN_READ: str
    _BEGIN_WRITE: str
    _LOCK_CLAUSE = ""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._lock = prefix, threading.RLock()
        self._connection: Any = None
        self._parsed = "", Header()
        with _registry_lock:
            _stores.add(self)

    @abstractmethod
    def _connect(self) -> Any:
        """Open a connection in autocommit mode, and create the tables if they are missing."""

    @abstractmethod
    def _insert(self, rows: Rows, before: Header, after: Header) -> None:
        """Write rows, within a transaction."""

    def _removed(self, keys: list[int], before: Header) -> None:
        """Note that rows were deleted, within the transaction."""

    def _execute(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        if self._connection is None:
            self._connection = self._connect()
        return self._connection.execute(statement.replace("{}", self._prefix), parameters)

    def _create_tables(self, statements: Iterable[str]) -> None:
        for statement in statements:
            self._execute(statement)
        if self._execute("SELECT 1 FROM {}_header").fetchone() is None:
            values = LAYOUT, json.dumps(Header()._asdict())
            self._execute("INSERT INTO {}_header (layout, content) VALUES (?, ?)", values)

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[None]:
        with self._lock:
            try:
                self._execute(self._BEGIN_WRITE if write else self._BEGIN_READ)
                yield
                self._execute("COMMIT")
            except BaseException:
                self._disconnect()  # which rolls back, whatever state the connection is in
                raise

    def _read_header(self, lock: bool = False) -> Header:
        statement = "SELECT layout, content FROM {}_header" + (self._LOCK_CLAUSE if lock else "")
        ((layout, text),) = self._execute(statement).fetchall()
        if layout > LAYOUT:
            raise ValueError("The store was written by a newer release: upgrade metriclearn.")
        if text != self._parsed[0]:
            self._parsed = text, Header(**json.loads(text))
        return self._parsed[1]

    def _write_header(self, header: Header) -> None:
        self._execute("UPDATE {}_header SET content = ?", [json.dumps(header._asdict())])

    def _for_ids(self, statement: str, ids: Array) -> Iterator[Any]:
        """Run a statement on the rows of these ids, and yield a cursor for each group of them."""
        digests = list(dict.fromkeys(map(digest, ids)))
        for group in row_blocks(len(digests), _MOST_PARAMETERS):
            marks = ", ".join("?" * (group.stop - group.start))
            yield self._execute(f"{statement} WHERE id_digest IN ({marks})", digests[group])

    def _blocks_from(self, key: int, width: int) -> Iterator[tuple[Rows, Array]]:
        statement = f"SELECT {ROW_COLUMNS} FROM {{}}_rows WHERE key >= ? ORDER BY key LIMIT ?"
        while records := self._execute(statement, [key, BLOCK_ROWS]).fetchall():
            yield decode_rows(records, width)
            key = records[-1][0] + 1

    def header(self) -> Header:
        with self._lock:
            return self._read_header()

    def identities(self) -> list[Any]:
        firsts = "SELECT min(key) FROM {}_rows GROUP BY id_digest"
        with self._lock:
            found = self._execute(f"SELECT id FROM {{}}_rows WHERE key IN ({firsts}) ORDER BY key")
            return _parse_each(text for (text,) in found).tolist()

    def rows(self, ids: Array | None = None) -> list[Rows]:
        with self._transaction():
            width = self._read_header().width
            if ids is None:
                return [rows for rows, _ in self._blocks_from(0, width)]
            cursors = self._for_ids(f"SELECT {ROW_COLUMNS} FROM {{}}_rows", ids)
            return [decode_rows(records, width)[0] for records in map(list, cursors) if records]

    def add(self, rows: Rows, fingerprint: str) -> Header:
        with self._transaction(write=True):
            before = self._read_header(lock=True)
            header = before.plus(rows, fingerprint)
            self._insert(rows, before, header)
            self._write_header(header)
        return header

    def remove(self, ids: Array) -> None:
        with self._transaction(write=True):
            header = self._read_header(lock=True)
            cursors = self._for_ids("SELECT key, id FROM {}_rows", ids)
            records = [record for cursor in cursors for record in cursor]
            check_enrolled(ids, set(_parse_each(name for _, name in records)))
            list(self._for_ids("DELETE FROM {}_rows", ids))
            self._removed([key for key, _ in records], header)
            self._write_header(header._replace(size=header.size - len(records)))

    def set_threshold(self, threshold: float, calibrated_size: int) -> None:
        with self._transaction(write=True):
            header = self._read_header(lock=True)
            self._write_header(
                header._replace(threshold=threshold, calibrated_size=calibrated_size)
            )

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self._disconnect()


# Neither database allows a connection to cross a fork, so all are closed first and reopen on use.
_stores: weakref.WeakSet[SqlStore] = weakref.WeakSet()
_registry_lock, _paused = threading.Lock(), list[SqlStore]()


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
