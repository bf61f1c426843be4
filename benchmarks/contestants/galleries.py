"""A million embeddings, in a Gallery and in faiss's exact index."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contestants import Fit, Problem


def _median_seconds(action: Callable[[], Any], n_times: int) -> float:
    times = []
    for _ in range(n_times):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def million(library: str) -> Fit:
    if library == "faiss":
        from faiss import IndexFlatL2 as Index
    else:
        from metriclearn import Gallery as Index

    def measure(problem: Problem) -> dict[str, Any]:
        generator, is_faiss = np.random.default_rng(0), library == "faiss"
        index, size = Index(128 if is_faiss else None), 0

        def enrol(count: int) -> None:
            nonlocal size
            rows = generator.standard_normal((count, 128), np.float32)
            index.add(rows) if is_faiss else index.enroll(rows, np.arange(size, size + count))
            size += count

        enrol(1000)
        found = {"early": _median_seconds(lambda: enrol(1), 200)}
        while size < problem["size"]:
            enrol(min(10_000, problem["size"] - size))
        found["late"] = _median_seconds(lambda: enrol(1), 200)
        queries = generator.standard_normal((1000, 128), np.float32)
        found["single"] = _median_seconds(lambda: index.search(queries[:1], 10), 15)
        found["batch"] = _median_seconds(lambda: index.search(queries, 10), 3)
        return found | {"nearest": index.search(queries[:50], 10)[is_faiss]}

    return measure
