"""The store in a PostgreSQL server, which searches with pgvector."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

import numpy as np

from metriclearn._optional import require
from metriclearn._typing import Array
from metriclearn.gallery._metadata import Where
from metriclearn.gallery._stores._base import (
    Header,
    Neighbors,
    Query,
    Rows,
    coarse,
    origin_for,
)
from metriclearn.gallery._stores._sql import (
    ROW_COLUMNS,
    SqlStore,
    decode_rows,
    digest,
    encode_rows,
)

# These are pgvector's limits.
MOST_WIDTH, MOST_HNSW_WIDTH, MOST_EF = 16_000, 2000, 1000
DEFAULT_EF = 200
_TABLES = (
    """CREATE TABLE IF NOT EXISTS {}_header (
        layout integer NOT NULL, content text NOT NULL, origin text NOT NULL DEFAULT '[]')""",
    """CREATE TABLE IF NOT EXISTS {}_rows (
        key bigint PRIMARY KEY, id text NOT NULL, metadata text NOT NULL, embedding bytea NOT NULL,
        id_digest bytea NOT NULL, tags bytea[] NOT NULL, coarse {pgvector}.vector NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS {}_by_id ON {}_rows (id_digest)",
    "CREATE INDEX IF NOT EXISTS {}_by_tag ON {}_rows USING gin (tags)",
)
_URL = re.compile(r"(\w+://)(?:([^@/:]*)(?::([^@/]*))?@)?([^?]*)\??(.*)", re.DOTALL)
_SECRET_OPTIONS = re.compile("password|secret|scram_.*_key")


def _read_url(url: str, psycopg: Any) -> tuple[dict[str, str], list[str]]:
    """Return libpq's options, and the gallery's name if any. An error quotes none of the URL."""
    scheme, user, password, address, query = _URL.findall(url)[0]
    if re.search("%(?![0-9a-fA-F]{2})", password):  # so it was typed as it is, and not encoded
        password = quote(password, safe="")
    options = [option for option in query.split("&") if option]
    names = [option.removeprefix("gallery=") for option in options if option.startswith("gallery=")]
    if len(names) > 1 or not all(re.fullmatch("[a-z0-9_]{1,40}", name) for name in names):
        raise ValueError("gallery= takes one name of up to 40 of the characters a-z, 0-9 and _.")
    others = "&".join(option for option in options if not option.startswith("gallery="))
    # libpq would take a part of such a password for a host or a user, and quote it in its errors.
    if "@" not in address and "?" not in user:
        with suppress(psycopg.ProgrammingError, UnicodeError):
            rest = f"{scheme}{user}:{password}@{address}?{others}"
            return psycopg.conninfo.conninfo_to_dict(rest), names
    raise ValueError(
        "The PostgreSQL URL is malformed, or has an unknown option. Percent-encode a password, "
        "as urllib.parse.quote(password, safe='') does, or put it in PGPASSWORD or ~/.pgpass."
    )


