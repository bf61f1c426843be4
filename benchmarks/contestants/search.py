"""The retrieval adapter, on a corpus in memory or in a memmap."""

import time
from typing import Any

import numpy as np

from benchmarks.contestants import Fit, Problem
from metriclearn import RetrievalAdapter, metrics


def adapter(**options: Any) -> Fit:
    def fit(problem: Problem) -> dict[str, Any]:
        RetrievalAdapter(**options).fit(problem["queries"], problem["documents"], problem["pairs"])
        return {}

    return fit


def from_memmap() -> Fit:
    def fit_and_search(problem: Problem) -> dict[str, Any]:
        documents = np.load(problem["path"], mmap_mode="r")
        started = time.process_time()
        model = RetrievalAdapter().fit(problem["queries"], documents, problem["pairs"])
        fitted = time.process_time()
        score = model.score(problem["test_queries"], problem["test_pairs"])
        times = {"fit": fitted - started, "search": time.process_time() - fitted}
        raw = metrics.corpus_scores(problem["test_queries"], documents, problem["test_pairs"])
        return times | {"raw": raw["ndcg@10"], "adapted": score, "map": documents.nbytes / 1e6}

    return fit_and_search
