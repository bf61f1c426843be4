"""``python -m metriclearn``: the main job, on data that ships with scikit-learn."""

import argparse
import time

from sklearn.datasets import load_digits, load_wine
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline

from metriclearn import LMNN, MMC
from metriclearn._typing import Array

MARGINS = [0.1, 1.0, 10.0]


def _with_knn(learner: LMNN | MMC) -> Pipeline:
    return Pipeline([("metric", learner), ("knn", KNeighborsClassifier(3))])


def _demonstrate(name: str, X: Array, y: Array) -> None:
    X_train, X_test, y_train, y_test = train_test_split(
        X, y, test_size=0.3, stratify=y, random_state=0
    )
    print(f"\n{name}: {len(X_train):,} rows of {X.shape[1]} features train, {len(X_test)} held out")
    print(f"  {'distance':<24}{'3-NN accuracy':>14}{'fit time':>11}{'certified gap':>15}")
    euclidean = KNeighborsClassifier(3).fit(X_train, y_train)
    print(f"  {'Euclidean':<24}{euclidean.score(X_test, y_test):>14.1%}")

    def report(label: str, model: Pipeline, seconds: float) -> None:
        accuracy, gap = model.score(X_test, y_test), model["metric"].duality_gap_
        print(f"  {label:<24}{accuracy:>14.1%}{seconds:>9.2f} s{gap:>15.3%}")

    for learner in (MMC(random_state=0), LMNN()):
        started = time.perf_counter()
        model = _with_knn(learner).fit(X_train, y_train)
        report(type(learner).__name__, model, time.perf_counter() - started)

    search = GridSearchCV(_with_knn(LMNN()), {"metric__margin": MARGINS}, cv=3)
    search.fit(X_train, y_train)
    best_margin = search.best_params_["metric__margin"]
    report(f"LMNN, best margin {best_margin:g}", search.best_estimator_, search.refit_time_)
    scores = zip(MARGINS, search.cv_results_["mean_test_score"], strict=True)
    print("  grid search, 3 folds:", ", ".join(f"margin {m:g}: {score:.1%}" for m, score in scores))


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m metriclearn",
        description="Compare Euclidean distance, MMC and LMNN on the wine and digits data.",
    ).parse_args()
    wine, started = load_wine(return_X_y=True), time.perf_counter()
    print("Preparing the kernels (compiled once, then cached) ...", end=" ", flush=True)
    for learner in (MMC(), LMNN()):
        learner.fit(*wine)
    print(f"{time.perf_counter() - started:.1f} s")
    _demonstrate("wine", *wine)
    _demonstrate("digits", *load_digits(return_X_y=True))


if __name__ == "__main__":
    main()
