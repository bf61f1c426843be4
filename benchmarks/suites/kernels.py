"""Neighbour search, and the cost of compiling and loading the kernels."""

import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.data import DataSets, gaussian_classes
from benchmarks.report import rounded, seconds, slowdown, table
from benchmarks.runner import ROOT, run

TWO_FITS = """
import time
from sklearn.datasets import load_wine
from metriclearn import LMNN
X, y = load_wine(return_X_y=True)
for _ in range(2):
    started = time.perf_counter()
    LMNN().fit(X, y)
    print(time.perf_counter() - started)
"""


def neighbors(data: DataSets) -> str:
    rows = []
    for n_features in (8, 64):
        mixing = np.random.default_rng(1).normal(size=(n_features, n_features))
        for dtype in ("float64", "float32"):
            X = (gaussian_classes(60_000, n_features, 1)["X"] @ mixing).astype(dtype)
            problem = {"X": X[:50_000], "queries": X[50_000:]}
            ours = run("linear.our_neighbors", problem, warm_up={"X": X[:99], "queries": X[:9]})
            peer = run("linear.sklearn_neighbors", problem)
            agreement = np.mean(np.sort(ours["indices"]) == np.sort(peer["indices"]))
            timing = seconds(ours), seconds(peer), slowdown(peer, ours)
            rows.append([n_features, dtype, *timing, f"{agreement:.3%}"])
    header = ["Features", "Type", "Seconds", "scikit-learn", "Ratio", "Same neighbours"]
    return table(header, rows)


def startup(data: DataSets) -> str:
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for process in ("the first after installation", "a later one"):
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            command = [sys.executable, "-c", TWO_FITS]
            printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
            rows.append([process, *(rounded(float(line)) for line in printed.split())])
    return table(["Process", "First fit, seconds", "Second fit"], rows)
