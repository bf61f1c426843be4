"""LMNN on two one-thread Dask workers, with the time and the traffic of its parts."""

import statistics
import time
from typing import Any

import psutil
from distributed import Client

from benchmarks.contestants import Fit, Problem
from metriclearn import LMNN
from metriclearn.backends.on_dask import DaskHinge


def on_dask() -> Fit:
    client, calls = Client(n_workers=2, threads_per_worker=1, dashboard_address=None), {}

    def watch(method: str) -> None:
        original = getattr(DaskHinge, method)

        def watched(*arguments: Any) -> Any:
            started, sent = time.perf_counter(), psutil.net_io_counters(True)["lo"].bytes_sent
            result = original(*arguments)
            moved = psutil.net_io_counters(True)["lo"].bytes_sent - sent
            calls[method].append((time.perf_counter() - started, moved))
            return result

        setattr(DaskHinge, method, watched)

    watch("renew")
    watch("evaluate")

    def fit(problem: Problem) -> dict[str, Any]:
        calls.update(renew=[], evaluate=[])
        with client.as_current():
            model = LMNN(alpha=0, n_passes=1, backend="dask").fit(problem["X"], problem["y"])
        parts = {method: (len(made), sum(t for t, _ in made)) for method, made in calls.items()}
        per_step = statistics.median(moved for _, moved in calls["evaluate"])
        return parts | {"per_step": per_step, "duality_gap_": model.duality_gap_}

    return fit
