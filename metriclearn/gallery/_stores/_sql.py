"""What the SQLite and PostgreSQL stores share: tables, transactions and the coding of values.

Every id and every piece of metadata reaches the database as a bound parameter.
"""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from metriclearn._threads import row_blocks
from metriclearn._typing import Array
from metriclearn.gallery._calibration import Calibration
from metriclearn.gallery._stores._base import Header, Rows, Store

# The version of the tables' layout, which the header's row records. A write upgrades it.
LAYOUT = 2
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


def _decode_header(layout: int, text: str) -> Header:
    if layout > LAYOUT:
        raise ValueError("The store was written by a newer release: upgrade metriclearn.")
    fields = json.loads(text)
    if layout == 1:
        threshold, size = fields.pop("threshold"), fields.pop("calibrated_size")
        fields["calibration"] = size and ([[1.0, threshold]], size)
    calibration = fields.pop("calibration")
    return Header(**fields, calibration=Calibration(*calibration) if calibration else None)


class SqlStore(Store):
    """A store in a database, reached through one connection that threads take turns to use.

    Statements mark a parameter by "?", and the prefix of this gallery's tables by "{}".
    """

    _BEGIN_READ: str
    _BEGIN_WRITE: str
    _LOCK_CLAUSE = ""

    def __init__(self, prefix: str) -> None:
        self._connection: Any = None
        self._prefix, self._parsed = prefix, ((LAYOUT, ""), Header())
        super().__init__()

    @abstractmethod
    def _connect(self) -> Any:
        """Open a connection in autocommit mode."""

    @abstractmethod
    def _insert(self, rows: Rows, before: Header, after: Header) -> None:
        """Write rows, within a transaction."""

    def _upgrade(self) -> None:
        """Add what the tables of layout 1 lack, within a transaction."""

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
        (record,) = self._execute(statement).fetchall()
        if record != self._parsed[0]:
            self._parsed = record, _decode_header(*record)
        return self._parsed[1]

    @property
    def _layout(self) -> int:
        """The layout as it was when the header was last read."""
        return self._parsed[0][0]

    def _header_to_change(self) -> Header:
        header = self._read_header(lock=True)
        if self._layout < LAYOUT:
            self._upgrade()
            if header.calibration:
                return header.calibrated(header.calibration, len(self.identities()))
        return header

    def _write_header(self, header: Header) -> None:
        values = LAYOUT, json.dumps(header._asdict())
        self._execute("UPDATE {}_header SET layout = ?, content = ?", values)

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

    def enrolled(self, ids: Array) -> set[Any]:
        with self._lock:
            cursors = self._for_ids("SELECT DISTINCT id FROM {}_rows", ids)
            return set(_parse_each(text for cursor in cursors for (text,) in cursor))

    def rows(self, ids: Array | None = None) -> list[Rows]:
        with self._transaction():
            width = self._read_header().width
            if ids is None:
                return [rows for rows, _ in self._blocks_from(0, width)]
            cursors = self._for_ids(f"SELECT {ROW_COLUMNS} FROM {{}}_rows", ids)
            return [decode_rows(records, width)[0] for records in map(list, cursors) if records]

    def add(self, rows: Rows, fingerprint: str) -> None:
        written = None
        with self._lock:
            try:
                with self._transaction(write=True):
                    before = self._header_to_change()
                    header = self.header_after(before, rows, fingerprint)
                    self._insert(rows, before, header)
                    self._write_header(header)
                    written = header
            except KeyboardInterrupt:
                if written:  # it came during the commit, which may have gone through
                    self._take_back(rows, written)
                raise

    def _take_back(self, rows: Rows, after: Header) -> None:
        """Delete the rows of an interrupted call, if it is they that have the keys it gave."""
        keys = after.n_added - len(rows.ids), after.n_added
        own = "FROM {}_rows WHERE key >= ? AND key < ?"
        with self._transaction(write=True):
            header = self._header_to_change()
            found = self._execute(f"SELECT {ROW_COLUMNS}, id_digest {own} ORDER BY key", keys)
            if found.fetchall() == list(encode_rows(rows, keys[0])):
                self._execute(f"DELETE {own}", keys)
                n_gone = len(set(rows.ids) - self.enrolled(rows.ids))
                self._write_header(header.minus(len(rows.ids), n_gone))

    def remove(self, ids: Array) -> None:
        with self._transaction(write=True):
            header = self._header_to_change()
            self.check_enrolled(ids)
            n_rows = sum(cursor.rowcount for cursor in self._for_ids("DELETE FROM {}_rows", ids))
            self._write_header(header.minus(n_rows, len(set(ids))))

    def set_calibration(self, calibration: Calibration) -> None:
        with self._transaction(write=True):
            header = self._header_to_change()
            self._write_header(header.calibrated(calibration, len(self.identities())))

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self._disconnect()
