"""LMNN's time, memory and error."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from benchmarks.data import WARM_UP, DataSets, Split, embeddings, gaussian_classes, sparse_topics
from benchmarks.judges import LMNNObjective, knn_error
from benchmarks.report import RESULTS, megabytes, seconds, slowdown, table
from benchmarks.runner import Run, run

PUBLISHED = {"alpha": 0, "n_passes": 1}
SPEED_SETS = ("wine", "digits", "letter", "isolet")
WIDE_SETS = ("usps", "isolet", "mnist")
SPARSE_WARM_UP = sparse_topics(300, 20_000)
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


def _race(name: str, split: Split, results: dict[str, Run]) -> list[list[str]]:
    ours = results["metriclearn"]
    return [
        [
            name if result is ours else "",
            library,
            *(seconds(result), slowdown(result, ours), megabytes(result)),
            f"{knn_error(result['L'], split):.2f}",
            f"{result['duality_gap_']:.2%}" if library != "PyLMNN" else "",
        ]
        for library, result in results.items()
    ]


def lmnn_speed(data: DataSets) -> str:
    rows, curves, bounds = [], {}, {}
    splits = [(data.full_size(name), name) for name in SPEED_SETS]
    for split, name in splits + [(data.full_width(name), name) for name in WIDE_SETS]:
        problem, is_plotted = split.training, name in SPEED_SETS[1:] and name not in curves
        ours, peer = _ours(problem, **PUBLISHED), run("peers.pylmnn", problem, trace=is_plotted)
        results = {"metriclearn": ours, "metriclearn, defaults": _ours(problem), "PyLMNN": peer}
        rows += _race("{}, {:,} × {}".format(name, *split.X.shape), split, results)
        if is_plotted:
            history, bounds[name] = ours["history_"], _lower_bound(problem)
            curves[name] = {
                "metriclearn": ([h["seconds"] for h in history], [h["objective"] for h in history]),
                "PyLMNN": _curve(peer, LMNNObjective(split.X, split.y)),
            }
    _plot(curves, bounds)
    return table(["Set", "Library", "Seconds", "Ratio", "Peak MB", "Error %", "Gap"], rows)


def lmnn_text(data: DataSets) -> str:
    split = data.full_width("banking77")
    rivals = {"3-NN": KNeighborsClassifier(3), "`LinearSVC()`": LinearSVC()}
    scores = [model.fit(split.X, split.y).score(*split[1::2]) for model in rivals.values()]
    rows = [
        [name, "", f"{100 - 100 * score:.2f}"] for name, score in zip(rivals, scores, strict=True)
    ]
    for learner in ("MMC", "LMNN"):
        result = run("linear.ours", split.training, warm_up=SPARSE_WARM_UP, learner=learner)
        rows.append(
            [f"`{learner}()` and 3-NN", seconds(result), f"{knn_error(result['L'], split):.2f}"]
        )
    return table(["Model", "Seconds", "Error %"], rows)


def lmnn_scale(data: DataSets) -> str:
    clean, anchored = gaussian_classes(3000, 8, 1.5), {"max_anchors": 5000}
    outlier = np.where(np.c_[:3000] == 7, 9999, clean["X"])
    # The same noise over the size of another normal number has Cauchy's distribution.
    noise = clean["X"] - np.array([clean["X"][label::10].mean(axis=0) for label in clean["y"]])
    heavy = clean["X"] - noise + noise / abs(np.random.default_rng(1).normal(size=noise.shape))
    problems = [
        ("distinct classes", lambda: clean, {}),
        ("with one row at 9,999", lambda: clean | {"X": outlier}, {}),
        ("with Cauchy noise", lambda: clean | {"X": heavy}, {}),
        ("distinct classes", partial(gaussian_classes, 1_000_000, 32, 0.7), anchored),
        ("like embeddings", partial(embeddings, 5000, 768), {}),
        ("like embeddings", partial(embeddings, 50_000, 768), {}),
        ("sparse, like text", partial(sparse_topics, 100_000, 100_000), anchored),
    ]
    rows = []
    for kind, make, options in problems:
        result = _ours(problem := make(), **options)
        shape, gap = "{:,} × {:,}".format(*problem["X"].shape), result["duality_gap_"]
        cost = seconds(result), megabytes(result), "" if np.isnan(gap) else f"{gap:.2%}"
        rows.append([kind, shape, options.get("max_anchors", "all"), *cost])
    return table(["Data", "Rows × features", "Anchors", "Seconds", "Peak MB", "Gap"], rows)
