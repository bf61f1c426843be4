"""A gallery on a database: approximate search among a million rows, and kills during writes."""

import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import DataSets
from benchmarks.report import rounded, table
from metriclearn import Gallery

WIDTH, N_LATENT, N_QUERIES, N_KILLS = 128, 16, 1000, 100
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


def _rows_of(step: int) -> np.ndarray:
    return _embeddings(1 + 37 * step % 200, step)


def _change_forever(url: str, first: int, acknowledged: Any) -> None:
    """Each even step enrols an id, and each odd step removes one that was enrolled earlier."""
    gallery = Gallery(None, store=url)
    for step in itertools.count(first):
        if step % 2 == 0:
            gallery.enroll(_rows_of(step), step, {"step": step})
        elif step > 9:
            gallery.remove(step - 11)
        acknowledged.value = step + 1


def _holds(gallery: Gallery, n_steps: int) -> bool:
    """Say whether the gallery is exactly as that many steps leave it."""
    expected = [step for step in range(0, n_steps, 2) if step + 11 >= n_steps]
    if gallery.identities != expected or not expected:
        return gallery.identities == expected and len(gallery) == 0
    X = np.vstack([_rows_of(step) for step in expected])
    ids, distances, metadata = (a[0] for a in gallery.search(X[:1], 10**6, return_metadata=True))
    return (
        len(gallery) == len(X)
        and Counter(ids) == {step: len(_rows_of(step)) for step in expected}
        and np.allclose(distances, np.sort(np.linalg.norm(X - X[0], axis=1)))
        and [record["step"] for record in metadata] == ids.tolist()
    )


def _kill_repeatedly(url: str) -> list[int]:
    context, generator = multiprocessing.get_context("fork"), np.random.default_rng(0)
    acknowledged, n_steps, outcomes = context.RawValue("q"), 0, Counter()
    for _ in range(N_KILLS):
        acknowledged.value = n_steps
        writer = context.Process(target=_change_forever, args=(url, n_steps, acknowledged))
        writer.start()
        while acknowledged.value == n_steps and writer.is_alive():
            time.sleep(0.001)
        time.sleep(generator.uniform(0, 0.03))
        writer.kill()
        writer.join()
        with Gallery(None, store=url) as gallery:
            gallery.remove([])  # waits for a commit that the server may still be carrying out
            done = acknowledged.value
            whole = [count for count in (done, done + 1) if _holds(gallery, count)]
        if not whole:
            outcomes["damaged"] += 1
            break
        n_steps = whole[0]
        outcomes["kept" if n_steps > done else "undone"] += 1
    return [n_steps, outcomes["undone"], outcomes["kept"], outcomes["damaged"]]


def kills(data: DataSets) -> str:
    from tests.postgres import running_server

    with tempfile.TemporaryDirectory() as folder, running_server() as server:
        stores = {"SQLite": f"sqlite:///{folder}/gallery.db", "PostgreSQL": server}
        rows = [[name, *_kill_repeatedly(url)] for name, url in stores.items()]
    last = ["Last change undone whole", "Kept whole", "Lost or half written"]
    return table(["Store", "Changes made", *last], rows)
