"""These suites compare the 3-NN error of each library's defaults, with paired standard errors."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from joblib import Memory
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

from benchmarks.contestants import Problem
from benchmarks.data import ACCURACY_SETS, DataSets, Split
from benchmarks.judges import knn_mistakes
from benchmarks.report import table
from benchmarks.runner import ROOT, run

# Every table of real measurements that has classes and numeric columns.
FURTHER_SETS = [
    *("credit", "hpc_jobs", "hypothyroid", "leaves"),
    *("phoneme", "segment", "spambase", "wine_quality"),
]
MOST_FURTHER_ROWS = 900
SMALLEST_CLASS = 10

# A method returns one linear map for each training problem.
Method = Callable[[list[Problem]], list[np.ndarray]]
# Each split comes with the numbers of its test rows.
Splits = list[tuple[Split, np.ndarray]]


def fitted_maps(contestant: str, problems: list[Problem], **options: Any) -> list[np.ndarray]:
    outcomes = run(contestant, *problems, repeat=False, **options).outcomes
    return [outcome["L"] for outcome in outcomes]


# The peers are slow and seeded, so their maps are kept until .cache is deleted.
cached_maps = Memory(ROOT / ".cache", verbose=0).cache(fitted_maps)

LMNN = "`LMNN()`"
EUCLIDEAN_AND_OURS: dict[str, Method] = {
    "Euclidean": lambda problems: [np.eye(problem["X"].shape[1]) for problem in problems],
    "scaled Euclidean": lambda problems: [
        np.diag(1 / StandardScaler().fit(problem["X"]).scale_) for problem in problems
    ],
    LMNN: partial(fitted_maps, "linear.ours", learner="LMNN"),
    "`MMC()`": partial(fitted_maps, "linear.ours", learner="MMC"),
}
PEERS: dict[str, Method] = {
    "scaler + PyLMNN": partial(cached_maps, "peers.pylmnn", scale=True),
    "scaler + scikit-learn NCA": partial(cached_maps, "linear.sklearn_nca", scale=True),
}
FURTHER_PEERS: dict[str, Method] = {
    "scaler + metric-learn LMNN": partial(cached_maps, "peers.metric_learn_lmnn", scale=True),
}


class Lead(NamedTuple):
    """A lead is a difference in error, in percentage points, with its standard error."""

    mean: float
    standard_error: float

    @classmethod
    def over_rows(cls, differences: np.ndarray, rows: np.ndarray) -> "Lead":
        """Average paired differences. A row that several splits test is one observation."""
        residuals = np.bincount(rows, differences - differences.mean())
        return cls(differences.mean(), np.linalg.norm(residuals) / len(differences))

    @classmethod
    def over_sets(cls, leads: list["Lead"]) -> "Lead":
        means = np.array([lead.mean for lead in leads])
        return cls(means.mean(), means.std(ddof=1) / np.sqrt(len(means)))

    @property
    def verdict(self) -> str:
        if abs(self.mean) <= 2 * self.standard_error:
            return "tie"
        return "win" if self.mean > 0 else "loss"

    def __str__(self) -> str:
        return f"{self.mean:+.1f} ± {self.standard_error:.1f}"


def _compare(
    sets: dict[str, Splits], peers: dict[str, Method], groups: dict[str, list[str]]
) -> str:
    """Tabulate the errors on each set, and then LMNN's record in each group of sets."""
    splits = [split for name in sets for split, _ in sets[name]]
    owners = np.array([name for name in sets for _, held in sets[name] for _ in held])
    rows = np.concatenate([held for name in sets for _, held in sets[name]])
    mistakes = {}
    for title, method in (EUCLIDEAN_AND_OURS | peers).items():
        maps = method([split.training for split in splits])
        judged = [knn_mistakes(L, split) for L, split in zip(maps, splits, strict=True)]
        mistakes[title] = 100.0 * np.concatenate(judged)

    def lead(other: str, name: str) -> Lead:
        return Lead.over_rows(
            (mistakes[other] - mistakes[LMNN])[owners == name], rows[owners == name]
        )

    errors = {name: [wrong[owners == name].mean() for wrong in mistakes.values()] for name in sets}
    for group, names in groups.items():
        errors[f"**mean, {group}**"] = list(np.mean([errors[name] for name in names], axis=0))
    error_rows = [[name, *(f"{error:.1f}" for error in row)] for name, row in errors.items()]

    others = ["scaled Euclidean", *peers]
    lead_rows: list[list[object]] = [
        [name, *(f"{lead(other, name)}, {lead(other, name).verdict}" for other in others)]
        for name in sets
    ]
    for group, names in groups.items():
        columns = [[lead(other, name) for name in names] for other in others]
        lead_rows.append([f"**mean, {group}**", *map(Lead.over_sets, columns)])
        lead_rows.append([f"**wins / ties / losses, {group}**", *map(_record, columns)])
    lead_header = [f"Lead of {LMNN} over", *others]
    return table(["Error %", *mistakes], error_rows) + "\n" + table(lead_header, lead_rows)


def _record(leads: list[Lead]) -> str:
    verdicts = [lead.verdict for lead in leads]
    return " / ".join(str(verdicts.count(verdict)) for verdict in ("win", "tie", "loss"))


def further_splits(data: DataSets, name: str) -> Splits:
    """Make three folds of a table's numeric columns, with the training medians in the gaps."""
    features, labels = data.table(name)
    labels = labels.sample(MOST_FURTHER_ROWS, random_state=0)
    labels = labels[labels.map(labels.value_counts()) >= SMALLEST_CLASS]
    X = features.loc[labels.index].select_dtypes("number").to_numpy(float)
    y = np.unique(labels, return_inverse=True)[1]
    splits = []
    for fitted, held in StratifiedKFold(3).split(X, y):
        fill = SimpleImputer(strategy="median").fit(X[fitted]).transform
        splits.append((Split(fill(X[fitted]), fill(X[held]), y[fitted], y[held]), held))
    return splits


def accuracy(data: DataSets) -> str:
    sets = {name: data.small_splits_with_rows(name) for name in ACCURACY_SETS if data.has(name)}
    real = [name for name in sets if name != "balance"]
    return _compare(sets, PEERS, {"all": list(sets), "without balance": real})


def further_accuracy(data: DataSets) -> str:
    sets = {name: further_splits(data, name) for name in FURTHER_SETS}
    return _compare(sets, FURTHER_PEERS, {"all": FURTHER_SETS})