class PostgresStore(SqlStore):
    """A store that keeps no rows in this process.

    pgvector has only float32, so a row has its exact ``embedding`` and a ``coarse`` copy to search.
    ``tags`` holds a digest of each of its metadata's (field, value) pairs. Statements mark
    pgvector's schema, which need not be on the search path, by "{pgvector}".
    """

    _BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    _BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
    _LOCK_CLAUSE = " FOR UPDATE"

    def __init__(self, url: str, index: str, ef_search: Any) -> None:
        self._psycopg = require("psycopg", "postgres")
        self._pgvector = require("pgvector.psycopg.vector", "postgres")
        self._options, names = _read_url(url, self._psycopg)
        public = [item for item in self._options.items() if not _SECRET_OPTIONS.search(item[0])]
        public += [("gallery", name) for name in names]
        self.url = f"postgresql://?{urlencode(public, quote_via=quote)}"
        self._ef = (DEFAULT_EF if ef_search == "auto" else int(ef_search)) if index == "hnsw" else 0
        if self._ef > MOST_EF:
            raise ValueError(f"pgvector allows an ef_search of at most {MOST_EF}.")
        self._schema = ""
        super().__init__("_".join(["metriclearn", *names]))
        if not self._ask("SELECT to_regclass('{}_header')"):
            with self._transaction(write=True):
                # IF NOT EXISTS alone fails when two machines start at once.
                self._execute("SELECT pg_advisory_xact_lock(hashtext('metriclearn'))")
                self._execute("CREATE EXTENSION IF NOT EXISTS vector")
                self._find_pgvector()
                self._create_tables(_TABLES)
        if self._ef and self.header().size and self._may_build_graph():
            with self._transaction(write=True):
                self._build_graph(self._read_header(lock=True))

    @property
    def ef_search(self) -> int | None:
        with self._lock:
            return self._ef if self._ef and self._graph_name() else None

    def _connect(self) -> Any:
        self._schema = ""
        # A prepared statement's generic plan would ignore how selective a filter is.
        return self._psycopg.connect(**self._options, autocommit=True, prepare_threshold=None)

    def _execute(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        statement = statement.replace("?", "%b")
        try:
            return super()._execute(statement.replace("{pgvector}", self._schema), parameters)
        except self._psycopg.errors.InsufficientPrivilege as error:
            raise PermissionError(
                f"PostgreSQL refused: {error.diag.message_primary}. A role needs SELECT on a "
                "gallery's tables to search, and INSERT, UPDATE and DELETE to change it. Only "
                "their owner can create them, or change the width of an indexed gallery."
            ) from error
        except self._psycopg.OperationalError:
            self._disconnect()  # so that the next call connects again
            raise

    def _ask(self, question: str) -> Any:
        record = self._execute(question).fetchone()
        return record and record[0]

    def _find_pgvector(self) -> None:
        """Look up the extension's schema and type, once for each connection."""
        if not self._schema:
            find = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = "
            schema = self._ask(find + "'vector'")
            kind = self._psycopg.types.TypeInfo.fetch(self._connection, f"{schema}.vector")
            self._pgvector.register_vector_info(self._connection, kind)
            self._schema = schema.replace("%", "%%")

    def _graph_name(self) -> str | None:
        return self._ask(
            "SELECT indexrelid::regclass::text FROM pg_index JOIN pg_class ON oid = indexrelid "
            "WHERE indrelid = '{}_rows'::regclass AND relname = '{}_hnsw'"
        )

    def _may_build_graph(self) -> bool:
        """Other roles than the tables' owner search exactly, until the owner has built it."""
        return not self._graph_name() and self._ask(
            "SELECT pg_has_role(relowner, 'USAGE') AND NOT pg_is_in_recovery() FROM pg_class "
            "WHERE oid = '{}_rows'::regclass"
        )

    def _origin(self) -> Array:
        return np.array(json.loads(self._execute("SELECT origin FROM {}_header").fetchone()[0]))

    def _build_graph(self, header: Header) -> None:
        if header.width > MOST_HNSW_WIDTH:
            raise ValueError(
                f"pgvector's HNSW index takes at most {MOST_HNSW_WIDTH:,} numbers in an embedding, "
                f"not {header.width:,}. Set n_components, or use index='flat'."
            )
        if not self._graph_name():
            self._find_pgvector()
            self._set_width(header.width)
            self._execute(
                "CREATE INDEX {}_hnsw ON {}_rows USING hnsw (coarse {pgvector}.vector_l2_ops)"
            )

    def _set_width(self, width: int | None) -> None:
        """Only a graph needs the column to have a fixed width, and only the owner can set one."""
        kind = "{pgvector}.vector" + (f"({width:d})" if width else "")
        self._execute(f"ALTER TABLE {{}}_rows ALTER coarse TYPE {kind}")

    def _insert(self, rows: Rows, before: Header, after: Header) -> None:
        if after.width > MOST_WIDTH:
            raise ValueError(
                f"pgvector takes at most {MOST_WIDTH:,} numbers in an embedding, not "
                f"{after.width:,}. Set n_components, or use another store."
            )
        self._find_pgvector()
        column = "FROM pg_attribute WHERE attrelid = '{}_rows'::regclass AND attname = 'coarse'"
        if before.size == 0 and self._ask(f"SELECT atttypmod {column}") not in (-1, after.width):
            if self._graph_name():
                self._execute("DROP INDEX {}_hnsw")
            self._set_width(None)
        if before.size == 0:
            origin = json.dumps(origin_for(rows.embeddings).tolist())
            self._execute("UPDATE {}_header SET origin = ?", [origin])
        tags = ([digest(*item) for item in record.items()] for record in rows.metadata)
        vectors = coarse(rows.embeddings, self._origin())
        records = zip(encode_rows(rows, before.n_added), tags, vectors, strict=True)
        columns = f"{self._prefix}_rows ({ROW_COLUMNS}, id_digest, tags, coarse)"
        with self._connection.cursor().copy(f"COPY {columns} FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["int8", "text", "text", "bytea", "bytea", "bytea[]", "vector"])
            for record, own_tags, vector in records:
                copy.write_row((*record, own_tags, vector))
        if self._ef and self._may_build_graph():
            self._build_graph(after)

    def _fetch(self, vector: Array, where: Where, count: int, by_graph: bool) -> list[Any]:
        """Return the records that are nearest by their coarse copies, and each one's distance."""
        tags = [[digest(field, value) for value in values] for field, values in where.items()]
        # pgvector uses its index only when the order is by the bare operator.
        statement = (
            f"SELECT {ROW_COLUMNS}, (coarse OPERATOR({{pgvector}}.<->) ?)"
            f"{'' if by_graph else ' + 0'} AS distance "
            f"FROM {{}}_rows WHERE TRUE{' AND tags && ?::bytea[]' * len(tags)} "
            "ORDER BY distance LIMIT ?"
        )
        return self._execute(statement, [vector, *tags, count]).fetchall()

    def _nearest(self, embedding: Array, vector: Array, k: int, where: Where) -> Neighbors:
        """Fetch more candidates until float32's rounding cannot have hidden a nearer row."""
        count, width, epsilon = k + 8, len(vector), float(np.finfo(np.float32).eps)
        by_graph = self._ef > 0 and count <= MOST_EF
        while True:
            records = self._fetch(vector, where, count, by_graph)
            is_all = len(records) < count
            if is_all and by_graph:  # the graph's candidates ran out, perhaps by the filter
                by_graph = False
                continue
            if not records:
                return Neighbors.none(1, 0)
            rows, _ = decode_rows(sorted(records), width)
            distances = np.linalg.norm(rows.embeddings - embedding.astype(np.float64), axis=1)
            order = distances.argsort(kind="stable")[:k]
            found = Neighbors(rows.ids[order], distances[order], rows.metadata[order])
            slack = 2 * epsilon * float(np.linalg.norm(vector.astype(float))) + 1e-16
            if (
                is_all
                or records[-1][-1] * (1 - (width + 8) * epsilon) - slack > found.distances[-1]
            ):
                return found
            count, by_graph = 4 * count, False

    def search(self, query: Query) -> Neighbors:
        embeddings, fingerprint, k, where, *_ = query
        with self._transaction():
            header = self._read_header()
            header.check(fingerprint, embeddings)
            if header.size == 0:
                return Neighbors.none(len(embeddings), 0)
            self._find_pgvector()
            if self._ef:
                ef = min(MOST_EF, max(self._ef, 2 * k + 16))
                self._execute("SELECT set_config('hnsw.ef_search', ?, true)", [str(ef)])
            both = zip(embeddings, coarse(embeddings, self._origin()), strict=True)
            found = [self._nearest(*pair, min(k, header.size), where) for pair in both]
        return Neighbors(*map(np.vstack, zip(*found, strict=True)))
