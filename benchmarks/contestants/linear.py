"""metriclearn's linear learners, and the parts of scikit-learn and NumPy that they race."""

from typing import Any

import numpy as np
from sklearn.neighbors import NearestNeighbors, NeighborhoodComponentsAnalysis
from sklearn.preprocessing import StandardScaler

import metriclearn
from benchmarks.contestants import Fit, Problem


def ours(learner: str, **options: Any) -> Fit:
    def fit(problem: Problem) -> dict[str, Any]:
        model = getattr(metriclearn, learner)(**options)
        if "random_state" in model.get_params():
            model.set_params(random_state=0)
        if "pairs" in problem:
            model.fit_pairs(problem["X"], problem["pairs"], problem["same"])
        else:
            model.fit(problem["X"], problem["y"])
        reported = ("objective_", "duality_gap_", "history_", "n_iter_")
        return {"L": model.components_} | {name: getattr(model, name, None) for name in reported}

    return fit


def classifier_errors() -> Fit:
    def fit(problem: Problem) -> dict[str, Any]:
        model = metriclearn.LMNNClassifier().fit(problem["X"], problem["y"])
        held = problem["X_test"], problem["y_test"]
        return {
            rule: 100 * (1 - model.set_params(rule=rule).score(*held)) for rule in ("knn", "energy")
        }

    return fit


def sklearn_nca(scale: bool = False, **options: Any) -> Fit:
    def fit(problem: Problem) -> dict[str, Any]:
        scales = StandardScaler().fit(problem["X"]).scale_ if scale else 1
        model = NeighborhoodComponentsAnalysis(random_state=0, **options)
        model.fit(problem["X"] / scales, problem["y"])
        return {"L": model.components_ / scales, "n_iter_": model.n_iter_}

    return fit


def full_product() -> Fit:
    """X Xᵀ in float32, a block of rows at a time."""

    def multiply(problem: Problem) -> dict[str, Any]:
        X = problem["X"].astype(np.float32)
        columns, out = X.T.copy(), np.empty((2000, len(X)), np.float32)
        for start in range(0, len(X), len(out)):
            rows = X[start : start + len(out)]
            np.matmul(rows, columns, out=out[: len(rows)])
        return {}

    return multiply


def our_neighbors() -> Fit:
    search = metriclearn.distances.nearest_neighbors
    return lambda problem: {"indices": search(problem["X"], problem["queries"], 10)[1]}


def sklearn_neighbors() -> Fit:
    def search(problem: Problem) -> dict[str, Any]:
        index = NearestNeighbors(n_neighbors=10, algorithm="brute").fit(problem["X"])
        return {"indices": index.kneighbors(problem["queries"])[1]}

    return search
