"""LMNN on Dask beside threads, and an estimate for sizes that were not run."""

from benchmarks.data import WARM_UP, DataSets
from benchmarks.report import rounded, seconds, slowdown, table
from benchmarks.runner import run
from benchmarks.suites.lmnn import PUBLISHED


def dask(data: DataSets) -> str:
    split, rows = data.full_size("mnist"), []
    for n_rows in (15_000, 60_000):
        problem = {"X": split.X[:n_rows], "y": split.y[:n_rows]}
        options = {"warm_up": WARM_UP, "repeat": False}
        threads = run("linear.ours", problem, learner="LMNN", n_jobs=2, **options, **PUBLISHED)
        workers = run("cluster.on_dask", problem, **options)
        parts = [
            f"{count} in {spent:.1f} s" for count, spent in (workers["renew"], workers["evaluate"])
        ]
        timing = seconds(threads), seconds(workers), slowdown(workers, threads)
        rows.append([f"{n_rows:,}", *timing, *parts, rounded(workers["per_step"] / 1e3)])
    header = [
        "Rows",
        "Two threads, s",
        "Two workers, s",
        "Ratio",
        "Searches",
        "Steps",
        "kB per step",
    ]

    # Searches grow as n² and are shared out. Steps grow as n, and are taken as not shared at all.
    searching, stepping = workers["renew"][1], workers["evaluate"][1]
    at_home, estimates = workers.seconds - searching - stepping, []
    for size in (10**6, 10**7):
        growth = size / n_rows
        hours = [searching * growth**2 * 2 / cores / 3600 for cores in (2, 64, 1024)]
        others = stepping * growth / 3600, at_home * growth**2 / 3600
        estimates.append([f"{size:,}", *map(rounded, [*hours, *others])])
    parts = ["Searches on 2 cores", "on 64", "on 1,024", "Steps", "On the client, at most"]
    return table(header, rows) + "\n" + table(["Estimate in hours, for rows", *parts], estimates)
