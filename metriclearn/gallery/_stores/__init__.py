"""The places where a gallery keeps its embeddings. ``docs/stores.md`` compares them."""

from typing import Any

from metriclearn._validation import check_count, check_option
from metriclearn.gallery._stores._base import (
    Neighbors as Neighbors,
    Query as Query,
    Rows as Rows,
    Store,
)
from metriclearn.gallery._stores._memory import MemoryStore
from metriclearn.gallery._stores._postgres import PostgresStore
from metriclearn.gallery._stores._sqlite import SqliteStore


def open_store(url: Any, index: str, ef_search: Any) -> Store:
    """Open the store that a URL names, and create it if it does not exist."""
    check_option("index", index, ("flat", "hnsw"))
    if ef_search != "auto":
        check_count("ef_search, unless it is 'auto',", ef_search)
    if url is None:
        return MemoryStore(index, ef_search)
    if isinstance(url, str) and url.startswith("sqlite:///"):
        return SqliteStore(url.removeprefix("sqlite:///"), index, ef_search)
    if isinstance(url, str) and url.startswith(("postgresql://", "postgres://")):
        return PostgresStore(url, index, ef_search)
    # The URL is not quoted, since it may hold a password.
    raise ValueError(
        "store must be None for memory, 'sqlite:///path/to/people.db' or "
        "'postgresql://user@host/database'."
    )
