"""Who is enrolled, as a value that never changes once it is made."""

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
    """A segment, with the id of each row. Hashes let NumPy look for an id."""

    segment: Segment
    ids: Array
    hashes: Array

    def rows_of(self, wanted: set[Any], hashes: Array) -> Array:
        suspects = np.flatnonzero(np.isin(self.hashes[: self.segment.size], hashes))
        return suspects[np.array([name in wanted for name in self.ids[suspects]], bool)]


@dataclass(frozen=True)
class IdMap:
    """Only the latest id_map may be added to, since it shares its spare room with earlier ones."""

    parts: tuple[_Part, ...] = ()

    def __len__(self) -> int:
        return sum(part.segment.size for part in self.parts)

    def contents(self) -> list[tuple[Array, Array]]:
        return [(segment.rows, ids[: segment.size]) for segment, ids, _ in self.parts]

    def conform(self, encodings: Array) -> Array:
        """Encodings in the type of those that are stored."""
        stored = self.parts[0].segment.rows if self.parts else encodings
        if encodings.shape[1] != stored.shape[1]:
            raise ValueError(
                f"The gallery holds encodings of {stored.shape[1]} numbers, "
                f"but these have {encodings.shape[1]}."
            )
        largest = max(float(encodings.max()), -float(encodings.min()))
        if largest > np.sqrt(float(np.finfo(stored.dtype).max) / (16 * stored.shape[1])):
            raise ValueError(f"Squared distances would overflow {stored.dtype}. Scale X down.")
        return encodings.astype(stored.dtype, copy=False)

    def plus(self, encodings: Array, ids: Array) -> "IdMap":
        parts, encodings = list(self.parts), self.conform(encodings)
        while len(ids):
            if not parts or parts[-1].segment.room == 0:
                segment = Segment.empty_for(encodings)
                parts.append(
                    _Part(segment, np.empty(segment.room, object), np.empty(segment.room, np.int64))
                )
            last = parts[-1]
            count = min(last.segment.room, len(ids))
            added = slice(last.segment.size, last.segment.size + count)
            last.ids[added], last.hashes[added] = ids[:count], _hashes(ids[:count])
            parts[-1] = last._replace(segment=last.segment.extended(encodings[:count]))
            encodings, ids = encodings[count:], ids[count:]
        return IdMap(tuple(parts))

    def _matching(self, ids: Array) -> Iterator[tuple[_Part, Array]]:
        wanted, hashes = set(ids), np.unique(_hashes(ids))
        return ((part, part.rows_of(wanted, hashes)) for part in self.parts)

    def without(self, ids: Array) -> "IdMap":
        """Segments that lose rows are copied, so that no trace of those rows is kept."""
        parts: list[_Part] = []
        for part, rows in self._matching(ids):
            if len(rows) == 0:
                parts.append(part)
            elif len(kept := np.delete(np.arange(part.segment.size), rows)):
                parts += IdMap().plus(part.segment.rows[kept], part.ids[kept]).parts
        return IdMap(tuple(parts))

    def encodings_of(self, ids: Array) -> dict[Any, list[Array]]:
        found: dict[Any, list[Array]] = {}
        for part, rows in self._matching(ids):
            for row in rows:
                found.setdefault(part.ids[row], []).append(part.segment.rows[row])
        return found

    def search(self, encodings: Array, k: int, workers: Workers) -> tuple[Array, Array]:
        k, segments = min(k, len(self)), [part.segment for part in self.parts]
        ids = np.empty((len(encodings), k), object)
        if k == 0:
            return ids, np.empty(ids.shape)
        squares, positions = search_segments(segments, self.conform(encodings), k, workers)
        firsts = np.cumsum([0, *(segment.size for segment in segments)])
        owners = np.searchsorted(firsts, positions, side="right") - 1
        for owner in np.unique(owners):
            ids[owners == owner] = self.parts[owner].ids[positions[owners == owner] - firsts[owner]]
        return ids, np.sqrt(squares)
