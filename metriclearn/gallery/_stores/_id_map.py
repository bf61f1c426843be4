"""An immutable map from embeddings in memory to their keys, ids and metadata."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from metriclearn._kernels.candidates import rank_candidates
from metriclearn._threads import start_workers
from metriclearn._typing import Array
from metriclearn.distances import Segment, read_only, search_segments
from metriclearn.gallery._metadata import Where
from metriclearn.gallery._stores._base import Neighbors, Rows

_UNUSED = np.iinfo(np.int64).max


def _hashes(ids: Array) -> Array:
    return np.fromiter(map(hash, ids), np.int64, len(ids))


class _Part(NamedTuple):
    """A segment of embeddings, and columns of the same capacity. Keys rise within and across parts.

    ``hashes`` are those of the ids, and ``postings`` lists the rows of each (field, value).
    """

    segment: Segment
    keys: Array
    ids: Array
    metadata: Array
    hashes: Array
    postings: dict[tuple[str, Any], list[int]]

    @classmethod
    def empty_for(cls, embeddings: Array) -> "_Part":
        segment = Segment.empty_for(embeddings)
        keys, hashes = np.full((2, segment.room), _UNUSED)
        ids, metadata = np.empty((2, segment.room), object)
        return cls(segment, keys, ids, metadata, hashes, {})

    def extended(self, rows: Rows, keys: Array) -> "_Part":
        added = slice(self.segment.size, self.segment.size + len(keys))
        if self.keys[added.start] != _UNUSED:  # a change that failed has left its rows here
            fresh = _Part.empty_for(self.segment.rows).extended(self.rows, self.keys[: added.start])
            return fresh.extended(rows, keys)
        self.keys[added], self.hashes[added] = keys, _hashes(rows.ids)
        self.ids[added], self.metadata[added] = rows.ids, rows.metadata
        for row, record in enumerate(rows.metadata, added.start):
            for item in record.items():
                self.postings.setdefault(item, []).append(row)
        return self._replace(segment=self.segment.extended(rows.embeddings))

    @property
    def rows(self) -> Rows:
        size = self.segment.size
        return Rows(self.segment.rows, self.ids[:size], self.metadata[:size])

    def rows_of(self, wanted: set[Any], hashes: Array) -> Array:
        suspects = np.flatnonzero(np.isin(self.hashes[: self.segment.size], hashes))
        return suspects[np.array([name in wanted for name in self.ids[suspects]], bool)]

    def rows_where(self, where: Where) -> Array:
        passes = np.ones(self.segment.size, bool)
        for field, values in where.items():
            has_value = np.zeros(len(self.keys), bool)
            for value in values:
                has_value[self.postings.get((field, value), [])[:]] = True
            passes &= has_value[: len(passes)]
        return np.flatnonzero(passes)


@dataclass(frozen=True, eq=False)
class IdMap:
    """A snapshot of the enrolled rows. Each change returns a new snapshot.

    Only the latest one may be added to, since it shares its spare capacity with earlier ones.
    """

    parts: tuple[_Part, ...] = ()

    @cached_property
    def size(self) -> int:
        return sum(part.segment.size for part in self.parts)

    @cached_property
    def _blocks(self) -> Array:
        """Describe the parts to ``rank_candidates``. The addresses live as long as this map."""
        columns = [
            (keys[0], segment.size, keys.ctypes.data, segment.space.ctypes.data)
            for segment, keys, *_ in self.parts
        ]
        return np.array(columns, np.int64).reshape(-1, 4).T.copy()

    def plus(self, rows: Rows, keys: Array) -> "IdMap":
        parts = list(self.parts)
        if parts and rows.embeddings.dtype != (dtype := parts[0].segment.space.dtype):
            if dtype == np.float64:
                rows = rows._replace(embeddings=rows.embeddings.astype(dtype))
            else:
                return self._in_float64().plus(rows, keys)
        while len(keys):
            if not parts or parts[-1].segment.room == 0:
                parts.append(_Part.empty_for(rows.embeddings))
            count = parts[-1].segment.room
            parts[-1] = parts[-1].extended(rows.take(slice(count)), keys[:count])
            rows, keys = rows.take(slice(count, None)), keys[count:]
        return IdMap(tuple(parts))

    def _in_float64(self) -> "IdMap":
        widened = IdMap()
        for rows, keys in self.rows_from(0):
            widened = widened.plus(rows._replace(embeddings=rows.embeddings.astype(float)), keys)
        return widened

    def without(self, keys: Array) -> "IdMap":
        """Drop these rows. Segments that lose some are copied, so no trace of them is kept."""
        owners = set(np.searchsorted(self._blocks[0], keys, side="right") - 1)
        parts: list[_Part] = []
        for number, part in enumerate(self.parts):
            if number in owners:
                kept = np.flatnonzero(~np.isin(part.keys[: part.segment.size], keys))
                parts += IdMap().plus(part.rows.take(kept), part.keys[kept]).parts
            else:
                parts.append(part)
        return IdMap(tuple(parts))

    def rows_from(self, key: int) -> Iterator[tuple[Rows, Array]]:
        """Yield blocks of the rows whose key is at least this one, with their keys."""
        for part in self.parts:
            chosen = slice(int(part.keys.searchsorted(key)), part.segment.size)
            if chosen.start < chosen.stop:
                yield part.rows.take(chosen), part.keys[chosen]

    def rows_of(self, ids: Array) -> Iterator[tuple[Rows, Array]]:
        """Yield blocks of the rows of these ids, with their keys."""
        wanted, hashes = set(ids), np.unique(_hashes(ids))
        for part in self.parts:
            if len(chosen := part.rows_of(wanted, hashes)):
                yield part.rows.take(chosen), part.keys[chosen]

    def with_keys_as_ids(self) -> "IdMap":
        return IdMap(tuple(part._replace(ids=part.keys) for part in self.parts))

    def keys_where(self, where: Where) -> Array:
        found = [part.keys[part.rows_where(where)] for part in self.parts]
        return np.concatenate([np.empty(0, np.int64), *found])

    def rank(
        self,
        embeddings: Array,
        nodes: Array,
        keys: Array,
        common: Array,
        k: int,
        with_metadata: bool = False,
    ) -> tuple[Neighbors, bool]:
        """Find each query's k nearest among the rows ``keys[nodes[q]]`` and ``common``.

        The second result is False if some query has fewer than k rows of its own.
        """
        parts, like = self.parts, self.parts[0].segment.space
        distances, places, is_full = rank_candidates(
            read_only(embeddings), nodes, keys, common, self._blocks, like, k
        )
        ids, metadata = np.empty(distances.shape, object), np.empty(distances.shape, object)
        found = places.tolist()
        ids.ravel()[:] = [parts[owner].ids[row] for owner, row in found]
        if with_metadata:
            metadata.ravel()[:] = [parts[owner].metadata[row] for owner, row in found]
        return Neighbors(ids, distances, metadata), is_full

    def search(self, embeddings: Array, k: int, where: Where, n_jobs: int | None) -> Neighbors:
        """Find the k nearest rows that pass the filter, exactly."""
        parts = list(self._selected(where)) if where else self.parts
        segments = [part.segment for part in parts]
        firsts = np.cumsum([0, *(segment.size for segment in segments)])
        found = Neighbors.none(len(embeddings), k := min(k, int(firsts[-1])))
        if k == 0:
            return found
        with start_workers(n_jobs) as workers:
            squares, positions = search_segments(segments, embeddings, k, workers)
        owners = np.searchsorted(firsts, positions, side="right") - 1
        for owner in np.unique(owners):
            rows = positions[places := owners == owner] - firsts[owner]
            found.ids[places] = parts[owner].ids[rows]
            found.metadata[places] = parts[owner].metadata[rows]
        return found._replace(distances=np.sqrt(squares))

    def _selected(self, where: Where) -> Iterator[_Part]:
        """Yield copies of the rows that pass a filter, as parts that are good only for a search."""
        for part in self.parts:
            if len(rows := part.rows_where(where)):
                segment = part.segment.take(rows)
                yield part._replace(
                    segment=segment, ids=part.ids[rows], metadata=part.metadata[rows]
                )
