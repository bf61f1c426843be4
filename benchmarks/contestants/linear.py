"""metriclearn's learners of rows and labels."""

from typing import Any

from sklearn.neighbors import KNeighborsClassifier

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


def kernel_lmnn() -> Fit:
    def fit(problem: Problem) -> dict[str, Any]:
        model, predictions = metriclearn.KernelLMNN().fit(problem["X"], problem["y"]), {}
        for name, each in (("first", model.first_lmnn_), ("whole", model)):
            voters = KNeighborsClassifier(3).fit(each.transform(problem["X"]), problem["y"])
            predictions[name] = voters.predict(each.transform(problem["X_test"]))
        return predictions

    return fit
