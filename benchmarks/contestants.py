"""Every library in the benchmarks, behind one signature.

A builder imports its library and returns a function that fits, so imports are never timed.
The function returns the map L, and anything else worth reporting.
"""

import sys
import time
import types
from collections.abc import Callable
from typing import Any

import numpy as np

Data = dict[str, np.ndarray]
Fit = Callable[[Data], dict[str, Any]]


def _report(model: Any) -> dict[str, Any]:
    return {"L": model.components_, "gap": model.duality_gap_, "history": model.history_}


def metriclearn_lmnn(**options: Any) -> Fit:
    from metriclearn import LMNN

    return lambda data: _report(LMNN(**options).fit(data["X"], data["y"]))


def metriclearn_mmc(**options: Any) -> Fit:
    from metriclearn import MMC

    def fit(data: Data) -> dict[str, Any]:
        model = MMC(random_state=0, **options)
        if "pairs" in data:
            return _report(model.fit_pairs(data["X"], data["pairs"], data["same"]))
        return _report(model.fit(data["X"], data["y"]))

    return fit


def metric_learn_lmnn(trace: bool = False) -> Fit:
    from metric_learn import LMNN

    def fit(data: Data) -> dict[str, Any]:
        model, iterates, started = LMNN(n_neighbors=3, random_state=0), [], time.perf_counter()
        if trace:
            evaluate = model._loss_grad

            def watched(X: np.ndarray, L: np.ndarray, *others: Any) -> Any:
                iterates.append((time.perf_counter() - started, L.copy()))
                return evaluate(X, L, *others)

            model._loss_grad = watched
        return {"L": model.fit(data["X"], data["y"]).components_, "iterates": iterates}

    return fit


def metric_learn_mmc() -> Fit:
    from metric_learn import MMC

    def fit(data: Data) -> dict[str, Any]:
        model = MMC(preprocessor=data["X"], random_state=0)
        return {"L": model.fit(data["pairs"], np.where(data["same"], 1, -1)).components_}

    return fit


def pylmnn(trace: bool = False) -> Fit:
    # PyLMNN imports GPyOpt without declaring it, and passes SciPy a start that is not flat.
    sys.modules["GPyOpt"] = sys.modules["GPyOpt.methods"] = types.ModuleType("GPyOpt")
    sys.modules["GPyOpt"].BayesianOptimization = None
    from pylmnn import lmnn
    from scipy.optimize import minimize

    def fit(data: Data) -> dict[str, Any]:
        iterates, started = [], time.perf_counter()

        def watch(flat: np.ndarray) -> None:
            iterates.append((time.perf_counter() - started, flat.reshape(-1, data["X"].shape[1])))

        def flat_minimize(x0: np.ndarray, **options: Any) -> Any:
            return minimize(x0=x0.ravel(), **{**options, "callback": watch if trace else None})

        lmnn.minimize = flat_minimize
        model = lmnn.LargeMarginNearestNeighbor(n_neighbors=3, random_state=0, n_jobs=-1)
        return {"L": model.fit(data["X"], data["y"]).components_, "iterates": iterates}

    return fit


def mlpack_lmnn() -> Fit:
    import mlpack

    def fit(data: Data) -> dict[str, Any]:
        found = mlpack.lmnn(
            input_=data["X"].copy(), labels=data["y"].copy(), k=3, optimizer="lbfgs"
        )
        return {"L": found["output"].T}

    return fit


def sklearn_nca() -> Fit:
    from sklearn.neighbors import NeighborhoodComponentsAnalysis

    model = NeighborhoodComponentsAnalysis(random_state=0)
    return lambda data: {"L": model.fit(data["X"], data["y"]).components_}


def scaled(builder: str) -> Fit:
    """Another contestant, after a StandardScaler."""
    from sklearn.preprocessing import StandardScaler

    fit_scaled = globals()[builder]()

    def fit(data: Data) -> dict[str, Any]:
        scaler = StandardScaler().fit(data["X"])
        return {"L": fit_scaled({**data, "X": scaler.transform(data["X"])})["L"] / scaler.scale_}

    return fit
