"""``python -m metriclearn``: the main jobs, on real data that needs no download."""

import argparse
import time
from typing import Any

import numpy as np
from sklearn.datasets import load_digits, load_wine
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline

from metriclearn import LMNN, MMC, MetricRegressor, TableEncoder
from metriclearn._typing import Array
from metriclearn.tables import load_penguins

MARGINS = [0.1, 1.0, 10.0]
MASS = "Body Mass (g)"


def _largest(shares: Array, names: Any, count: int) -> str:
    return ", ".join(f"{names[i]} {shares[i]:.0%}" for i in np.argsort(-shares)[:count])


def _demonstrate_table() -> None:
    table = load_penguins().dropna(subset=MASS)
    X, X_test, y, y_test = train_test_split(table.drop(columns=MASS), table[MASS], random_state=0)
    print("Palmer penguins (Gorman, Williams and Fraser, 2014; CC0): predict the body mass")
    print(f"  {len(X)} rows of {X.shape[1]} columns train, with their gaps, text and dates")
    print(f"  {'model':<28}{f'RMSE on {len(X_test)} others':>18}")
    ours = MetricRegressor()
    for label, model in {
        "k-NN, no learned distance": make_pipeline(TableEncoder(), KNeighborsRegressor()),
        "gradient boosting": make_pipeline(TableEncoder(n_bins=1), HistGradientBoostingRegressor()),
        "MetricRegressor": ours,
    }.items():
        error = root_mean_squared_error(y_test, model.fit(X, y).predict(X_test))
        print(f"  {label:<28}{error:>16.0f} g")

    low, high = ours.predict_interval(X_test, coverage=0.9).T
    print(
        f"  90% intervals hold {np.mean((low <= y_test) & (y_test <= high)):.0%} of the true masses"
    )
    print("  most important:", _largest(ours.feature_importances_, X.columns, 3))
    print(
        f"  the first test penguin weighs {y_test.iloc[0]:.0f} g, and is predicted "
        f"{ours.predict(X_test[:1])[0]:.0f} g ({low[0]:.0f} to {high[0]:.0f}). Most like it are:"
    )
    similar = ours.explain(X_test[:1], n_neighbors=3)
    for mass, distance, shares in zip(
        similar.labels[0], similar.distances[0], similar.shares[0], strict=True
    ):
        print(f"    {mass:.0f} g at distance {distance:.2f}, from", _largest(shares, X.columns, 2))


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
        description="Predict from a real table, then compare MMC and LMNN on wine and digits.",
    ).parse_args()
    _demonstrate_table()
    wine, started = load_wine(return_X_y=True), time.perf_counter()
    print("\nPreparing the kernels (compiled once, then cached) ...", end=" ", flush=True)
    for learner in (MMC(), LMNN()):
        learner.fit(*wine)
    print(f"{time.perf_counter() - started:.1f} s")
    _demonstrate("wine", *wine)
    _demonstrate("digits", *load_digits(return_X_y=True))


if __name__ == "__main__":
    main()
