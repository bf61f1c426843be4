"""Approximate search over rows in memory, by faiss's HNSW graph.

The graph only proposes candidates. They are filtered, and measured exactly, in the id map.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np

from metriclearn._linalg import BLOCK_ENTRIES, content_keys
from metriclearn._optional import require
from metriclearn._threads import row_blocks, start_workers
from metriclearn._typing import Array
from metriclearn.gallery._metadata import Where
from metriclearn.gallery._stores._base import Neighbors, Query, coarse, origin_for
from metriclearn.gallery._stores._id_map import IdMap

N_LINKS, EF_CONSTRUCTION, LEAST_EF = 32, 64, 32
# ef_search="auto" measures recall@10 on this many rows, whenever the graph has grown by a quarter.
N_PROBES, TARGET_RECALL, GROWTH = 200, 0.97, 1.25
# Each call that adds to faiss takes time in proportion to the whole graph. So only an enrolment of
# BULK_ROWS is linked at once, and searches scan up to MOST_WAITING new rows before they link them.
BULK_ROWS, MOST_WAITING = 1000, 128
# Rows that crowd one place cut others off. So a vector with more copies than this is scanned and
# not linked, and "auto" checks that the rows still find themselves after every few changes.
MOST_COPIES, TARGET_SELF_RECALL, CHANGES_PER_CHECK = 8, 0.99, 32
_LINKED_AT_ONCE = 4096  # Ctrl-C waits for one such block
_LINK_ARRAYS = ("levels", "offsets", "neighbors")


class Graph:
    """An HNSW graph that follows the changes of an id map. Its owner must serialise calls.

    Node i is the row with the key ``_keys[i]``. faiss cannot delete, so the node of a removed row
    stays as a waypoint, until a third of the nodes are such and the graph is built anew.
    Every search scans the rows that are no nodes: the latest few, and the copies.
    """

    def __init__(self, ef_search: Any) -> None:
        self._faiss, self._requested = require("faiss", "hnsw"), ef_search
        self._process: int | None = None
        self.clear()

    def clear(self) -> None:
        self._index: Any = None
        self._id_map, self._origin = IdMap(), np.empty(0)
        self._keys, self._is_live = np.empty(0, np.int64), np.empty(0, bool)
        self._contents = np.empty(0)  # a hash of each node's vector
        self._copies = self._scanned = np.empty(0, np.int64)
        self._next_key = self._n_unchecked = 0
        self._filter: tuple[Where, Array, Array, int] | None = None
        self._tuned: int | None = None
        self._tuned_size = self._index_ef = self.n_unsaved = 0

    @property
    def is_empty(self) -> bool:
        return self._index is None

    @property
    def ef_search(self) -> int | None:
        return self._tuned if self._requested == "auto" else int(self._requested)

    def _start(self, id_map: IdMap) -> None:
        first = id_map.parts[0].rows.embeddings
        self._origin = origin_for(first)
        self._has_offset = bool(self._origin.any())
        self._index = self._faiss.IndexHNSWFlat(first.shape[1], N_LINKS)
        self._index.hnsw.efConstruction = EF_CONSTRUCTION

    def follow(self, id_map: IdMap) -> None:
        """Bring the graph up to date with a later snapshot."""
        if id_map is self._id_map:
            return
        try:
            self._follow(id_map)
            if self._n_unchecked >= CHANGES_PER_CHECK:
                self._check_reach()
        except BaseException:  # an interrupted graph may be half linked
            self.clear()
            raise

    def _follow(self, id_map: IdMap) -> None:
        blocks = list(id_map.rows_from(self._next_key))
        n_kept = id_map.size - sum(len(keys) for _, keys in blocks)
        if 3 * n_kept < 2 * len(self._keys):
            self.clear()
            blocks = list(id_map.rows_from(0))
        elif n_kept < np.count_nonzero(self._is_live) + len(self._copies):
            kept = id_map.keys_where({})
            was_live, self._is_live = self._is_live, np.isin(self._keys, kept)
            self._copies = self._copies[np.isin(self._copies, kept)]
            self._blank(np.flatnonzero(was_live & ~self._is_live))
        self._id_map, self._filter, self._scanned = id_map, None, self._copies
        if not blocks:
            return
        keys = np.concatenate([keys for _, keys in blocks])
        if len(keys) <= MOST_WAITING and len(self._keys) >= BULK_ROWS:
            self._scanned = np.concatenate([self._copies, keys])
            return
        if self.is_empty:
            self._start(id_map)
        self._next_key = int(keys[-1]) + 1
        vectors = np.concatenate([coarse(rows.embeddings, self._origin) for rows, _ in blocks])
        is_new = ~self._are_copies(content_keys(vectors))
        self._copies = self._scanned = np.concatenate([self._copies, keys[~is_new]])
        generator = np.random.default_rng(0)
        order = generator.permutation(np.flatnonzero(is_new))
        candidates = np.concatenate([self._keys[self._is_live], keys[order]])
        if len(candidates) < max(BULK_ROWS, GROWTH * self._tuned_size):
            return self._link(vectors, keys, order)
        # A row that is in the graph finds its neighbours too easily, so new probes are held back.
        probes = candidates[-N_PROBES:]
        self._link(vectors, keys, order[:-N_PROBES])
        self._tuned, self._tuned_size = self._tune(probes), len(candidates)
        self._link(vectors, keys, order[-N_PROBES:])

    def _are_copies(self, contents: Array) -> Array:
        """Mark the hashes that occur too often, among themselves and the nodes."""
        every = np.concatenate([contents, self._contents[np.isin(self._contents, contents)]])
        _, places, counts = np.unique(every, return_inverse=True, return_counts=True)
        return counts[places[: len(contents)]] > MOST_COPIES

    def _on_threads(self, call: Callable[[], Any], n_jobs: int | None = None) -> Any:
        """Call faiss from this process's own thread, since a forked one would wait for OpenMP.

        The thread stays, because OpenMP's threads end after it, and a fork can catch their locks.
        """
        if self._process != os.getpid():
            self._process, self._thread = os.getpid(), ThreadPoolExecutor(1)
        with start_workers(n_jobs) as workers:
            self._thread.submit(self._faiss.omp_set_num_threads, workers.n_threads)
            outcome = self._thread.submit(call)
            try:
                return outcome.result()
            finally:
                wait([outcome])

    def _link(self, vectors: Array, keys: Array, rows: Array) -> None:
        contents = [self._contents]
        for block in row_blocks(len(rows), _LINKED_AT_ONCE):
            self._on_threads(partial(self._index.add, added := vectors[rows[block]]))
            contents.append(content_keys(added))
        self._keys = np.concatenate([self._keys, keys[rows]])
        self._contents = np.concatenate(contents)
        self._is_live = np.concatenate([self._is_live, np.ones(len(rows), bool)])
        self.n_unsaved += len(rows)
        self._n_unchecked += len(rows)

    def _view(self, vector: Any) -> Array:
        return self._faiss.rev_swig_ptr(vector.data(), vector.size())

    def _vectors(self) -> Array:
        storage = self._faiss.downcast_index(self._index.storage)
        return self._view(storage.codes).view(np.float32).reshape(len(self._keys), -1)

    def _blank(self, nodes: Array) -> None:
        """Replace the embeddings of removed rows by the mean of the rows that they link to."""
        if len(nodes) == 0:
            return
        vectors, hnsw = self._vectors(), self._index.hnsw
        links, offsets = self._view(hnsw.neighbors), self._view(hnsw.offsets)
        self._contents[nodes] = np.nan
        self._n_unchecked += len(nodes)
        for node in nodes:
            linked = links[offsets[node] :][: 2 * N_LINKS]
            linked = linked[(linked >= 0) & self._is_live[linked]]
            vectors[node] = vectors[linked].mean(axis=0) if len(linked) > 1 else 0

    @property
    def _most_ef(self) -> int:
        """The ef above which an exact search would be faster."""
        return max(2 * LEAST_EF, self._id_map.size // 128)

    def _check_reach(self) -> None:
        """Raise the automatic ef until the rows find themselves, or else search exactly."""
        self._n_unchecked, live = 0, np.flatnonzero(self._is_live)
        if self._requested != "auto" or self._tuned is None or len(live) == 0:
            return
        probes = self._vectors()[np.random.default_rng(len(live)).choice(live, 2 * N_PROBES)]
        while self._tuned <= self._most_ef:
            if np.mean(self._nearest(probes, 1, self._tuned)[0] == 0) >= TARGET_SELF_RECALL:
                return
            self._tuned = math.ceil(GROWTH * self._tuned)
        self._tuned = None

    def _tune(self, probes: Array) -> int | None:
        """Find the least ef that reaches the target, or None if an exact search would be faster."""
        id_map, is_allowed = self._id_map, self._is_live & ~np.isin(self._keys, probes)
        recent = id_map.rows_from(int(probes.min()))
        queries = np.vstack([rows.embeddings[np.isin(keys, probes)] for rows, keys in recent])
        truth = id_map.with_keys_as_ids().search(queries, 10 + N_PROBES, {}, None)
        is_other = ~np.isin(truth.ids.astype(np.int64), probes)
        tenth = np.array(
            [row[kept][9:10] for row, kept in zip(truth.distances, is_other, strict=True)]
        )
        most = self._most_ef
        last = self._tuned or (most if self._tuned_size else LEAST_EF)
        ef = max(LEAST_EF, int(last / GROWTH**2))
        while ef <= most:
            nodes = self._nodes(queries, ef, ef)
            # A search measures only the graph's first ten, so later ones must not count here.
            is_other = (nodes >= 0) & is_allowed[nodes]
            nodes[~is_other | (is_other.cumsum(axis=1) > 10)] = -1
            found, _ = id_map.rank(queries, nodes, self._keys, self._scanned, 10)
            if np.mean(found.distances <= tenth * (1 + 1e-9)) >= TARGET_RECALL:
                return ef
            ef = math.ceil(GROWTH * ef)
        return None

    def _nearest(self, vectors: Array, n_asked: int, ef: int, n_jobs: int | None = None) -> Any:
        if ef != self._index_ef:
            self._index.hnsw.efSearch = self._index_ef = ef
        if len(vectors) == 1:  # for which faiss starts no threads
            return self._index.search(vectors, n_asked)
        return self._on_threads(partial(self._index.search, vectors, n_asked), n_jobs)

    def _nodes(self, embeddings: Array, n_asked: int, ef: int, n_jobs: int | None = None) -> Array:
        """Return each query's nearest nodes, padded with -1 if the graph reaches too few."""
        if embeddings.dtype != np.float32 or self._has_offset:
            embeddings = coarse(embeddings, self._origin)
        return self._nearest(embeddings, n_asked, ef, n_jobs)[1]

    def _allowed(self, where: Where) -> tuple[Array, Array, int]:
        """Filter the nodes' keys, by a -1 for each that fails, and the scanned keys.

        The last result counts the nodes that pass.
        """
        if not where:
            return self._keys, self._scanned, self._id_map.size - len(self._scanned)
        if self._filter is None or self._filter[0] != where:
            passing = self._id_map.keys_where(where)
            keys = np.where(np.isin(self._keys, passing), self._keys, -1)
            scanned = self._scanned[np.isin(self._scanned, passing)]
            self._filter = where, keys, scanned, len(passing) - len(scanned)
        return self._filter[1:]

    def search(self, id_map: IdMap, query: Query) -> Neighbors:
        self.follow(id_map)
        embeddings, _, k, where, n_jobs, with_metadata = query
        keys, scanned, n_allowed = self._allowed(where)
        # The fewer nodes pass, the more must be seen to meet k of them.
        dilution = len(keys) / max(1, n_allowed)
        n_asked = k if dilution == 1 else math.ceil((2 * k + 8) * dilution)
        ef = self.ef_search and max(n_asked, math.ceil(self.ef_search * max(1, k / 10) * dilution))
        if ef is None or n_allowed <= 16 * ef or 16 * len(self._copies) > n_allowed:
            return id_map.search(embeddings, k, where, n_jobs)
        if len(embeddings) == 1:
            nodes = self._nodes(embeddings, n_asked, ef)
            found, is_full = id_map.rank(embeddings, nodes, keys, scanned, k, with_metadata)
            return found if is_full else id_map.search(embeddings, k, where, n_jobs)
        found = Neighbors.none(len(embeddings), k)
        for block in row_blocks(len(embeddings), BLOCK_ENTRIES // n_asked):
            nodes = self._nodes(embeddings[block], n_asked, ef, n_jobs)
            ranked, _ = id_map.rank(embeddings[block], nodes, keys, scanned, k, with_metadata)
            found.put(block, ranked)
        if (is_short := np.isinf(found.distances[:, -1])).any():
            found.put(is_short, id_map.search(embeddings[is_short], k, where, n_jobs))
        return found

    def links(self) -> dict[str, Array]:
        """Return the graph's structure, which holds no embedding."""
        hnsw = self._index.hnsw
        numbers = [hnsw.entry_point, hnsw.max_level, self._tuned or 0, self._tuned_size]
        arrays = {name: self._view(getattr(hnsw, name)) for name in _LINK_ARRAYS}
        return arrays | {"keys": self._keys, "numbers": np.array(numbers)}

    def restore(self, links: Any, id_map: IdMap) -> None:
        """Take the structure that :meth:`links` gave for an earlier snapshot, if it still helps."""
        keys, kept = links["keys"], id_map.keys_where({})
        is_live = np.isin(keys, kept)
        if 3 * np.count_nonzero(is_live) < 2 * len(keys):
            return
        self._start(id_map)
        vectors, order = np.zeros((len(keys), self._index.d), np.float32), keys.argsort()
        for rows, own in id_map.rows_from(0):
            nodes = order[keys.searchsorted(own, sorter=order).clip(max=len(keys) - 1)]
            is_node = keys[nodes] == own
            vectors[nodes[is_node]] = coarse(rows.embeddings[is_node], self._origin)
        contents = content_keys(vectors)
        if self._are_copies(contents[is_live]).any():  # which have spoilt these links
            return self.clear()
        self._index.storage.add(vectors)
        self._index.ntotal, hnsw = len(keys), self._index.hnsw
        for name in _LINK_ARRAYS:
            self._faiss.copy_array_to_vector(links[name], getattr(hnsw, name))
        hnsw.entry_point, hnsw.max_level, tuned, self._tuned_size = links["numbers"].tolist()
        self._keys, self._is_live, self._tuned = keys, is_live, tuned or None
        self._contents, self._n_unchecked = contents, len(keys)
        self._next_key = int(keys.max()) + 1
        self._copies = np.setdiff1d(kept[kept < self._next_key], keys, assume_unique=True)
        self._blank(np.flatnonzero(~is_live))
