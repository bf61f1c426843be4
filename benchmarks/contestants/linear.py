"""metriclearn's linear learners, and the parts of scikit-learn that they race."""

from typing import Any

from sklearn.neighbors import NeighborhoodComponentsAnalysis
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


def sklearn_nca(scale: bool = False, **options: Any) -> Fit:
    def fit(problem: Problem) -> dict[str, Any]:
        scales = StandardScaler().fit(problem["X"]).scale_ if scale else 1
        model = NeighborhoodComponentsAnalysis(random_state=0, **options)
        model.fit(problem["X"] / scales, problem["y"])
        return {"L": model.components_ / scales, "n_iter_": model.n_iter_}

    return fit
