"""MetricClassifier and MetricRegressor on real tables, against the usual models for them."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean, iqr
from sklearn.datasets import make_friedman1
from sklearn.model_selection import train_test_split

from benchmarks.contestants import tables as models
from benchmarks.data import DataSets
from benchmarks.report import megabytes, rounded, table
from benchmarks.runner import run

TABLES = [
    *("ames", "attrition", "chess", "churn", "concrete", "cpu_activity", "credit", "deliveries"),
    *("diamonds", "hpc_jobs", "hypothyroid", "leaves", "phoneme", "segment", "spambase"),
    "wine_quality",
]
PEERS = {
    "CatBoost": models.catboost,
    "Extra trees": models.extra_trees,
    "Tuned k-NN": models.knn,
    "LMNN, k-NN": models.lmnn_knn,
}
TOO_SLOW = {(models.catboost, "leaves")}

Problem = dict[str, Any]


def split(X: pd.DataFrame, y: pd.Series, test_size: float = 0.3) -> Problem:
    classes = None if models.is_numeric(y) else y
    parts = train_test_split(X, y, test_size=test_size, stratify=classes, random_state=0)
    return dict(zip(["X", "X_test", "y", "y_test"], parts, strict=True))


def fit_ours(problems: list[Problem]) -> list[dict[str, Any]]:
    warm_up = split(*friedman(100))
    return run("tables.ours", *problems, repeat=False, warm_up=warm_up).outcomes


@cache
def _ours_on_tables(data: DataSets) -> list[dict[str, Any]]:
    return fit_ours([split(*data.table(name)) for name in TABLES])


def peer_answers(model: Any, problem: Problem) -> np.ndarray:
    return model(problem["X"], problem["y"], problem["X_test"])


def squared_errors(answers: np.ndarray | float, problem: Problem) -> np.ndarray:
    misses = answers - models.as_numbers(problem["y_test"], problem["y"])
    return (misses**2).reshape(len(misses), -1).sum(axis=1)


def coverage(outcome: dict[str, Any], problem: Problem) -> str:
    if outcome["intervals"] is None:
        return ""
    (low, high), truth = outcome["intervals"].T, problem["y_test"]
    return f"{np.mean((low <= truth) & (truth <= high)):.1%} of {len(truth):,}"


def shape(problem: Problem) -> str:
    return "{:,} × {}".format(*problem["X"].shape)


def _with_errors(samples: np.ndarray, digits: int) -> list[str]:
    # Quartiles withstand the resamples that miss all of a model's few mistakes.
    errors = iqr(samples[1:], axis=0, scale="normal")
    cells = [f"{a:.{digits}f} ± {b:.{digits}f}" for a, b in zip(samples[0], errors, strict=True)]
    return ["not run" if "nan" in cell else cell for cell in cells]


def table_errors(data: DataSets) -> str:
    """Tabulate each error over boosting's. Resampling the test rows gives the standard errors."""
    rows, ratios, generator = [], {}, np.random.default_rng(0)
    for name, outcome in zip(TABLES, _ours_on_tables(data), strict=True):
        problem = split(*data.table(name))
        others = [
            np.nan if (model, name) in TOO_SLOW else peer_answers(model, problem)
            for model in (*PEERS.values(), models.boosting)
        ]
        squares = np.array([squared_errors(a, problem) for a in (outcome["answers"], *others)])
        n_rows = squares.shape[1]
        counts = generator.multinomial(n_rows, np.full(n_rows, 1 / n_rows), size=200)
        counts[0] = 1  # the test part itself
        errors = np.sqrt(counts @ squares.T)
        ratios[name] = errors[:, :-1] / errors[:, -1:]
        rows.append([name, shape(problem), *_with_errors(ratios[name], 2)])
    rows.append(["**geometric mean**", "", *_with_errors(gmean(list(ratios.values())), 3)])
    del ratios["leaves"]
    rows.append(["without leaves", "", *_with_errors(gmean(list(ratios.values())), 3)])
    return table(["Table", "Training part", "metriclearn", *PEERS], rows)


def table_fits(data: DataSets) -> str:
    outcomes = _ours_on_tables(data)
    rows = [
        [name, each["choice"], f"{each['seconds']:.1f}", coverage(each, split(*data.table(name)))]
        for name, each in zip(TABLES, outcomes, strict=True)
    ]
    rows.append(["**median**", "", f"{np.median([each['seconds'] for each in outcomes]):.1f}", ""])
    return table(["Table", "Matrix and rule", "Seconds", "90% intervals cover"], rows)


def friedman(n_rows: int) -> tuple[pd.DataFrame, pd.Series]:
    X, y = make_friedman1(n_rows, n_features=30, noise=1, random_state=0)
    return pd.DataFrame(X), pd.Series(y, name="target")


def table_scale(data: DataSets) -> str:
    rows = []
    for n_rows in (20_000, 200_000):
        problem = split(*friedman(n_rows + 10_000), test_size=10_000)
        result = run("tables.ours", problem, repeat=False)
        both = result["answers"], peer_answers(models.boosting, problem)
        errors = [f"{np.sqrt(squared_errors(each, problem).mean()):.3f}" for each in both]
        covered = coverage(result.outcomes[0], problem)
        rows.append([shape(problem), rounded(result.seconds), megabytes(result), *errors, covered])
    header = ["Training part", "Seconds", "Peak MB", "Error", "Boosting's", "90% intervals cover"]
    return table(header, rows)
