"""A gallery on a database: approximate search among a million rows."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import DataSets
from benchmarks.report import rounded, table
from metriclearn import Gallery

WIDTH, N_LATENT, N_QUERIES = 128, 16, 1000
Action = Callable[[np.ndarray], Any]


def _embeddings(n_rows: int, seed: int) -> np.ndarray:
    """Noisy points near a subspace, since learned embeddings fill far fewer dimensions than 128."""
    generator = np.random.default_rng(seed)
    basis = np.random.default_rng(0).standard_normal((N_LATENT, WIDTH), np.float32) / N_LATENT**0.5
    signal = generator.standard_normal((n_rows, N_LATENT), np.float32) @ basis
    return signal + 0.1 * generator.standard_normal((n_rows, WIDTH), np.float32)


def _interleaved_ms(actions: Sequence[Action], rows: np.ndarray, turn: int) -> list[float]:
    """Return each action's median time on one row. They take turns, so all meet the same load."""
    times: list[list[float]] = [[] for _ in actions]
    for start in range(0, len(rows), turn):
        for number, (action, own) in enumerate(zip(actions, times, strict=True)):
            # Each starts at another row, so that none finds its query's path in the cache.
            shifted = np.roll(rows, number * len(rows) // len(actions), axis=0)
            for row in shifted[start : start + turn, None]:
                started = time.perf_counter()
                action(row)
                own.append(time.perf_counter() - started)
    return [1e3 * statistics.median(own) for own in times]


def _filled(path: Path, size: int) -> Gallery:
    """Enrol rows under their numbers, and open the file again as another process would."""
    with Gallery(None, store=f"sqlite:///{path}", index="hnsw") as gallery:
        gallery.enroll(_embeddings(size, 1), np.arange(size))
    return Gallery(None, store=f"sqlite:///{path}", index="hnsw")


def _bare(gallery: Gallery, ef: int) -> Action:
    """Search the gallery's own graph, so that no luck in building one enters the comparison."""
    import faiss

    index, options = gallery._store._graph._index, faiss.SearchParametersHNSW(efSearch=ef)
    return lambda rows: index.search(rows, 10, params=options)[1]


def _query_table(gallery: Gallery) -> str:
    import faiss

    queries = _embeddings(N_QUERIES, 2)
    truth = faiss.knn(queries, _embeddings(len(gallery), 1), 10)[1]

    def recall(found: np.ndarray) -> float:
        return float(np.mean((found[:, :, None] == truth[:, None]).any(axis=1)))

    def line(name: str, each: Gallery) -> list[str]:
        share, ef = recall(each.search(queries, 10)[0]), each.ef_search_
        searches = [partial(each.search, k=10), _bare(each, ef)]
        ours, theirs = _interleaved_ms(searches, np.tile(queries, (5, 1)), turn=100)
        times = rounded(ours), rounded(theirs), f"{ours / theirs:.2f}×"
        return [f"{ef}, {name}", f"{share:.3f}", *times]

    rows, keys = [line('by `"auto"`', gallery)], gallery._store._graph._keys
    efs = itertools.count(10, 2)
    least = next(ef for ef in efs if recall(keys[_bare(gallery, ef)(queries)]) >= 0.95)
    with Gallery(None, store=gallery.store, index="hnsw", ef_search=least) as fixed:
        rows.append(line("the least for a recall of 0.95", fixed))
    return table(["`ef_search`", "Recall@10", "Gallery, ms", "Bare faiss, ms", "Ratio"], rows)


def _enrolment_table(galleries: Sequence[Gallery]) -> str:
    new, sizes = _embeddings(200, 3), [f"{len(gallery):,}" for gallery in galleries]
    enrol = [partial(gallery.enroll, ids="new") for gallery in galleries]
    alone = _interleaved_ms(enrol, new, turn=5)
    for gallery in galleries:
        gallery.search(new[:1])  # the first search reads the whole file
    and_search = [lambda row, g=gallery: g.enroll(row, "new").search(row) for gallery in galleries]
    both = _interleaved_ms(and_search, _embeddings(200, 4), turn=5)
    rows = zip(sizes, map(rounded, alone), map(rounded, both), strict=True)
    return table(["Rows", "Enrol one row, ms", "Enrol one and then search, ms"], rows)


def hnsw_gallery(data: DataSets, sizes: Sequence[int] = (10**4, 10**5, 10**6)) -> str:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        galleries = [stack.enter_context(_filled(Path(folder, f"{n}.db"), n)) for n in sizes]
        return _query_table(galleries[-1]) + "\n" + _enrolment_table(galleries)
