"""MetricClassifier and MetricRegressor on real tables, against the usual models for them."""

from functools import cache
from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd
from joblib import Memory
from scipy.stats import gmean, iqr
from sklearn.datasets import make_friedman1
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from benchmarks.contestants import tables as models
from benchmarks.data import DataSets
from benchmarks.report import megabytes, rounded, table
from benchmarks.runner import ROOT, run

TABLES = [
    *("ames", "attrition", "chess", "churn", "concrete", "cpu_activity", "credit", "deliveries"),
    *("diamonds", "hpc_jobs", "hypothyroid", "leaves", "phoneme", "segment", "spambase"),
    "wine_quality",
]
FIELD_TABLES = {
    "text": [
        *("employee_salaries", "game_genres", "midwest_survey"),
        *("ramen", "stockholm_listings", "used_cars"),
    ],
    "grouped": ["liver_visits", "panel_wages", "parkinsons"],
    "time": ["bike_hours", "computer_prices", "house_sales", "train_riders"],
}
PEERS = {
    "CatBoost": models.catboost,
    "Extra trees": models.extra_trees,
    "Tuned k-NN": models.knn,
}
TOO_SLOW = {(models.catboost, "leaves")}
UNTOLD = {"groups": None, "time": None}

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


@Memory(ROOT / ".cache", verbose=0).cache  # the peers are slow, and do not change with metriclearn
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


def _problem(X: pd.DataFrame, y: pd.Series, training: np.ndarray, test: np.ndarray) -> Problem:
    parts = X.iloc[training], X.iloc[test], y.iloc[training], y.iloc[test]
    return dict(zip(["X", "X_test", "y", "y_test"], parts, strict=True))


def split_by_group(X: pd.DataFrame, y: pd.Series, test_size: float = 0.3) -> Problem:
    """Take out the column "group", and test on whole groups."""
    groups, splitter = (
        X["group"].to_numpy(),
        GroupShuffleSplit(1, test_size=test_size, random_state=0),
    )
    training, test = next(splitter.split(X, y, groups))
    return _problem(X.drop(columns="group"), y, training, test) | {"groups": groups[training]}


def split_by_time(X: pd.DataFrame, y: pd.Series) -> Problem:
    """Test on the last rows of a table that is in the order of its column "time"."""
    return _problem(X, y, *np.split(np.arange(len(X)), [int(0.7 * len(X))])) | {"time": "time"}


def error(answers: np.ndarray, problem: Problem) -> float:
    return float(np.sqrt(squared_errors(answers, problem).mean()))


def table_kinds(data: DataSets) -> str:
    """Tabulate each error over skrub's, with the groups or the time given, and with neither."""
    rows = []
    for kind, splitter in {"text": split, "grouped": split_by_group, "time": split_by_time}.items():
        names = FIELD_TABLES[kind]
        problems = [splitter(*data.table(name, kind)) for name in names]
        told, ratios = fit_ours(problems), []
        untold = told if kind == "text" else fit_ours([p | UNTOLD for p in problems])
        for name, problem, *outcomes in zip(names, problems, told, untold, strict=True):
            answers = [each["answers"] for each in outcomes] + [
                peer_answers(models.constant, problem)
            ]
            yardstick = error(peer_answers(models.skrub_pipeline, problem), problem)
            ratios.append([error(each, problem) / yardstick for each in answers])
            ours, plain, constant = (f"{ratio:.2f}" for ratio in ratios[-1])
            covered = [coverage(each, problem).partition(" ")[0] for each in outcomes]
            without = ["", ""] if kind == "text" else [plain, covered[1]]
            seconds = f"{outcomes[0]['seconds']:.1f}"
            rows.append([name, shape(problem), seconds, ours, covered[0], *without, constant])
        ours, plain, constant = (f"{ratio:.3f}" for ratio in gmean(ratios))
        rows.append(
            [
                f"**{kind}, geometric mean**",
                "",
                "",
                ours,
                "",
                plain * (kind != "text"),
                "",
                constant,
            ]
        )
    header = ["Table", "Training part", "Seconds", "Error", "Cover"]
    return table([*header, "Error, not told", "Cover, not told", "A constant's error"], rows)


def reviews(n_rows: int) -> tuple[pd.DataFrame, pd.Series]:
    """Add groups of ten rows, and six words a row, each of which shifts Friedman's target."""
    (X, y), generator = friedman(n_rows), np.random.default_rng(0)
    groups = np.arange(n_rows) // 10
    words = np.array(["".join(each) for each in generator.choice(list(ascii_lowercase), (2000, 6))])
    shares = 1 / np.arange(1, len(words) + 1)
    chosen = generator.choice(len(words), (n_rows, 6), p=shares / shares.sum())
    y += generator.normal(0, 0.5, len(words))[chosen].sum(axis=1)
    y += generator.normal(size=groups[-1] + 1)[groups]
    return X.add_prefix("x").assign(review=list(map(" ".join, words[chosen])), group=groups), y


def table_scale(data: DataSets) -> str:
    rows, problems = (
        [],
        {
            "numbers": split(*friedman(30_000), test_size=10_000),
            "numbers, text and groups": split_by_group(*reviews(210_000), test_size=1000),
        },
    )
    for name, problem in problems.items():
        result = run("tables.ours", problem, repeat=False)
        both = result["answers"], peer_answers(models.skrub_pipeline, problem)
        errors = [f"{error(each, problem):.3f}" for each in both]
        cost = rounded(result.seconds), megabytes(result)
        rows.append([name, shape(problem), *cost, *errors, coverage(result.outcomes[0], problem)])
    header = ["Table", "Training part", "Seconds", "Peak MB", "Error", "skrub's"]
    return table([*header, "90% intervals cover"], rows)
