"""LMNN with a sample of anchors: on threads, on Dask, and from files that no process holds."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.data import WARM_UP, DataSets, gaussian_classes
from benchmarks.judges import knn_error
from benchmarks.report import megabytes, seconds, slowdown, table
from benchmarks.runner import run
from metriclearn import LMNN

N_ANCHORS = 5000
# How far apart the means of the ten classes lie in each feature, in units of the noise.
SPREADS = {"distinct": 0.7, "heavily overlapping": 0.2}
ONCE = {"warm_up": WARM_UP, "repeat": False, "max_anchors": N_ANCHORS}


def _in_float32(n_rows: int, apart: float) -> dict[str, np.ndarray]:
    problem = gaussian_classes(n_rows, 32, apart)
    return problem | {"X": problem["X"].astype(np.float32)}


def anchors_speed(data: DataSets) -> str:
    rows = []
    for classes, apart in SPREADS.items():
        small = run("linear.ours", _in_float32(100_000, apart), learner="LMNN", **ONCE)
        problem = _in_float32(1_000_000, apart)
        large = run("linear.ours", problem, learner="LMNN", **ONCE)
        workers = run("cluster.on_dask", problem, **ONCE)
        growth = seconds(small), seconds(large), slowdown(large, small)
        cost = megabytes(large, "added"), f"{large['duality_gap_']:.2%}"
        rows.append([classes, *growth, *cost, seconds(workers), slowdown(workers, large)])
    sizes = ["100,000 rows, s", "1,000,000 rows, s", "Growth", "MB added", "Gap"]
    return table(["Classes", *sizes, "On two workers, s", "Against threads"], rows)


def anchors_error(data: DataSets) -> str:
    rows = []
    for name in ("letter", "mnist"):
        split = data.full_size(name)
        anchored, alone = [], []
        for seed in range(3):
            model = LMNN(max_anchors=N_ANCHORS, random_state=seed).fit(split.X, split.y)
            anchored.append(knn_error(model.components_, split))
            sampled = LMNN().fit(split.X[model.anchors_], split.y[model.anchors_])
            alone.append(knn_error(sampled.components_, split))
        maps = np.eye(split.X.shape[1]), LMNN().fit(split.X, split.y).components_
        spans = (f"{np.mean(e):.2f} ({min(e):.2f} to {max(e):.2f})" for e in (anchored, alone))
        rows.append([name, *(f"{knn_error(L, split):.2f}" for L in maps), *spans])
    return table(["Set", "Euclidean", "All rows", "5,000 anchors", "Those 5,000 rows alone"], rows)


def _write_parquet(folder: str, n_files: int, n_rows: int) -> None:
    generator = np.random.default_rng(0)
    means = SPREADS["distinct"] * generator.normal(size=(10, 32)).astype(np.float32)
    for number in range(n_files):
        y = generator.integers(10, size=n_rows)
        X = means[y] + generator.standard_normal((n_rows, 32), np.float32)
        frame = pd.DataFrame(X).add_prefix("x").assign(label=y)
        frame.to_parquet(Path(folder, f"{number}.parquet"), use_dictionary=False)


def parquet(data: DataSets) -> str:
    n_files, n_rows, limit = 100, 100_000, 800
    with tempfile.TemporaryDirectory() as folder:
        _write_parquet(folder, n_files, n_rows)
        result = run("cluster.on_dask", {"folder": folder}, memory_limit=f"{limit}MB", **ONCE)
    sizes = f"{n_files * n_rows:,}", f"{n_files * n_rows * 32 * 4 / 1e6:,.0f}", seconds(result)
    memory = megabytes(result), limit, megabytes(result, "worker_peak")
    header = ["Rows", "Data MB", "Seconds", "Client's peak MB", "Worker's limit", "Worker's peak"]
    return table([*header, "Gap"], [[*sizes, *memory, f"{result['duality_gap_']:.2%}"]])
