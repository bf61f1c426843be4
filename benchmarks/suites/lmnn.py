"""LMNN's time, memory and error."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.data import WARM_UP, DataSets, gaussian_classes
from benchmarks.judges import LMNNObjective, knn_error
from benchmarks.report import RESULTS, megabytes, rounded, seconds, slowdown, table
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


def lmnn_other_libraries(data: DataSets) -> str:
    rows = []
    for name in SPEED_SETS:
        split = data.full_size(name)
        problem, objective = split.training, LMNNObjective(split.X, split.y)
        bound, long_cap = _lower_bound(problem), 240 if name == "letter" else 60
        results = {
            "metric-learn": run("peers.metric_learn_lmnn", problem, trace=True, cap=long_cap),
            "mlpack": run("peers.mlpack_lmnn", problem, cap=60),
            "scikit-learn NCA": run("linear.sklearn_nca", problem, cap=60),
        }
        for library, result in results.items():
            L, is_first = _last_map(result), library == "metric-learn"
            error = "" if L is None else f"{knn_error(L, split):.2f}"
            excess = f"{objective(L) / bound - 1:.1%}" if is_first and L is not None else ""
            cost = seconds(result), megabytes(result)
            rows.append([name if is_first else "", library, *cost, error, excess])
    return table(["Set", "Library", "Seconds", "Peak MB", "Error %", "Above the optimum"], rows)


def lmnn_large(data: DataSets) -> str:
    rows = []
    for name in ("isolet", "mnist"):
        problem = data.full_size(name).training
        product = run("linear.full_product", problem)
        two, one = (_ours(problem, n_jobs=n_jobs, **PUBLISHED) for n_jobs in (2, 1))
        default = _ours(problem)
        cost = seconds(two), f"{two.seconds / product.seconds:.1f}", megabytes(two)
        ratios = slowdown(one, two), slowdown(default, two)
        rows.append([name, *cost, f"{two['duality_gap_']:.2%}", *ratios])
    header = ["Set", "Seconds", "In float32 products", "Peak MB", "Gap", "One thread", "Defaults"]
    return table(header, rows)


def lmnn_memory(data: DataSets) -> str:
    rows = []
    for classes, apart in (("distinct", 1.0), ("heavily overlapping", 0.2)):
        for n_rows in (20_000, 60_000, 200_000):
            result = _ours(gaussian_classes(n_rows, 16, apart), repeat=False, **PUBLISHED)
            per_row = rounded(1e3 * result["added"] / n_rows)
            cost = seconds(result), megabytes(result, "added"), per_row
            rows.append([classes, f"{n_rows:,}", *cost, f"{result['duality_gap_']:.2%}"])
    return table(["Classes", "Rows", "Seconds", "MB added by the fit", "kB per row", "Gap"], rows)


def lmnn_rules(data: DataSets) -> str:
    rows = []
    for name in ("letter", "isolet", "mnist"):
        split = data.full_size(name)
        result = run("linear.classifier_errors", split._asdict(), repeat=False)
        errors = knn_error(np.eye(split.X.shape[1]), split), result["knn"], result["energy"]
        rows.append([name, *(f"{error:.2f}" for error in errors)])
    return table(["Set", "Euclidean 3-NN", '`rule="knn"`', '`rule="energy"`'], rows)
