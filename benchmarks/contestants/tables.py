"""Models that take a table as pandas reads it. ``y`` is named "label" or "target"."""

import time
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import metriclearn
from benchmarks.contestants import Fit, Problem

NEIGHBOR_COUNTS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50)


def is_numeric(y: pd.Series) -> bool:
    return y.name == "target"


def answers(model: Any, X: Any, y: pd.Series, X_test: Any) -> np.ndarray:
    """Fit, and return the numbers, or the probabilities of the sorted classes."""
    model.fit(X, y)
    return model.predict(X_test) if is_numeric(y) else model.predict_proba(X_test)


def as_numbers(y: pd.Series, training: pd.Series) -> np.ndarray:
    """Return what a perfect model would answer."""
    return y.to_numpy() if is_numeric(y) else 1.0 * (y.to_numpy()[:, None] == np.unique(training))


def _text_columns(X: pd.DataFrame) -> list[str]:
    return list(X.select_dtypes(exclude=["number", "bool"]))


def _dummy_coded(X: pd.DataFrame, X_test: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Standardise the numbers, fill their gaps with the median, and give each level a 0/1."""
    numbers = make_pipeline(StandardScaler(), SimpleImputer(strategy="median", add_indicator=True))
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", max_categories=100, sparse_output=False),
    )
    return encoder.fit_transform(X), encoder.transform(X_test)


def boosting(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> np.ndarray:
    both = pd.concat([X, X_test])
    for name in _text_columns(both):
        levels = both[name].astype("category")
        both[name] = levels if levels.nunique() <= 255 else levels.cat.codes
    kind = "Regressor" if is_numeric(y) else "Classifier"
    model = getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=0)
    return answers(model, both[: len(X)], y, both[len(X) :])


def catboost(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> np.ndarray:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind, texts = CatBoostRegressor if is_numeric(y) else CatBoostClassifier, _text_columns(X)
    model = kind(cat_features=texts, verbose=False, allow_writing_files=False, thread_count=1)
    X, X_test = (part.fillna(dict.fromkeys(texts, "")) for part in (X, X_test))
    codes = y if is_numeric(y) else pd.Series(np.unique(y, return_inverse=True)[1])
    return answers(model, X, codes, X_test)


def extra_trees(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> np.ndarray:
    kind = ensemble.ExtraTreesRegressor if is_numeric(y) else ensemble.ExtraTreesClassifier
    rows, queries = _dummy_coded(X, X_test)
    return answers(kind(random_state=0), rows, y, queries)


def _tuned_vote(rows: np.ndarray, y: pd.Series, queries: np.ndarray) -> np.ndarray:
    """Weigh neighbours by inverse distance, and choose their number by leave-one-out."""
    distances, nearest = NearestNeighbors().fit(rows).kneighbors(n_neighbors=NEIGHBOR_COUNTS[-1])
    truth, weights = as_numbers(y, y).reshape(len(y), -1), 1 / (distances[..., None] + 1e-12)
    votes = np.cumsum(weights * truth[nearest], axis=1) / np.cumsum(weights, axis=1)
    k = min(NEIGHBOR_COUNTS, key=lambda k: ((votes[:, k - 1] - truth) ** 2).sum())
    kind = KNeighborsRegressor if is_numeric(y) else KNeighborsClassifier
    return answers(kind(k, weights="distance"), rows, y, queries)


def knn(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> np.ndarray:
    rows, queries = _dummy_coded(X, X_test)
    return _tuned_vote(rows, y, queries)


def skrub_pipeline(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> np.ndarray:
    import skrub

    model = skrub.tabular_pipeline("regressor" if is_numeric(y) else "classifier")
    seeds = {name: 0 for name in model.get_params() if name.endswith("random_state")}
    return answers(model.set_params(**seeds), X, y, X_test)


def constant(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> np.ndarray:
    return np.array([as_numbers(y, y).mean(axis=0)] * len(X_test))


def ours() -> Fit:
    def fit(problem: Problem) -> dict[str, Any]:
        X, y, X_test = problem["X"], problem["y"], problem["X_test"]
        kind = metriclearn.MetricRegressor if is_numeric(y) else metriclearn.MetricClassifier
        started = time.perf_counter()
        model = kind(time=problem.get("time", "auto")).fit(X, y, groups=problem.get("groups"))
        return {
            "seconds": time.perf_counter() - started,
            "answers": model.predict(X_test) if is_numeric(y) else model.predict_proba(X_test),
            "intervals": model.predict_interval(X_test) if is_numeric(y) else None,
            "choice": f"{'diagonal' if model.learner_.diagonal else 'full'}, {model.rule_}",
        }

    return fit
