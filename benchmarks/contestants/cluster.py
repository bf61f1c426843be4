"""LMNN on two one-thread Dask workers of a local cluster."""

import resource
from typing import Any

import dask.dataframe as dd
from distributed import Client

from benchmarks.contestants import Fit, Problem
from metriclearn import LMNN


def on_dask(memory_limit: str = "auto", **options: Any) -> Fit:
    """Fit to the problem's arrays, or to its folder of Parquet files."""
    client = Client(
        n_workers=2, threads_per_worker=1, memory_limit=memory_limit, dashboard_address=None
    )

    def fit(problem: Problem) -> dict[str, Any]:
        if "folder" in problem:
            frame = dd.read_parquet(problem["folder"])
            problem = {"X": frame.drop(columns="label"), "y": frame["label"]}
        with client.as_current():
            model = LMNN(backend="dask", random_state=0, **options).fit(problem["X"], problem["y"])
        peaks = client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
        return {"duality_gap_": model.duality_gap_, "worker_peak": max(peaks.values())}

    return fit
