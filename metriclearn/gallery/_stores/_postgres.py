"""The store in a PostgreSQL server, which searches with pgvector."""

import json
import re
from collections.abc import Sequence
from typing import Any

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
    "CREATE EXTENSION IF NOT EXISTS vector",
    """CREATE TABLE IF NOT EXISTS {}_header (
        layout integer NOT NULL, content text NOT NULL, origin text NOT NULL DEFAULT '[]')""",
    """CREATE TABLE IF NOT EXISTS {}_rows (
        key bigint PRIMARY KEY, id text NOT NULL, metadata text NOT NULL, embedding bytea NOT NULL,
        id_digest bytea NOT NULL, tags bytea[] NOT NULL, coarse vector NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS {}_by_id ON {}_rows (id_digest)",
    "CREATE INDEX IF NOT EXISTS {}_by_tag ON {}_rows USING gin (tags)",
)


def _split_name(url: str) -> tuple[str, str]:
    """Take the ``gallery`` option out of a URL, and return the rest and the tables' prefix."""
    address, _, query = url.partition("?")
    options = [option for option in query.split("&") if option]
    names = [option.removeprefix("gallery=") for option in options if option.startswith("gallery=")]
    if len(names) > 1 or not all(re.fullmatch("[a-z0-9_]{1,40}", name) for name in names):
        raise ValueError("gallery= takes one name of up to 40 of the characters a-z, 0-9 and _.")
    others = "&".join(option for option in options if not option.startswith("gallery="))
    return f"{address}?{others}" if others else address, "_".join(["metriclearn", *names])


class PostgresStore(SqlStore):
    """A store that keeps no rows in this process.

    pgvector has only float32, so a row has its exact ``embedding`` and a ``coarse`` copy to search.
    ``tags`` holds a digest of each of its metadata's (field, value) pairs.
    """

    _BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    _BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
    _LOCK_CLAUSE = " FOR UPDATE"

    def __init__(self, url: str, index: str, ef_search: Any) -> None:
        self.url, (self._address, prefix) = url, _split_name(url)
        self._psycopg = require("psycopg", "postgres")
        self._pgvector = require("pgvector.psycopg", "postgres")
        self._ef = (DEFAULT_EF if ef_search == "auto" else int(ef_search)) if index == "hnsw" else 0
        if self._ef > MOST_EF:
            raise ValueError(f"pgvector allows an ef_search of at most {MOST_EF}.")
        self._knows_vectors = False
        super().__init__(prefix)
        if not self._exists("{}_header"):
            with self._transaction(write=True):
                # IF NOT EXISTS alone fails when two machines start at once.
                self._execute("SELECT pg_advisory_xact_lock(hashtext('metriclearn'))")
                self._create_tables(_TABLES)
        if self._ef and self.header().size and not self._exists("{}_hnsw"):
            with self._transaction(write=True):
                self._create_graph(self._read_header(lock=True))

    @property
    def ef_search(self) -> int | None:
        return self._ef or None

    def _connect(self) -> Any:
        self._knows_vectors = False
        # A prepared statement's generic plan would ignore how selective a filter is.
        return self._psycopg.connect(self._address, autocommit=True, prepare_threshold=None)

    def _execute(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        try:
            return super()._execute(statement.replace("?", "%b"), parameters)
        except self._psycopg.OperationalError:
            self._disconnect()  # so that the next call connects again
            raise

    def _register_vectors(self) -> None:
        if not self._knows_vectors:
            self._pgvector.register_vector(self._connection)
            self._knows_vectors = True

    def _exists(self, relation: str) -> bool:
        return self._execute(f"SELECT to_regclass('{relation}')").fetchone()[0] is not None

    def _origin(self) -> Array:
        return np.array(json.loads(self._execute("SELECT origin FROM {}_header").fetchone()[0]))

    def _create_graph(self, header: Header) -> None:
        if header.width > MOST_HNSW_WIDTH:
            raise ValueError(
                f"pgvector's HNSW index takes at most {MOST_HNSW_WIDTH:,} numbers in an embedding, "
                f"not {header.width:,}. Set n_components, or use index='flat'."
            )
        if not self._exists("{}_hnsw"):
            self._execute("CREATE INDEX {}_hnsw ON {}_rows USING hnsw (coarse vector_l2_ops)")

    def _insert(self, rows: Rows, before: Header, after: Header) -> None:
        if after.width > MOST_WIDTH:
            raise ValueError(
                f"pgvector takes at most {MOST_WIDTH:,} numbers in an embedding, not "
                f"{after.width:,}. Set n_components, or use another store."
            )
        if after.width != before.width:
            self._execute("DROP INDEX IF EXISTS {}_hnsw")
            self._execute(f"ALTER TABLE {{}}_rows ALTER coarse TYPE vector({after.width:d})")
        if before.size == 0:
            origin = json.dumps(origin_for(rows.embeddings).tolist())
            self._execute("UPDATE {}_header SET origin = ?", [origin])
        self._register_vectors()
        tags = ([digest(*item) for item in record.items()] for record in rows.metadata)
        vectors = coarse(rows.embeddings, self._origin())
        records = zip(encode_rows(rows, before.n_added), tags, vectors, strict=True)
        columns = f"{self._prefix}_rows ({ROW_COLUMNS}, id_digest, tags, coarse)"
        with self._connection.cursor().copy(f"COPY {columns} FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["int8", "text", "text", "bytea", "bytea", "bytea[]", "vector"])
            for record, own_tags, vector in records:
                copy.write_row((*record, own_tags, vector))
        if self._ef:
            self._create_graph(after)

    def _fetch(self, vector: Array, where: Where, count: int, by_graph: bool) -> list[Any]:
        """Return the records that are nearest by their coarse copies, and each one's distance."""
        tags = [[digest(field, value) for value in values] for field, values in where.items()]
        # pgvector uses its index only when the order is by the bare operator.
        statement = (
            f"SELECT {ROW_COLUMNS}, (coarse <-> ?){'' if by_graph else ' + 0'} AS distance "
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
            self._register_vectors()
            if self._ef:
                ef = min(MOST_EF, max(self._ef, 2 * k + 16))
                self._execute("SELECT set_config('hnsw.ef_search', ?, true)", [str(ef)])
            both = zip(embeddings, coarse(embeddings, self._origin()), strict=True)
            found = [self._nearest(*pair, min(k, header.size), where) for pair in both]
        return Neighbors(*map(np.vstack, zip(*found, strict=True)))
