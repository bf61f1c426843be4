"""An immutable map from stored embeddings to the ids that they were enrolled under."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.distances._segments import Segment, search_segments


def _hashes(ids: Array) -> Array:
    return np.fromiter(map(hash, ids), np.int64, len(ids))


class _Part(NamedTuple):
    """A segment of embeddings, with each row's id and a hash of it for vectorised look-ups."""

    segment: Segment
    ids: Array
    hashes: Array

    def rows_of(self, wanted: set[Any], hashes: Array) -> Array:
        suspects = np.flatnonzero(np.isin(self.hashes[: self.segment.size], hashes))
        return suspects[np.array([name in wanted for name in self.ids[suspects]], bool)]


@dataclass(frozen=True)
class IdMap:
    """A snapshot of the enrolled embeddings and their ids. Each change returns a new snapshot.

    Only the latest one may be added to, since it shares its spare capacity with earlier ones.
    """

    parts: tuple[_Part, ...] = ()

    def __len__(self) -> int:
        return sum(part.segment.size for part in self.parts)

    def contents(self) -> list[tuple[Array, Array]]:
        return [(segment.rows, ids[: segment.size]) for segment, ids, _ in self.parts]

    def conform(self, embeddings: Array) -> Array:
        """Check the embeddings' width and size, and cast them to the stored dtype."""
        stored = self.parts[0].segment.rows if self.parts else embeddings
        if embeddings.shape[1] != stored.shape[1]:
            raise ValueError(
                f"The gallery holds embeddings of {stored.shape[1]} numbers, "
                f"but these have {embeddings.shape[1]}."
            )
        largest = max(float(embeddings.max(initial=0)), -float(embeddings.min(initial=0)))
        if largest > np.sqrt(float(np.finfo(stored.dtype).max) / (16 * stored.shape[1])):
            raise ValueError(f"Squared distances would overflow {stored.dtype}. Scale X down.")
        return embeddings.astype(stored.dtype, copy=False)

    def plus(self, embeddings: Array, ids: Array) -> "IdMap":
        parts, embeddings = list(self.parts), self.conform(embeddings)
        while len(ids):
            if not parts or parts[-1].segment.room == 0:
                segment = Segment.empty_for(embeddings)
                parts.append(
                    _Part(segment, np.empty(segment.room, object), np.empty(segment.room, np.int64))
                )
            last = parts[-1]
            count = min(last.segment.room, len(ids))
            added = slice(last.segment.size, last.segment.size + count)
            last.ids[added], last.hashes[added] = ids[:count], _hashes(ids[:count])
            parts[-1] = last._replace(segment=last.segment.extended(embeddings[:count]))
            embeddings, ids = embeddings[count:], ids[count:]
        return IdMap(tuple(parts))

    def _matching(self, ids: Array) -> Iterator[tuple[_Part, Array]]:
        wanted, hashes = set(ids), np.unique(_hashes(ids))
        return ((part, part.rows_of(wanted, hashes)) for part in self.parts)

    def without(self, ids: Array) -> "IdMap":
        """Drop these ids. Segments that lose rows are copied, so no trace of them is kept."""
        parts: list[_Part] = []
        for part, rows in self._matching(ids):
            if len(rows) == 0:
                parts.append(part)
            elif len(kept := np.delete(np.arange(part.segment.size), rows)):
                parts += IdMap().plus(part.segment.rows[kept], part.ids[kept]).parts
        return IdMap(tuple(parts))

    def embeddings_of(self, ids: Array) -> dict[Any, list[Array]]:
        found: dict[Any, list[Array]] = {}
        for part, rows in self._matching(ids):
            for row in rows:
                found.setdefault(part.ids[row], []).append(part.segment.rows[row])
        return found

    def search(self, embeddings: Array, k: int, workers: Workers) -> tuple[Array, Array]:
        k, segments = min(k, len(self)), [part.segment for part in self.parts]
        ids = np.empty((len(embeddings), k), object)
        if k == 0:
            return ids, np.empty(ids.shape)
        squares, positions = search_segments(segments, self.conform(embeddings), k, workers)
        firsts = np.cumsum([0, *(segment.size for segment in segments)])
        owners = np.searchsorted(firsts, positions, side="right") - 1
        for owner in np.unique(owners):
            ids[owners == owner] = self.parts[owner].ids[positions[owners == owner] - firsts[owner]]
        return ids, np.sqrt(squares)
