"""The libraries that run in the peers' environment. ``watch`` receives each iterate."""

import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contestants import Fit, Problem

Watch = Callable[[np.ndarray], None]


def metric_learn_lmnn(watch: Watch = lambda L: None, scale: bool = False) -> Fit:
    from metric_learn import LMNN
    from sklearn.preprocessing import StandardScaler

    class Watched(LMNN):
        def _loss_grad(self, X: np.ndarray, L: np.ndarray, *others: Any) -> Any:
            outcome = super()._loss_grad(X, L, *others)
            if outcome[1] < getattr(self, "lowest", np.inf):  # it also tries steps that it rejects
                self.lowest = outcome[1]
                watch(L)
            return outcome

    def fit(problem: Problem) -> dict[str, Any]:
        scales = StandardScaler().fit(problem["X"]).scale_ if scale else 1
        model = Watched(n_neighbors=3, random_state=0).fit(problem["X"] / scales, problem["y"])
        return {"L": model.components_ / scales}

    return fit


def metric_learn_mmc() -> Fit:
    from metric_learn import MMC

    def fit(problem: Problem) -> dict[str, Any]:
        model = MMC(preprocessor=problem["X"], random_state=0)
        return {"L": model.fit(problem["pairs"], np.where(problem["same"], 1, -1)).components_}

    return fit


def pylmnn(watch: Watch = lambda L: None, scale: bool = False) -> Fit:
    # PyLMNN imports GPyOpt without declaring it, and passes SciPy a start that is not flat.
    stand_in: Any = types.ModuleType("GPyOpt")
    stand_in.BayesianOptimization = None
    sys.modules["GPyOpt"] = sys.modules["GPyOpt.methods"] = stand_in
    from pylmnn import lmnn
    from scipy.optimize import minimize
    from sklearn.preprocessing import StandardScaler

    def fit(problem: Problem) -> dict[str, Any]:
        X = problem["X"]

        def flat_minimize(x0: np.ndarray, **options: Any) -> Any:
            options["callback"] = lambda flat: watch(flat.reshape(-1, X.shape[1]))
            return minimize(x0=x0.ravel(), **options)

        lmnn.minimize = flat_minimize
        scales = StandardScaler().fit(X).scale_ if scale else 1
        model = lmnn.LargeMarginNearestNeighbor(n_neighbors=3, random_state=0, n_jobs=-1)
        return {"L": model.fit(X / scales, problem["y"]).components_ / scales}

    return fit
