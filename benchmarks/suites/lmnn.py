"""LMNN's time, memory and error."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.data import WARM_UP, DataSets, gaussian_classes
from benchmarks.judges import LMNNObjective, knn_error
from benchmarks.report import RESULTS, megabytes, seconds, slowdown, table
from benchmarks.runner import Run, run

PUBLISHED = {"alpha": 0, "n_passes": 1}
SPEED_SETS = ("wine", "digits", "letter", "isolet")
Curve = tuple[list[float], list[float]]


def _ours(problem: dict[str, Any], **options: Any) -> Run:
    return run("linear.ours", problem, warm_up=WARM_UP, learner="LMNN", **options)


def _curve(result: Run, objective: LMNNObjective) -> Curve:
    chosen = np.unique(np.geomspace(1, len(result.iterates), 8).round().astype(int)) - 1
    iterates = [result.iterates[index] for index in chosen]
    return [i["seconds"] for i in iterates], [objective(i["iterate"]) for i in iterates]


def _plot(curves: dict[str, dict[str, Curve]], bounds: dict[str, float]) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(curves)), curves, strict=True):
        for library, (times, values) in curves[name].items():
            axes.loglog(times, np.array(values) / bounds[name] - 1, marker=".", label=library)
        axes.set(title=name, xlabel="seconds")
    figure.axes[0].set_ylabel("objective / optimum − 1")
    figure.axes[0].legend()
    figure.savefig(RESULTS / "lmnn_objective.png", dpi=100)


def _lower_bound(problem: dict[str, Any]) -> float:
    tight = _ours(problem, repeat=False, tol=1e-3, **PUBLISHED)
    return tight["objective_"] * (1 - tight["duality_gap_"])


def _last_map(result: Run) -> np.ndarray | None:
    maps = [i["iterate"] for i in result.iterates] + [o["L"] for o in result.outcomes]
    return maps[-1] if maps else None


def lmnn_speed(data: DataSets) -> str:
    rows, curves, bounds = [], {}, {}
    for name in SPEED_SETS:
        split = data.full_size(name)
        problem, objective = split.training, LMNNObjective(split.X, split.y)
        bounds[name], ours = _lower_bound(problem), _ours(problem, **PUBLISHED)
        peer = run("peers.pylmnn", problem, trace=True)
        results = {"metriclearn": ours, "metriclearn, defaults": _ours(problem), "PyLMNN": peer}
        for library, result in results.items():
            timing = seconds(result), slowdown(result, ours), megabytes(result)
            error = f"{knn_error(result['L'], split):.2f}"
            excess = f"{ours['objective_'] / bounds[name] - 1:.1%}" if result is ours else ""
            rows.append([name if result is ours else "", library, *timing, error, excess])
        if name != "wine":
            history = ours["history_"]
            curves[name] = {
                "metriclearn": ([h["seconds"] for h in history], [h["objective"] for h in history]),
                "PyLMNN": _curve(peer, objective),
            }
    _plot(curves, bounds)
    header = ["Set", "Library", "Seconds", "Ratio", "Peak MB", "Error %", "Above the optimum"]
    return table(header, rows)


def lmnn_scale(data: DataSets) -> str:
    problems = [
        ("distinct", gaussian_classes(100_000, 16, 1.0), {}),
        ("distinct", gaussian_classes(1_000_000, 32, 0.7), {"max_anchors": 5000}),
        ("heavily overlapping", gaussian_classes(1_000_000, 32, 0.2), {"max_anchors": 5000}),
    ]
    rows = []
    for classes, problem, options in problems:
        result = _ours(problem, repeat=False, **options)
        shape = "{:,} × {:,}".format(*problem["X"].shape)
        cost = seconds(result), megabytes(result, "added"), f"{result['duality_gap_']:.2%}"
        rows.append([classes, shape, options.get("max_anchors", "all"), *cost])
    return table(["Classes", "Rows × features", "Anchors", "Seconds", "MB added", "Gap"], rows)
