"""MMC's time and memory."""

import numpy as np

from benchmarks.data import WARM_UP, DataSets, gaussian_classes, with_pairs
from benchmarks.judges import mmc_objective
from benchmarks.report import megabytes, seconds, slowdown, table
from benchmarks.runner import run


def mmc_speed(data: DataSets) -> str:
    rows = []
    for name, n_each in (("wine", 200), ("digits", 2000), ("letter", 10_000)):
        problem = with_pairs(**data.full_size(name).training, n_each=n_each)
        ours = run("linear.ours", problem, warm_up=problem, learner="MMC", alpha=0)
        peer = run("peers.metric_learn_mmc", problem)
        bound = ours["objective_"] * (1 - ours["duality_gap_"])
        for library, result in (("metriclearn", ours), ("metric-learn", peer)):
            excess = f"{mmc_objective(result['L'], problem) / bound - 1:.2%}"
            timing = seconds(result), slowdown(result, ours), megabytes(result)
            rows.append([name, f"{2 * n_each:,}", library, *timing, excess])

    problem = gaussian_classes(100_000, 64, 0.3)
    first, offset = np.random.default_rng(0).integers(1, 100_000, size=(2, 1_000_000))
    offset[::2] = 10 * (offset[::2] // 10 + 1)  # labels repeat every ten rows
    pairs = np.column_stack([first, (first + offset) % 100_000])
    problem |= {"pairs": pairs, "same": np.equal(*problem["y"][pairs.T])}
    ours = run("linear.ours", problem, warm_up=WARM_UP, learner="MMC", alpha=0)
    timing = seconds(ours), "", megabytes(ours), f"{ours['duality_gap_']:.2%}"
    rows.append(["Gaussian, 100,000 × 64", "1,000,000", "metriclearn", *timing])
    header = ["Set", "Pairs", "Library", "Seconds", "Ratio", "Peak MB", "Above the optimum"]
    return table(header, rows)
