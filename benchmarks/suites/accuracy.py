"""These suites compare the 3-NN error of each learner's defaults with that of a tuned SVM."""

import time
import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from benchmarks.data import ACCURACY_SETS, WARM_UP, DataSets, Split
from benchmarks.report import megabytes, rounded, table
from benchmarks.runner import run
from metriclearn import LMNN, LMNNCV, MMC, MMCCV, KernelLMNN

# Every table of real measurements that has classes and numeric columns.
FURTHER_SETS = [
    *("credit", "hpc_jobs", "hypothyroid", "leaves"),
    *("phoneme", "segment", "spambase", "wine_quality"),
]
MOST_FURTHER_ROWS = 900
SMALLEST_CLASS = 10

# Each split comes with the numbers of its test rows.
Splits = list[tuple[Split, np.ndarray]]

LEARNERS = {
    "Scaled": StandardScaler(),
    "`LMNN`": LMNN(),
    "`LMNNCV`": LMNNCV(),
    "`MMC`": MMC(random_state=0),
    "`MMCCV`": MMCCV(random_state=0),
    "`KernelLMNN`": KernelLMNN(),
}
SVM = "Tuned SVM"
LEADS = [("`KernelLMNN`", "`LMNN`"), ("`KernelLMNN`", SVM), ("`LMNNCV`", "`LMNN`")]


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

    def __str__(self) -> str:
        text = f"{self.mean:+.1f} ± {self.standard_error:.1f}"
        return f"**{text}**" if abs(self.mean) > 2 * self.standard_error else text


def _tuned_svm(X: np.ndarray) -> Any:
    """Principal components are left unscaled, since scaling them more than doubles the error."""
    scaler = StandardScaler(with_std=X.shape[1] != 100)
    gamma = 1 / scaler.fit_transform(X).var(axis=0).sum()
    grid = {"C": [1, 10, 100], "gamma": [gamma / 3, gamma, 3 * gamma]}
    return make_pipeline(scaler, GridSearchCV(SVC(), grid))


def _measure(splits: Splits) -> tuple[dict[str, np.ndarray], list[float]]:
    """Return each method's mistakes on all test rows, and its mean CPU seconds for a fit."""
    mistakes: dict[str, list[np.ndarray]] = {name: [] for name in [*LEARNERS, SVM]}
    seconds = dict.fromkeys(mistakes, 0.0)
    for split, _ in splits:
        models = {n: make_pipeline(each, KNeighborsClassifier(3)) for n, each in LEARNERS.items()}
        for name, model in (models | {SVM: _tuned_svm(split.X)}).items():
            started = time.process_time()
            with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
                model.fit(split.X, split.y)
            seconds[name] += (time.process_time() - started) / len(splits)
            mistakes[name].append(100.0 * (model.predict(split.X_test) != split.y_test))
    return {name: np.concatenate(parts) for name, parts in mistakes.items()}, [*seconds.values()]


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


def _rows_of(sets: dict[str, Splits], title: str) -> list[list[Any]]:
    rows, errors, seconds, leads = [], [], [], []
    for name, splits in sets.items():
        mistakes, times = _measure(splits)
        held = np.concatenate([rows for _, rows in splits])
        leads.append([Lead.over_rows(mistakes[b] - mistakes[a], held) for a, b in LEADS])
        errors.append([wrong.mean() for wrong in mistakes.values()])
        seconds.append(times)
        rows.append([name, *(f"{error:.1f}" for error in errors[-1]), *leads[-1]])
    means = (f"**{error:.2f}**" for error in np.mean(errors, axis=0))
    rows.append([f"**mean of {title}**", *means, *map(Lead.over_sets, zip(*leads, strict=True))])
    times = (f"{value:.2f}" for value in np.median(seconds, axis=0))
    return [*rows, ["median CPU seconds", *times, *[""] * len(LEADS)]]


def accuracy(data: DataSets) -> str:
    KernelLMNN().fit(**WARM_UP)
    first = {name: data.small_splits(name) for name in ACCURACY_SETS if data.has(name)}
    further = {name: further_splits(data, name) for name in FURTHER_SETS}
    rows = _rows_of(first, "these") + _rows_of(further, "the further sets")
    return table(["Error %", *LEARNERS, SVM, *(f"{a} over {b}" for a, b in LEADS)], rows)


def kernel_scale(data: DataSets) -> str:
    letter = data.arrays("letter")
    X, y = letter["X"].astype(float), letter["y"]
    sets = {"Letter": Split(X[:16_000], X[16_000:], y[:16_000], y[16_000:])}
    rows = []
    for name, split in (sets | {"MNIST": data.full_size("mnist")}).items():
        problem = split.training | {"X_test": split.X_test}
        result = run("linear.kernel_lmnn", problem, repeat=False)
        errors = (f"{100 * np.mean(result[key] != split.y_test):.2f}" for key in ("first", "whole"))
        size = "{:,} × {}".format(*split.X.shape)
        rows.append([name, size, *errors, rounded(result.seconds), megabytes(result, "peak")])
    return table(["Set", "Size", "First LMNN, %", "`KernelLMNN`, %", "Seconds", "MB"], rows)
