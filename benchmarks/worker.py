"""Runs one contestant in this process: ``python -m benchmarks.worker JOB OUTPUT``.

It also runs in the peers' environment, so it imports nothing of metriclearn.
"""

import pickle
import re
import signal
import statistics
import sys
import time
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

# Quick fits are repeated, up to this many times or seconds, and the median counts.
MOST_REPEATS = 25
REPEAT_SECONDS = 5


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def main(job_path: str, output_path: str) -> None:
    warnings.simplefilter("ignore")
    job = pickle.loads(Path(job_path).read_bytes())
    Path(job_path).unlink()
    with open(output_path, "wb", buffering=0) as output:

        def watch(L: Any) -> None:
            pickle.dump({"iterate": L, "seconds": time.perf_counter() - started}, output)

        module, builder = job["contestant"].rsplit(".", 1)
        options = job["options"] | ({"watch": watch} if job["trace"] else {})
        fit = getattr(import_module(f"benchmarks.contestants.{module}"), builder)(**options)
        if job["warm_up"] is not None:
            fit(job["warm_up"])
        for data in job["problems"]:
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
            resting, times = _megabytes("VmRSS"), []
            while not times or (job["repeat"] and len(times) < MOST_REPEATS):
                # The alarm's default action also stops compiled code.
                signal.alarm(job["cap"])
                started = time.perf_counter()
                outcome = fit(data)
                times.append(time.perf_counter() - started)
                if sum(times) > REPEAT_SECONDS:
                    break
            signal.alarm(0)
            peak = _megabytes("VmHWM")
            measured = {"seconds": statistics.median(times), "peak": peak, "added": peak - resting}
            pickle.dump(measured | outcome, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
