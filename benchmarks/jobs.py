"""The jobs for networks: what each trains on, and how its embeddings are scored."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import euclidean_distances, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from benchmarks.data import DataSets

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"


class Job(NamedTuple):
    """A contestant fits ``X`` and ``y``, and returns the embeddings of each entry of ``asked``."""

    problem: dict[str, Any]
    score: Callable[..., float]


def images(arrays: dict[str, np.ndarray], key: str = "X") -> np.ndarray:
    return arrays[key].reshape(-1, *arrays["image_shape"])


def omniglot(data: DataSets) -> Job:
    arrays, runs = data.arrays("omniglot"), data.arrays("omniglot_runs")
    fitted = ~arrays["is_test"]

    def score(queries: np.ndarray, supports: np.ndarray) -> float:
        tables = map(euclidean_distances, np.split(queries, 20), np.split(supports, 20))
        return 100 * np.mean([table.argmin(axis=1) for table in tables] == runs["y"])

    problem = {"X": images(arrays)[fitted], "y": arrays["y"][fitted]}
    return Job(problem | {"asked": [images(runs), images(runs, "X_support")]}, score)


def yale_b(data: DataSets) -> Job:
    arrays = data.arrays("yaleb_faces")
    X, y, fitted = images(arrays), arrays["y"], arrays["y"] < 28

    def score(embeddings: np.ndarray) -> float:
        first, second = np.triu_indices(len(embeddings), 1)
        differ = y[~fitted][first] != y[~fitted][second]
        return 100 * roc_auc_score(differ, euclidean_distances(embeddings)[first, second])

    return Job({"X": X[fitted], "y": y[fitted], "asked": [X[~fitted]]}, score)


def lfw(data: DataSets) -> Job:
    """Each tenth of the test pairs is judged by the best threshold for the other nine."""
    arrays = data.arrays("lfw_crop")
    X, y, pairs = images(arrays), arrays["y"], arrays["dev_test_pairs"]
    fitted = ~np.isin(y, y[pairs])

    def score(first: np.ndarray, second: np.ndarray) -> float:
        distances = np.linalg.norm(first - second, axis=1)
        right = (distances <= distances[:, None]) == arrays["dev_test_same"]
        folds = np.arange(len(pairs)) % 10 == np.arange(10)[:, None]
        return 100 * np.mean([right[right[:, ~f].sum(axis=1).argmax(), f].mean() for f in folds])

    return Job({"X": X[fitted], "y": y[fitted], "asked": list(X[pairs.T])}, score)


def _by_three_neighbours(X: Any, X_test: Any, y: np.ndarray, y_test: np.ndarray) -> Job:
    def score(fitted: np.ndarray, held: np.ndarray) -> float:
        return 100 * KNeighborsClassifier(3).fit(fitted, y).score(held, y_test)

    return Job({"X": X, "y": y, "asked": [X, X_test]}, score)


def banking77(data: DataSets) -> Job:
    arrays = data.arrays("banking77")
    X, y, held = arrays["X"], arrays["y"], arrays["is_test"]
    return _by_three_neighbours(X[~held], X[held], y[~held], y[held])


def _expression(draw: random.Random, n_leaves: int) -> tuple[str, int]:
    """Return a random boolean expression, and its truth table as eight bits."""
    if n_leaves == 1:
        text, bits = draw.choice([("a", 0xF0), ("b", 0xCC), ("c", 0xAA)])
    else:
        cut = draw.randrange(1, n_leaves)
        (left, u), (right, v) = _expression(draw, cut), _expression(draw, n_leaves - cut)
        sign, bits = draw.choice([("&", u & v), ("|", u | v), ("^", u ^ v)])
        text = f"({left} {sign} {right})"
    return (f"~{text}", bits ^ 0xFF) if draw.random() < 0.25 else (text, bits)


def boolean_expressions() -> Job:
    """A class is 40 distinct expressions with one truth table. Of 177 classes, 35 are unseen.

    Each expression of an unseen class searches all the others, of every class.
    """
    draw = random.Random(0)
    found = pd.Series(dict(_expression(draw, draw.randint(2, 5)) for _ in range(150_000)))
    tables = found.value_counts().sort_index().nlargest(177).index.tolist()
    chosen = found[found.isin(tables)]
    chosen = chosen.groupby(chosen).sample(40, random_state=0)
    X, y = chosen.index.to_numpy(), chosen.to_numpy()
    held = np.isin(y, draw.sample(tables, 35))

    def score(embeddings: Any) -> float:
        nearest = NearestNeighbors(n_neighbors=1).fit(embeddings).kneighbors()[1][:, 0]
        return 100 * np.mean((y[nearest] == y)[held])

    return Job({"X": X[~held], "y": y[~held], "asked": [X]}, score)


def splice(data: DataSets) -> Job:
    arrays = data.arrays("splice")
    distinct = np.sort(np.unique(arrays["X"], return_index=True)[1])
    X, y = arrays["X"][distinct], arrays["y"][distinct]
    return _by_three_neighbours(*train_test_split(X, y, test_size=0.3, stratify=y, random_state=0))


def cufs(data: DataSets) -> Job:
    arrays = data.arrays("cufs_sketch")
    sketches, photos, held = images(arrays, "X_sketch"), images(arrays), arrays["is_test"]

    def score(queries: np.ndarray, gallery: np.ndarray) -> float:
        nearest = euclidean_distances(queries, gallery).argmin(axis=1)
        return 100 * np.mean(nearest == np.arange(len(queries)))

    problem = {"X": sketches[~held], "X_b": photos[~held]}
    return Job(problem | {"asked": [sketches[held], photos[held]]}, score)
